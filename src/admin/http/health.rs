//! Health checks: 200 if all is well, and 503 with a reason if not.

use std::time::Duration;

use axum::{http::StatusCode, response::IntoResponse};
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    auth::Role,
    call::{found, off_thread},
};
use crate::{
    admin::{json::joined, operator::QueueStatus},
    catalog::{MemberState, NO_LEASE, Pattern, Vhost},
    model::{DiskAlarm, parse_duration},
};

const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);
const NOT_JOINED: &str = "this node has not joined its cluster";
const NO_ANSWER: &str = "a shard does not answer";

pub(super) async fn shards_answer(call: Call) -> ApiResult {
    let answered = tokio::time::timeout(ANSWER_TIME_MAX, call.operator.shard_reports()).await;
    health_response(answered.is_err().then_some(NO_ANSWER), json!({}))
}

pub(super) async fn aliveness(call: Call) -> ApiResult {
    call.vhost_and_grants()?;
    shards_answer(call).await
}

pub(super) async fn named_node(call: Call) -> ApiResult {
    let node = call.named_node()?;
    if node == call.catalog.own_node() {
        return shards_answer(call).await;
    }
    let answers = call.operator.node_reports().await.contains_key(&node);
    health_response((!answers).then_some("the node does not answer"), json!({}))
}

pub(super) async fn in_service(call: Call) -> ApiResult {
    match why_out_of_service(&call) {
        None => shards_answer(call).await,
        failure => health_response(failure, json!({})),
    }
}

pub(super) async fn ready(call: Call) -> ApiResult {
    let is_cut_off = call.catalog.cluster.as_ref().is_some_and(|cluster| !call.operator.has_majority(cluster));
    let cut_off = is_cut_off.then_some("this node is cut off from the majority of its cluster");
    let no_lease = (!call.operator.has_lease(&call.catalog)).then_some(NO_LEASE);
    match why_out_of_service(&call).or(cut_off).or(no_lease) {
        None => has_healthy_disk(call).await,
        failure => health_response(failure, json!({})),
    }
}

/// A node with an alarm stays ready while there is no better one, because its consumers are what frees space.
async fn has_healthy_disk(call: Call) -> ApiResult {
    let Ok(health) = tokio::time::timeout(ANSWER_TIME_MAX, call.operator.health()).await else {
        return health_response(Some(NO_ANSWER), json!({}));
    };
    match health.own_alarm().filter(|alarm| *alarm == DiskAlarm::Hung || health.has_healthy_node()) {
        None => has_room(call).await,
        Some(alarm) => health_response(Some(alarm.reason()), json!({})),
    }
}

pub(super) async fn has_room(call: Call) -> ApiResult {
    if !call.operator.handles.usage().takes_connections {
        return health_response(Some("no file descriptors are left for connections"), json!({}));
    }
    shards_answer(call).await
}

pub(super) async fn alarms(call: Call) -> ApiResult {
    let health = call.operator.health().await;
    let nodes = health.alarms().map(|(node, _)| call.operator.name_of(node));
    health_response(health.reason(), if health.has_any_alarm() { disk_alarms(nodes) } else { json!({}) })
}

pub(super) async fn local_alarms(call: Call) -> ApiResult {
    let alarm = call.operator.health().await.own_alarm().map(DiskAlarm::reason);
    health_response(alarm, alarm.map(|_| disk_alarms([call.operator.own_name()])).unwrap_or_default())
}

/// Fails if stopping this node would leave a quorum queue or the catalog without a majority.
pub(super) async fn quorum(call: Call) -> ApiResult {
    let Some(cluster) = call.catalog.cluster.as_ref().filter(|cluster| cluster.membership.members.len() > 1) else {
        return health_response(None, json!({ "reason": "single node cluster" }));
    };
    let replicated = call.catalog.vhosts().flat_map(Vhost::all_queues).filter(|queue| queue.address.is_replicated());
    let (own, mut critical) = (cluster.own.node(), call.operator.queues(replicated.collect()).await);
    critical.retain(|queue| queue.depends_on(own, cluster));
    let reason = if !critical.is_empty() {
        "There are quorum queues that would lose their quorum if the target node is shut down"
    } else if !call.operator.has_majority_without(cluster, &call.operator.health().await, own) {
        "The catalog would have no majority if the target node is shut down"
    } else {
        return health_response(None, json!({}));
    };
    health_response(Some(reason), quorum_queues(&call, &critical))
}

/// Fails if a quorum queue of the path's vhost, or of any vhost, matches the pattern and has no leader that serves it.
pub(super) async fn leaders(call: Call) -> ApiResult {
    let vhosts = match call.part("vhost") {
        Some(name) if call.has_role(Role::Monitoring) => vec![call.catalog.vhost(&name.into())?],
        Some(_) => vec![call.vhost()?],
        None if call.has_role(Role::Monitoring) => call.catalog.vhosts().collect(),
        None => call.vhosts()?,
    };
    let text = call.part("pattern").unwrap_or_default();
    Pattern::check_limits(text)?;
    let pattern = Pattern::new(text)?;
    let replicated = vhosts.into_iter().flat_map(Vhost::all_queues).filter(|queue| queue.address.is_replicated());
    let mut leaderless = call.operator.queues(replicated.collect()).await;
    let leaderless = off_thread(move || {
        leaderless.retain(|queue| !queue.is_running() && pattern.matches(queue.entry.spec.name.as_short()));
        leaderless
    });
    match &leaderless.await[..] {
        [] => health_response(None, json!({})),
        queues => {
            health_response(Some("Detected quorum queues without an elected leader"), quorum_queues(&call, queues))
        }
    }
}

