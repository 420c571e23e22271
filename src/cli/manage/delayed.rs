//! Browses the delayed messages of a queue or an exchange, and delivers or cancels one.

use anyhow::{Context as _, ensure};
use serde_json::json;

use super::{
    api::Request,
    context::{Context, Object},
    messages::Page,
};

pub(super) fn browse(context: &Context, holder: &Object<'_>, page: &Page) -> anyhow::Result<()> {
    page.show(context, holder, route(context, holder)?, "no delayed messages")
}

pub(super) fn deliver(context: &Context, holder: &Object<'_>, handle: &str) -> anyhow::Result<()> {
    let request = route(context, holder)?.join([handle, "deliver"]);
    request.post(&json!({})).with_context(|| format!("cannot deliver the message of {holder}"))?;
    context.done(&format!("delivered the delayed message {handle} of {holder}"))
}

pub(super) fn cancel(context: &Context, holder: &Object<'_>, handle: &str) -> anyhow::Result<()> {
    let request = route(context, holder)?.join([handle]);
    context.confirm(&format!("drop the delayed message {handle:?} of {holder}"))?;
    request.delete().with_context(|| format!("cannot cancel the message of {holder}"))?;
    context.done(&format!("cancelled the delayed message {handle} of {holder}"))
}

fn route<'a>(context: &Context, holder: &Object<'a>) -> anyhow::Result<Request<'a>> {
    context.api.require_shardmq("managing delayed messages")?;
    ensure!(
        holder.get()?["messages_delayed"].is_u64(),
        "{holder} has no count of delayed messages: it cannot hold any, it is out of reach, or the broker is too old"
    );
    Ok(holder.request.join(["delayed"]))
}
