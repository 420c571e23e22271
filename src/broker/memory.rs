//! Decides which of a shard's pages leave memory.

use std::cmp::Reverse;

use super::table::QueueTable;
use crate::{log::Evictable, model::Timestamp, store::Store};

#[derive(Default)]
pub(super) struct Memory {
    /// This much stayed after the last search. Searching visits every queue, so the next waits for real growth.
    left_over: usize,
}

impl Memory {
    /// Returns whether publishers are faster than the disk, and must wait for it.
    pub(super) fn is_behind(store: &Store, takes_writes: bool) -> bool {
        let may_be_stuck = !takes_writes || store.space.is_low;
        (takes_writes && store.is_paging_behind())
            || (may_be_stuck && store.resident > store.limits.memory_hard)
            || store.throttled_until.is_some()
    }

    /// Makes the next call search, as pages grow cold with time.
    pub(super) fn reconsider(&mut self) {
        self.left_over = 0;
    }

    /// Unless the disk `takes_writes`, only pages that are on it already can go.
    #[inline]
    pub(super) fn enforce(&mut self, table: &mut QueueTable, store: &mut Store, takes_writes: bool, now: Timestamp) {
        let staying = store.resident - store.evicting;
        let soft = store.limits.memory_soft;
        self.left_over = self.left_over.min(staying);
        if staying > soft.max(self.left_over + soft / 4) {
            self.evict(table, store, takes_writes, now);
        } else if store.unneeded > soft / 16 && takes_writes && !store.space.is_low {
            evict_unneeded(table, store, now);
        }
    }

    fn evict(&mut self, table: &mut QueueTable, store: &mut Store, takes_writes: bool, now: Timestamp) {
        let mut pages: Vec<_> = table.queues().flat_map(|queue| queue.evictable(now, store)).collect();
        pages.retain(|page| takes_writes || page.is_on_disk);
        // Large pages make few files, and among equals the newest is needed last.
        pages.sort_unstable_by_key(|page| Reverse((page.is_cold, page.size.ilog2(), page.first)));
        for Evictable { queue, first, is_cold, is_on_disk, size, .. } in pages {
            let target = if is_cold { store.limits.memory_soft / 4 * 3 } else { store.limits.hot_memory_target() };
            let staying = store.resident - store.evicting;
            if staying <= target {
                break;
            }
            // While disk space is low, a page is written only if the memory limit requires it and it fits. A write that
            // fails would make a checkpoint start again.
            let must_stay = staying <= store.limits.hot_memory_target() || size as u64 > store.space.overdraft;
            if store.space.is_low && !is_on_disk && must_stay {
                continue;
            }
            if let Some(queue) = table.stored(queue) {
                queue.messages_mut().levels.evict(first, store);
            }
        }
        self.left_over = store.resident - store.evicting;
    }
}

#[cold]
fn evict_unneeded(table: &mut QueueTable, store: &mut Store, now: Timestamp) {
    store.unneeded = 0;
    let pages = table.queues().flat_map(|queue| queue.internal_evictable(now, store)).filter(|page| page.is_unneeded);
    for Evictable { queue, first, .. } in pages.collect::<Vec<_>>() {
        if let Some(queue) = table.stored(queue) {
            queue.messages_mut().levels.evict(first, store);
        }
    }
}
