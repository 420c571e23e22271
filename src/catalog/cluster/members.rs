//! Cluster membership: how nodes join, drain and leave.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Cluster, GroupChange, Losses, QueuePlacement, RebalanceChange};
use crate::{
    catalog::Catalog,
    model::{Error, ErrorKind, FeatureLevel, NodeId, QueueAddress, ReplicaId},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    /// Other nodes use this address if their `--peers` do not lead to the member.
    pub address: String,
    /// This was the member's own entry in `--peers` when it last joined. Others may be unable to reach that address, so
    /// it replaces `address` only when it changes, which means that the node has moved.
    own_address: Option<String>,
    /// This is `None` until the node has first connected.
    pub replica: Option<ReplicaId>,
    pub state: MemberState,
    /// This identifies the member's process that joined last.
    pub incarnation: u64,
    /// This is the number of that process's last batch of commands. A repeated batch is ignored.
    pub last_batch: u64,
    pub(super) queues_held: u64,
    pub(super) queues_led: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberState {
    #[default]
    Active,
    /// The node stays drained until it restarts or is resumed.
    Drained,
    /// The node is drained, and stays a member only until others have replaced it in every Raft group.
    Leaving,
}

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ClusterChange {
    Add {
        node: NodeId,
        address: String,
    },
    /// `drops_queues` allows the removal to cause [`Losses`].
    Remove {
        node: NodeId,
        drops_queues: bool,
    },
    Drain(NodeId),
    Resume(NodeId),
    /// A queue's leader reports the voters of its Raft group.
    SetVoters {
        queue: u64,
        voters: Vec<ReplicaId>,
    },
    /// The node has a new replica id, which identifies its data folder.
    SetReplicaId(ReplicaId),
    /// The node has been unreachable for a while, so its transient queues are deleted.
    ExpireNode(NodeId),
    /// The leaving node is no longer in any Raft group.
    FinishRemoval(NodeId),
    /// The leader has seen that every member supports the level. It has no effect if the members have changed since.
    RaiseFeatureLevel {
        level: FeatureLevel,
        membership_revision: u64,
    },
    /// This concerns the Raft group of the quorum queue with this id.
    Group {
        queue: u64,
        change: GroupChange,
    },
    Rebalance(RebalanceChange),
}

impl Catalog {
    /// Turns this node's catalog into that of a new cluster. Each member comes with its address and its replica id.
    pub fn bootstrap(&mut self, id: u64, members: BTreeMap<NodeId, (String, ReplicaId)>, level: FeatureLevel) {
        self.set_feature_level(level);
        let Some(cluster) = &mut self.cluster else { return };
        let membership = cluster.revise();
        membership.id = Some(id);
        for (node, (address, replica)) in members {
            membership.members.insert(node, Member { address, replica: Some(replica), ..Member::default() });
        }
        for mut placement in cluster.placements().cloned().collect::<Vec<_>>() {
            cluster.adjust_load(&placement.nodes, 1);
            if placement.address.is_replicated() {
                placement.voters.push(cluster.own);
            }
            placement.initial_voters = placement.voters.clone();
            cluster.set_placement(placement);
        }
        cluster.refill_groups();
    }

    /// Makes `incarnation` the node's current process in place of `replaced`. Returns false if another has joined
    /// first.
    pub fn join(&mut self, node: NodeId, incarnation: u64, replaced: u64, own_address: &str) -> bool {
        let Some(cluster) = &mut self.cluster else { return false };
        let Some(member) = cluster.revise().members.get_mut(&node).filter(|it| it.incarnation == replaced) else {
            return false;
        };
        member.incarnation = incarnation;
        member.last_batch = 0;
        let earlier_address = member.own_address.replace(own_address.into());
        if earlier_address.is_some_and(|earlier| earlier != own_address) {
            member.address = own_address.into();
        }
        if member.state == MemberState::Drained {
            member.state = MemberState::Active;
        }
        self.delete_queues_of(node, |address| !address.is_durable());
        true
    }

    /// Returns false if the batch is from an earlier incarnation, or is a duplicate.
    pub fn begin_batch(&mut self, node: NodeId, incarnation: u64, number: u64) -> bool {
        let Some(member) = self.cluster.as_mut().and_then(|cluster| cluster.member_mut(node)) else { return false };
        if member.incarnation != incarnation || number <= member.last_batch {
            return false;
        }
        member.last_batch = number;
        true
    }

    pub(in crate::catalog) fn change_cluster(&mut self, change: &ClusterChange) -> Result<(), Error> {
        let Some(cluster) = &mut self.cluster else {
            return Err(refusal("this broker is in no cluster; start it with --node-id and --peers"));
        };
        match *change {
            ClusterChange::Add { node, ref address } => cluster.add(node, address)?,
            ClusterChange::Remove { node, drops_queues } => {
                let losses = cluster.check_removal(node)?;
                if !losses.is_empty() && !drops_queues {
                    return Err(self.refuse_removal(node, &losses));
                }
                self.begin_removal(node, &losses);
            }
            ClusterChange::Drain(node) => cluster.set_state(node, MemberState::Drained)?,
            ClusterChange::Resume(node) => cluster.set_state(node, MemberState::Active)?,
            ClusterChange::SetVoters { queue, ref voters } => {
                if let Some(placement) = cluster.placement(queue) {
                    cluster.set_placement(QueuePlacement {
                        voters: voters.clone(),
                        is_bootstrapped: true,
                        ..placement.clone()
                    });
                }
            }
            ClusterChange::SetReplicaId(replica) => cluster.set_replica_id(replica),
            ClusterChange::ExpireNode(node) => self.delete_queues_of(node, |address| !address.is_durable()),
            ClusterChange::FinishRemoval(node) => {
                let membership = cluster.revise();
                let gone = membership.members.extract_if(node..=node, |_, member| member.state == MemberState::Leaving);
                membership.removed.extend(gone.filter_map(|(_, member)| member.replica));
                if cluster.member(node).is_none() {
                    cluster.forget_in_groups(node);
                }
                self.delete_queues_of(node, |address| !address.is_replicated());
            }
            ClusterChange::RaiseFeatureLevel { level, membership_revision } => {
                if membership_revision == cluster.membership.revision && level > cluster.feature_level {
                    // The new revision wakes every shard, which then reconfigures its queues.
                    cluster.revise();
                    self.set_feature_level(level);
                }
            }
            ClusterChange::Group { queue, ref change } => {
                let is_converting = |cluster: &Cluster| {
                    let placement = cluster.placement(queue).filter(|placement| !placement.is_bootstrapped);
                    placement.and_then(|it| self.queues.get(&it.address)).is_some_and(|it| it.spec.is_converted())
                };
                let was_converting = is_converting(cluster);
                cluster.change_group(queue, change)?;
                if was_converting && !is_converting(cluster) {
                    cluster.grow_converted(queue);
                }
            }
            ClusterChange::Rebalance(change) => cluster.change_rebalance(change),
        }
        Ok(())
    }

    fn begin_removal(&mut self, node: NodeId, losses: &Losses) {
        // This comes first, so that a delayed exchange's new queue avoids the node.
        if let Some(member) = self.cluster.as_mut().and_then(|cluster| cluster.revise().members.get_mut(&node)) {
            member.state = MemberState::Leaving;
        }
        for address in &losses.only_replica {
            let _ = self.delete_queue(*address, &mut Vec::new());
        }
        let Some(cluster) = &mut self.cluster else { return };
        for address in &losses.lost_majority {
            cluster.salvage_without(address.id(), node);
        }
        cluster.refill_groups();
        self.delete_queues_of(node, |address| !address.is_replicated());
    }

    fn delete_queues_of(&mut self, node: NodeId, is_concerned: impl Fn(QueueAddress) -> bool) {
        let placements =
            self.cluster.iter().flat_map(Cluster::placements).filter(|placement| placement.nodes == [node]);
        let mut queues: Vec<_> =
            placements.map(|placement| placement.address).filter(|address| is_concerned(*address)).collect();
        queues.sort_unstable_by_key(|address| address.id());
        for address in queues {
            let _ = self.delete_queue(address, &mut Vec::new());
        }
    }
}

impl Cluster {
    /// Whether the node may still be a voter in any queue's Raft group.
    pub fn is_needed(&self, node: NodeId) -> bool {
        self.placements().any(|placement| {
            placement.voters.iter().any(|voter| voter.node() == node) || placement.group().outgoing.contains(&node)
        })
    }

    fn revise(&mut self) -> &mut super::Membership {
        let membership = Arc::make_mut(&mut self.membership);
        membership.revision += 1;
        membership
    }

    fn add(&mut self, node: NodeId, address: &str) -> Result<(), Error> {
        let mut members = self.membership.members.iter();
        match members.find(|(other, member)| **other == node || member.address == address) {
            Some((_, it)) if it.state == MemberState::Leaving => Err(refusal("that node is still being removed")),
            Some((other, member)) if *other == node && member.address == address => Ok(()),
            Some((other, member)) => Err(refusal(&format!("node {other} is a member already, at {}", member.address))),
            None => {
                self.revise().members.insert(node, Member { address: address.into(), ..Member::default() });
                Ok(())
            }
        }
    }

    fn check_removal(&self, node: NodeId) -> Result<Losses, Error> {
        self.member(node).ok_or_else(|| not_found(node))?;
        let votes_on = |member: &Member| member.replica.is_some() && member.state != MemberState::Leaving;
        let staying = self.membership.members.iter().filter(|(other, member)| **other != node && votes_on(member));
        let (present, absent): (Vec<NodeId>, _) =
            staying.map(|(id, _)| *id).partition(|id| self.reachable.contains(id));
        if present.len() <= absent.len() {
            return Err(refusal(&match absent.first() {
                None => "the last node cannot be removed".into(),
                Some(down) => format!("the others would have no majority; start or remove node {down} first"),
            }));
        }
        let losses = self.losses_without(node, |node| self.reachable.contains(&node));
        // The first release counts only classic queues, and all nodes must decide alike.
        Ok(if self.can_move_replicas() { losses } else { Losses { classic: losses.classic, ..Losses::default() } })
    }

    fn set_state(&mut self, node: NodeId, state: MemberState) -> Result<(), Error> {
        match self.revise().members.get_mut(&node).ok_or_else(|| not_found(node))? {
            Member { state: MemberState::Leaving, .. } => Err(refusal("that node is being removed")),
            member => {
                member.state = state;
                Ok(())
            }
        }
    }

    fn set_replica_id(&mut self, replica: ReplicaId) {
        let Some(member) = self.revise().members.get_mut(&replica.node()) else { return };
        let Some(earlier) = member.replica.replace(replica) else {
            self.refill_groups();
            return;
        };
        // A group whose only replica is lost must bootstrap again. That is safe only without other replicas, as a
        // learner's old messages would be mistaken for new ones.
        let orphans = self.placements().filter(|placement| earlier != replica && placement.is_only_on(earlier));
        for placement in orphans.cloned().collect::<Vec<_>>() {
            let mut placement = QueuePlacement {
                initial_voters: vec![replica],
                voters: vec![replica],
                is_bootstrapped: false,
                ..placement
            };
            if placement.group.is_some() {
                placement.group_mut().salvage = None;
            }
            self.set_placement(placement);
        }
        if earlier != replica && self.can_move_replicas() {
            self.salvage_after_loss_of(earlier);
        }
    }
}

fn refusal(why: &str) -> Error {
    ErrorKind::PreconditionFailed.because(why)
}

fn not_found(node: NodeId) -> Error {
    ErrorKind::NotFound.because(format_args!("no node {node} in this cluster"))
}
