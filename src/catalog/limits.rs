//! Limits on what one vhost or one user may have.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use serde::{Deserialize, Serialize};

use super::{Catalog, ClusterUsage, LimitKey, Quota, Record, rate_limiter::RateLimiter};
use crate::model::{Error, ErrorKind, Name, Timestamp};

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Limit {
    VhostConnections,
    VhostQueues,
    UserConnections,
    UserChannels,
    VhostPublishRate,
    VhostPublishBytesRate,
    VhostMessageBytes,
    UserPublishRate,
    UserPublishBytesRate,
}

/// A limit spans all shards and nodes, so its counts are the only mutable state that snapshots share.
#[derive(Clone)]
pub(super) struct LimitEntry {
    /// This holds the bits of a signed number. A negative one limits nothing, and is kept so that it reads back.
    pub(super) value: Option<u64>,
    counter: Arc<Counter>,
    /// A quota that is set has one. A new value gets a new one, so that no wait outlasts the value that caused it.
    limiter: Option<Arc<RateLimiter>>,
}

pub(super) struct Counter {
    pub(super) key: LimitKey,
    /// This many permits are held on this node. For a rate, it is what the other nodes have yet to be told of.
    pub(super) taken: AtomicU64,
    /// This many are held on the nodes that have a link with this one.
    elsewhere: AtomicU64,
    /// The limit has been set in a cluster, so the other nodes need to know `taken`.
    is_reported: AtomicBool,
}

/// Counts against a limit until it is dropped.
pub struct Permit {
    count: u64,
    counter: Arc<Counter>,
    usage: Arc<ClusterUsage>,
}

/// What one node uses of a limit. It is sent between nodes by position.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LimitUse {
    pub used: u64,
    /// This many channels and HTTP requests wait for the quota.
    pub waiting: u64,
    pub is_slowing: bool,
}

impl LimitEntry {
    fn new(key: LimitKey) -> Self {
        let counter = Counter { key, taken: 0.into(), elsewhere: 0.into(), is_reported: false.into() };
        Self { value: None, counter: Arc::new(counter), limiter: None }
    }

    fn max(&self) -> Option<u64> {
        self.value.filter(|value| value.cast_signed() >= 0)
    }
}

impl Counter {
    pub(super) fn total(&self) -> u64 {
        self.taken.load(SeqCst).saturating_add(self.elsewhere.load(SeqCst))
    }

    fn start_reporting(&self, usage: &ClusterUsage) {
        self.is_reported.store(true, SeqCst);
        self.report(usage);
    }

    pub(super) fn report(&self, usage: &ClusterUsage) {
        if self.is_reported.load(SeqCst) {
            usage.note_change(&self.key);
        }
    }
}

impl Limit {
    pub const OF_VHOSTS: &[Self] = &[
        Self::VhostConnections,
        Self::VhostQueues,
        Self::VhostPublishRate,
        Self::VhostPublishBytesRate,
        Self::VhostMessageBytes,
    ];
    pub const OF_USERS: &[Self] =
        &[Self::UserConnections, Self::UserChannels, Self::UserPublishRate, Self::UserPublishBytesRate];

    pub fn name(self) -> &'static str {
        match self {
            Self::VhostConnections | Self::UserConnections => "max-connections",
            Self::VhostQueues => "max-queues",
            Self::UserChannels => "max-channels",
            Self::VhostPublishRate | Self::UserPublishRate => "max-publish-rate",
            Self::VhostPublishBytesRate | Self::UserPublishBytesRate => "max-publish-bytes-rate",
            Self::VhostMessageBytes => "max-message-bytes",
        }
    }

    pub fn holder(self) -> &'static str {
        if Self::OF_VHOSTS.contains(&self) { "vhost" } else { "user" }
    }

    /// A quota makes publishers wait. The other limits refuse.
    pub fn is_quota(self) -> bool {
        !matches!(self, Self::VhostConnections | Self::VhostQueues | Self::UserConnections | Self::UserChannels)
    }

    pub fn is_rate(self) -> bool {
        self.is_quota() && self != Self::VhostMessageBytes
    }

    pub fn counts_bytes(self) -> bool {
        matches!(self, Self::VhostPublishBytesRate | Self::UserPublishBytesRate | Self::VhostMessageBytes)
    }

    pub(super) fn reached(self, of: &Name, max: u64) -> Error {
        let (code, what) = match self {
            Self::VhostQueues => (ErrorKind::PreconditionFailed, "queue"),
            Self::UserChannels => (ErrorKind::NotAllowed, "channel"),
            _ => (ErrorKind::NotAllowed, "connection"),
        };
        code.because(format_args!("{what} limit ({max}) is reached: {} of {} '{of}'", self.name(), self.holder()))
    }
}

impl Catalog {
    pub fn limit(&self, limit: Limit, of: &Name) -> Option<u64> {
        self.limits.get(&(limit, of.clone()))?.max()
    }

    /// Returns the value as it was given, even a negative one.
    pub fn limit_as_set(&self, limit: Limit, of: &Name) -> Option<i64> {
        Some(self.limits.get(&(limit, of.clone()))?.value?.cast_signed())
    }

    /// Lists the limits that have a value, even a negative one.
    pub fn limits_set(&self) -> impl Iterator<Item = (&LimitKey, i64)> {
        self.limits.iter().filter_map(|(key, entry)| Some((key, entry.value?.cast_signed())))
    }

    pub(super) fn quota(&self, limit: Limit, of: &Name) -> Option<Quota> {
        let entry = self.limits.get(&(limit, of.clone()))?;
        Some(Quota::new(entry.max()?, entry.counter.clone(), entry.limiter.clone()?))
    }

