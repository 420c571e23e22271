//! Rewrites a message that a delayed exchange has held, as it goes on to its queues.

use super::{BrokerHeaders, publish::route_again};
use crate::{
    amqp::Properties,
    catalog::{Catalog, Exchange},
    model::{Delay, EnvelopeBuf, Flags, MessageParts, MessageView, QueueAddress},
    routing::{exchange_delay, with_negated_delay},
};

pub struct DueMessage<'a> {
    held: MessageParts<'a>,
    envelope: EnvelopeBuf,
    properties: Vec<u8>,
    flags: Flags,
}

impl<'a> DueMessage<'a> {
    pub fn new(message: MessageView<'a>) -> Self {
        let (held, properties) = (message.parts(), message.properties());
        let old_headers = properties.headers.unwrap_or_default();
        let mut envelope = held.envelope.with_due(None);
        let mut flags = held.flags.difference(Flags::ASKS_FOR_DELAY) | Flags::DELAYED;
        // A quorum queue has stored it as persistent, whatever its publisher asked for.
        flags.set(Flags::PERSISTENT, properties.is_persistent());
        // A dead letter has had the delay that it asks of a queue.
        if !flags.contains(Flags::DEAD_LETTERED)
            && let Some(mut delay) = BrokerHeaders::of(Some(old_headers)).ok().and_then(|it| it.delays.in_queue)
        {
            if let Delay::For(rest) = &mut delay {
                *rest = rest.saturating_sub(exchange_delay(old_headers).unwrap_or_default());
            }
            envelope.add_delay(delay);
            flags.insert(Flags::ASKS_FOR_DELAY);
        }
        let headers = with_negated_delay(old_headers);
        let properties = Properties { headers: Some(headers.as_table()), ..properties }.to_bytes();
        Self { held, envelope, properties, flags }
    }

    pub fn parts(&self) -> MessageParts<'_> {
        let (envelope, flags) = (self.envelope.as_envelope(), self.flags);
        MessageParts { envelope, properties: &self.properties, flags, ..self.held }
    }

    /// Routes it from the exchange that has held it, which need not be the one that it was published to.
    pub fn route(&self, exchange: &Exchange, catalog: &Catalog, serial: u64) -> Vec<QueueAddress> {
        let message = MessageParts { exchange: exchange.spec.name.as_short(), ..self.parts() };
        route_again(&message, &exchange.spec.vhost, catalog, serial)
    }
}
