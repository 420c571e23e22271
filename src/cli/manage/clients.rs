//! An exchange's unroutable keys and a queue's publishers.

use anyhow::Context as _;
use serde_json::Value as Json;
use ureq::http::StatusCode;

use super::{
    api,
    context::{Context, Object},
    output::{self, Column},
};

const UNROUTABLE: &[Column] = &[
    ("key", "routing_key"),
    ("count", "count"),
    ("last", "last_at"),
    ("returned", "returned"),
    ("user", "user"),
    ("client", "user_provided_name"),
    ("connection", "connection_name"),
];

pub(super) const PUBLISHERS: &[Column] = &[
    ("publisher", "connection_name"),
    ("client", "user_provided_name"),
    ("user", "user"),
    ("in/s", "rate"),
    ("estimated", "rate_estimated"),
];

pub(super) fn show_unroutable(context: &Context, exchange: &Object<'_>) -> anyhow::Result<()> {
    context.api.require_shardmq("a list of unroutable keys")?;
    exchange.get()?;
    let keys = exchange.request.join(["unroutable"]).list();
    let mut keys = keys.with_context(|| format!("cannot list the unroutable keys of {exchange}"))?;
    context.print(&keys.clone().into(), || {
        for key in &mut keys {
            key["last_at"] = output::time(&key["last_at"]);
        }
        output::table(UNROUTABLE, &keys, "no unroutable keys")
    })
}

/// Gives `None` for a broker that has no such list.
pub(super) fn publishers(queue: &Object<'_>) -> anyhow::Result<Option<Json>> {
    let lacks_route = [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED];
    Ok(api::none_on_status(&lacks_route, queue.request.join(["publishers"]).get())?.filter(Json::is_array))
}
