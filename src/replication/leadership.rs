//! Leader election, heartbeats, leadership transfer and stepping down.

use std::{mem, time::Duration};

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
/// An excluded follower may not answer for hours, and each of thousands of groups may be waiting for it.
const EXCLUDED_HEARTBEAT_PERIOD: Duration = Duration::from_secs(5);
/// A voter waits this long for each voter of a higher priority. It is also the timeout of a first election.
const ELECTION_TIMEOUT: Duration = Duration::from_millis(120);
/// Each attempt gets twice the timeout of the last, so that elections end on a slow disk or network too.
const DOUBLINGS_MAX: u32 = 4;
/// A sync that takes this long stretches the election timeout.
const SLOW_SYNC_MIN: Duration = Duration::from_millis(250);
/// A single slow sync counts as at most this long, since the disk may only have stalled once.
const LONE_SYNC_MAX: Duration = Duration::from_secs(1);
/// A late vote counts as at most this late, for the same reason.
const LATE_VOTE_MAX: Duration = Duration::from_secs(5);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);
/// Nobody acknowledges a step-down, so it is announced this many times.
const STEP_DOWN_NOTICES: u32 = 20;

/// How soon a replica should stand for election.
#[derive(Clone, Copy)]
pub enum ElectionPriority {
    /// The replica lets this many others try first.
    After(u32),
    /// The replica never campaigns, and steps down if it is the leader.
    None,
}

#[derive(Default)]
pub(super) struct Timers {
    election_at: Option<Timestamp>,
    attempts: u32,
    /// The replica has no leader, and has waited for its disk since this time.
    syncing_since: Option<Timestamp>,
    last_sync_time: Duration,
    slow_syncs: u32,
    /// The replica last asked for votes at this time.
    asked_at: Timestamp,
    /// A vote has come this long after that, when the replica had given up on it.
    late_vote_time: Duration,
    heartbeat_at: Option<Timestamp>,
    transfer_deadline: Option<Timestamp>,
    /// This has the time of the next step-down announcement, and how many are left.
    step_down_notices: Option<(Timestamp, u32)>,
}

impl Timers {
    fn reset_election(&mut self) {
        self.election_at = None;
        self.attempts = 0;
        self.syncing_since = None;
        self.last_sync_time = Duration::ZERO;
        self.slow_syncs = 0;
        self.late_vote_time = Duration::ZERO;
    }
}

