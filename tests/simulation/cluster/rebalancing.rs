//! An operator who grows the cluster and moves replicas, and the check that no queue loses a copy to that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use shardmq::internals::{
    catalog::{ClusterChange, Command, GroupChange, QueuePlacement, RebalanceChange},
    model::{NodeId, ReplicaId},
};

use super::{queues::Queue, story::Flaw, world::World};
use crate::machine::Choose;

const NODES_MAX: usize = 5;
const REBALANCING_TIME_MAX: Duration = Duration::from_secs(300);
pub const REPLICATED: [Queue; 4] = [Queue::Work, Queue::Backlog, Queue::Short, Queue::Dead];

#[derive(Default)]
pub struct Rebalancing {
    /// No node is wiped or replaced in this story, so only the operator may lower a queue's copies.
    keeps_copies: bool,
    flaw: Option<Flaw>,
    added: Vec<NodeId>,
    /// The operator deletes and adds the queue's replica on this node, and on no other.
    toggled: BTreeMap<Queue, NodeId>,
    groups: BTreeMap<Queue, Group>,
}

/// The most recent state that any leader of a queue has had.
#[derive(Default)]
struct Group {
    applied: u64,
    voters: BTreeSet<ReplicaId>,
    /// These voters are known to have stored the log.
    copies: BTreeSet<ReplicaId>,
}

impl Rebalancing {
    pub fn new(keeps_copies: bool, flaw: Option<Flaw>) -> Self {
        Self { keeps_copies, flaw, ..Self::default() }
    }
}

impl World {
    /// Takes one step as the operator, at any node.
    pub(super) fn operate(&mut self) {
        let (ids, queue) = (self.ids(), self.random.one_of(&REPLICATED));
        let (id, other) = (self.random.one_of(&ids), self.random.one_of(&ids));
        let Some(rebalancing) = &mut self.rebalancing else { return };
        match self.random.one_of(&[0, 0, 1, 1, 1, 2, 3, 3, 3]) {
            0 if ids.len() < NODES_MAX && self.leaving.is_none() => {
                let node = ids[ids.len() - 1] + 1;
                rebalancing.added.push(node);
                self.ledger.coverage.count("node added");
                self.install(node);
                self.start(node);
                self.add_nodes(id);
            }
            2 => self.change(id, ClusterChange::Rebalance(RebalanceChange::Stop)),
            3 if rebalancing.keeps_copies => {
                let node = *rebalancing.toggled.entry(queue).or_insert(other);
                let has_it = self.placement(id, queue).is_some_and(|placement| placement.nodes.contains(&node));
                let change = if has_it { GroupChange::DeleteReplica(node) } else { GroupChange::AddReplica(node) };
                self.change_group(id, queue, change);
            }
            _ => {
                if rebalancing.flaw == Some(Flaw::EarlyRemoval) {
                    self.change_group(id, queue, GroupChange::DeleteReplica(other));
                }
                self.add_nodes(id);
                self.change(id, ClusterChange::Rebalance(RebalanceChange::Start));
            }
        }
    }

    /// An operator asks again until it has happened.
    pub(super) fn add_nodes(&mut self, through: NodeId) {
        for node in self.rebalancing.as_ref().map(|it| it.added.clone()).unwrap_or_default() {
            self.change(through, ClusterChange::Add { node, address: format!("node{node}:1") });
        }
    }

    pub(super) fn change(&mut self, through: NodeId, change: ClusterChange) {
        trace!("{} node {through} is asked for {change:?}", self.now.0);
        if let Some(node) = self.node(through) {
            node.administer(Command::Cluster(change));
        }
    }

    pub(super) fn change_group(&mut self, through: NodeId, queue: Queue, change: GroupChange) {
        if let Some(placement) = self.placement(through, queue) {
            self.change(through, ClusterChange::Group { queue: placement.address.id(), change });
        }
    }

    pub(super) fn placement(&mut self, id: NodeId, queue: Queue) -> Option<QueuePlacement> {
        let (node, address) = self.find(id, queue)?;
        node.cluster().placement(address.id()).cloned()
    }

