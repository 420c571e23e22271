//! How nodes come and go.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Cluster, QueuePlacement};
use crate::{
    catalog::Catalog,
    model::{Error, ErrorKind, FeatureLevel, NodeId, QueueAddress, ReplicaId},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    /// Where other nodes find it, if their `--peers` do not lead to it.
    pub address: String,
    /// Its own entry in `--peers` when it last joined. That may be no address for others, unless it has moved there.
    own_entry: Option<String>,
    /// None until it has first been seen.
    pub replica: Option<ReplicaId>,
    pub state: MemberState,
    /// That of its process which joined last.
    pub incarnation: u64,
    /// The number of that process's last batch of commands. One that comes again is ignored.
    pub last_batch: u64,
    pub(super) queues_held: u64,
    pub(super) queues_led: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberState {
    #[default]
    Active,
    /// Until it starts again.
    Drained,
    /// Drained, and a member only until other nodes have taken its place in every group.
    Leaving,
}

/// Stored by position: add new ones at the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ClusterChange {
    Add {
        node: NodeId,
        address: String,
    },
    /// `drops_queues` allows it to take its durable classic queues with it.
    Remove {
        node: NodeId,
        drops_queues: bool,
    },
    Drain(NodeId),
    Resume(NodeId),
    /// A queue's leader reports its group.
    SetVoters {
        queue: u64,
        voters: Vec<ReplicaId>,
    },
    /// The node has this data folder now.
    SetReplicaId(ReplicaId),
    /// The node has been out of reach for a while, so its transient queues count as gone.
    ExpireNode(NodeId),
    /// The leaving node is in no group any more.
    FinishRemoval(NodeId),
    /// The leader has seen that every member supports the level. It has no effect if the members have changed since.
    RaiseFeatureLevel {
        level: FeatureLevel,
        membership_revision: u64,
    },
}

impl Catalog {
    /// Makes this node's catalog that of a new cluster. Each member comes with its address and its replica.
    pub fn bootstrap(&mut self, id: u64, members: BTreeMap<NodeId, (String, ReplicaId)>, level: FeatureLevel) {
        let Some(cluster) = &mut self.cluster else { return };
        cluster.feature_level = level;
        let membership = cluster.revise();
        membership.id = Some(id);
        for (node, (address, replica)) in members {
            membership.members.insert(node, Member { address, replica: Some(replica), ..Member::default() });
        }
        for mut placement in cluster.placements().cloned().collect::<Vec<_>>() {
            cluster.count(&placement.nodes, 1);
            placement.voters.extend(placement.address.is_replicated().then_some(cluster.own));
            placement.initial_voters = placement.voters.clone();
            cluster.set_placement(placement);
        }
        cluster.refill_groups();
    }

    /// A process takes the place of the node's run `replaced`. Returns false if another has come first.
    pub fn join(&mut self, node: NodeId, incarnation: u64, replaced: u64, own_entry: &str) -> bool {
        let Some(cluster) = &mut self.cluster else { return false };
        let Some(member) = cluster.revise().members.get_mut(&node).filter(|it| it.incarnation == replaced) else {
            return false;
        };
        (member.incarnation, member.last_batch) = (incarnation, 0);
        if member.own_entry.replace(own_entry.into()).is_some_and(|earlier| earlier != own_entry) {
            member.address = own_entry.into();
        }
        if member.state == MemberState::Drained {
            member.state = MemberState::Active;
        }
        self.delete_queues_of(node, |address| !address.is_durable());
        true
    }

    /// Returns false if the batch is of an earlier run, or has come before.
    pub fn begin_batch(&mut self, node: NodeId, incarnation: u64, number: u64) -> bool {
        let member = self.cluster.as_mut().and_then(|cluster| cluster.member_mut(node));
        member
            .filter(|it| it.incarnation == incarnation && it.last_batch < number)
            .map(|it| it.last_batch = number)
            .is_some()
    }

    pub(in crate::catalog) fn change_cluster(&mut self, change: &ClusterChange) -> Result<(), Error> {
        let Some(cluster) = &mut self.cluster else {
            return Err(refusal("this broker is in no cluster; start it with --node-id and --peers"));
        };
        match *change {
            ClusterChange::Add { node, ref address } => cluster.add(node, address)?,
            ClusterChange::Remove { node, drops_queues } => {
                cluster.dismiss(node, drops_queues)?;
                self.delete_queues_of(node, |address| !address.is_replicated());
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
            ClusterChange::SetReplicaId(replica) => cluster.meet(replica),
            ClusterChange::ExpireNode(node) => self.delete_queues_of(node, |address| !address.is_durable()),
            ClusterChange::FinishRemoval(node) => {
                let membership = cluster.revise();
                let gone = membership.members.extract_if(node..=node, |_, member| member.state == MemberState::Leaving);
                membership.removed.extend(gone.filter_map(|(_, member)| member.replica));
                self.delete_queues_of(node, |address| !address.is_replicated());
            }
            ClusterChange::RaiseFeatureLevel { level, membership_revision } => {
                if membership_revision == cluster.membership.revision && level > cluster.feature_level {
                    cluster.feature_level = level;
                    // The new revision wakes every shard, and has it review its queues.
                    cluster.revise();
                }
            }
        }
        Ok(())
    }

    fn delete_queues_of(&mut self, node: NodeId, is_concerned: impl Fn(QueueAddress) -> bool) {
        let placements =
            self.cluster.iter().flat_map(Cluster::placements).filter(|placement| placement.nodes == [node]);
        let mut queues: Vec<_> =
            placements.map(|placement| placement.address).filter(|address| is_concerned(*address)).collect();
        queues.sort_unstable_by_key(|address| address.id());
        queues.into_iter().for_each(|address| drop(self.delete_queue(address, &mut Vec::new())));
    }
}

impl Cluster {
    /// Whether a queue's group still counts on the node.
    pub fn is_needed(&self, node: NodeId) -> bool {
        self.placements().any(|placement| placement.voters.iter().any(|voter| voter.node() == node))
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

    fn dismiss(&mut self, node: NodeId, drops_queues: bool) -> Result<(), Error> {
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
        let is_lost = |placement: &&QueuePlacement| {
            placement.nodes == [node] && placement.address.is_durable() && !placement.address.is_replicated()
        };
        if let (lost @ 1.., false) = (self.placements().filter(is_lost).count(), drops_queues) {
            return Err(refusal(&format!(
                "node {node} has the only copy of durable classic queues ({lost}); move their messages and delete \
                 them, or force the removal"
            )));
        }
        self.revise().members.entry(node).and_modify(|member| member.state = MemberState::Leaving);
        self.refill_groups();
        Ok(())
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

    fn meet(&mut self, replica: ReplicaId) {
        let Some(member) = self.revise().members.get_mut(&replica.node()) else { return };
        let Some(earlier) = member.replica.replace(replica) else { return self.refill_groups() };
        // A group with no other replica can only begin again. A learner's old messages would pass for new ones.
        let orphans = self.placements().filter(|placement| earlier != replica && placement.is_only_on(earlier));
        for placement in orphans.cloned().collect::<Vec<_>>() {
            self.set_placement(QueuePlacement {
                initial_voters: vec![replica],
                voters: vec![replica],
                is_bootstrapped: false,
                ..placement
            });
        }
    }
}

fn refusal(why: &str) -> Error {
    ErrorKind::PreconditionFailed.because(why)
}

fn not_found(node: NodeId) -> Error {
    ErrorKind::NotFound.because(format_args!("no node {node} in this cluster"))
}