impl RaftGroup {
    /// The link to this node has come up or gone down.
    pub fn link_changed(&mut self, node: NodeId) {
        self.timers.reset_election();
        self.flow_control.link_changed(node);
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

    /// Makes a leader leave these followers behind, and lets all others catch up. Excluded followers still vote.
    pub fn exclude_followers(&mut self, followers: Vec<ReplicaId>) {
        if self.excluded == followers {
            return;
        }
        let earlier = mem::replace(&mut self.excluded, followers);
        if self.is_leader() {
            for member in self.members() {
                if earlier.contains(&member) != self.is_excluded(member) {
                    self.node.report_unreachable(member.0);
                    self.end_snapshot(member, false);
                }
            }
            // This also tells an excluded follower who leads.
            self.node.ping();
        }
    }

    pub fn is_excluded(&self, follower: ReplicaId) -> bool {
        self.excluded.contains(&follower)
    }

    /// Whether a leader's entries get to this follower.
    pub fn replicates_to(&self, follower: ReplicaId, peers: &Peers) -> bool {
        peers.reaches(follower) && !self.is_excluded(follower)
    }

    /// Runs the timers. Call this before [`advance`](Self::advance), and at the [`deadline`](Self::deadline).
    pub fn watch(&mut self, election_priority: ElectionPriority, peers: &Peers, now: Timestamp) {
        if self.is_halted {
            return;
        }
        if self.is_leader() && !self.reaches_majority(peers) {
            let term = self.term();
            self.node.raft.become_follower(term, INVALID_ID);
        }
        if self.is_leader() && matches!(election_priority, ElectionPriority::None) {
            self.step_down();
        }
        if self.is_leader() {
            self.timers.step_down_notices = None;
            self.lead(peers, now);
        } else {
            self.timers.heartbeat_at = None;
            self.timers.transfer_deadline = None;
        }
        self.announce_step_down(now);
        let reaches_voters = self.voters().iter().any(|voter| peers.reaches(*voter)) || self.reaches_majority(peers);
        match election_priority {
            ElectionPriority::After(rank)
                if self.leader().is_none() && self.node.raft.promotable() && reaches_voters =>
            {
                self.campaign_if_due(rank, now)
            }
            _ => self.timers.reset_election(),
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        let Timers { election_at, heartbeat_at, transfer_deadline, step_down_notices, .. } = self.timers;
        let election_at = election_at.filter(|_| !self.is_syncing());
        let notice_at = step_down_notices.map(|(at, _)| at);
        [election_at, heartbeat_at, transfer_deadline, notice_at].into_iter().flatten().min()
    }

    /// Whether the follower would take over without delay.
    pub fn can_transfer_to(&self, follower: ReplicaId, peers: &Peers) -> bool {
        let keeps_up = self.is_following(follower) && !self.flow_control.is_waiting(follower.0);
        keeps_up && peers.reaches(follower) && self.voters().contains(&follower)
    }

    /// Starts a leadership transfer. The leader accepts no proposal until that ends.
    pub fn transfer_leadership(&mut self, follower: ReplicaId, now: Timestamp) {
        self.node.transfer_leader(follower.0);
        self.timers.transfer_deadline = Some(now + TRANSFER_TIMEOUT);
    }

    pub fn is_transferring(&self) -> bool {
        self.node.raft.lead_transferee.is_some()
    }

    /// Reacts to another replica's campaign before Raft sees the message.
    pub(super) fn observe_election(&mut self, message: &Message, now: Timestamp) {
        if self.is_blank() {
            return;
        }
        match message.msg_type {
            MessageType::MsgRequestPreVote => {
                if self.node.raft.leader_id == message.from {
                    self.node.raft.leader_id = INVALID_ID;
                }
                // If this replica leads, its heartbeat tells the candidate so.
                self.flow_control.resume_heartbeats();
                self.node.ping();
            }
            MessageType::MsgRequestVoteResponse if self.node.raft.state == StateRole::PreCandidate => {
                self.timers.late_vote_time = now.since(self.timers.asked_at).min(LATE_VOTE_MAX);
            }
            MessageType::MsgRequestVote => {
                self.timers.election_at = self.timers.election_at.max(Some(now + self.election_timeout()));
            }
            _ => {}
        }
    }

    /// Whether Raft should see the message.
    pub(super) fn accepts(&self, message: &Message) -> bool {
        match message.msg_type {
            MessageType::MsgRequestPreVote | MessageType::MsgRequestVote if self.is_blank() => false,
            // A node that comes back must not depose a leader that the others can reach.
            MessageType::MsgRequestPreVote => self.leader().is_none(),
            // Raft cannot stand for election while a snapshot is on its way to the disk.
            MessageType::MsgTimeoutNow if self.applied() != self.node.raft.raft_log.applied => false,
            // A sole voter would become the leader at once, so its log must be on disk.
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
    pub(super) fn step_down_if_removed(&mut self) {
        if self.is_leader() && !self.node.raft.promotable() {
            self.step_down();
        }
    }

    fn step_down(&mut self) {
        let term = self.term();
        self.node.raft.become_follower(term, INVALID_ID);
        self.timers.step_down_notices = Some((Timestamp::default(), STEP_DOWN_NOTICES));
    }

    /// Followers trust their leader until it asks for votes. So it announces the step-down with a pre-vote that carries
    /// no log position, and cannot win. That promises nothing, so it does not wait for the disk, which may hang.
    fn announce_step_down(&mut self, now: Timestamp) {
        let Some((_, left)) = self.timers.step_down_notices.take_if(|(due, _)| *due <= now) else { return };
        let (msg_type, from, term) = (MessageType::MsgRequestPreVote, self.own().0, self.term() + 1);
        let calls =
            self.voters().into_iter().map(|to| Message { msg_type, from, to: to.0, term, ..Message::default() });
        self.outgoing.extend(calls);
        self.timers.step_down_notices = (left > 1).then(|| (now + HEARTBEAT_PERIOD, left - 1));
    }

    fn lead(&mut self, peers: &Peers, now: Timestamp) {
        if self.timers.transfer_deadline.is_some_and(|until| until <= now) {
            self.timers.transfer_deadline = None;
            self.node.raft.abort_leader_transfer();
        }
        let followers = self.node.raft.prs().iter();
        let period = followers.filter_map(|(id, follower)| self.heartbeat_period(*id, follower, peers)).min();
        let is_heartbeat_due = self.timers.heartbeat_at.take_if(|due| *due <= now).is_some();
        if let Some(period) = period {
            if is_heartbeat_due {
                self.node.ping();
            }
            self.timers.heartbeat_at = Some(self.timers.heartbeat_at.unwrap_or(Timestamp::NEVER).min(now + period));
        }
    }

    /// Returns `None` if the follower needs no heartbeats.
    fn heartbeat_period(&self, id: u64, follower: &Progress, peers: &Peers) -> Option<Duration> {
        // Only a heartbeat frees the window of appends that were lost, even on their way to an excluded follower.
        let has_in_flight = self.flow_control.has_in_flight(id);
        if self.is_excluded(ReplicaId(id)) {
            return has_in_flight.then_some(EXCLUDED_HEARTBEAT_PERIOD);
        }
        // A paused follower gets no entries until its turn, so it only has to learn which of its own are committed.
        let wanted = if self.flow_control.is_paused(id) { follower.matched } else { self.last_index() };
        let lags = follower.matched.min(follower.committed_index) < wanted;
        (has_in_flight || (lags && peers.reaches(ReplicaId(id)))).then_some(HEARTBEAT_PERIOD)
    }

    fn campaign_if_due(&mut self, rank: u32, now: Timestamp) {
        self.allow_for_slow_disks(rank, now);
        let due = *self.timers.election_at.get_or_insert(now + ELECTION_TIMEOUT * rank);
        // A pre-vote that was won just as it timed out gets its election, whose term is not on its way to the disk yet.
        let is_new_candidate = self.node.raft.state == StateRole::Candidate && self.has_work();
        if due <= now && self.is_persisted() && !is_new_candidate {
            // The only error is for a message that Raft does not know.
            let _ = self.node.campaign();
            self.timers.election_at = Some(now + self.election_timeout());
            self.timers.attempts += 1;
        }
    }

    /// An election takes one sync on the candidate and then one on each voter. A replica that has seen a slow sync,
    /// its own or a voter's, waits as long, and longer each time. Otherwise each campaign would end the one before it.
    fn allow_for_slow_disks(&mut self, rank: u32, now: Timestamp) {
        if !self.is_persisted() {
            self.timers.syncing_since.get_or_insert(now);
        } else if let Some(since) = self.timers.syncing_since.take() {
            let earlier = mem::replace(&mut self.timers.last_sync_time, now.since(since));
            let mut sync_time = now.since(since).min(earlier.max(LONE_SYNC_MAX));
            if self.node.raft.state == StateRole::Candidate {
                self.timers.asked_at = now;
                sync_time = sync_time.max(self.timers.late_vote_time);
            }
            if sync_time >= SLOW_SYNC_MIN {
                let turn = rank.min(self.voters().len() as u32) + 1;
                self.timers.slow_syncs = DOUBLINGS_MAX.min(self.timers.slow_syncs + 1);
                let patience = turn * (1 + self.timers.slow_syncs) * sync_time;
                self.timers.election_at = self.timers.election_at.max(Some(now + patience));
            }
        }
    }

    /// The timeout differs between voters and between attempts, so that no two keep splitting the vote.
    fn election_timeout(&self) -> Duration {
        let seed = [self.own().0, self.number, self.term(), self.timers.attempts.into()].map(u64::to_le_bytes);
        let least = ELECTION_TIMEOUT * (1 << self.timers.attempts.min(DOUBLINGS_MAX));
        least + least * (xxh3_64(seed.as_flattened()) % 64) as u32 / 128
    }

    fn reaches_majority(&self, peers: &Peers) -> bool {
        let voters = self.voters();
        voters.iter().filter(|voter| **voter == self.own() || peers.reaches(**voter)).count() > voters.len() / 2
    }
}
