//! Bounds the entries that a shard's followers hold for a disk that is slow or stalled.
//!
//! Leaders bound what they have in flight, but they start afresh with each link and each term, they cannot see how far
//! paging lags, and they may have more memory. So a shard drops appends beyond its own limit, and Raft sends them again.

use std::collections::VecDeque;

use crate::store::Store;

#[derive(Default)]
pub(super) struct Intake {
    /// Each size comes with the serial of the journal append that has those bytes.
    unsynced: VecDeque<(u64, usize)>,
    total: usize,
}

impl Intake {
    pub(super) fn is_full(&self, store: &Store) -> bool {
        self.total >= store.limits.memory_hard || is_paging_behind(store)
    }

    /// Counts bytes that go to the journal in this turn.
    pub(super) fn add(&mut self, size: usize, store: &mut Store) {
        let append = store.await_sync();
        self.total += size;
        match self.unsynced.back_mut() {
            Some((last, last_size)) if *last == append => *last_size += size,
            _ => self.unsynced.push_back((append, size)),
        }
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        while let Some((_, size)) = self.unsynced.pop_front_if(|(append, _)| *append <= serial) {
            self.total -= size;
        }
    }
}

/// A leader slows its publishers much earlier, so this holds only on a disk that is slower than the leader's.
pub(super) fn is_paging_behind(store: &Store) -> bool {
    store.evicting > store.limits.memory_hard
}
