//! Finds the feature level that all members support, and refuses what needs a higher one than the cluster has.

use super::BootstrapSeed;
use crate::{
    catalog::{Catalog, Cluster, ClusterChange},
    mail::Peers,
    model::{Error, FeatureLevel, NodeId},
};

/// What one node knows of the levels that the members support. A peer reports its level only when it connects, so an
/// unreachable member holds the level back.
pub(super) struct LevelSupport<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) peers: &'a Peers,
}

impl BootstrapSeed {
    /// Adapts the seed just before the node joins, because a new node has no catalog when it reads its definitions
    /// file.
    pub(super) fn fit_to(&mut self, catalog: &Catalog) {
        if catalog.has_users() {
            self.first.clear();
        }
        for commands in [&mut self.first, &mut self.later] {
            *commands =
                commands.drain(..).map(|command| catalog.spare_existing(catalog.fit_start_up(command))).collect();
        }
    }
}

impl LevelSupport<'_> {
    /// Returns the change that the catalog's leader should propose, if the level can rise.
    pub(super) fn raise(&self) -> Option<ClusterChange> {
        let mut level = FeatureLevel::CURRENT;
        for node in self.other_members() {
            level = level.min(self.peers.link(node)?.feature_level);
        }
        let membership_revision = self.cluster.membership.revision;
        (level > self.cluster.feature_level).then_some(ClusterChange::RaiseFeatureLevel { level, membership_revision })
    }

    pub(super) fn check(&self, needed: FeatureLevel) -> Result<(), Error> {
        self.cluster.check_feature_level(needed, |node| Some(self.peers.link(node)?.feature_level))
    }

    fn other_members(&self) -> impl Iterator<Item = NodeId> {
        self.cluster.membership.members.keys().copied().filter(|node| *node != self.cluster.own.node())
    }
}
