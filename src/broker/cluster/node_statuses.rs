//! What the nodes tell each other about themselves: their disk alarms, and whether they are in the catalog's quorum.

use std::{collections::BTreeSet, mem};

use super::peer_message::{NodeStatus, PeerMessage};
use crate::{
    catalog::{Catalog, ClusterHealth, HealthReport},
    controller,
    mail::{PeerLink, Peers, Port},
    model::{DiskAlarm, FeatureLevel, NodeId, ShardId, Timestamp},
};

/// This covers the own node and every node that it has a link with.
pub(super) struct NodeStatuses {
    pub(super) health: ClusterHealth,
    own: NodeId,
    /// Shard 0 speaks for the node.
    is_sender: bool,
    in_quorum: BTreeSet<NodeId>,
    has_health_changed: bool,
}

impl NodeStatuses {
    pub(super) fn new(shard: ShardId, catalog: &Catalog) -> Self {
        Self {
            health: ClusterHealth::new(catalog),
            own: catalog.own_node(),
            is_sender: shard == 0,
            in_quorum: BTreeSet::new(),
            has_health_changed: false,
        }
    }

    pub(super) fn is_in_quorum(&self, node: NodeId) -> bool {
        self.in_quorum.contains(&node)
    }

    /// Returns the health if it may have changed since the last call.
    pub(super) fn take_changed_health(&mut self) -> Option<&ClusterHealth> {
        mem::take(&mut self.has_health_changed).then_some(&self.health)
    }

    pub(super) fn set_own_alarm(&mut self, alarm: Option<DiskAlarm>, peers: &mut Peers, now: Timestamp) {
        self.health.set_own_alarm(alarm, now);
        self.announce(peers);
    }

    pub(super) fn set_own_quorum(&mut self, is_in_quorum: bool, peers: &mut Peers) {
        self.set_quorum(self.own, is_in_quorum);
        self.announce(peers);
    }

    pub(super) fn link_up(&mut self, link: PeerLink, peers: &mut Peers) {
        self.health.link_up(link.replica, link.feature_level);
        self.announce(peers);
    }

    pub(super) fn link_down(&mut self, node: NodeId, peers: &mut Peers) {
        self.health.link_down(node);
        self.in_quorum.remove(&node);
        self.announce(peers);
    }

    /// Returns whether the status has anything new for the replicas.
    pub(super) fn receive_status(&mut self, from: NodeId, status: NodeStatus, peers: &Peers, now: Timestamp) -> bool {
        let before = (self.is_in_quorum(from), self.health.alarm_of(from));
        self.set_quorum(from, status.is_in_quorum);
        if peers.link(from).is_some_and(|link| !sends_health(link)) {
            self.health.set_alarm(from, status.has_alarm.then_some(DiskAlarm::LowSpace), now);
            self.has_health_changed = true;
        }
        before != (self.is_in_quorum(from), self.health.alarm_of(from))
    }

    /// Returns whether the report has anything new for the replicas.
    pub(super) fn receive_health(&mut self, from: NodeId, report: HealthReport, now: Timestamp) -> bool {
        let before = self.health.alarm_of(from);
        self.health.receive(from, report, now);
        self.has_health_changed = true;
        before != self.health.alarm_of(from)
    }

    fn set_quorum(&mut self, node: NodeId, is_in_quorum: bool) {
        if is_in_quorum {
            self.in_quorum.insert(node);
        } else {
            self.in_quorum.remove(&node);
        }
    }

    /// Tells every shard of every peer. It also tells their controllers, since this node's own may be stuck in a sync.
    fn announce(&mut self, peers: &mut Peers) {
        self.has_health_changed = true;
        if !self.is_sender {
            return;
        }
        let alarm = self.health.own_alarm();
        for link in Vec::from_iter(peers.links().copied()) {
            let node = link.replica.node();
            let status = NodeStatus {
                has_alarm: alarm.is_some_and(|alarm| alarm != DiskAlarm::Hung),
                // An older release transfers leaderships to any node that is in quorum, healthy or not.
                is_in_quorum: self.is_in_quorum(self.own) && (sends_health(&link) || alarm.is_none()),
            };
            for shard in 0..link.shard_count {
                if sends_health(&link) {
                    peers.send(node, Port::Shard(shard), false, &PeerMessage::Health(self.health.report()));
                }
                peers.send(node, Port::Shard(shard), false, &PeerMessage::Status(status));
            }
            if sends_health(&link) {
                controller::send_health(node, self.health.report(), peers);
            }
        }
    }
}

fn sends_health(link: &PeerLink) -> bool {
    link.feature_level >= FeatureLevel::SAFE_DEFAULTS
}
