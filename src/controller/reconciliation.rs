//! The catalog's leader reconciles the membership: it handles new, silent and leaving nodes, raises the feature
//! level, and moves replicas.

use std::time::Duration;

use super::{Controller, entry::CatalogEntry, member::cluster_of, rebalancer::Rebalancer, upgrade::LevelSupport};
use crate::{
    catalog::{ClusterChange, Member, MemberState},
    mail::encode_to,
    model::{DiskAlarm, FeatureLevel, NodeId, ReplicaId, Timestamp},
    replication::ElectionPriority,
};

const RECONCILE_PERIOD: Duration = Duration::from_millis(250);
/// After this long, a silent node's exclusive and transient queues are deleted, so that its clients can declare them
/// anew.
const ABSENCE_MAX: Duration = Duration::from_secs(5);

impl Controller {
    pub(super) fn election_priority(&self) -> ElectionPriority {
        let (own, cluster) = (self.group.own(), self.cluster());
        if self.health.must_step_down(own.node(), &self.group.voters()) {
            return ElectionPriority::None;
        }
        let voters = self.group.voters().into_iter().filter(|voter| self.peers.reaches(*voter));
        let rank = |node: NodeId| (self.health.rank(node), !cluster.is_active(node), node);
        ElectionPriority::After(voters.filter(|voter| rank(voter.node()) < rank(own.node())).count() as u32)
    }

    pub(super) fn reconcile(&mut self, now: Timestamp) {
        let (cluster, own) = (self.cluster().clone(), self.group.own());
        for &node in
            cluster.membership.members.keys().filter(|it| **it != own.node() && self.peers.link(**it).is_none())
        {
            self.lost_at.entry(node).or_insert(now);
        }
        self.lost_at.retain(|node, _| cluster.member(*node).is_some());
        if !self.group.is_leader() {
            self.reconcile_at = None;
            self.rebalancer = Rebalancer::default();
            return;
        }
        let stays = |node, member: &Member| member.state != MemberState::Leaving || cluster.is_needed(node);
        let staying = cluster.membership.members.iter().filter(|(node, member)| stays(**node, member));
        let wanted: Vec<_> = staying.filter_map(|(_, member)| member.replica).collect();
        self.group.reconcile_voters(&wanted, &self.peers);
        self.move_replicas(now);

        if self.reconcile_at.is_some_and(|due| due > now) {
            return;
        }
        let can_take_over = |it: &&_| self.group.can_transfer_to(**it, &self.peers);
        let transferees =
            wanted.iter().filter(can_take_over).filter(|it| cluster.is_active(it.node()) || !wanted.contains(&own));
        let is_low_on_space = self.health.own_alarm().is_some_and(DiskAlarm::allows_writes);
        let transferee = transferees.copied().min_by_key(|it| self.health.rank(it.node())).filter(|it| {
            if cluster.is_active(own.node()) {
                is_low_on_space && self.health.alarm_of(it.node()).is_none()
            } else {
                self.health.can_write(it.node())
            }
        });
        // The level is raised first, because an earlier change of the membership would invalidate that entry.
        let mut changes = Vec::from_iter(LevelSupport { cluster: &cluster, peers: &self.peers }.raise());
        changes.extend(cluster.membership.members.iter().filter_map(|(node, it)| self.change_for(*node, it, now)));
        let is_settled = cluster.membership.members.values().all(|member| member.state != MemberState::Leaving);
        if !changes.is_empty() || transferee.is_some() || !self.lost_at.is_empty() || !is_settled {
            self.reconcile_at = Some(now + RECONCILE_PERIOD);
        } else {
            self.reconcile_at = None;
        }
        for change in changes {
            self.propose_change(change);
        }
        if let Some(transferee) = transferee.filter(|_| !self.group.is_transferring()) {
            self.group.transfer_leadership(transferee, now);
        }
    }

    fn move_replicas(&mut self, now: Timestamp) {
        // A link that breaks for a moment should cancel no move.
        let is_any_in_doubt = self.lost_at.values().any(|since| now.since(*since) < ABSENCE_MAX);
        if !self.cluster().can_move_replicas() || is_any_in_doubt {
            return self.rebalancer.pause();
        }
        let (own, cluster) = (self.group.own(), cluster_of(&self.catalog));
        let replicas = cluster.membership.members.values().filter_map(|member| member.replica);
        let reachable = replicas.filter(|it| *it == own || self.peers.reaches(*it)).map(ReplicaId::node);
        for change in self.rebalancer.poll(&self.catalog, &self.group, reachable.collect(), &self.health, now) {
            self.propose_change(change);
        }
    }

    fn propose_change(&mut self, change: ClusterChange) {
        let mut entry = Vec::new();
        encode_to(&mut entry, &CatalogEntry::Reconcile(change));
        self.group.propose(entry);
    }

    fn change_for(&self, node: NodeId, member: &Member, now: Timestamp) -> Option<ClusterChange> {
        let cluster = self.cluster();
        let has_transient_queues =
            || cluster.placements().any(|placement| placement.nodes == [node] && !placement.address.is_durable());
        let is_in_group = || self.group.members().iter().any(|member| member.node() == node);
        if member.state == MemberState::Leaving && !is_in_group() && !cluster.is_needed(node) {
            // A later leader waits only for the leases of members.
            let may_have_lease = cluster.feature_level >= FeatureLevel::SAFE_DEFAULTS
                && member.replica.is_some_and(|replica| self.leases.may_be_held_by(replica, &self.group));
            (!may_have_lease).then_some(ClusterChange::FinishRemoval(node))
        } else if let Some(link) = self.peers.link(node) {
            (member.replica != Some(link.replica)).then_some(ClusterChange::SetReplicaId(link.replica))
        } else {
            let is_absent = self.lost_at.get(&node).is_some_and(|since| now.since(*since) >= ABSENCE_MAX);
            (is_absent && has_transient_queues()).then_some(ClusterChange::ExpireNode(node))
        }
    }
}
