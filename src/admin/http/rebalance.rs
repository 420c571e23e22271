//! Starts, stops and shows the rebalancing of quorum queues.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::{ApiResult, Call, call::done, cluster::queue_names};
use crate::{
    admin::json::joined,
    catalog::{Cluster, ClusterChange, Command, Obstacle, Planner, RebalanceChange},
    model::NodeId,
};

const OBSTACLES_SHOWN_MAX: usize = 100;

/// As in RabbitMQ, the answer does not wait for the work.
pub(super) async fn start(call: Call) -> ApiResult {
    change(&call, RebalanceChange::Start).await
}

pub(super) async fn stop(call: Call) -> ApiResult {
    change(&call, RebalanceChange::Stop).await
}

async fn change(call: &Call, change: RebalanceChange) -> ApiResult {
    if call.catalog.cluster.is_some() {
        call.change(Command::Cluster(ClusterChange::Rebalance(change))).await?;
        tracing::info!(by = ?call.user.name, ?change, "changed the rebalancing");
    }
    done()
}

/// The `healthy` nodes are reachable, and their disks work.
pub(super) fn describe(call: &Call, cluster: &Cluster, healthy: &BTreeSet<NodeId>) -> Json {
    let planner = Planner::new(&call.catalog, cluster, healthy);
    let moves = planner.moves().map(|(queue, replica_move)| {
        joined(queue_names(&call.catalog, queue.address), json!({ "from": replica_move.from, "to": replica_move.to }))
    });
    let obstacles = planner.obstacles().take(OBSTACLES_SHOWN_MAX).map(|(queue, obstacle)| {
        let reason = match obstacle {
            Obstacle::ReplicaDown => "a replica is down or unhealthy",
            Obstacle::OperatorChoice => "an operator has chosen its nodes",
        };
        joined(queue_names(&call.catalog, queue.address), json!({ "reason": reason }))
    });
    json!({
        "active": cluster.rebalance.is_active,
        "replicas_moved": cluster.rebalance.replicas_moved,
        "leaders_moved": cluster.rebalance.leaders_moved,
        "available_nodes": planner.replica_loads().into_keys().collect::<Json>(),
        "moves": moves.collect::<Json>(),
        "restricted_queues": planner.obstacles().count(),
        "restrictions": obstacles.collect::<Json>(),
    })
}
