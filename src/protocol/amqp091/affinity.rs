//! Decides where a connection belongs: on the shard whose queues have most of its messages, unless that one is too busy.

use std::time::Duration;

use smallvec::SmallVec;

use crate::model::{CpuLoads, ShardId, Timestamp};

/// Traffic is judged over this long at least. Each move doubles it, so that a connection cannot flap.
const PERIOD: Duration = Duration::from_millis(200);
const DOUBLINGS_MAX: u32 = 9;

pub(super) struct Affinity {
    /// The number of messages for each shard. It is empty for a connection that never moves.
    messages: SmallVec<[u64; 4]>,
    judge_at: Timestamp,
    moves: u32,
    /// It has moved too recently to be shed before this time.
    stays_until: Timestamp,
    shed_to: Option<ShardId>,
    /// This shard has shed it, or was too busy to take it. It goes there only when there is clearly room.
    avoided: Option<ShardId>,
}

impl Affinity {
    pub(super) const NONE: Self = Self {
        messages: SmallVec::new_const(),
        judge_at: Timestamp::NEVER,
        moves: 0,
        stays_until: Timestamp::NEVER,
        shed_to: None,
        avoided: None,
    };

    pub(super) fn new(shard_count: usize, now: Timestamp) -> Self {
        Self { messages: SmallVec::from_elem(0, shard_count), judge_at: now + PERIOD, stays_until: now, ..Self::NONE }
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

    pub(super) fn may_be_shed(&self, now: Timestamp) -> bool {
        now >= self.stays_until
    }

    pub(super) fn shed_to(&mut self, shard: ShardId) {
        self.shed_to = Some(shard);
        self.judge_at = Timestamp::default();
    }

    /// Gives the shard to move to from the `present` one, if there is one.
    pub(super) fn judge(
        &mut self,
        present: ShardId,
        messages_min: u64,
        loads: &CpuLoads,
        now: Timestamp,
    ) -> Option<ShardId> {
        let favourite = self.take_favourite(messages_min).filter(|shard| *shard != present);
        if favourite.is_some_and(|shard| loads.is_overloaded_beside(shard, present)) {
            self.avoided = favourite;
        }
        let has_room = |shard: &ShardId| self.avoided != Some(*shard) || loads.fit_on_one(*shard, present);
        // The connection may have had to wait, and the overload may be over.
        let shed_to = self.shed_to.take().filter(|shard| loads.is_busier_than(present, *shard));
        let better = shed_to.or(favourite.filter(has_room));
        if better.is_some() {
            self.avoided = shed_to.map(|_| present);
            self.moves = (self.moves + 1).min(DOUBLINGS_MAX);
            self.stays_until = now + PERIOD * (1 << self.moves);
        }
        self.judge_at = now + PERIOD * (1 << self.moves);
        better
    }

    /// Gives the shard that had two thirds of at least `messages_min` messages.
    fn take_favourite(&mut self, messages_min: u64) -> Option<ShardId> {
        let total: u64 = self.messages.iter().sum();
        if total < messages_min.max(1) {
            return None;
        }
        let most = self.messages.iter().position(|messages| 3 * messages >= 2 * total);
        self.messages.fill(0);
        most.map(|shard| shard as ShardId)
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
            if let Some(better) =
                affinity.is_due(now).then(|| affinity.judge(present, 1000, &CpuLoads::default(), now)).flatten()
            {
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
    fn connection_avoids_a_saturated_shard_and_returns_once_there_is_room() {
        let mut affinity = Affinity::new(2, Timestamp(0));
        let judge = |affinity: &mut Affinity, present, percents: [u8; 2]| {
            affinity.count(0, 1000);
            affinity.judge(present, 1000, &CpuLoads::from_iter(percents), Timestamp(1000))
        };
        assert_eq!(judge(&mut affinity, 1, [95, 95]), Some(0));
        assert!(!affinity.may_be_shed(Timestamp(1399)) && affinity.may_be_shed(Timestamp(1400)));
        affinity.shed_to(1);
        assert_eq!(judge(&mut affinity, 0, [50, 0]), None);
        affinity.shed_to(1);
        assert_eq!(judge(&mut affinity, 0, [100, 0]), Some(1));
        assert_eq!([[95, 95], [55, 45], [40, 10]].map(|it| judge(&mut affinity, 1, it)), [None, None, Some(0)]);

        let mut newcomer = Affinity::new(2, Timestamp(0));
        assert_eq!([[95, 30], [70, 35], [40, 10]].map(|it| judge(&mut newcomer, 1, it)), [None, None, Some(0)]);
    }

    #[test]
    fn traffic_that_always_flees_is_followed_ever_more_slowly() {
        assert!((5..=15).contains(&moves(|_, present| (present + 1) % 4)));
    }
}
