//! Gets messages, and has what the other handlers of messages share.

use serde::Deserialize;
use serde_json::Value as Json;
use tokio::sync::oneshot;

use super::{
    ApiError, ApiResult, Call, browse,
    call::found,
    page::{Format, Page},
};
use crate::{
    admin::json,
    catalog::{Action, Resource},
    mail::{Outcome, QueueCall, Subset},
    model::Flow,
};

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
    let format = Format { encoding, truncate: truncate as usize };
    let outcome = match ackmode {
        Mode::Peek => return browse::browse(&call, &queue, &[Subset::Ready], false, Page::new(0, count, format)).await,
        Mode::Take => Outcome::Taken,
        Mode::Reject => Outcome::Rejected,
    };
    let (vhost, operator) = (call.vhost()?.id, call.operator.clone());
    found(
        run_uncancelled(move |answer| async move {
            let mut client = operator.client();
            let mut messages = Vec::new();
            let mut positions = Vec::new();
            let mut size = 0;
            let (is_traced, mut traced) = (call.vhost().is_ok_and(|vhost| vhost.is_traced), Vec::new());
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
                messages.push(format.describe(&got, remaining));
                traced.extend(is_traced.then_some((got.message, got.redelivered)));
            }
            let allowed = check_still_readable(&call);
            let outcome = if answer.is_closed() || allowed.is_err() { Outcome::Unsent } else { outcome };
            if is_traced && outcome != Outcome::Unsent {
                operator.trace_gets(traced, queue.address, queue.spec.vhost.clone(), super::trace::client_of(&call));
            }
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

/// A handler is dropped when its client hangs up, but work that holds messages must go on to settle them.
pub(super) async fn run_uncancelled<Work: Future<Output = ()> + Send + 'static>(
    work: impl FnOnce(oneshot::Sender<Result<Json, ApiError>>) -> Work,
) -> Result<Json, ApiError> {
    let (sender, answer) = oneshot::channel();
    tokio::spawn(work(sender));
    answer.await.expect("the work answers")
}

/// Checks the permission again, since a queue may take long to answer when its messages are on disk or on another node.
pub(super) fn check_still_readable(call: &Call) -> Result<(), ApiError> {
    let call = call.renewed()?;
    let (vhost, grants) = call.vhost_and_grants()?;
    Ok(grants.check(Action::Read, Resource::queue(&vhost.name, call.name("name").as_short()))?)
}
