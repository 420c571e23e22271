//! Assembles a published message, routes it, and sends it to its queues.

use std::time::Duration;

use bytes::Bytes;

use super::{Channel, ConnectionState, Context, direct_reply::PSEUDO_QUEUE};
use crate::{
    amqp::{
        ContentHeader, Exception, Frame, FrameKind, Properties, ReplyCode, ShortStr,
        method::{BasicPublish, BasicReturn},
    },
    model::{Body, EnvelopeBuf, Flags, Flow, LARGE_BODY_MIN, MessageParts, Name, Timestamp},
    protocol::amqp091::{Fault, usage::STALL_MAX},
    routing::{Copies, Routing},
};

pub const BODY_SIZE_MAX: u64 = 16 << 20;
/// The credit that each copy takes besides the message itself, so that a wide fanout is not free.
const COST_PER_QUEUE: usize = 32;

/// A message whose frames did not arrive together.
pub(super) struct Incoming {
    exchange: Name,
    routing_key: Name,
    mandatory: bool,
    /// The properties and the body's size.
    header: Option<(Vec<u8>, usize)>,
    body: Vec<u8>,
    /// All of its size is claimed at once, so that it can wait for room. That is for one message of a connection only,
    /// since a size costs nothing to announce.
    claims_all: bool,
    /// It is nacked once all its frames have come.
    is_refused: bool,
    last_frame_at: Timestamp,
}

impl Channel {
    #[inline]
    pub(super) fn begin_publish(
        &mut self,
        method: BasicPublish<'_>,
        input: &mut &[u8],
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if method.immediate {
            return Err(ReplyCode::NotImplemented.because("immediate=true"));
        }
        match ContentHeader::take_with_body(input, self.address.number, link.output.frame_max()) {
            Some((properties, body)) if body.len() < LARGE_BODY_MIN => {
                self.publish(method, properties, Body::Copied(body), link, context)
            }
            Some((properties, body)) => {
                self.publish(method, properties, Body::Shared(&Bytes::copy_from_slice(body)), link, context)
            }
            None => {
                self.incoming = Some(Box::new(Incoming {
                    exchange: method.exchange.into(),
                    routing_key: method.routing_key.into(),
                    mandatory: method.mandatory,
                    header: None,
                    body: Vec::new(),
                    claims_all: link.claims.holdings.gathered == self.holdings.gathered,
                    is_refused: false,
                    last_frame_at: context.now,
                }));
                Ok(())
            }
        }
    }

    pub(super) fn continue_publish(
        &mut self,
        frame: Frame<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let Some(mut incoming) = self.incoming.take() else {
            return Err(ReplyCode::UnexpectedFrame.because("expected a method frame, got content"));
        };
        incoming.add(frame)?;
        match *incoming {
            Incoming { header: Some((_, size)), body, is_refused: true, .. } if body.len() == size => {
                self.recount(link);
                self.refuse_publish(link, context);
                Ok(())
            }
            Incoming { header: Some((properties, size)), body, exchange, routing_key, mandatory, .. }
                if body.len() == size =>
            {
                let (exchange, routing_key) = (exchange.as_short(), routing_key.as_short());
                let method = BasicPublish { exchange, routing_key, mandatory, immediate: false };
                self.recount(link);
                let body = Bytes::from(body);
                let body = if size < LARGE_BODY_MIN { Body::Copied(&body) } else { Body::Shared(&body) };
                self.publish(method, &properties, body, link, context)
            }
            _ => {
                incoming.last_frame_at = context.now;
                self.incoming = Some(incoming);
                self.claim_gathered(link, context)
            }
        }
    }

    /// The broker reads on after a pause, which was not the client's doing.
    pub(in crate::protocol::amqp091) fn expect_more_from(&mut self, now: Timestamp) {
        self.incoming.iter_mut().for_each(|incoming| incoming.last_frame_at = now);
    }

    /// Whether a message is coming in, and has had a frame lately.
    pub(in crate::protocol::amqp091) fn has_grown_within(&self, time: Duration, now: Timestamp) -> bool {
        self.incoming.as_ref().is_some_and(|incoming| now.since(incoming.last_frame_at) < time)
    }

    /// Closes the channel if it has left a message half sent.
    pub(in crate::protocol::amqp091) fn check_incoming(&mut self, link: &ConnectionState, now: Timestamp) {
        if self.incoming.as_ref().is_some_and(|incoming| now.since(incoming.last_frame_at) >= STALL_MAX) {
            let exception = ReplyCode::PreconditionFailed
                .because("a half-received message has not grown for 10 s, and others need its memory");
            self.close_if_open(Fault { exception, method: BasicPublish::ID }, link);
        }
    }

