//! Extends the deadlines of a channel's deliveries.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use crate::client::{Message, Table, handshake::FRAME_MAX_MIN, millis::millis};

const ROUTING_KEY: &str = "amq.shardmq.extend";
/// A delivery is extended at the first check that finds it an interval old, so at least half its time-out is left.
const CHECKS_PER_TIMEOUT: u32 = 4;

/// A delivery is extended for as long as this exists. Settling a delivery drops it, so that needs no bookkeeping.
pub(in crate::client) type ExtensionGuard = Arc<()>;

/// The deliveries of the consumers that have [`auto_extend`](crate::client::Consume::auto_extend).
#[derive(Default)]
pub(in crate::client) struct Extensions {
    held: Vec<Held>,
    shortest_timeout: Option<Duration>,
}

struct Held {
    tag: u64,
    timeout: Duration,
    /// When the delivery arrived, or was last extended.
    since: Instant,
    guard: Weak<()>,
}

impl Extensions {
    pub(in crate::client) fn add_consumer(&mut self, timeout: Duration) {
        self.shortest_timeout = Some(self.shortest_timeout.map_or(timeout, |shortest| shortest.min(timeout)));
    }

    /// Returns how often [`take_due`](Self::take_due) must be called.
    pub(super) fn check_interval(&self) -> Option<Duration> {
        self.shortest_timeout.map(|timeout| timeout / CHECKS_PER_TIMEOUT)
    }

    pub(super) fn add(&mut self, tag: u64, timeout: Duration, now: Instant) -> ExtensionGuard {
        // With a long time-out, millions of deliveries can be settled between two checks.
        if self.held.len() == self.held.capacity() {
            self.forget_dropped();
            self.held.reserve(self.held.len());
        }
        let guard = Arc::new(());
        self.held.push(Held { tag, timeout, since: now, guard: Arc::downgrade(&guard) });
        guard
    }

    /// Returns the tags and time-outs of the deliveries that must be extended now.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<(u64, Duration)> {
        self.forget_dropped();
        let mut due = Vec::new();
        for held in &mut self.held {
            if now.duration_since(held.since) >= held.timeout / CHECKS_PER_TIMEOUT {
                held.since = now;
                due.push((held.tag, held.timeout));
            }
        }
        due
    }

    pub(super) fn clear(&mut self) {
        self.held = Vec::new();
    }

    fn forget_dropped(&mut self) {
        self.held.retain(|held| held.guard.strong_count() > 0);
    }
}

/// Appends the publish that moves a delivery's deadline to `timeout` from now.
pub(super) fn encode(channel: u16, tag: u64, timeout: Duration, out: &mut Vec<u8>) {
    let headers = Table::new().with("delivery-tag", tag.cast_signed()).with("timeout", millis(timeout));
    let encoded = Message::new("", ROUTING_KEY, "").headers(&headers).encode(channel, FRAME_MAX_MIN as usize, out);
    encoded.expect("two integers fit the smallest frame");
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(40);

    #[test]
    fn only_deliveries_that_are_held_for_long_are_extended() {
        let (mut extensions, start) = (Extensions::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        let first = extensions.add(1, TIMEOUT, start);
        let _second = extensions.add(2, TIMEOUT, after(5));
        assert_eq!(extensions.take_due(after(9)), []);
        assert_eq!(extensions.take_due(after(10)), [(1, TIMEOUT)]);
        assert_eq!(extensions.take_due(after(19)), [(2, TIMEOUT)]);
        drop(first);
        assert_eq!(extensions.take_due(after(30)), [(2, TIMEOUT)]);
    }

    #[test]
    fn settled_deliveries_do_not_pile_up_between_checks() {
        let (mut extensions, now) = (Extensions::default(), Instant::now());
        let _slow = extensions.add(0, TIMEOUT, now);
        for tag in 1..10_000 {
            extensions.add(tag, TIMEOUT, now);
        }
        assert!(extensions.held.capacity() < 100);
        assert_eq!(extensions.take_due(now + TIMEOUT), [(0, TIMEOUT)]);
    }
}
