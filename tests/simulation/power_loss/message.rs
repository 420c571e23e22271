//! Messages whose every byte follows from their number, so that any change to one shows.

use bytes::Bytes;
use shardmq::internals::{
    amqp::{Properties, ShortStr},
    mail::{ConfirmTo, Outbox},
    model::{Body, ChannelAddress, Delay, EnvelopeBuf, Flags, LARGE_BODY_MIN, MessageParts, MessageView, QueueAddress},
};

use super::keys::Key;

/// Rises in order of publication.
pub type Number = u64;

/// Messages whose numbers differ by this have bodies of the same size.
pub const SIZE_PERIOD: u64 = 61 * 300;

#[derive(Clone, Copy)]
pub struct Publish {
    pub number: Number,
    pub is_persistent: bool,
    pub delay: Option<Delay>,
    pub key: Option<Key>,
}

impl Publish {
    pub fn plain(number: Number, is_persistent: bool) -> Self {
        Self { number, is_persistent, delay: None, key: None }
    }

    /// A refusal goes to the channel `from`, with the message's number.
    pub fn send(&self, queues: &[QueueAddress], from: Option<ChannelAddress>, outbox: &mut Outbox) {
        let (body, id) = (Bytes::from(body_of(self.number)), self.key.map(|key| key.to_string()));
        let message_id = id.as_deref().map(ShortStr::truncated);
        let (mut envelope, mut flags) = (EnvelopeBuf::default(), Flags::empty());
        flags.set(Flags::PERSISTENT, self.is_persistent);
        if let Some(delay) = self.delay {
            envelope.add_delay(delay);
            flags.insert(Flags::ASKS_FOR_DELAY);
        }
        let parts = MessageParts {
            exchange: ShortStr::truncated("events"),
            routing_key: ShortStr::truncated("key"),
            envelope: envelope.as_envelope(),
            properties: &Properties { timestamp: Some(self.number), message_id, ..Properties::default() }.to_bytes(),
            body: if body.len() >= LARGE_BODY_MIN { Body::Shared(&body) } else { Body::Copied(&body) },
            flags,
        };
        outbox.publish(&parts, queues, from.map_or(ConfirmTo::Unconfirmed, |it| ConfirmTo::Confirmed(it, self.number)));
    }
}

pub fn publish(number: Number, persistent: bool, queues: &[QueueAddress], outbox: &mut Outbox) {
    Publish::plain(number, persistent).send(queues, None, outbox);
}

/// Panics unless the message is as it was published.
pub fn number_of(message: MessageView<'_>) -> Number {
    let MessageParts { exchange, routing_key, body, .. } = message.parts();
    let number = message.properties().timestamp.expect("the properties are as published");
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
