//! Bounds the segments that are being read, since a thousand queues may want theirs at once.

use std::{collections::VecDeque, mem};

use super::{Job, SegmentId, Store};
use crate::model::QueueAddress;

#[derive(Default)]
pub(super) struct Loads {
    /// Of those under way, in order.
    sizes: VecDeque<usize>,
    size: usize,
    /// Each page's queue and first position.
    deferred: VecDeque<(QueueAddress, u64)>,
}

impl Store {
    /// Has a segment of `size` bytes read, now or by way of [`resume_loads`](Self::resume_loads).
    pub fn load(&mut self, queue: QueueAddress, id: SegmentId, size: usize) {
        if self.has_room_to_load() && self.loads.deferred.is_empty() {
            self.loads.sizes.push_back(size);
            self.loads.size += size;
            self.submit(Job::Load { queue, id });
        } else {
            self.loads.deferred.push_back((queue, id.first));
        }
    }

    /// Otherwise, what is read ahead would push out what is needed now.
    pub fn has_room_to_read_ahead(&self) -> bool {
        self.loads.deferred.is_empty() && self.resident + self.loads.size < self.limits.memory_hard / 4 * 3
    }

    pub fn load_ended(&mut self) {
        self.loads.size -= self.loads.sizes.pop_front().unwrap_or(0);
    }

    /// The pages that had to wait, oldest first. They may no longer be needed, so their queues are to ask again, for as
    /// long as there is room. The rest go back through [`defer_again`](Self::defer_again).
    pub fn resume_loads(&mut self) -> VecDeque<(QueueAddress, u64)> {
        mem::take(&mut self.loads.deferred)
    }

    pub fn defer_again(&mut self, mut pages: VecDeque<(QueueAddress, u64)>) {
        pages.append(&mut self.loads.deferred);
        self.loads.deferred = pages;
    }

    pub fn has_room_to_load(&self) -> bool {
        self.loads.size <= self.limits.memory_soft / 2
    }
}
