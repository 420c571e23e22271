//! The disk alarms of this node and of those that it has links with, and what they mean for a group or a queue.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::model::{DiskAlarm, FeatureLevel, NodeId, QueueAddress, ReplicaId, Timestamp};

/// Disks that hang together raise their alarms within this time of each other, and clear them likewise. A leader waits
/// that long before it steps down, since the other voters may be no better off.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const PEER_ALARM: &str = "another node's disk is full or failing";

/// A node sends this to its peers whenever it changes. It needs [`FeatureLevel::SAFE_DEFAULTS`].
#[derive(Clone, Serialize, Deserialize)]
pub struct HealthReport {
    alarm: Option<DiskAlarm>,
    /// The node reaches these nodes, which include itself.
    reaches: Vec<NodeId>,
}

/// A standalone broker is a cluster of one here.
#[derive(Clone)]
pub struct ClusterHealth {
    own: NodeId,
    nodes: BTreeMap<NodeId, NodeHealth>,
    /// Some disk has just stopped or started to take writes.
    settles_at: Option<Timestamp>,
}

#[derive(Clone, Default)]
struct NodeHealth {
    replica: ReplicaId,
    /// Both ends of the link support this level. The own node has `None`.
    feature_level: Option<FeatureLevel>,
    alarm: Option<DiskAlarm>,
    /// This is `None` for the own node, and until a peer has sent a report.
    reaches: Option<Vec<NodeId>>,
    /// The alarm last changed at this time.
    since: Timestamp,
}

impl ClusterHealth {
    pub fn new(catalog: &Catalog) -> Self {
        let replica = catalog.cluster.as_ref().map(|cluster| cluster.own).unwrap_or_default();
        let nodes = BTreeMap::from([(replica.node(), NodeHealth { replica, ..NodeHealth::default() })]);
        Self { own: replica.node(), nodes, settles_at: None }
    }

    pub fn link_up(&mut self, replica: ReplicaId, feature_level: FeatureLevel) {
        let health = NodeHealth { replica, feature_level: Some(feature_level), ..NodeHealth::default() };
        self.nodes.insert(replica.node(), health);
    }

    /// Gives the level that another node supports, unless it is out of reach.
    pub fn supported_level(&self, node: NodeId) -> Option<FeatureLevel> {
        self.nodes.get(&node)?.feature_level
    }

    pub fn link_down(&mut self, node: NodeId) {
        self.nodes.remove(&node);
    }

    pub fn set_own_alarm(&mut self, alarm: Option<DiskAlarm>, now: Timestamp) {
        self.set_alarm(self.own, alarm, now);
    }

    pub fn set_alarm(&mut self, node: NodeId, alarm: Option<DiskAlarm>, now: Timestamp) {
        let Some(health) = self.nodes.get_mut(&node).filter(|health| health.alarm != alarm) else { return };
        if health.alarm.is_none_or(DiskAlarm::allows_writes) != alarm.is_none_or(DiskAlarm::allows_writes) {
            self.settles_at = Some(now + SETTLING_TIME);
        }
        health.alarm = alarm;
        health.since = now;
    }

    pub fn report(&self) -> HealthReport {
        HealthReport { alarm: self.own_alarm(), reaches: self.nodes.keys().copied().collect() }
    }

