//! The order in which a level hands out its ready messages.

use std::{collections::VecDeque, iter, ops::Range};

use either::Either;
use rangemap::RangeSet;

use crate::log::Log;

/// Beyond this many runs of messages at the back, the oldest goes to the front. That bounds their memory.
const RUNS_AT_BACK_MAX: usize = 65_536;

#[repr(C)]
pub(super) struct ReadyOrder {
    /// No message from here on has been handed out, except those that are `taken`.
    pub(super) cursor: u64,
    /// These are before the cursor, but ready. They have no holes.
    pub(super) requeued: RangeSet<u64>,
    /// Each run is ready again once the cursor has reached the position beside it. This order is not stored.
    at_back: VecDeque<(u64, Range<u64>)>,
    /// An operator has taken these from beyond the cursor. Moving the cursor instead would make the messages before them
    /// look as if they had been delivered.
    taken: RangeSet<u64>,
}

impl ReadyOrder {
    pub(super) fn starting_at(cursor: u64) -> Self {
        Self { cursor, requeued: RangeSet::new(), at_back: VecDeque::new(), taken: RangeSet::new() }
    }

    #[inline]
    pub(super) fn front(&self) -> u64 {
        self.requeued.first().map_or(self.cursor, |positions| positions.start)
    }

    /// Moves the cursor past any holes, and gives the positions that are next. Some message must be ready.
    #[inline]
    pub(super) fn find_front(&mut self, log: &Log) -> Range<u64> {
        loop {
            self.advance_back();
            if let Some(positions) = self.requeued.first() {
                return positions.clone();
            }
            let end = log.end();
            assert!(self.cursor < end, "a ready message is in the log");
            let next = log.next_message(self.cursor).unwrap_or(end);
            if next != self.cursor {
                self.cursor = next;
            } else if !self.pass_if_taken(next) {
                let end = self.at_back.front().map_or(end, |(behind, _)| *behind);
                return next..if self.taken.is_empty() { end } else { self.first_taken().min(end) };
            }
        }
    }

    /// Moves the cursor past the next message if an operator has taken it, and returns whether that is so.
    #[inline]
    pub(super) fn pass_if_taken(&mut self, position: u64) -> bool {
        let is_taken = !self.taken.is_empty() && self.first_taken() == position;
        if is_taken {
            self.taken.remove(position..position + 1);
            self.cursor = position + 1;
        }
        is_taken
    }

    #[cold]
    fn first_taken(&self) -> u64 {
        self.taken.first().map_or(u64::MAX, |positions| positions.start)
    }

    /// Hands out a ready message, wherever it is. The others keep their order.
    pub(super) fn take_at(&mut self, position: u64) {
        if position >= self.cursor {
            self.taken.insert(position..position + 1);
        } else if let Some(index) = self.at_back.iter().position(|(_, positions)| positions.contains(&position))
            && let Some((behind, positions)) = self.at_back.remove(index)
        {
            for rest in [position + 1..positions.end, positions.start..position] {
                if !rest.is_empty() {
                    self.at_back.insert(index, (behind, rest));
                }
            }
        } else {
            self.requeued.remove(position..position + 1);
        }
        self.advance_back();
    }

    /// Returns handed-out messages to their old places.
    pub(super) fn requeue(&mut self, positions: Range<u64>) {
        self.forget_taken(&positions);
        if positions.start < self.cursor {
            self.requeued.insert(positions.start..positions.end.min(self.cursor));
        }
    }

    /// These messages are no longer handed out.
    #[inline]
    pub(super) fn forget_taken(&mut self, positions: &Range<u64>) {
        if !self.taken.is_empty() {
            self.taken.remove(positions.clone());
        }
    }

    /// Hands out the first `count` positions of the front.
    #[inline]
    pub(super) fn take(&mut self, count: u32) -> Range<u64> {
        let first = self.front();
        let positions = first..first + u64::from(count);
        if self.requeued.is_empty() {
            self.cursor = positions.end;
        } else {
            self.requeued.remove(positions.clone());
        }
        self.advance_back();
        positions
    }

    /// Puts handed-out messages behind those before `end`. Returns whether any new message is ahead of them.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>, end: u64) -> bool {
        match self.at_back.back_mut() {
            Some((behind, last)) if *behind == end && last.end == positions.start => last.end = positions.end,
            _ => self.at_back.push_back((end, positions)),
        }
        if self.at_back.len() > RUNS_AT_BACK_MAX
            && let Some((_, oldest)) = self.at_back.pop_front()
        {
            self.requeued.insert(oldest);
        }
        self.advance_back();
        self.cursor < end
    }

    /// Returns the messages at the back to their old places.
    pub(super) fn restore_places(&mut self) {
        self.requeued.extend(self.at_back.drain(..).map(|(_, positions)| positions));
    }

    /// Gives the ready positions of a log with this `end`, in order. Some may be holes.
    pub(super) fn positions(&self, end: u64) -> impl Iterator<Item = Range<u64>> {
        let mut next = self.cursor;
        let others = self.at_back.iter().cloned().chain([(end, 0..0)]).flat_map(move |(behind, positions)| {
            let ahead = next..behind;
            next = next.max(behind);
            [ahead, positions]
        });
        let all = self.requeued.iter().cloned().chain(others).filter(|positions| !positions.is_empty());
        all.flat_map(|positions| self.without_taken(positions))
    }

    /// Gives the runs of ready positions that overlap `among`, in no order. Some may be holes, or beyond the log's end.
    pub(super) fn overlapping(&self, among: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = among;
        let at_back = self.at_back.iter().map(|(_, run)| run).filter(move |run| run.start < end && start < run.end);
        let new = Some(start.max(self.cursor)..end).filter(|positions| !positions.is_empty());
        let new = new.into_iter().flat_map(|positions| self.without_taken(positions));
        self.requeued.overlapping(among).chain(at_back).cloned().chain(new)
    }

    pub(super) fn has_any_at_back(&self) -> bool {
        !self.at_back.is_empty()
    }

    fn without_taken(&self, positions: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        if self.taken.is_empty() {
            return Either::Left(iter::once(positions));
        }
        Either::Right(self.taken.gaps(&positions).collect::<Vec<_>>().into_iter())
    }

    /// Brings the next run at the back to the front, if all that was ahead of it is handed out.
    #[inline(always)]
    fn advance_back(&mut self) {
        let is_next = |(behind, _): &mut (u64, _)| *behind <= self.cursor && self.requeued.is_empty();
        if let Some((_, positions)) = self.at_back.pop_front_if(is_next) {
            self.requeued.insert(positions);
        }
    }
}
