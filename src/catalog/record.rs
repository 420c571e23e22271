//! The durable objects, as they are stored.
//!
//! The encoding is `postcard`, which has no field names: never reorder or change a variant here, or a type
//! that one contains. Add a new variant at the end instead.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Binding, Catalog, DEFAULT_VHOST, ExchangeSpec, Limit, Pattern, Permission, Policy, QueueSpec, Reach,
    TopicPermission, User, Vhost, VhostNotes, VhostSpec, user_id::UserId,
};
use crate::{
    amqp::{ShortStr, TableBuf},
    model::{Error, FeatureLevel, Name},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    Exchange(ExchangeSpec),
    Queue {
        id: u64,
        spec: Arc<QueueSpec>,
    },
    Binding {
        vhost: Name,
        binding: Arc<Binding>,
    },
    Vhost(VhostSpec),
    User(Arc<User>),
    Permission(Permission),
    TopicPermission(TopicPermission),
    VhostNotes {
        vhost: Name,
        notes: Arc<VhostNotes>,
    },
    /// The vhost `/` exists unless this says that it was deleted.
    NoDefaultVhost,
    /// A policy with [`Reach::Legacy`].
    Policy(Arc<Policy>),
    Limit {
        limit: Limit,
        of: Name,
        max: u64,
    },
    /// A global parameter.
    Parameter {
        name: Name,
        json: Arc<str>,
    },
    /// A policy with [`Reach::ByType`]. It has the same key as [`Record::Policy`], so either replaces the other.
    TypedPolicy(Arc<Policy>),
    /// The vhost cannot be deleted.
    VhostProtection(Name),
    /// Only a cluster's snapshots contain this record; see [`super::user_id`].
    UserId {
        user: Name,
        revision: u64,
    },
    /// The queue delivers nothing.
    QueuePause {
        vhost: Name,
        queue: Name,
    },
    /// Tracing is on in the vhost.
    VhostTracing(Name),
}

#[derive(Debug, Clone)]
pub enum Change {
    Save(Record),
    Erase(Record),
}

impl Record {
    /// Returns the record's identity. The first byte sorts each record after those that it depends on.
    pub fn key(&self) -> Vec<u8> {
        match self {
            Self::NoDefaultVhost => encode(&0u8),
            Self::Vhost(spec) => encode(&(1u8, &spec.name)),
            Self::User(user) => encode(&(2u8, &user.name)),
            Self::Permission(permission) => encode(&(3u8, &permission.vhost, &permission.user)),
            Self::TopicPermission(topic) => encode(&(4u8, &topic.vhost, &topic.user, &topic.exchange)),
            Self::VhostNotes { vhost, .. } => encode(&(5u8, vhost)),
            Self::Policy(policy) | Self::TypedPolicy(policy) => {
                encode(&(6u8, &policy.vhost, policy.kind, &policy.name))
            }
            Self::Limit { limit, of, .. } => encode(&(7u8, limit, of)),
            Self::Parameter { name, .. } => encode(&(8u8, name)),
            Self::VhostProtection(vhost) => encode(&(9u8, vhost)),
            Self::Exchange(spec) => exchange_key(&spec.vhost, &spec.name),
            Self::Queue { spec, .. } => queue_key(&spec.vhost, &spec.name),
            Self::Binding { vhost, binding } => encode(&(20u8, vhost, binding)),
            Self::UserId { user, .. } => encode(&(21u8, user)),
            Self::QueuePause { vhost, queue } => encode(&(23u8, vhost, queue)),
            Self::VhostTracing(vhost) => encode(&(22u8, vhost)),
        }
    }

    /// Returns the lowest level at which every node of a cluster can decode the record.
    pub fn feature_level(&self) -> FeatureLevel {
        match self {
            Self::Exchange(spec) => spec.feature_level(),
            Self::Permission(_) | Self::TopicPermission(_) | Self::Policy(_) => self.level_of_patterns(),
            Self::QueuePause { .. } => FeatureLevel::SAFE_DEFAULTS,
            Self::Limit { limit, max, .. } if limit.is_quota() || max.cast_signed() < 0 => FeatureLevel::SAFE_DEFAULTS,
            Self::Queue { .. }
            | Self::Binding { .. }
            | Self::Vhost(_)
            | Self::User(_)
            | Self::VhostNotes { .. }
            | Self::NoDefaultVhost
            | Self::Limit { .. }
            | Self::Parameter { .. } => FeatureLevel::INITIAL,
            Self::TypedPolicy(_) | Self::VhostProtection(_) | Self::UserId { .. } => FeatureLevel::SAFE_DEFAULTS,
            Self::VhostTracing(_) => FeatureLevel::SAFE_DEFAULTS,
        }
    }

