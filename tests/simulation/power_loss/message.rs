//! Messages whose every byte follows from their number, so that any change to one shows.

use bytes::Bytes;
use shardmq::internals::{
    amqp::ShortStr,
    mail::{ConfirmTo, Outbox},
    model::{Body, Flags, LARGE_BODY_MIN, MessageParts, MessageView, QueueAddress},
};

/// Rises in order of publication.
pub type Number = u64;

/// Messages whose numbers differ by this have bodies of the same size.
pub const SIZE_PERIOD: u64 = 61 * 300;

pub fn publish(number: Number, persistent: bool, queues: &[QueueAddress], outbox: &mut Outbox) {
    let body = Bytes::from(body_of(number));
    let parts = MessageParts {
        exchange: ShortStr::truncated("events"),
        routing_key: ShortStr::truncated("key"),
        envelope: Default::default(),
        properties: &number.to_le_bytes(),
        body: if body.len() >= LARGE_BODY_MIN { Body::Shared(&body) } else { Body::Copied(&body) },
        flags: if persistent { Flags::PERSISTENT } else { Flags::empty() },
    };
    outbox.publish(&parts, queues, ConfirmTo::Unconfirmed);
}

/// Panics unless the message is as it was published.
pub fn number_of(message: MessageView<'_>) -> Number {
    let MessageParts { exchange, routing_key, properties, body, .. } = message.parts();
    let number = Number::from_le_bytes(properties.try_into().expect("the properties are as published"));
    let is_intact = exchange.as_bytes() == b"events" && routing_key.as_bytes() == b"key";
    assert!(is_intact && body.as_bytes() == body_of(number), "message {number} was altered");
    number
}

pub fn body_size(number: Number) -> usize {
    if number % 61 == 60 { LARGE_BODY_MIN + 1000 } else { (number * 37 % 300) as usize }
}

fn body_of(number: Number) -> Vec<u8> {
    vec![number as u8; body_size(number)]
}
