//! The node's identity, resources and alarms.

use super::{
    Call, Readings,
    page::{Labels, Page},
};
use crate::{catalog::ClusterHealth, model::LoginCounts, protocol::amqp091::COMPATIBILITY_LEVEL};

/// Every query of RabbitMQ's dashboards joins on these.
pub(super) fn add_identity(page: &mut Page, call: &Call, endpoint: &str) {
    let identity = vec![
        ("rabbitmq_cluster", call.cluster_name()),
        ("rabbitmq_node", call.operator.own_name()),
        ("rabbitmq_endpoint", endpoint.into()),
    ];
    page.series("rabbitmq_identity_info", "The node's names", [(identity, 1.0)]);
    let versions =
        vec![("rabbitmq_version", COMPATIBILITY_LEVEL.into()), ("shardmq_version", env!("CARGO_PKG_VERSION").into())];
    page.series("rabbitmq_build_info", "The version, and the RabbitMQ release that it follows", [(versions, 1.0)]);
}

pub(super) fn add_alarms(page: &mut Page, call: &Call, health: &ClusterHealth) {
    let operator = &call.operator;
    let (is_blocked, is_full) = (health.own_alarm().is_some(), !operator.handles.usage().takes_connections);
    page.figure("alarms_free_disk_space_watermark", "1 while the disk blocks publishers", is_blocked.into());
    page.figure("alarms_file_descriptor_limit", "1 while no descriptors are left for connections", is_full.into());
    let unreachable = operator.members().into_iter().filter(|node| !operator.reaches(*node)).count();
    page.figure("unreachable_cluster_peers_count", "Members that this node cannot reach", unreachable as u64);
}

pub(super) fn add_usage(page: &mut Page, readings: &Readings) {
    let usage = readings.call.operator.handles.usage();
    page.figure("process_open_fds", "Open file descriptors", usage.open_files);
    page.figure("process_resident_memory_bytes", "Resident memory", usage.memory);
    page.figure("disk_space_available_bytes", "Free space on the data folder's disk", usage.disk_free);
}

pub(super) fn add_limits(page: &mut Page, readings: &Readings) {
    let (node, handles) = (&readings.call.operator.node, &readings.call.operator.handles);
    page.figure("process_max_fds", "The limit on file descriptors", handles.usage().open_files_max);
    page.figure("resident_memory_limit_bytes", "The memory to stay within", node.memory_limit);
    page.figure(
        "disk_space_available_limit_bytes",
        "Below this free space, publishers are blocked",
        node.disk_free_min,
    );
    let uptime = handles.now().since(node.started_at).as_secs_f64();
    page.figures("erlang_uptime_seconds", "Time since the node started", [(Labels::new(), uptime)]);
}

pub(super) fn add_churn(page: &mut Page, Readings { call, totals, .. }: &Readings) {
    page.figure("connections_opened_total", "Connections accepted", totals.churn.connections_opened);
    page.figure("connections_closed_total", "Connections ended", totals.churn.connections_closed);
    page.figure("channels_opened_total", "Channels opened", totals.churn.channels_opened);
    page.figure("channels_closed_total", "Channels closed", totals.churn.channels_closed);
    page.figure("queues_declared_total", "Declarations of queues", totals.churn.queues_declared);
    page.figure("queues_created_total", "Queues created", call.catalog.queues_created);
    page.figure("queues_deleted_total", "Queues deleted", call.catalog.queues_deleted);
}

pub(super) fn add_syncs(page: &mut Page, readings: &Readings) {
    let operator = &readings.call.operator;
    let by_shard: Vec<_> = operator.shards().map(|shard| operator.handles.sync_times(shard)).collect();
    page.figure("io_sync_ops_total", "Syncs of the journals", by_shard.iter().map(|times| times.count()).sum());
    let seconds = by_shard.iter().map(|times| times.sum).sum::<u64>() as f64 / 1e6;
    page.figures("io_sync_time_seconds_total", "Time to write and sync the journals", [(Labels::new(), seconds)]);
}

pub(super) fn add_logins(page: &mut Page, readings: &Readings) {
    let mut add = |name, help, read: fn(LoginCounts) -> u64| {
        let each = readings.logins.by_protocol();
        page.figures(name, help, each.map(|(name, counts)| (vec![("protocol", name.into())], read(counts) as f64)));
    };
    add("auth_attempts_total", "Logins that were tried", LoginCounts::total);
    add("auth_attempts_succeeded_total", "Logins that were accepted", |counts| counts.succeeded);
    add("auth_attempts_failed_total", "Logins that were refused", |counts| counts.failed);
}
