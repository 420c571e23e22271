//! Decides whether a peer that has proved the secret may have a link.

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Cluster,
    model::{NodeId, ReplicaId, ShardId},
};

/// What a node says of itself.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub replica: ReplicaId,
    pub run: u64,
    pub shard_count: ShardId,
    pub cluster: Option<u64>,
    /// It is in no cluster yet, and has data from running on its own.
    pub has_data: bool,
}

/// Each reads the same at both ends.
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
         --data-dir"
    )]
    HasData(NodeId),
}

impl Hello {
    pub fn of(cluster: &Cluster, shard_count: ShardId, had_data: bool) -> Self {
        let (replica, run, cluster) = (cluster.own, cluster.incarnation, cluster.membership.id);
        Self { replica, run, shard_count, cluster, has_data: had_data && cluster.is_none() }
    }

    /// `is_listed` says whether this node's `--peers` name the other.
    pub fn admit(&self, other: &Self, cluster: &Cluster, is_listed: bool) -> Result<(), Rejection> {
        let (own, node) = (self.replica.node(), other.replica.node());
        match (self.cluster, other.cluster) {
            (Some(one), Some(another)) if one != another => Err(Rejection::OtherCluster(own.min(node), own.max(node))),
            _ if node == own => Err(Rejection::Duplicate(node)),
            _ if cluster.membership.removed.contains(&other.replica) => Err(Rejection::Removed(node)),
            // It may have been added while this node was away.
            (Some(_), Some(_)) => Ok(()),
            // The founder may have said hello before it founded.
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
