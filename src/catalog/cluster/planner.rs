//! Chooses the next few moves that grow quorum queues to their size, and that even out replicas and leaders.
//!
//! Only the catalog's leader plans. It proposes each move as a command of its own, so nodes need not agree on how to
//! plan.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use super::{Cluster, GroupChange, QueuePlacement, ReplicaMove};
use crate::{
    catalog::Catalog,
    model::{NodeId, ReplicaId},
};

/// Each move copies a whole queue, so only this many run at a time.
const MOVES_MAX: usize = 4;
/// No more preferred leaders change while this many leadership transfers are outstanding.
const TRANSFERS_MAX: usize = 16;

type Loads = BTreeMap<NodeId, usize>;

pub struct Planner<'a> {
    catalog: &'a Catalog,
    cluster: &'a Cluster,
    /// These nodes are reachable, and their disks work.
    healthy: &'a BTreeSet<NodeId>,
    /// These are the quorum queues, by id.
    queues: Vec<&'a QueuePlacement>,
}

#[derive(Default)]
pub struct Plan {
    /// Each change comes with its queue's id.
    pub changes: Vec<(u64, GroupChange)>,
    /// A replica is being copied.
    pub is_copying: bool,
    /// Some group has yet to follow its placement and is able to, or a node is missing that may only be restarting.
    pub is_waiting: bool,
}

/// Why a rebalancing leaves some or all of a queue's replicas where they are.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    /// One more failure could cost the queue its majority during the move.
    ReplicaDown,
    OperatorChoice,
}

impl<'a> Planner<'a> {
    pub fn new(catalog: &'a Catalog, cluster: &'a Cluster, healthy: &'a BTreeSet<NodeId>) -> Self {
        let mut queues: Vec<_> = cluster.placements().filter(|placement| placement.address.is_replicated()).collect();
        queues.sort_unstable_by_key(|placement| placement.address.id());
        Self { catalog, cluster, healthy, queues }
    }

    pub fn plan(&self) -> Plan {
        let changes = self.queues.iter().filter_map(|queue| Some((queue.address.id(), self.end_move(queue)?)));
        let mut plan = Plan {
            changes: changes.collect(),
            is_copying: self.moves().next().is_some(),
            is_waiting: self.lacks_a_node()
                || self.queues.iter().any(|queue| self.is_settling(queue) || self.awaits_leader(queue)),
        };
        // The loads are certain only once those moves have ended.
        if plan.changes.is_empty() {
            plan.changes = self.begin_moves();
        }
        if plan.changes.is_empty() && !plan.is_copying && self.cluster.rebalance.is_active {
            plan.changes = self.move_leaders();
        }
        plan
    }

    /// Returns how many replicas each available node has, or will have once the current moves have ended.
    pub fn replica_loads(&self) -> Loads {
        self.count(self.queues.iter().flat_map(|queue| {
            let source = queue.group().current_move.and_then(|it| it.from);
            queue.wanted_nodes().filter(move |node| Some(*node) != source)
        }))
    }

    pub fn moves(&self) -> impl Iterator<Item = (&'a QueuePlacement, ReplicaMove)> {
        self.queues.iter().filter_map(|queue| Some((*queue, queue.group().current_move?)))
    }

    pub fn obstacles(&self) -> impl Iterator<Item = (&'a QueuePlacement, Obstacle)> {
        self.queues.iter().filter_map(|queue| {
            let group = queue.group();
            if !self.is_intact(queue) {
                Some((*queue, Obstacle::ReplicaDown))
            } else if !group.pinned.is_empty() || !group.excluded.is_empty() {
                Some((*queue, Obstacle::OperatorChoice))
            } else {
                None
            }
        })
    }

    fn count(&self, nodes: impl Iterator<Item = NodeId>) -> Loads {
        let mut loads: Loads = self.healthy.iter().filter(|it| self.is_available(**it)).map(|it| (*it, 0)).collect();
        for node in nodes {
            loads.entry(node).and_modify(|load| *load += 1);
        }
        loads
    }