    pub fn receive(&mut self, node: NodeId, report: HealthReport, now: Timestamp) {
        self.set_alarm(node, report.alarm, now);
        if let Some(health) = self.nodes.get_mut(&node) {
            health.reaches = Some(report.reaches);
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.settles_at
    }

    /// Returns whether the alarms have just settled, which may change what [`Self::must_step_down`] says.
    pub fn settle(&mut self, now: Timestamp) -> bool {
        self.settles_at.take_if(|due| *due <= now).is_some()
    }

    pub fn alarm_of(&self, node: NodeId) -> Option<DiskAlarm> {
        self.nodes.get(&node)?.alarm
    }

    pub fn own_alarm(&self) -> Option<DiskAlarm> {
        self.alarm_of(self.own)
    }

    pub fn alarms(&self) -> impl Iterator<Item = (NodeId, DiskAlarm)> {
        self.nodes.iter().filter_map(|(node, health)| Some((*node, health.alarm?)))
    }

    pub fn has_any_alarm(&self) -> bool {
        self.alarms().next().is_some()
    }

    pub fn has_healthy_node(&self) -> bool {
        self.nodes.values().any(|health| health.alarm.is_none())
    }

    /// Returns when the node's last alarm ended, or `None` if it has one now.
    pub fn healthy_since(&self, node: NodeId) -> Option<Timestamp> {
        self.nodes.get(&node).filter(|health| health.alarm.is_none()).map(|health| health.since)
    }

    pub fn can_write(&self, node: NodeId) -> bool {
        self.alarm_of(node).is_none_or(DiskAlarm::allows_writes)
    }

    /// A node with a lower rank makes a better leader.
    pub fn rank(&self, node: NodeId) -> u8 {
        u8::from(self.alarm_of(node).is_some()) + u8::from(!self.can_write(node))
    }

    /// Whether the node's disk takes no writes, and the other voters can elect a leader without it.
    pub fn must_step_down(&self, node: NodeId, voters: &[ReplicaId]) -> bool {
        !self.can_write(node)
            && self.settles_at.is_none()
            && self.reachable(voters).filter(|voter| self.can_write(voter.replica.node())).count() > voters.len() / 2
    }

    /// Whether most of the voters are reachable and have no alarm.
    pub fn has_healthy_majority(&self, voters: &[ReplicaId]) -> bool {
        self.healthy(voters).count() > voters.len() / 2
    }

    /// Gives the reason for which some publishes may be blocked.
    pub fn reason(&self) -> Option<&'static str> {
        self.alarms().next().map(|(node, _)| self.own_alarm().map_or(self.reason_of(node), DiskAlarm::reason))
    }

    /// Gives the reason for which every publish is blocked, wherever it goes. Below the feature level at which leaders
    /// leave out unhealthy followers, any queue may still write to a full disk.
    pub fn blocks_all(&self, catalog: &Catalog) -> Option<&'static str> {
        if catalog.cluster.is_some() && catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS {
            return None;
        }
        self.alarms().find(|(_, alarm)| *alarm != DiskAlarm::Hung).and_then(|_| self.reason())
    }

    /// Gives the reason for which a message for these queues must wait: it would be stored on an unhealthy node.
    pub fn blocks(&self, queues: &[QueueAddress], catalog: &Catalog) -> Option<&'static str> {
        let needed = || queues.iter().find_map(|queue| self.unhealthy_node_needed_by(*queue, catalog));
        self.blocks_all(catalog).or_else(|| Some(self.reason_of(needed()?)))
    }

    fn unhealthy_node_needed_by(&self, queue: QueueAddress, catalog: &Catalog) -> Option<NodeId> {
        let placement = catalog.cluster.as_ref()?.placement(queue.id())?;
        if !placement.address.is_replicated() {
            return placement.nodes.iter().copied().find(|node| self.alarm_of(*node).is_some());
        }
        let voters = &placement.voters;
        let unhealthy = self.reachable(voters).find(|voter| voter.alarm.is_some())?;
        // Any healthy voter may be the leader, and would use the unhealthy one if it reached too few of the others.
        let has_majority = |leader: &NodeHealth| {
            let is_reached =
                |it: &&NodeHealth| leader.reaches.as_ref().is_none_or(|all| all.contains(&it.replica.node()));
            self.healthy(voters).filter(is_reached).count() > voters.len() / 2
        };
        let is_needed = !self.has_healthy_majority(voters) || !self.healthy(voters).all(has_majority);
        is_needed.then_some(unhealthy.replica.node())
    }

    fn reason_of(&self, node: NodeId) -> &'static str {
        self.own_alarm().filter(|_| node == self.own).map_or(PEER_ALARM, DiskAlarm::reason)
    }

    fn reachable(&self, voters: &[ReplicaId]) -> impl Iterator<Item = &NodeHealth> {
        voters.iter().filter_map(|voter| self.nodes.get(&voter.node()).filter(|health| health.replica == *voter))
    }

    fn healthy(&self, voters: &[ReplicaId]) -> impl Iterator<Item = &NodeHealth> {
        self.reachable(voters).filter(|voter| voter.alarm.is_none())
    }
}
