//! What a cluster's catalog has besides: its members, and which of them have each queue.
//!
//! Every node applies the same commands in the same order, so nothing here may depend on the order of a hash map.

mod members;
mod placements;
mod snapshot;

use std::{collections::BTreeMap, mem, sync::Arc};

use serde::{Deserialize, Serialize};

pub use self::{
    members::{ClusterChange, Member, MemberState},
    placements::{QueuePlacement, shard_for},
    snapshot::CatalogSnapshot,
};
use super::Catalog;
use crate::model::{BootTime, Error, ErrorKind, FeatureLevel, NodeId, QueueAddress, ReplicaId, ShardId, SharedMap};

#[derive(Clone)]
pub struct Cluster {
    pub own: ReplicaId,
    /// Random, and new at each start.
    pub incarnation: u64,
    shard_count: ShardId,
    /// This node's own finding; see [`QuorumStatus::CutOff`].
    pub is_cut_off: bool,
    /// When this node's lease runs out; see [`Catalog::has_lease`].
    pub lease_end: BootTime,
    /// The newest catalog that every node with a lease is known to have.
    pub visible: Option<Arc<Catalog>>,
    pub membership: Arc<Membership>,
    pub feature_level: FeatureLevel,
    /// By queue id.
    placements: SharedMap<u64, Arc<QueuePlacement>>,
    /// The nodes that the author of the present command can reach, itself first.
    reachable: Vec<NodeId>,
    /// The queues that have come, gone or changed homes since [`Cluster::take_changed_queues`].
    news: Vec<QueueAddress>,
}

/// How far a node can trust its copy of the catalog.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum QuorumStatus {
    /// It may have missed any change while it was down.
    Joining,
    /// As a broker on its own always is.
    #[default]
    InQuorum,
    /// It follows no leader, or has not caught up since, so the others may be making changes without it.
    CutOff,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    /// Random. None until the node has a part in a cluster.
    pub id: Option<u64>,
    pub members: BTreeMap<NodeId, Member>,
    pub removed: Vec<ReplicaId>,
    /// Rises when a member comes, goes, starts, or has another folder or standing, and with the feature level.
    pub revision: u64,
}

impl Cluster {
    fn new(own: ReplicaId, incarnation: u64, shard_count: ShardId) -> Self {
        Self {
            own,
            incarnation,
            shard_count,
            is_cut_off: false,
            lease_end: BootTime::default(),
            visible: None,
            membership: Arc::default(),
            feature_level: FeatureLevel::INITIAL,
            placements: SharedMap::default(),
            reachable: vec![own.node()],
            news: Vec::new(),
        }
    }

    pub fn member(&self, node: NodeId) -> Option<&Member> {
        self.membership.members.get(&node)
    }

    /// Whether this process has seen every change that was made before it started. Until then it serves nobody.
    pub fn has_joined(&self) -> bool {
        self.member(self.own.node()).is_some_and(|member| member.incarnation == self.incarnation)
    }

    pub fn quorum_status(&self) -> QuorumStatus {
        match (self.has_joined(), self.is_cut_off) {
            (false, _) => QuorumStatus::Joining,
            (true, false) => QuorumStatus::InQuorum,
            (true, true) => QuorumStatus::CutOff,
        }
    }

    /// Whether the node is to have clients, leaders and new queues.
    pub fn is_active(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| member.state == MemberState::Active)
    }

    /// Whether the node can be counted on when another is `stopped`. A drained one may be stopped at any moment.
    pub fn outlasts(&self, node: NodeId, stopped: NodeId) -> bool {
        node != stopped && self.member(node).is_none_or(|member| member.state != MemberState::Drained)
    }

    /// Whether the nodes that count are most of the members. One that was added, but never started, has no vote yet.
    pub fn is_majority(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        let voters = || self.membership.members.iter().filter(|(_, member)| member.replica.is_some());
        voters().filter(|(node, _)| counts(**node)).count() > voters().count() / 2
    }

    /// For the commands that follow.
    pub fn set_reachable(&mut self, author_first: Vec<NodeId>) {
        self.reachable = author_first;
    }

    pub fn take_changed_queues(&mut self) -> Vec<QueueAddress> {
        mem::take(&mut self.news)
    }

    fn member_mut(&mut self, node: NodeId) -> Option<&mut Member> {
        Arc::make_mut(&mut self.membership).members.get_mut(&node)
    }
}

impl Catalog {
    /// For a node that has no part in a cluster yet. The queues that are added until it has are its own.
    pub fn of_node(own: ReplicaId, incarnation: u64, shard_count: ShardId) -> Self {
        let cluster = Some(Cluster::new(own, incarnation, shard_count));
        Self { cluster, ..Self::new(shardmq_shards::Placement::new(shard_count)) }
    }

    pub fn feature_level(&self) -> FeatureLevel {
        self.cluster.as_ref().map_or(FeatureLevel::CURRENT, |cluster| cluster.feature_level)
    }

    pub fn takes_clients(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.has_joined() && cluster.is_active(cluster.own.node()))
    }

    /// For an operator's request. Until then the users and rules here may be old ones.
    pub fn check_joined(&self) -> Result<(), Error> {
        match self.cluster.as_ref().is_none_or(Cluster::has_joined) {
            true => Ok(()),
            false => Err(ErrorKind::Unavailable.because("this node has not joined its cluster; its log says why")),
        }
    }

    pub fn own_node(&self) -> NodeId {
        self.cluster.as_ref().map_or(0, |cluster| cluster.own.node())
    }
}
