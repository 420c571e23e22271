//! Bounds the loads that are under way, since a thousand queues may want their messages at once.

use std::{collections::VecDeque, mem};

use super::Limits;
use crate::model::QueueAddress;

/// A smaller read would cost about as much as one of this size.
pub const LOAD_SIZE_MIN: usize = 16 << 10;
/// One load takes at most this fraction of the free memory. So many readers end up with equal shares, and none
/// evicts what another has yet to use.
const SHARES: usize = 16;

#[derive(Default)]
pub struct Loads {
    /// These are the sizes of the loads that are under way, in order.
    sizes: VecDeque<usize>,
    total: usize,
    /// These pages wait for room. Each is named by its queue and its first position.
    deferred: VecDeque<(QueueAddress, u64)>,
}

impl Loads {
    /// Returns how many bytes to read now, of at most `size_max`. `None` means that the page has to wait, and
    /// is among those that [`take_deferred`](Self::take_deferred) gives. `resident` is what messages hold in memory.
    pub fn begin(
        &mut self,
        page: (QueueAddress, u64),
        size_max: usize,
        is_indivisible: bool,
        resident: usize,
        limits: &Limits,
    ) -> Option<usize> {
        if !self.has_room(limits) || !self.deferred.is_empty() {
            self.deferred.push_back(page);
            return None;
        }
        let share = (self.free_memory(resident, limits) / SHARES).max(LOAD_SIZE_MIN.min(limits.page / 4));
        let size = if is_indivisible { size_max } else { share.min(size_max) };
        self.sizes.push_back(size);
        self.total += size;
        Some(size)
    }

    /// Call it when the oldest load has been reported.
    pub fn end(&mut self) {
        self.total -= self.sizes.pop_front().unwrap_or(0);
    }

    pub fn has_room(&self, limits: &Limits) -> bool {
        self.total <= limits.memory_soft / 2
    }

    /// Without room, what is read ahead would evict what is needed now.
    pub fn has_room_to_read_ahead(&self, resident: usize, limits: &Limits) -> bool {
        self.deferred.is_empty() && self.free_memory(resident, limits) > 0
    }

    /// Returns the pages that had to wait, oldest first. They may no longer be needed, so have their queues ask again
    /// for as long as there is room. Give the rest to [`defer_again`](Self::defer_again).
    pub fn take_deferred(&mut self) -> VecDeque<(QueueAddress, u64)> {
        mem::take(&mut self.deferred)
    }

    pub fn defer_again(&mut self, mut pages: VecDeque<(QueueAddress, u64)>) {
        pages.append(&mut self.deferred);
        self.deferred = pages;
    }

    /// A discarded replica's pages must not be mistaken for those of the queue's next replica.
    pub fn forget(&mut self, queue: QueueAddress) {
        self.deferred.retain(|(other, _)| *other != queue);
    }

    fn free_memory(&self, resident: usize, limits: &Limits) -> usize {
        limits.hot_memory_target().saturating_sub(resident + self.total)
    }
}
