//! What a shard's connections have done, including those that are gone.

use std::{ops::AddAssign, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Client, UnroutableKeys, publishers::Publishers};
use crate::{
    catalog::Catalog,
    model::{
        BodySizes, DROP_LOG_INTERVAL, Flow, Histogram, IdMap, LoginCounts, MessageParts, Meter, Name, Reading,
        Timestamp,
    },
};

/// Deleted exchanges are looked for only when a vhost has meters for this many, and then for twice as many as stay.
const EXCHANGES_KEPT_MIN: usize = 64;

#[derive(Default)]
pub struct Traffic {
    pub churn: Churn,
    pub body_sizes: Histogram<BodySizes>,
    pub logins: LoginCounts,
    pub publishers: Publishers,
    by_vhost: IdMap<u64, Box<VhostTraffic>>,
    of_deleted_vhosts: Reading,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Churn {
    pub connections_opened: u64,
    pub connections_closed: u64,
    pub channels_opened: u64,
    pub channels_closed: u64,
    pub queues_declared: u64,
}

#[derive(Default)]
struct VhostTraffic {
    meter: Meter,
    by_exchange: IdMap<u64, Box<ExchangeTraffic>>,
    exchanges_kept: usize,
}

#[derive(Default)]
struct ExchangeTraffic {
    meter: Meter,
    unroutable_keys: UnroutableKeys,
    next_log_at: Timestamp,
}

/// A publish that has reached no queue.
#[derive(Clone, Copy)]
pub struct Unroutable<'a> {
    pub message: &'a MessageParts<'a>,
    pub client: &'a Arc<Client>,
    pub is_returned: bool,
}

/// Consecutive publishes to one exchange. They are counted together, so that a publish costs only two additions.
#[derive(Clone, Copy, Default)]
pub struct Publishes {
    pub exchange: u64,
    pub count: u64,
    pub routes: u64,
}

impl Traffic {
    #[inline]
    pub fn meter(&mut self, vhost: u64) -> &mut Meter {
        &mut self.by_vhost.entry(vhost).or_default().meter
    }

    pub fn add_publishes(&mut self, vhost: u64, publishes: Publishes, catalog: &Catalog, now: Timestamp) {
        let traffic = self.by_vhost.entry(vhost).or_default();
        if traffic.by_exchange.len() >= EXCHANGES_KEPT_MIN.max(2 * traffic.exchanges_kept) {
            let exchanges = catalog.vhosts().filter(|it| it.id == vhost).flat_map(|it| it.exchanges());
            let kept = exchanges.map(|it| it.id).chain([0]).filter_map(|id| traffic.by_exchange.remove_entry(&id));
            traffic.by_exchange = kept.collect();
            traffic.exchanges_kept = traffic.by_exchange.len();
        }
        for meter in [&mut traffic.meter, &mut traffic.by_exchange.entry(publishes.exchange).or_default().meter] {
            meter.add(Flow::Publish, publishes.count, now);
            meter.add(Flow::Route, publishes.routes, now);
        }
    }

    /// `vhost` is an id and a name, and `exchange` is an id.
    #[cold]
    pub fn add_unroutable(
        &mut self,
        vhost: (u64, &Name),
        exchange: u64,
        Unroutable { message, client, is_returned }: Unroutable<'_>,
        now: Timestamp,
    ) {
        let traffic = self.by_vhost.entry(vhost.0).or_default();
        let own = traffic.by_exchange.entry(exchange).or_default();
        let flow = if is_returned { Flow::ReturnUnroutable } else { Flow::DropUnroutable };
        traffic.meter.add(flow, 1, now);
        own.meter.add(flow, 1, now);
        own.unroutable_keys.add(message.routing_key, client, is_returned, now);
        if !is_returned && now >= own.next_log_at {
            own.next_log_at = now + DROP_LOG_INTERVAL;
            let (vhost, exchange) = (vhost.1, Name::from(message.exchange));
            let total = own.meter.read(now).count(&[flow]);
            tracing::warn!(?vhost, ?exchange, reason = "unroutable", total, "dropping messages");
        }
    }

    /// Gives the number of dropped messages for each exchange that has any, by the ids of its vhost and of itself.
    pub fn unroutable(&self, now: Timestamp) -> Vec<((u64, u64), u64)> {
        let exchanges = self.by_vhost.iter().flat_map(|(vhost, traffic)| {
            traffic
                .by_exchange
                .iter()
                .map(move |(id, own)| ((*vhost, *id), own.meter.read(now).count(&[Flow::DropUnroutable])))
        });
        exchanges.filter(|(_, count)| *count > 0).collect()
    }

    pub fn unroutable_keys(&self, vhost: u64, exchange: u64) -> UnroutableKeys {
        let own = self.by_vhost.get(&vhost).and_then(|traffic| traffic.by_exchange.get(&exchange));
        own.map(|own| own.unroutable_keys.clone()).unwrap_or_default()
    }

    pub fn forget_deleted_vhosts(&mut self, catalog: &Catalog, now: Timestamp) {
        let kept = catalog.vhosts().filter_map(|vhost| self.by_vhost.remove_entry(&vhost.id)).collect();
        for traffic in std::mem::replace(&mut self.by_vhost, kept).values() {
            self.of_deleted_vhosts += &traffic.meter.read(now).at_rest();
        }
    }

    /// Gives a reading for each vhost. `None` stands for all the deleted ones.
    pub fn read(&self, now: Timestamp) -> impl Iterator<Item = (Option<u64>, Reading)> {
        let live = self.by_vhost.iter().map(move |(vhost, traffic)| (Some(*vhost), traffic.meter.read(now)));
        live.chain([(None, self.of_deleted_vhosts)])
    }

    pub fn read_exchange(&self, vhost: u64, exchange: u64, now: Timestamp) -> Option<Reading> {
        Some(self.by_vhost.get(&vhost)?.by_exchange.get(&exchange)?.meter.read(now))
    }
}

impl AddAssign<&Self> for Churn {
    fn add_assign(&mut self, other: &Self) {
        self.connections_opened += other.connections_opened;
        self.connections_closed += other.connections_closed;
        self.channels_opened += other.channels_opened;
        self.channels_closed += other.channels_closed;
        self.queues_declared += other.queues_declared;
    }
}
