//! Counts and logs the messages that a shard's queues drop or dead-letter.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::DeathReason;
use crate::{
    catalog::{Catalog, QueueSettings},
    model::{DROP_LOG_INTERVAL, IdMap, QueueAddress, QueueKind, Timestamp},
};

/// Other nodes get the counts by position: add new ones at the end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DropReason {
    Rejected,
    Expired,
    Overflow,
    DeliveryLimit,
    /// A full queue did not take a publish.
    Refused,
    DeadLetterUnroutable,
    DeadLetterCycle,
    Purged,
    QueueDeleted,
    /// A publish without confirms found its queue out of reach.
    QueueUnavailable,
    /// De-duplication keys had used up their share of memory, so a publish with a new one was refused.
    DedupKeysFull,
    /// A delayed exchange had no queue for a message when it was due.
    Unroutable,
}

/// The counts are indexed by [`DropReason`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DropCounts(Vec<u64>);

/// What RabbitMQ's dead-letter metrics tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeathKind {
    pub is_quorum: bool,
    pub strategy: DeadLetterStrategy,
    pub reason: DeathReason,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeadLetterStrategy {
    Disabled,
    AtMostOnce,
    AtLeastOnce,
}

/// These count from the start of the broker.
#[derive(Clone, Default)]
pub struct DropTotals {
    /// These include the queues that are gone.
    pub dropped: DropCounts,
    pub deaths: IdMap<DeathKind, u64>,
    /// Dead letters with the strategy `at-least-once` that their targets have taken.
    pub confirmed: u64,
}

#[derive(Default)]
pub struct Drops {
    pub totals: DropTotals,
    /// `None` stands for all deleted queues, so that churn cannot flood the log.
    by_queue: IdMap<Option<QueueAddress>, Box<QueueDrops>>,
    queues_deleted: u64,
}

#[derive(Default)]
struct QueueDrops {
    counts: DropCounts,
    next_log_at: [Timestamp; DropReason::ALL.len()],
}

impl DropReason {
    pub const ALL: [Self; 12] = [
        Self::Rejected,
        Self::Expired,
        Self::Overflow,
        Self::DeliveryLimit,
        Self::Refused,
        Self::DeadLetterUnroutable,
        Self::DeadLetterCycle,
        Self::Purged,
        Self::QueueDeleted,
        Self::QueueUnavailable,
        Self::DedupKeysFull,
        Self::Unroutable,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Overflow => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Refused => "reject_publish",
            Self::DeadLetterUnroutable => "dead_letter_unroutable",
            Self::DeadLetterCycle => "dead_letter_cycle",
            Self::Purged => "purged",
            Self::QueueDeleted => "queue_deleted",
            Self::QueueUnavailable => "queue_unavailable",
            Self::DedupKeysFull => "dedup_keys_full",
            Self::Unroutable => "unroutable",
        }
    }
}

impl From<DeathReason> for DropReason {
    fn from(reason: DeathReason) -> Self {
        match reason {
            DeathReason::Rejected => Self::Rejected,
            DeathReason::Expired => Self::Expired,
            DeathReason::Overflow => Self::Overflow,
            DeathReason::DeliveryLimit => Self::DeliveryLimit,
        }
    }
}

impl DeadLetterStrategy {
    pub const ALL: [Self; 3] = [Self::Disabled, Self::AtMostOnce, Self::AtLeastOnce];

    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::AtMostOnce => "at_most_once",
            Self::AtLeastOnce => "at_least_once",
        }
    }
}

impl DropCounts {
    pub fn of(&self, reason: DropReason) -> u64 {
        self.0.get(reason as usize).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    fn add(&mut self, reason: DropReason, count: u64) {
        self.0.resize(DropReason::ALL.len(), 0);
        self.0[reason as usize] += count;
    }
}

impl AddAssign<&Self> for DropCounts {
    fn add_assign(&mut self, other: &Self) {
        for (reason, count) in DropReason::ALL.into_iter().zip(&other.0) {
            self.add(reason, *count);
        }
    }
}

impl AddAssign<&Self> for DropTotals {
    fn add_assign(&mut self, other: &Self) {
        self.dropped += &other.dropped;
        self.confirmed += other.confirmed;
        for (kind, count) in &other.deaths {
            *self.deaths.entry(*kind).or_default() += count;
        }
    }
}

impl Drops {
    pub fn add(&mut self, queue: QueueAddress, reason: DropReason, count: u64, catalog: &Catalog, now: Timestamp) {
        if count == 0 {
            return;
        }
        self.totals.dropped.add(reason, count);
        let drops = self.by_queue.entry(Some(queue).filter(|_| reason != DropReason::QueueDeleted)).or_default();
        drops.counts.add(reason, count);
        if now >= drops.next_log_at[reason as usize] {
            drops.next_log_at[reason as usize] = now + DROP_LOG_INTERVAL;
            let spec = catalog.queue(queue).map(|queue| &queue.spec);
            let vhost = spec.map(|spec| tracing::field::debug(&spec.vhost));
            let queue = spec.map(|spec| tracing::field::debug(&spec.name));
            let total = drops.counts.of(reason);
            tracing::warn!(vhost, queue, reason = reason.name(), count, total, "dropping messages");
        }
    }

    /// Counts messages that a queue gives up, whether or not it has a dead-letter exchange.
    pub(super) fn add_deaths(&mut self, kind: QueueKind, settings: &QueueSettings, reason: DeathReason, count: u64) {
        let strategy = match settings.dead_letter_exchange {
            None => DeadLetterStrategy::Disabled,
            Some(_) if settings.dead_letters_at_least_once => DeadLetterStrategy::AtLeastOnce,
            Some(_) => DeadLetterStrategy::AtMostOnce,
        };
        *self.totals.deaths.entry(DeathKind { is_quorum: kind == QueueKind::Quorum, strategy, reason }).or_default() +=
            count;
    }

    pub fn of_queue(&self, queue: QueueAddress) -> Option<&DropCounts> {
        self.by_queue.get(&Some(queue)).map(|drops| &drops.counts)
    }

    /// Gives the queues that have dropped anything.
    pub fn queues(&self) -> Vec<QueueAddress> {
        self.by_queue.keys().flatten().copied().collect()
    }

    pub fn forget_deleted_queues(&mut self, catalog: &Catalog) {
        if self.queues_deleted != catalog.queues_deleted {
            self.queues_deleted = catalog.queues_deleted;
            self.by_queue.retain(|queue, _| queue.is_none_or(|queue| catalog.queue(queue).is_some()));
        }
    }
}
