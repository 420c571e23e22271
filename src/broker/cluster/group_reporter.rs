//! Tells the catalog what it needs to know of a queue's Raft group.

use crate::{
    catalog::{Cluster, ClusterChange, Command, GroupChange, GroupReport, LogEnd, QueuePlacement, Salvage},
    mail::Outbox,
    model::ReplicaId,
    replication::RaftGroup,
};

#[derive(Default)]
pub(super) struct GroupReporter {
    /// The replica has reported in this term, and the queue's placement has not changed since.
    reported_in: Option<u64>,
    barrier: Option<Barrier>,
}

/// An empty entry that follows the removal of a member. A replica stores the commit index with it, so once it is
/// committed, a majority knows of the removal for good. Until then they could still need the removed member's vote.
struct Barrier {
    term: u64,
    index: u64,
    members: Vec<ReplicaId>,
}

impl GroupReporter {
    pub(super) fn placement_changed(&mut self) {
        self.reported_in = None;
        self.barrier = None;
    }

    /// Proposes the [`Barrier`] that a leader needs before it reports that a member has gone.
    pub(super) fn prepare_report(&mut self, group: &mut RaftGroup, placement: &QueuePlacement) {
        if !has_lost_member(group, placement) || group.is_changing_members() || self.barrier_of(group).is_some() {
            return;
        }
        let is_proposed = group.propose(Vec::new());
        if is_proposed {
            self.barrier =
                Some(Barrier { term: group.term(), index: group.last_index(), members: group.members().to_vec() });
        }
    }

    fn barrier_of(&self, group: &RaftGroup) -> Option<u64> {
        let barrier = self.barrier.as_ref()?;
        (barrier.term == group.term() && barrier.members[..] == group.members()[..]).then_some(barrier.index)
    }

    /// Call this on a leader that has applied the entries of all earlier leaders.
    pub(super) fn report_members(
        &mut self,
        group: &RaftGroup,
        placement: &QueuePlacement,
        cluster: &Cluster,
        outbox: &mut Outbox,
    ) {
        if self.reported_in == Some(group.term()) {
            return;
        }
        // A group changes no members before its first report.
        let needs_barrier = placement.is_bootstrapped && has_lost_member(group, placement);
        if needs_barrier && self.barrier_of(group).is_none_or(|index| index > group.applied()) {
            return;
        }
        let (queue, voters) = (placement.address.id(), group.voters());
        let are_voters_new = !placement.is_bootstrapped || placement.voters[..] != voters[..];
        if !cluster.can_move_replicas() {
            if are_voters_new {
                self.send(group, ClusterChange::SetVoters { queue, voters: voters.to_vec() }, outbox);
            }
        } else if !group.is_changing_members() && (are_voters_new || is_report_awaited(group, placement, cluster)) {
            let report = GroupReport {
                leader: group.own().node(),
                term: group.term(),
                revision: placement.group().revision,
                voters: voters.to_vec(),
                members: group.members().to_vec(),
            };
            self.send(group, ClusterChange::Group { queue, change: GroupChange::Report(report) }, outbox);
        }
    }

    /// Answers a salvage that waits for this replica, once a power cut could not shorten its log.
    pub(super) fn report_log_end(&mut self, group: &RaftGroup, placement: &QueuePlacement, outbox: &mut Outbox) {
        let node = group.own().node();
        if let Some(Salvage::Comparing(log_ends)) = &placement.group().salvage
            && log_ends.get(&node) == Some(&None)
            && self.reported_in.is_none()
            && !group.is_syncing()
        {
            let change = GroupChange::ReportLogEnd(node, LogEnd { term: group.last_term(), index: group.last_index() });
            self.send(group, ClusterChange::Group { queue: placement.address.id(), change }, outbox);
        }
    }

    fn send(&mut self, group: &RaftGroup, change: ClusterChange, outbox: &mut Outbox) {
        self.reported_in = Some(group.term());
        outbox.change_catalog(Command::Cluster(change), None);
    }
}

/// Whether the catalog has yet to learn that the group is without a node which it no longer wants.
fn has_lost_member(group: &RaftGroup, placement: &QueuePlacement) -> bool {
    placement.group().outgoing.iter().any(|node| group.members().iter().all(|member| member.node() != *node))
}

/// Most elections are not reported, because a failed node may have led thousands of queues. The placement must have
/// the group's voters.
fn is_report_awaited(group: &RaftGroup, placement: &QueuePlacement, cluster: &Cluster) -> bool {
    let (state, members) = (placement.group(), group.members());
    let must_change = || {
        let is_voter =
            |node| cluster.member(node).and_then(|it| it.replica).is_none_or(|it| placement.voters.contains(&it));
        placement.wanted_nodes().count() != members.len() || !placement.wanted_nodes().all(is_voter)
    };
    state.salvage.is_some()
        || has_lost_member(group, placement)
        || (cluster.rebalance.is_active && state.leader != Some(group.own().node()))
        || (state.term != group.term() && must_change())
}
