//! What the catalog's leader sees to: members that have come, gone silent, or are leaving, and the feature level.

use std::time::Duration;

use super::{Controller, motion::CatalogEntry, upgrade::Support};
use crate::{
    catalog::{ClusterChange, Member, MemberState},
    mail::encode_to,
    model::{FeatureLevel, NodeId, Timestamp},
    replication::ElectionPriority,
};

const CHORE_PERIOD: Duration = Duration::from_millis(250);
/// After this, a silent node's exclusive and transient queues are deleted, so that its clients can declare them anew.
const ABSENCE_MAX: Duration = Duration::from_secs(5);

impl Controller {
    pub(super) fn election_priority(&self) -> ElectionPriority {
        let (own, cluster) = (self.group.own(), self.cluster());
        let rivals = self.group.voters().into_iter().filter(|voter| self.peers.reaches(*voter));
        let rank = |node: NodeId| (!cluster.is_active(node), node);
        ElectionPriority::After(rivals.filter(|rival| rank(rival.node()) < rank(own.node())).count() as u32)
    }

    pub(super) fn do_chores(&mut self, now: Timestamp) {
        let (cluster, own) = (self.cluster().clone(), self.group.own());
        for &node in
            cluster.membership.members.keys().filter(|it| **it != own.node() && self.peers.link(**it).is_none())
        {
            self.lost_at.entry(node).or_insert(now);
        }
        self.lost_at.retain(|node, _| cluster.member(*node).is_some());
        if !self.group.is_leader() {
            return self.chores_at = None;
        }
        let stays = |node, member: &Member| member.state != MemberState::Leaving || cluster.is_needed(node);
        let staying = cluster.membership.members.iter().filter(|(node, member)| stays(**node, member));
        let wanted: Vec<_> = staying.filter_map(|(_, member)| member.replica).collect();
        self.group.seek_voters(&wanted, &self.peers);

        if self.chores_at.is_some_and(|due| due > now) {
            return;
        }
        let is_heir = |it: &&_| self.group.can_hand_over_to(**it, &self.peers);
        let mut heirs =
            wanted.iter().filter(is_heir).filter(|it| cluster.is_active(it.node()) || !wanted.contains(&own));
        let heir = heirs.next().copied().filter(|_| !cluster.is_active(own.node()));
        // The level comes first, as any change of the members before it would void it.
        let mut chores = Vec::from_iter(Support { cluster: &cluster, peers: &self.peers }.raise());
        chores.extend(cluster.membership.members.iter().filter_map(|(node, it)| self.chore_for(*node, it, now)));
        let is_settled = cluster.membership.members.values().all(|member| member.state != MemberState::Leaving);
        if !chores.is_empty() || heir.is_some() || !self.lost_at.is_empty() || !is_settled {
            self.chores_at = Some(now + CHORE_PERIOD);
        } else {
            self.chores_at = None;
        }
        for chore in chores {
            let mut motion = Vec::new();
            encode_to(&mut motion, &CatalogEntry::Chore(chore));
            self.group.propose(motion);
        }
        if let Some(heir) = heir.filter(|_| !self.group.is_handing_over()) {
            self.group.hand_over_to(heir, now);
        }
    }

    fn chore_for(&self, node: NodeId, member: &Member, now: Timestamp) -> Option<ClusterChange> {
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
