//! What the removal of a node costs, and how a quorum queue goes on once its majority is lost for good.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Cluster, MemberState, QueuePlacement};
use crate::{
    catalog::Catalog,
    model::{Error, ErrorKind, NodeId, QueueAddress, ReplicaId},
};

/// A refusal names this many queues of each kind.
const NAMES_MAX: usize = 10;

/// The queues that a removal harms. Each list is sorted by id.
#[derive(Default)]
pub struct Losses {
    /// These durable classic queues are deleted.
    pub classic: Vec<QueueAddress>,
    /// These quorum queues are deleted, because no voter is left.
    pub only_replica: Vec<QueueAddress>,
    /// These quorum queues go on from the most complete replica that is left, which may lack the latest messages.
    pub lost_majority: Vec<QueueAddress>,
}

/// A queue that has lost its majority starts a new group from one replica. Variants are stored by position.
#[derive(Clone, Serialize, Deserialize)]
pub enum Salvage {
    /// Each remaining replica reports how far its log goes.
    Comparing(BTreeMap<NodeId, Option<LogEnd>>),
    /// This node's replica makes itself the only voter. The others are discarded, as their logs may differ from it.
    From(NodeId),
}

/// The term and the index of a log's last entry. As in an election, the greater one is the more complete.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogEnd {
    pub term: u64,
    pub index: u64,
}

impl Losses {
    pub fn is_empty(&self) -> bool {
        self.classic.is_empty() && self.only_replica.is_empty() && self.lost_majority.is_empty()
    }
}

impl Catalog {
    /// Returns the error for a removal of `node` that was not forced.
    pub fn refuse_removal(&self, node: NodeId, losses: &Losses) -> Error {
        let kinds = [
            (&losses.classic, "the only copy of durable classic queues"),
            (&losses.only_replica, "the only replica of quorum queues"),
            (&losses.lost_majority, "replicas that quorum queues need for a majority"),
        ];
        let harmed = kinds.iter().filter(|(queues, _)| !queues.is_empty());
        let held: Vec<_> = harmed.map(|(queues, what)| format!("{what} ({})", self.name_some(queues))).collect();
        let remedy = if losses.classic.is_empty() { "start the node" } else { "convert them to quorum queues" };
        let held = held.join(" and ");
        ErrorKind::PreconditionFailed.because(format_args!("node {node} has {held}; {remedy}, or force the removal"))
    }

    fn name_some(&self, queues: &[QueueAddress]) -> String {
        let specs = queues.iter().filter_map(|address| self.queue(*address)).map(|queue| &queue.spec);
        let mut names: Vec<_> = specs.take(NAMES_MAX).map(|it| format!("'{}' in '{}'", it.name, it.vhost)).collect();
        if queues.len() > NAMES_MAX {
            names.push(format!("and {} more", queues.len() - NAMES_MAX));
        }
        names.join(", ")
    }
}

impl Cluster {
    /// A node that is merely down may come back. So a replica counts as lost only if its node is down and is being
    /// removed, or has lost its disk.
    pub fn losses_without(&self, node: NodeId, is_reachable: impl Fn(NodeId) -> bool) -> Losses {
        let is_dead = |other| self.is_dead(other, node, &is_reachable);
        let remains = |voter: &ReplicaId| !is_dead(voter.node()) && self.is_current(*voter);
        let mut losses = Losses::default();
        for placement in self.placements().filter(|placement| placement.address.is_durable()) {
            if !placement.address.is_replicated() {
                if placement.nodes == [node] {
                    losses.classic.push(placement.address);
                }
            } else if placement.holders().contains(&node) {
                let voters = placement.voters.iter().filter(|voter| !placement.is_discarded_by(voter.node()));
                let remaining = voters.filter(|voter| remains(voter)).count();
                if remaining == 0 {
                    losses.only_replica.push(placement.address);
                } else if remaining <= placement.voters.len() / 2 {
                    losses.lost_majority.push(placement.address);
                }
            }
        }
        for queues in [&mut losses.classic, &mut losses.only_replica, &mut losses.lost_majority] {
            queues.sort_unstable_by_key(|address| address.id());
        }
        losses
    }

