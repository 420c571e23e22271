//! Notices when most of a connection's messages come from or go to the queues of one other shard.

use std::time::Duration;

use smallvec::SmallVec;

use crate::model::{ShardId, Timestamp};

/// Traffic is judged over this long at least. Each move doubles it, so that a connection cannot flap.
const PERIOD: Duration = Duration::from_millis(200);
const DOUBLINGS_MAX: u32 = 9;

pub(super) struct Affinity {
    /// The number of messages for each shard. It is empty for a connection that never moves.
    messages: SmallVec<[u64; 4]>,
    judge_at: Timestamp,
    moves: u32,
}

impl Affinity {
    pub(super) const NONE: Self = Self { messages: SmallVec::new_const(), judge_at: Timestamp::NEVER, moves: 0 };

    pub(super) fn new(shard_count: usize, now: Timestamp) -> Self {
        Self { messages: SmallVec::from_elem(0, shard_count), judge_at: now + PERIOD, moves: 0 }
    }

    #[inline(always)]
    pub(super) fn count(&mut self, shard: ShardId, messages: u32) {
        if let Some(total) = self.messages.get_mut(usize::from(shard)) {
            *total += u64::from(messages);
        }
    }

    #[inline]
    pub(super) fn is_due(&self, now: Timestamp) -> bool {
        now >= self.judge_at
    }

    /// Gives the shard that had two thirds of at least `messages_min` messages, unless that is the `present` one.
    pub(super) fn judge(&mut self, present: ShardId, messages_min: u64, now: Timestamp) -> Option<ShardId> {
        let total: u64 = self.messages.iter().sum();
        let mut better = None;
        if total >= messages_min.max(1) {
            let most = self.messages.iter().position(|messages| 3 * messages >= 2 * total);
            better = most.map(|shard| shard as ShardId).filter(|shard| *shard != present);
            self.messages.fill(0);
        }
        self.moves = (self.moves + u32::from(better.is_some())).min(DOUBLINGS_MAX);
        self.judge_at = now + PERIOD * (1 << self.moves);
        better
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the moves in ten minutes, with ten messages a millisecond to the shard that `target` picks.
    fn moves(target: impl Fn(u64, ShardId) -> ShardId) -> usize {
        let (mut affinity, mut present, mut moves) = (Affinity::new(4, Timestamp(0)), 0, 0);
        for now in (0..600_000).map(Timestamp) {
            affinity.count(target(now.0, present), 10);
            if let Some(better) = affinity.is_due(now).then(|| affinity.judge(present, 1000, now)).flatten() {
                present = better;
                moves += 1;
            }
        }
        moves
    }

    #[test]
    fn steady_traffic_moves_a_connection_once_and_even_traffic_never() {
        assert_eq!([moves(|_, _| 0), moves(|_, _| 3), moves(|now, _| 1 + (now % 2) as ShardId)], [0, 1, 0]);
    }

    #[test]
    fn traffic_that_always_flees_is_followed_ever_more_slowly() {
        assert!((5..=15).contains(&moves(|_, present| (present + 1) % 4)));
    }
}
