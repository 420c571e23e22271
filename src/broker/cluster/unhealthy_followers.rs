//! Keeps a leader from storing messages on followers that have a disk alarm.
//!
//! While the healthy voters are a majority, such a follower is excluded: it gets no entries and no snapshot. Otherwise
//! publishers are blocked, and it gets the log again so that acknowledgements can commit. A follower that is left behind
//! is told which of its messages are settled, so that it frees their space.

use std::time::Duration;

use super::peer_message::{PeerMessage, PeerSender};
use crate::{
    catalog::ClusterHealth,
    mail::Peers,
    model::{DiskAlarm, ReplicaId, Timestamp},
    queue::{self, Queue},
    replication::RaftGroup,
};

/// All queues send their settlements at multiples of this time. That leaves the follower's journal quiet for long enough
/// to be replaced.
const SETTLEMENT_PERIOD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct UnhealthyFollowers {
    /// A snapshot must bring these followers no message.
    without_room: Vec<ReplicaId>,
    /// These followers are sent settlements.
    recipients: Vec<ReplicaId>,
    /// They have had the settlements up to this log index.
    sent_index: Option<u64>,
    send_at: Option<Timestamp>,
}

impl UnhealthyFollowers {
    pub(super) fn without_room(&self) -> &[ReplicaId] {
        &self.without_room
    }

    /// Excludes followers, and takes them back, as the alarms require.
    pub(super) fn review(&mut self, group: &mut RaftGroup, health: &ClusterHealth, peers: &Peers) {
        if !group.is_leader() || !health.has_any_alarm() {
            *self = Self::default();
            return group.exclude_followers(Vec::new());
        }
        let (own, voters) = (group.own(), group.voters());
        let alarm_of = |member: ReplicaId| health.alarm_of(member.node());
        let mut unhealthy = group.members().to_vec();
        unhealthy.retain(|member| peers.reaches(*member) && alarm_of(*member).is_some());

        let has_healthy_majority = health.has_healthy_majority(&voters);
        let is_spare = |member: &ReplicaId| has_healthy_majority || !voters.contains(member);
        group.exclude_followers(unhealthy.iter().copied().filter(is_spare).collect());

        let can_commit = |voter: ReplicaId| {
            let keeps_up = alarm_of(voter).is_none_or(|alarm| alarm.allows_writes() && group.is_following(voter));
            voter == own || (peers.reaches(voter) && keeps_up)
        };
        let lacks_majority = voters.iter().filter(|voter| can_commit(**voter)).count() <= voters.len() / 2;
        // Nothing could be acknowledged or purged until this follower has caught up, so it may use part of the minimum.
        let may_catch_up = |member: ReplicaId| lacks_majority && alarm_of(member) == Some(DiskAlarm::LowSpace);
        self.without_room = unhealthy.iter().copied().filter(|member| !may_catch_up(*member)).collect();

        unhealthy.retain(|member| !group.is_following(*member) && alarm_of(*member) != Some(DiskAlarm::Hung));
        if unhealthy.iter().any(|member| !self.recipients.contains(member)) {
            self.sent_index = None;
        }
        self.recipients = unhealthy;
    }

    /// Returns when to call it again.
    pub(super) fn send_settlements(
        &mut self,
        group: &RaftGroup,
        (id, shard_key): (u64, u64),
        queue: &Queue,
        sender: &mut PeerSender,
        now: Timestamp,
    ) -> Option<Timestamp> {
        if self.recipients.is_empty() || self.sent_index == Some(group.applied()) {
            return None;
        }
        let next_round = Timestamp((now.0 + 1).next_multiple_of(SETTLEMENT_PERIOD.as_millis() as u64));
        if *self.send_at.get_or_insert(next_round) <= now {
            self.send_at = None;
            self.sent_index = Some(group.applied());
            let positions = queue::settled_positions(queue.messages());
            for &to in &self.recipients {
                sender.send(to.node(), shard_key, PeerMessage::Settled { queue: id, to, positions: positions.clone() });
            }
        }
        self.send_at
    }
}
