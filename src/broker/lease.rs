//! Follows the node's lease on a shard. The catalog's thread cannot report a lapse, since it may be what is stuck.

use std::time::Duration;

use super::Shard;
use crate::model::{BootTime, Timestamp};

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
        (!self.context.has_lease()).then(|| self.context.now + RECHECK_PERIOD)
    }

    fn follow_lease(&mut self, boot_time: BootTime) {
        let context = &mut self.context;
        let has_lease = context.catalog.has_lease(boot_time);
        if has_lease == context.has_lease() {
            return;
        }
        let has_had_one = context.catalog.has_lease(BootTime::default());
        if !has_lease && has_had_one {
            let shard = context.outbox.shard();
            tracing::warn!(shard, "the lease on the catalog has run out; publishes that need bindings wait");
        }
        context.set_gates(context.alarm(), has_lease);
        self.queues.set_lease(has_lease, &context.catalog, &mut context.outbox, context.now);
        if has_lease {
            self.connections.touch_all(|connection| connection.unblock(context));
        }
    }
}
