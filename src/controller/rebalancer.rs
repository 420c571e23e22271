//! Decides when the catalog's leader plans moves of replicas, and when a rebalancing is over.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::member::cluster_of;
use crate::{
    catalog::{Catalog, ClusterChange, ClusterHealth, Planner, RebalanceChange},
    model::{NodeId, Timestamp},
    replication::RaftGroup,
};

/// Planning reads every placement, so it runs at most this often.
const PLANNING_PERIOD: Duration = Duration::from_millis(100);
/// A rebalancing that copies nothing waits this long for a group or a node, and then ends without it.
const WAIT_MAX: Duration = Duration::from_secs(30);
/// A node whose disk raised an alarm while it received a replica is left out this long. Its alarm may end as soon as it
/// has discarded that replica, and the same move would then fill the disk again.
const ALARM_PAUSE: Duration = Duration::from_secs(300);

/// A new catalog leader starts with a new one, and finds all else in the catalog.
#[derive(Default)]
pub(super) struct Rebalancer {
    last_input: Option<Input>,
    planned_at: Timestamp,
    /// The next plan waits until this index is applied. It is `None` until the last plan's changes are in the log.
    awaited_index: Option<u64>,
    due: Option<Timestamp>,
    /// The rebalancing has only waited since this time.
    waiting_since: Option<Timestamp>,
    /// Each of these nodes is left out until this time, or until an operator asks for a rebalancing again.
    left_out: BTreeMap<NodeId, Timestamp>,
    round: u64,
}

/// The plan stays the same for as long as this does.
#[derive(PartialEq)]
struct Input {
    /// These are the revisions of the rules, the membership and the quorum queues' placements.
    revisions: [u64; 3],
    round: u64,
    healthy: BTreeSet<NodeId>,
}

impl Rebalancer {
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.due
    }

    /// Returns the changes to propose at once, each as an entry of the catalog's `group`.
    pub(super) fn poll(
        &mut self,
        catalog: &Catalog,
        group: &RaftGroup,
        mut reachable: BTreeSet<NodeId>,
        health: &ClusterHealth,
        now: Timestamp,
    ) -> Vec<ClusterChange> {
        // A plan must see the last one, and those of earlier leaders, or too many moves would run at a time.
        if group.applied() < *self.awaited_index.get_or_insert(group.last_index()) {
            self.pause();
            return Vec::new();
        }
        let cluster = cluster_of(catalog);
        let round = cluster.rebalance.round;
        let revisions = [catalog.rules_revision, cluster.membership.revision, cluster.groups_revision];
        if self.round != round {
            self.round = round;
            self.waiting_since = None;
            self.left_out.clear();
        }
        self.left_out.retain(|_, until| *until > now);
        reachable.retain(|node| health.alarm_of(*node).is_none() && !self.left_out.contains_key(node));
        let input = Input { revisions, round, healthy: reachable };
        if self.last_input.as_ref() == Some(&input) && self.due.is_none_or(|due| due > now) {
            return Vec::new();
        }
        if now < self.planned_at + PLANNING_PERIOD {
            self.due = Some(self.planned_at + PLANNING_PERIOD);
            return Vec::new();
        }
        let planner = Planner::new(catalog, cluster, &input.healthy);
        let plan = planner.plan();
        for (_, replica_move) in planner.moves().filter(|(_, it)| health.alarm_of(it.to).is_some()) {
            self.left_out.insert(replica_move.to, now + ALARM_PAUSE);
        }
        self.last_input = Some(input);
        self.planned_at = now;
        let changes = plan.changes.into_iter().map(|(queue, change)| ClusterChange::Group { queue, change });
        let mut changes: Vec<_> = changes.collect();
        if !cluster.rebalance.is_active || plan.is_copying || !changes.is_empty() {
            self.waiting_since = None;
        } else if !plan.is_waiting || now.since(*self.waiting_since.get_or_insert(now)) >= WAIT_MAX {
            changes.push(ClusterChange::Rebalance(RebalanceChange::Finish { round }));
        }
        if !changes.is_empty() {
            self.awaited_index = None;
        }
        // A proposal may be dropped, for example during a leadership transfer.
        let retry_at = (!changes.is_empty()).then(|| now + PLANNING_PERIOD);
        let timeout_at = self.waiting_since.map(|since| since + WAIT_MAX);
        self.due = [retry_at, timeout_at, self.left_out.values().copied().min()].into_iter().flatten().min();
        changes
    }

    /// Call this in place of [`poll`](Self::poll) while the catalog or the nodes' health is about to change.
    pub(super) fn pause(&mut self) {
        self.last_input = None;
        self.due = None;
    }
}
