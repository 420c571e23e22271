//! Follows the node's lease on a shard. The catalog's thread cannot report a lapse, since it may be what is stuck.

use std::time::Duration;

use super::Shard;
use crate::{
    catalog::LEASE_WAIT_MAX,
    model::{BootTime, Timestamp},
    session::LeaseState,
};

/// The catalog's thread wakes the shards after a lapse, but it misses one that begins just as it renews the lease.
const RECHECK_PERIOD: Duration = Duration::from_millis(250);

impl Shard {
    /// Call it after each [`observe`](Self::observe). `clock` is read only in a cluster.
    #[inline]
    pub fn check_lease(&mut self, clock: impl FnOnce() -> BootTime) {
        if self.context.catalog.cluster.is_some() {
            self.follow_lease(clock());
        }
    }

    pub(super) fn lease_deadline(&self) -> Option<Timestamp> {
        self.lease_lost_at.map(|_| self.context.now + RECHECK_PERIOD)
    }

    fn follow_lease(&mut self, boot_time: BootTime) {
        let now = self.context.now;
        self.lease_lost_at = match self.lease_lost_at {
            _ if self.context.catalog.has_lease(boot_time) => None,
            // Its clients wait in the port's backlog until then, so their time has not begun.
            Some(since) if self.context.catalog.check_joined().is_ok() => Some(since),
            _ => Some(now),
        };
        let state = match self.lease_lost_at {
            None => LeaseState::Valid,
            Some(since) if now.since(since) < LEASE_WAIT_MAX => LeaseState::Lapsed,
            Some(_) => LeaseState::Overdue,
        };
        if state == self.context.lease() {
            return;
        }
        let has_had_one = self.context.catalog.has_lease(BootTime::default());
        if state == LeaseState::Lapsed && has_had_one {
            let shard = self.context.outbox.shard();
            tracing::warn!(shard, "the lease on the catalog has run out; publishes that need bindings wait");
        }
        self.context.set_gates(self.context.alarm(), state);
        self.queues.set_lease(state == LeaseState::Valid, &self.context.catalog, &mut self.context.outbox, now);
        if state != LeaseState::Lapsed && self.context.alarm().is_none() {
            self.sessions.touch_all(|session| session.unblock(&mut self.context));
        }
    }
}
