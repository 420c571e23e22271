//! Gets, browses and moves messages.

use anyhow::Context;
use axum::http::StatusCode;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::sync::oneshot;

use super::{ApiError, ApiResult, Call, call::found};
use crate::{
    admin::{
        json::{self, Text},
        json_reader,
        operator::Destination,
    },
    amqp::ShortStr,
    catalog::{Action, QueueEntry, Resource},
    mail::{Found, Outcome, QueueCall},
    model::Flow,
    queue::Subset,
};

const BROWSED_MAX: u32 = 1000;
/// A get ends with the message that passes this size.
const GOT_SIZE_MAX: usize = 32 << 20;
/// As JSON, even an empty message takes about a kilobyte.
const GOT_MAX: u32 = 32 << 10;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Encoding {
    #[default]
    #[serde(alias = "auto")]
    String,
    Base64,
}

/// Which messages of a list a request wants, and how it wants their bodies.
#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) offset: u64,
    pub(super) count: u32,
    encoding: Encoding,
    truncate: Option<usize>,
}

impl Page {
    pub(super) fn of(call: &Call) -> Result<Self, ApiError> {
        let (offset, count) = (call.option("offset")?.unwrap_or(0), call.option("count")?.unwrap_or(20));
        if count > BROWSED_MAX {
            return Err(ApiError::bad_request(format_args!("count is {count}, but the most is {BROWSED_MAX}")));
        }
        let encoding = call.option::<String>("encoding")?.map(|name| json_reader::read(name.into()));
        let encoding = encoding.transpose().context("the parameter 'encoding' is not valid")?.unwrap_or_default();
        Ok(Self { offset, count, encoding, truncate: call.option("truncate")? })
    }

    /// Describes the page's message with this `index`. The whole list has `total` messages.
    pub(super) fn row(self, message: &Found, index: usize, total: u64) -> Json {
        let behind = total.saturating_sub(self.offset).saturating_sub(index as u64 + 1);
        describe(message, behind, self.encoding, self.truncate)
    }
}

pub(super) async fn browse(call: Call) -> ApiResult {
    let page = Page::of(&call)?;
    let subsets: &[Subset] = match call.option("parked")? {
        None => &[Subset::Ready, Subset::Parked],
        Some(false) => &[Subset::Ready],
        Some(true) => &[Subset::Parked],
    };
    browse_subsets(&call, subsets, page).await
}

/// A mode that requeues only browses, and takes nothing from the queue.
pub(super) async fn get(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        #[serde(deserialize_with = "json::number")]
        count: u32,
        ackmode: Mode,
        #[serde(default)]
        encoding: Encoding,
        #[serde(default = "unlimited", deserialize_with = "json::number")]
        truncate: u32,
    }
    #[derive(Deserialize)]
    enum Mode {
        #[serde(rename = "ack_requeue_true", alias = "reject_requeue_true")]
        Peek,
        #[serde(rename = "ack_requeue_false")]
        Take,
        #[serde(rename = "reject_requeue_false")]
        Reject,
    }
    fn unlimited() -> u32 {
        u32::MAX
    }
    let queue = call.queue_for(Action::Read)?.clone();
    let Request { count, ackmode, encoding, truncate } = json::read(call.fields()?)?;
    let count = count.min(GOT_MAX);
    let (outcome, truncate) = match ackmode {
        Mode::Peek => {
            let page = Page { offset: 0, count, encoding, truncate: Some(truncate as usize) };
            return browse_subsets(&call, &[Subset::Ready], page).await;
        }
        Mode::Take => (Outcome::Taken, Some(truncate as usize)),
        Mode::Reject => (Outcome::Rejected, Some(truncate as usize)),
    };
    let (vhost, operator) = (call.vhost()?.id, call.operator.clone());
    found(
        run_uncancelled(move |answer| async move {
            let mut client = operator.client();
            let mut messages = Vec::new();
            let mut positions = Vec::new();
            let mut size = 0;
            let get = QueueCall::Get { no_ack: outcome == Outcome::Taken };
            while messages.len() < count as usize && size < GOT_SIZE_MAX && !answer.is_closed() {
                let (mut got, remaining) = match client.fetch(&queue, get).await {
                    Ok(fetched) => fetched,
                    // An unreachable queue must not look like an empty one.
                    Err(error) if messages.is_empty() => return drop(answer.send(Err(error.into()))),
                    Err(_) => break,
                };
                let Some(got) = got.pop() else { break };
                size += got.message.view().size();
                positions.push(got.position);
                messages.push(describe(&got, remaining, encoding, truncate));
            }
            let allowed = check_still_readable(&call);
            let outcome = if answer.is_closed() || allowed.is_err() { Outcome::Unsent } else { outcome };
            for position in positions {
                client.settle(queue.address, position, outcome);
            }
            client.confirm().await;
            operator.traffic().meter(vhost).add(
                Flow::get(outcome == Outcome::Taken),
                messages.len() as u64,
                operator.handles.now(),
            );
            answer.send(allowed.map(|()| messages.into())).ok();
        })
        .await?,
    )
}

