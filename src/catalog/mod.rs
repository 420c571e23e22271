//! What exists: vhosts, users, permissions, exchanges, queues and bindings.
//!
//! One writer applies [`Command`]s in order and publishes the result. Shards read those snapshots, which
//! share their structure, without a lock.

mod command;
mod exchange;
mod grants;
mod queue;
mod record;
mod resource;
mod route;
mod settings;
mod user;
mod vhost;

use std::sync::Arc;

use shardmq_shards::Placement;

pub use self::{
    command::Command,
    exchange::{Binding, Destination, Exchange, ExchangeSpec},
    grants::{Action, Grants, Permission, TopicPermission},
    queue::{QueueEntry, QueueSpec},
    record::{Change, Record},
    resource::Resource,
    settings::{Argument, Overflow, QueueSettings, TTL_MAX},
    user::{GUEST, PasswordHash, SaltedDigest, User},
    vhost::{Vhost, VhostSpec},
};
use crate::{
    amqp::{Exception, ShortStr},
    model::{Name, QueueAddress, SessionId, SharedMap},
};

pub const DEFAULT_VHOST: &str = "/";

#[derive(Clone)]
pub struct Catalog {
    vhosts: SharedMap<Name, Vhost>,
    users: SharedMap<Name, Arc<User>>,
    queues: SharedMap<QueueAddress, Arc<QueueSpec>>,
    exclusive_queues: SharedMap<SessionId, SharedMap<QueueAddress, ()>>,
    next_queue_id: u64,
    placement: Placement,
}

impl Catalog {
    pub fn new(placement: Placement) -> Self {
        let mut vhosts = SharedMap::default();
        vhosts.insert(DEFAULT_VHOST.into(), Vhost::new(DEFAULT_VHOST.into()));
        Self {
            vhosts,
            users: SharedMap::default(),
            queues: SharedMap::default(),
            exclusive_queues: SharedMap::default(),
            next_queue_id: 1,
            placement,
        }
    }

    #[inline]
    pub fn vhost(&self, name: &Name) -> Result<&Vhost, Exception> {
        self.vhosts.get(name).ok_or_else(|| vhost::not_found(name))
    }

    pub fn user(&self, name: ShortStr<'_>) -> Option<&Arc<User>> {
        self.users.get(name.as_bytes())
    }

    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn queue(&self, address: QueueAddress) -> Option<&Arc<QueueSpec>> {
        self.queues.get(&address)
    }

    pub fn queue_addresses(&self) -> impl Iterator<Item = QueueAddress> {
        self.queues.keys().copied()
    }

    /// The exclusive queues, which end with their connection.
    pub fn queues_owned_by(&self, session: SessionId) -> impl Iterator<Item = QueueAddress> {
        self.exclusive_queues.get(&session).into_iter().flat_map(|queues| queues.keys().copied())
    }
}
