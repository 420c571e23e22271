//! Changes a group's members, one at a time. A new replica is a learner until it has caught up, and then a voter.

use std::collections::BTreeSet;

use raft::{
    ProgressState,
    eraftpb::{ConfChange, ConfChangeType},
};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::RaftGroup;
use crate::{
    mail::{Peers, decode_all, encode_to},
    model::ReplicaId,
};

/// A learner that is at most this many entries behind has caught up. Under load, its lag never reaches zero.
const LAG_MAX: u64 = 128;

type Members = SmallVec<[ReplicaId; 5]>;

/// Variants are stored by position: add new ones at the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum MembershipChange {
    AddLearner(ReplicaId),
    Promote(ReplicaId),
    Remove(ReplicaId),
}

impl RaftGroup {
    /// The voters are sorted.
    pub fn voters(&self) -> Members {
        let mut voters: Members = self.node.store().members.voters.iter().copied().map(ReplicaId).collect();
        voters.sort_unstable();
        voters
    }

    /// Returns the voters and the learners, sorted.
    pub fn members(&self) -> Members {
        let mut members = self.voters();
        members.extend(self.node.store().members.learners.iter().copied().map(ReplicaId));
        members.sort_unstable();
        members
    }

    /// Whether the member has acknowledged any entry. Only a leader knows that.
    pub fn has_log(&self, member: ReplicaId) -> bool {
        self.node.raft.prs().get(member.0).is_some_and(|progress| progress.matched > 0)
    }

    /// Returns how many committed entries the member is not known to have. Only a leader knows that.
    pub fn lag_of(&self, member: ReplicaId) -> u64 {
        let matched = self.node.raft.prs().get(member.0).map_or(0, |progress| progress.matched);
        self.node.raft.raft_log.committed.saturating_sub(matched)
    }

    /// Whether the member is replicating or is up to date. After a broken link Raft probes it until the next entry, and
    /// an idle group has none.
    pub fn is_following(&self, member: ReplicaId) -> bool {
        let progress = self.node.raft.prs().get(member.0);
        !self.is_excluded(member)
            && progress.is_some_and(|it| it.state == ProgressState::Replicate || it.matched == self.last_index())
    }

    /// Whether a leader's log may have a change of the members that is not applied yet.
    pub fn is_changing_members(&self) -> bool {
        self.node.raft.has_pending_conf()
    }

    /// On a leader, proposes the next change towards these voters. A leader never removes itself: it must transfer its
    /// leadership first.
    pub fn reconcile_voters(&mut self, wanted: &[ReplicaId], peers: &Peers) {
        if self.is_leader()
            && !self.is_changing_members()
            && !self.is_transferring()
            && let Some(change) = self.next_change(wanted, peers)
        {
            let mut encoded = Vec::new();
            encode_to(&mut encoded, &change);
            // If it is dropped, the next call proposes it again.
            let _ = self.node.propose_conf_change(encoded, change.for_raft());
        }
    }

    pub(super) fn apply_change(&mut self, encoded: &[u8]) -> postcard::Result<()> {
        for change in decode_all::<MembershipChange>(encoded)? {
            // If Raft refuses a change, it does so on every replica.
            if let Ok(members) = self.node.apply_conf_change(&change.for_raft()) {
                self.node.mut_store().members = members;
                self.step_down_if_removed();
            }
        }
        Ok(())
    }

    fn next_change(&self, wanted: &[ReplicaId], peers: &Peers) -> Option<MembershipChange> {
        let (voters, members) = (self.voters(), self.members());
        let mut newcomers = wanted.iter().copied().filter(|it| !voters.contains(it) && peers.reaches(*it));
        let for_newcomer = newcomers.find_map(|newcomer| {
            if !members.contains(&newcomer) {
                Some(MembershipChange::AddLearner(newcomer))
            } else if self.is_following(newcomer) && self.lag_of(newcomer) <= LAG_MAX {
                Some(MembershipChange::Promote(newcomer))
            } else {
                None
            }
        });
        // A reachable voter stays until all its replacements are voters.
        let is_replaced = !wanted.is_empty() && wanted.iter().all(|it| voters.contains(it));
        // Only reachable voters that have a log can vote, so they must be a majority of those that remain.
        let can_vote =
            |voter: ReplicaId| voter == self.own() || (self.has_log(voter) && self.replicates_to(voter, peers));
        let leaves_majority = |member: &ReplicaId| {
            let others = voters.iter().filter(|voter| *voter != member);
            others.filter(|it| can_vote(**it)).count() > (voters.len() - 1) / 2
        };
        let may_go = |member: &ReplicaId| {
            !voters.contains(member) || ((is_replaced || !peers.reaches(*member)) && leaves_majority(member))
        };
        let mut unwanted = members.iter().filter(|member| !wanted.contains(member) && **member != self.own());
        for_newcomer.or_else(|| unwanted.find(|member| may_go(member)).copied().map(MembershipChange::Remove))
    }
}

/// Applies a membership change from a stored log, without a running group.
pub(super) fn change_voters(voters: &mut BTreeSet<u64>, encoded: &[u8]) -> postcard::Result<()> {
    for change in decode_all(encoded)? {
        match change {
            MembershipChange::AddLearner(_) => {}
            MembershipChange::Promote(replica) => {
                voters.insert(replica.0);
            }
            MembershipChange::Remove(replica) => {
                voters.remove(&replica.0);
            }
        }
    }
    Ok(())
}

impl MembershipChange {
    fn for_raft(self) -> ConfChange {
        let (change_type, ReplicaId(node_id)) = match self {
            Self::AddLearner(replica) => (ConfChangeType::AddLearnerNode, replica),
            Self::Promote(replica) => (ConfChangeType::AddNode, replica),
            Self::Remove(replica) => (ConfChangeType::RemoveNode, replica),
        };
        ConfChange { change_type, node_id, ..ConfChange::default() }
    }
}
