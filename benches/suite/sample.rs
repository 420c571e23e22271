//! The message that the benchmarks send, in the forms that the layers take.

use shardmq::internals::{
    amqp::{ContentHeader, Frame, FrameKind, Outgoing, ShortStr, method::BasicPublish},
    model::{Body, MessageParts},
};

pub const SMALL_BODY: &[u8] = &[b'x'; 16];
pub const KIBIBYTE_BODY: &[u8] = &[b'x'; 1024];
pub const CHANNEL: u16 = 1;
pub const FRAME_MAX: usize = 131_072;
/// Just the flags, with none set.
const NO_PROPERTIES: &[u8] = &[0, 0];

pub fn parts(body: &[u8]) -> MessageParts<'_> {
    MessageParts {
        envelope: Default::default(),
        exchange: ShortStr::default(),
        routing_key: ShortStr::truncated("jobs"),
        properties: NO_PROPERTIES,
        body: Body::Copied(body),
        flags: Default::default(),
    }
}

/// Appends a publish to `queue` through the default exchange.
pub fn encode_publish(queue: &str, body: &[u8], out: &mut Vec<u8>) {
    BasicPublish { routing_key: ShortStr::truncated(queue), ..Default::default() }.encode(CHANNEL, out);
    encode_content(body, out);
}

/// Appends the header and the one body frame that follow a method.
pub fn encode_content(body: &[u8], out: &mut Vec<u8>) {
    let header = ContentHeader { class: ContentHeader::BASIC, body_size: body.len() as u64, properties: NO_PROPERTIES };
    header.encode(CHANNEL, out);
    Frame { kind: FrameKind::Body, channel: CHANNEL, payload: body }.encode(out);
}
