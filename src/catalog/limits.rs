//! Limits on what one vhost or one user may have.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};

use super::{Catalog, Record};
use crate::model::{Error, ErrorKind, Name};

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Limit {
    VhostConnections,
    VhostQueues,
    UserConnections,
    UserChannels,
}

/// A limit spans all shards, so its counter is the only mutable state that snapshots share. It changes only when a
/// connection or a channel opens or closes.
#[derive(Clone, Default)]
pub(super) struct Quota {
    pub(super) max: Option<u64>,
    taken: Arc<AtomicU64>,
}

/// Counts against a limit until it is dropped.
pub struct Permit(Arc<AtomicU64>);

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
        let Quota { max, taken } = self.quotas.get(&(limit, of.clone())).cloned().unwrap_or_default();
        let max = max.unwrap_or(u64::MAX);
        match taken.try_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)) {
            Ok(_) => Ok(Permit(taken)),
            Err(_) => Err(limit.reached(of, max)),
        }
    }

    /// Takes over the counters of the catalog that this one replaces, because its permits are still held.
    pub(super) fn keep_permits_of(&mut self, earlier: &Self) {
        for (key, before) in earlier.quotas.iter() {
            if let Some(quota) = self.quotas.get_mut(key) {
                quota.taken = before.taken.clone();
            }
        }
    }

    pub(super) fn open_quotas(&mut self, limits: [Limit; 2], of: &Name) {
        for limit in limits {
            self.quotas.get_or_default(&(limit, of.clone()));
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
        quota.ok_or_else(|| ErrorKind::NotFound.because(format_args!("no {} '{of}'", limit.holder())))?.max = max;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
