//! Spaces out one quota's publishes, for all the shards of a node, without a lock.
//!
//! It is the generic cell rate algorithm. The state is the time until which the publishes so far have used the quota up.
//! A publisher reserves the time after that and sleeps until it begins, so publishers take turns and none has to poll.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::model::Timestamp;

/// A quota that has not been used for this long lets that time's share through at once.
pub(super) const BURST: Duration = Duration::from_millis(250);
/// A publisher counts as slowed for this long after a wait, so that the state does not flicker between its turns.
pub const SLOWED_FOR: Duration = Duration::from_secs(1);
const NANOSECONDS_PER_MILLISECOND: u64 = 1_000_000;
/// The measured rate covers the current second and the two before.
const SECONDS_MEASURED: usize = 3;
/// A second's count takes this many low bits of its slot, and the second's number takes the rest.
const COUNT_BITS: u32 = 40;
const COUNT_MAX: u64 = (1 << COUNT_BITS) - 1;

#[derive(Default)]
pub(super) struct RateLimiter {
    /// This is in nanoseconds since the Unix epoch.
    used_until: AtomicU64,
    waiters: AtomicU64,
    last_wait: AtomicU64,
    seconds: [AtomicU64; SECONDS_MEASURED],
}

/// A publisher that waits for a quota.
pub struct Waiter(Arc<RateLimiter>);

impl RateLimiter {
    /// Returns when the next reservation would begin.
    pub(super) fn free_at(&self) -> Timestamp {
        Timestamp(self.used_until.load(Relaxed) / NANOSECONDS_PER_MILLISECOND)
    }

    /// Reserves the time that `units` take at `rate` a second, and returns when it begins.
    pub(super) fn reserve(&self, units: u64, rate: u64, now: Timestamp) -> Timestamp {
        if rate == 0 {
            return now;
        }
        let (earliest, cost) = (nanoseconds(now.before(BURST)), share_of(Duration::from_secs(1), units, rate));
        let before = self.used_until.update(Relaxed, Relaxed, |until| until.max(earliest).saturating_add(cost));
        Timestamp(before / NANOSECONDS_PER_MILLISECOND).max(now)
    }

    /// Uses up the part of `period` that `units` are of `room`. It never looks further ahead than one period, because
    /// the room changes.
    pub(super) fn occupy(&self, units: u64, room: u64, period: Duration, now: Timestamp) {
        let (cost, latest) = (share_of(period, units, room.max(1)), nanoseconds(now + period));
        self.used_until.update(Relaxed, Relaxed, |until| until.max(nanoseconds(now)).saturating_add(cost).min(latest));
    }

    /// Counts units for [`measured_rate`](Self::measured_rate).
    pub(super) fn record(&self, units: u64, now: Timestamp) {
        let second = now.0 / 1000;
        self.slot(second).update(Relaxed, Relaxed, |slot| {
            second << COUNT_BITS | count_in(slot, second).saturating_add(units).min(COUNT_MAX)
        });
    }

    pub(super) fn measured_rate(&self, now: Timestamp) -> u64 {
        let first = (now.0 / 1000).saturating_sub(SECONDS_MEASURED as u64 - 1);
        let units: u64 = (first..=now.0 / 1000).map(|second| count_in(self.slot(second).load(Relaxed), second)).sum();
        let milliseconds = (now.0 - first * 1000).max(1);
        (units * 1000 + milliseconds / 2) / milliseconds
    }

    pub(super) fn waiters(&self) -> u64 {
        self.waiters.load(Relaxed)
    }

    pub(super) fn is_slowing(&self, now: Timestamp) -> bool {
        self.waiters() > 0 || now < Timestamp(self.last_wait.load(Relaxed)) + SLOWED_FOR
    }

    fn slot(&self, second: u64) -> &AtomicU64 {
        &self.seconds[second as usize % SECONDS_MEASURED]
    }
}

impl Waiter {
    pub(super) fn new(limiter: &Arc<RateLimiter>, now: Timestamp) -> Self {
        limiter.waiters.fetch_add(1, Relaxed);
        limiter.last_wait.fetch_max(now.0, Relaxed);
        Self(limiter.clone())
    }

    /// Counts this node's publishers that wait for the same quota, including this one.
    pub fn count(&self) -> u64 {
        self.0.waiters()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, Relaxed);
    }
}

fn nanoseconds(time: Timestamp) -> u64 {
    time.0.saturating_mul(NANOSECONDS_PER_MILLISECOND)
}

/// Returns `part / whole` of `period`, in nanoseconds.
fn share_of(period: Duration, part: u64, whole: u64) -> u64 {
    (period.as_nanos() * u128::from(part)).div_ceil(whole.into()).try_into().unwrap_or(u64::MAX)
}

/// A slot that an earlier second has left behind counts as empty.
fn count_in(slot: u64, second: u64) -> u64 {
    if slot & !COUNT_MAX == second << COUNT_BITS { slot & COUNT_MAX } else { 0 }
}
