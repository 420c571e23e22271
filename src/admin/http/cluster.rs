//! Shows a cluster, and adds, removes, drains and resumes its nodes.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, call::found, queues, rebalance};
use crate::{
    admin::{
        json::{self, joined},
        operator::QueueStatus,
    },
    catalog::{Catalog, Cluster, ClusterChange, ClusterHealth, Command, Losses, Member, MemberState, Vhost},
    model::{DiskAlarm, NodeId, QueueAddress, parse_peer_address},
};

/// The list is capped, because one node that is down may leave every queue short of a replica.
const TROUBLES_SHOWN_MAX: usize = 100;

pub(super) async fn show(call: Call) -> ApiResult {
    let (cluster, operator) = (call.cluster()?, &call.operator);
    let queues = operator.queues(call.catalog.vhosts().flat_map(Vhost::all_queues).collect());
    let (queues, drivers, health) = tokio::join!(queues, operator.io_drivers(), operator.health());
    let mut troubled: Vec<_> = queues.iter().filter(|queue| !queue.is_running() || queue.lacks_replicas()).collect();
    troubled.sort_by_key(|queue| (queue.is_running(), &queue.entry.spec.vhost, &queue.entry.spec.name));
    let unavailable = troubled.partition_point(|queue| !queue.is_running());
    let shown = troubled
        .iter()
        .take(TROUBLES_SHOWN_MAX)
        .map(|queue| joined(queue_names(&call.catalog, queue.entry.address), queues::location(operator, queue)));
    let nodes = cluster.membership.members.iter().map(|(id, member)| {
        joined(node(&call, cluster, &health, (*id, member), &queues), json!({ "io_driver": drivers.get(id) }))
    });
    let is_healthy = |node: &NodeId| operator.reaches(*node) && health.alarm_of(*node).is_none();
    let healthy = cluster.membership.members.keys().copied().filter(is_healthy).collect();
    call.show(Some(json!({
        "name": call.cluster_name(),
        "node": operator.own_name(),
        "has_majority": operator.has_majority(cluster),
        "feature_level": cluster.feature_level.0,
        "nodes": nodes.collect::<Json>(),
        "unavailable_queues": unavailable,
        "under_replicated_queues": troubled.len() - unavailable,
        "troubled_queues": shown.collect::<Json>(),
        "rebalance": rebalance::describe(&call, cluster, &healthy),
    })))
}

pub(super) async fn add(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Body {
        address: String,
    }
    let (node, Body { address }) = (call.node_id()?, json::read(call.fields()?)?);
    json::short(&address)?;
    let address = parse_peer_address(&address)
        .map_err(|why| ApiError::bad_request(format_args!("address is '{address}': {why}")))?;
    change(&call, ClusterChange::Add { node, address }, call.cluster()?.member(node).is_some()).await
}

pub(super) async fn remove(call: Call) -> ApiResult {
    let (node, drops_queues) = (call.node_id()?, call.flag("force"));
    let losses = call.losses_without(node)?;
    if !call.cluster()?.can_move_replicas() && !losses.only_replica.is_empty() {
        // At this level the removal itself would wait for those queues for ever.
        if !drops_queues {
            return Err(call.catalog.refuse_removal(node, &losses).into());
        }
        let removal = Command::Cluster(ClusterChange::Remove { node, drops_queues });
        let deletions = losses.only_replica.into_iter().map(Command::DeleteQueue);
        let answer = call.change(Command::All(deletions.chain([removal]).collect())).await?;
        tracing::info!(by = ?call.user.name, node, "began to remove a node, and deleted the queues that only it had");
        return Ok(answer);
    }
    change(&call, ClusterChange::Remove { node, drops_queues }, true).await
}

