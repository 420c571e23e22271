//! Exports and imports definitions.

use anyhow::Context;
use axum::{http::StatusCode, response::IntoResponse};
use serde_json::{Value as Json, json};

use super::{
    ApiResult, Call,
    call::{done, found, off_thread},
};
use crate::{
    admin::{Definitions, Import, Outline, decode_text, definitions::export, json::joined},
    audit::{AuditEvent, Class},
    catalog::{Catalog, Command},
    model::Name,
};

/// An export changes nothing, but is audited because it can have password hashes.
pub(super) async fn export(call: Call) -> ApiResult {
    let mut event = AuditEvent::new("definitions.exported", Class::Administration, &call.actor()).unpublished();
    if call.part("vhost").is_some() {
        event = event.name("vhost", &call.vhost()?.name);
    }
    call.operator.handles.audit().record([event]);
    off_thread(move || match call.part("vhost") {
        Some(_) => found(export::one_vhost(call.vhost()?, &call.catalog)),
        None => found(export::everything(&call.catalog, &call.cluster_name())),
    })
    .await
}

pub(super) async fn import(call: Call) -> ApiResult {
    let vhost = call.part("vhost").map(|_| call.vhost().map(|vhost| vhost.name.clone())).transpose()?;
    let (body, catalog, wants_preview) =
        (super::upload::file(&call).await?, call.catalog.clone(), call.flag("preview"));
    let (import, preview) = off_thread(move || check(&body, &catalog, vhost.as_ref(), wants_preview)).await?;
    import.log_built_in();
    let Import { commands, problems, conflicts, not_honoured, .. } = import;
    let report = joined(json!({ "not_honoured": not_honoured }), preview.unwrap_or_else(|| json!({})));
    if let Some(first) = problems.first() {
        let (status, error) = if conflicts == problems.len() {
            (StatusCode::CONFLICT, "conflict")
        } else {
            (StatusCode::BAD_REQUEST, "bad_request")
        };
        let reason = format!("nothing was changed; problem 1 of {}: {first}", problems.len());
        let body = joined(json!({ "error": error, "reason": reason, "problems": problems }), report);
        return Ok((status, axum::Json(body)).into_response());
    }
    let command = call.catalog.fit_to_level(Command::All(commands));
    call.catalog.check_keeps_administrator(&command)?;
    if !call.flag("dry_run") && !wants_preview {
        call.operator.change(command).await?;
        tracing::info!(by = ?call.user.name, not_honoured = not_honoured.len(), "imported definitions");
    }
    if not_honoured.is_empty() && !wants_preview { done() } else { found(report) }
}

/// Dry-runs the file, and also returns the fields of a preview if one is wanted.
fn check(
    file: &[u8],
    catalog: &Catalog,
    vhost: Option<&Name>,
    wants_preview: bool,
) -> anyhow::Result<(Import, Option<Json>)> {
    let definitions = Definitions::parse(file).context("cannot read the definitions")?;
    let outline = Outline::read(&decode_text(file)?)?;
    outline.check_has_definitions()?;
    let mut import = definitions.dry_run(catalog, vhost);
    let preview = wants_preview.then(|| joined(json!(import.preview(catalog)), json!({ "vhosts": outline.vhosts })));
    if vhost.is_some()
        && let Err(problem) = outline.check_fits_one_vhost()
    {
        // The other problems may only follow from the merging.
        import.problems = vec![problem.to_string()];
        import.conflicts = 0;
    }
    Ok((import, preview))
}
