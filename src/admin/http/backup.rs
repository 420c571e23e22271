//! Streams a backup.

use axum::{body::Body, http::header, response::IntoResponse};

use super::{ApiResult, Call};
use crate::admin::backup;

pub(super) async fn stream(call: Call) -> ApiResult {
    let (operator, user) = (call.operator.clone(), call.user.name.clone());
    let bytes = backup::start(operator, user, move || call.renewed().is_ok()).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)).into_response())
}
