//! The node, and its shards.

use serde_json::{Value as Json, json};

use super::{Answer, Call, figures, overview};
use crate::{admin::json::joined, catalog::Vhost};

/// They describe Erlang's machine and RabbitMQ's stores, and are 0 here.
const FOREIGN_FIGURES: [&str; 21] = [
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

pub(super) async fn list(call: Call) -> Answer {
    call.list(vec![node(&call).await]).await
}

pub(super) async fn show(call: Call) -> Answer {
    call.show(Some(node(&call).await).filter(|_| call.part("name") == Some(&call.operator.node.name)))
}

pub(super) async fn shards(call: Call) -> Answer {
    let operator = &call.operator;
    let queues = operator.queues(call.catalog.vhosts().flat_map(Vhost::queues).collect()).await;
    let (sessions, totals) = (operator.sessions().await, operator.totals().await);
    let rows = operator.shard_reports().await.into_iter().zip(&totals.by_shard).map(|(shard, flows)| {
        let own: Vec<_> = queues.iter().filter(|(queue, _)| queue.address.shard() == shard.id).collect();
        let row = json!({
            "id": shard.id,
            "cpu": operator.node.cpus[usize::from(shard.id)],
            "busy": shard.busy,
            "busy_seconds": shard.busy_time.as_secs_f64(),
            "queues": own.len(),
            "connections": sessions.iter().filter(|session| session.shard == shard.id).count(),
            "consumers": own.iter().map(|(_, queue)| u64::from(queue.consumers)).sum::<u64>(),
            "memory": own.iter().map(|(_, queue)| queue.memory).sum::<u64>(),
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

async fn node(call: &Call) -> Json {
    let (operator, node) = (&call.operator, &call.operator.node);
    let (usage, totals) = (operator.wiring.usage(), operator.totals().await);
    let syncs = operator.shards().map(|shard| operator.wiring.sync_times(shard).count()).sum();
    let own = json!({
        "name": node.name,
        "type": "disc",
        "running": true,
        "being_drained": false,
        "os_pid": std::process::id().to_string(),
        "uptime": operator.wiring.now().since(node.started_at).as_millis() as u64,
        "processors": node.cpus.len(),
        "db_dir": node.data_dir.to_string_lossy(),
        "fd_total": usage.open_files_max,
        "mem_limit": node.memory_limit,
        "mem_alarm": false,
        "mem_calculation_strategy": "rss",
        "disk_free_limit": node.disk_free_min,
        "disk_free_alarm": operator.alarm().await.is_some(),
        "auth_mechanisms": (["PLAIN", "AMQPLAIN", "EXTERNAL"].map(|name| json!({ "name": name, "description": "", "enabled": true }))),
        "contexts": overview::contexts(node),
    });
    let foreign = json!({
        "applications": [], "cluster_links": [], "config_files": [], "enabled_plugins": [], "log_files": [],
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
        ("io_sync_count", syncs),
    ];
    let levels = figures::levels(levels.into_iter().chain(FOREIGN_FIGURES.map(|name| (name, 0))));
    [foreign, levels, overview::software(), overview::churn(call, &totals.churn)].into_iter().fold(own, joined)
}
