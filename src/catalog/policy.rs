//! Policies: settings for all the queues or exchanges whose names match a pattern.

use std::{cmp::Reverse, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Argument, Pattern, QueueSettings, QueueSpec, Record, Resource, exchange::ALTERNATE};
use crate::{
    amqp::{ShortStr, Table, TableBuf, Value},
    model::{Error, ErrorKind, Name},
};

const LEGACY_QUEUE_KEYS: [&str; 10] = [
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
/// The first release lacks these.
pub(super) const WORK_QUEUE_KEYS: [&str; 8] = [
    "ack-timeout",
    "dedup-header",
    "dedup-window",
    "delayed-retry-backoff",
    "delayed-retry-max",
    "delayed-retry-min",
    "delayed-retry-type",
    "group-by",
];
/// These tune RabbitMQ's storage and placement, and mean nothing here.
const TUNING_KEYS: [&str; 6] = [
    "max-in-memory-bytes",
    "max-in-memory-length",
    "queue-leader-locator",
    "queue-master-locator",
    "queue-mode",
    "queue-version",
];
pub(super) const TARGET_GROUP_SIZE: &str = "target-group-size";
/// These belong to features of RabbitMQ that shardmq lacks. A policy keeps them, with no effect.
const FOREIGN_KEYS: [&str; 15] = [
    "federation-upstream",
    "federation-upstream-pattern",
    "federation-upstream-set",
    "ha-mode",
    "ha-params",
    "ha-promote-on-failure",
    "ha-promote-on-shutdown",
    "ha-sync-batch-size",
    "ha-sync-mode",
    "initial-cluster-size",
    "max-age",
    "routing-key",
    "shards-per-node",
    "stream-filter-size-bytes",
    "stream-max-segment-size-bytes",
];
/// RabbitMQ 4.2 skips a whole policy for a classic queue if it has one of these keys.
const NOT_FOR_CLASSIC: [&str; 12] = [
    "dead-letter-strategy",
    "delayed-retry-backoff",
    "delayed-retry-max",
    "delayed-retry-min",
    "delayed-retry-type",
    "delivery-limit",
    "initial-cluster-size",
    "max-age",
    "max-in-memory-bytes",
    "max-in-memory-length",
    "stream-max-segment-size-bytes",
    TARGET_GROUP_SIZE,
];
/// RabbitMQ 4.2 skips a whole policy for a quorum queue if it has one of these keys.
const NOT_FOR_QUORUM: [&str; 11] = [
    "ha-mode",
    "ha-params",
    "ha-promote-on-failure",
    "ha-promote-on-shutdown",
    "ha-sync-mode",
    "initial-cluster-size",
    "max-age",
    "max-priority",
    "queue-master-locator",
    "queue-mode",
    "stream-max-segment-size-bytes",
];
/// An operator policy only sets limits, so it cannot send messages anywhere.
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

/// Variants are stored by position: add new ones at the end.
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

/// Which queues a policy for `all` or `queues` reaches. The variant of its [`Record`] stores this.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The policy applies to every queue type. Data format 4 had only this, and an upgrade must change no queue's
    /// policy.
    Legacy,
    /// The policy applies to the queue types that support all of its keys, as in RabbitMQ.
    ByType,
}

/// A queue's effective settings, and the policies that contribute to them.
#[derive(Clone)]
pub struct Rules {
    pub settings: QueueSettings,
    /// The array is indexed by [`PolicyKind`].
    pub policies: [Option<Arc<Policy>>; 2],
}

/// A vhost's policies, highest priority first.
#[derive(Clone, Default)]
pub(super) struct Policies(Arc<Vec<Compiled>>);

#[derive(Clone)]
struct Compiled {
    policy: Arc<Policy>,
    reach: Reach,
    pattern: Arc<Pattern>,
}

impl Policy {
    pub fn has_key(key: &str) -> bool {
        [ALTERNATE, TARGET_GROUP_SIZE].contains(&key)
            || queue_keys().any(|known| known == key)
            || TUNING_KEYS.contains(&key)
    }

