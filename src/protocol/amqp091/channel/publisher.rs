//! Turns `basic.publish` and its content frames into a publish of the channel's endpoint.

use std::{iter, time::Duration};

use bytes::Bytes;

use super::{
    direct_reply::{self, PSEUDO_QUEUE},
    extension::{self, Extension},
    incoming::{self, Incoming},
    observing,
    repeats::{ActedOn, Template},
    state::{ChannelState, Operation},
    transaction::{self, HeldPublish},
};
use crate::{
    amqp::{ContentHeader, Exception, Frame, Properties, ReplyCode, ShortStr, method::*},
    catalog::DecidedBy,
    endpoint::{BrokerHeaders, ConfirmMode, DelayHeaders, Publish},
    model::{Body, LARGE_BODY_MIN, MessageParts, PACKED_SIZE_MAX, QueueAddress, Timestamp},
    protocol::amqp091::{ConnectionState, Context, Unroutable, usage::Usage},
};

#[derive(Default)]
pub(super) struct Publisher {
    incoming: Option<Box<Incoming>>,
    /// The client has sent `confirm.select`.
    is_confirming: bool,
}

impl Publisher {
    /// Takes the message's content frames from `input` too, if they are all there, and any repeats of it that follow.
    #[inline(never)]
    pub(super) fn begin<'a>(
        &mut self,
        (frame, method): (Frame<'a>, BasicPublish<'a>),
        input: &mut &'a [u8],
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if method.immediate {
            return Err(ReplyCode::NotImplemented.because("immediate=true"));
        }
        let (number, frame_max) = (channel.number(), connection.output.frame_max());
        let Some((properties, bytes)) = ContentHeader::take_with_body(input, number, frame_max) else {
            let is_alone = connection.reservations.usage().assembly == channel.usage.assembly;
            self.incoming = Some(Box::new(Incoming::new(method, is_alone, context.now)));
            return Ok(());
        };
        if bytes.len() > context.settings.body_size_max {
            return Err(incoming::too_large(bytes.len() as u64, context.settings.body_size_max));
        }
        let large = (bytes.len() >= LARGE_BODY_MIN).then(|| Bytes::copy_from_slice(bytes));
        let body = large.as_ref().map_or(Body::Copied(bytes), Body::Shared);
        // A gate or a tracer must see each publish, so while there is one, no repeats are taken here.
        let frame_and_input = (!context.gates_publishes && !connection.is_traced).then_some((frame, input));
        self.publish(method, (properties, body), frame_and_input, channel, connection, context)
    }

    /// Begins a publish that is nacked once its content frames have come.
    pub(super) fn begin_refused(&mut self, now: Timestamp) {
        self.incoming = Some(Box::new(Incoming::refused(now)));
    }

    pub(super) fn add_content(
        &mut self,
        frame: Frame<'_>,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let Some(mut incoming) = self.incoming.take() else {
            return Err(ReplyCode::UnexpectedFrame.because("expected a method frame, got content"));
        };
        incoming.add(frame, context.settings.body_size_max, context.now)?;
        if !incoming.is_complete() {
            self.incoming = Some(incoming);
            return self.reserve_assembly(channel, connection, context);
        }
        self.update_usage(channel, connection);
        let Some(message) = incoming.finish() else {
            channel.schedule_flush(connection);
            channel.endpoint.refuse_publish(&mut context.outbox);
            channel.counters.note_publish_to_confirm();
            return Ok(());
        };
        let body = &message.body;
        let body = if body.len() < LARGE_BODY_MIN { Body::Copied(body) } else { Body::Shared(body) };
        self.publish(message.method(), (&message.properties, body), None, channel, connection, context)
    }

    /// Given the publish's method frame and the input after the message, it takes the repeats from that input too.
    #[inline(always)]
    fn publish(
        &self,
        BasicPublish { exchange, routing_key, mandatory, .. }: BasicPublish<'_>,
        (encoded_properties, body): (&[u8], Body<'_>),
        frame_and_input: Option<(Frame<'_>, &mut &[u8])>,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        if extension::is_addressed(exchange, routing_key) {
            return self.extend(encoded_properties, channel, connection, context);
        }
        let (properties, headers) = BrokerHeaders::find(encoded_properties)?;
        let mut headers = BrokerHeaders::of(headers)?;
        headers.delays.fit_to_level(&context.catalog, &context.health, context.now)?;
        let publish = Publish::with_headers(exchange, routing_key, &properties, encoded_properties, headers);
        let vhost = context.catalog.vhost(&connection.vhost)?;
        let serial = context.outbox.publishes();
        let routed =
            publish.check_and_route(vhost, &connection.user, &connection.grants, serial, &mut context.routes)?;

        let mut message = publish.parts(&routed, body);
        let rewritten;
        if properties.reply_to.is_some_and(|reply_to| reply_to == PSEUDO_QUEUE) {
            rewritten = direct_reply::with_reply_address(encoded_properties, channel)?;
            connection.output.check_grown(rewritten.len())?;
            message.properties = &rewritten;
        }
        if connection.is_traced {
            observing::trace_publish(&message, channel.number(), connection, context);
        }
        if let Some(transaction) = &mut channel.transaction {
            transaction.hold_publish(&message, &context.routes, routed.exchange_id(), mandatory)?;
            return self.reserve_assembly(channel, connection, context);
        }
        self.send(&message, routed.exchange_id(), mandatory, channel, connection, context);
        if let Some((method, input)) = frame_and_input
            && method.is_repeated_in(input)
            && routed.decided_by() == DecidedBy::Keys
            && let &[queue] = &context.routes[..]
            && publish.headers().copies.is_empty()
            // No repeat is larger than a packed message, so none needs its size checked against a higher limit.
            && context.settings.body_size_max >= PACKED_SIZE_MAX
            && let Some(properties) = ActedOn::of(&properties)
        {
            let delays = Some(publish.headers().delays).filter(|delays| *delays != DelayHeaders::default());
            let template = Template { method, message, properties, delays, frame_max: connection.output.frame_max() };
            self.send_repeats(&template, queue, input, channel, connection, context);
        }
        Ok(())
    }

    /// An extension is no part of a transaction, since a commit would come too late for it.
    #[cold]
    fn extend(
        &self,
        properties: &[u8],
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let is_held = Extension::read(&Properties::decode(properties)?, context.now)?.apply(channel, connection);
        if self.is_confirming {
            channel.schedule_flush(connection);
            connection.credit_used += channel.endpoint.answer_publish(is_held, &mut context.outbox).cost;
            channel.counters.note_publish_to_confirm();
        }
        Ok(())
    }

    /// The `template` has just been sent to `queue`.
    #[inline(never)]
    fn send_repeats(
        &self,
        template: &Template<'_>,
        queue: QueueAddress,
        input: &mut &[u8],
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) {
        let mut rest = *input;
        let repeats = iter::from_fn(
            #[inline(always)]
            || {
                let message = template.take_repeat(&mut rest)?;
                context.traffic.body_sizes.record(message.body.as_bytes().len() as u64);
                Some(message)
            },
        );
        let (count, cost) =
            channel.endpoint.publish_more(repeats, queue, connection.credit_left(), &mut context.outbox);
        *input = rest;
        connection.credit_used += cost;
        connection.affinity.count(queue.shard(), count);
        if count > 0 {
            context.traffic.publishers.add((connection.id.0, connection.client()), &[queue], count, context.now);
        }
        channel.counters.note_repeats(count, self.is_confirming);
    }

    /// Sends a message to the queues in `context.routes`.
    #[inline(always)]
    fn send(
        &self,
        message: &MessageParts<'_>,
        exchange_id: u64,
        mandatory: bool,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) {
        if context.routes.is_empty() {
            let unroutable = Unroutable { message, client: connection.client(), is_returned: mandatory };
            channel.counters.count_unroutable(&connection.vhost, exchange_id, unroutable, context);
            if mandatory {
                return_unroutable(message, channel.number(), connection);
            }
        }
        channel.schedule_flush(connection);
        let published = channel.endpoint.publish(message, &context.routes, &mut context.outbox);
        connection.credit_used += published.cost;
        for queue in &context.routes {
            connection.affinity.count(queue.shard(), 1);
        }
        if !connection.route_sampler.skips(context.now) {
            observing::sample_routes(connection, context);
        }
        channel.counters.note_publish(exchange_id, message.body.as_bytes().len(), context);
        if self.is_confirming {
            channel.counters.note_publish_to_confirm();
        }
    }

    pub(super) fn select_confirms(
        &mut self,
        select: ConfirmSelect,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
    ) -> Result<(), Exception> {
        if channel.transaction.is_some() {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        self.is_confirming = true;
        channel.endpoint.set_confirm_mode(ConfirmMode::On);
        channel.answer(select.nowait, &ConfirmSelectOk {}, connection);
        Ok(())
    }

    pub(super) fn select_transactions(
        &self,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
    ) -> Result<(), Exception> {
        if self.is_confirming {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        channel.transaction.get_or_insert_default();
        // A commit must learn of refusals.
        channel.endpoint.set_confirm_mode(ConfirmMode::On);
        channel.send(&TxSelectOk {}, connection);
        Ok(())
    }

    /// Sends what the transaction holds. The channel answers once the endpoint has every receipt.
    pub(super) fn commit(
        &self,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let (publishes, settlements) = channel.transaction.as_mut().ok_or_else(transaction::not_selected)?.take();
        for HeldPublish { message, queues, exchange_id, mandatory } in publishes {
            context.routes = queues;
            context.catalog.refresh_addresses(&mut context.routes);
            self.send(&message.view().parts(), exchange_id, mandatory, channel, connection, context);
        }
        for (run, outcome) in settlements {
            channel.schedule_flush(connection);
            channel.counters.note_settlement(&run, outcome);
            channel.endpoint.settle_with_receipt(run, outcome, &mut context.outbox);
        }
        channel.wait(TxCommit::ID, false, Operation::Commit);
        Ok(())
    }

    pub(super) fn is_confirming(&self) -> bool {
        self.is_confirming
    }

    #[inline]
    pub(super) fn expects_content(&self) -> bool {
        self.incoming.is_some()
    }

    pub(super) fn drop_incoming(&mut self) {
        self.incoming = None;
    }

    /// How long the half-received message has had no frame. `None` means that there is no such message.
    pub(super) fn stalled_for(&self, now: Timestamp) -> Option<Duration> {
        self.incoming.as_ref().map(|incoming| incoming.stalled_for(now))
    }

    pub(super) fn reset_stall_timer(&mut self, now: Timestamp) {
        if let Some(incoming) = &mut self.incoming {
            incoming.reset_stall_timer(now);
        }
    }

    /// The bytes of the half-received message and of the open transaction.
    #[inline]
    pub(super) fn assembly_size(&self, channel: &ChannelState) -> usize {
        let incoming = self.incoming.as_ref().map_or(0, |incoming| incoming.size());
        incoming + channel.transaction.as_ref().map_or(0, |transaction| transaction.size())
    }

    fn update_usage(&self, channel: &mut ChannelState, connection: &mut ConnectionState) {
        let usage = Usage { assembly: self.assembly_size(channel), ..channel.usage };
        connection.reservations.update_usage(&mut channel.usage, usage);
    }

    /// Call it when the half-received message or the transaction may have grown.
    fn reserve_assembly(
        &self,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> Result<(), Exception> {
        let size_before = channel.usage.assembly;
        self.update_usage(channel, connection);
        match channel.usage.assembly.saturating_sub(size_before) {
            0 => Ok(()),
            growth => connection.reserve_assembly(channel.number(), growth, context),
        }
    }
}

#[cold]
fn return_unroutable(message: &MessageParts<'_>, channel: u16, connection: &mut ConnectionState) {
    let method = BasicReturn {
        reply_code: ReplyCode::NoRoute as u16,
        reply_text: ShortStr::truncated(ReplyCode::NoRoute.name()),
        exchange: message.exchange,
        routing_key: message.routing_key,
    };
    connection.output.message(channel, &method, message);
}