    fn end_move(&self, queue: &QueuePlacement) -> Option<GroupChange> {
        let (target, revision) = (queue.group().current_move?.to, queue.group().revision);
        if self.is_available(target) && self.votes(target, queue) {
            Some(GroupChange::FinishMove { revision })
        } else if !self.is_available(target) || !self.is_intact(queue) {
            Some(GroupChange::CancelMove { revision })
        } else {
            None
        }
    }

    fn begin_moves(&self) -> Vec<(u64, GroupChange)> {
        let is_moving = |queue: &QueuePlacement| {
            queue.group().current_move.is_some() || (!queue.group().outgoing.is_empty() && self.is_intact(queue))
        };
        let room = MOVES_MAX.saturating_sub(self.queues.iter().filter(|queue| is_moving(queue)).count());
        let mut movable = self.queues.clone();
        movable.retain(|queue| self.is_intact(queue) && self.is_settled(queue));
        let (mut loads, mut changes) = (self.replica_loads(), Vec::new());
        while changes.len() < room
            && let Some((index, replica_move)) =
                self.next_growth(&movable, &loads).or_else(|| self.next_move(&movable, &loads))
        {
            let queue = movable.remove(index);
            loads.entry(replica_move.to).and_modify(|load| *load += 1);
            if let Some(source) = replica_move.from {
                loads.entry(source).and_modify(|load| *load -= 1);
            }
            let revision = queue.group().revision;
            changes.push((queue.address.id(), GroupChange::BeginMove { revision, replica_move }));
        }
        changes
    }

    fn next_growth(&self, movable: &[&QueuePlacement], loads: &Loads) -> Option<(usize, ReplicaMove)> {
        movable.iter().enumerate().find_map(|(index, queue)| {
            let staying = queue.nodes.iter().filter(|node| !self.cluster.is_leaving(**node)).count();
            let targets = loads.iter().filter(|(node, _)| !queue.nodes.contains(node) && queue.may_get(**node));
            let (&to, _) = targets.min_by_key(|(_, load)| **load)?;
            (staying < self.wanted_size(queue)).then_some((index, ReplicaMove { from: None, to }))
        })
    }

    fn wanted_size(&self, queue: &QueuePlacement) -> usize {
        let target = self.catalog.queue(queue.address).map_or(0, |entry| entry.target_group_size());
        usize::from(queue.size.max(target))
    }

    /// Takes a replica from the fullest node that has one to give, to the emptiest that can take it.
    fn next_move(&self, movable: &[&QueuePlacement], loads: &Loads) -> Option<(usize, ReplicaMove)> {
        if !self.cluster.rebalance.is_active {
            return None;
        }
        let mut by_load: Vec<_> = loads.iter().map(|(node, load)| (*load, *node)).collect();
        by_load.sort_unstable();
        for &(source_load, from) in by_load.iter().rev() {
            for &(_, to) in by_load.iter().take_while(|(load, _)| load + 1 < source_load) {
                let can_move = |queue: &QueuePlacement| {
                    queue.nodes.contains(&from)
                        && !queue.group().pinned.contains(&from)
                        && !queue.nodes.contains(&to)
                        && queue.may_get(to)
                };
                // Moving a follower does not interrupt the queue's clients.
                let candidates = movable.iter().enumerate().filter(|(_, queue)| can_move(queue));
                if let Some((index, _)) = candidates.min_by_key(|(_, queue)| queue.nodes[0] == from) {
                    return Some((index, ReplicaMove { from: Some(from), to }));
                }
            }
        }
        None
    }

    fn move_leaders(&self) -> Vec<(u64, GroupChange)> {
        let room = TRANSFERS_MAX.saturating_sub(self.queues.iter().filter(|queue| self.awaits_leader(queue)).count());
        let mut leaders: Vec<_> = self.queues.iter().map(|queue| queue.nodes[0]).collect();
        let mut changes = Vec::new();
        while changes.len() < room
            && let Some(chain) = self.next_chain(&leaders)
        {
            for (index, node) in chain {
                leaders[index] = node;
                changes.push((self.queues[index].address.id(), GroupChange::PreferLeader(node)));
            }
        }
        changes
    }

