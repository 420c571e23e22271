//! Publishes one message.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use super::{ApiError, ApiResult, Call, call::found, messages::Encoding};
use crate::{
    admin::json::{self, MessageProperties, Text},
    catalog::WithoutLease,
    endpoint::{BrokerHeaders, ConfirmMode, Publish},
    model::{Body, ErrorKind, LARGE_BODY_MIN},
    protocol::amqp091::{BODY_SIZE_MAX, PROPERTIES_SIZE_MAX, Publishes},
};

pub(super) async fn publish(mut call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        routing_key: Text,
        payload: String,
        #[serde(default)]
        payload_encoding: Encoding,
        #[serde(default)]
        properties: MessageProperties,
    }
    call.vhost_and_grants()?;
    let mut fields = call.fields()?;
    // RabbitMQ itself writes empty properties as an empty list.
    fields.retain(|name, value| name != "properties" || *value != json!([]));
    let Request { routing_key, payload, payload_encoding, properties } = json::read(fields)?;
    let body = Bytes::from(match payload_encoding {
        Encoding::String => payload.into_bytes(),
        Encoding::Base64 => {
            BASE64_STANDARD.decode(payload).map_err(|_| ApiError::bad_request("payload is not base64"))?
        }
    });
    let exchange = call.exchange_name("name");
    let properties = properties.as_properties();
    let encoded = properties.to_bytes();
    for (what, size, max) in
        [("payload", body.len(), BODY_SIZE_MAX as usize), ("properties", encoded.len(), PROPERTIES_SIZE_MAX)]
    {
        if size > max {
            return Err(ApiError::bad_request(format_args!("{what} of {size} bytes: the most is {max}")));
        }
    }
    call.await_quotas(body.len() + encoded.len()).await?;
    let mut headers = BrokerHeaders::of(properties.headers)?;
    if headers.delays.in_queue.is_some() {
        headers.delays.fit_to_level(&call.catalog, &call.operator.health().await, call.operator.handles.now())?;
    }
    let publish = Publish::with_headers(exchange.as_short(), routing_key.0.as_short(), &properties, &encoded, headers);
    if publish.without_lease(call.vhost()?) != WithoutLease::Send {
        call.await_lease().await?;
    }
    let (vhost, grants) = call.vhost_and_grants()?;
    publish.check_grants(vhost, grants)?;
    let mut queues = Vec::new();
    let routed = match publish.check_and_route(vhost, &call.user, grants, rand::random(), &mut queues) {
        // The user has the permission, so the exchange is internal. That refuses every user, and is no 401.
        Err(error) if error.kind() == ErrorKind::AccessRefused => return Err(ApiError::bad_request(error.detail())),
        result => result?,
    };
    call.operator.check_no_alarm(&queues).await?;

    let now = call.operator.handles.now();
    let publishes = Publishes { exchange: routed.exchange_id(), count: 1, routes: queues.len() as u64 };
    call.operator.traffic().add_publishes(vhost.id, publishes, &call.catalog, now);
    call.operator.traffic().body_sizes.record(body.len() as u64);
    if queues.is_empty() {
        let exchange = (routed.exchange_id(), exchange.as_short());
        call.operator.traffic().add_unroutable((vhost.id, &vhost.name), exchange, false, now);
        return found(json!({ "routed": false }));
    }

    let body = if body.len() < LARGE_BODY_MIN { Body::Copied(&body) } else { Body::Shared(&body) };
    let mut client = call.operator.client();
    client.publish(&publish.parts(&routed, body), &queues, ConfirmMode::On);
    let refused = client.confirm().await;
    if refused.is_empty() {
        found(json!({ "routed": true }))
    } else if queues.iter().any(|queue| queue.is_relayed()) {
        Err(ApiError::bad_request("Unable to publish message: a queue is full or out of reach"))
    } else {
        Err(ApiError::bad_request("Unable to publish message: a full queue refused it"))
    }
}
