//! A delivery as `shardmq consume --json` writes it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value as Json, json};

use crate::client::{Delivery, Table, Value};

/// Properties that the message does not have are left out.
pub(super) fn describe(delivery: &Delivery) -> Json {
    let (body, body_encoding) = match str::from_utf8(delivery.body()) {
        Ok(text) => (text.into(), "utf-8"),
        Err(_) => (BASE64_STANDARD.encode(delivery.body()), "base64"),
    };
    let fields = [
        ("body", Json::String(body)),
        ("body_encoding", json!(body_encoding)),
        ("exchange", json!(delivery.exchange())),
        ("routing_key", json!(delivery.routing_key())),
        ("redelivered", json!(delivery.is_redelivered())),
        ("persistent", json!(delivery.is_persistent())),
        ("headers", from_table(&delivery.headers())),
        ("content_type", json!(delivery.content_type())),
        ("content_encoding", json!(delivery.content_encoding())),
        ("message_id", json!(delivery.message_id())),
        ("correlation_id", json!(delivery.correlation_id())),
        ("reply_to", json!(delivery.reply_to())),
        ("priority", json!(delivery.priority())),
        ("expiration_ms", json!(delivery.expiration().map(|time_to_live| time_to_live.as_millis() as u64))),
        ("timestamp", json!(delivery.timestamp())),
        ("type", json!(delivery.kind())),
        ("user_id", json!(delivery.user_id())),
        ("app_id", json!(delivery.app_id())),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

fn from_table(table: &Table) -> Json {
    table.iter().map(|(name, value)| (name.clone(), from_value(value))).collect::<Map<_, _>>().into()
}

fn from_value(value: &Value) -> Json {
    match value {
        Value::Void => Json::Null,
        Value::Bool(value) => json!(value),
        Value::Integer(value) => json!(value),
        Value::Float(value) => json!(value),
        &Value::Decimal { scale, value } => json!(f64::from(value) / 10_f64.powi(scale.into())),
        Value::Text(text) => json!(text),
        Value::Bytes(bytes) => json!({ "base64": BASE64_STANDARD.encode(bytes) }),
        Value::Timestamp(seconds) => json!(seconds),
        Value::Array(values) => values.iter().map(from_value).collect(),
        Value::Table(table) => from_table(table),
    }
}
