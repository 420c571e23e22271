//! Bounds what one shard's queues may have on its way to one connection, and to all of them together.
//!
//! The bound is per connection and not per consumer, so a stalled socket with a thousand consumers holds
//! no more than one with a single consumer. It narrows as more is on its way, but never closes: clients that do not
//! read cannot stop the small messages of others.

use std::collections::VecDeque;

use crate::{
    mail::SMALL_DELIVERY_MAX,
    model::{ConnectionId, ConsumerAddress, ConsumerId, IdMap, QueueAddress},
    store::Limits,
};

/// Enough to keep a socket busy while the credit travels back. The last delivery may overdraw it.
const WINDOW_MAX: usize = 1 << 20;
const WINDOW_MIN: usize = 32 << 10;

#[derive(Default)]
pub struct FlowControl {
    by_connection: IdMap<ConnectionId, Outlet>,
    in_flight: usize,
    /// Consumers whose next message is large, while the total has no room.
    starved: Line,
}

#[derive(Default)]
struct Outlet {
    in_flight: usize,
    blocked: Line,
}

/// No consumer stands for the queue's first `basic.get`.
type Line = VecDeque<(QueueAddress, Option<ConsumerId>)>;

/// Leave to deliver to one connection.
pub(super) struct Opening<'a> {
    pub(super) room: usize,
    in_flight: [&'a mut usize; 2],
}

impl FlowControl {
    /// For a consumer whose next message has about this size. Without an opening, it waits to be unblocked.
    #[inline]
    pub(super) fn open(
        &mut self,
        queue: QueueAddress,
        consumer: ConsumerAddress,
        size: usize,
        limits: &Limits,
    ) -> Option<Opening<'_>> {
        let window = self.window(limits);
        let outlet = self.by_connection.entry(consumer.channel.connection).or_default();
        if outlet.in_flight >= window {
            outlet.blocked.push_back((queue, Some(consumer.id)));
            None
        } else if self.in_flight >= limits.memory_hard && size > SMALL_DELIVERY_MAX {
            self.starved.push_back((queue, Some(consumer.id)));
            None
        } else {
            Some(Opening { room: window - outlet.in_flight, in_flight: [&mut outlet.in_flight, &mut self.in_flight] })
        }
    }

    /// For a `basic.get` of a large message. If not, the queue waits to be unblocked. A connection's own window has no
    /// say, since other connections' gets wait behind this one.
    pub(super) fn has_room_to_get(&mut self, queue: QueueAddress, limits: &Limits) -> bool {
        self.starved.extend((self.in_flight >= limits.memory_hard).then_some((queue, None)));
        self.in_flight < limits.memory_hard
    }

    /// For messages that needed no opening.
    pub fn spend(&mut self, connection: ConnectionId, cost: usize) {
        self.by_connection.entry(connection).or_default().in_flight += cost;
        self.in_flight += cost;
    }

    #[cfg(feature = "internals")]
    pub fn count(&self) -> usize {
        self.by_connection.len()
    }

    pub fn drained(&mut self, connection: ConnectionId, cost: usize) {
        self.by_connection.entry(connection).or_default().in_flight -= cost;
        self.in_flight -= cost;
    }

    /// The consumer that has waited longest, while there is room. Dispatch to each before asking for the
    /// next: one that fills the window again then goes to the back, and cannot starve the rest.
    pub fn next_to_unblock(
        &mut self,
        connection: ConnectionId,
        limits: &Limits,
    ) -> Option<(QueueAddress, Option<ConsumerId>)> {
        if let Some(next) = self.starved.pop_front_if(|_| self.in_flight < limits.memory_hard) {
            return Some(next);
        }
        let window = self.window(limits);
        let outlet = self.by_connection.get_mut(&connection).filter(|outlet| outlet.in_flight < window)?;
        let next = outlet.blocked.pop_front();
        if next.is_none() && outlet.in_flight == 0 {
            self.by_connection.remove(&connection);
        }
        next
    }

    /// The connections that hold the room for which other consumers wait.
    pub fn slow_consumers(&mut self) -> Vec<ConnectionId> {
        // Those that were opened and never used.
        self.by_connection.retain(|_, outlet| outlet.in_flight > 0 || !outlet.blocked.is_empty());
        self.by_connection.keys().copied().take_while(|_| !self.starved.is_empty()).collect()
    }

    #[inline]
    fn window(&self, limits: &Limits) -> usize {
        ((limits.memory_hard / 2).saturating_sub(self.in_flight) / 4).clamp(WINDOW_MIN, WINDOW_MAX)
    }
}

impl Opening<'_> {
    #[inline]
    pub(super) fn spend(self, cost: usize) {
        self.in_flight.into_iter().for_each(|in_flight| *in_flight += cost);
    }
}
