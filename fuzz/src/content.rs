//! Tables, properties and frames with the names and values that the broker gives a meaning to.

use shardmq::internals::amqp::{
    ArrayBuf, ContentHeader, Frame, FrameKind, Outgoing, Properties, ShortStr, Table, TableBuf, Value,
};

use super::input::Input;

pub const QUEUES: &[&str] = &["a", "b", "c", "d", "a", "b", "a", "b", "", "amq.rabbitmq.reply-to"];
pub const EXCHANGES: &[&str] = &["x", "y", "amq.direct", "amq.fanout", "amq.topic", "amq.headers", ""];
pub const KEYS: &[&str] = &["a", "b", "c", "d", "a", "b", "", "1", "a.b", "#", "*.b", "a.#.b"];

/// Each name with the texts that suit it. The others take a number.
const FIELDS: &[(&str, &[&str])] = &[
    ("x-message-ttl", &[]),
    ("x-expires", &[]),
    ("x-max-length", &[]),
    ("x-max-length-bytes", &[]),
    ("x-max-priority", &[]),
    ("x-delivery-limit", &[]),
    ("x-consumer-timeout", &[]),
    ("x-priority", &[]),
    ("x-delivery-count", &[]),
    ("x-death", &[]),
    ("x-single-active-consumer", &[]),
    ("x-dead-letter-exchange", &["", "", "x", "amq.fanout"]),
    ("x-dead-letter-routing-key", KEYS),
    ("x-dead-letter-strategy", &["at-least-once", "at-most-once"]),
    ("x-overflow", &["drop-head", "reject-publish", "reject-publish-dlx"]),
    ("x-queue-type", &["quorum", "classic"]),
    ("x-match", &["all", "any", "all-with-x", "any-with-x"]),
    ("alternate-exchange", EXCHANGES),
    ("hash-header", &["h"]),
    ("hash-property", &["message_id", "correlation_id", "timestamp"]),
    ("h", KEYS),
    ("CC", KEYS),
    ("BCC", KEYS),
];

pub fn table(input: &mut Input<'_>) -> TableBuf {
    let mut table = TableBuf::default();
    for _ in 0..input.pick(&[0, 0, 1, 2, 3, 5]) {
        let (name, texts) = input.pick(FIELDS);
        if input.one_in(16) {
            let raw = Table::parse(input.bytes(256)).unwrap_or_default();
            raw.iter().for_each(|(_, value)| table.push(ShortStr::truncated(name), value));
            continue;
        }
        table = match name {
            "x-single-active-consumer" => table.with(name, Value::Bool(input.flag())),
            "CC" | "BCC" => {
                let keys: ArrayBuf = (0..input.below(4)).map(|_| Value::Text(input.name(texts).as_bytes())).collect();
                table.with(name, Value::Array(keys.as_array()))
            }
            _ if texts.is_empty() => table.with(name, Value::I64(input.number(6).cast_signed())),
            _ => table.with(name, Value::Text(input.name(texts).as_bytes())),
        };
    }
    table
}

pub fn properties(input: &mut Input<'_>) -> Vec<u8> {
    let mut properties = Properties { delivery_mode: input.flag().then_some(2), ..Properties::default() };
    let headers = input.one_in(3).then(|| table(input));
    properties.headers = headers.as_ref().map(TableBuf::as_table);
    match input.below(12) {
        0 | 1 => properties.priority = Some(input.number(8) as u8),
        2 | 3 => properties.expiration = Some(input.name(&["0", "1", "5000"])),
        4 => properties.reply_to = Some(input.name(QUEUES)),
        5 => properties.user_id = Some(input.name(&["guest"])),
        6 => properties.message_id = Some(input.name(KEYS)),
        _ => {}
    }
    properties.to_bytes()
}

pub fn frame(channel: u16, method: &dyn Outgoing) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(channel, &mut frame);
    frame
}

/// The method, with a header and a body that may take several frames.
pub fn message(channel: u16, method: &dyn Outgoing, input: &mut Input<'_>) -> Vec<u8> {
    let (mut frames, body) = (frame(channel, method), vec![b'm'; input.pick(&[0, 1, 1, 1, 5, 5, 300, 9000])]);
    let body_size = if input.one_in(64) { input.number(8) } else { body.len() as u64 };
    ContentHeader { class: ContentHeader::BASIC, body_size, properties: &properties(input) }
        .encode(channel, &mut frames);
    for payload in body.chunks(input.pick(&[4000, 200, 10_000])) {
        Frame { kind: FrameKind::Body, channel, payload }.encode(&mut frames);
    }
    frames
}

/// Bytes that may be no frame at all, or a sound frame around anything.
pub fn garbage(channel: u16, input: &mut Input<'_>) -> Vec<u8> {
    if input.one_in(3) {
        return input.bytes(64).into();
    }
    let kind = input.pick(&[FrameKind::Method, FrameKind::Header, FrameKind::Body, FrameKind::Heartbeat]);
    let mut frame = Vec::new();
    Frame { kind, channel: channel * u16::from(input.flag()), payload: input.bytes(64) }.encode(&mut frame);
    frame
}
