//! The cluster's part of the catalog: its membership, and the placement of each queue.
//!
//! Every node applies the same commands in the same order, so nothing here may depend on the order of a hash map.

mod groups;
mod members;
mod placements;
mod planner;
mod rebalance;
mod removal;
mod snapshot;

use std::{collections::BTreeMap, mem, sync::Arc};

use serde::{Deserialize, Serialize};

pub use self::{
    groups::{GroupChange, GroupReport, GroupState, ReplicaMove},
    members::{ClusterChange, Member, MemberState},
    placements::{QueuePlacement, shard_for},
    planner::{Obstacle, Planner},
    rebalance::{Rebalance, RebalanceChange},
    removal::{LogEnd, Losses, Salvage},
    snapshot::CatalogSnapshot,
};
use super::Catalog;
use crate::model::{BootTime, Error, ErrorKind, FeatureLevel, NodeId, QueueAddress, ReplicaId, ShardId, SharedMap};

#[derive(Clone)]
pub struct Cluster {
    pub own: ReplicaId,
    /// This identifies the process. It is random, and new at each start.
    pub incarnation: u64,
    shard_count: ShardId,
    /// This is the node's own view, and is not replicated; see [`QuorumStatus::CutOff`].
    pub is_cut_off: bool,
    /// This node's lease expires at this time; see [`Catalog::has_lease`].
    pub lease_end: BootTime,
    /// Every node with a lease is known to have this catalog or a newer one.
    pub visible: Option<Arc<Catalog>>,
    pub membership: Arc<Membership>,
    pub feature_level: FeatureLevel,
    pub rebalance: Rebalance,
    /// This rises when a quorum queue's placement changes. It is not replicated.
    pub groups_revision: u64,
    /// The key is the queue's id.
    placements: SharedMap<u64, Arc<QueuePlacement>>,
    /// The proposer of the current command can reach these nodes. It is first in the list.
    reachable: Vec<NodeId>,
    /// The proposer of the current command knows these nodes to have a disk alarm.
    unhealthy: Vec<NodeId>,
    /// These queues were created, deleted or given a new placement since [`Cluster::take_changed_queues`].
    changed_queues: Vec<QueueAddress>,
}

/// How far a node can trust its copy of the catalog.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum QuorumStatus {
    /// The node may have missed any change while it was down.
    Joining,
    /// The node is up to date. A standalone broker always has this status.
    #[default]
    InQuorum,
    /// The node has no leader, or has not caught up since it had none, so the others may be making changes without it.
    CutOff,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    /// The cluster's id is random. It is `None` until the node belongs to a cluster.
    pub id: Option<u64>,
    pub members: BTreeMap<NodeId, Member>,
    pub removed: Vec<ReplicaId>,
    /// This rises when a member is added, removed or restarted, when its replica id or state changes, and with the
    /// feature level.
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
            rebalance: Rebalance::default(),
            groups_revision: 0,
            placements: SharedMap::default(),
            reachable: vec![own.node()],
            unhealthy: Vec::new(),
            changed_queues: Vec::new(),
        }
    }

    pub fn name_of(&self, node: NodeId) -> String {
        match self.member(node).and_then(|member| member.address.rsplit_once(':')) {
            Some((host, _)) => format!("shardmq-{node}@{host}"),
            None => format!("shardmq-{node}"),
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

    /// Whether the node should get clients, leaders and new queues.
    pub fn is_active(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| member.state == MemberState::Active)
    }

    fn is_leaving(&self, node: NodeId) -> bool {
        self.member(node).is_none_or(|member| member.state == MemberState::Leaving)
    }

    /// Whether `node` can be relied on once `stopped` is down. A drained node cannot, as it may be stopped at any
    /// moment.
    pub fn survives_stop_of(&self, node: NodeId, stopped: NodeId) -> bool {
        node != stopped && self.member(node).is_none_or(|member| member.state != MemberState::Drained)
    }

    /// Whether the nodes that satisfy `counts` are a quorum. A member that was added but never started has no vote yet.
    pub fn is_majority(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        let voters = || self.membership.members.iter().filter(|(_, member)| member.replica.is_some());
        voters().filter(|(node, _)| counts(**node)).count() > voters().count() / 2
    }

    /// Sets the nodes that are preferred when the next commands place a queue.
    pub fn set_reachable(&mut self, proposer_first: Vec<NodeId>) {
        self.reachable = proposer_first;
    }

    /// Sets the nodes that are avoided when the next commands place a queue.
    pub fn set_unhealthy(&mut self, nodes: &[NodeId]) {
        self.unhealthy = nodes.to_vec();
    }

    pub fn take_changed_queues(&mut self) -> Vec<QueueAddress> {
        mem::take(&mut self.changed_queues)
    }

    fn member_mut(&mut self, node: NodeId) -> Option<&mut Member> {
        Arc::make_mut(&mut self.membership).members.get_mut(&node)
    }
}

impl Catalog {
    /// Creates the catalog of a node that is in no cluster yet. Until it is, every new queue is placed on this node.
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

    /// Refuses an operator's request until the node has joined, because its users and policies may be stale.
    pub fn check_joined(&self) -> Result<(), Error> {
        if self.cluster.as_ref().is_some_and(|cluster| !cluster.has_joined()) {
            return Err(ErrorKind::Unavailable.because("this node has not joined its cluster; its log says why"));
        }
        Ok(())
    }

    /// Lists the queues whose files count on this node. Those of a replica that it is discarding are incomplete.
    pub fn stored_queues(&self) -> impl Iterator<Item = QueueAddress> {
        self.queue_addresses().filter(|address| self.may_store(*address))
    }

    /// Returns false for a quorum queue that has its replicas on other nodes.
    pub fn may_store(&self, address: QueueAddress) -> bool {
        let Some(cluster) = self.cluster.as_ref().filter(|_| address.is_replicated()) else { return true };
        cluster.placement(address.id()).is_none_or(|placement| cluster.may_create_replica(placement))
    }

    pub fn own_node(&self) -> NodeId {
        self.cluster.as_ref().map_or(0, |cluster| cluster.own.node())
    }
}
