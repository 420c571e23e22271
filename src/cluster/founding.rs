//! Forms a cluster, once.
//!
//! A node with an empty folder cannot tell a first start from the loss of its disk. So a cluster is founded only when
//! every node in `--peers` has said that it is in none.

use std::collections::BTreeMap;

use super::{Council, stored::encode_image};

impl Council {
    /// The founder is the node that has data, or else the one with the lowest id. The others join its group.
    pub(super) fn found_if_due(&mut self) {
        if self.cluster().roll.id.is_some() {
            return;
        }
        let (own, mut members) = (self.group.own(), BTreeMap::new());
        let rank = |node, has_data: bool| (!has_data, node);
        for (&node, address) in &self.setup.addresses {
            let replica = match (self.peers.link(node), self.statuses.get(&node)) {
                _ if node == own.node() => own,
                (Some(link), Some(status))
                    if !status.is_in_cluster && rank(own.node(), self.setup.has_data) < rank(node, status.has_data) =>
                {
                    link.replica
                }
                _ => return,
            };
            members.insert(node, (address.clone(), replica));
        }
        tracing::info!(members = members.len(), "founding a cluster");
        self.catalog.found(self.setup.cluster_id, members);
        self.group.found(&[own], encode_image(&self.catalog), &mut self.store);
    }

    /// Not before it votes in a group that is a majority of the cluster, so that no client sees a change made by less.
    pub(super) fn may_join(&self) -> bool {
        let (voters, members) = (self.group.voters(), self.cluster().roll.members.values());
        voters.contains(&self.group.own()) && voters.len() > members.filter(|it| it.replica.is_some()).count() / 2
    }
}
