//! Follows the node's lease on a shard. The catalog's thread cannot report a lapse, since it may be what is stuck.

use std::time::Duration;

use super::{connections::Connections, queues::Queues};
use crate::{
    model::{BootTime, Timestamp},
    protocol::amqp091::Context,
};

/// The catalog's thread wakes the shards after a lapse, but it misses one that begins just as it renews the lease.
const RECHECK_PERIOD: Duration = Duration::from_millis(250);

pub(super) fn deadline(context: &Context) -> Option<Timestamp> {
    (!context.has_lease()).then(|| context.now + RECHECK_PERIOD)
}

/// Tells the shard's connections and queues if the lease has lapsed or come back.
pub(super) fn follow(boot_time: BootTime, context: &mut Context, connections: &mut Connections, queues: &mut Queues) {
    let has_lease = context.catalog.has_lease(boot_time);
    if has_lease == context.has_lease() {
        return;
    }
    let has_had_one = context.catalog.has_lease(BootTime::default());
    if !has_lease && has_had_one {
        let shard = context.outbox.shard();
        tracing::warn!(shard, "the lease on the catalog has run out; publishes that need bindings wait");
    }
    context.set_lease(has_lease);
    queues.set_lease(has_lease, &context.catalog, &mut context.outbox, context.now);
    if has_lease {
        connections.touch_all(|connection| connection.unblock(context));
    }
}
