//! RabbitMQ's routes for the status and the members of quorum queues.

use std::time::Duration;

use axum::{http::StatusCode, response::IntoResponse};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::time::{Instant, sleep};

use super::{
    ApiError, ApiResult, Call,
    call::{done, found, off_thread},
};
use crate::{
    admin::json::{self, joined},
    broker::ReplicaReport,
    catalog::{Catalog, ClusterChange, Command, GroupChange, Pattern, QueueEntry, QueuePlacement, Vhost},
    model::NodeId,
};

/// A request waits this long for the queues to follow it, as in RabbitMQ.
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const INDEX_FIELDS: [&str; 6] =
    ["Last Log Index", "Last Written", "Last Applied", "Commit Index", "Snapshot Index", "Term"];

#[derive(Deserialize)]
struct NodeBody {
    node: String,
    #[serde(default, rename = "membership")]
    _membership: Option<Membership>,
}

/// Every new replica catches up first and then votes, so both values mean the same.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Membership {
    Promotable,
    Voter,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Strategy {
    All,
    /// Only the queues with an even number of replicas grow.
    Even,
}

pub(super) async fn status(call: Call) -> ApiResult {
    let queue = find_queue(&call)?;
    if !queue.spec.is_quorum() {
        let failure = json!({ "status": "failed", "reason": "classic_queue_not_supported" });
        return Ok((StatusCode::SERVICE_UNAVAILABLE, axum::Json(failure)).into_response());
    }
    let operator = &call.operator;
    let row = |node, state: &str, membership: &str, indices: Option<[u64; 6]>| {
        let fields = INDEX_FIELDS.iter().enumerate();
        let fields = fields.map(|(index, field)| (*field, indices.map_or(json!(""), |values| values[index].into())));
        let own = json!({
            "Node Name": operator.name_of(node),
            "Raft State": state,
            "Membership": membership,
            "Machine Version": call.catalog.feature_level().0,
        });
        joined(own, fields.collect())
    };
    // A single broker's quorum queue has no Raft log.
    let Some(placement) = placement_of(&call.catalog, queue) else {
        return found(json!([row(call.catalog.own_node(), "leader", "voter", Some([0; 6]))]));
    };
    let reports = operator.replica_reports(placement).await;
    let mut nodes = placement.holders();
    nodes.sort_unstable();
    let rows = nodes.into_iter().map(|node| match reports.get(&node) {
        Some(Some(ReplicaReport { raft, applied, term, .. })) => {
            let indices = [raft.last_index, raft.last_written, *applied, raft.committed, raft.trimmed, *term];
            row(node, raft.role.name(), if raft.is_voter { "voter" } else { "promotable" }, Some(indices))
        }
        Some(None) => row(node, "noproc", "", None),
        None => row(node, if operator.reaches(node) { "timeout" } else { "nodedown" }, "", None),
    });
    found(rows.collect::<Json>())
}

pub(super) async fn add(call: Call) -> ApiResult {
    let (queue, node) = queue_and_node(&call)?;
    add_replicas(&call, vec![queue], node).await
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let (queue, node) = queue_and_node(&call)?;
    if placement_of(&call.catalog, queue).is_none_or(|placement| placement.nodes == [node]) {
        return Err(unavailable("last_node"));
    }
    delete_replicas(&call, vec![queue], node).await
}

pub(super) async fn grow(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Body {
        vhost_pattern: String,
        queue_pattern: String,
        strategy: Strategy,
        #[serde(default, rename = "membership")]
        _membership: Option<Membership>,
    }
    let node = find_node(&call, call.part("node").unwrap_or_default()).ok_or_else(ApiError::not_found)?;
    let body: Body = json::read(call.fields()?)?;
    let catalog = call.catalog.clone();
    let chosen = off_thread(move || -> Result<Vec<QueueEntry>, ApiError> {
        let compile = |text: &str| Pattern::check_limits(text).and_then(|()| Pattern::new(text));
        let (vhosts, names) = (compile(&body.vhost_pattern)?, compile(&body.queue_pattern)?);
        let grows = |queue: &&QueueEntry| {
            placement_of(&catalog, queue).is_some_and(|QueuePlacement { nodes, .. }| {
                !nodes.contains(&node) && (body.strategy == Strategy::All || nodes.len() % 2 == 0)
            })
        };
        let queues = catalog.vhosts().filter(|vhost| vhosts.matches(vhost.name.as_short())).flat_map(Vhost::all_queues);
        Ok(queues.filter(grows).filter(|queue| names.matches(queue.spec.name.as_short())).cloned().collect())
    });
    add_replicas(&call, chosen.await?.iter().collect(), node).await
}

