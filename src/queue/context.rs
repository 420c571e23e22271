//! What a queue works with besides itself.

use std::time::Duration;

use super::{DeadLetterPublisher, DropReason, Drops, FlowControl};
use crate::{
    catalog::Catalog,
    mail::{Outbox, Outcome, Settlement},
    model::{QueueAddress, Timestamp},
    store::Store,
};

pub struct Context<'a> {
    pub now: Timestamp,
    pub catalog: &'a Catalog,
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    pub flow_control: &'a mut FlowControl,
    pub dead_letter_publisher: &'a mut DeadLetterPublisher,
    pub drops: &'a mut Drops,
    /// How many more messages may expire before the shard turns to other work.
    pub budget: usize,
}

impl Context<'_> {
    #[inline]
    pub(super) fn wall_clock(&self) -> Timestamp {
        self.now.shifted(self.store.clock_offset)
    }

    /// Gives the first time of the wall clock by which all of `duration` has passed, as `now` is rounded down.
    pub(super) fn wall_clock_after(&self, duration: Duration) -> Timestamp {
        self.wall_clock() + duration + Duration::from_millis(1)
    }

    /// Gives the shard's time at which the wall clock shows `time`.
    pub(super) fn own_time(&self, time: Timestamp) -> Timestamp {
        time.shifted(self.store.clock_offset.saturating_neg())
    }

    pub fn count_drops(&mut self, queue: QueueAddress, reason: DropReason, count: u64) {
        self.drops.add(queue, reason, count, self.catalog, self.now);
    }

    /// Takes the settlement of deliveries whose queue was deleted while a client had them.
    pub fn settle_in_deleted_queue(&mut self, Settlement { queue, span, outcome, .. }: Settlement) {
        if !matches!(outcome, Outcome::Acked | Outcome::Taken) {
            self.count_drops(queue, DropReason::QueueDeleted, span.count.into());
        }
    }
}