    /// Whether the first release has the key too. A policy with [`Reach::Legacy`] can have no other.
    pub(super) fn has_legacy_key(key: ShortStr<'_>) -> bool {
        str::from_utf8(key.as_bytes()).is_ok_and(|key| Self::has_key(key) && !WORK_QUEUE_KEYS.contains(&key))
    }

    pub fn is_foreign_key(key: &str) -> bool {
        FOREIGN_KEYS.contains(&key)
    }

    /// Lists the keys of the definition that shardmq does not support. They have no effect.
    pub fn unsupported_keys(&self) -> impl Iterator<Item = String> {
        self.definition.as_table().iter().map(|(key, _)| key.to_string()).filter(|key| !Self::has_key(key))
    }

    /// Lists the queue types that the policy's keys rule out. A policy with [`Reach::Legacy`] applies to them anyway.
    pub fn skipped_types(&self) -> impl Iterator<Item = &'static str> {
        let types = [("classic", Scope::ClassicQueues), ("quorum", Scope::QuorumQueues)];
        types.into_iter().filter(|(_, queue_type)| self.skips(*queue_type)).map(|(name, _)| name)
    }

    /// Returns a warning if the policy applies to queues that it would skip once it is saved again.
    pub fn legacy_warning(&self, reach: Reach) -> Option<String> {
        let types = self.skipped_types().collect::<Vec<_>>().join(" and ");
        (reach == Reach::Legacy && !types.is_empty())
            .then(|| format!("it has its legacy reach: it applies to {types} queues only until it is saved again"))
    }

    pub fn record(self: Arc<Self>, reach: Reach) -> Record {
        match reach {
            Reach::Legacy => Record::Policy(self),
            Reach::ByType => Record::TypedPolicy(self),
        }
    }

    /// A scope that names a queue type opts in to every key.
    fn skips(&self, queue_type: Scope) -> bool {
        let keys: &[&str] = if queue_type == Scope::QuorumQueues { &NOT_FOR_QUORUM } else { &NOT_FOR_CLASSIC };
        matches!(self.scope, Scope::All | Scope::Queues)
            && keys.iter().any(|key| self.definition.as_table().get(key).is_some())
    }

    pub(super) fn check(&self, reach: Reach) -> Result<(), Error> {
        let of = Resource::policy(&self.vhost, self.name.as_short());
        let refusal = |why: &str| Err(ErrorKind::PreconditionFailed.because(format_args!("invalid {of}: {why}")));
        if self.definition.as_table().iter().next().is_none() {
            return refusal("its definition is empty");
        }
        if self.kind == PolicyKind::Operator && self.scope == Scope::Exchanges {
            return refusal("an operator policy applies only to queues");
        }
        let mut settings = QueueSettings::default();
        for (name, value) in self.definition.as_table().iter() {
            let key = name.to_string();
            if !Self::has_key(&key) {
                // Nodes at the initial feature level refuse this record, and all nodes must decide alike.
                if reach == Reach::Legacy {
                    return refusal(&format!("'{key}' is not a policy setting that shardmq has"));
                }
            } else if reach == Reach::Legacy && !Self::has_legacy_key(name) {
                return refusal(&format!("a policy with its legacy reach cannot set '{key}'"));
            } else if self.kind == PolicyKind::Operator && USER_ONLY_KEYS.contains(&key.as_str()) {
                return refusal(&format!("an operator policy cannot set '{key}'"));
            } else if key == ALTERNATE {
                Argument { of, name, value }.name_value()?;
            } else if key == TARGET_GROUP_SIZE && reach == Reach::ByType {
                Argument { of, name, value }.integer(1..=i64::MAX)?;
            } else {
                settings.set(name.as_bytes(), &Argument { of, name, value })?;
            }
        }
        settings.retry.conflict().map_or(Ok(()), |(key, why)| refusal(&format!("'{key}': {why}")))
    }
}

