//! Counts the bytes of a level's ready bodies, for `x-max-length-bytes`.
//!
//! A message that becomes ready while it is paged out may count as its page's average. The count is kept for each page,
//! so that such an estimate can be corrected by loading the page, and ends with the page's last ready message.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::log::Log;

/// A page is known by its first position.
#[derive(Default)]
pub(super) struct ReadyBytes {
    total: u64,
    by_page: BTreeMap<u64, ReadyInPage>,
    estimated_pages: BTreeSet<u64>,
}

#[derive(Default)]
struct ReadyInPage {
    messages: u64,
    body_size: u64,
}

impl ReadyBytes {
    pub(super) fn of(ready: impl Iterator<Item = Range<u64>>, log: &Log) -> Self {
        let mut counted = Self::default();
        for positions in ready {
            counted.add(positions, log);
        }
        counted
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn first_estimated_page(&self) -> Option<u64> {
        self.estimated_pages.first().copied()
    }

    pub(super) fn add(&mut self, positions: Range<u64>, log: &Log) {
        for (page, measure) in log.measure(positions).filter(|(_, measure)| measure.messages > 0) {
            let ready = self.by_page.entry(page.start).or_default();
            ready.messages += measure.messages;
            ready.body_size += measure.body_size;
            self.total += measure.body_size;
            if measure.is_estimate {
                self.estimated_pages.insert(page.start);
            }
        }
    }

    /// The messages must be in memory.
    pub(super) fn subtract(&mut self, positions: Range<u64>, log: &Log) {
        for (page, measure) in log.measure(positions) {
            let Some(ready) = self.by_page.get_mut(&page.start) else { continue };
            let body_size = measure.body_size.min(ready.body_size);
            ready.messages -= measure.messages;
            ready.body_size -= body_size;
            self.total -= body_size;
            if ready.messages == 0 {
                self.forget_page(page.start);
            }
        }
    }

    /// Corrects the estimate for a page, if it is all in memory. `ready` has the level's ready positions. Returns
    /// whether the page's count is exact.
    pub(super) fn recount_page(&mut self, first: u64, ready: impl Iterator<Item = Range<u64>>, log: &Log) -> bool {
        if !self.estimated_pages.contains(&first) {
            return true;
        }
        let Some(page) = log.page_in_memory(first) else { return false };
        self.forget_page(first);
        for positions in ready.filter(|positions| positions.start < page.end && page.start < positions.end) {
            self.add(positions.start.max(page.start)..positions.end.min(page.end), log);
        }
        true
    }

    fn forget_page(&mut self, first: u64) {
        self.total -= self.by_page.remove(&first).map_or(0, |ready| ready.body_size);
        self.estimated_pages.remove(&first);
    }
}