    /// Finds transfers that take one lead from a busy node to one that has at least two fewer. The two may share no
    /// queue, so the lead may have to pass through others. Each transfer is a queue's index and its new leader.
    fn next_chain(&self, leaders: &[NodeId]) -> Option<Vec<(usize, NodeId)>> {
        let loads = self.count(leaders.iter().copied());
        let mut transfers = BTreeMap::<NodeId, BTreeMap<NodeId, usize>>::new();
        for (index, queue) in self.queues.iter().enumerate().filter(|(_, queue)| self.has_majority(queue)) {
            for &node in queue.nodes.iter().filter(|node| self.is_available(**node) && self.votes(**node, queue)) {
                transfers.entry(leaders[index]).or_default().entry(node).or_insert(index);
            }
        }
        let mut sources: Vec<_> = loads.keys().copied().collect();
        sources.sort_by_key(|node| Reverse(loads[node]));
        sources.into_iter().find_map(|source| {
            let mut seen = BTreeSet::from([source]);
            let mut chains = VecDeque::from([(source, Vec::new())]);
            while let Some((node, chain)) = chains.pop_front() {
                if loads[&node] + 1 < loads[&source] {
                    return Some(chain);
                }
                let mut successors: Vec<_> = transfers.get(&node).into_iter().flatten().collect();
                successors.sort_by_key(|(next, _)| loads[*next]);
                for (&next, &index) in successors {
                    if seen.insert(next) {
                        chains.push_back((next, [&chain[..], &[(index, next)]].concat()));
                    }
                }
            }
            None
        })
    }

    fn lacks_a_node(&self) -> bool {
        let mut members = self.cluster.membership.members.iter();
        members
            .any(|(node, it)| it.replica.is_some() && !self.cluster.is_leaving(*node) && !self.healthy.contains(node))
    }

    fn is_available(&self, node: NodeId) -> bool {
        self.healthy.contains(&node) && self.cluster.is_active(node)
    }

    fn votes(&self, node: NodeId, queue: &QueuePlacement) -> bool {
        self.cluster.member(node).and_then(|member| member.replica).is_some_and(|it| queue.voters.contains(&it))
    }

    fn is_online(&self, voter: ReplicaId) -> bool {
        self.healthy.contains(&voter.node()) && self.cluster.is_current(voter)
    }

    fn has_majority(&self, queue: &QueuePlacement) -> bool {
        queue.voters.iter().filter(|voter| self.is_online(**voter)).count() > queue.voters.len() / 2
    }

    /// Whether the queue has a majority, and all the nodes of its placement are healthy.
    fn is_intact(&self, queue: &QueuePlacement) -> bool {
        self.has_majority(queue) && queue.nodes.iter().all(|node| self.healthy.contains(node))
    }

    /// Whether the queue's group is exactly its placement.
    fn is_settled(&self, queue: &QueuePlacement) -> bool {
        let group = queue.group();
        queue.is_bootstrapped
            && group.current_move.is_none()
            && group.outgoing.is_empty()
            && group.salvage.is_none()
            && queue.voters.len() == queue.nodes.len()
            && queue.nodes.iter().all(|node| self.votes(*node, queue))
    }

    fn is_settling(&self, queue: &QueuePlacement) -> bool {
        (self.is_intact(queue) && !self.is_settled(queue))
            || queue.group().discarding.keys().any(|node| self.healthy.contains(node))
    }

    fn awaits_leader(&self, queue: &QueuePlacement) -> bool {
        let preferred = queue.nodes[0];
        queue.group().leader != Some(preferred)
            && self.is_available(preferred)
            && self.votes(preferred, queue)
            && self.has_majority(queue)
    }
}
