//! The limits that slow or block publishers, as the connections of one vhost and user see them.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use smallvec::SmallVec;

use super::{
    Catalog, Limit,
    limits::Counter,
    rate_limiter::{BURST, RateLimiter, Waiter},
};
use crate::model::{Name, Timestamp};

/// A turn gets at least this time's share of a rate. Shorter turns would wake the shards more often.
const TURN_MIN: Duration = Duration::from_millis(10);
/// Together the longer turns claim this much of a rate. It is less than all, so that the waits shrink again.
const CLAIMED_PERCENT: u32 = 90;
/// What is left of `max-message-bytes` is given out over at least this time, so that the shards can measure their
/// queues again before it is gone.
const FILL_TIME: Duration = Duration::from_millis(50);
const BATCHES_PER_FILL: u64 = 5;

/// A number of publishes, and the size of their bodies and properties.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    pub const MAX: Self = Self { messages: u64::MAX, bytes: u64::MAX };
}

/// A limit on publishing that is set.
pub struct Quota {
    max: u64,
    counter: Arc<Counter>,
    limiter: Arc<RateLimiter>,
}

/// The quotas of a vhost and of a user. A publish must fit all of them.
#[derive(Default, PartialEq)]
pub struct Quotas(SmallVec<[Quota; 2]>);

impl Quota {
    pub(super) fn new(max: u64, counter: Arc<Counter>, limiter: Arc<RateLimiter>) -> Self {
        Self { max, counter, limiter }
    }

    fn limit(&self) -> Limit {
        self.counter.key.0
    }

    pub fn is_rate(&self) -> bool {
        self.limit().is_rate()
    }

    /// Returns what one turn may take of a rate that `nodes` nodes share.
    ///
    /// The nodes hear of each other's charges late, so one may see a longer wait than the others for good. Its turns are
    /// as much longer, which gives it the same share.
    fn turn_size(&self, nodes: usize, now: Timestamp) -> u64 {
        let publishers = (self.limiter.waiters() + 1).saturating_mul(nodes as u64).try_into().unwrap_or(u32::MAX);
        let turn = self.limiter.free_at().since(now) * CLAIMED_PERCENT / 100 / publishers;
        (self.max as f64 * turn.clamp(TURN_MIN, BURST).as_secs_f64()) as u64
    }

    /// Returns the bytes that the queues may still take, or the rate.
    fn room(&self) -> u64 {
        if self.is_rate() { self.max } else { self.max.saturating_sub(self.counter.total()) }
    }

    pub(super) fn blocks(&self) -> bool {
        self.room() == 0
    }

    /// The quota counts as slowing or blocking a publisher until the result is dropped.
    pub fn add_waiter(&self, now: Timestamp) -> Waiter {
        Waiter::new(&self.limiter, now)
    }
}

impl PartialEq for Quota {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.limiter, &other.limiter)
    }
}

/// Gives the reason that a blocked client is told.
impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, of) = &self.counter.key;
        write!(f, "{} ({}) of {} '{of}' is reached", limit.name(), self.max, limit.holder())
    }
}

impl Quotas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a quota that lets no publish through: a rate of 0, or else the bytes of a vhost that is full.
    pub fn blocking(&self) -> Option<&Quota> {
        self.0.iter().filter(|quota| quota.blocks()).max_by_key(|quota| quota.is_rate())
    }

    /// Returns `max-message-bytes`, and a time to ask again, if its room may be taken by publishes that are not measured
    /// yet. `in_flight` is what the caller itself has published, and no queue has taken in.
    pub fn awaiting_measurement(&self, in_flight: u64, now: Timestamp) -> Option<(&Quota, Timestamp)> {
        let quota = self.0.iter().find(|quota| !quota.is_rate())?;
        let free_at = if in_flight >= quota.room() { now + Duration::from_millis(2) } else { quota.limiter.free_at() };
        (free_at > now).then_some((quota, free_at))
    }

    /// Returns the most to [`charge`](Self::charge) at once, so that publishers take turns. One message may exceed it.
    pub fn batch_max(&self, catalog: &Catalog, now: Timestamp) -> Amount {
        let nodes = catalog.cluster.as_ref().map_or(1, |cluster| cluster.membership.members.len().max(1));
        let mut max = Amount::MAX;
        // A quota that blocks has let these publishes through as an exception, so it has no say.
        for quota in self.0.iter().filter(|quota| !quota.blocks()) {
            match quota.limit() {
                Limit::VhostMessageBytes => max.bytes = max.bytes.min(quota.room() / BATCHES_PER_FILL),
                limit if limit.counts_bytes() => max.bytes = max.bytes.min(quota.turn_size(nodes, now)),
                _ => max.messages = max.messages.min(quota.turn_size(nodes, now)),
            }
        }
        max
    }

    /// Counts publishes against every quota. If they must wait, it returns the rate that delays them most, and the time
    /// when they may go.
    pub fn charge(&self, amount: Amount, catalog: &Catalog, now: Timestamp) -> Option<(&Quota, Timestamp)> {
        let mut latest = None;
        for quota in &self.0 {
            let limit = quota.limit();
            let units = if limit.counts_bytes() { amount.bytes } else { amount.messages };
            if !limit.is_rate() {
                quota.limiter.occupy(units, quota.room(), FILL_TIME, now);
                continue;
            }
            let start = quota.limiter.reserve(units, quota.max, now);
            if start > latest.map_or(now, |(_, time)| time) {
                latest = Some((quota, start));
            }
            quota.limiter.record(units, now);
            // The other nodes are told of the sum, so only the first charge after a report is news.
            if catalog.cluster.is_some() && quota.counter.taken.fetch_add(units, SeqCst) == 0 {
                quota.counter.report(&catalog.usage);
            }
        }
        latest
    }

    /// Returns the rate that would delay a publish most, and the time when the publish could go.
    pub fn slowest(&self) -> Option<(&Quota, Timestamp)> {
        let rates = self.0.iter().filter(|quota| quota.is_rate());
        rates.map(|quota| (quota, quota.limiter.free_at())).max_by_key(|(_, time)| *time)
    }
}

impl Catalog {
    pub fn quotas_of(&self, vhost: &Name, user: &Name) -> Quotas {
        let holders = [(Limit::OF_VHOSTS, vhost), (Limit::OF_USERS, user)];
        let keys = holders.into_iter().flat_map(|(limits, of)| limits.iter().map(move |limit| (*limit, of)));
        Quotas(keys.filter(|(limit, _)| limit.is_quota()).filter_map(|(limit, of)| self.quota(limit, of)).collect())
    }
}
