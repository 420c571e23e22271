//! Moves or redrives all of a queue's messages, or the first few.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::{ApiError, ApiResult, Call, call::found, messages::run_uncancelled};
use crate::{
    admin::{
        json::{self, Text},
        operator::Destination,
    },
    amqp::ShortStr,
    catalog::{Action, QueueEntry, Resource},
    mail::Subset,
};

pub(super) async fn move_to_queue(mut call: Call) -> ApiResult {
    call.await_lease().await?;
    let source = source_of_move(&call)?;
    let target = target_of_move(&call, &source)?;
    move_messages(&call, source, Destination::Queue(target)).await
}

pub(super) fn target_of_move(call: &Call, source: &QueueEntry) -> Result<QueueEntry, ApiError> {
    #[derive(Deserialize)]
    struct Request {
        to: Text,
    }
    let Request { to } = json::read(call.fields()?)?;
    let target = call.vhost()?.queue(to.0.as_short())?;
    if target.address == source.address {
        return Err(ApiError::bad_request("a queue's messages cannot be moved to itself"));
    }
    Ok(target.clone())
}

pub(super) async fn redrive(mut call: Call) -> ApiResult {
    call.await_lease().await?;
    move_messages(&call, source_of_move(&call)?, Destination::WhereItDied).await
}

/// A move takes the permissions that a client would need to do the same.
pub(super) fn source_of_move(call: &Call) -> Result<QueueEntry, ApiError> {
    let (vhost, grants) = call.vhost_and_grants()?;
    grants.check(Action::Write, Resource::exchange(&vhost.name, ShortStr::default()))?;
    call.queue_for(Action::Read).cloned()
}

async fn move_messages(call: &Call, source: QueueEntry, destination: Destination) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        count: Option<u64>,
        parked: Option<bool>,
    }
    let fields = call.fields()?;
    // To ignore such a field would move the whole queue in place of a few messages.
    if let Some(name) = ["id", "ids", "search"].into_iter().find(|name| fields.contains_key(*name)) {
        return Err(ApiError::bad_request(format_args!(
            "this route takes messages from the front, and has no '{name}'; messages/move and messages/redrive take ids"
        )));
    }
    let Request { count, parked } = json::read(fields)?;
    let mut client = call.operator.client();
    let user = call.user.name.clone();
    let call = call.clone();
    found(run_uncancelled(move |answer| async move {
        let is_refused = || {
            let allowed = call.renewed().and_then(|call| source_of_move(&call));
            allowed.is_err_and(|error| error.status == StatusCode::UNAUTHORIZED)
        };
        let must_stop = || answer.is_closed() || is_refused();
        let count = count.unwrap_or(u64::MAX);
        let moved = match (destination, parked) {
            (Destination::WhereItDied, None) => client.redrive(&source, count, must_stop).await,
            (Destination::WhereItDied, Some(true)) => {
                let own = Destination::Queue(source.clone());
                client.move_messages((&source, Subset::Parked), own, count, must_stop).await
            }
            (target, Some(true)) => client.move_messages((&source, Subset::Parked), target, count, must_stop).await,
            (target, _) => client.move_messages((&source, Subset::Ready), target, count, must_stop).await,
        };
        let moved = moved.map_err(ApiError::from).map(|mut it| {
            if it.left > 0 && is_refused() {
                it.reasons.insert("the user may no longer move these messages".into());
            }
            tracing::info!(by = ?user, vhost = ?source.spec.vhost, queue = ?source.spec.name, moved = it.moved, left = it.left, "moved messages");
            json!({ "moved": it.moved, "left": it.left, "reasons": it.reasons })
        });
        answer.send(moved).ok();
    })
    .await?)
}