/// A member that is being removed no longer counts towards the target.
pub(super) async fn cluster_size(call: Call) -> ApiResult {
    let is_leaving = |node| {
        let member = call.catalog.cluster.as_ref().and_then(|cluster| cluster.member(node));
        member.is_some_and(|member| member.state == MemberState::Leaving)
    };
    let staying: Vec<_> = call.operator.members().into_iter().filter(|node| !is_leaving(*node)).collect();
    let (target, online) = (staying.len(), staying.iter().filter(|node| call.operator.reaches(**node)).count());
    if online == target {
        return catalog_loaded(call).await;
    }
    let reason = format!("target cluster size not reached: {online} of {target} nodes are online");
    health_response(Some(&reason), json!({ "online": online, "target": target }))
}

/// RabbitMQ calls its catalog the metadata store.
pub(super) async fn catalog_loaded(call: Call) -> ApiResult {
    health_response(call.catalog.check_joined().is_err().then_some(NOT_JOINED), json!({}))
}

pub(super) async fn catalog_has_data(call: Call) -> ApiResult {
    if call.catalog.vhosts().next().is_none() {
        return health_response(Some("there are no vhosts"), json!({}));
    }
    catalog_loaded(call).await
}

pub(super) async fn port(call: Call) -> ApiResult {
    let port = call.part("port").and_then(|port| port.parse::<u16>().ok());
    let port = port.ok_or_else(|| ApiError::bad_request("the port must be a whole number from 0 to 65535"))?;
    let ports: Vec<_> = call.operator.node.ports.iter().map(|port| port.address.port()).collect();
    if ports.contains(&port) {
        health_response(None, json!({ "port": port }))
    } else {
        health_response(Some("No active listener"), json!({ "missing": port, "ports": ports }))
    }
}

pub(super) async fn protocols(call: Call) -> ApiResult {
    let protocols: Vec<_> = call.operator.node.ports.iter().map(|port| port.protocol).collect();
    let wanted = call.part("protocols").unwrap_or_default().to_lowercase();
    let is_missing = |name: &&str| match *name {
        "amqp091" | "amqp-0-9-1" | "amqp0_9_1" => !protocols.contains(&"amqp"),
        "amqps" => !protocols.contains(&"amqp/ssl"),
        name => !protocols.contains(&name),
    };
    match &wanted.split(',').filter(is_missing).collect::<Vec<_>>()[..] {
        [] => health_response(None, json!({ "protocols": protocols })),
        missing => health_response(Some("No active listener"), json!({ "missing": missing, "protocols": protocols })),
    }
}

pub(super) async fn certificate(call: Call) -> ApiResult {
    let (within, unit) = (call.part("within").unwrap_or_default(), call.part("unit").unwrap_or_default());
    let period = parse_duration(&format!("{within}{unit}")).map_err(ApiError::bad_request)?;
    let handles = &call.operator.handles;
    let expires = handles.certificate_expiry().is_some_and(|expiry| expiry <= handles.now() + period);
    health_response(expires.then_some("Certificates expiring"), json!({}))
}

fn why_out_of_service(call: &Call) -> Option<&'static str> {
    let cluster = call.catalog.cluster.as_ref()?;
    match cluster.member(cluster.own.node()).filter(|_| cluster.has_joined()).map(|member| member.state) {
        None => Some(NOT_JOINED),
        Some(MemberState::Active) => None,
        Some(MemberState::Drained) => Some("this node is drained"),
        Some(MemberState::Leaving) => Some("this node is being removed"),
    }
}

/// Names those of the queues that the user may see.
fn quorum_queues(call: &Call, queues: &[QueueStatus]) -> Json {
    let may_see = |vhost| call.has_role(Role::Monitoring) || call.catalog.vhost(vhost).is_ok_and(|it| call.may_see(it));
    let rows = queues.iter().map(|queue| &queue.entry.spec).filter(|spec| may_see(&spec.vhost)).map(|spec| {
        json!({
            "name": spec.name.to_string(),
            "virtual_host": spec.vhost.to_string(),
            "readable_name": spec.resource().to_string(),
            "type": "quorum",
        })
    });
    json!({ "queues": rows.collect::<Json>() })
}

fn disk_alarms(nodes: impl IntoIterator<Item = String>) -> Json {
    json!({ "alarms": nodes.into_iter().map(|node| json!({ "node": node, "resource": "disk" })).collect::<Json>() })
}

fn health_response(failure: Option<&str>, details: Json) -> ApiResult {
    let Some(reason) = failure else { return found(joined(json!({ "status": "ok" }), details)) };
    let body = joined(json!({ "status": "failed", "reason": reason }), details);
    Ok((StatusCode::SERVICE_UNAVAILABLE, axum::Json(body)).into_response())
}