/// A queue's last replica stays.
pub(super) async fn shrink(call: Call) -> ApiResult {
    let node = find_node(&call, call.part("node").unwrap_or_default()).ok_or_else(ApiError::not_found)?;
    let shrinks = |queue: &&QueueEntry| {
        placement_of(&call.catalog, queue).is_some_and(|it| it.nodes != [node] && it.holders().contains(&node))
    };
    delete_replicas(&call, call.catalog.vhosts().flat_map(Vhost::all_queues).filter(shrinks).collect(), node).await
}

async fn add_replicas(call: &Call, mut queues: Vec<&QueueEntry>, node: NodeId) -> ApiResult {
    if !call.operator.reaches(node) {
        return Err(unavailable("node_not_running"));
    }
    queues.retain(|queue| queue.address.is_replicated());
    let deadline = Instant::now() + TIMEOUT;
    // The node must be rid of an earlier replica first. If it is not by the deadline, the catalog says so.
    let is_clear = |placement: &QueuePlacement| !placement.is_discarded_by(node);
    await_placements(call, &queues, deadline, is_clear).await;
    change_groups(call, &queues, GroupChange::AddReplica(node)).await?;
    let votes = |placement: &QueuePlacement| placement.voters.iter().any(|voter| voter.node() == node);
    // A long queue takes longer to copy, which goes on after the answer.
    await_placements(call, &queues, deadline, votes).await;
    done()
}

async fn delete_replicas(call: &Call, queues: Vec<&QueueEntry>, node: NodeId) -> ApiResult {
    change_groups(call, &queues, GroupChange::DeleteReplica(node)).await?;
    let is_gone = |placement: &QueuePlacement| !placement.holders().contains(&node);
    await_placements(call, &queues, Instant::now() + TIMEOUT, is_gone).await;
    Ok(StatusCode::ACCEPTED.into_response())
}

async fn change_groups(call: &Call, queues: &[&QueueEntry], change: GroupChange) -> Result<(), ApiError> {
    if queues.is_empty() {
        return Ok(());
    }
    let command = |queue: &&QueueEntry| {
        Command::Cluster(ClusterChange::Group { queue: queue.address.id(), change: change.clone() })
    };
    call.renewed()?.change(Command::All(queues.iter().map(command).collect())).await?;
    tracing::info!(by = ?call.user.name, ?change, queues = queues.len(), "changed the members of quorum queues");
    Ok(())
}

async fn await_placements(
    call: &Call,
    mut queues: &[&QueueEntry],
    deadline: Instant,
    is_done: impl Fn(&QueuePlacement) -> bool,
) {
    while let [queue, rest @ ..] = queues
        && Instant::now() < deadline
    {
        if placement_of(&call.operator.handles.catalog(), queue).is_none_or(&is_done) {
            queues = rest;
        } else {
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn queue_and_node(call: &Call) -> Result<(&QueueEntry, NodeId), ApiError> {
    let queue = find_queue(call)?;
    let body: NodeBody = json::read(call.fields()?)?;
    let node = find_node(call, &body.node).ok_or_else(|| ApiError::bad_request("Node is not a cluster member"))?;
    if queue.spec.is_quorum() { Ok((queue, node)) } else { Err(unavailable("classic_queue_not_supported")) }
}

fn find_queue(call: &Call) -> Result<&QueueEntry, ApiError> {
    let queue = call.vhost()?.find_queue(call.name("name").as_short());
    queue.filter(|queue| !queue.spec.is_reply_queue()).ok_or_else(ApiError::not_found)
}

fn find_node(call: &Call, name: &str) -> Option<NodeId> {
    call.operator.members().into_iter().find(|node| call.operator.name_of(*node) == name)
}

fn placement_of<'a>(catalog: &'a Catalog, queue: &QueueEntry) -> Option<&'a QueuePlacement> {
    catalog.cluster.as_ref()?.placement(queue.address.id()).filter(|placement| placement.address.is_replicated())
}

/// Tools match on RabbitMQ's words.
fn unavailable(reason: &str) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason)
}
