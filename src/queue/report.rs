//! A queue's figures, for an operator. They are worked out when asked for, page by page.

use serde::{Deserialize, Serialize};

use super::{DropCounts, Queue, dispatcher::Dispatcher, levels::Levels};
use crate::model::{ConsumerId, Reading, Timestamp};

/// Sent between nodes by position: never reorder or change a field.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub ready: u64,
    pub unacked: u64,
    /// The sizes count only bodies. A message in a paged-out, partly settled page counts as the page's average.
    pub ready_bytes: u64,
    pub unacked_bytes: u64,
    /// Messages that are only on disk.
    pub paged_out: u64,
    pub memory: u64,
    pub consumers: u32,
    /// The single active consumer.
    pub active: Option<ConsumerId>,
    pub flows: Reading,
    /// It is sent beside the report, and only to nodes that ask for it.
    #[serde(skip)]
    pub undelivered: Undelivered,
}

/// The messages that a queue has given up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Undelivered {
    pub parked: u64,
    /// These are on their way to a dead-letter exchange.
    pub dead_letters: u64,
    /// The shard sets this if its disk is low on space, so that dead letters may have to wait.
    pub is_disk_low: bool,
    /// The shard adds these, because they outlast a leader's term.
    pub dropped: DropCounts,
}

impl QueueReport {
    /// `dead_letters` is the number of messages that are on their way to a dead-letter exchange.
    pub(super) fn new(levels: &Levels, dispatcher: &Dispatcher, dead_letters: u64, now: Timestamp) -> Self {
        let (mut messages, mut body_size, mut paged_out, mut parked_bytes) = (0, 0, 0, 0);
        let mut memory = size_of::<Queue>();
        for level in levels.all() {
            let usage = level.log().usage();
            messages += usage.messages;
            body_size += usage.body_size;
            paged_out += usage.paged_out;
            memory += usage.memory;
            for positions in level.parked.waiting().iter() {
                parked_bytes += level.log().body_size(positions.clone());
            }
        }
        let (ready, ready_bytes, parked) = (levels.ready(), levels.ready_bytes(), levels.parked());
        Self {
            ready,
            unacked: messages - ready - parked - dead_letters,
            ready_bytes,
            unacked_bytes: body_size.saturating_sub(ready_bytes + parked_bytes),
            paged_out,
            memory: memory as u64,
            consumers: dispatcher.consumers.count(),
            active: dispatcher.consumers.active(),
            flows: dispatcher.deliveries.meter.read(now),
            undelivered: Undelivered { parked, dead_letters, ..Undelivered::default() },
        }
    }
}
