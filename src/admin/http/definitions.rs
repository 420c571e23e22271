//! Exports and imports definitions.

use anyhow::Context;
use axum::{Json, http::StatusCode, response::IntoResponse};
use serde_json::json;

use super::{
    ApiResult, Call,
    call::{done, found, off_thread},
};
use crate::{
    admin::{Definitions, Import, definitions::export},
    catalog::Command,
};

pub(super) async fn export(call: Call) -> ApiResult {
    off_thread(move || match call.part("vhost") {
        Some(_) => found(export::one_vhost(call.vhost()?, &call.catalog)),
        None => found(export::everything(&call.catalog, &call.cluster_name())),
    })
    .await
}

pub(super) async fn import(call: Call) -> ApiResult {
    let vhost = call.part("vhost").map(|_| call.vhost().map(|vhost| vhost.name.clone())).transpose()?;
    let (body, catalog) = (call.body.clone(), call.catalog.clone());
    let import = off_thread(move || Definitions::parse(&body).map(|it| it.dry_run(&catalog, vhost.as_ref()))).await;
    let import = import.context("cannot read the definitions")?;
    import.log_built_in();
    let Import { commands, problems, conflicts, not_honoured, .. } = import;
    if let Some(first) = problems.first() {
        let (status, error) = if conflicts == problems.len() {
            (StatusCode::CONFLICT, "conflict")
        } else {
            (StatusCode::BAD_REQUEST, "bad_request")
        };
        let reason = format!("nothing was changed; problem 1 of {}: {first}", problems.len());
        let body = json!({ "error": error, "reason": reason, "problems": problems, "not_honoured": not_honoured });
        return Ok((status, Json(body)).into_response());
    }
    let command = call.catalog.fit_to_level(Command::All(commands));
    call.catalog.check_keeps_administrator(&command)?;
    if !call.flag("dry_run") {
        call.operator.change(command).await?;
        tracing::info!(by = ?call.user.name, not_honoured = not_honoured.len(), "imported definitions");
    }
    if not_honoured.is_empty() { done() } else { found(json!({ "not_honoured": not_honoured })) }
}