    pub(super) fn level_of_patterns(&self) -> FeatureLevel {
        let texts = match self {
            Self::Permission(it) => vec![it.configure.clone(), it.write.clone(), it.read.clone()],
            Self::TopicPermission(it) => it.expanded().into(),
            Self::Policy(policy) => vec![policy.pattern.clone()],
            _ => Vec::new(),
        };
        texts.iter().map(|text| Pattern::feature_level(text)).max().unwrap_or(FeatureLevel::INITIAL)
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        postcard::from_bytes(bytes)
    }
}

pub(super) fn exchange_key(vhost: &Name, name: &Name) -> Vec<u8> {
    encode(&(10u8, vhost, name))
}

pub(super) fn queue_key(vhost: &Name, name: &Name) -> Vec<u8> {
    encode(&(11u8, vhost, name))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

impl Catalog {
    /// Lists the records of all durable objects.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let limits = self.limits.iter().filter_map(|((limit, of), entry)| {
            Some(Record::Limit { limit: *limit, of: of.clone(), max: entry.value? })
        });
        let parameters =
            self.parameters().map(|(name, json)| Record::Parameter { name: name.clone(), json: json.clone() });
        self.vhosts()
            .flat_map(Vhost::records)
            .chain(self.users().cloned().map(Record::User))
            .chain(limits)
            .chain(parameters)
            .chain(self.vhost(&DEFAULT_VHOST.into()).is_err().then_some(Record::NoDefaultVhost))
    }

    /// Adds an object, or replaces the one with its key. Stored records must come in order of key.
    pub fn restore(&mut self, record: Record) -> Result<(), Error> {
        let changes = &mut Vec::new();
        match record {
            Record::Exchange(spec) => self.vhost_mut(&spec.vhost.clone())?.add_exchange(spec, changes)?,
            Record::Vhost(VhostSpec { name, defaults_to_quorum }) => {
                if self.vhosts.get(&name).is_none() {
                    self.add_vhost(&name);
                }
                self.vhost_mut(&name)?.defaults_to_quorum = defaults_to_quorum;
            }
            Record::NoDefaultVhost => self.remove_vhost(&DEFAULT_VHOST.into(), changes),
            Record::VhostNotes { vhost, notes } => self.vhost_mut(&vhost)?.notes = notes,
            Record::VhostProtection(vhost) => self.vhost_mut(&vhost)?.is_protected = true,
            Record::VhostTracing(vhost) => self.set_tracing(&vhost, true)?,
            Record::User(user) => self.restore_user(&user),
            Record::UserId { user, revision } => self.set_user_id(&user, UserId::Agreed(revision)),
            Record::Permission(permission) => self.grants_mut(&permission.vhost, &permission.user)?.set(&permission)?,
            Record::TopicPermission(topic) => self.grants_mut(&topic.vhost, &topic.user)?.set_topic(&topic)?,
            Record::Policy(policy) => self.change_policy(&policy, Some(Reach::Legacy))?,
            Record::TypedPolicy(policy) => self.change_policy(&policy, Some(Reach::ByType))?,
            Record::Limit { limit, of, max } => self.set_limit(limit, &of, Some(max))?,
            Record::Parameter { name, json } => self.parameters.insert(name, json),
            Record::Queue { id, spec } => self.add_queue(id, &spec, changes)?,
            Record::QueuePause { vhost, queue } => self.set_paused(&vhost, &queue, true, changes)?,
            Record::Binding { vhost, binding } => self.vhost_mut(&vhost)?.bind(&binding, changes)?,
        }
        Ok(())
    }

    /// Defines a queue for each `stored` id that it has never had, so that a lost definition drops no messages. Gives the
    /// names of those queues by id.
    pub fn adopt_unknown_queues(&mut self, stored: &BTreeSet<u64>) -> Result<BTreeMap<u64, String>, Error> {
        let mut adopted = BTreeMap::new();
        for &id in stored.range(self.next_queue_id..) {
            let vhost = DEFAULT_VHOST.into();
            if self.vhost(&vhost).is_err() {
                self.restore(Record::Vhost(VhostSpec { name: vhost.clone(), defaults_to_quorum: false }))?;
            }
            let mut name = format!("recovered-{id}");
            while self.vhost(&vhost)?.find_queue(ShortStr::truncated(&name)).is_some() {
                name += "-again";
            }
            let spec = QueueSpec {
                vhost,
                name: name.as_str().into(),
                durable: true,
                auto_delete: false,
                owner: None,
                arguments: TableBuf::default(),
            };
            self.restore(Record::Queue { id, spec: Arc::new(spec) })?;
            adopted.insert(id, name);
        }
        Ok(adopted)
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