impl Policies {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.0.iter().map(|entry| &entry.policy)
    }

    pub(super) fn with_reach(&self) -> impl Iterator<Item = (&Arc<Policy>, Reach)> {
        self.0.iter().map(|entry| (&entry.policy, entry.reach))
    }

    pub(super) fn put(&mut self, policy: &Arc<Policy>, reach: Reach, pattern: Pattern) {
        self.remove(policy);
        let all = Arc::make_mut(&mut self.0);
        all.push(Compiled { policy: policy.clone(), reach, pattern: Arc::new(pattern) });
        all.sort_by_key(|entry| (Reverse(entry.policy.priority), entry.policy.name.clone()));
    }

    pub(super) fn remove(&mut self, policy: &Policy) {
        Arc::make_mut(&mut self.0)
            .retain(|entry| (entry.policy.kind, &entry.policy.name) != (policy.kind, &policy.name));
    }

    pub(super) fn for_exchange(&self, name: &Name) -> Option<Arc<Policy>> {
        self.first(PolicyKind::User, name, |entry| matches!(entry.policy.scope, Scope::All | Scope::Exchanges))
    }

    pub(super) fn rules_for(&self, queue: &QueueSpec, is_paused: bool) -> Arc<Rules> {
        let own_type = if queue.is_quorum() { Scope::QuorumQueues } else { Scope::ClassicQueues };
        let policies = [PolicyKind::User, PolicyKind::Operator]
            .map(|kind| self.first(kind, &queue.name, |entry| entry.reaches(own_type)));
        let mut rules = Rules { settings: QueueSettings::default(), policies };
        let mut from_policies = TableBuf::default();
        for (key, value) in rules.definition().as_table().iter() {
            // An unsupported key, such as `max-priority`, must not act as the argument of that name.
            if queue_keys().any(|known| key == known) {
                from_policies.push(ShortStr::truncated(&format!("x-{key}")), value);
            }
        }
        let (arguments, from_policies) = (queue.arguments.as_table(), from_policies.as_table());
        // As in RabbitMQ, a quorum queue takes this one setting from a policy before its own argument.
        let overruled =
            (queue.has_quorum_behaviour() && from_policies.get(OVERFLOW).is_some()).then_some(OVERFLOW.as_bytes());
        let arguments: TableBuf = arguments.iter().filter(|(name, _)| Some(name.as_bytes()) != overruled).collect();
        rules.settings = queue.settings_from(merge(arguments.as_table(), from_policies).as_table()).0;
        rules.settings.is_paused = is_paused;
        Arc::new(rules)
    }

    fn first(&self, kind: PolicyKind, name: &Name, is_in_scope: impl Fn(&Compiled) -> bool) -> Option<Arc<Policy>> {
        let mut candidates = self.0.iter().filter(|entry| entry.policy.kind == kind && is_in_scope(entry));
        candidates.find(|entry| entry.pattern.matches(name.as_short())).map(|entry| entry.policy.clone())
    }
}

impl Compiled {
    fn reaches(&self, queue_type: Scope) -> bool {
        let is_in_scope = [Scope::All, Scope::Queues, queue_type].contains(&self.policy.scope);
        is_in_scope && (self.reach == Reach::Legacy || !self.policy.skips(queue_type))
    }
}

impl Rules {
    /// Merges the definitions of the user policy and the operator policy.
    pub fn definition(&self) -> TableBuf {
        let [user, operator] = self.policies.each_ref().map(|it| it.as_ref().map(|it| it.definition.as_table()));
        merge(operator.unwrap_or_default(), user.unwrap_or_default())
    }
}

/// Each key corresponds to the queue argument of the same name with an `x-` prefix.
pub(super) fn queue_keys() -> impl Iterator<Item = &'static str> {
    LEGACY_QUEUE_KEYS.into_iter().chain(WORK_QUEUE_KEYS)
}

/// The lower of two limits wins, and a negative one means no limit. The higher of two group sizes wins. For any other
/// setting, `preferred` wins.
fn merge(preferred: Table<'_>, other: Table<'_>) -> TableBuf {
    let limit = |value: Value<'_>| value.as_integer().map(i64::cast_unsigned);
    let chosen = preferred.iter().map(|(name, value)| match other.get(name.as_bytes()) {
        Some(alternative) if name == TARGET_GROUP_SIZE => {
            (name, if alternative.as_integer() > value.as_integer() { alternative } else { value })
        }
        Some(alternative) if limit(alternative).is_some() && limit(alternative) < limit(value) => (name, alternative),
        _ => (name, value),
    });
    other.iter().filter(|(name, _)| preferred.get(name.as_bytes()).is_none()).chain(chosen).collect()
}
