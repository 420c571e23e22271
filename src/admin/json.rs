//! Field tables and properties as RabbitMQ's HTTP API writes them in JSON.

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::{Map, Value as Json, json};

use super::json_reader;
use crate::{
    amqp::{ArrayBuf, Properties, ShortStr, Table, TableBuf, Value},
    model::Name,
};

pub(super) type Object = Map<String, Json>;

/// A string of at most 255 bytes.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Text(pub(super) Name);

/// A JSON object, as a field table sorted by name.
#[derive(Default, Deserialize)]
#[serde(try_from = "Json")]
pub(super) struct Fields(pub(super) TableBuf);

/// A boolean, which RabbitMQ's tools also send as a string.
#[derive(Default, Deserialize)]
#[serde(try_from = "Json")]
pub(super) struct Flag(pub(super) bool);

#[derive(Default, Deserialize)]
pub(super) struct MessageProperties {
    content_type: Option<Text>,
    content_encoding: Option<Text>,
    pub(super) headers: Option<Fields>,
    delivery_mode: Option<u8>,
    priority: Option<u8>,
    correlation_id: Option<Text>,
    reply_to: Option<Text>,
    expiration: Option<Text>,
    message_id: Option<Text>,
    timestamp: Option<u64>,
    #[serde(rename = "type")]
    kind: Option<Text>,
    user_id: Option<Text>,
    app_id: Option<Text>,
    cluster_id: Option<Text>,
}

/// Decodes UTF-8, dropping the byte-order mark that some editors add.
pub fn decode_text(bytes: &[u8]) -> anyhow::Result<std::borrow::Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it is not valid UTF-8; save it as UTF-8");
    Ok(text)
}

/// Deserialises the fields. An error names the field at fault.
pub(super) fn read<Parsed: DeserializeOwned>(fields: Object) -> anyhow::Result<Parsed> {
    json_reader::read(Json::Object(fields))
}

/// Reads a whole number, which RabbitMQ's tools also send as a string.
pub(super) fn number<'de, Source: Deserializer<'de>>(source: Source) -> Result<u32, Source::Error> {
    let json = Json::deserialize(source)?;
    json.as_str()
        .map_or_else(|| json.to_string(), Into::into)
        .parse()
        .map_err(|_| Error::custom("it must be a whole number from 0 to 4294967295"))
}

pub(super) fn short(text: &str) -> anyhow::Result<ShortStr<'_>> {
    ShortStr::new(text.as_bytes()).ok_or_else(|| anyhow!("'{}...' is longer than 255 bytes", ShortStr::truncated(text)))
}

/// Returns `first` with the fields of `second` added.
pub(super) fn joined(mut first: Json, second: Json) -> Json {
    if let (Json::Object(first), Json::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

pub(super) fn of_table(table: Table<'_>) -> Json {
    table.iter().map(|(name, value)| (name.to_string(), of_value(value))).collect()
}

pub(super) fn of_properties(properties: &Properties<'_>) -> Json {
    let text = |text: Option<ShortStr<'_>>| text.map(|text| of_value(Value::Text(text.as_bytes())));
    let fields = [
        ("content_type", text(properties.content_type)),
        ("content_encoding", text(properties.content_encoding)),
        ("headers", properties.headers.map(of_table)),
        ("delivery_mode", properties.delivery_mode.map(Json::from)),
        ("priority", properties.priority.map(Json::from)),
        ("correlation_id", text(properties.correlation_id)),
        ("reply_to", text(properties.reply_to)),
        ("expiration", text(properties.expiration)),
        ("message_id", text(properties.message_id)),
        ("timestamp", properties.timestamp.map(Json::from)),
        ("type", text(properties.kind)),
        ("user_id", text(properties.user_id)),
        ("app_id", text(properties.app_id)),
        ("cluster_id", text(properties.cluster_id)),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub(super) fn of_value(value: Value<'_>) -> Json {
    match value {
        Value::Void => Json::Null,
        Value::Bool(value) => json!(value),
        Value::F32(value) => json!(value),
        Value::F64(value) => json!(value),
        Value::Decimal { scale, value } => json!(f64::from(value) / 10_f64.powi(scale.into())),
        Value::Text(bytes) | Value::Bytes(bytes) => match str::from_utf8(bytes) {
            Ok(text) => json!(text),
            Err(_) => json!(format!("Not UTF-8, base64 is: {}", BASE64_STANDARD.encode(bytes))),
        },
        Value::Timestamp(seconds) => json!(seconds),
        Value::Array(values) => values.iter().map(of_value).collect(),
        Value::Table(table) => of_table(table),
        integer => json!(integer.as_integer()),
    }
}

impl MessageProperties {
    pub(super) fn as_properties(&self) -> Properties<'_> {
        fn text(text: &Option<Text>) -> Option<ShortStr<'_>> {
            text.as_ref().map(|text| text.0.as_short())
        }
        Properties {
            content_type: text(&self.content_type),
            content_encoding: text(&self.content_encoding),
            headers: self.headers.as_ref().map(|headers| headers.0.as_table()),
            delivery_mode: self.delivery_mode,
            priority: self.priority,
            correlation_id: text(&self.correlation_id),
            reply_to: text(&self.reply_to),
            expiration: text(&self.expiration),
            message_id: text(&self.message_id),
            timestamp: self.timestamp,
            kind: text(&self.kind),
            user_id: text(&self.user_id),
            app_id: text(&self.app_id),
            cluster_id: text(&self.cluster_id),
        }
    }
}

impl TryFrom<String> for Text {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(short(&text)?.into()))
    }
}

impl TryFrom<Json> for Flag {
    type Error = anyhow::Error;

    fn try_from(json: Json) -> anyhow::Result<Self> {
        json.as_bool().or_else(|| json.as_str()?.parse().ok()).map(Self).context("it must be true or false")
    }
}

impl TryFrom<Json> for Fields {
    type Error = anyhow::Error;

    fn try_from(json: Json) -> anyhow::Result<Self> {
        match json {
            // The table is validated to enforce the nesting limit.
            Json::Object(fields) => Ok(Self(table(&fields)?.as_table().checked()?.sorted())),
            // Erlang and PHP write an empty object this way.
            json if json.is_null() || json == json!([]) => Ok(Self::default()),
            _ => Err(anyhow!("it must be an object")),
        }
    }
}

fn table(fields: &Object) -> anyhow::Result<TableBuf> {
    let mut table = TableBuf::default();
    for (name, json) in fields {
        let name = short(name)?;
        with_value(json, &mut |value| table.push(name, value))?;
    }
    Ok(table)
}

fn with_value(json: &Json, take: &mut dyn FnMut(Value<'_>)) -> anyhow::Result<()> {
    match json {
        Json::Null => take(Value::Void),
        Json::Bool(value) => take(Value::Bool(*value)),
        Json::Number(number) => {
            take(number.as_i64().map_or(Value::F64(number.as_f64().unwrap_or(f64::NAN)), Value::I64))
        }
        Json::String(text) => take(Value::text(text)),
        Json::Object(fields) => take(Value::Table(table(fields)?.as_table())),
        Json::Array(items) => {
            let mut array = ArrayBuf::default();
            for item in items {
                with_value(item, &mut |value| array.push(value))?;
            }
            take(Value::Array(array.as_array()));
        }
    }
    Ok(())
}
