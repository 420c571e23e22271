//! When a replica stands for election, sends heartbeats, or gives up the lead.

use std::time::Duration;

use raft::{
    INVALID_ID, Progress, StateRole,
    eraftpb::{Message, MessageType},
};
use xxhash_rust::xxh3::xxh3_64;

use super::RaftGroup;
use crate::{
    mail::Peers,
    model::{NodeId, ReplicaId, Timestamp},
};

const HEARTBEAT_PERIOD: Duration = Duration::from_millis(100);
/// The time that each voter leaves to those who are preferred to it, and that a first attempt gets.
const ELECTION_STEP: Duration = Duration::from_millis(120);
/// Each attempt gets twice the time of the last, so that elections end on a slow disk or network too.
const DOUBLINGS_MAX: u32 = 4;
const HANDOVER_TIME_MAX: Duration = Duration::from_secs(1);
/// Nobody answers a resignation, so it is repeated.
const RESIGNATIONS: u32 = 20;

/// How soon a replica should stand for election.
#[derive(Clone, Copy)]
pub enum ElectionPriority {
    /// After this many others.
    After(u32),
    /// If it leads, it resigns.
    None,
}

#[derive(Default)]
pub(super) struct Timers {
    election_at: Option<Timestamp>,
    attempts: u32,
    heartbeat_at: Option<Timestamp>,
    handover_until: Option<Timestamp>,
    /// When to send the next, and how many are left.
    resignations: Option<(Timestamp, u32)>,
}

impl RaftGroup {
    /// The link to this node has come up or gone down.
    pub fn link_changed(&mut self, node: NodeId) {
        (self.timers.election_at, self.timers.attempts) = (None, 0);
        if self.is_leader() {
            for member in self.members().into_iter().filter(|member| member.node() == node) {
                self.node.report_unreachable(member.0);
                self.end_snapshot(member, false);
            }
            self.node.ping();
        } else if self.leader().is_some_and(|leader| leader.node() == node) {
            self.node.raft.leader_id = INVALID_ID;
        }
    }

