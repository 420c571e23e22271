//! Finds the feature level that all members support, and refuses what needs a higher one than the cluster has.

use super::BootstrapSeed;
use crate::{
    catalog::{Catalog, Cluster, ClusterChange, Command},
    mail::Peers,
    model::{Error, ErrorKind, FeatureLevel, NodeId},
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
            *commands = commands.drain(..).map(|command| catalog.fit_start_up(command)).collect();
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

    pub(super) fn check(&self, command: &Command) -> Result<(), Error> {
        check_feature_level(self.cluster, command.feature_level(), |node| Some(self.peers.link(node)?.feature_level))
    }

    fn other_members(&self) -> impl Iterator<Item = NodeId> {
        self.cluster.membership.members.keys().copied().filter(|node| *node != self.cluster.own.node())
    }
}

/// `supported_by` gives the level that another member supports, unless it is out of reach.
pub fn check_feature_level(
    cluster: &Cluster,
    needed: FeatureLevel,
    supported_by: impl Fn(NodeId) -> Option<FeatureLevel>,
) -> Result<(), Error> {
    if needed <= cluster.feature_level {
        return Ok(());
    }
    let mut reasons = Vec::new();
    for &node in cluster.membership.members.keys().filter(|node| **node != cluster.own.node()) {
        match supported_by(node) {
            None => reasons.push(format!("node {node} is out of reach")),
            Some(level) if level < needed => reasons.push(format!("node {node} runs an older release")),
            Some(_) => {}
        }
    }
    if reasons.is_empty() {
        reasons.push("it is about to rise, so try again".into());
    }
    Err(ErrorKind::PreconditionFailed.because(format_args!(
        "this needs feature level {}, and the cluster is at level {}: {}",
        needed.0,
        cluster.feature_level.0,
        reasons.join(", ")
    )))
}
