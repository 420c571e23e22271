//! The queues that this node hosts or leads, in total and one by one.

use super::{
    Readings,
    clients::DELIVERY_COUNTERS,
    page::{Page, queue_labels},
};
use crate::{catalog::QueueSpec, model::Flow, queue::QueueReport};

/// A metric's name and help, and how to read it.
type Figure = (&'static str, &'static str, fn(&QueueReport) -> u64);

const DEPTHS: [Figure; 3] = [
    ("queue_messages", "Ready, unacknowledged and delayed messages", QueueReport::messages),
    ("queue_messages_ready", "Messages that wait for a consumer", |queue| queue.ready),
    ("queue_messages_unacked", "Messages that wait for an acknowledgement", |queue| queue.unacked),
];
const CONSUMERS: Figure = ("queue_consumers", "Consumers of queues", |queue| queue.consumers.into());
const CONTENTS: [Figure; 6] = [
    ("queue_messages_bytes", "The size of all bodies", |it| it.ready_bytes + it.unacked_bytes + it.work.delayed_bytes),
    ("queue_messages_ready_bytes", "The size of the ready bodies", |queue| queue.ready_bytes),
    ("queue_messages_unacked_bytes", "The size of the unacknowledged bodies", |queue| queue.unacked_bytes),
    ("queue_messages_ram", "Messages in memory", |queue| queue.messages().saturating_sub(queue.paged_out)),
    ("queue_messages_paged_out", "Messages that are only on disk", |queue| queue.paged_out),
    ("queue_process_memory_bytes", "The memory that queues take", |queue| queue.memory),
];

/// Unlike RabbitMQ's, the page of totals has each queue's depth and consumers too.
pub(super) fn add_totals(page: &mut Page, Readings { queues, .. }: &Readings) {
    for (name, help, read) in DEPTHS.into_iter().chain([CONSUMERS]).chain(CONTENTS) {
        page.figure(name, help, queues.iter().map(|queue| read(&queue.report)).sum());
    }
    for (name, help, read) in DEPTHS.into_iter().chain([CONSUMERS]) {
        let each = queues.iter().map(|queue| (queue_labels(&queue.entry.spec), read(&queue.report) as f64));
        page.series(&format!("rabbitmq_detailed_{name}"), help, each);
    }
}

pub(super) fn add_depths(page: &mut Page, readings: &Readings) {
    for (name, help, read) in DEPTHS {
        add_each(page, readings, name, help, read);
    }
}

pub(super) fn add_consumers(page: &mut Page, readings: &Readings) {
    let (name, help, read) = CONSUMERS;
    add_each(page, readings, name, help, read);
}

pub(super) fn add_contents(page: &mut Page, readings: &Readings) {
    for (name, help, read) in CONTENTS {
        add_each(page, readings, name, help, read);
    }
    let mut add = |name, help, read: fn(&QueueReport) -> Option<f64>| {
        let each = readings.queues.iter().filter_map(|it| Some((queue_labels(&it.entry.spec), read(&it.report)?)));
        page.figures(name, help, each);
    };
    for name in ["queue_consumer_utilisation", "queue_consumer_capacity"] {
        add(name, "The recent share of time in which no message waited for a consumer", |queue| {
            Some(queue.activity.as_ref().map_or(0.0, |activity| activity.utilisation))
        });
    }
    add("queue_head_message_timestamp", "The timestamp property of the first message", |queue| {
        Some(queue.head_timestamp()? as f64)
    });
}

pub(super) fn add_deliveries(page: &mut Page, readings: &Readings) {
    for (name, flow, help) in DELIVERY_COUNTERS {
        add_each(page, readings, &format!("queue_{name}"), help, |queue| queue.flows.count(&[flow]));
    }
}

pub(super) fn add_publishes(page: &mut Page, readings: &Readings) {
    let name = "queue_exchange_messages_published_total";
    add_each(page, readings, name, "Messages that reached the queue", |queue| queue.flows.count(&[Flow::Publish]));
}

/// Queries join on this to learn a queue's type.
pub(super) fn add_info(page: &mut Page, Readings { queues, .. }: &Readings) {
    let series = |queue: &QueueSpec| {
        let details = vec![type_label(queue.is_quorum()), ("membership", "leader".into())];
        ([queue_labels(queue), details].concat(), 1.0)
    };
    page.figures("queue_info", "The queue's type", queues.iter().map(|queue| series(&queue.entry.spec)));
}

pub(super) fn type_label(is_quorum: bool) -> (&'static str, String) {
    ("queue_type", if is_quorum { "rabbit_quorum_queue" } else { "rabbit_classic_queue" }.into())
}

fn add_each(page: &mut Page, readings: &Readings, name: &str, help: &str, read: impl Fn(&QueueReport) -> u64) {
    let each = readings.queues.iter().map(|queue| (queue_labels(&queue.entry.spec), read(&queue.report) as f64));
    page.figures(name, help, each);
}
