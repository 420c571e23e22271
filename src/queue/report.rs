//! A queue's figures, for an operator. They are worked out when asked for, page by page.

use serde::{Deserialize, Serialize};

use super::{DropCounts, Queue};
use crate::model::{ConsumerId, Reading, Timestamp};

/// Sent between nodes by position: never reorder or change a field.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub ready: u64,
    pub unacked: u64,
    /// Of the bodies. For a page on disk that is partly settled, it is the page's average.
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
    /// The shard adds these, because they outlast a leader's term.
    pub dropped: DropCounts,
}

impl Queue {
    pub fn report(&self, now: Timestamp) -> QueueReport {
        let (mut live, mut bytes, mut paged_out, mut memory) = (0, 0, 0, size_of::<Self>());
        for page in self.lanes.iter().flat_map(|lane| &lane.pages) {
            live += u64::from(page.live);
            bytes += page.body_size;
            paged_out += if page.slots().is_none() { u64::from(page.live) } else { 0 };
            memory += page.size;
        }
        let ready_bytes = self.lanes.iter().map(|lane| lane.measure_ready_bytes()).sum();
        let parked = self.lanes.iter().flat_map(|lane| lane.parked.waiting().iter().map(|it| lane.measure(it)));
        let parked_bytes: u64 = parked.sum();
        QueueReport {
            ready: self.lanes.ready(),
            unacked: live - self.lanes.ready() - self.lanes.parked() - self.dead_letters.count(),
            ready_bytes,
            unacked_bytes: bytes.saturating_sub(ready_bytes + parked_bytes),
            paged_out,
            memory: memory as u64,
            consumers: self.consumers.count(),
            active: self.consumers.active(),
            flows: self.meter.read(now),
            undelivered: Undelivered { parked: self.lanes.parked(), dropped: DropCounts::default() },
        }
    }
}
