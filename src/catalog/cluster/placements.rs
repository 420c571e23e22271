//! Queue placement: chooses the nodes that host each queue.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Cluster, GroupState, MemberState};
use crate::{
    amqp::Value,
    catalog::QueueSpec,
    model::{NodeId, QueueAddress, ReplicaId, ShardId},
};

const GROUP_SIZE: i64 = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct QueuePlacement {
    /// This address is valid only on this node.
    pub address: QueueAddress,
    /// This hash of the queue's name is the same on every node, so each can work out the queue's shard on any other.
    pub key: u64,
    /// These nodes should host the queue, and the first is its preferred leader. A classic queue has one.
    pub nodes: Vec<NodeId>,
    /// The queue should have this many replicas.
    pub(super) size: u8,
    /// A replicated queue's log begins with these voters. They are sorted.
    pub initial_voters: Vec<ReplicaId>,
    /// A replicated queue's leader last reported these voters. They are sorted.
    pub voters: Vec<ReplicaId>,
    /// The queue's Raft group has had a leader. From then on, a voter without a log may have lost it.
    pub is_bootstrapped: bool,
    /// The first release has no such field, so a snapshot stores it apart.
    #[serde(skip)]
    pub(super) group: Option<Arc<GroupState>>,
}

pub fn shard_for(key: u64, shard_count: ShardId) -> ShardId {
    (key % u64::from(shard_count)) as ShardId
}

fn group_size(spec: &QueueSpec) -> u8 {
    let asked = spec.arguments.as_table().get("x-quorum-initial-group-size").and_then(Value::as_integer);
    asked.unwrap_or(GROUP_SIZE).clamp(1, 255) as u8
}

impl QueuePlacement {
    /// Whether this replica is the queue's only voter, and no other replica is planned.
    pub fn is_only_on(&self, replica: ReplicaId) -> bool {
        self.voters == [replica] && self.holders() == [replica.node()]
    }
}

impl Cluster {
    pub fn placement(&self, queue: u64) -> Option<&QueuePlacement> {
        self.placements.get(&queue).map(Arc::as_ref)
    }

    /// The order is arbitrary.
    pub fn placements(&self) -> impl Iterator<Item = &QueuePlacement> {
        self.placements.values().map(Arc::as_ref)
    }

    /// Returns the replicas that the queue's Raft group should consist of.
    pub fn wanted_voters(&self, placement: &QueuePlacement) -> Vec<ReplicaId> {
        placement.wanted_nodes().filter_map(|node| self.member(node)?.replica).collect()
    }

    /// Places the queue, and returns its address on this node. A queue from a snapshot keeps the placement that it has.
    pub(in crate::catalog) fn place(&mut self, id: u64, spec: &QueueSpec) -> QueueAddress {
        let mut placement = self.placement(id).cloned().unwrap_or_else(|| self.choose_placement(id, spec));
        placement.address = spec.address(shard_for(placement.key, self.shard_count), id);
        if placement.address.stores(false) || placement.nodes != [self.own.node()] {
            placement.address = placement.address.relayed();
        }
        let address = placement.address;
        self.set_placement(placement);
        address
    }

    /// Makes a classic queue's node the only voter of a new Raft group, and returns the queue's new address.
    pub(in crate::catalog) fn place_converted(&mut self, id: u64, spec: &QueueSpec) -> QueueAddress {
        if let Some(mut placement) = self.placement(id).cloned() {
            placement.size = group_size(spec);
            placement.voters = self.wanted_voters(&placement);
            placement.initial_voters = placement.voters.clone();
            self.set_placement(placement);
        }
        self.place(id, spec)
    }

    /// Gives a converted queue its other replicas. Its leader stays where its clients are.
    pub(super) fn grow_converted(&mut self, id: u64) {
        let Some(placement) = self.placement(id).cloned() else { return };
        let mut nodes = placement.nodes.clone();
        self.add_replicas(&mut nodes, placement.size, &self.healthy_nodes(), |node| placement.may_get(node));
        self.reassign(placement, nodes, None);
    }

    pub(in crate::catalog) fn unplace(&mut self, address: QueueAddress) {
        if let Some(placement) = self.placements.remove(&address.id()) {
            self.adjust_load(&placement.nodes, -1);
            self.changed_queues.push(address);
            self.groups_revision += u64::from(address.is_replicated());
        }
    }

    pub(super) fn set_placement(&mut self, placement: QueuePlacement) {
        self.changed_queues.push(placement.address);
        self.groups_revision += u64::from(placement.address.is_replicated());
        self.placements.insert(placement.address.id(), Arc::new(placement));
    }

    /// Returns copies of the quorum queues' placements, in the same order on every node.
    pub(super) fn replicated_placements(&self, is_wanted: impl Fn(&QueuePlacement) -> bool) -> Vec<QueuePlacement> {
        let placements =
            self.placements().filter(|placement| placement.address.is_replicated() && is_wanted(placement));
        let mut placements: Vec<_> = placements.cloned().collect();
        placements.sort_unstable_by_key(|placement| placement.address.id());
        placements
    }

