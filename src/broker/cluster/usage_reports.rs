//! Tells the other nodes how many connections and channels this one has under each limit that is set.
//!
//! Only shard 0 sends and receives the counts, so that an old count cannot overtake a new one.

use std::sync::Arc;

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
}

impl UsageReports {
    pub(super) fn new(shard: ShardId, catalog: &Catalog) -> Self {
        Self { is_reporting: shard == REPORTING_SHARD, usage: catalog.cluster_usage().clone() }
    }

    pub(super) fn is_due(&self) -> bool {
        self.usage.has_news()
    }

    pub(super) fn send_changes(&self, catalog: &Catalog, peers: &mut Peers, outbox: &mut Outbox) {
        let has_news = self.usage.take_news();
        if self.is_reporting {
            let counts = counts_of(self.usage.take_unreported(), catalog);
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

    pub(super) fn link_down(&self, node: NodeId) {
        if self.is_reporting {
            self.usage.forget(node);
        }
    }

    pub(super) fn receive(&self, from: NodeId, counts: Vec<(LimitKey, u64)>) {
        for (key, count) in counts {
            self.usage.set_count(from, key, count);
        }
    }
}

fn counts_of(keys: impl Iterator<Item = LimitKey>, catalog: &Catalog) -> Vec<(LimitKey, u64)> {
    keys.map(|key| (key.clone(), catalog.permits_taken(&key))).collect()
}

fn send(link: &PeerLink, message: &PeerMessage, peers: &mut Peers) {
    if link.feature_level >= FeatureLevel::SAFE_DEFAULTS {
        peers.send(link.replica.node(), Port::Shard(REPORTING_SHARD), false, message);
    }
}
