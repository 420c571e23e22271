//! Bytes that a shard's replicas or relays hold, each and together.

use crate::model::IdMap;

#[derive(Default)]
pub(super) struct Tally {
    by_queue: IdMap<u64, usize>,
    total: usize,
}

impl Tally {
    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn set(&mut self, queue: u64, size: usize) {
        let before = if size > 0 { self.by_queue.insert(queue, size) } else { self.by_queue.remove(&queue) };
        self.total = self.total + size - before.unwrap_or(0);
    }
}
