//! How a quorum queue gains, loses and moves replicas, from [`FeatureLevel::SAFE_DEFAULTS`] on.
//!
//! A replica is given up in three steps. The catalog takes its node out of the placement, the queue's leader reports
//! that the Raft group no longer has it, and the node reports that it has discarded all its data. Only then may the
//! node get a new replica of that queue, because the new one has the same id and the same file names.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Cluster, LogEnd, MemberState, QueuePlacement, Salvage};
use crate::model::{Error, ErrorKind, FeatureLevel, NodeId, ReplicaId};

static UNCHANGED: GroupState = GroupState {
    revision: 0,
    term: 0,
    leader: None,
    current_move: None,
    outgoing: Vec::new(),
    discarding: BTreeMap::new(),
    pinned: Vec::new(),
    excluded: Vec::new(),
    salvage: None,
};

/// Fields are stored by position: never reorder or change one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GroupState {
    /// This rises whenever the queue is wanted on other nodes.
    pub revision: u64,
    /// This is the term of the last leader that has reported. A leader changes its group only once it sees its own term
    /// here, which proves that its catalog has all that earlier leaders have reported.
    pub term: u64,
    /// This is the last leader that has reported since a rebalancing began.
    pub leader: Option<NodeId>,
    pub current_move: Option<ReplicaMove>,
    /// The queue is no longer wanted on these nodes, but they may still be in its Raft group.
    pub outgoing: Vec<NodeId>,
    /// These nodes must discard their replicas. Each comes with the revision at which that was decided.
    pub discarding: BTreeMap<NodeId, u64>,
    /// An operator has added the replicas on these nodes, so no rebalancing moves them.
    pub pinned: Vec<NodeId>,
    /// An operator has deleted the replicas on these nodes, so only an operator puts one there again.
    pub excluded: Vec<NodeId>,
    pub salvage: Option<Salvage>,
}

/// The target joins the Raft group, and takes its place in the placement once it is a voter.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ReplicaMove {
    /// This is `None` if the queue grows.
    pub from: Option<NodeId>,
    pub to: NodeId,
}

/// A queue's leader reports this while no change of its group is under way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GroupReport {
    pub leader: NodeId,
    pub term: u64,
    /// The leader has seen this revision, and will never act on an earlier one.
    pub revision: u64,
    /// The voters are sorted.
    pub voters: Vec<ReplicaId>,
    /// These are the voters and the learners.
    pub members: Vec<ReplicaId>,
}

/// A change with a `revision` has no effect at any other. Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum GroupChange {
    Report(GroupReport),
    /// The node has nothing left of its replica.
    Discarded {
        node: NodeId,
        revision: u64,
    },
    /// A replica answers a [`Salvage`].
    ReportLogEnd(NodeId, LogEnd),
    /// An operator adds a replica.
    AddReplica(NodeId),
    /// An operator deletes a replica.
    DeleteReplica(NodeId),
    BeginMove {
        revision: u64,
        replica_move: ReplicaMove,
    },
    FinishMove {
        revision: u64,
    },
    CancelMove {
        revision: u64,
    },
    PreferLeader(NodeId),
}

impl GroupChange {
    /// Whether a shard sends this to say what has happened. It sends it only once, so it must not be dropped.
    pub fn is_report(&self) -> bool {
        matches!(self, Self::Report(_) | Self::Discarded { .. } | Self::ReportLogEnd(..))
    }
}

impl QueuePlacement {
    pub fn group(&self) -> &GroupState {
        self.group.as_deref().unwrap_or(&UNCHANGED)
    }

    pub(super) fn group_mut(&mut self) -> &mut GroupState {
        Arc::make_mut(self.group.get_or_insert_default())
    }

