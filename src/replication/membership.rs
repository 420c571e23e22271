//! Changes a group's members, one at a time. A newcomer learns first, and votes only once it has caught up.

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

/// A learner this many entries behind has caught up. Under load none is ever level.
const LAG_MAX: u64 = 128;

type Members = SmallVec<[ReplicaId; 5]>;

/// Stored by position: add new ones at the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Change {
    Admit(ReplicaId),
    Promote(ReplicaId),
    Remove(ReplicaId),
}

impl RaftGroup {
    /// Sorted.
    pub fn voters(&self) -> Members {
        let mut voters: Members = self.node.store().members.voters.iter().copied().map(ReplicaId).collect();
        voters.sort_unstable();
        voters
    }

    /// With the learners. Sorted.
    pub fn members(&self) -> Members {
        let mut members = self.voters();
        members.extend(self.node.store().members.learners.iter().copied().map(ReplicaId));
        members.sort_unstable();
        members
    }

    /// Only a leader can tell.
    pub fn has_log(&self, member: ReplicaId) -> bool {
        self.node.raft.prs().get(member.0).is_some_and(|progress| progress.matched > 0)
    }

    /// How many committed entries the member is not known to have. Only a leader can tell.
    pub fn lag_of(&self, member: ReplicaId) -> u64 {
        let matched = self.node.raft.prs().get(member.0).map_or(0, |progress| progress.matched);
        self.node.raft.raft_log.committed.saturating_sub(matched)
    }

    /// Whether entries flow to the member. After a broken link only the next entry would show that, and an idle group
    /// has none.
    pub(super) fn is_following(&self, member: ReplicaId) -> bool {
        let progress = self.node.raft.prs().get(member.0);
        progress.is_some_and(|it| it.state == ProgressState::Replicate || it.matched == self.last_index())
    }

    /// Has a leader take the next step towards these voters. It never removes itself: it must hand over first.
    pub fn seek_voters(&mut self, wanted: &[ReplicaId], peers: &Peers) {
        if self.is_leader()
            && !self.node.raft.has_pending_conf()
            && !self.is_handing_over()
            && let Some(change) = self.next_change(wanted, peers)
        {
            let mut encoded = Vec::new();
            encode_to(&mut encoded, &change);
            // If it is dropped, the next call proposes it again.
            let _ = self.node.propose_conf_change(encoded, change.for_raft());
        }
    }

    pub(super) fn apply_change(&mut self, encoded: &[u8]) -> postcard::Result<()> {
        for change in decode_all::<Change>(encoded)? {
            // What Raft refuses, it refuses on every replica.
            if let Ok(members) = self.node.apply_conf_change(&change.for_raft()) {
                self.node.mut_store().members = members;
                self.resign_if_removed();
            }
        }
        Ok(())
    }

    fn next_change(&self, wanted: &[ReplicaId], peers: &Peers) -> Option<Change> {
        let (voters, members) = (self.voters(), self.members());
        let mut newcomers = wanted.iter().copied().filter(|it| !voters.contains(it) && peers.reaches(*it));
        let for_newcomer = newcomers.find_map(|newcomer| match members.contains(&newcomer) {
            false => Some(Change::Admit(newcomer)),
            true => {
                (self.is_following(newcomer) && self.lag_of(newcomer) <= LAG_MAX).then_some(Change::Promote(newcomer))
            }
        });
        // A voter that works stays until all who are to replace it do.
        let is_replaced = !wanted.is_empty() && wanted.iter().all(|it| voters.contains(it));
        // Only those that have a log and are within reach can vote, so they must be a majority of the rest.
        let can_vote = |voter: ReplicaId| voter == self.own() || (self.has_log(voter) && peers.reaches(voter));
        let leaves_majority = |member: &ReplicaId| {
            let others = voters.iter().filter(|voter| *voter != member);
            others.filter(|it| can_vote(**it)).count() > (voters.len() - 1) / 2
        };
        let may_go = |member: &ReplicaId| {
            !voters.contains(member) || ((is_replaced || !peers.reaches(*member)) && leaves_majority(member))
        };
        let mut unwanted = members.iter().filter(|member| !wanted.contains(member) && **member != self.own());
        for_newcomer.or_else(|| unwanted.find(|member| may_go(member)).copied().map(Change::Remove))
    }
}

/// For a log that no group runs on.
pub(super) fn change_voters(voters: &mut BTreeSet<u64>, encoded: &[u8]) -> postcard::Result<()> {
    for change in decode_all(encoded)? {
        match change {
            Change::Admit(_) => {}
            Change::Promote(replica) => drop(voters.insert(replica.0)),
            Change::Remove(replica) => drop(voters.remove(&replica.0)),
        }
    }
    Ok(())
}

impl Change {
    fn for_raft(self) -> ConfChange {
        let (change_type, ReplicaId(node_id)) = match self {
            Self::Admit(replica) => (ConfChangeType::AddLearnerNode, replica),
            Self::Promote(replica) => (ConfChangeType::AddNode, replica),
            Self::Remove(replica) => (ConfChangeType::RemoveNode, replica),
        };
        ConfChange { change_type, node_id, ..ConfChange::default() }
    }
}
