//! Delivery credit that waits to go back to its shard with other mail, so that it wakes no shard by itself.

use std::time::Duration;

use super::Request;
use crate::model::{ConnectionId, ShardId, Timestamp};

/// This is half of the narrowest window, so no consumer is blocked by the held credit alone.
const COST_MAX: usize = 16 << 10;
const DELAY_MAX: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct LazyCredit {
    by_shard: Vec<HeldCredit>,
    /// This many shards are owed any.
    shards_owed: usize,
    due: Timestamp,
}

#[derive(Default)]
struct HeldCredit {
    returns: Vec<(ConnectionId, usize)>,
    cost: usize,
}

impl LazyCredit {
    /// Returns false if the shard is owed too much to wait.
    pub(super) fn try_hold(&mut self, shard: ShardId, connection: ConnectionId, cost: usize, now: Timestamp) -> bool {
        if self.by_shard.len() <= shard.into() {
            self.by_shard.resize_with(usize::from(shard) + 1, HeldCredit::default);
        }
        let held = &mut self.by_shard[usize::from(shard)];
        if held.cost + cost > COST_MAX {
            return false;
        }
        if self.shards_owed == 0 {
            self.due = now + DELAY_MAX;
        }
        self.shards_owed += usize::from(held.returns.is_empty());
        held.returns.push((connection, cost));
        held.cost += cost;
        true
    }

    /// Adds all that the shard is owed to `requests`.
    #[inline]
    pub(super) fn release(&mut self, shard: ShardId, requests: &mut Vec<Request>) {
        let Some(held) = self.by_shard.get_mut(usize::from(shard)).filter(|held| !held.returns.is_empty()) else {
            return;
        };
        requests.extend(held.returns.drain(..).map(|(connection, cost)| Request::Drained { connection, cost }));
        held.cost = 0;
        self.shards_owed -= 1;
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        (self.shards_owed > 0).then_some(self.due)
    }

    /// Gives the shards that are owed any credit.
    pub(super) fn shards(&self) -> Vec<ShardId> {
        (0..).zip(&self.by_shard).filter(|(_, held)| !held.returns.is_empty()).map(|(shard, _)| shard).collect()
    }
}
