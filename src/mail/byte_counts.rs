//! Counts the bytes that a shard's queues hold or have in flight, for each queue and in total.

use crate::model::IdMap;

#[derive(Default)]
pub struct ByteCounts {
    by_queue: IdMap<u64, usize>,
    total: usize,
}

impl ByteCounts {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn set(&mut self, queue: u64, size: usize) {
        let before = if size > 0 { self.by_queue.insert(queue, size) } else { self.by_queue.remove(&queue) };
        self.total = self.total + size - before.unwrap_or(0);
    }
}
