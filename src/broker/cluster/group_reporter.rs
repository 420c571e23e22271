//! Tells the catalog what it needs to know of a queue's Raft group.

use crate::{
    catalog::{Cluster, ClusterChange, Command, GroupChange, GroupReport, LogEnd, QueuePlacement, Salvage},
    mail::Outbox,
    replication::RaftGroup,
};

#[derive(Default)]
pub(super) struct GroupReporter {
    /// The replica has reported in this term, and the queue's placement has not changed since.
    reported_in: Option<u64>,
}

impl GroupReporter {
    pub(super) fn placement_changed(&mut self) {
        self.reported_in = None;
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

    /// Answers a salvage that waits for this replica.
    pub(super) fn report_log_end(&mut self, group: &RaftGroup, placement: &QueuePlacement, outbox: &mut Outbox) {
        let node = group.own().node();
        if let Some(Salvage::Comparing(log_ends)) = &placement.group().salvage
            && log_ends.get(&node) == Some(&None)
            && self.reported_in.is_none()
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
        || state.outgoing.iter().any(|node| members.iter().all(|member| member.node() != *node))
        || (cluster.rebalance.is_active && state.leader != Some(group.own().node()))
        || (state.term != group.term() && must_change())
}