pub(super) async fn move_to_queue(mut call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        to: Text,
    }
    call.await_lease().await?;
    let source = source_of_move(&call)?;
    let Request { to } = json::read(call.fields()?)?;
    let target = call.vhost()?.queue(to.0.as_short())?;
    if target.address == source.address {
        return Err(ApiError::bad_request("a queue's messages cannot be moved to itself"));
    }
    move_messages(&call, source, Destination::Queue(target.clone())).await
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
    let Request { count, parked } = json::read(call.fields()?)?;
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

/// A handler is dropped when its client hangs up, but work that holds messages must go on to settle them.
async fn run_uncancelled<Work: Future<Output = ()> + Send + 'static>(
    work: impl FnOnce(oneshot::Sender<Result<Json, ApiError>>) -> Work,
) -> Result<Json, ApiError> {
    let (sender, answer) = oneshot::channel();
    tokio::spawn(work(sender));
    answer.await.expect("the work answers")
}

/// Browses the `subsets` as one list.
async fn browse_subsets(call: &Call, subsets: &[Subset], page: Page) -> ApiResult {
    let queue = call.queue_for(Action::Read)?;
    let mut client = call.operator.client();
    let (mut skip, mut count) = (page.offset, page.count);
    let mut shown = Vec::new();
    let mut total = 0;
    for &subset in subsets {
        let (messages, size) = client.browse(queue, subset, skip, count).await?;
        // An answer may also end at its size in bytes, and the list must have no gap.
        let is_cut = (messages.len() as u64) < size.saturating_sub(skip);
        count = if is_cut { 0 } else { count - messages.len() as u32 };
        skip = skip.saturating_sub(size);
        total += size;
        shown.extend(messages.into_iter().map(|message| (subset, message)));
    }
    check_still_readable(call)?;
    let rows = shown.iter().enumerate().map(|(index, (subset, message))| {
        let mut row = page.row(message, index, total);
        if *subset == Subset::Parked {
            row["parked"] = json!(true);
        }
        row
    });
    found(rows.collect())
}

/// Checks the permission again, since a queue may take long to answer when its messages are on disk or on another node.
fn check_still_readable(call: &Call) -> Result<(), ApiError> {
    let call = call.renewed()?;
    let (vhost, grants) = call.vhost_and_grants()?;
    Ok(grants.check(Action::Read, Resource::queue(&vhost.name, call.name("name").as_short()))?)
}

fn describe(
    Found { message, redelivered, .. }: &Found,
    behind: u64,
    encoding: Encoding,
    truncate: Option<usize>,
) -> Json {
    let parts = message.view().parts();
    let (body, size_max) = (parts.body.as_bytes(), truncate.unwrap_or(usize::MAX));
    let (payload, payload_encoding) = match str::from_utf8(body) {
        Ok(text) if encoding == Encoding::String => (text[..text.floor_char_boundary(size_max)].into(), "string"),
        _ => (BASE64_STANDARD.encode(&body[..body.len().min(size_max)]), "base64"),
    };
    json!({
        "payload": payload,
        "payload_encoding": payload_encoding,
        "payload_bytes": body.len(),
        "redelivered": redelivered,
        "exchange": parts.exchange.to_string(),
        "routing_key": parts.routing_key.to_string(),
        "message_count": behind,
        "properties": json::of_properties(&message.view().properties()),
    })
}
