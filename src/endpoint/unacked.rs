//! Remembers which message each unacknowledged delivery tag stands for.

use std::{collections::BTreeMap, ops::Range};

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
    span: Span,
    last_tag: u64,
    deadline: Timestamp,
}

impl Unacked {
    /// Gives the next tags to the messages of `span`. It does not insert the run.
    #[inline]
    pub(super) fn issue_tags(
        &mut self,
        queue: QueueAddress,
        consumer: Option<ConsumerId>,
        span: Span,
        deadline: Timestamp,
    ) -> Run {
        self.last_tag += u64::from(span.count);
        Run { queue, consumer, span, last_tag: self.last_tag, deadline }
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

    pub fn contains(&self, tag: u64) -> bool {
        self.runs.range(tag..).next().is_some_and(|(_, run)| run.count_before(tag).is_some())
    }

    /// The number of runs, which is what takes memory.
    #[inline]
    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }
}

impl Run {
    #[inline]
    pub fn queue(&self) -> QueueAddress {
        self.queue
    }

    #[inline]
    pub fn count(&self) -> u32 {
        self.span.count
    }

    #[inline]
    pub fn tags(&self) -> Range<u64> {
        self.last_tag + 1 - u64::from(self.span.count)..self.last_tag + 1
    }

    /// The time by which the client must settle these.
    #[inline]
    pub fn deadline(&self) -> Timestamp {
        self.deadline
    }

    #[inline]
    pub(super) fn settlement(&self, outcome: Outcome) -> Settlement {
        Settlement { queue: self.queue, consumer: self.consumer, span: self.span, outcome }
    }

    /// How many of this run come before `tag`. `None` means that `tag` is not in it.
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
