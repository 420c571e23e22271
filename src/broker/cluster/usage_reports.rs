//! Tells the other nodes how many connections and channels this one has under each limit that is set.
//!
//! Only shard 0 sends and receives the counts, so that an old count cannot overtake a new one.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::peer_message::PeerMessage;
use crate::{
    catalog::{Catalog, ClusterUsage, LimitKey},
    mail::{Outbox, PeerLink, Peers, Port},
    model::{FeatureLevel, NodeId, ShardId},
};

const REPORTING_SHARD: ShardId = 0;

pub(super) struct UsageReports {
    is_reporting: bool,
    usage: Arc<ClusterUsage>,
    /// These are the last counts from the nodes that have a link with this one. None of them is 0.
    elsewhere: BTreeMap<LimitKey, BTreeMap<NodeId, u64>>,
    /// The catalog of this revision has those counts.
    quota_revision: u64,
}

impl UsageReports {
    pub(super) fn new(shard: ShardId, catalog: &Catalog) -> Self {
        Self {
            is_reporting: shard == REPORTING_SHARD,
            usage: catalog.cluster_usage().clone(),
            elsewhere: BTreeMap::new(),
            quota_revision: catalog.quota_revision,
        }
    }

    pub(super) fn is_due(&self) -> bool {
        self.usage.has_news()
    }

    pub(super) fn send_changes(&mut self, catalog: &Catalog, peers: &mut Peers, outbox: &mut Outbox) {
        let has_news = self.usage.take_news();
        if self.is_reporting {
            if mem::replace(&mut self.quota_revision, catalog.quota_revision) != catalog.quota_revision {
                for (key, by_node) in &self.elsewhere {
                    catalog.set_permits_elsewhere(key, total(by_node));
                }
            }
            let counts = counts_of(self.usage.take_unreported().into_iter(), catalog);
            if !counts.is_empty() {
                let message = PeerMessage::Usage(counts);
                for link in peers.links().copied().collect::<Vec<_>>() {
                    send(&link, &message, peers);
                }
            }
        } else if has_news {
            outbox.wake(REPORTING_SHARD);
        }
    }

    pub(super) fn link_up(&self, link: &PeerLink, catalog: &Catalog, peers: &mut Peers) {
        if self.is_reporting {
            let counts = counts_of(catalog.reported_limits(), catalog);
            if !counts.is_empty() {
                send(link, &PeerMessage::Usage(counts), peers);
            }
        }
    }

    /// The clients of a node that is out of reach must be able to connect to another.
    pub(super) fn link_down(&mut self, node: NodeId, catalog: &Catalog) {
        let counts = self.elsewhere.keys().map(|key| (key.clone(), 0)).collect();
        self.receive(node, counts, catalog);
    }

    pub(super) fn receive(&mut self, from: NodeId, counts: Vec<(LimitKey, u64)>, catalog: &Catalog) {
        for (key, count) in counts {
            let mut by_node = self.elsewhere.remove(&key).unwrap_or_default();
            by_node.insert(from, count);
            by_node.retain(|_, count| *count > 0);
            catalog.set_permits_elsewhere(&key, total(&by_node));
            if !by_node.is_empty() {
                self.elsewhere.insert(key, by_node);
            }
        }
    }
}

fn total(by_node: &BTreeMap<NodeId, u64>) -> u64 {
    by_node.values().fold(0, |sum, count| count.saturating_add(sum))
}

fn counts_of(keys: impl Iterator<Item = LimitKey>, catalog: &Catalog) -> Vec<(LimitKey, u64)> {
    keys.map(|key| (key.clone(), catalog.permits_taken(&key))).collect()
}

fn send(link: &PeerLink, message: &PeerMessage, peers: &mut Peers) {
    if link.feature_level >= FeatureLevel::SAFE_DEFAULTS {
        peers.send(link.replica.node(), Port::Shard(REPORTING_SHARD), false, message);
    }
}
