//! Decides whether to accept a link from a peer that has proved that it knows the cluster's secret.

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Cluster,
    model::{NodeId, ReplicaId, ShardId},
};

/// A node introduces itself with this in the handshake.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub replica: ReplicaId,
    pub incarnation: u64,
    pub shard_count: ShardId,
    pub cluster: Option<u64>,
    /// The node is in no cluster yet, and has data from running standalone.
    pub has_data: bool,
}

/// Each message is worded so that both nodes can log it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Rejection {
    #[error("duplicate node id: another running process is node {0} already; give each node its own --node-id")]
    Duplicate(NodeId),
    #[error("node {found} answers at the address of node {expected}; check --peers and --node-id")]
    WrongNode { expected: NodeId, found: NodeId },
    #[error("nodes {0} and {1} belong to different clusters; check --peers and --data-dir")]
    OtherCluster(NodeId, NodeId),
    #[error("node {0} is not a member of this cluster; `shardmq cluster add` makes it one")]
    NotAMember(NodeId),
    #[error(
        "node {0} was removed from the cluster; to come back it needs `shardmq cluster add` and an empty --data-dir"
    )]
    Removed(NodeId),
    #[error(
        "node {0} has data from running on its own, and only a cluster's first member can bring any; give it an empty \
         --data-dir or, if it was recovered to replace their cluster, give the other nodes empty ones"
    )]
    HasData(NodeId),
}

impl Hello {
    pub fn of(cluster: &Cluster, shard_count: ShardId, had_data: bool) -> Self {
        Self {
            replica: cluster.own,
            incarnation: cluster.incarnation,
            shard_count,
            cluster: cluster.membership.id,
            has_data: had_data && cluster.membership.id.is_none(),
        }
    }

    /// `is_listed` says whether this node's `--peers` name the other.
    pub fn admit(&self, other: &Self, cluster: &Cluster, is_listed: bool) -> Result<(), Rejection> {
        let (own, node) = (self.replica.node(), other.replica.node());
        match (self.cluster, other.cluster) {
            (Some(one), Some(another)) if one != another => Err(Rejection::OtherCluster(own.min(node), own.max(node))),
            _ if node == own => Err(Rejection::Duplicate(node)),
            _ if cluster.membership.removed.contains(&other.replica) => Err(Rejection::Removed(node)),
            // The peer may have been added while this node was down.
            (Some(_), Some(_)) => Ok(()),
            // The node that bootstrapped the cluster may have sent its hello before it did so.
            (Some(_), None) if cluster.member(node).is_some_and(|it| it.replica == Some(other.replica)) => Ok(()),
            (Some(_), None) if cluster.member(node).is_none() => Err(Rejection::NotAMember(node)),
            (Some(_), None) if other.has_data => Err(Rejection::HasData(node)),
            (None, None) if !is_listed => Err(Rejection::NotAMember(node)),
            (None, None) if self.has_data && other.has_data => Err(Rejection::HasData(own.max(node))),
            (None, Some(_)) if self.has_data => Err(Rejection::HasData(own)),
            _ => Ok(()),
        }
    }
}
