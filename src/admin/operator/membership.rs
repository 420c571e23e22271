//! What this node knows of its cluster's members, without asking them.

use super::Operator;
use crate::{
    catalog::{Catalog, Cluster, ClusterHealth, QuorumStatus},
    model::{Error, FeatureLevel, NodeId},
};

impl Operator {
    /// Refuses what needs a higher feature level than the cluster has, and names the nodes that hold the level back.
    pub(in crate::admin) fn check_feature_level(&self, catalog: &Catalog, needed: FeatureLevel) -> Result<(), Error> {
        let Some(cluster) = &catalog.cluster else { return Ok(()) };
        cluster.check_feature_level(needed, |node| self.supported_level(node))
    }

    /// Returns a node's name. All nodes agree on it, and it is unique even among nodes on one machine.
    pub(in crate::admin) fn name_of(&self, node: NodeId) -> String {
        self.handles.catalog().cluster.as_ref().map_or_else(|| self.node.name.clone(), |cluster| cluster.name_of(node))
    }

    pub(in crate::admin) fn own_name(&self) -> String {
        self.name_of(self.handles.catalog().own_node())
    }

    /// A single broker is its own only member.
    pub(in crate::admin) fn members(&self) -> Vec<NodeId> {
        let catalog = self.handles.catalog();
        catalog.cluster.as_ref().map_or(vec![0], |cluster| cluster.membership.members.keys().copied().collect())
    }

    /// Whether this node can change the catalog.
    pub(in crate::admin) fn has_majority(&self, cluster: &Cluster) -> bool {
        cluster.quorum_status() == QuorumStatus::InQuorum && cluster.is_majority(|node| self.reaches(node))
    }

    /// A node whose disk takes no writes cannot vote or store an entry, so it counts as down.
    pub(in crate::admin) fn has_majority_without(
        &self,
        cluster: &Cluster,
        health: &ClusterHealth,
        stopped: NodeId,
    ) -> bool {
        cluster
            .is_majority(|node| cluster.survives_stop_of(node, stopped) && self.reaches(node) && health.can_write(node))
    }
}