    fn is_dead(&self, node: NodeId, removed: NodeId, is_reachable: impl Fn(NodeId) -> bool) -> bool {
        self.member(node).is_none_or(|it| (node == removed || it.state == MemberState::Leaving) && !is_reachable(node))
    }

    /// Begins the salvage of a queue whose majority is lost with the node `removed`.
    pub(super) fn salvage_without(&mut self, queue: u64, removed: NodeId) {
        let Some(placement) = self.placement(queue).cloned() else { return };
        let mut survivors = placement.holders();
        survivors.retain(|node| !self.is_dead(*node, removed, |node| self.reachable.contains(&node)));
        self.begin_salvage(placement, survivors);
    }

    /// Begins the salvages that need no operator's consent, once a node has lost the data of its replica id `lost`.
    pub(super) fn salvage_after_loss_of(&mut self, lost: ReplicaId) {
        let must_salvage = |placement: &QueuePlacement| {
            let voters = &placement.voters;
            let remaining = voters.iter().filter(|voter| self.is_current(**voter)).count();
            match &placement.group().salvage {
                // The log that the node may have reported is gone.
                Some(Salvage::Comparing(log_ends)) => log_ends.contains_key(&lost.node()),
                // Half of the voters share one with every majority, so they have all that was committed. If the only
                // voter is lost, a node that was copying from it has all that is left.
                _ => voters.contains(&lost) && (2 * remaining == voters.len() || voters.len() == 1),
            }
        };
        for placement in self.replicated_placements(must_salvage) {
            let survivors = placement.holders();
            self.begin_salvage(placement, survivors);
        }
    }

    /// Whether the replica's node is a member, and still has that data folder.
    pub(super) fn is_current(&self, replica: ReplicaId) -> bool {
        self.member(replica.node()).is_some_and(|member| member.replica == Some(replica))
    }

    fn begin_salvage(&mut self, placement: QueuePlacement, survivors: Vec<NodeId>) {
        let log_ends = survivors.iter().map(|node| (*node, None)).collect();
        let mut placement = self.confine(placement, survivors);
        placement.group_mut().salvage = Some(Salvage::Comparing(log_ends));
        self.set_placement(placement);
    }

    pub(super) fn take_log_end(&mut self, mut placement: QueuePlacement, node: NodeId, end: LogEnd) {
        let voters = placement.voters.clone();
        let Some(Salvage::Comparing(log_ends)) = &mut placement.group_mut().salvage else { return };
        let Some(own_end) = log_ends.get_mut(&node) else { return };
        *own_end = Some(end);
        let is_complete = log_ends.values().all(Option::is_some);
        // A repaired voter has messages but no log, and so ties with a replica that has nothing yet.
        let rank = |(node, end): &(&NodeId, &Option<LogEnd>)| (**end, voters.iter().any(|it| it.node() == **node));
        let best = log_ends.iter().max_by_key(rank).map(|(node, _)| *node);
        let Some(survivor) = best.filter(|_| is_complete).and_then(|node| self.member(node)?.replica) else {
            return self.set_placement(placement);
        };
        let mut placement = self.confine(placement, vec![survivor.node()]);
        let queue = placement.address.id();
        placement.voters = vec![survivor];
        let group = placement.group_mut();
        group.term = 0;
        group.salvage = Some(Salvage::From(survivor.node()));
        self.set_placement(placement);
        self.refill_group(queue);
    }

    /// Places the queue on `nodes`, and has every other node discard its replica without a leader's consent.
    fn confine(&mut self, mut placement: QueuePlacement, nodes: Vec<NodeId>) -> QueuePlacement {
        let others: Vec<_> = placement.holders().into_iter().filter(|node| !nodes.contains(node)).collect();
        self.adjust_load(&placement.nodes, -1);
        self.adjust_load(&nodes, 1);
        placement.nodes = nodes;
        placement.revise_group(Vec::new(), None);
        for node in others {
            placement.order_discard(node);
        }
        placement
    }
}