    /// Call it before [`advance`](Self::advance), and at the [`deadline`](Self::deadline).
    pub fn watch(&mut self, election_priority: ElectionPriority, peers: &Peers, now: Timestamp) {
        if self.is_halted {
            return;
        }
        if self.is_leader() && !self.reaches_majority(peers) {
            let term = self.term();
            self.node.raft.become_follower(term, INVALID_ID);
        }
        if self.is_leader() && matches!(election_priority, ElectionPriority::None) {
            self.resign();
        }
        if self.is_leader() {
            self.timers.resignations = None;
            self.lead(peers, now);
        } else {
            (self.timers.heartbeat_at, self.timers.handover_until) = (None, None);
        }
        self.announce_resignation(now);
        let has_company = self.voters().iter().any(|voter| peers.reaches(*voter)) || self.reaches_majority(peers);
        match election_priority {
            ElectionPriority::After(rank) if self.leader().is_none() && self.node.raft.promotable() && has_company => {
                self.seek_election(rank, now)
            }
            _ => (self.timers.election_at, self.timers.attempts) = (None, 0),
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        let Timers { election_at, heartbeat_at, handover_until, resignations, .. } = self.timers;
        let (election_at, resignation_at) =
            (election_at.filter(|_| !self.is_syncing()), resignations.map(|(at, _)| at));
        [election_at, heartbeat_at, handover_until, resignation_at].into_iter().flatten().min()
    }

    /// Whether the follower would take over without delay.
    pub fn can_hand_over_to(&self, follower: ReplicaId, peers: &Peers) -> bool {
        self.is_following(follower) && peers.reaches(follower) && self.voters().contains(&follower)
    }

    /// It takes no proposal meanwhile.
    pub fn hand_over_to(&mut self, follower: ReplicaId, now: Timestamp) {
        self.node.transfer_leader(follower.0);
        self.timers.handover_until = Some(now + HANDOVER_TIME_MAX);
    }

    pub fn is_handing_over(&self) -> bool {
        self.node.raft.lead_transferee.is_some()
    }

    /// Whether Raft should see the message.
    pub(super) fn heeds(&mut self, message: &Message, now: Timestamp) -> bool {
        match message.msg_type {
            MessageType::MsgRequestPreVote | MessageType::MsgRequestVote if self.is_blank() => false,
            MessageType::MsgRequestPreVote => {
                if self.node.raft.leader_id == message.from {
                    self.node.raft.leader_id = INVALID_ID;
                }
                // A node that comes back must not unseat a leader that the others can reach. It gets to know that one.
                self.node.ping();
                self.leader().is_none()
            }
            MessageType::MsgRequestVote => {
                self.timers.election_at = self.timers.election_at.max(Some(now + self.patience()));
                true
            }
            // Raft cannot stand for election while a snapshot is on its way to the disk.
            MessageType::MsgTimeoutNow if self.applied() != self.node.raft.raft_log.applied => false,
            // A sole voter would lead at once.
            MessageType::MsgTimeoutNow => self.voters().len() > 1 || self.is_persisted(),
            // A candidate asks for votes only once its log is on the disk.
            MessageType::MsgRequestVoteResponse if self.node.raft.state == StateRole::Candidate => {
                message.term != self.term() || self.is_persisted()
            }
            // No follower has entries that its leader lacks.
            MessageType::MsgAppendResponse if self.is_leader() && message.term == self.term() => {
                message.reject || message.index <= self.last_index()
            }
            _ => true,
        }
    }

    /// A leader may commit its own removal, which an earlier one has proposed. Raft would let it lead on, drop its
    /// proposals, and panic at its next commit.
    pub(super) fn resign_if_removed(&mut self) {
        if self.is_leader() && !self.node.raft.promotable() {
            self.resign();
        }
    }

    fn resign(&mut self) {
        let term = self.term();
        self.node.raft.become_follower(term, INVALID_ID);
        self.timers.resignations = Some((Timestamp::default(), RESIGNATIONS));
    }

    /// Followers believe in their leader until it asks for votes. With no log to show, it gets none.
    fn announce_resignation(&mut self, now: Timestamp) {
        let Some((_, left)) = self.timers.resignations.take_if(|(due, _)| *due <= now) else { return };
        let (msg_type, from, term) = (MessageType::MsgRequestPreVote, self.own().0, self.term() + 1);
        let calls =
            self.voters().into_iter().map(|to| Message { msg_type, from, to: to.0, term, ..Message::default() });
        self.node.raft.msgs.extend(calls);
        self.timers.resignations = (left > 1).then(|| (now + HEARTBEAT_PERIOD, left - 1));
    }

    fn lead(&mut self, peers: &Peers, now: Timestamp) {
        if self.timers.handover_until.take_if(|until| *until <= now).is_some() {
            self.node.raft.abort_leader_transfer();
        }
        let lags = |follower: &Progress| follower.matched.min(follower.committed_index) < self.last_index();
        let has_laggard = self.node.raft.prs().iter().any(|(id, it)| peers.reaches(ReplicaId(*id)) && lags(it));
        if self.timers.heartbeat_at.take_if(|due| *due <= now).is_some() && has_laggard {
            self.node.ping();
        }
        if has_laggard {
            self.timers.heartbeat_at.get_or_insert(now + HEARTBEAT_PERIOD);
        }
    }

    fn seek_election(&mut self, rank: u32, now: Timestamp) {
        let due = *self.timers.election_at.get_or_insert(now + ELECTION_STEP * rank);
        if due <= now && self.is_persisted() {
            // The only error is for a message that Raft does not know.
            let _ = self.node.campaign();
            self.timers.election_at = Some(now + self.patience());
            self.timers.attempts += 1;
        }
    }

    /// It differs between voters and between attempts, so that no two keep splitting the vote.
    fn patience(&self) -> Duration {
        let seed = [self.own().0, self.number, self.term(), self.timers.attempts.into()].map(u64::to_le_bytes);
        let least = ELECTION_STEP * (1 << self.timers.attempts.min(DOUBLINGS_MAX));
        least + least * (xxh3_64(seed.as_flattened()) % 64) as u32 / 128
    }

    fn reaches_majority(&self, peers: &Peers) -> bool {
        let voters = self.voters();
        voters.iter().filter(|voter| **voter == self.own() || peers.reaches(**voter)).count() > voters.len() / 2
    }
}
