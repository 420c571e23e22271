//! What a node may route while its copy of the catalog could be out of date.

use std::time::Duration;

use super::{Catalog, Exchange, REPLY_PREFIX, Vhost};
use crate::{
    amqp::ShortStr,
    model::{BootTime, FeatureLevel, QueueAddress},
};

/// A publish that needs a confirm waits this long for a lease, which is as long as it would wait for a queue's leader.
pub const LEASE_WAIT_MAX: Duration = Duration::from_secs(15);
/// Clients and health checks are given this reason.
pub const NO_LEASE: &str = "this node has no lease on its catalog, so its bindings may be out of date";

/// What becomes of a publish on a node without a lease. The strictest of its routing keys decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WithoutLease {
    Send,
    /// The publish is a direct reply to a client that this node does not know. That client has most likely gone, so the
    /// reply must not block its channel. But it may also be a new one, so the reply must not be confirmed.
    SendUnconfirmed,
    Hold,
}

impl Catalog {
    /// Whether this snapshot has every change that any node had answered by `now`.
    pub fn has_lease(&self, now: BootTime) -> bool {
        self.cluster.as_ref().is_none_or(|it| now < it.lease_end || it.feature_level < FeatureLevel::SAFE_DEFAULTS)
    }

    /// Whether every node with a lease knows the queue. Until then, one may find its messages unroutable.
    pub fn is_queue_visible(&self, queue: QueueAddress) -> bool {
        self.visible().is_some_and(|visible| queue.id() < visible.next_queue_id())
    }

    /// Whether every node with a lease knows the exchange. Until then, one may refuse or drop its messages.
    pub fn is_exchange_visible(&self, exchange: &Exchange) -> bool {
        let vhost = self.visible().and_then(|visible| visible.vhost(&exchange.spec.vhost).ok());
        let known = vhost.and_then(|vhost| vhost.find_exchange(exchange.spec.name.as_short()));
        known.is_some_and(|known| known.id == exchange.id)
    }

    fn visible(&self) -> Option<&Self> {
        match &self.cluster {
            Some(cluster) if cluster.feature_level >= FeatureLevel::SAFE_DEFAULTS => cluster.visible.as_deref(),
            _ => Some(self),
        }
    }
}

impl Vhost {
    /// `copies` are the routing keys in the `CC` and `BCC` headers.
    pub fn without_lease(&self, exchange: ShortStr<'_>, key: ShortStr<'_>, copies: &[ShortStr<'_>]) -> WithoutLease {
        if !exchange.is_empty() {
            return WithoutLease::Hold;
        }
        let for_key = |key: ShortStr<'_>| match self.find_queue(key) {
            Some(queue) if !queue.address.is_relayed() || queue.spec.is_reply_queue() => WithoutLease::Send,
            None if key.as_bytes().starts_with(REPLY_PREFIX.as_bytes()) => WithoutLease::SendUnconfirmed,
            // The name may belong to a queue that was declared after this snapshot.
            _ => WithoutLease::Hold,
        };
        copies.iter().copied().map(for_key).fold(for_key(key), Ord::max)
    }
}
