//! Which message each unacknowledged delivery tag stands for.

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::{
    mail::Span,
    model::{ConsumerId, QueueAddress, Timestamp},
};

/// Deliveries come in runs of neighbouring messages, and are kept that way: a million unacknowledged
/// messages of one consumer take a few entries.
#[derive(Default)]
pub(super) struct Ledger {
    /// By last tag, so that settling from the front changes a run in place.
    runs: BTreeMap<u64, Run>,
    last_tag: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) queue: QueueAddress,
    /// None for `basic.get`.
    pub(super) consumer: Option<ConsumerId>,
    pub(super) span: Span,
    pub(super) last_tag: u64,
    /// When the channel is closed unless they are settled.
    pub(super) deadline: Timestamp,
}

impl Ledger {
    /// Gives `count` new tags.
    #[inline]
    pub(super) fn issue_tags(&mut self, count: u32) -> RangeInclusive<u64> {
        let first = self.last_tag + 1;
        self.last_tag += u64::from(count);
        first..=self.last_tag
    }

    #[inline]
    pub(super) fn runs(&self) -> usize {
        self.runs.len()
    }

    pub(super) fn unacked(&self) -> u64 {
        self.runs.values().map(|run| u64::from(run.span.count)).sum()
    }

    /// A queue may come more than once.
    pub(super) fn queues(&self) -> impl Iterator<Item = QueueAddress> {
        self.runs.values().map(|run| run.queue)
    }

    /// The run whose time runs out first.
    pub(super) fn most_urgent(&self) -> Option<&Run> {
        self.runs.values().min_by_key(|run| run.deadline)
    }

    #[inline]
    pub(super) fn record(&mut self, run: Run) {
        self.runs.insert(run.last_tag, run);
    }

    #[inline]
    pub(super) fn take(&mut self, tag: u64) -> Option<Run> {
        let (&last, run) = self.runs.range_mut(tag..).next()?;
        let before = run.count_before(tag)?;
        let earlier = run.split_off_front(before);
        let taken = run.split_off_front(1);
        if tag == last {
            self.runs.remove(&last);
        }
        if before > 0 {
            self.record(earlier);
        }
        Some(taken)
    }

    pub(super) fn contains(&self, tag: u64) -> bool {
        self.runs.range(tag..).next().is_some_and(|(_, run)| run.count_before(tag).is_some())
    }

    /// The oldest run, or as much of it as has tags up to `tag`.
    #[inline]
    pub(super) fn take_oldest(&mut self, tag: u64) -> Option<Run> {
        let mut oldest = self.runs.first_entry()?;
        if *oldest.key() <= tag {
            return Some(oldest.remove());
        }
        let before = oldest.get().count_before(tag)?;
        Some(oldest.get_mut().split_off_front(before + 1))
    }
}

impl Run {
    /// How many of this run come before `tag`; None if `tag` is not in it.
    #[inline]
    fn count_before(&self, tag: u64) -> Option<u32> {
        self.span.count.checked_sub((self.last_tag - tag + 1).try_into().ok()?)
    }

    #[inline]
    fn split_off_front(&mut self, count: u32) -> Self {
        let last_tag = self.last_tag - u64::from(self.span.count - count);
        let front = Self { span: Span { first: self.span.first, count }, last_tag, ..*self };
        self.span = Span { first: self.span.first + u64::from(count), count: self.span.count - count };
        front
    }
}
