//! How long a delivery may stay unacknowledged, and what is left of one that has timed out.
//!
//! After an ack time-out the message is back in its queue, but the delivery stays among the unacknowledged ones until
//! its client settles it. So its tag stays known, and it counts against the same limits as before.

use std::time::Duration;

use crate::model::{ConsumerId, IdMap, Timestamp};

/// The shorter of the two applies, and the ack time-out if they are equal.
#[derive(Clone, Copy)]
pub struct Timeouts {
    /// After this long, the protocol ends the client.
    pub consumer: Duration,
    /// After this long, the delivery goes back to its queue as a failure.
    pub ack: Option<Duration>,
}

/// When a delivery's time is up, and what happens then.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub(super) at: Timestamp,
    pub(super) timer: Timer,
}

/// Which time-out a deadline belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timer {
    Consumer,
    /// The delivery has an ack time-out too, but that is longer.
    ConsumerBeforeAck,
    Ack,
    /// The ack time-out has passed, and the message is back in its queue.
    TimedOut,
}

/// How many timed-out deliveries each consumer has yet to settle.
#[derive(Default)]
pub(super) struct TimedOutCounts(IdMap<ConsumerId, u64>);

impl Timeouts {
    /// Gives the deadline of a delivery that is made `now`.
    #[inline]
    pub fn deadline(self, now: Timestamp) -> Deadline {
        match self.ack {
            None => Deadline { at: now + self.consumer, timer: Timer::Consumer },
            Some(ack) if ack <= self.consumer => Deadline { at: now + ack, timer: Timer::Ack },
            Some(_) => Deadline { at: now + self.consumer, timer: Timer::ConsumerBeforeAck },
        }
    }
}

impl Deadline {
    pub const NEVER: Self = Self { at: Timestamp::NEVER, timer: Timer::Consumer };

    #[inline]
    pub fn at(self) -> Timestamp {
        self.at
    }
}

impl TimedOutCounts {
    /// Gives the consumer's new count.
    pub(super) fn add(&mut self, consumer: ConsumerId, count: u32) -> u64 {
        let total = self.0.entry(consumer).or_default();
        *total += u64::from(count);
        *total
    }

    /// Gives the consumer's new count.
    pub(super) fn subtract(&mut self, consumer: ConsumerId, count: u32) -> u64 {
        let total = self.0.remove(&consumer).expect("a timed-out delivery is counted") - u64::from(count);
        if total > 0 {
            self.0.insert(consumer, total);
        }
        total
    }
}
