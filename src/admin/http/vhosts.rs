//! Lists, adds and deletes vhosts.

use axum::http::StatusCode;
use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, auth::Role, call::done, figures, history::Subject};
use crate::{
    admin::{
        definitions::{entries, export},
        json::joined,
        operator::{QueueStatus, Totals},
    },
    catalog::{Command, Permission, Record, Vhost},
};

pub(super) async fn list(call: Call) -> ApiResult {
    let vhosts = call.catalog.vhosts().filter(|it| call.has_role(Role::Monitoring) || call.may_see(it)).collect();
    call.list(rows(&call, vhosts).await).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    let vhost = call.vhost()?;
    let row = rows(&call, vec![vhost]).await.pop().ok_or_else(ApiError::not_found)?;
    call.show(Some(call.with_samples(row, &Subject::vhost(vhost))?))
}

/// The user who creates a vhost gets every permission in it.
pub(super) async fn put(call: Call) -> ApiResult {
    let (mut fields, vhost) = (call.fields()?, call.name("vhost"));
    fields.insert("name".into(), vhost.to_string().into());
    let (mut commands, existed) = (entries::vhost(fields, &call.catalog)?, call.catalog.vhost(&vhost).is_ok());
    // As in RabbitMQ, this route never lifts the protection.
    commands.retain(|command| !matches!(command, Command::Remove(Record::VhostProtection(_))));
    if !existed {
        commands.push(Command::Put(Record::Permission(Permission::full(vhost, call.user.name.clone()))));
    }
    call.put(Command::All(commands), existed).await
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let vhost = call.vhost()?;
    // The catalog checks this again, but its refusal would be a 400.
    if let Err(refusal) = vhost.check_not_protected() {
        return Err(ApiError::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", refusal.detail()));
    }
    call.change(Command::Remove(Record::Vhost(vhost.spec()))).await
}

pub(super) async fn protect(call: Call) -> ApiResult {
    call.change(Command::Put(Record::VhostProtection(call.vhost()?.name.clone()))).await
}

pub(super) async fn unprotect(call: Call) -> ApiResult {
    call.change(Command::Remove(Record::VhostProtection(call.vhost()?.name.clone()))).await
}

/// A vhost runs on every node that does, so there is never anything to start.
pub(super) async fn start(call: Call) -> ApiResult {
    call.catalog.vhost(&call.name("vhost")).map_err(ApiError::bad_request)?;
    let name = call.part("name").unwrap_or_default();
    match call.named_node() {
        Ok(node) if call.operator.reaches(node) => done(),
        Ok(_) => Err(ApiError::bad_request(format_args!("node {name} is out of reach"))),
        Err(_) => Err(ApiError::bad_request(format_args!("there is no node '{name}'"))),
    }
}

async fn rows(call: &Call, vhosts: Vec<&Vhost>) -> Vec<Json> {
    let queues = call.operator.queues(vhosts.iter().copied().flat_map(Vhost::queues).collect()).await;
    let delay_queues = call.operator.queues(vhosts.iter().copied().flat_map(Vhost::delay_queues).collect()).await;
    let (totals, mut rest) = (call.operator.totals().await, &queues[..]);
    let rows = vhosts.into_iter().map(|vhost| {
        let count = rest.iter().take_while(|queue| queue.entry.spec.vhost == vhost.name).count();
        let (own, later) = rest.split_at(count);
        rest = later;
        let held = delay_queues.iter().filter(|queue| queue.entry.spec.vhost == vhost.name);
        let held: u64 = held.map(|queue| queue.report.held_by_exchange()).sum();
        joined(row(call, vhost, own, &totals), json!({ "exchange_messages_delayed": held }))
    });
    rows.collect()
}

fn row(call: &Call, vhost: &Vhost, queues: &[QueueStatus], totals: &Totals) -> Json {
    let state = |node| (call.operator.name_of(node), if call.operator.reaches(node) { "running" } else { "nodedown" });
    let flows = totals.by_vhost.get(&vhost.id).copied().unwrap_or_default();
    let own = json!({
        "message_stats": figures::flows(figures::OF_CLIENTS, &flows),
        "cluster_state": call.operator.members().into_iter().map(state).collect::<Json>(),
        "protected_from_deletion": vhost.is_protected,
        "tracing": vhost.is_traced,
    });
    let depths = figures::depths(queues);
    [export::vhost(vhost), depths, figures::flows(figures::OF_SOCKETS, &flows)].into_iter().fold(own, joined)
}
