//! Policies: settings for all the queues or exchanges whose names match a pattern.

use std::{cmp::Reverse, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Argument, Pattern, QueueSettings, QueueSpec, Resource, exchange::ALTERNATE};
use crate::{
    amqp::{Exception, ReplyCode, ShortStr, Table, TableBuf, Value},
    model::Name,
};

/// Each stands for the queue argument of the same name with `x-` before it.
const QUEUE_KEYS: [&str; 10] = [
    "consumer-timeout",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "dead-letter-strategy",
    "delivery-limit",
    "expires",
    "max-length",
    "max-length-bytes",
    "message-ttl",
    "overflow",
];
/// These tune RabbitMQ's storage and placement, and mean nothing here.
const TUNING_KEYS: [&str; 7] = [
    "max-in-memory-bytes",
    "max-in-memory-length",
    "queue-leader-locator",
    "queue-master-locator",
    "queue-mode",
    "queue-version",
    "target-group-size",
];
/// An operator policy only caps, so it cannot send messages anywhere.
const USER_ONLY_KEYS: [&str; 5] =
    [ALTERNATE, "consumer-timeout", "dead-letter-exchange", "dead-letter-routing-key", "dead-letter-strategy"];
const OVERFLOW: &str = "x-overflow";

#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub vhost: Name,
    pub name: Name,
    pub kind: PolicyKind,
    pub pattern: String,
    pub scope: Scope,
    pub priority: i64,
    pub definition: TableBuf,
}

/// At most one policy of each kind applies to a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PolicyKind {
    User,
    Operator,
}

/// Stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

/// What governs a queue now.
pub struct Rules {
    pub settings: QueueSettings,
    /// By [`PolicyKind`].
    pub policies: [Option<Arc<Policy>>; 2],
}

/// A vhost's policies, highest priority first.
#[derive(Clone, Default)]
pub(super) struct Policies(Arc<Vec<Compiled>>);

#[derive(Clone)]
struct Compiled {
    policy: Arc<Policy>,
    pattern: Arc<Pattern>,
}

impl Policy {
    pub fn has_key(key: &str) -> bool {
        key == ALTERNATE || QUEUE_KEYS.contains(&key) || TUNING_KEYS.contains(&key)
    }

    pub(super) fn check(&self) -> Result<(), Exception> {
        let of = Resource::policy(&self.vhost, self.name.as_short());
        let refusal = |why: &str| Err(ReplyCode::PreconditionFailed.because(format_args!("invalid {of}: {why}")));
        if self.definition.as_table().iter().next().is_none() {
            return refusal("its definition is empty");
        }
        if self.kind == PolicyKind::Operator && self.scope == Scope::Exchanges {
            return refusal("an operator policy applies only to queues");
        }
        for (name, value) in self.definition.as_table().iter() {
            let key = name.to_string();
            if !Self::has_key(&key) {
                return refusal(&format!("'{key}' is not a policy setting that shardmq has"));
            } else if self.kind == PolicyKind::Operator && USER_ONLY_KEYS.contains(&key.as_str()) {
                return refusal(&format!("an operator policy cannot set '{key}'"));
            } else if key == ALTERNATE {
                Argument { of, name, value }.name_value()?;
            } else {
                QueueSettings::default().set(name.as_bytes(), &Argument { of, name, value })?;
            }
        }
        Ok(())
    }
}

impl Policies {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.0.iter().map(|entry| &entry.policy)
    }

    pub(super) fn put(&mut self, policy: &Arc<Policy>, pattern: Pattern) {
        self.remove(policy);
        let all = Arc::make_mut(&mut self.0);
        all.push(Compiled { policy: policy.clone(), pattern: Arc::new(pattern) });
        all.sort_by_key(|entry| (Reverse(entry.policy.priority), entry.policy.name.clone()));
    }

    pub(super) fn remove(&mut self, policy: &Policy) {
        Arc::make_mut(&mut self.0)
            .retain(|entry| (entry.policy.kind, &entry.policy.name) != (policy.kind, &policy.name));
    }

    pub(super) fn for_exchange(&self, name: &Name) -> Option<Arc<Policy>> {
        self.first(PolicyKind::User, name, &[Scope::All, Scope::Exchanges])
    }

    pub(super) fn rules_for(&self, queue: &QueueSpec) -> Arc<Rules> {
        let own_type = if queue.is_quorum() { Scope::QuorumQueues } else { Scope::ClassicQueues };
        let policies = [PolicyKind::User, PolicyKind::Operator]
            .map(|kind| self.first(kind, &queue.name, &[Scope::All, Scope::Queues, own_type]));
        let mut rules = Rules { settings: QueueSettings::default(), policies };
        let mut from_policies = TableBuf::default();
        for (key, value) in rules.definition().as_table().iter() {
            from_policies.push(ShortStr::truncated(&format!("x-{key}")), value);
        }
        let (arguments, from_policies) = (queue.arguments.as_table(), from_policies.as_table());
        // As in RabbitMQ, a quorum queue takes this one setting from a policy before its own argument.
        let overruled = (queue.is_quorum() && from_policies.get(OVERFLOW).is_some()).then_some(OVERFLOW.as_bytes());
        let arguments: TableBuf = arguments.iter().filter(|(name, _)| Some(name.as_bytes()) != overruled).collect();
        rules.settings = queue.settings_from(merge(arguments.as_table(), from_policies).as_table()).0;
        Arc::new(rules)
    }

    fn first(&self, kind: PolicyKind, name: &Name, scopes: &[Scope]) -> Option<Arc<Policy>> {
        let mut candidates =
            self.0.iter().filter(|entry| entry.policy.kind == kind && scopes.contains(&entry.policy.scope));
        candidates.find(|entry| entry.pattern.matches(name.as_short())).map(|entry| entry.policy.clone())
    }
}

impl Rules {
    /// What the two policies say together.
    pub fn definition(&self) -> TableBuf {
        let [user, operator] = self.policies.each_ref().map(|it| it.as_ref().map(|it| it.definition.as_table()));
        merge(operator.unwrap_or_default(), user.unwrap_or_default())
    }
}

/// Of two limits the lower holds, and a negative one is none. Of other settings, the `preferred` one does.
fn merge(preferred: Table<'_>, other: Table<'_>) -> TableBuf {
    let limit = |value: Value<'_>| value.as_integer().map(i64::cast_unsigned);
    let chosen = preferred.iter().map(|(name, value)| match other.get(name.as_bytes()) {
        Some(rival) if limit(rival).is_some() && limit(rival) < limit(value) => (name, rival),
        _ => (name, value),
    });
    other.iter().filter(|(name, _)| preferred.get(name.as_bytes()).is_none()).chain(chosen).collect()
}
