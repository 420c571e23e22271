//! The deliveries that channels have not settled, and until when each is safe from its ack time-out.

use std::time::Duration;

use shardmq::internals::model::Timestamp;

use super::{ChannelId, Delivery, Model};
use crate::topology::Slot;

/// A later delivery has a higher one.
pub type Serial = u64;

pub(super) struct Hold {
    pub(super) delivery: Delivery,
    /// It cannot time out before this.
    pub(super) deadline: Timestamp,
    /// A broker at rest has taken it back by this time.
    overdue_at: Timestamp,
    /// The client has sent what removes it, so its group may be free.
    pub(super) is_leaving: bool,
}

/// A publish that moves a deadline, and awaits its confirm.
pub struct Extension {
    pub serial: Serial,
    earlier: Timestamp,
    asked: Timestamp,
    timeout: Duration,
}

impl Hold {
    /// Whether its channel is sure to have it still.
    pub(super) fn is_firm(&self, now: Timestamp, is_steady: impl Fn(ChannelId) -> bool) -> bool {
        now < self.deadline && is_steady(self.delivery.reader.channel)
    }
}

impl Model {
    pub(super) fn add_hold(&mut self, delivery: Delivery) {
        let after = |time| delivery.reader.ack_timeout.map_or(Timestamp::NEVER, |timeout| time + timeout);
        let hold = Hold {
            delivery,
            deadline: after(self.clock.last_read),
            overdue_at: after(self.clock.now),
            is_leaving: false,
        };
        self.holds.insert(delivery.serial, hold);
    }

    pub(super) fn deadline_of(&self, delivery: &Delivery) -> Timestamp {
        self.holds.get(&delivery.serial).map_or(Timestamp::NEVER, |hold| hold.deadline)
    }

    /// Gives the deliveries of `slot` that a broker at rest may still wait for.
    pub fn held_from(&self, slot: Slot) -> impl Iterator<Item = &Delivery> {
        let holds =
            self.holds.values().filter(move |it| it.delivery.reader.slot == slot && self.clock.now < it.overdue_at);
        holds.map(|hold| &hold.delivery)
    }

    /// A shorter time may apply at once, but a longer one is certain only with its confirm.
    pub fn begin_extension(&mut self, delivery: &Delivery, timeout: Duration) -> Extension {
        let (hold, asked) = (self.holds.get_mut(&delivery.serial).expect("it is held"), self.clock.now + timeout);
        let earlier = hold.deadline;
        hold.deadline = earlier.min(asked);
        hold.overdue_at = Timestamp::NEVER;
        Extension { serial: delivery.serial, earlier, asked, timeout }
    }

    pub fn end_extension(&mut self, Extension { serial, earlier, asked, timeout }: Extension, is_ack: bool) {
        let Some(hold) = self.holds.get_mut(&serial) else { return };
        if is_ack {
            hold.deadline = asked;
            self.contested.insert((hold.delivery.number, hold.delivery.source));
            hold.overdue_at = self.clock.now + timeout;
        } else {
            let has_cause = earlier <= self.clock.now || hold.is_leaving;
            require!(has_cause, Confirm, "{:?} cannot be extended, though it is held", hold.delivery);
            hold.overdue_at = self.clock.now;
        }
        self.coverage.count(if is_ack { "extension" } else { "late extension" });
    }
}