    /// Lists the nodes of the placement, and then the target of a move.
    pub fn wanted_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().copied().chain(self.group().current_move.map(|it| it.to))
    }

    /// Lists the nodes that may be in the queue's Raft group, each once.
    pub fn holders(&self) -> Vec<NodeId> {
        let mut holders: Vec<_> = self.wanted_nodes().collect();
        for node in self.voters.iter().map(|voter| voter.node()).chain(self.group().outgoing.iter().copied()) {
            if !holders.contains(&node) && !self.is_discarded_by(node) {
                holders.push(node);
            }
        }
        holders
    }

    /// Whatever such a node still has of the queue is incomplete, and must not be used.
    pub fn is_discarded_by(&self, node: NodeId) -> bool {
        self.group().discarding.contains_key(&node)
    }

    /// Whether the broker may choose the node for a new replica.
    pub(super) fn may_get(&self, node: NodeId) -> bool {
        !self.is_discarded_by(node) && !self.group().excluded.contains(&node)
    }

    /// Sets the move, and notes which of the nodes that were wanted `before` are no longer.
    pub(super) fn revise_group(&mut self, before: Vec<NodeId>, current_move: Option<ReplicaMove>) {
        self.group_mut().current_move = current_move;
        let wanted: Vec<_> = self.wanted_nodes().collect();
        let group = self.group_mut();
        group.revision += 1;
        group.outgoing.extend(before);
        group.outgoing.retain(|node| !wanted.contains(node));
    }

    pub(super) fn order_discard(&mut self, node: NodeId) {
        // The node's next replica must not take itself for one that the group began with.
        self.initial_voters.clear();
        let group = self.group_mut();
        group.outgoing.retain(|other| *other != node);
        group.discarding.insert(node, group.revision);
    }
}

impl Cluster {
    pub fn can_move_replicas(&self) -> bool {
        self.feature_level >= FeatureLevel::SAFE_DEFAULTS
    }

    /// Whether a message from a peer may create this node's replica.
    pub fn may_create_replica(&self, placement: &QueuePlacement) -> bool {
        placement.address.is_replicated()
            && (!self.can_move_replicas() || placement.holders().contains(&self.own.node()))
    }

    /// A change for a queue that has been deleted has no effect.
    pub(super) fn change_group(&mut self, queue: u64, change: &GroupChange) -> Result<(), Error> {
        let Some(mut placement) = self.placement(queue).filter(|it| it.address.is_replicated()).cloned() else {
            return Ok(());
        };
        let current = placement.group().revision;
        match *change {
            GroupChange::Report(ref report) => self.take_report(placement, report),
            GroupChange::Discarded { node, revision } => {
                if placement.group().discarding.get(&node) == Some(&revision) {
                    placement.group_mut().discarding.remove(&node);
                    let awaits_a_node = placement.nodes.iter().any(|other| self.is_leaving(*other));
                    self.set_placement(placement);
                    if awaits_a_node {
                        self.refill_group(queue);
                    }
                }
            }
            GroupChange::ReportLogEnd(node, end) => self.take_log_end(placement, node, end),
            GroupChange::AddReplica(node) => self.add_replica(placement, node)?,
            GroupChange::DeleteReplica(node) => self.delete_replica(placement, node)?,
            GroupChange::BeginMove { revision, replica_move } if revision == current => {
                if self.is_active(replica_move.to) && placement.may_get(replica_move.to) {
                    let nodes = placement.nodes.clone();
                    self.reassign(placement, nodes, Some(replica_move));
                }
            }
            GroupChange::FinishMove { revision } if revision == current => self.finish_move(placement),
            GroupChange::CancelMove { revision } if revision == current => self.cancel_move(placement),
            GroupChange::BeginMove { .. } | GroupChange::FinishMove { .. } | GroupChange::CancelMove { .. } => {}
            GroupChange::PreferLeader(node) => self.prefer_leader(placement, node),
        }
        Ok(())
    }

    fn take_report(&mut self, mut placement: QueuePlacement, report: &GroupReport) {
        let group = placement.group();
        let is_alone = report.members.len() == 1;
        let is_current = match group.salvage {
            // A sole voter that has lost its log counts its terms anew, and has no rival.
            None => report.term >= group.term || (is_alone && placement.voters == report.voters),
            Some(Salvage::From(survivor)) => is_alone && report.leader == survivor,
            Some(Salvage::Comparing(_)) => false,
        };
        if !is_current || !placement.holders().contains(&report.leader) {
            return;
        }
        if report.revision == group.revision {
            for node in group.outgoing.clone() {
                if report.members.iter().all(|member| member.node() != node) {
                    placement.order_discard(node);
                }
            }
        }
        placement.voters = report.voters.clone();
        placement.is_bootstrapped = true;
        let group = placement.group_mut();
        group.term = report.term;
        group.leader = Some(report.leader);
        group.salvage = None;
        self.set_placement(placement);
    }

