//! What a shard asks of a queue to keep memory and disk in bounds, and to survive a restart.

use std::time::Duration;

use super::{Evictable, Queue};
use crate::{
    model::Timestamp,
    store::{RecoveredQueue, Report, Store},
};

/// A queue that is polled with `basic.get` at least this often keeps its front in memory.
const POLLING_INTERVAL_MAX: Duration = Duration::from_secs(10);

impl Queue {
    pub fn recover(&mut self, recovered: RecoveredQueue, store: &mut Store) {
        self.lane.recover(recovered, store);
    }

    pub fn evictable(&self, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let is_read = self.consumers.count() > 0 || now.since(self.last_get) < POLLING_INTERVAL_MAX;
        self.lane.evictable(is_read, now, store)
    }

    pub fn evict(&mut self, first: u64, store: &mut Store) {
        self.lane.evict(first, store);
    }

    pub fn take_report(&mut self, report: Report, store: &mut Store) {
        match report {
            Report::Written { first, size, .. } => self.lane.written(first, size, store),
            Report::Shrunk { first, size, .. } => self.lane.shrunk(first, size),
            Report::Loaded { first, entries, .. } => self.lane.loaded(first, entries, store),
            Report::Journaled { .. } => {}
        }
    }

    pub fn shrink_sparse_segments(&mut self, store: &mut Store) {
        self.lane.shrink_sparse_segments(store);
    }

    pub fn note_rotation(&mut self) {
        self.lane.note_rotation();
    }

    pub fn checkpoint(&mut self, store: &mut Store) {
        self.lane.checkpoint(store);
    }

    pub fn record_deliveries(&self, store: &mut Store) {
        self.lane.record_deliveries(store);
    }

    /// Gives back the memory and the files of a deleted queue.
    pub fn discard(mut self, store: &mut Store) {
        self.lane.discard(store);
    }
}
