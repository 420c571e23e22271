//! This node's view of its cluster, and the Raft logs of its replicas.

use super::{
    Call, Readings,
    page::{Labels, Page, queue_labels},
};
use crate::{
    admin::operator::QueueStatus,
    broker::ReplicaReport,
    catalog::{Cluster, ClusterHealth, QueueEntry},
};

pub(super) fn add_status(
    page: &mut Page,
    call: &Call,
    cluster: &Cluster,
    health: &ClusterHealth,
    queues: &[QueueStatus],
    replicas: &[(QueueEntry, ReplicaReport)],
) {
    let operator = &call.operator;
    let led = || queues.iter().filter(|queue| queue.has_leader());
    let members = || cluster.membership.members.keys().map(|node| (vec![("member", operator.name_of(*node))], *node));
    let links = members().map(|(labels, node)| (labels, operator.reaches(node).into()));
    page.series("shardmq_cluster_member_up", "1 while this node reaches the member", links);
    let alarms = members().map(|(labels, node)| (labels, health.alarm_of(node).is_some().into()));
    page.series("shardmq_cluster_member_disk_alarm", "1 while the member's disk is full, failing or hung", alarms);
    let lags = members().map(|(labels, node)| {
        let own = led().flat_map(|queue| &queue.replicas).filter(|replica| replica.node == node);
        (labels, own.filter_map(|replica| replica.lag).max().unwrap_or(0) as f64)
    });
    page.series("shardmq_cluster_member_lag_entries", "The member's greatest lag in the queues led here", lags);

    let leads_catalog = operator.handles.catalog_leader() == Some(cluster.own.node());
    let leaderless = replicas.iter().filter(|(_, replica)| replica.leader.is_none()).count();
    let short = led().filter(|queue| queue.lacks_replicas()).count();
    for (name, help, figure) in [
        ("majority", "1 while this node is in touch with a majority", operator.has_majority(cluster).into()),
        ("in_service", "1 once this node has joined, unless it is drained", call.catalog.takes_clients().into()),
        ("catalog_leader", "1 while this node leads the catalog", leads_catalog.into()),
        ("feature_level", "The formats that the cluster may write", cluster.feature_level.0 as usize),
        ("leaders", "Quorum queues that this node leads", led().count()),
        ("replicas", "Quorum queues with a replica on this node", replicas.len()),
        ("leaderless_replicas", "Replicas on this node that know of no leader", leaderless),
        ("under_replicated_queues", "Quorum queues led here with a replica missing", short),
    ] {
        page.series(&format!("shardmq_cluster_{name}"), help, [(Labels::new(), figure as f64)]);
    }
}

pub(super) fn add_raft(page: &mut Page, readings: &Readings) {
    let mut add = |name: &str, help: &str, read: fn(&ReplicaReport) -> u64| {
        let shown = readings.replicas.iter().filter(|(queue, _)| queue.spec.delayed_exchange().is_none());
        page.figures(name, help, shown.map(|(queue, replica)| (queue_labels(&queue.spec), read(replica) as f64)));
    };
    add("raft_term", "The replica's term, which each election raises", |replica| replica.term);
    add("raft_last_index", "The last entry of the replica's log", |replica| replica.raft.last_index);
    add("raft_last_written_index", "The last entry that is synced", |replica| replica.raft.last_written);
    add("raft_commit_index", "The last entry that is committed", |replica| replica.raft.committed);
    add("raft_last_applied", "The last entry that is applied", |replica| replica.applied);
    add("raft_snapshot_index", "The last entry that is trimmed from the log", |replica| replica.raft.trimmed);
}
