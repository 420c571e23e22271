//! What an operator sees of a replica.

use serde::{Deserialize, Serialize};

use super::replica::Replica;
use crate::{
    mail::Peers,
    model::{NodeId, ReplicaId},
    replication::RaftStatus,
};

/// This is one replica's view of its group.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub leader: Option<NodeId>,
    /// The replica is the leader, and serves clients.
    pub is_serving: bool,
    pub term: u64,
    pub applied: u64,
    /// This is empty unless the replica is the leader.
    pub members: Vec<MemberReport>,
    /// The first release has no such field, so it is sent beside the report, and only to nodes that ask for it.
    #[serde(skip)]
    pub raft: RaftStatus,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemberReport {
    pub replica: ReplicaId,
    pub is_voter: bool,
    /// The member is reachable, has a log to vote with, and is not left behind because of its disk.
    pub is_online: bool,
    /// The member is this many log entries behind.
    pub lag: u64,
}

impl ReplicaReport {
    pub(super) fn new(Replica { group, leader_state, .. }: &Replica, peers: &Peers) -> Self {
        let members = group.members().into_iter().filter(|_| group.is_leader()).map(|replica| MemberReport {
            replica,
            is_voter: group.voters().contains(&replica),
            is_online: replica == group.own() || (group.replicates_to(replica, peers) && group.has_log(replica)),
            lag: group.lag_of(replica),
        });
        Self {
            leader: group.leader().map(ReplicaId::node),
            is_serving: leader_state.is_some(),
            term: group.term(),
            applied: group.applied(),
            members: members.collect(),
            raft: group.status(),
        }
    }
}
