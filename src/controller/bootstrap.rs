//! Bootstraps a new cluster.
//!
//! A node with an empty folder cannot tell a first start from the loss of its disk. So a cluster is bootstrapped only
//! when every node in `--peers` has reported that it is in none.

use std::{collections::BTreeMap, time::Duration};

use super::{Controller, stored::encode_snapshot};
use crate::model::{FeatureLevel, Timestamp};

/// A node whose `--peers` name only itself may be the first member of a cluster that has grown since. It waits this
/// long for the others to connect before it bootstraps.
pub(super) const BOOTSTRAP_DELAY: Duration = Duration::from_secs(2);

impl Controller {
    /// The node that has data bootstraps the cluster, or else the one with the lowest id. The others join its Raft
    /// group.
    pub(super) fn bootstrap_if_due(&mut self, now: Timestamp) {
        self.bootstrap_after.take_if(|until| *until <= now);
        let knows_cluster = self.cluster().membership.id.is_some() || self.statuses.values().any(|it| it.is_in_cluster);
        if knows_cluster || self.bootstrap_after.is_some() {
            return;
        }
        let own = self.group.own();
        let mut members = BTreeMap::new();
        let mut level = FeatureLevel::CURRENT;
        let rank = |node, has_data: bool| (!has_data, node);
        for (&node, address) in &self.setup.addresses {
            let replica = match (self.peers.link(node), self.statuses.get(&node)) {
                _ if node == own.node() => own,
                (Some(link), Some(status)) if rank(own.node(), self.setup.has_data) < rank(node, status.has_data) => {
                    level = level.min(link.feature_level);
                    link.replica
                }
                _ => return,
            };
            members.insert(node, (address.clone(), replica));
        }
        tracing::info!(members = members.len(), feature_level = level.0, "founding a cluster");
        self.catalog.bootstrap(self.setup.cluster_id, members, level);
        self.group.bootstrap(&[own], encode_snapshot(&self.catalog), &mut self.store);
    }

    /// A node joins only once it is a voter and the voters are a majority of the members, so that no client sees a
    /// change that a minority committed.
    pub(super) fn may_join(&self) -> bool {
        let (voters, members) = (self.group.voters(), self.cluster().membership.members.values());
        voters.contains(&self.group.own()) && voters.len() > members.filter(|it| it.replica.is_some()).count() / 2
    }
}
