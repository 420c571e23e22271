//! Remembers which message each unacknowledged delivery tag stands for.

use std::{collections::BTreeMap, ops::Range};

use super::timeouts::{Deadline, Timer};
use crate::{
    mail::{Outcome, Settlement, Span},
    model::{ConsumerId, QueueAddress, Timestamp},
};

/// An endpoint's unacknowledged deliveries. Their tags count from 1.
///
/// Deliveries come in runs of neighbouring messages, and are kept that way. So a million unacknowledged messages of one
/// consumer take a few entries.
#[derive(Default)]
pub struct Unacked {
    /// The key is a run's last tag, so that settling from the front changes the run in place.
    runs: BTreeMap<u64, Run>,
    last_tag: u64,
}

/// Deliveries with consecutive tags, of neighbouring messages of one queue.
#[derive(Clone, Copy)]
pub struct Run {
    queue: QueueAddress,
    /// `None` means that a call has fetched the message.
    consumer: Option<ConsumerId>,
    /// The fields of a [`Span`] and a [`Deadline`] are here one by one, which saves the padding of each.
    position: u64,
    count: u32,
    deadline: Timestamp,
    timer: Timer,
    last_tag: u64,
}

impl Unacked {
    /// Gives the next tags to the messages of `span`. It does not insert the run.
    #[inline]
    pub(super) fn issue_tags(
        &mut self,
        queue: QueueAddress,
        consumer: Option<ConsumerId>,
        span: Span,
        Deadline { at: deadline, timer }: Deadline,
    ) -> Run {
        self.last_tag += u64::from(span.count);
        Run { queue, consumer, position: span.first, count: span.count, deadline, timer, last_tag: self.last_tag }
    }

    #[inline]
    pub fn insert(&mut self, run: Run) {
        self.runs.insert(run.last_tag, run);
    }

    /// Takes out the delivery with this tag, and those after it in its run, up to `count_max` in all.
    #[inline]
    pub fn take(&mut self, tag: u64, count_max: u32) -> Option<Run> {
        if self.runs.first_key_value()?.1.tags().start == tag {
            return self.take_oldest(tag + u64::from(count_max) - 1);
        }
        let (&last, run) = self.runs.range_mut(tag..).next()?;
        let before = run.count_before(tag)?;
        let earlier = run.split_off_front(before);
        let taken = run.split_off_front(count_max.min(run.count()));
        if taken.last_tag == last {
            self.runs.remove(&last);
        }
        if before > 0 {
            self.insert(earlier);
        }
        Some(taken)
    }

    /// Takes out the oldest run, or as much of it as has tags up to `tag`.
    #[inline]
    pub fn take_oldest(&mut self, tag: u64) -> Option<Run> {
        let mut oldest = self.runs.first_entry()?;
        if *oldest.key() <= tag {
            return Some(oldest.remove());
        }
        let before = oldest.get().count_before(tag)?;
        Some(oldest.get_mut().split_off_front(before + 1))
    }

    /// Gives the run that has this tag.
    pub fn get(&self, tag: u64) -> Option<&Run> {
        self.runs.range(tag..).next().map(|(_, run)| run).filter(|run| run.count_before(tag).is_some())
    }

    /// Moves a delivery's time-outs to `deadline`. Returns false if it is unknown, or has timed out.
    pub fn extend(&mut self, tag: u64, deadline: Timestamp) -> bool {
        let Some(runs) = self.get(tag).and_then(|run| run.extended(tag, deadline)) else { return false };
        // The last of them has the key of the run that they replace.
        for run in runs {
            self.insert(run);
        }
        true
    }

    /// The number of runs, which is what takes memory.
    #[inline]
    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Run> {
        self.runs.values_mut()
    }
}

impl Run {
    #[inline]
    pub fn queue(&self) -> QueueAddress {
        self.queue
    }

    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    #[inline]
    pub fn tags(&self) -> Range<u64> {
        self.last_tag + 1 - u64::from(self.count)..self.last_tag + 1
    }

    /// The time by which the client must settle these. `None` means that they have timed out.
    #[inline]
    pub fn deadline(&self) -> Option<Timestamp> {
        (!self.has_timed_out()).then_some(self.deadline)
    }

    /// Whether an ack time-out has returned the messages to their queue.
    #[inline]
    pub fn has_timed_out(&self) -> bool {
        self.timer == Timer::TimedOut
    }

    /// Returns whether the ack time-out has ended just now.
    pub(super) fn time_out(&mut self, now: Timestamp) -> bool {
        let is_due = self.timer == Timer::Ack && self.deadline <= now;
        if is_due {
            self.timer = Timer::TimedOut;
        }
        is_due
    }

    /// Moves both time-outs of one delivery to `deadline`, and gives the runs that replace this one. `None` means that
    /// the delivery is not in this run, or has timed out.
    pub fn extended(mut self, tag: u64, deadline: Timestamp) -> Option<impl Iterator<Item = Self>> {
        if !self.tags().contains(&tag) || self.has_timed_out() {
            return None;
        }
        let earlier = self.split_off_front(self.count_before(tag)?);
        let timer = if self.timer == Timer::Consumer { Timer::Consumer } else { Timer::Ack };
        let extended = Self { deadline, timer, ..self.split_off_front(1) };
        Some([earlier, extended, self].into_iter().filter(|run| run.count > 0))
    }

    #[inline]
    pub(super) fn consumer(&self) -> Option<ConsumerId> {
        self.consumer
    }

    #[inline]
    pub(super) fn settlement(&self, outcome: Outcome) -> Settlement {
        let span = Span { first: self.position, count: self.count };
        Settlement { queue: self.queue, consumer: self.consumer, span, outcome }
    }

    /// How many of this run come before `tag`. `None` means that `tag` is not in it.
    #[inline]
    fn count_before(&self, tag: u64) -> Option<u32> {
        self.count.checked_sub((self.last_tag - tag + 1).try_into().ok()?)
    }

    #[inline]
    fn split_off_front(&mut self, count: u32) -> Self {
        let front = Self { count, last_tag: self.last_tag - u64::from(self.count - count), ..*self };
        self.position += u64::from(count);
        self.count -= count;
        front
    }
}
