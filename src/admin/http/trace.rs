//! The tracing switch, an exchange's unroutable keys and a queue's publishers.

use std::{hash::BuildHasher, sync::Arc};

use serde_json::{Value as Json, json};

use super::{ApiResult, Call, call::found};
use crate::{
    admin::json::joined,
    amqp::ShortStr,
    catalog::{Action, Command, Record, Resource, Vhost},
    model::{Message, MessageParts, QueueAddress, SecretKeys},
    protocol::amqp091::{Client, Unroutable},
};

/// Unlike the vhost's own route, this gathers no figures, so it is cheap to poll.
pub(super) async fn show(call: Call) -> ApiResult {
    found(json!({ "tracing": call.vhost()?.is_traced }))
}

/// Answers 201 if tracing was off.
pub(super) async fn turn_on(call: Call) -> ApiResult {
    let vhost = call.vhost()?;
    call.put(Command::Put(Record::VhostTracing(vhost.name.clone())), vhost.is_traced).await
}

pub(super) async fn turn_off(call: Call) -> ApiResult {
    call.change(Command::Remove(Record::VhostTracing(call.vhost()?.name.clone()))).await
}

/// Leaves out the keys that the user's topic permissions would not let it bind.
pub(super) async fn unroutable(call: Call) -> ApiResult {
    let ((vhost, grants), name) = (call.vhost_and_grants()?, call.exchange_name("name"));
    grants.check(Action::Read, Resource::exchange(&vhost.name, name.as_short()))?;
    let exchange = call.exchange()?;
    let keys = call.operator.unroutable_keys(&vhost.name, &name).await;
    let may_read = |key| exchange.is_none_or(|exchange| grants.check_reading(exchange, key).is_ok());
    let rows = keys.iter().filter(|entry| may_read(ShortStr::new(&entry.key).unwrap_or_default())).map(|entry| {
        let own = json!({
            "routing_key": String::from_utf8_lossy(&entry.key),
            "count": entry.count,
            "last_at": entry.last_at.0,
            "returned": entry.is_returned,
        });
        joined(own, describe(&entry.client))
    });
    found(rows.collect())
}

pub(super) async fn publishers(call: Call) -> ApiResult {
    let rows = call.operator.publishers(call.queue()?.address).await.into_iter().map(|publisher| {
        let rate = (publisher.rate * 10.0).round() / 10.0;
        let idle_ms = publisher.idle_time.as_millis() as u64;
        let own = json!({ "rate": rate, "rate_estimated": publisher.is_estimate, "idle_ms": idle_ms });
        joined(own, describe(&publisher.client))
    });
    found(rows.collect())
}

/// Records a publish of the API wherever a connection's publish would be recorded.
pub(super) fn record_publish(
    call: &Call,
    vhost: &Vhost,
    exchange: u64,
    message: &MessageParts<'_>,
    queues: &[QueueAddress],
) {
    let (client, now) = (client_of(call), call.operator.handles.now());
    if queues.is_empty() {
        let unroutable = Unroutable { message, client: &client, is_returned: false };
        call.operator.traffic().add_unroutable((vhost.id, &vhost.name), exchange, unroutable, now);
    }
    // The requests of one user from one host count as one publisher.
    let id = SecretKeys::default().hash_one(&client);
    call.operator.traffic().publishers.add((id, &client), queues, 1, now);
    if vhost.is_traced {
        call.operator.trace_publish(Message::new(message), queues.into(), vhost, client);
    }
}

pub(super) fn client_of(call: &Call) -> Arc<Client> {
    let connection = format!("{} -> HTTP API", call.peer.0.ip().to_canonical());
    Arc::new(Client { connection, provided_name: None, user: call.user.name.clone() })
}

fn describe(Client { connection, provided_name, user }: &Client) -> Json {
    json!({
        "connection_name": connection,
        "user_provided_name": provided_name.as_ref().map(ToString::to_string),
        "user": user.to_string(),
    })
}
