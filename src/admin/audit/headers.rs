//! Writes an event's headers as RabbitMQ does. It prints addresses and field tables as Erlang terms.

use std::net::IpAddr;

use crate::{
    amqp::{ArrayBuf, ShortStr, Table, TableBuf, Value},
    audit::AuditEvent,
    model::Timestamp,
};

/// RabbitMQ's name for the broker itself.
const INTERNAL_USER: &str = "rmq-internal";

pub(super) fn of(event: &AuditEvent, time: Timestamp, node: &str) -> TableBuf {
    let mut headers = TableBuf::default();
    for (name, value) in event.headers.as_table().iter() {
        match (name.as_bytes(), value) {
            (b"arguments" | b"client_properties", Value::Table(table)) => {
                let terms = entries(table);
                let terms: ArrayBuf = terms.iter().map(|term| Value::text(term)).collect();
                headers.push(name, Value::Array(terms.as_array()));
            }
            (b"host" | b"peer_host", Value::Text(text)) if let Ok(ip) = String::from_utf8_lossy(text).parse() => {
                headers.push(name, Value::text(&address(ip)));
            }
            _ => headers.push(name, value),
        }
    }
    if !event.key.starts_with("user.authentication.") {
        let user =
            if event.by.user.as_bytes().is_empty() { INTERNAL_USER.as_bytes() } else { event.by.user.as_bytes() };
        headers.push(ShortStr::truncated("user_who_performed_action"), Value::Text(user));
    }
    if event.is_truncated {
        headers.push(ShortStr::truncated("truncated"), Value::Bool(true));
    }
    headers.with("node", Value::text(node)).with("timestamp_in_ms", Value::I64(time.0.cast_signed()))
}

fn address(ip: IpAddr) -> String {
    let parts = match ip {
        IpAddr::V4(ip) => ip.octets().map(|part| part.to_string()).join(","),
        IpAddr::V6(ip) => ip.segments().map(|part| part.to_string()).join(","),
    };
    format!("{{{parts}}}")
}

fn entries(table: Table<'_>) -> Vec<String> {
    table.iter().map(|(name, value)| format!("{{{},{}}}", binary(name.as_bytes()), typed(value))).collect()
}

fn typed(value: Value<'_>) -> String {
    match value {
        Value::Bool(value) => format!("bool,{value}"),
        Value::I8(value) => format!("byte,{value}"),
        Value::U8(value) => format!("unsignedbyte,{value}"),
        Value::I16(value) => format!("short,{value}"),
        Value::U16(value) => format!("unsignedshort,{value}"),
        Value::I32(value) => format!("signedint,{value}"),
        Value::U32(value) => format!("unsignedint,{value}"),
        Value::I64(value) => format!("long,{value}"),
        Value::F32(value) => format!("float,{value:?}"),
        Value::F64(value) => format!("double,{value:?}"),
        Value::Decimal { scale, value } => format!("decimal,{{{scale},{value}}}"),
        Value::Text(bytes) => format!("longstr,{}", binary(bytes)),
        Value::Bytes(bytes) => format!("binary,{}", binary(bytes)),
        Value::Timestamp(value) => format!("timestamp,{value}"),
        Value::Array(array) => {
            let elements: Vec<_> = array.iter().map(|element| format!("{{{}}}", typed(element))).collect();
            format!("array,[{}]", elements.join(","))
        }
        Value::Table(table) => format!("table,[{}]", entries(table).join(",")),
        Value::Void => "void,undefined".into(),
    }
}

fn binary(bytes: &[u8]) -> String {
    format!("<<\"{}\">>", String::from_utf8_lossy(bytes).replace('\\', "\\\\").replace('"', "\\\""))
}
