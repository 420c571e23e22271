//! Sends a published message to its queues, and says which of them took it if not all did.

use std::collections::HashSet;

use axum::{Json, http::StatusCode, response::IntoResponse};
use serde_json::json;

use super::{ApiResult, Call, call::found};
use crate::{
    admin::operator::QueueStatus,
    catalog::{Overflow, QueueEntry},
    endpoint::ConfirmMode,
    model::{MessageParts, QueueAddress},
};

/// A refusal names a publish and not a queue, so each queue that may refuse gets a publish of its own. Those copies take
/// this many bytes at most. Any further such queues share one publish, and all the others share another.
const COPIES_SIZE_MAX: usize = 64 << 20;
/// A sentence names this many queues at most.
const NAMED_MAX: usize = 10;

#[derive(Default)]
struct Outcome {
    accepted: Vec<String>,
    refused: Vec<String>,
    /// These may have the message or not.
    unconfirmed: Vec<String>,
}

pub(super) async fn send(call: &Call, message: &MessageParts<'_>, queues: &[QueueAddress]) -> ApiResult {
    let may_refuse = |queue: &QueueAddress| {
        let settings = call.catalog.queue(*queue).map(|queue| &queue.rules.settings);
        queue.is_relayed() || settings.is_some_and(|it| it.overflow != Overflow::DropHead || it.dedup_window.is_some())
    };
    let (mut alone, mut others): (Vec<_>, Vec<_>) = queues.iter().copied().partition(may_refuse);
    let (body_size, copies_max) = (message.body.as_bytes().len() as u64, COPIES_SIZE_MAX / message.size().max(1));
    let mut further = Vec::new();
    if alone.len() > copies_max {
        // The full queues get the copies, so that the shared publish is likely to be taken.
        let statuses = call.operator.queues(alone.iter().filter_map(|it| call.catalog.queue(*it)).collect()).await;
        let full: HashSet<_> = statuses.iter().filter(|it| is_full(it, body_size)).map(|it| it.entry.address).collect();
        alone.sort_by_key(|queue| !full.contains(queue));
        further = alone.split_off(copies_max);
    }
    further.sort_unstable();
    others.sort_unstable();

    let mut client = call.operator.client();
    let groups = alone.chunks(1).chain([&further[..], &others]).filter(|group| !group.is_empty());
    let publishes: Vec<_> = groups.map(|group| (client.publish(message, group, ConfirmMode::On), group)).collect();
    let refusals = client.confirm().await;
    if refusals.is_empty() {
        return found(json!({ "routed": true }));
    }

    let (mut outcome, mut on_other_nodes) = (Outcome::default(), Vec::new());
    for (number, group) in publishes {
        let entries = group.iter().filter_map(|queue| call.catalog.queue(*queue));
        match group {
            _ if !refusals.contains(&number) => outcome.accepted.extend(entries.map(name_of)),
            [queue] if queue.is_relayed() => on_other_nodes.extend(entries),
            [queue] if may_refuse(queue) => outcome.refused.extend(entries.map(name_of)),
            _ => outcome.unconfirmed.extend(entries.map(name_of)),
        }
    }
    // A queue that is out of reach causes the same refusal as a full one, but may have the message.
    for status in call.operator.queues(on_other_nodes).await {
        let list = if is_full(&status, body_size) { &mut outcome.refused } else { &mut outcome.unconfirmed };
        list.push(name_of(&status.entry));
    }
    outcome.into_refusal()
}

fn is_full(status @ QueueStatus { entry, report, .. }: &QueueStatus, body_size: u64) -> bool {
    let settings = &entry.rules.settings;
    let is_at_limit = settings.max_length.is_some_and(|limit| report.ready >= limit)
        || settings.max_length_bytes.is_some_and(|limit| report.ready_bytes + body_size > limit);
    status.is_running() && settings.overflow != Overflow::DropHead && is_at_limit
}

/// A delayed exchange's queue is hidden, so it goes by the exchange's name.
fn name_of(queue: &QueueEntry) -> String {
    queue.spec.delayed_exchange().unwrap_or(queue.spec.name.as_short()).to_string()
}

impl Outcome {
    fn into_refusal(mut self) -> ApiResult {
        let mut sentences = vec![match self.accepted.is_empty() {
            true => "Unable to publish message.".to_owned(),
            false => "Only some of the queues took the message, and would get it again if it were repeated.".to_owned(),
        }];
        for (start, queues) in [
            ("Taken by", &mut self.accepted),
            ("Refused for lack of room by", &mut self.refused),
            ("Perhaps taken by these, which are full or out of reach:", &mut self.unconfirmed),
        ] {
            queues.sort();
            if !queues.is_empty() {
                sentences.push(format!("{start} {}.", listed(queues)));
            }
        }
        let body = json!({
            "error": "bad_request",
            "reason": sentences.join(" "),
            "accepted": self.accepted,
            "refused": self.refused,
            "unconfirmed": self.unconfirmed,
        });
        Ok((StatusCode::BAD_REQUEST, Json(body)).into_response())
    }
}

fn listed(queues: &[String]) -> String {
    let named: Vec<_> = queues.iter().take(NAMED_MAX).map(|name| format!("'{name}'")).collect();
    match queues.len() - named.len() {
        0 => named.join(", "),
        rest => format!("{} and {rest} more", named.join(", ")),
    }
}
