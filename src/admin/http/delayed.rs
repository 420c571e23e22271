//! Browses the delayed messages of a queue or an exchange, and delivers or cancels one.

use axum::http::StatusCode;
use serde_json::json;

use super::{ApiError, ApiResult, Call, call::done, filter::Filter, moves::source_of_move, page::Page};
use crate::{
    catalog::{Action, QueueEntry},
    mail::{DelayedCall, DelayedHandle, QueueCall, Reply},
    model::{FeatureLevel, Timestamp},
};

/// The kind of object that the path names.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Queue,
    Exchange,
}

#[derive(Clone, Copy)]
enum Operation {
    Browse,
    Deliver,
    Cancel,
}

pub(super) async fn browse(call: Call, holder: Holder) -> ApiResult {
    let (queue, mut page) = (holder.queue_for(Operation::Browse, &call)?, Page::of(&call)?);
    if Filter::of(&call)?.is_some() {
        return Err(ApiError::bad_request("delayed messages cannot be searched, only ready and parked ones"));
    }
    let (mut client, mut skip) = (call.operator.client(), page.offset);
    // The queue's answer ends at a size that counts whole bodies, so a page may take several.
    let total = loop {
        let request = QueueCall::Delayed(DelayedCall::Browse { skip, count: page.room() });
        let (messages, total) = client.fetch(&queue, request).await?;
        for message in &messages {
            let Some(row) = page.add(message) else { break };
            let due = message.message.view().envelope().due().unwrap_or_default().at;
            row["due"] = json!(due);
            row["handle"] = json!(format_handle(DelayedHandle { position: message.position, due }));
        }
        skip += messages.len() as u64;
        if messages.is_empty() || skip >= total || page.room() == 0 {
            break total;
        }
    };
    // The user may have lost the permission while the messages came from the disk or from another node.
    holder.queue_for(Operation::Browse, &call.renewed()?)?;
    page.answer(total).await
}

pub(super) async fn deliver(call: Call, holder: Holder) -> ApiResult {
    let queue = holder.queue_for(Operation::Deliver, &call)?;
    change(&call, &queue, DelayedCall::Deliver, "delivered a delayed message early").await
}

pub(super) async fn cancel(call: Call, holder: Holder) -> ApiResult {
    let queue = holder.queue_for(Operation::Cancel, &call)?;
    change(&call, &queue, DelayedCall::Cancel, "cancelled a delayed message").await
}

async fn change(call: &Call, queue: &QueueEntry, request: fn(DelayedHandle) -> DelayedCall, event: &str) -> ApiResult {
    let text = call.part("handle").unwrap_or_default();
    let handle = parse_handle(text).ok_or_else(|| {
        ApiError::bad_request(format_args!("'{text}' is not a handle; browsing gives each delayed message's handle"))
    })?;
    let Reply::Done = call.operator.client().call(queue, QueueCall::Delayed(request(handle))).await? else {
        let reason = format_args!(
            "no delayed message has the handle '{text}': it has come due or been cancelled, or got a new handle when \
             the delayed messages were sorted; browse them again"
        );
        return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", reason));
    };
    tracing::info!(by = ?call.user.name, vhost = ?queue.spec.vhost, from = ?call.name("name"), handle = text, "{event}");
    done()
}

impl Holder {
    /// Gives the queue that has the messages, if the user and the cluster's feature level allow the operation.
    fn queue_for(self, operation: Operation, call: &Call) -> Result<QueueEntry, ApiError> {
        let queue = match (self, operation) {
            (Self::Queue, Operation::Browse | Operation::Cancel) => call.queue_for(Action::Read)?.clone(),
            (Self::Queue, Operation::Deliver) => source_of_move(call)?,
            (Self::Exchange, _) => queue_of_exchange(operation, call)?,
        };
        call.operator.check_feature_level(&call.catalog, FeatureLevel::SAFE_DEFAULTS)?;
        Ok(queue)
    }
}

/// The messages are not one reader's, so changing them takes the permission to publish, or to delete the exchange.
fn queue_of_exchange(operation: Operation, call: &Call) -> Result<QueueEntry, ApiError> {
    let (_, grants) = call.vhost_and_grants()?;
    let not_delayed = || ApiError::bad_request("only an x-delayed-message exchange holds messages");
    let exchange = call.exchange()?.ok_or_else(not_delayed)?;
    grants.check_reading_all(exchange)?;
    match operation {
        Operation::Browse => {}
        Operation::Deliver => grants.check(Action::Write, exchange.spec.resource())?,
        Operation::Cancel => grants.check(Action::Configure, exchange.spec.resource())?,
    }
    exchange.delay_queue.clone().ok_or_else(not_delayed)
}

fn format_handle(DelayedHandle { position, due }: DelayedHandle) -> String {
    format!("{position:x}-{:x}", due.0)
}

fn parse_handle(text: &str) -> Option<DelayedHandle> {
    let (position, due) = text.split_once('-')?;
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    Some(DelayedHandle { position: number(position)?, due: Timestamp(number(due)?) })
}
