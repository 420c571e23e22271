//! Counts the bytes of a level's ready bodies, for `x-max-length-bytes`.
//!
//! A message that becomes ready while it is paged out counts as its page's average. The count is kept for each page,
//! so that such an estimate is corrected when the page is loaded, and ends with the page's last ready message.

use std::{collections::BTreeMap, ops::Range};

use crate::log::Log;

#[derive(Default)]
pub(super) struct ReadyBytes {
    total: u64,
    /// The key is the page's first position.
    by_page: BTreeMap<u64, ReadyInPage>,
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

    pub(super) fn add(&mut self, positions: Range<u64>, log: &Log) {
        for share in log.measure(positions).filter(|share| share.messages > 0) {
            let page = self.by_page.entry(share.page.start).or_default();
            page.messages += share.messages;
            page.body_size += share.body_size;
            self.total += share.body_size;
        }
    }

    pub(super) fn subtract(&mut self, positions: Range<u64>, log: &Log) {
        for share in log.measure(positions) {
            let Some(page) = self.by_page.get_mut(&share.page.start) else { continue };
            page.messages -= share.messages;
            let body_size = if page.messages == 0 { page.body_size } else { share.body_size.min(page.body_size) };
            page.body_size -= body_size;
            self.total -= body_size;
            if page.messages == 0 {
                self.by_page.remove(&share.page.start);
            }
        }
    }

    /// Counts the page that begins at `first` again, if it is all in memory. `ready` has the level's ready positions.
    pub(super) fn recount_page(&mut self, first: u64, ready: impl Iterator<Item = Range<u64>>, log: &Log) {
        let Some(end) = log.measure(first..first + 1).find(|share| share.is_exact).map(|share| share.page.end) else {
            return;
        };
        let Some(earlier) = self.by_page.remove(&first) else { return };
        self.total -= earlier.body_size;
        for positions in ready.filter(|positions| positions.start < end && first < positions.end) {
            self.add(positions.start.max(first)..positions.end.min(end), log);
        }
    }
}
