//! Shows the nodes, and this node's shards.

use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, figures, memory, overview};
use crate::{
    admin::{json::joined, operator::NodeReport},
    catalog::Vhost,
    model::NodeId,
};

/// These fields describe the Erlang VM and RabbitMQ's stores, and are 0 here.
const RABBITMQ_ONLY_FIELDS: [&str; 21] = [
    "context_switches",
    "gc_bytes_reclaimed",
    "gc_num",
    "io_read_avg_time",
    "io_read_bytes",
    "io_read_count",
    "io_reopen_count",
    "io_seek_avg_time",
    "io_seek_count",
    "io_sync_avg_time",
    "io_write_avg_time",
    "io_write_bytes",
    "io_write_count",
    "mnesia_disk_tx_count",
    "mnesia_ram_tx_count",
    "msg_store_read_count",
    "msg_store_write_count",
    "proc_used",
    "queue_index_read_count",
    "queue_index_write_count",
    "sockets_used",
];

/// shardmq does the work of these plugins of RabbitMQ. Tools look here before they use one.
const BUILT_IN_PLUGINS: [&str; 6] = [
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    "rabbitmq_event_exchange",
    "rabbitmq_management",
    "rabbitmq_prometheus",
];

pub(super) async fn list(call: Call) -> ApiResult {
    let (reports, drivers) = tokio::join!(call.operator.node_reports(), call.operator.io_drivers());
    let nodes = call.operator.members().into_iter().map(|id| node(&call, id, reports.get(&id), drivers.get(&id)));
    call.list(nodes.collect()).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    let id = call.named_node()?;
    let (reports, drivers) = tokio::join!(call.operator.node_reports(), call.operator.io_drivers());
    let mut row = node(&call, id, reports.get(&id), drivers.get(&id));
    if call.flag("memory") {
        row["memory"] = memory::breakdown(&call, id, memory::Unit::Bytes).await;
    }
    call.show(Some(row))
}

pub(super) async fn shards(call: Call) -> ApiResult {
    let operator = &call.operator;
    let queues = operator.own_queues(call.catalog.vhosts().flat_map(Vhost::queues).collect()).await;
    let (connections, totals) = (operator.own_connections().await, operator.own_totals().await);
    let rows = operator.shard_reports().await.into_iter().zip(&totals.by_shard).map(|(shard, flows)| {
        let own: Vec<_> = queues.iter().filter(|queue| queue.shard == Some(shard.id)).collect();
        let row = json!({
            "id": shard.id,
            "cpu": operator.node.cpus[usize::from(shard.id)],
            "busy": shard.busy,
            "busy_seconds": shard.busy_time.as_secs_f64(),
            "queues": own.len(),
            "connections": connections.iter().filter(|connection| connection.shard == shard.id).count(),
            "consumers": own.iter().map(|queue| u64::from(queue.report.consumers)).sum::<u64>(),
            "memory": own.iter().map(|queue| queue.report.memory).sum::<u64>(),
            "message_stats": figures::flows(figures::OF_CLIENTS, flows),
            "batches": shard.load.batch_sizes.count(),
            "batched_messages": shard.load.batch_sizes.sum,
            "cross_shard_messages": shard.load.from_other_shards,
            "syncs": shard.sync_times.count(),
            "sync_seconds": shard.sync_times.sum as f64 / 1e6,
        });
        joined(row, figures::depths(own))
    });
    call.list(rows.collect()).await
}

impl Call {
    /// Returns the node that the path names.
    pub(super) fn named_node(&self) -> Result<NodeId, ApiError> {
        let mut members = self.operator.members().into_iter();
        members.find(|id| self.part("name") == Some(&self.operator.name_of(*id))).ok_or_else(ApiError::not_found)
    }
}

/// As in RabbitMQ, a node that does not answer has no figures.
fn node(call: &Call, id: NodeId, report: Option<&NodeReport>, io_driver: Option<&String>) -> Json {
    let name = call.operator.name_of(id);
    let identity = json!({
        "name": name,
        "type": "disc",
        "running": report.is_some(),
        "being_drained": call.catalog.cluster.as_ref().is_some_and(|cluster| !cluster.is_active(id)),
    });
    let Some(node @ NodeReport { usage, .. }) = report else { return identity };
    let own = json!({
        "os_pid": node.process.to_string(),
        "uptime": node.uptime.as_millis() as u64,
        "processors": node.shard_count,
        "io_driver": io_driver,
        "db_dir": node.data_dir,
        "fd_total": usage.open_files_max,
        "mem_limit": node.memory_limit,
        "mem_alarm": false,
        "mem_calculation_strategy": "rss",
        "disk_free_limit": node.disk_free_min,
        "disk_free_alarm": node.has_alarm,
        "auth_mechanisms": (["PLAIN", "AMQPLAIN", "EXTERNAL"].map(|name| json!({ "name": name, "description": "", "enabled": true }))),
        "enabled_plugins": BUILT_IN_PLUGINS,
        "contexts": overview::contexts(&name, &node.http_addresses),
    });
    let rabbitmq_only = json!({
        "applications": [], "cluster_links": [], "config_files": [], "log_files": [],
        "partitions": [], "net_ticktime": 0, "proc_total": 0, "run_queue": 0, "sockets_total": 0,
        "ra_open_file_metrics": { "ra_log_segment_writer": 0, "ra_log_wal": 0 },
        "metrics_gc_queue_length": {
            "channel_closed": 0, "channel_consumer_deleted": 0, "connection_closed": 0, "consumer_deleted": 0,
            "exchange_deleted": 0, "node_node_deleted": 0, "queue_deleted": 0, "vhost_deleted": 0,
        },
    });
    let levels = [
        ("mem_used", usage.memory),
        ("fd_used", usage.open_files),
        ("disk_free", usage.disk_free),
        ("io_sync_count", node.syncs),
    ];
    let levels = figures::levels(levels.into_iter().chain(RABBITMQ_ONLY_FIELDS.map(|name| (name, 0))));
    [own, rabbitmq_only, levels, overview::software(), overview::churn(call, &node.churn)]
        .into_iter()
        .fold(identity, joined)
}
