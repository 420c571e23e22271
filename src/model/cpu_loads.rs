//! How busy each shard is, and what that allows.

use super::ShardId;

/// A shard that uses this much of a CPU may be what limits its clients.
const SATURATED: u8 = 80;
/// With a smaller difference between two shards, it is not worth starting to move connections.
const DIFFERENCE_MIN: u8 = 30;
/// Once connections move, they do so until the difference is below this.
const DIFFERENCE_LEFT: u8 = 15;
/// This is far enough below [`SATURATED`] that a connection does not go back and forth.
const COMFORTABLE: u8 = 60;

/// The percent of its recent time for which each shard has used its CPU, or has waited for it. A shard that is missing counts as idle.
#[derive(Clone, Default)]
pub struct CpuLoads(Vec<u8>);

impl CpuLoads {
    pub fn percent(&self, shard: ShardId) -> u8 {
        self.0.get(usize::from(shard)).copied().unwrap_or(0)
    }

    /// Among equals it gives the next after `own`, so that busy shards do not all pick the same.
    pub fn least_busy(&self, own: ShardId) -> Option<ShardId> {
        (own + 1..self.0.len() as ShardId).chain(0..own).min_by_key(|shard| self.percent(*shard))
    }

    /// Whether `shard` is saturated while `other` has time to spare.
    pub fn is_overloaded_beside(&self, shard: ShardId, other: ShardId) -> bool {
        self.percent(shard) >= SATURATED.max(self.percent(other).saturating_add(DIFFERENCE_MIN))
    }

    /// Whether moving more work from `shard` to `other` would still even them out.
    pub fn is_busier_than(&self, shard: ShardId, other: ShardId) -> bool {
        self.percent(shard) >= self.percent(other).saturating_add(DIFFERENCE_LEFT) && !self.fit_on_one(shard, other)
    }

    /// Whether one of the two shards could easily do the work of both.
    pub fn fit_on_one(&self, shard: ShardId, other: ShardId) -> bool {
        self.percent(shard).saturating_add(self.percent(other)) <= COMFORTABLE
    }
}

impl FromIterator<u8> for CpuLoads {
    fn from_iter<Percents: IntoIterator<Item = u8>>(percents: Percents) -> Self {
        Self(Vec::from_iter(percents))
    }
}
