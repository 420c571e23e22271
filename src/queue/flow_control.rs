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

/// This is enough to keep a socket busy while the credit travels back. The last delivery may overdraw it.
const WINDOW_MAX: usize = 1 << 20;
const WINDOW_MIN: usize = 32 << 10;
/// A connection of another node may have a window for each of this many consumers, since its credit takes longer.
const WINDOWS_MAX: u16 = 16;
/// The limits leave room for a node to get deliveries from this many nodes.
const USUAL_NODES: usize = 3;

#[derive(Default)]
pub struct FlowControl {
    by_connection: IdMap<ConnectionId, ConnectionWindow>,
    in_flight: usize,
    /// These consumers have a large message next, and the total has no room for it.
    starved: Waiters,
    /// The limit on the total is halved this many times, since every node may deliver to the same one.
    halvings: u32,
}

#[derive(Default)]
struct ConnectionWindow {
    in_flight: usize,
    blocked: Waiters,
    extra_windows: u16,
}

/// `None` means a waiting `basic.get`.
type Waiters = VecDeque<(QueueAddress, Option<ConsumerId>)>;

/// Allows deliveries to one connection.
pub(super) struct Permit<'a> {
    pub(super) room: usize,
    in_flight: [&'a mut usize; 2],
}

impl FlowControl {
    /// `size` is about that of the consumer's next message. Without a permit, the consumer waits to be unblocked.
    #[inline]
    pub(super) fn permit(
        &mut self,
        queue: QueueAddress,
        consumer: ConsumerAddress,
        size: usize,
        limits: &Limits,
    ) -> Option<Permit<'_>> {
        let (room, total_max) = (self.room(limits), self.total_max(limits));
        let connection_window = self.by_connection.entry(consumer.channel.connection).or_default();
        let window = connection_window.size(room);
        if connection_window.in_flight >= window {
            connection_window.blocked.push_back((queue, Some(consumer.id)));
            None
        } else if self.in_flight >= total_max && size > SMALL_DELIVERY_MAX {
            self.starved.push_back((queue, Some(consumer.id)));
            None
        } else {
            Some(Permit {
                room: window - connection_window.in_flight,
                in_flight: [&mut connection_window.in_flight, &mut self.in_flight],
            })
        }
    }

    /// Whether a `basic.get` may take a large message. If not, the queue waits to be unblocked. The connection's own
    /// window does not count, since other connections' gets wait behind this one.
    pub(super) fn has_room_to_get(&mut self, queue: QueueAddress, limits: &Limits) -> bool {
        let has_room = self.in_flight < self.total_max(limits);
        if !has_room {
            self.starved.push_back((queue, None));
        }
        has_room
    }

    /// Counts messages that needed no permit.
    pub fn spend(&mut self, connection: ConnectionId, cost: usize) {
        self.by_connection.entry(connection).or_default().in_flight += cost;
        self.in_flight += cost;
    }

    pub fn set_node_count(&mut self, nodes: usize) {
        self.halvings = nodes.div_ceil(USUAL_NODES).next_power_of_two().ilog2();
    }

    /// Lets a connection of another node have more in flight while memory is plentiful. That lasts until it is idle.
    pub fn widen(&mut self, connection: ConnectionId, consumers: u16) {
        let extra_windows = &mut self.by_connection.entry(connection).or_default().extra_windows;
        *extra_windows = (consumers.clamp(1, WINDOWS_MAX) - 1).max(*extra_windows);
    }

    pub fn has_in_flight(&self, connection: ConnectionId) -> bool {
        self.by_connection.get(&connection).is_some_and(|connection_window| connection_window.in_flight > 0)
    }

    #[cfg(feature = "internals")]
    pub fn count(&self) -> usize {
        self.by_connection.len()
    }

    pub fn drained(&mut self, connection: ConnectionId, cost: usize) {
        self.by_connection.entry(connection).or_default().in_flight -= cost;
        self.in_flight -= cost;
    }

    /// Gives the consumer that has waited longest, while there is room. Dispatch to each before asking for the
    /// next: one that fills the window again then goes to the back, and cannot starve the rest.
    pub fn next_to_unblock(
        &mut self,
        connection: ConnectionId,
        limits: &Limits,
    ) -> Option<(QueueAddress, Option<ConsumerId>)> {
        let (room, total_max) = (self.room(limits), self.total_max(limits));
        if let Some(next) = self.starved.pop_front_if(|_| self.in_flight < total_max) {
            return Some(next);
        }
        let connection_window = self.by_connection.get_mut(&connection).filter(|it| it.in_flight < it.size(room))?;
        connection_window.blocked.pop_front()
    }

    /// Gives the connections that hold the room for which other consumers wait.
    pub fn slow_consumers(&mut self) -> Vec<ConnectionId> {
        // Idle connections are forgotten only here, or an entry would come and go with each message.
        self.by_connection
            .retain(|_, connection_window| connection_window.in_flight > 0 || !connection_window.blocked.is_empty());
        if self.starved.is_empty() { Vec::new() } else { self.by_connection.keys().copied().collect() }
    }

    #[inline]
    fn total_max(&self, limits: &Limits) -> usize {
        limits.memory_hard >> self.halvings
    }

    /// Returns what one connection may have of the total now.
    #[inline]
    fn room(&self, limits: &Limits) -> usize {
        (self.total_max(limits) / 2).saturating_sub(self.in_flight) / 4
    }
}

impl ConnectionWindow {
    #[inline]
    fn size(&self, room: usize) -> usize {
        room.min(WINDOW_MAX * (1 + usize::from(self.extra_windows))).max(WINDOW_MIN)
    }
}

impl Permit<'_> {
    #[inline]
    pub(super) fn spend(self, cost: usize) {
        for in_flight in self.in_flight {
            *in_flight += cost;
        }
    }
}
