//! The durable objects, as they are stored.
//!
//! The encoding is `postcard`, which has no field names: never reorder or change a variant here, or a type
//! that one contains. Add a new variant at the end instead.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Binding, Catalog, ExchangeSpec, Grants, Permission, QueueSpec, TopicPermission, User, Vhost, VhostSpec};
use crate::{
    amqp::{Exception, ReplyCode},
    model::Name,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    Exchange(ExchangeSpec),
    Queue { id: u64, spec: Arc<QueueSpec> },
    Binding { vhost: Name, binding: Arc<Binding> },
    Vhost(VhostSpec),
    User(Arc<User>),
    Permission(Permission),
    TopicPermission(TopicPermission),
}

#[derive(Debug, Clone)]
pub enum Change {
    Save(Record),
    Erase(Record),
}

impl Record {
    /// Its identity. The first byte sorts each record after those that it needs.
    pub fn key(&self) -> Vec<u8> {
        match self {
            Self::Vhost(spec) => encode(&(1u8, &spec.name)),
            Self::User(user) => encode(&(2u8, &user.name)),
            Self::Permission(permission) => encode(&(3u8, &permission.vhost, &permission.user)),
            Self::TopicPermission(topic) => encode(&(4u8, &topic.vhost, &topic.user, &topic.exchange)),
            Self::Exchange(spec) => encode(&(10u8, &spec.vhost, &spec.name)),
            Self::Queue { spec, .. } => encode(&(11u8, &spec.vhost, &spec.name)),
            Self::Binding { vhost, binding } => encode(&(20u8, vhost, binding)),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        postcard::from_bytes(bytes)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

impl Catalog {
    /// Everything durable.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.vhosts.values().flat_map(|vhost| vhost.records()).chain(self.users.values().cloned().map(Record::User))
    }

    /// Brings back a stored object. Records must come in order of key.
    pub fn restore(&mut self, record: Record) -> Result<(), Exception> {
        let changes = &mut Vec::new();
        match record {
            Record::Exchange(spec) => self.vhost_mut(&spec.vhost.clone())?.add_exchange(spec, changes)?,
            Record::Vhost(VhostSpec { name, defaults_to_quorum }) => {
                if self.vhosts.get(&name).is_none() {
                    self.vhosts.insert(name.clone(), Vhost::new(name.clone()));
                }
                self.vhost_mut(&name)?.defaults_to_quorum = defaults_to_quorum;
            }
            Record::User(user) => self.users.insert(user.name.clone(), user),
            Record::Permission(permission) => self.grants_mut(&permission.vhost, &permission.user)?.set(&permission)?,
            Record::TopicPermission(topic) => self.grants_mut(&topic.vhost, &topic.user)?.set_topic(&topic)?,
            Record::Queue { id, spec } => self.add_queue(id, &spec, changes)?,
            Record::Binding { vhost, binding } => self.vhost_mut(&vhost)?.bind(&binding, changes)?,
        }
        Ok(())
    }

    fn grants_mut(&mut self, vhost: &Name, user: &Name) -> Result<&mut Grants, Exception> {
        self.users.get(user).ok_or_else(|| ReplyCode::NotFound.because(format_args!("no user '{user}'")))?;
        Ok(Arc::make_mut(self.vhost_mut(vhost)?.grants.get_or_default(user)))
    }

    /// No queue has had this id or a higher one.
    pub fn next_queue_id(&self) -> u64 {
        self.next_queue_id
    }

    /// Keeps new queues from getting an id below `next`.
    pub fn reserve_queue_ids(&mut self, next: u64) {
        self.next_queue_id = self.next_queue_id.max(next);
    }
}
