//! Pauses, parked and delayed messages, ordered groups and de-duplication.

use super::page::{Page, exchange_labels, queue_labels};
use crate::{admin::operator::QueueStatus, catalog::QueueSettings, queue::WorkReport};

/// A queue has a series only for the features that it uses. Groups are no label, as clients choose their names.
pub(super) fn add_features(page: &mut Page, queues: &[QueueStatus]) {
    let mut add = |name: &str, help: &str, read: fn(&QueueSettings, &WorkReport) -> Option<f64>| {
        let each = queues.iter().filter_map(|QueueStatus { entry, report, .. }| {
            let value = read(&entry.rules.settings, &report.work)?;
            Some((queue_labels(&entry.spec), value))
        });
        page.series(&format!("shardmq_queue_{name}"), help, each);
    };
    add("paused", "An operator has stopped the queue's deliveries", |settings, _| settings.is_paused.then_some(1.0));
    add("messages_delayed", "Messages that wait for their due time or a retry", |_, work| {
        (work.delayed > 0).then_some(work.delayed as f64)
    });
    add("next_due_timestamp_seconds", "When the next delayed message is due", |_, work| {
        work.next_due.map(|time| time.0 as f64 / 1e3)
    });
    add("messages_blocked", "Ready messages that wait for an earlier one of their group", |settings, work| {
        settings.groups().map(|_| work.blocked as f64)
    });
    add("largest_blocked_group_messages", "The most messages that one group blocks", |settings, work| {
        settings.groups().map(|_| work.blocked_groups.first().map_or(0.0, |(_, blocked)| *blocked as f64))
    });
    add("dedup_keys", "De-duplication keys that the queue remembers", |settings, work| {
        settings.dedup_window.map(|_| work.dedup_keys as f64)
    });
    add("messages_duplicate_total", "Publishes that were not stored, as duplicates", |settings, work| {
        settings.dedup_window.map(|_| work.duplicates as f64)
    });
}

pub(super) fn add_parked(page: &mut Page, queues: &[QueueStatus]) {
    let parking = queues.iter().filter(|queue| queue.entry.spec.is_quorum() || queue.report.undelivered.parked > 0);
    let parked = parking.map(|queue| (queue_labels(&queue.entry.spec), queue.report.undelivered.parked as f64));
    page.series("shardmq_queue_messages_parked", "Messages that have passed the default delivery limit", parked);
}

pub(super) fn add_delayed_exchanges(page: &mut Page, delay_queues: &[QueueStatus]) {
    let each = delay_queues.iter().filter_map(|QueueStatus { entry, report, .. }| {
        let labels = exchange_labels(&entry.spec.vhost, entry.spec.delayed_exchange()?);
        Some((labels, report.held_by_exchange() as f64))
    });
    page.series("shardmq_exchange_messages_delayed", "Messages that the delayed exchange holds", each);
}
