//! Bounds the publishes that a node's proxies keep for queues without a leader.
//!
//! Publishers wait for credit first, but each connection may overdraw its credit by one message, and new connections keep
//! coming. So past this budget, a publish fails at once as it would after the wait for a leader.

use std::collections::BTreeSet;

use crate::{
    model::Message,
    protocol::amqp091::{ASSEMBLY_ALLOWANCE, Pool, Reservation},
};

/// A proxy keeps about this much for each publish, besides the message.
const PUBLISH_OVERHEAD: usize = 128;

/// This lasts for one poll of a shard's proxies.
pub(super) struct LeaderlessBudget<'a> {
    pool: &'a Pool,
    /// These are the addresses of the messages that are counted, since the queues of a fanout share one.
    counted: BTreeSet<usize>,
}

/// One proxy's part of the budget.
#[derive(Default)]
pub(super) struct LeaderlessUsage {
    reservation: Reservation,
    /// The publishes up to this number have been counted or discarded.
    pub(super) checked_through: u64,
    /// The barriers wait as if the discarded publishes were kept. Otherwise a publisher without confirms would get its
    /// credit back, and lose messages as fast as it can send them.
    pub(super) has_discarded: bool,
}

impl<'a> LeaderlessBudget<'a> {
    pub(super) fn new(pool: &'a Pool) -> Self {
        Self { pool, counted: BTreeSet::new() }
    }

    /// Returns whether there is room for the message.
    pub(super) fn admit(&mut self, message: &Message, usage: &mut LeaderlessUsage) -> bool {
        // The rest of a large message is in the budget for partly received messages, until its receipt.
        let size =
            if self.counted.contains(&message.address()) { 0 } else { message.view().size().min(ASSEMBLY_ALLOWANCE) };
        let has_room = usage.reservation.grow_to(usage.reservation.size() + PUBLISH_OVERHEAD + size, self.pool);
        if has_room {
            self.counted.insert(message.address());
        } else {
            usage.has_discarded = true;
        }
        has_room
    }
}
