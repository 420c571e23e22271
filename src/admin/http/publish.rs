//! Publishes one message.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, call::found, messages::Encoding, publish_outcome};
use crate::{
    admin::json::{self, MessageProperties, Object, Text},
    catalog::WithoutLease,
    endpoint::{BrokerHeaders, Publish},
    model::{Body, ErrorKind, LARGE_BODY_MIN},
    protocol::amqp091::{PROPERTIES_SIZE_MAX, Publishes},
};

const PROPERTIES: [&str; 14] = [
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
];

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
    let fields = message_fields(&call)?;
    check_place_of_headers(&fields)?;
    let Request { routing_key, payload, payload_encoding, properties } = json::read(fields)?;
    let body = Bytes::from(match payload_encoding {
        Encoding::String => payload.into_bytes(),
        Encoding::Base64 => decode_base64(payload)?,
    });
    let exchange = call.exchange_name("name");
    let properties = properties.as_properties();
    let encoded = properties.to_bytes();
    check_size("payload", body.len(), call.operator.node.body_size_max)?;
    check_properties_size(&encoded)?;
    let mut headers = BrokerHeaders::of(properties.headers)?;
    if headers.delays.in_queue.is_some() {
        headers.delays.fit_to_level(&call.catalog, &call.operator.health().await, call.operator.handles.now())?;
    }
    let publish = Publish::with_headers(exchange.as_short(), routing_key.0.as_short(), &properties, &encoded, headers);
    let (vhost, grants) = call.vhost_and_grants()?;
    publish.check_grants(vhost, grants)?;
    call.await_quotas(body.len() + encoded.len()).await?;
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
    let body = if body.len() < LARGE_BODY_MIN { Body::Copied(&body) } else { Body::Shared(&body) };
    super::trace::record_publish(&call, vhost, routed.exchange_id(), &publish.parts(&routed, body), &queues);
    if queues.is_empty() {
        return found(json!({ "routed": false }));
    }

    publish_outcome::send(&call, &publish.parts(&routed, body), &queues).await
}

/// Gives the fields of a request that describes a message. RabbitMQ drops a property that it does not know.
pub(super) fn message_fields(call: &Call) -> Result<Object, ApiError> {
    let mut fields = call.fields()?;
    // RabbitMQ itself writes empty properties as an empty list.
    fields.retain(|name, value| name != "properties" || *value != json!([]));
    let properties = fields.get("properties").and_then(Json::as_object).into_iter().flatten();
    let mut given = properties.filter(|(_, value)| !value.is_null()).map(|(name, _)| name);
    let Some(unknown) = given.find(|name| !PROPERTIES.contains(&name.as_str())) else { return Ok(fields) };

    let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let help = match PROPERTIES.into_iter().find(|known| letters(known) == letters(unknown)) {
        Some(likely) => format!("write \"{likely}\""),
        None => format!("make it a header, or use one of {}", PROPERTIES.join(", ")),
    };
    Err(ApiError::bad_request(format_args!("{unknown:?} is not a property of a message: {help}")))
}

pub(super) fn check_properties_size(encoded: &[u8]) -> Result<(), ApiError> {
    check_size("properties", encoded.len(), PROPERTIES_SIZE_MAX)
}

fn check_size(what: &str, size: usize, max: usize) -> Result<(), ApiError> {
    if size > max {
        return Err(ApiError::bad_request(format_args!("{what} of {size} bytes: the most is {max}")));
    }
    Ok(())
}

/// RabbitMQ's console sends the headers beside the properties as well as in them. Only the latter count.
fn check_place_of_headers(fields: &Object) -> Result<(), ApiError> {
    let beside = fields.get("headers").and_then(Json::as_object).into_iter().flatten();
    let is_within = |name: &str| fields.get("properties").is_some_and(|it| it["headers"].get(name).is_some());
    match beside.map(|(name, _)| name).find(|name| !is_within(name)) {
        Some(name) => Err(ApiError::bad_request(format_args!("the header {name:?} belongs in properties.headers"))),
        None => Ok(()),
    }
}

/// Takes base64 as tools write it: wrapped into lines or not, and with or without its padding.
fn decode_base64(mut text: String) -> Result<Vec<u8>, ApiError> {
    text.retain(|character| !character.is_ascii_whitespace());
    BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map_err(|_| {
        ApiError::bad_request("payload is not base64, which is written with A-Z, a-z, 0-9, + and /, in groups of four")
    })
}
