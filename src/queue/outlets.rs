//! Bounds what one shard's queues may have on its way to one connection.
//!
//! The bound is per connection and not per consumer, so a stalled socket with a thousand consumers holds
//! no more than one with a single consumer.

use std::collections::VecDeque;

use crate::model::{ConsumerId, IdMap, QueueAddress, SessionId};

/// Enough to keep a socket busy while the credit travels back. The last delivery may overdraw it.
const WINDOW: usize = 1 << 20;

#[derive(Default)]
pub struct Outlets(IdMap<SessionId, Outlet>);

#[derive(Default)]
pub(super) struct Outlet {
    in_flight: usize,
    blocked: VecDeque<(QueueAddress, ConsumerId)>,
}

impl Outlets {
    pub(super) fn of(&mut self, session: SessionId) -> &mut Outlet {
        self.0.entry(session).or_default()
    }

    #[cfg(feature = "internals")]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn drained(&mut self, session: SessionId, cost: usize) {
        self.of(session).in_flight -= cost;
    }

    /// The consumer that has waited longest, while there is room. Dispatch to each before asking for the
    /// next: one that fills the window again then goes to the back, and cannot starve the rest.
    pub fn next_to_unblock(&mut self, session: SessionId) -> Option<(QueueAddress, ConsumerId)> {
        let outlet = self.0.get_mut(&session).filter(|outlet| outlet.room() > 0)?;
        let next = outlet.blocked.pop_front();
        if next.is_none() && outlet.in_flight == 0 {
            self.0.remove(&session);
        }
        next
    }
}

impl Outlet {
    pub(super) fn room(&self) -> usize {
        WINDOW.saturating_sub(self.in_flight)
    }

    pub(super) fn spend(&mut self, cost: usize) {
        self.in_flight += cost;
    }

    pub(super) fn block(&mut self, queue: QueueAddress, consumer: ConsumerId) {
        self.blocked.push_back((queue, consumer));
    }
}
