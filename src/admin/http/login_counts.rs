//! Shows and resets each node's counts of logins.

use serde_json::json;

use super::{ApiResult, Call, call::done};

pub(super) async fn list(call: Call) -> ApiResult {
    let logins = call.operator.logins(call.named_node()?, false).await?;
    let rows = logins.by_protocol().map(|(protocol, counts)| {
        json!({
            "protocol": protocol,
            "auth_attempts": counts.total(),
            "auth_attempts_succeeded": counts.succeeded,
            "auth_attempts_failed": counts.failed,
        })
    });
    call.list(rows.into()).await
}

pub(super) async fn reset(call: Call) -> ApiResult {
    call.operator.logins(call.named_node()?, true).await?;
    done()
}