    /// Call it after each step of a node. A voter that has stored the log keeps it for as long as it votes, and a
    /// group never has fewer voters than the operator has asked for.
    pub(super) fn check_copies(&mut self, id: NodeId, thread: usize) {
        // A node's first threads are its shards.
        let is_shard = self.node(id).is_some_and(|node| thread < node.shards.len());
        let Some(mut rebalancing) = self.rebalancing.take_if(|_| is_shard) else { return };
        if self.node(id).is_some_and(|node| node.cluster().placements().any(|it| it.is_discarded_by(id))) {
            self.network.lose_overtaken(id);
        }
        for queue in REPLICATED {
            let found = self.find(id, queue).filter(|(_, address)| usize::from(address.shard()) == thread);
            let Some((node, address)) = found else { continue };
            let (own, report) =
                (node.cluster().own, node.shards[usize::from(address.shard())].shard.report_replica(address));
            let group = rebalancing.groups.entry(queue).or_default();
            let has_log = report.as_ref().is_some_and(|report| report.applied > 0);
            require!(has_log || !group.copies.contains(&own), Lost, "node {id} votes on {queue:?} without its copy");
            let Some(report) = report.filter(|it| !it.members.is_empty() && it.applied >= group.applied) else {
                continue;
            };
            let voters = report.members.iter().filter(|member| member.is_voter);
            let earlier = std::mem::replace(&mut group.voters, voters.clone().map(|it| it.replica).collect());
            group.applied = report.applied;
            group.copies.retain(|copy| group.voters.contains(copy));
            group.copies.extend(voters.filter(|it| it.is_online && it.replica != own).map(|it| it.replica));
            for newcomer in group.voters.difference(&earlier).filter(|_| !earlier.is_empty()) {
                self.ledger.coverage.count("voter added");
                group.copies.insert(*newcomer);
            }
            let least = self.group_size - usize::from(rebalancing.toggled.contains_key(&queue));
            let count = group.voters.len();
            require!(count >= least || !rebalancing.keeps_copies, Lost, "{queue:?} is down to {count} voters");
        }
        self.rebalancing = Some(rebalancing);
    }

    /// Once all is mended, gives back the replicas that the operator has deleted, and evens out the cluster.
    pub(super) fn finish_rebalancing(&mut self) {
        let Some(toggled) = self.rebalancing.as_ref().map(|it| it.toggled.clone()) else { return };
        let id = self.ids()[0];
        for (&queue, &node) in &toggled {
            self.wait_for("a replica is not added", |world| {
                world.change_group(id, queue, GroupChange::AddReplica(node));
                world.wait(Duration::from_secs(2));
                world.placement(id, queue).is_some_and(|it| it.voters.iter().any(|voter| voter.node() == node))
            });
        }
        self.rebalance(id);
        let rebalance = self.node(id).unwrap().cluster().rebalance;
        self.ledger.coverage.count_if(rebalance.replicas_moved > 0, "replica moved");
        self.ledger.coverage.count_if(rebalance.leaders_moved > 0, "leader moved");
        if toggled.is_empty() {
            self.check_replicas_are_even(id);
        }
        for queue in REPLICATED {
            let (preferred, leader) = (self.placement(id, queue).unwrap().nodes[0], self.leader_of(queue));
            require!(leader == Some(preferred), Stuck, "{queue:?} is led by {leader:?}, not by {preferred}");
        }
    }

    pub(super) fn rebalance(&mut self, id: NodeId) {
        let round = self.node(id).unwrap().cluster().rebalance.round;
        self.change(id, ClusterChange::Rebalance(RebalanceChange::Start));
        self.wait_for("the rebalancing does not end", |world| {
            let rebalance = world.node(id).unwrap().cluster().rebalance;
            rebalance.round > round && !rebalance.is_active
        });
        self.wait(Duration::from_secs(1));
    }

    pub(super) fn wait_for(&mut self, complaint: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now + REBALANCING_TIME_MAX;
        while !is_done(self) {
            require!(self.now < deadline, Stuck, "{complaint}");
            self.wait(Duration::from_millis(500));
        }
    }

    pub(super) fn check_replicas_are_even(&mut self, id: NodeId) {
        let ids = self.ids();
        let placements = self.node(id).unwrap().cluster().placements().filter(|it| it.address.is_replicated());
        let voters: Vec<_> = placements.flat_map(|it| &it.voters).map(|voter| voter.node()).collect();
        let loads: Vec<_> = ids.iter().map(|id| voters.iter().filter(|node| *node == id).count()).collect();
        let spread = loads.iter().max().unwrap() - loads.iter().min().unwrap();
        require!(spread <= 1, Stuck, "the nodes have {loads:?} replicas after a rebalancing");
    }

    /// A node keeps nothing of a queue that has moved away from it.
    pub(super) fn check_given_up_replicas_are_gone(&mut self) {
        for id in self.ids() {
            let files = self.hosts[&id].machine.disk.sizes();
            for queue in REPLICATED {
                let placement = self.placement(id, queue).unwrap();
                let (group, address) = (placement.group(), placement.address);
                let is_settled =
                    group.current_move.is_none() && group.outgoing.is_empty() && group.discarding.is_empty();
                require!(is_settled, Stuck, "a move of {queue:?} does not end");
                if placement.nodes.contains(&id) {
                    continue;
                }
                let shard = &mut self.node(id).unwrap().shards[usize::from(address.shard())].shard;
                let is_in_memory = shard.report_replica(address).is_some() || shard.report_queue(address).is_some();
                let is_on_disk = files.keys().any(|path| path.starts_with(&format!("segments/{}-", address.id())));
                require!(!is_in_memory && !is_on_disk, Leftover, "node {id} still has a part of {queue:?}");
            }
        }
    }
}