    pub fn take_permit(&self, limit: Limit, of: &Name) -> Result<Permit, Error> {
        let (max, mut permit) = (self.limit(limit, of), self.empty_permit(limit, of));
        let counter = &permit.counter;
        let max_here = max.map_or(u64::MAX, |max| max.saturating_sub(counter.elsewhere.load(SeqCst)));
        let taken = counter.taken.try_update(SeqCst, SeqCst, |count| (count < max_here).then_some(count + 1));
        taken.map_err(|_| limit.reached(of, max.unwrap_or(u64::MAX)))?;
        counter.report(&self.usage);
        permit.count = 1;
        Ok(permit)
    }

    /// Returns a permit that counts for nothing until it is [resized](Permit::resize).
    pub fn empty_permit(&self, limit: Limit, of: &Name) -> Permit {
        let key = (limit, of.clone());
        let counter =
            self.limits.get(&key).map_or_else(|| LimitEntry::new(key.clone()).counter, |it| it.counter.clone());
        Permit { count: 0, counter, usage: self.usage.clone() }
    }

    /// Leaves out the queues, which belong to no single node.
    pub fn own_use_of(&self, key: &LimitKey, now: Timestamp) -> LimitUse {
        let Some(LimitEntry { counter, limiter, .. }) = self.limits.get(key) else { return LimitUse::default() };
        let limiter = limiter.as_deref();
        LimitUse {
            used: match limiter {
                Some(limiter) if key.0.is_rate() => limiter.measured_rate(now),
                _ => counter.taken.load(SeqCst),
            },
            waiting: limiter.map_or(0, RateLimiter::waiters),
            is_slowing: limiter.is_some_and(|limiter| limiter.is_slowing(now)),
        }
    }

    /// Whether the quota lets no publish through, by what this node knows of the others.
    pub fn is_blocking(&self, (limit, of): &LimitKey) -> bool {
        self.quota(*limit, of).is_some_and(|quota| quota.blocks())
    }

    pub fn cluster_usage(&self) -> &Arc<ClusterUsage> {
        &self.usage
    }

    /// Returns the count to send to the other nodes: this node's permits or, for a rate, its use since the last call.
    pub fn take_count_to_report(&self, key: &LimitKey) -> u64 {
        let Some(LimitEntry { counter, .. }) = self.limits.get(key) else { return 0 };
        if key.0.is_rate() { counter.taken.swap(0, SeqCst) } else { counter.taken.load(SeqCst) }
    }

    /// A vhost or user that comes into being later needs the count again. See [`Catalog::quota_revision`].
    pub fn set_permits_elsewhere(&self, key: &LimitKey, count: u64) {
        if let Some(entry) = self.limits.get(key) {
            entry.counter.elsewhere.store(count, SeqCst);
        }
    }

    /// Another node has let this much through under a rate, so the publishers here wait as much longer.
    pub fn charge_from_elsewhere(&self, key: &LimitKey, units: u64, now: Timestamp) {
        if let Some(LimitEntry { value: Some(rate), limiter: Some(limiter), .. }) = self.limits.get(key) {
            limiter.reserve(units, *rate, now);
        }
    }

    /// Lists the limits whose counts the other nodes need.
    pub fn reported_limits(&self) -> impl Iterator<Item = LimitKey> {
        let counters = self.limits.values().map(|entry| &entry.counter);
        counters.filter(|counter| counter.is_reported.load(SeqCst)).map(|counter| counter.key.clone())
    }

    /// Takes over the counters of the catalog that this one replaces, because its permits are still held.
    pub(super) fn keep_permits_of(&mut self, earlier: &Self) {
        self.usage = earlier.usage.clone();
        self.quota_revision = earlier.quota_revision + 1;
        for (key, before) in earlier.limits.iter() {
            if let Some(entry) = self.limits.get_mut(key) {
                entry.counter = before.counter.clone();
                if entry.value == before.value {
                    entry.limiter = before.limiter.clone();
                }
                if entry.max().is_some() {
                    entry.counter.start_reporting(&self.usage);
                }
            }
        }
    }

    pub(super) fn open_quotas(&mut self, limits: &[Limit], of: &Name) {
        for key in limits.iter().map(|limit| (*limit, of.clone())) {
            if self.limits.get(&key).is_none() {
                self.limits.insert(key.clone(), LimitEntry::new(key));
                self.quota_revision += 1;
            }
        }
    }

    /// Removes the entries, and returns the records of those that had a value.
    pub(super) fn close_quotas(&mut self, limits: &[Limit], of: &Name) -> Vec<Record> {
        let mut records = Vec::new();
        for &limit in limits {
            let removed = self.limits.remove(&(limit, of.clone()));
            if let Some(max) = removed.and_then(|entry| entry.value) {
                records.push(Record::Limit { limit, of: of.clone(), max });
            }
        }
        records
    }

    pub(super) fn set_limit(&mut self, limit: Limit, of: &Name, value: Option<u64>) -> Result<(), Error> {
        let entry = self.limits.get_mut(&(limit, of.clone()));
        let entry = entry.ok_or_else(|| ErrorKind::NotFound.because(format_args!("no {} '{of}'", limit.holder())))?;
        let has_changed = mem::replace(&mut entry.value, value) != value;
        if has_changed && limit.is_quota() {
            entry.limiter = entry.max().map(|_| Arc::default());
            self.access_revision += 1;
        }
        if entry.max().is_some() && self.cluster.is_some() {
            entry.counter.start_reporting(&self.usage);
        }
        Ok(())
    }
}

impl Permit {
    /// Makes it count this much, even beyond the limit.
    pub fn resize(&mut self, count: u64) {
        if count != self.count {
            // A wrapping addition subtracts too.
            self.counter.taken.fetch_add(count.wrapping_sub(self.count), SeqCst);
            self.count = count;
            self.counter.report(&self.usage);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
    }
}
