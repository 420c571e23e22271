//! The settings and the state that all of a shard's connections share.

use std::{sync::Arc, time::Duration};

use rand::{
    distr::{Alphanumeric, SampleString},
    rngs::StdRng,
};

use super::{Trace, Tracer, identity::Identity, limits::DEFAULT_BODY_SIZE_MAX, pool::Pools, traffic::Traffic};
use crate::{
    catalog::{Catalog, ClusterHealth, QueueEntry},
    endpoint::Timeouts,
    mail::Outbox,
    model::{ConsumerId, CpuLoads, FeatureLevel, Name, QueueAddress, Timestamp, first_serial},
};

/// The limit on published bytes that no queue has taken in yet. One message may overdraw it.
pub(super) const CREDIT_MAX: usize = 1 << 20;
/// The credit shrinks to this while the shard has read much more than its queues can take.
const CREDIT_MIN: usize = 16 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub identity: Identity,
    /// How long a delivery may stay unacknowledged, unless its queue or consumer says otherwise.
    pub consumer_timeout: Duration,
    /// How many messages it takes to choose a connection's shard. `None` means that connections never move.
    pub move_after: Option<u64>,
    /// Only a publish is checked against this. A larger message that is already stored is delivered as any other.
    pub body_size_max: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            identity: Identity::default(),
            consumer_timeout: Duration::from_mins(30),
            move_after: Some(200),
            body_size_max: DEFAULT_BODY_SIZE_MAX,
        }
    }
}

/// The state that all of a shard's connections share.
pub struct Context {
    pub now: Timestamp,
    pub catalog: Arc<Catalog>,
    pub outbox: Outbox,
    /// The disk alarms decide which publishes are blocked.
    pub(super) health: ClusterHealth,
    /// Whether the node has a lease on its catalog. A broker on its own always has.
    pub(super) has_lease: bool,
    /// This is set during an alarm on any node, or without a lease, so that a publish tests only one flag.
    pub(super) gates_publishes: bool,
    pub traffic: Traffic,
    pub tracer: Tracer,
    pub loads: CpuLoads,
    /// The pools have no limits unless they are replaced before the first connection.
    pub pools: Pools,
    /// The bytes that the shard has read and that no queue has taken in yet.
    pub(super) ingress: usize,
    /// The bytes that connections with a quota have read and not yet published. They have a budget of their own, so that
    /// a tenant at its quota narrows no other's credit.
    pub(super) quota_ingress: usize,
    pub(super) settings: Settings,
    random: StdRng,
    consumers_started: u64,
    /// Each publish reuses this buffer for the queues that it is routed to.
    pub(super) routes: Vec<QueueAddress>,
}

impl Context {
    pub fn new(catalog: Arc<Catalog>, outbox: Outbox, settings: Settings, random: StdRng) -> Self {
        Self {
            now: Timestamp::default(),
            consumers_started: first_serial(catalog.own_node()),
            health: ClusterHealth::new(&catalog),
            tracer: Tracer::new(outbox.shard()),
            catalog,
            outbox,
            has_lease: true,
            gates_publishes: false,
            traffic: Traffic::default(),
            loads: CpuLoads::default(),
            pools: Pools::new(u64::MAX, 1),
            ingress: 0,
            quota_ingress: 0,
            settings,
            random,
            routes: Vec::new(),
        }
    }

    pub fn health(&self) -> &ClusterHealth {
        &self.health
    }

    pub fn moves_connections(&self) -> bool {
        self.settings.move_after.is_some()
    }

    pub fn has_lease(&self) -> bool {
        self.has_lease
    }

    /// Call `Connection::unblock` on each connection if there was an alarm before.
    pub fn set_health(&mut self, health: ClusterHealth) {
        self.health = health;
        self.update_gate();
    }

    /// Call `Connection::unblock` on each connection when the lease returns.
    pub fn set_lease(&mut self, has_lease: bool) {
        self.has_lease = has_lease;
        self.update_gate();
    }

    fn update_gate(&mut self) {
        self.gates_publishes = self.health.has_any_alarm() || !self.has_lease;
    }

    /// How much each connection may now publish ahead of its queues.
    #[inline]
    pub fn credit(&self) -> usize {
        let room = self.pools.ingress_max.saturating_sub(self.ingress);
        (room / 4).clamp(CREDIT_MIN, CREDIT_MAX)
    }

    /// How much each connection with a quota may now read ahead of its publishes.
    pub(super) fn quota_credit(&self) -> usize {
        let room = (self.pools.ingress_max / 2).saturating_sub(self.quota_ingress);
        (room / 4).clamp(CREDIT_MIN, CREDIT_MAX)
    }

    /// Gives the [`quota_credit`](Self::quota_credit) while some connection uses that budget.
    #[inline]
    pub fn narrowed_quota_credit(&self) -> Option<usize> {
        (self.quota_ingress > 0).then(|| self.quota_credit())
    }

    /// Whether so many publishers wait for other nodes that their allowances have overdrawn the shard's credit.
    pub(super) fn is_crowded(&self) -> bool {
        self.ingress / 2 >= self.pools.ingress_max && self.catalog.cluster.is_some()
    }

    #[cfg(feature = "internals")]
    pub fn ingress(&self) -> usize {
        self.ingress + self.quota_ingress
    }

    /// How long a delivery from `queue` may stay unacknowledged. `consumer` and `ack` are what its consumer asks for.
    pub(super) fn timeouts(&self, queue: &QueueEntry, consumer: Option<Duration>, ack: Option<Duration>) -> Timeouts {
        let settings = &queue.rules.settings;
        // The queue may be on a node of a release that knows no ack time-outs.
        let ack = ack.or(settings.ack_timeout).filter(|_| self.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS);
        // The broker's default must not close the channel before a longer ack time-out has passed.
        let default = self.settings.consumer_timeout.max(ack.unwrap_or_default());
        Timeouts { consumer: consumer.or(settings.consumer_timeout).unwrap_or(default), ack }
    }

    pub fn trace(&mut self, trace: &Trace<'_>) {
        self.tracer.add(trace, &self.catalog, self.pools.ingress_max);
    }

    /// Call it before the outbox is sent. Traces are dropped where a client's publish would wait.
    #[inline]
    pub fn flush_traces(&mut self) {
        let may_send = |queues: &[QueueAddress]| self.has_lease && self.health.blocks(queues, &self.catalog).is_none();
        self.tracer.flush(may_send, &self.catalog, &mut self.outbox, self.now);
    }

    pub(super) fn generate_name(&mut self, prefix: &str) -> Name {
        format!("{prefix}{}", Alphanumeric.sample_string(&mut self.random, 22)).as_str().into()
    }

    pub(super) fn next_consumer_id(&mut self) -> ConsumerId {
        self.consumers_started += 1;
        ConsumerId::new(self.outbox.shard(), self.consumers_started)
    }
}
