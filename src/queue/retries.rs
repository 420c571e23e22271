//! A level's returned messages that wait for their retry. They keep their places.

use std::{collections::BTreeMap, ops::Range};

use rangemap::RangeMap;

use crate::{model::Timestamp, store::raise};

/// The times are the wall clock's.
#[derive(Default)]
pub(super) struct Retries {
    /// This is what the stored operations say. A time may have passed.
    stored: RangeMap<u64, Timestamp>,
    /// The key is a time and a first position, and the value is the end of the run. A follower has none.
    waiting: BTreeMap<(Timestamp, u64), u64>,
    count: u64,
}

impl Retries {
    /// Gives the number of messages that wait.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// Gives the number of runs that wait, which is what takes memory.
    pub(super) fn runs(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn stored(&self) -> &RangeMap<u64, Timestamp> {
        &self.stored
    }

    /// The earliest comes first.
    pub(super) fn waiting(&self) -> impl DoubleEndedIterator<Item = (Range<u64>, Timestamp)> {
        self.waiting.iter().map(|(&(due, first), &end)| (first..end, due))
    }

    /// Applies a stored operation. The messages may have been settled since.
    pub(super) fn note(&mut self, positions: Range<u64>, due: Timestamp) {
        raise(&mut self.stored, positions, due);
    }

    pub(super) fn settled(&mut self, positions: Range<u64>) {
        self.stored.remove(positions);
    }

    /// The messages must be present, and neither ready nor waiting here.
    pub(super) fn add(&mut self, positions: Range<u64>, due: Timestamp) {
        self.count += positions.end - positions.start;
        self.stored.insert(positions.clone(), due);
        match self.waiting.range_mut((due, 0)..(due, positions.start)).next_back() {
            Some((_, end)) if *end == positions.start => *end = positions.end,
            _ => _ = self.waiting.insert((due, positions.start), positions.end),
        }
    }

    /// Ends the wait of the earliest run, if that is due by `time`.
    pub(super) fn take_due(&mut self, time: Timestamp) -> Option<Range<u64>> {
        let ((_, first), end) = self.waiting.first_entry().filter(|earliest| earliest.key().0 <= time)?.remove_entry();
        self.count -= end - first;
        self.stored.remove(first..end);
        Some(first..end)
    }

    pub(super) fn is_waiting(&self, position: u64) -> bool {
        self.run_with(position).is_some()
    }

    fn run_with(&self, position: u64) -> Option<(Range<u64>, Timestamp)> {
        let due = *self.stored.get(&position)?;
        let (&(_, first), &end) = self.waiting.range((due, 0)..=(due, position)).next_back()?;
        (position < end).then_some((first..end, due))
    }

    /// Ends the wait of one message. Returns whether it was waiting.
    pub(super) fn take(&mut self, position: u64) -> bool {
        let Some((Range { start: first, end }, due)) = self.run_with(position) else { return false };
        self.waiting.remove(&(due, first));
        for rest in [first..position, position + 1..end].into_iter().filter(|rest| !rest.is_empty()) {
            self.waiting.insert((due, rest.start), rest.end);
        }
        self.count -= 1;
        self.stored.remove(position..position + 1);
        true
    }

    /// Ends every wait, but keeps the stored times for a later leader.
    pub(super) fn take_all(&mut self) -> Vec<Range<u64>> {
        self.count = 0;
        std::mem::take(&mut self.waiting).into_iter().map(|((_, first), end)| first..end).collect()
    }
}
