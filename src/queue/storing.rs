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
        for (number, lane) in recovered.lanes {
            self.lanes.numbered(number).recover(lane, store);
        }
        self.metadata.latest = recovered.metadata.map(Box::new);
        if let Some(metadata) = self.metadata.latest.as_mut().filter(|_| !recovered.is_window_reliable) {
            metadata.window_ends = None;
        }
        if self.address.is_replicated() {
            return self.follow();
        }
        // A clean stop has recorded each delivery.
        let stored_ends = self.metadata.latest.as_ref().and_then(|metadata| metadata.window_ends.clone());
        let window_ends = if recovered.stopped_cleanly { Some(Vec::new()) } else { stored_ends };
        self.take_over(window_ends.as_deref(), store);
    }

    pub fn evictable(&self, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let is_read = self.consumers.count() > 0 || now.since(self.last_get) < POLLING_INTERVAL_MAX;
        // A front that left while its consumer asks for a loan would be loaded, asked for and evicted without end.
        let is_claimed = self.consumers.asked() > 0;
        self.lanes.iter().flat_map(move |lane| {
            let claimed = is_claimed.then(|| lane.pages.get(lane.page_index(lane.front_position()))).flatten();
            lane.evictable(is_read, now, store).filter(move |page| claimed.is_none_or(|it| it.first != page.first))
        })
    }

    pub fn evict(&mut self, first: u64, store: &mut Store) {
        self.lanes.holding(first).evict(first, store);
    }

    pub fn take_report(&mut self, report: Report, store: &mut Store) {
        match report {
            Report::Written { first, size, .. } => self.lanes.holding(first).written(first, size, store),
            Report::Shrunk { first, size, .. } => self.lanes.holding(first).shrunk(first, size),
            Report::Loaded { first, entries, .. } => self.lanes.holding(first).loaded(first, entries, store),
            Report::Journaled { .. } | Report::WindowsVoided { .. } | Report::NotRemoved(_) => {}
        }
    }

    pub fn shrink_sparse_segments(&mut self, store: &mut Store) {
        self.lanes.iter_mut().for_each(|lane| lane.shrink_sparse_segments(store));
    }

    pub fn note_rotation(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.note_rotation());
    }

    pub fn checkpoint(&mut self, store: &mut Store) {
        if self.address.is_replicated() {
            // A message that has come since the rotation may have its entry in the old journal.
            self.note_rotation();
        }
        self.lanes.iter_mut().for_each(|lane| lane.checkpoint(store));
        if let Some(metadata) = &self.metadata.latest {
            store.record_metadata(self.address, metadata);
        }
    }

    /// A replica cannot know what later leaders deliver, so only its log speaks of that.
    pub fn record_deliveries(&self, store: &mut Store) {
        if !self.address.is_replicated() {
            self.lanes.iter().for_each(|lane| lane.record_deliveries(store));
        }
    }

    /// Gives back the memory and the files of a deleted queue.
    pub fn discard(mut self, store: &mut Store) {
        self.lanes.iter_mut().for_each(|lane| lane.discard(store));
    }
}
