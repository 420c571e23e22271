//! Converts a classic queue to a quorum queue, and reports how far that has come.

use std::time::Duration;

use axum::{http::StatusCode, response::IntoResponse};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{ApiError, ApiResult, Call};
use crate::{
    admin::{Operator, json},
    catalog::{Action, Command, QueueEntry, Resource},
    model::{Error, ErrorKind, NodeId},
};

/// A longer conversion goes on by itself, and the client asks again.
const WAIT_MAX: Duration = Duration::from_secs(1);
const RECHECK_PERIOD: Duration = Duration::from_millis(20);

#[derive(Serialize)]
struct Progress {
    /// The queue's first node has every message on its disk.
    stored: bool,
    replicas: usize,
    replicas_wanted: usize,
    /// These nodes of the queue are out of reach or have a disk alarm, so they cannot take their copies.
    waits_for: Vec<String>,
}

pub(super) async fn convert(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Body {
        to: String,
    }
    let Body { to } = json::read(call.fields()?)?;
    if to != "quorum" {
        return Err(ApiError::bad_request(format_args!("to is '{to}': a queue can be converted only to quorum")));
    }
    let (vhost, grants) = call.vhost_and_grants()?;
    grants.check(Action::Configure, Resource::queue(&vhost.name, call.name("name").as_short()))?;
    let (queue, operator) = (call.queue()?, &call.operator);
    let was_classic = !queue.spec.is_quorum();
    if was_classic {
        call.catalog.check_convertible(queue)?;
        check_can_write(operator, queue).await?;
        operator.change(Command::ConvertQueue { vhost: vhost.name.clone(), name: queue.spec.name.clone() }).await?;
    }
    let deadline = Instant::now() + WAIT_MAX;
    loop {
        let progress = Progress::of(queue, operator).await?;
        let is_done = progress.is_done() || (!was_classic && !queue.spec.is_converted());
        if is_done || Instant::now() >= deadline {
            let status = if is_done { StatusCode::OK } else { StatusCode::ACCEPTED };
            let outcome = serde_json::json!({ "changed": was_classic, "done": is_done });
            return Ok((status, axum::Json(json::joined(outcome, serde_json::json!(progress)))).into_response());
        }
        sleep(RECHECK_PERIOD).await;
    }
}

/// A conversion cannot be undone, so it does not begin while it could not go on.
async fn check_can_write(operator: &Operator, queue: &QueueEntry) -> Result<(), Error> {
    let obstacle = if let Some(alarm) = operator.health().await.blocks(&[queue.address], &operator.handles.catalog()) {
        alarm
    } else if operator.queues(vec![queue]).await.pop().is_some_and(|status| !status.is_running()) {
        "its node is down or inaccessible"
    } else {
        return Ok(());
    };
    Err(ErrorKind::Unavailable.because(format_args!("cannot convert {}: {obstacle}", queue.spec.resource())))
}

impl Progress {
    async fn of(queue: &QueueEntry, operator: &Operator) -> Result<Self, Error> {
        let (catalog, address) = (operator.handles.catalog(), queue.address);
        let deleted = || queue.spec.resource().not_found();
        let health = operator.health().await;
        let unfit = |nodes: &[NodeId]| {
            let unfit = nodes.iter().filter(|node| !operator.reaches(**node) || health.alarm_of(**node).is_some());
            unfit.map(|node| operator.name_of(*node)).collect()
        };
        let Some(cluster) = &catalog.cluster else {
            catalog.queue(address).ok_or_else(deleted)?;
            let stored = !operator.run_on_shard(address.shard(), move |shard| shard.is_converting(address)).await;
            return Ok(Self { stored, replicas: 1, replicas_wanted: 1, waits_for: unfit(&[catalog.own_node()]) });
        };
        let placement = cluster.placement(address.id()).ok_or_else(deleted)?;
        let wanted = cluster.wanted_voters(placement);
        Ok(Self {
            stored: placement.is_bootstrapped,
            replicas: wanted.iter().filter(|replica| placement.voters.contains(replica)).count(),
            replicas_wanted: wanted.len(),
            waits_for: unfit(&placement.nodes),
        })
    }

    fn is_done(&self) -> bool {
        self.stored && self.replicas == self.replicas_wanted
    }
}