    #[inline]
    fn publish(
        &mut self,
        BasicPublish { exchange, routing_key, mandatory, .. }: BasicPublish<'_>,
        encoded_properties: &[u8],
        body: Body<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let properties = Properties::decode(encoded_properties)?;
        let (mut copies, headers) = (Copies::default(), properties.headers.unwrap_or_default());
        if properties.headers.is_some() {
            copies.add_from(headers)?;
        }
        let serial = context.outbox.publishes();
        let routing =
            Routing { key: routing_key, copies: &copies.keys, headers, properties: encoded_properties, serial };
        let vhost = context.catalog.vhost(&link.vhost)?;
        if !link.grants.may_write_anything() {
            link.grants.check_publish(vhost, exchange, &routing)?;
        }
        let source = vhost.exchange_to_publish_to(exchange)?;
        let mut flags = link.user.check_properties(&properties)?;
        flags.set(Flags::BLIND_COPIES, copies.has_blind);
        vhost.route(source, &routing, &mut context.routes);
        let source = source.map_or(0, |exchange| exchange.id);

        let envelope = EnvelopeBuf::of_amqp(&properties);
        let mut parts = MessageParts {
            exchange,
            routing_key,
            envelope: envelope.as_envelope(),
            properties: encoded_properties,
            body,
            flags,
        };
        let rewritten;
        if properties.reply_to.is_some_and(|reply_to| reply_to == PSEUDO_QUEUE) {
            rewritten = self.with_reply_address(encoded_properties)?;
            link.output.check_grown(rewritten.len())?;
            parts.properties = &rewritten;
        }
        match &mut self.transaction {
            Some(transaction) => {
                transaction.hold(&parts, &context.routes, source, mandatory)?;
                self.claim_gathered(link, context)?;
            }
            None => self.send_to_routes(&parts, source, mandatory, link, context),
        }
        Ok(())
    }

    /// Sends a message to the queues in `context.routes`.
    #[inline(always)]
    pub(super) fn send_to_routes(
        &mut self,
        parts: &MessageParts<'_>,
        exchange: u64,
        mandatory: bool,
        link: &mut ConnectionState,
        context: &mut Context,
    ) {
        if context.routes.is_empty() {
            self.meter.add(if mandatory { Flow::ReturnUnroutable } else { Flow::DropUnroutable }, 1, context.now);
            let (vhost, exchange) = ((self.vhost_id, &link.vhost), (exchange, parts.exchange));
            context.traffic.add_unroutable(vhost, exchange, mandatory, context.now);
        }
        if context.routes.is_empty() && mandatory {
            let (reply_code, reply_text) = (ReplyCode::NoRoute as u16, ShortStr::truncated(ReplyCode::NoRoute.name()));
            let returned =
                BasicReturn { reply_code, reply_text, exchange: parts.exchange, routing_key: parts.routing_key };
            link.output.message(self.address.number, &returned, parts);
        }
        let is_stored = context.routes.iter().any(|queue| queue.stores(parts.flags.contains(Flags::PERSISTENT)));
        let confirm_to =
            self.await_publish(parts.size() + COST_PER_QUEUE * context.routes.len(), is_stored, link, context);
        context.outbox.publish(parts, &context.routes, confirm_to);
        context.traffic.body_sizes.record(parts.body.as_bytes().len() as u64);
        self.note_publish(exchange, context);
    }
}

impl Incoming {
    pub(super) fn refused(now: Timestamp) -> Self {
        Self {
            exchange: Name::default(),
            routing_key: Name::default(),
            mandatory: false,
            header: None,
            body: Vec::new(),
            claims_all: false,
            is_refused: true,
            last_frame_at: now,
        }
    }

    pub(super) fn size(&self) -> usize {
        let Some((properties, size)) = &self.header else { return 0 };
        properties.len() + if self.claims_all { *size } else { self.body.len() }
    }

    fn add(&mut self, frame: Frame<'_>) -> Result<(), Exception> {
        match (&self.header, frame.kind) {
            (None, FrameKind::Header) => {
                let ContentHeader { class, body_size, properties } = ContentHeader::decode(frame.payload)?;
                if class != ContentHeader::BASIC {
                    let refusal = format_args!("expected a content header for class 60, got one for class {class}");
                    return Err(ReplyCode::UnexpectedFrame.because(refusal));
                }
                if body_size > BODY_SIZE_MAX {
                    return Err(ReplyCode::PreconditionFailed.because(format_args!(
                        "message size {body_size} is larger than configured max size {BODY_SIZE_MAX}"
                    )));
                }
                self.header = Some((properties.to_vec(), body_size as usize));
            }
            (&Some((_, size)), FrameKind::Body) => {
                let received = self.body.len() + frame.payload.len();
                if received > size {
                    return Err(
                        ReplyCode::FrameError.because(format_args!("body longer than the announced {size} bytes"))
                    );
                }
                // Unless the announced size is accounted for, it only caps the buffer's growth.
                if received > self.body.capacity() {
                    let capacity = if self.claims_all { size } else { (received * 4).min(size) };
                    self.body.reserve_exact(capacity - self.body.len());
                }
                self.body.extend_from_slice(frame.payload);
            }
            (None, _) => return Err(ReplyCode::UnexpectedFrame.because("expected a content header")),
            (Some(_), _) => return Err(ReplyCode::UnexpectedFrame.because("expected a content body")),
        }
        Ok(())
    }
}