    fn add_replica(&mut self, mut placement: QueuePlacement, node: NodeId) -> Result<(), Error> {
        if self.member(node).is_none_or(|member| member.replica.is_none() || member.state == MemberState::Leaving) {
            return Err(ErrorKind::Unavailable.because(format_args!("node {node} has not joined, or is leaving")));
        }
        if placement.is_discarded_by(node) {
            let cause = format_args!("node {node} is still discarding an earlier replica; try again");
            return Err(ErrorKind::Unavailable.because(cause));
        }
        let mut nodes = placement.nodes.clone();
        if !nodes.contains(&node) {
            nodes.push(node);
        }
        placement.size = placement.size.max(nodes.len() as u8);
        let group = placement.group_mut();
        group.excluded.retain(|other| *other != node);
        if !group.pinned.contains(&node) {
            group.pinned.push(node);
        }
        self.reassign(placement, nodes, None);
        Ok(())
    }

    fn delete_replica(&mut self, mut placement: QueuePlacement, node: NodeId) -> Result<(), Error> {
        if placement.nodes == [node] {
            return Err(ErrorKind::Unavailable.because(format_args!("node {node} has the queue's last replica")));
        }
        if !placement.wanted_nodes().any(|wanted| wanted == node) {
            return Ok(());
        }
        let nodes: Vec<_> = placement.nodes.iter().copied().filter(|other| *other != node).collect();
        if nodes != placement.nodes {
            placement.size = nodes.len() as u8;
        }
        let group = placement.group_mut();
        group.pinned.retain(|other| *other != node);
        group.excluded.push(node);
        self.reassign(placement, nodes, None);
        Ok(())
    }

    fn finish_move(&mut self, mut placement: QueuePlacement) {
        let Some(ReplicaMove { from, to }) = placement.group().current_move else { return };
        let (queue, mut nodes) = (placement.address.id(), placement.nodes.clone());
        if let Some(source) = nodes.iter_mut().find(|node| Some(**node) == from) {
            *source = to;
            self.rebalance.replicas_moved += 1;
        } else {
            nodes.push(to);
            placement.size = placement.size.max(nodes.len() as u8);
        }
        self.reassign(placement, nodes, None);
        // A leaving node stays in a placement for as long as no other can take the queue.
        self.refill_group(queue);
    }

    pub(super) fn cancel_move(&mut self, placement: QueuePlacement) {
        let nodes = placement.nodes.clone();
        self.reassign(placement, nodes, None);
    }

    fn prefer_leader(&mut self, mut placement: QueuePlacement, node: NodeId) {
        let Some(position @ 1..) = placement.nodes.iter().position(|other| *other == node) else { return };
        self.adjust_load(&placement.nodes, -1);
        placement.nodes.swap(0, position);
        self.adjust_load(&placement.nodes, 1);
        self.rebalance.leaders_moved += 1;
        self.set_placement(placement);
    }

    pub(super) fn reassign(
        &mut self,
        mut placement: QueuePlacement,
        nodes: Vec<NodeId>,
        current_move: Option<ReplicaMove>,
    ) {
        let before = placement.wanted_nodes().collect();
        self.adjust_load(&placement.nodes, -1);
        self.adjust_load(&nodes, 1);
        placement.nodes = nodes;
        placement.revise_group(before, current_move);
        self.set_placement(placement);
    }

    /// Drops all that the groups say about a removed node, because a new node may get its id.
    pub(super) fn forget_in_groups(&mut self, node: NodeId) {
        let is_named = |group: &GroupState| {
            group.discarding.contains_key(&node)
                || [&group.outgoing, &group.pinned, &group.excluded].iter().any(|nodes| nodes.contains(&node))
        };
        for mut placement in self.replicated_placements(|placement| is_named(placement.group())) {
            let group = placement.group_mut();
            group.discarding.remove(&node);
            for nodes in [&mut group.outgoing, &mut group.pinned, &mut group.excluded] {
                nodes.retain(|other| *other != node);
            }
            self.set_placement(placement);
        }
    }
}
