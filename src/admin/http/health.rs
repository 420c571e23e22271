//! Health checks: 200 if all is well, and 503 with a reason if not.

use std::time::Duration;

use axum::{http::StatusCode, response::IntoResponse};
use serde_json::{Value as Json, json};

use super::{Answer, Call, Refusal, call::found};
use crate::{admin::json::joined, model::parse_duration};

const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

pub(super) async fn shards_answer(call: Call) -> Answer {
    let answered = tokio::time::timeout(ANSWER_TIME_MAX, call.operator.shard_reports()).await;
    verdict(answered.is_err().then_some("a shard does not answer"), json!({}))
}

pub(super) async fn aliveness(call: Call) -> Answer {
    call.workplace()?;
    shards_answer(call).await
}

pub(super) async fn named_node(call: Call) -> Answer {
    if call.part("name") != Some(&call.operator.node.name) {
        return Err(Refusal::not_found());
    }
    shards_answer(call).await
}

pub(super) async fn has_room(call: Call) -> Answer {
    match call.operator.wiring.usage().takes_connections {
        false => verdict(Some("no file descriptors are left for connections"), json!({})),
        true => shards_answer(call).await,
    }
}

pub(super) async fn alarms(call: Call) -> Answer {
    let alarm = call.operator.alarm().await;
    let alarms = alarm.map(|_| json!({ "alarms": [{ "node": call.operator.node.name, "resource": "disk" }] }));
    verdict(alarm, alarms.unwrap_or_default())
}

pub(super) async fn quorum(_: Call) -> Answer {
    verdict(None, json!({ "reason": "single node cluster" }))
}

pub(super) async fn port(call: Call) -> Answer {
    let port: u16 =
        call.part("port").and_then(|port| port.parse().ok()).ok_or_else(|| Refusal::bad_request("Invalid port"))?;
    let ports: Vec<_> = call.operator.node.ports.iter().map(|port| port.address.port()).collect();
    match ports.contains(&port) {
        true => verdict(None, json!({ "port": port })),
        false => verdict(Some("No active listener"), json!({ "missing": port, "ports": ports })),
    }
}

pub(super) async fn protocols(call: Call) -> Answer {
    let protocols: Vec<_> = call.operator.node.ports.iter().map(|port| port.protocol).collect();
    let wanted = call.part("protocols").unwrap_or_default().to_lowercase();
    let is_missing = |name: &&str| match *name {
        "amqp091" | "amqp-0-9-1" | "amqp0_9_1" => !protocols.contains(&"amqp"),
        "amqps" => !protocols.contains(&"amqp/ssl"),
        name => !protocols.contains(&name),
    };
    match &wanted.split(',').filter(is_missing).collect::<Vec<_>>()[..] {
        [] => verdict(None, json!({ "protocols": protocols })),
        missing => verdict(Some("No active listener"), json!({ "missing": missing, "protocols": protocols })),
    }
}

pub(super) async fn certificate(call: Call) -> Answer {
    let (within, unit) = (call.part("within").unwrap_or_default(), call.part("unit").unwrap_or_default());
    let period = parse_duration(&format!("{within}{unit}")).map_err(Refusal::bad_request)?;
    let wiring = &call.operator.wiring;
    let expires = wiring.certificate_expiry().is_some_and(|expiry| expiry <= wiring.now() + period);
    verdict(expires.then_some("Certificates expiring"), json!({}))
}

fn verdict(failure: Option<&str>, details: Json) -> Answer {
    let Some(reason) = failure else { return found(joined(json!({ "status": "ok" }), details)) };
    let body = joined(json!({ "status": "failed", "reason": reason }), details);
    Ok((StatusCode::SERVICE_UNAVAILABLE, axum::Json(body)).into_response())
}
