//! A level's messages that have passed the default delivery limit, and had no dead-letter exchange to go to.
//!
//! A message stays parked until it is settled, because a redrive enqueues a copy. So that fact is stored once.

use std::ops::Range;

use rangemap::RangeSet;

#[derive(Default)]
pub(super) struct Parked {
    all: RangeSet<u64>,
    /// Those that neither an operator nor dead-lettering has taken. A follower has none.
    waiting: RangeSet<u64>,
    count: u64,
}

impl Parked {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Gives the number that wait.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn all(&self) -> &RangeSet<u64> {
        &self.all
    }

    pub(super) fn waiting(&self) -> &RangeSet<u64> {
        &self.waiting
    }

    pub(super) fn first_waiting_among(&self, positions: &Range<u64>) -> Option<u64> {
        let run = self.waiting.overlapping(positions).next().filter(|_| !positions.is_empty())?;
        Some(run.start.max(positions.start))
    }

    /// Splits `positions` into the runs that are parked and the others.
    pub(super) fn partition(&self, positions: Range<u64>) -> (Vec<Range<u64>>, Vec<Range<u64>>) {
        let clip = |run: &Range<u64>| run.start.max(positions.start)..run.end.min(positions.end);
        (self.all.overlapping(&positions).map(clip).collect(), self.all.gaps(&positions).collect())
    }

    /// Applies a stored operation. The messages may have been settled since.
    pub(super) fn note(&mut self, positions: Range<u64>) {
        self.all.insert(positions);
    }

    /// The messages must be present, and neither ready nor waiting here.
    pub(super) fn add(&mut self, positions: Range<u64>) {
        self.count += positions.end - positions.start;
        self.all.insert(positions.clone());
        self.waiting.insert(positions);
    }

    /// The messages must be waiting. They come back through [`add`](Self::add), or are settled.
    pub(super) fn take(&mut self, positions: Range<u64>) {
        self.count -= positions.end - positions.start;
        self.waiting.remove(positions);
    }

    pub(super) fn take_all(&mut self) -> RangeSet<u64> {
        self.count = 0;
        std::mem::take(&mut self.waiting)
    }

    pub(super) fn settled(&mut self, positions: Range<u64>) {
        self.all.remove(positions);
    }
}