    pub(super) fn refill_groups(&mut self) {
        for placement in self.replicated_placements(|_| true) {
            self.refill_group(placement.address.id());
        }
    }

    /// Replaces the nodes that are leaving, and adds replicas if the queue has too few. When its nodes change, the one
    /// that leads the fewest queues becomes its preferred leader.
    pub(super) fn refill_group(&mut self, queue: u64) {
        let Some(mut placement) = self.placement(queue).cloned() else { return };
        let mut nodes = placement.nodes.clone();
        nodes.retain(|node| !self.is_leaving(*node));
        self.add_replicas(&mut nodes, placement.size, &[], |node| placement.may_get(node));
        if nodes.is_empty() {
            // An operator's choice must not keep the last replica on a node that is leaving.
            self.add_replicas(&mut nodes, 1, &[], |node| !placement.is_discarded_by(node));
        }
        if nodes == placement.nodes || nodes.is_empty() {
            if placement.group().current_move.is_some_and(|it| self.is_leaving(it.to)) {
                self.cancel_move(placement);
            }
            return;
        }
        self.adjust_load(&placement.nodes, -1);
        let load = |position: &usize| self.member(nodes[*position]).map(|member| member.queues_led);
        let least_busy = (0..nodes.len()).min_by_key(load).unwrap_or_default();
        nodes.swap(0, least_busy);
        self.adjust_load(&nodes, 1);
        let before = placement.wanted_nodes().collect();
        placement.nodes = nodes;
        if self.can_move_replicas() {
            placement.revise_group(before, None);
        }
        self.set_placement(placement);
    }

    fn choose_placement(&mut self, id: u64, spec: &QueueSpec) -> QueuePlacement {
        let (arguments, address) = (spec.arguments.as_table(), spec.address(0, id));
        let size = if address.stores(false) { group_size(spec) } else { 1 };
        let asks_for_here = ["x-queue-leader-locator", "x-queue-master-locator"]
            .into_iter()
            .any(|name| arguments.get(name) == Some(Value::text("client-local")));
        let proposer = self.reachable[0];
        let candidates = self.reachable.iter().copied().filter(|node| self.is_active(*node));
        let least_busy =
            candidates.min_by_key(|node| (self.unhealthy.contains(node), self.member(*node).map(|it| it.queues_led)));
        // A queue that is deleted with its client should not depend on a second node.
        let stays = spec.owner.is_some() || spec.auto_delete || asks_for_here;
        // A replicated queue can be led from any node, so it never starts on an unhealthy one.
        let stays = stays && !(address.stores(false) && self.unhealthy.contains(&proposer));
        let mut nodes = vec![least_busy.filter(|_| !stays).unwrap_or(proposer)];
        self.add_replicas(&mut nodes, size, &self.healthy_nodes(), |_| true);
        self.adjust_load(&nodes, 1);

        let key = xxh3_64_with_seed(spec.name.as_bytes(), xxh3_64(spec.vhost.as_bytes()));
        let mut placement = QueuePlacement {
            address,
            key,
            nodes,
            size,
            initial_voters: Vec::new(),
            voters: Vec::new(),
            is_bootstrapped: false,
            group: None,
        };
        if address.stores(false) {
            placement.voters = self.wanted_voters(&placement);
            placement.voters.sort_unstable();
            placement.initial_voters = placement.voters.clone();
        }
        placement
    }

    /// Returns the nodes that the proposer of the current change reaches, and that have no disk alarm.
    fn healthy_nodes(&self) -> Vec<NodeId> {
        self.reachable.iter().copied().filter(|node| !self.unhealthy.contains(node)).collect()
    }

    /// Adds eligible nodes up to `size`. It prefers the `healthy` ones, and then those with the fewest queues.
    fn add_replicas(
        &self,
        nodes: &mut Vec<NodeId>,
        size: u8,
        healthy: &[NodeId],
        is_eligible: impl Fn(NodeId) -> bool,
    ) {
        let members = self.membership.members.iter().filter(|(node, _)| is_eligible(**node));
        let mut others: Vec<_> = members
            .filter(|(node, it)| !nodes.contains(node) && it.replica.is_some() && it.state != MemberState::Leaving)
            .collect();
        others.sort_by_key(|(node, member)| (!healthy.contains(node), member.queues_held));
        nodes.extend(others.into_iter().map(|(node, _)| *node).take(usize::from(size).saturating_sub(nodes.len())));
    }

    pub(super) fn adjust_load(&mut self, nodes: &[NodeId], change: i64) {
        for (position, node) in nodes.iter().enumerate() {
            if let Some(member) = self.member_mut(*node) {
                member.queues_held = member.queues_held.saturating_add_signed(change);
                member.queues_led = member.queues_led.saturating_add_signed(if position == 0 { change } else { 0 });
            }
        }
    }
}
