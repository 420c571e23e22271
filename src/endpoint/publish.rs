//! Checks that a user may publish a message, and finds the message's queues.

use super::BrokerHeaders;
use crate::{
    catalog::{Catalog, DecidedBy, Grants, Resource, User, Vhost, WithoutLease},
    model::{Body, EnvelopeBuf, Error, Flags, MessageParts, Name, Properties, QueueAddress, ShortStr},
    routing::Routing,
};

/// All of a message that checks and routing look at.
///
/// Call [`check_and_route`](Self::check_and_route), and give its result to [`parts`](Self::parts). Those are what
/// [`Endpoint::publish`](super::Endpoint::publish) takes.
pub struct Publish<'a> {
    exchange: ShortStr<'a>,
    routing_key: ShortStr<'a>,
    properties: &'a Properties<'a>,
    encoded_properties: &'a [u8],
    headers: BrokerHeaders<'a>,
}

/// What was found out about a message that has passed its checks.
pub struct Routed {
    exchange_id: u64,
    flags: Flags,
    envelope: EnvelopeBuf,
    decided_by: DecidedBy,
}

impl<'a> Publish<'a> {
    /// Fails if a `CC` or `BCC` header is malformed.
    #[inline(always)]
    pub fn new(
        exchange: ShortStr<'a>,
        routing_key: ShortStr<'a>,
        properties: &'a Properties<'a>,
        encoded_properties: &'a [u8],
    ) -> Result<Self, Error> {
        let headers = BrokerHeaders::of(properties.headers)?;
        Ok(Self::with_headers(exchange, routing_key, properties, encoded_properties, headers))
    }

    /// Acts on `headers`, whatever the properties have.
    #[inline(always)]
    pub fn with_headers(
        exchange: ShortStr<'a>,
        routing_key: ShortStr<'a>,
        properties: &'a Properties<'a>,
        encoded_properties: &'a [u8],
        headers: BrokerHeaders<'a>,
    ) -> Self {
        Self { exchange, routing_key, properties, encoded_properties, headers }
    }

    #[inline(always)]
    pub fn headers(&self) -> &BrokerHeaders<'a> {
        &self.headers
    }

    /// Says what must become of the message while the node has no lease on its catalog.
    pub fn without_lease(&self, vhost: &Vhost) -> WithoutLease {
        vhost.without_lease(self.exchange, self.routing_key, &self.headers.copies.keys)
    }

    /// Refuses an exchange or a topic that the user may not write to.
    #[inline(always)]
    pub fn check_grants(&self, vhost: &Vhost, grants: &Grants) -> Result<(), Error> {
        if grants.may_write_anything() {
            return Ok(());
        }
        grants.check_publish(vhost, self.exchange, &self.routing(0))
    }

    /// Makes every check, and replaces the contents of `queues` with the queues that the message reaches.
    ///
    /// `serial` must differ from message to message, for exchanges that pick at random.
    #[inline(always)]
    pub fn check_and_route(
        &self,
        vhost: &Vhost,
        user: &User,
        grants: &Grants,
        serial: u64,
        queues: &mut Vec<QueueAddress>,
    ) -> Result<Routed, Error> {
        self.check_grants(vhost, grants)?;
        let exchange = vhost.exchange_to_publish_to(self.exchange)?;
        let mut flags = user.check_properties(self.properties)?;
        flags.set(Flags::BLIND_COPIES, self.headers.copies.has_blind);
        let decided_by = vhost.route(exchange, &self.routing(serial), queues);
        let exchange_id = exchange.map_or(0, |exchange| exchange.id);
        let mut envelope = EnvelopeBuf::of_amqp(self.properties);
        if let Some(delay) = self.headers.delays.in_queue {
            envelope.add_delay(delay);
            flags.insert(Flags::ASKS_FOR_DELAY);
        }
        Ok(Routed { exchange_id, flags, envelope, decided_by })
    }

    /// Routes a message of the broker's own, or one on trial. It needs no permission, and may go to an internal exchange.
    pub fn route_unchecked(&self, vhost: &Vhost, serial: u64) -> Vec<QueueAddress> {
        let mut queues = Vec::new();
        let exchange = vhost.find_exchange(self.exchange);
        if exchange.is_some() || self.exchange.is_empty() {
            vhost.route(exchange, &self.routing(serial), &mut queues);
        }
        queues
    }

    #[inline(always)]
    pub fn parts<'b>(&'b self, routed: &'b Routed, body: Body<'b>) -> MessageParts<'b> {
        MessageParts {
            exchange: self.exchange,
            routing_key: self.routing_key,
            envelope: routed.envelope.as_envelope(),
            properties: self.encoded_properties,
            body,
            flags: routed.flags,
        }
    }

    #[inline(always)]
    fn routing(&self, serial: u64) -> Routing<'_> {
        Routing {
            key: self.routing_key,
            copies: &self.headers.copies.keys,
            headers: self.properties.headers.unwrap_or_default(),
            properties: self.encoded_properties,
            serial,
        }
    }
}

impl Routed {
    /// The default exchange has the id 0.
    #[inline]
    pub fn exchange_id(&self) -> u64 {
        self.exchange_id
    }

    #[inline]
    pub fn decided_by(&self) -> DecidedBy {
        self.decided_by
    }
}

/// Gives the queues of a message that the broker sends on from a queue.
pub(super) fn route_again(
    message: &MessageParts<'_>,
    vhost: &Name,
    catalog: &Catalog,
    serial: u64,
) -> Vec<QueueAddress> {
    // A policy may name the event exchange for dead letters, which would then pass for events.
    if Resource::exchange(vhost, message.exchange).is_event_exchange() {
        return Vec::new();
    }
    let properties = Properties::decode(message.properties).unwrap_or_default();
    let headers = BrokerHeaders::of(properties.headers.filter(|_| !message.envelope.ignores_copies()));
    let (Ok(vhost), Ok(headers)) = (catalog.vhost(vhost), headers) else { return Vec::new() };
    Publish::with_headers(message.exchange, message.routing_key, &properties, message.properties, headers)
        .route_unchecked(vhost, serial)
}
