//! Limits on what one vhost or one user may have.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use serde::{Deserialize, Serialize};

use super::{Catalog, ClusterUsage, LimitKey, Record};
use crate::model::{Error, ErrorKind, Name};

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Limit {
    VhostConnections,
    VhostQueues,
    UserConnections,
    UserChannels,
}

/// A limit spans all shards and nodes, so its counts are the only mutable state that snapshots share. They change only
/// when a connection or a channel opens or closes.
#[derive(Clone)]
pub(super) struct Quota {
    pub(super) max: Option<u64>,
    counter: Arc<Counter>,
}

struct Counter {
    key: LimitKey,
    /// This many permits are held on this node.
    taken: AtomicU64,
    /// This many are held on the nodes that have a link with this one.
    elsewhere: AtomicU64,
    /// The limit has been set in a cluster, so the other nodes need to know `taken`.
    is_reported: AtomicBool,
}

/// Counts against a limit until it is dropped.
pub struct Permit {
    counter: Arc<Counter>,
    usage: Arc<ClusterUsage>,
}

impl Quota {
    fn new(key: LimitKey) -> Self {
        Self {
            max: None,
            counter: Arc::new(Counter { key, taken: 0.into(), elsewhere: 0.into(), is_reported: false.into() }),
        }
    }
}

impl Counter {
    fn start_reporting(&self, usage: &ClusterUsage) {
        self.is_reported.store(true, SeqCst);
        self.report(usage);
    }

    fn report(&self, usage: &ClusterUsage) {
        if self.is_reported.load(SeqCst) {
            usage.note_change(&self.key);
        }
    }
}

impl Limit {
    pub const OF_VHOSTS: [Self; 2] = [Self::VhostConnections, Self::VhostQueues];
    pub const OF_USERS: [Self; 2] = [Self::UserConnections, Self::UserChannels];

    pub fn name(self) -> &'static str {
        match self {
            Self::VhostConnections | Self::UserConnections => "max-connections",
            Self::VhostQueues => "max-queues",
            Self::UserChannels => "max-channels",
        }
    }

    pub fn holder(self) -> &'static str {
        if Self::OF_VHOSTS.contains(&self) { "vhost" } else { "user" }
    }

    pub(super) fn reached(self, of: &Name, max: u64) -> Error {
        let (code, what) = match self {
            Self::VhostConnections | Self::UserConnections => (ErrorKind::NotAllowed, "connection"),
            Self::VhostQueues => (ErrorKind::PreconditionFailed, "queue"),
            Self::UserChannels => (ErrorKind::NotAllowed, "channel"),
        };
        code.because(format_args!("{what} limit ({max}) is reached: {} of {} '{of}'", self.name(), self.holder()))
    }
}

impl Catalog {
    pub fn limit(&self, limit: Limit, of: &Name) -> Option<u64> {
        self.quotas.get(&(limit, of.clone()))?.max
    }

    pub fn take_permit(&self, limit: Limit, of: &Name) -> Result<Permit, Error> {
        let key = (limit, of.clone());
        let Quota { max, counter } = self.quotas.get(&key).cloned().unwrap_or_else(|| Quota::new(key.clone()));
        let max_here = max.map_or(u64::MAX, |max| max.saturating_sub(counter.elsewhere.load(SeqCst)));
        let taken = counter.taken.try_update(SeqCst, SeqCst, |count| (count < max_here).then_some(count + 1));
        taken.map_err(|_| limit.reached(of, max.unwrap_or(u64::MAX)))?;
        counter.report(&self.usage);
        Ok(Permit { counter, usage: self.usage.clone() })
    }

    pub fn cluster_usage(&self) -> &Arc<ClusterUsage> {
        &self.usage
    }

    /// Counts only this node's permits.
    pub fn permits_taken(&self, key: &LimitKey) -> u64 {
        self.quotas.get(key).map_or(0, |quota| quota.counter.taken.load(SeqCst))
    }

    /// A vhost or user that comes into being later needs the count again. See [`Catalog::quota_revision`].
    pub fn set_permits_elsewhere(&self, key: &LimitKey, count: u64) {
        if let Some(quota) = self.quotas.get(key) {
            quota.counter.elsewhere.store(count, SeqCst);
        }
    }

    /// Lists the limits whose counts the other nodes need.
    pub fn reported_limits(&self) -> impl Iterator<Item = LimitKey> {
        let counters = self.quotas.values().map(|quota| &quota.counter);
        counters.filter(|counter| counter.is_reported.load(SeqCst)).map(|counter| counter.key.clone())
    }

    /// Takes over the counters of the catalog that this one replaces, because its permits are still held.
    pub(super) fn keep_permits_of(&mut self, earlier: &Self) {
        self.usage = earlier.usage.clone();
        self.quota_revision = earlier.quota_revision + 1;
        for (key, before) in earlier.quotas.iter() {
            if let Some(quota) = self.quotas.get_mut(key) {
                quota.counter = before.counter.clone();
                if quota.max.is_some() {
                    quota.counter.start_reporting(&self.usage);
                }
            }
        }
    }

    pub(super) fn open_quotas(&mut self, limits: [Limit; 2], of: &Name) {
        for key in limits.map(|limit| (limit, of.clone())) {
            if self.quotas.get(&key).is_none() {
                self.quotas.insert(key.clone(), Quota::new(key));
                self.quota_revision += 1;
            }
        }
    }

    /// Removes the quotas, and returns the records of those that had a limit.
    pub(super) fn close_quotas(&mut self, limits: [Limit; 2], of: &Name) -> Vec<Record> {
        let mut records = Vec::new();
        for limit in limits {
            let removed = self.quotas.remove(&(limit, of.clone()));
            if let Some(max) = removed.and_then(|quota| quota.max) {
                records.push(Record::Limit { limit, of: of.clone(), max });
            }
        }
        records
    }

    pub(super) fn set_limit(&mut self, limit: Limit, of: &Name, max: Option<u64>) -> Result<(), Error> {
        let quota = self.quotas.get_mut(&(limit, of.clone()));
        let quota = quota.ok_or_else(|| ErrorKind::NotFound.because(format_args!("no {} '{of}'", limit.holder())))?;
        quota.max = max;
        if max.is_some() && self.cluster.is_some() {
            quota.counter.start_reporting(&self.usage);
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.counter.taken.fetch_sub(1, SeqCst);
        self.counter.report(&self.usage);
    }
}
