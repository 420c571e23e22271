//! A queue's figures, for an operator. They are worked out when asked for, page by page.

use serde::{Deserialize, Serialize};

use super::Queue;
use crate::model::{ConsumerId, Reading, Timestamp};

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
        QueueReport {
            ready: self.lanes.ready(),
            unacked: live - self.lanes.ready() - self.dead_letters.count(),
            ready_bytes,
            unacked_bytes: bytes.saturating_sub(ready_bytes),
            paged_out,
            memory: memory as u64,
            consumers: self.consumers.count(),
            active: self.consumers.active(),
            flows: self.meter.read(now),
        }
    }
}
