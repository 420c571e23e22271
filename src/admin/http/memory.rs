//! A node's memory, in the categories of RabbitMQ's breakdown.

use serde_json::{Value as Json, json};

use super::{ApiResult, Call};
use crate::{admin::json::joined, catalog::Vhost, model::NodeId};

/// shardmq lacks these parts or does not measure them, so they are 0.
const UNMEASURED: [&str; 23] = [
    "allocated_unused",
    "atom",
    "binary",
    "code",
    "connection_channels",
    "connection_other",
    "connection_readers",
    "connection_writers",
    "metadata_store",
    "metadata_store_ets",
    "metrics",
    "mgmt_db",
    "mnesia",
    "msg_index",
    "other_ets",
    "other_proc",
    "plugins",
    "quorum_ets",
    "quorum_queue_dlx_procs",
    "reserved_unallocated",
    "stream_queue_coordinator_procs",
    "stream_queue_procs",
    "stream_queue_replica_reader_procs",
];

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Bytes,
    Percent,
}

pub(super) async fn show(call: Call, unit: Unit) -> ApiResult {
    call.show(Some(json!({ "memory": breakdown(&call, call.named_node()?, unit).await })))
}

pub(super) async fn breakdown(call: &Call, node: NodeId, unit: Unit) -> Json {
    let queues = call.operator.queues(call.catalog.vhosts().flat_map(Vhost::all_queues).collect());
    let (reports, queues) = tokio::join!(call.operator.node_reports(), queues);
    let Some(resident) = reports.get(&node).map(|report| report.usage.memory) else { return json!("not_available") };
    let [classic, quorum] = [false, true].map(|is_quorum| {
        let own = queues.iter().filter(|queue| queue.node == node && queue.entry.spec.is_quorum() == is_quorum);
        own.map(|queue| queue.report.memory).sum::<u64>()
    });
    let other = resident.saturating_sub(classic + quorum);
    let measured = [("queue_procs", classic), ("quorum_queue_procs", quorum), ("other_system", other)];
    let parts = measured.into_iter().chain(UNMEASURED.map(|name| (name, 0)));
    match unit {
        Unit::Bytes => {
            let total = json!({ "rss": resident, "allocated": 0, "erlang": 0 });
            joined(parts.collect(), json!({ "strategy": "rss", "total": total }))
        }
        Unit::Percent => {
            // Rounding up keeps a small part from looking absent.
            let shares = parts.map(|(name, size)| (name, (size * 100).div_ceil(resident.max(1))));
            joined(shares.collect(), json!({ "total": 100 }))
        }
    }
}
