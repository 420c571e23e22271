//! Counts the bytes of a lane's ready bodies, for `x-max-length-bytes`.
//!
//! A message that is requeued while its page is on disk counts as that page's average, until the page is
//! loaded and counted again.

use std::ops::Range;

use super::lane::Lane;

impl Lane {
    /// The messages at `positions` have become ready, or are no longer.
    #[inline(always)]
    pub(super) fn count_bytes(&mut self, positions: &Range<u64>, are_ready: bool) {
        if let Some(total) = self.ready_bytes {
            self.adjust_bytes(total, positions.clone(), are_ready);
        }
    }

    /// For a policy that sets the limit, or lifts it, while the lane has messages.
    pub(super) fn set_counts_bytes(&mut self, counts_bytes: bool) {
        self.pages.iter_mut().for_each(|page| page.ready_bytes = 0);
        self.ready_bytes = counts_bytes.then_some(0);
        for positions in self.ready_positions().collect::<Vec<_>>() {
            self.count_bytes(&positions, true);
        }
    }

    /// Also for a lane that does not keep count.
    pub(super) fn measure_ready_bytes(&self) -> u64 {
        self.ready_bytes.unwrap_or_else(|| self.ready_positions().map(|positions| self.measure(&positions)).sum())
    }

    /// The bytes of the bodies at `positions`.
    pub(super) fn measure(&self, positions: &Range<u64>) -> u64 {
        self.pages_among(positions).map(|page| page.body_size_among(positions)).sum()
    }

    fn adjust_bytes(&mut self, mut total: u64, positions: Range<u64>, are_ready: bool) {
        let start = self.page_index(positions.start);
        for page in self.pages.range_mut(start..).take_while(|page| page.first < positions.end) {
            let bytes = page.body_size_among(&positions);
            total -= page.ready_bytes;
            page.ready_bytes =
                if are_ready { page.ready_bytes + bytes } else { page.ready_bytes.saturating_sub(bytes) };
            total += page.ready_bytes;
        }
        self.ready_bytes = Some(total);
    }

    pub(super) fn recount_bytes(&mut self, index: usize) {
        let (Some(total), Some(page)) = (self.ready_bytes, self.pages.get(index)) else { return };
        let on_page = self.ready_positions().filter(|it| it.start < page.end() && page.first < it.end);
        let exact: u64 = on_page.map(|positions| page.body_size_among(&positions)).sum();
        self.ready_bytes = Some(total - page.ready_bytes + exact);
        self.pages[index].ready_bytes = exact;
    }
}
