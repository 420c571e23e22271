//! Tells the other nodes how many connections, channels and message bytes this one has under each limit that is set,
//! and how much it has published under each rate.
//!
//! Only shard 0 sends and receives the counts, so that an old count cannot overtake a new one.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use super::peer_message::PeerMessage;
use crate::{
    catalog::{Catalog, ClusterUsage, LimitKey},
    mail::{Outbox, PeerLink, Peers, Port},
    model::{FeatureLevel, NodeId, ShardId, Timestamp},
};

const REPORTING_SHARD: ShardId = 0;
/// A quota's count changes with every batch of publishes, so it is sent at most this often.
const QUOTA_PERIOD: Duration = Duration::from_millis(10);

pub(super) struct UsageReports {
    is_reporting: bool,
    usage: Arc<ClusterUsage>,
    /// These are the last counts from the nodes that have a link with this one. None of them is 0.
    elsewhere: BTreeMap<LimitKey, BTreeMap<NodeId, u64>>,
    /// The catalog of this revision has those counts.
    quota_revision: u64,
    /// These quotas have changed, and are sent at `quotas_due_at`.
    changed_quotas: BTreeSet<LimitKey>,
    quotas_due_at: Timestamp,
}

impl UsageReports {
    pub(super) fn new(shard: ShardId, catalog: &Catalog) -> Self {
        Self {
            is_reporting: shard == REPORTING_SHARD,
            usage: catalog.cluster_usage().clone(),
            elsewhere: BTreeMap::new(),
            quota_revision: catalog.quota_revision,
            changed_quotas: BTreeSet::new(),
            quotas_due_at: Timestamp::default(),
        }
    }

    pub(super) fn is_due(&self) -> bool {
        self.usage.has_news()
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        (!self.changed_quotas.is_empty()).then_some(self.quotas_due_at)
    }

    pub(super) fn send_changes(&mut self, catalog: &Catalog, peers: &mut Peers, outbox: &mut Outbox, now: Timestamp) {
        let has_news = self.usage.take_news();
        if self.is_reporting {
            if mem::replace(&mut self.quota_revision, catalog.quota_revision) != catalog.quota_revision {
                for (key, by_node) in &self.elsewhere {
                    catalog.set_permits_elsewhere(key, total(by_node));
                }
            }
            let mut changed = self.usage.take_unreported();
            self.changed_quotas.extend(changed.extract_if(.., |(limit, _)| limit.is_quota()));
            if self.deadline().is_some_and(|due| due <= now) {
                changed.append(&mut self.changed_quotas);
                self.quotas_due_at = now + QUOTA_PERIOD;
            }
            let counts = counts_of(changed.into_iter(), catalog);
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
            let counts = counts_of(catalog.reported_limits().filter(|(limit, _)| !limit.is_rate()), catalog);
            if !counts.is_empty() {
                send(link, &PeerMessage::Usage(counts), peers);
            }
        }
    }

    /// The clients of a node that is out of reach must be able to connect to another.
    pub(super) fn link_down(&mut self, node: NodeId, catalog: &Catalog) {
        for key in Vec::from_iter(self.elsewhere.keys().cloned()) {
            self.set_permits(key, node, 0, catalog);
        }
    }

    pub(super) fn receive(&mut self, from: NodeId, counts: Vec<(LimitKey, u64)>, catalog: &Catalog, now: Timestamp) {
        for (key, count) in counts {
            if key.0.is_rate() {
                catalog.charge_from_elsewhere(&key, count, now);
            } else {
                self.set_permits(key, from, count, catalog);
            }
        }
    }

    fn set_permits(&mut self, key: LimitKey, node: NodeId, count: u64, catalog: &Catalog) {
        let mut by_node = self.elsewhere.remove(&key).unwrap_or_default();
        by_node.insert(node, count);
        by_node.retain(|_, count| *count > 0);
        catalog.set_permits_elsewhere(&key, total(&by_node));
        if !by_node.is_empty() {
            self.elsewhere.insert(key, by_node);
        }
    }
}

fn total(by_node: &BTreeMap<NodeId, u64>) -> u64 {
    by_node.values().fold(0, |sum, count| count.saturating_add(sum))
}

fn counts_of(keys: impl Iterator<Item = LimitKey>, catalog: &Catalog) -> Vec<(LimitKey, u64)> {
    keys.map(|key| (key.clone(), catalog.take_count_to_report(&key))).collect()
}

fn send(link: &PeerLink, message: &PeerMessage, peers: &mut Peers) {
    if link.feature_level >= FeatureLevel::SAFE_DEFAULTS {
        peers.send(link.replica.node(), Port::Shard(REPORTING_SHARD), false, message);
    }
}
