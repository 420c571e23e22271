//! Streams a backup.

use axum::{body::Body, http::header, response::IntoResponse};

use super::{ApiResult, Call};
use crate::{
    admin::backup,
    audit::{AuditEvent, Class},
};

pub(super) async fn stream(call: Call) -> ApiResult {
    let (operator, user) = (call.operator.clone(), call.user.name.clone());
    let event = AuditEvent::new("backup.started", Class::Administration, &call.actor()).unpublished();
    let bytes = backup::start(operator.clone(), user, move || call.renewed().is_ok()).await?;
    operator.handles.audit().record([event]);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)).into_response())
}
