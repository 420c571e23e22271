//! What exists: vhosts, users, permissions, policies, limits, exchanges, queues and bindings.
//!
//! One writer applies [`Command`]s in order and publishes the result. Shards read those snapshots, which
//! share their structure, without a lock.

mod administration;
mod cluster;
mod command;
mod conversion;
mod delayed_exchange;
mod event_exchange;
mod exchange;
mod feature_level;
mod grants;
mod hash_memory;
mod health;
mod in_doubt;
mod last_administrator;
mod lease;
mod limits;
mod pattern;
mod policy;
mod queue;
mod quota;
mod rate_limiter;
mod record;
mod resource;
mod retry;
mod route;
mod settings;
mod start_up;
mod trace;
mod upgrade;
mod usage;
mod user;
mod user_id;
mod vhost;

use std::sync::Arc;

use shardmq_shards::Placement;

#[cfg(feature = "internals")]
pub use self::cluster::ReplicaMove;
pub use self::{
    cluster::{
        CatalogSnapshot, Cluster, ClusterChange, GroupChange, GroupReport, LogEnd, Losses, Member, MemberState,
        Obstacle, Planner, QueuePlacement, QuorumStatus, RebalanceChange, Salvage, shard_for,
    },
    command::Command,
    event_exchange::EVENT_EXCHANGE,
    exchange::{Binding, Destination, Exchange, ExchangeSpec},
    grants::{Action, Grants, Permission, TopicPermission},
    hash_memory::HashMemory,
    health::{ClusterHealth, HealthReport},
    lease::{LEASE_WAIT_MAX, NO_LEASE, WithoutLease},
    limits::{Limit, LimitUse, Permit},
    pattern::Pattern,
    policy::{Policy, PolicyKind, Reach, Rules, Scope},
    queue::{QueueEntry, QueueSpec, REPLY_PREFIX},
    quota::{Amount, Quota, Quotas},
    rate_limiter::{SLOWED_FOR, Waiter},
    record::{Change, Record},
    resource::Resource,
    retry::{Backoff, RetryKind, RetrySettings},
    route::{DecidedBy, RouteHop},
    settings::{Argument, GroupBy, Overflow, QueueSettings, TTL_MAX},
    start_up::Conflicts,
    trace::TRACE_EXCHANGE,
    usage::{ClusterUsage, LimitKey},
    user::{GUEST, PasswordHash, SaltedDigest, User},
    vhost::{Vhost, VhostNotes, VhostSpec},
};
use crate::{
    amqp::ShortStr,
    model::{ConnectionId, Error, Name, QueueAddress, SharedMap},
};

pub const DEFAULT_VHOST: &str = "/";

#[derive(Clone)]
pub struct Catalog {
    vhosts: SharedMap<Name, Vhost>,
    users: SharedMap<Name, Arc<User>>,
    limits: SharedMap<LimitKey, limits::LimitEntry>,
    usage: Arc<ClusterUsage>,
    /// The values of the global parameters are JSON.
    parameters: SharedMap<Name, Arc<str>>,
    queues: SharedMap<QueueAddress, QueueEntry>,
    exclusive_queues: SharedMap<ConnectionId, SharedMap<QueueAddress, ()>>,
    /// These queues have been converted while this process ran. Each key is the address from before that.
    converted: SharedMap<QueueAddress, ()>,
    /// These keys have an unknown state on disk, because a commit failed.
    in_doubt_keys: SharedMap<Arc<[u8]>, ()>,
    next_queue_id: u64,
    placement: Placement,
    /// A standalone broker has `None`.
    pub cluster: Option<Cluster>,
    /// This rises when an open connection may have lost its vhost or user, or may have different permissions, quotas or
    /// tracing.
    pub access_revision: u64,
    /// This rises when a queue may have different rules, or may have been deleted with its vhost.
    pub rules_revision: u64,
    /// This rises when there is a new vhost or user, whose limits may be in use on other nodes already.
    pub quota_revision: u64,
    /// This count and the next begin at zero when the broker starts.
    pub queues_created: u64,
    pub queues_deleted: u64,
}

impl Catalog {
    pub fn new(placement: Placement) -> Self {
        let mut catalog = Self {
            vhosts: SharedMap::default(),
            limits: SharedMap::default(),
            usage: Arc::default(),
            parameters: SharedMap::default(),
            users: SharedMap::default(),
            queues: SharedMap::default(),
            exclusive_queues: SharedMap::default(),
            converted: SharedMap::default(),
            in_doubt_keys: SharedMap::default(),
            next_queue_id: 1,
            placement,
            cluster: None,
            access_revision: 0,
            rules_revision: 0,
            quota_revision: 0,
            queues_created: 0,
            queues_deleted: 0,
        };
        catalog.add_vhost(&DEFAULT_VHOST.into());
        catalog
    }

    #[inline]
    pub fn vhost(&self, name: &Name) -> Result<&Vhost, Error> {
        self.vhosts.get(name).ok_or_else(|| vhost::not_found(name))
    }

    pub fn user(&self, name: ShortStr<'_>) -> Option<&Arc<User>> {
        self.users.get(name.as_bytes())
    }

    pub fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.vhosts.values()
    }

    pub fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.users.values()
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&Name, &Arc<str>)> {
        self.parameters.iter()
    }

    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn queue(&self, address: QueueAddress) -> Option<&QueueEntry> {
        self.queues.get(&address)
    }

    pub fn queue_addresses(&self) -> impl Iterator<Item = QueueAddress> {
        self.queues.keys().copied()
    }

    /// Lists a connection's exclusive queues, which are deleted when it closes.
    pub fn queues_owned_by(&self, connection: ConnectionId) -> impl Iterator<Item = QueueAddress> {
        self.exclusive_queues.get(&connection).into_iter().flat_map(|queues| queues.keys().copied())
    }
}