/// Lists the queues that only a forced removal may harm.
pub(super) async fn preview_removal(call: Call) -> ApiResult {
    let losses = call.losses_without(call.node_id()?)?;
    let list = |queues: &[QueueAddress]| queues.iter().map(|it| queue_names(&call.catalog, *it)).collect::<Json>();
    found(json!({
        "classic_queues": list(&losses.classic),
        "only_replicas": list(&losses.only_replica),
        "lost_majorities": list(&losses.lost_majority),
    }))
}

pub(super) fn queue_names(catalog: &Catalog, address: QueueAddress) -> Json {
    let spec = catalog.queue(address).map(|queue| &queue.spec);
    json!({ "vhost": spec.map(|it| it.vhost.to_string()), "name": spec.map(|it| it.name.to_string()) })
}

pub(super) async fn drain(call: Call) -> ApiResult {
    change(&call, ClusterChange::Drain(call.node_id()?), true).await
}

pub(super) async fn resume(call: Call) -> ApiResult {
    change(&call, ClusterChange::Resume(call.node_id()?), true).await
}

impl Call {
    fn cluster(&self) -> Result<&Cluster, ApiError> {
        let reason = "this broker is in no cluster; start it with --node-id and --peers";
        self.catalog.cluster.as_ref().ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "not_found", reason))
    }

    fn losses_without(&self, node: NodeId) -> Result<Losses, ApiError> {
        let cluster = self.cluster()?;
        if cluster.member(node).is_none() {
            let reason = format_args!("no node {node} in this cluster");
            return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", reason));
        }
        let mut losses = cluster.losses_without(node, |node| self.operator.reaches(node));
        if !cluster.can_move_replicas() {
            // Such queues wait for their nodes to come back.
            losses.lost_majority.clear();
        }
        Ok(losses)
    }

    fn node_id(&self) -> Result<NodeId, ApiError> {
        self.cluster()?;
        let id = self.part("id").and_then(|id| id.parse().ok()).filter(|id| *id > 0);
        id.ok_or_else(|| ApiError::bad_request("a node id must be a whole number from 1 to 255"))
    }
}

async fn change(call: &Call, change: ClusterChange, existed: bool) -> ApiResult {
    let answer = call.put(Command::Cluster(change.clone()), existed).await?;
    tracing::info!(by = ?call.user.name, ?change, "changed the cluster");
    Ok(answer)
}

fn node(
    call: &Call,
    cluster: &Cluster,
    health: &ClusterHealth,
    (id, member): (NodeId, &Member),
    queues: &[QueueStatus],
) -> Json {
    let operator = &call.operator;
    let hosted = queues.iter().filter(|queue| queue.node == id && !queue.entry.address.is_replicated());
    let led = queues.iter().filter(|queue| queue.node == id && queue.has_leader());
    let has_successor =
        |queue: &&QueueStatus| queue.online_voters().any(|other| other != id && cluster.is_active(other));
    let replicas = queues.iter().flat_map(|queue| &queue.replicas).filter(|replica| replica.node == id);
    json!({
        "id": id,
        "name": operator.name_of(id),
        "address": member.address,
        "standing": match member.state {
            MemberState::Active if member.replica.is_none() => "joining",
            MemberState::Active => "active",
            MemberState::Drained => "drained",
            MemberState::Leaving => "leaving",
        },
        "reachable": operator.reaches(id),
        "disk_alarm": health.alarm_of(id).map(DiskAlarm::reason),
        "supported_feature_level": operator.supported_level(id).map(|level| level.0),
        "catalog_leader": operator.handles.catalog_leader() == Some(id),
        "classic_queues": hosted.count(),
        "leaders": led.count(),
        "movable_leaders": queues.iter().filter(|queue| queue.may_be_led_by(id)).filter(has_successor).count(),
        "replicas": replicas.clone().count(),
        "greatest_lag": replicas.filter_map(|replica| replica.lag).max().unwrap_or(0),
        "critical_queues": queues.iter().filter(|queue| queue.depends_on(id, cluster)).count(),
        "critical_to_catalog": operator.reaches(id) && !operator.has_majority_without(cluster, health, id),
    })
}
