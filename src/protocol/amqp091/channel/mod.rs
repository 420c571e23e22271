//! One channel: a translator between AMQP frames and an [`Endpoint`](crate::endpoint::Endpoint).
//!
//! A channel has at most one operation open with a queue or the catalog. While it waits, its frames are held, so that
//! answers keep the order of requests. The connection's other channels go on.

mod access;
mod consumers;
mod counters;
mod direct_reply;
mod extension;
mod gate;
mod held;
mod incoming;
mod observing;
mod publisher;
mod quota_gate;
mod repeats;
mod replies;
mod settling;
mod state;
mod topology;
mod transaction;

use std::{mem, time::Duration};

use self::{
    consumers::Consumers,
    extension::Extension,
    gate::{GatedChannel, PublishGate, Verdict},
    held::HeldFrames,
    publisher::Publisher,
    quota_gate::QuotaGate,
    replies::Replies,
    state::{ChannelState, Operation, Pending},
    topology::Topology,
};
pub(super) use self::{gate::retry_after_alarm, quota_gate::BLOCKED_RETRY_DELAY};
use super::{
    ChannelReport, ConnectionState, Context, Fault, events,
    usage::{STALL_MAX, Usage},
};
use crate::{
    amqp::{Exception, Frame, FrameKind, Method, MethodId, ReplyCode, ShortStr, method::*},
    catalog::{Limit, NO_LEASE, Permit},
    endpoint::{Closed, EndpointEvent},
    mail::{Event, MessageReader, Outcome, Reply},
    model::{ChannelAddress, Timestamp},
};

/// The memory that an open channel takes, with the small buffers that it acquires.
const CHANNEL_SIZE: usize = size_of::<Channel>() + 512;

/// Frames go in through [`read`](Self::read), and mail through [`handle_event`](Self::handle_event). Call
/// [`advance`](Self::advance) after either, except after a delivery, and [`flush`](Self::flush) at the end of the turn.
pub(super) struct Channel {
    phase: Phase,
    state: ChannelState,
    held: HeldFrames,
    gate: PublishGate,
    quota_gate: QuotaGate,
    publisher: Publisher,
    consumers: Consumers,
    topology: Topology,
    /// The connection is ending, so the channel closes silently once its held frames are done.
    is_abandoned: bool,
    /// The client went while a publish waited for the lease. The held frames go on without it.
    outlasts_client: bool,
    /// It counts against its user's limit on channels while it is open.
    permit: Option<Permit>,
}

enum Phase {
    Closed,
    Open,
    /// The client hears of the close only when the endpoint has closed, so that it can rely on the requeues.
    Closing(CloseCause),
    AwaitingCloseOk,
}

enum CloseCause {
    Client,
    Fault(Box<Fault>),
    Abandoned,
    /// Only the consumers and their deliveries go. The channel is then open again.
    StopConsuming,
}

impl Channel {
    pub(super) fn new(address: ChannelAddress, vhost_id: u64) -> Self {
        Self {
            phase: Phase::Closed,
            state: ChannelState::new(address, vhost_id),
            held: HeldFrames::default(),
            gate: PublishGate::default(),
            quota_gate: QuotaGate::default(),
            publisher: Publisher::default(),
            consumers: Consumers::default(),
            topology: Topology::default(),
            is_abandoned: false,
            outlasts_client: false,
            permit: None,
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.phase, Phase::Closed) && self.held.is_empty()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.state.pending.is_some() || matches!(self.phase, Phase::Closing(_))
    }

    /// Whether the channel's next frame would only be held. A lone held frame may be a publish that waits for its header.
    pub(super) fn would_hold_next_frame(&self) -> bool {
        !self.held.is_empty() && self.held.first_two().1.is_some()
    }

    pub(super) fn awaits_lease(&self) -> bool {
        self.gate.awaits_lease()
    }

    pub(super) fn awaits_alarm(&self, connection: &ConnectionState, context: &Context) -> bool {
        self.is_open() && !self.held.is_empty() && gate::alarm_for(&self.held, connection, context).is_some()
    }

    #[inline]
    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    // From the client to the endpoint.

    /// Takes `frame`, and from `input` the frames that follow it for as long as they are this channel's.
    pub(super) fn read<'a>(
        &mut self,
        mut frame: Frame<'a>,
        input: &mut &'a [u8],
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        loop {
            let is_gated = quota_gate::stops(frame, connection) || gate::stops(frame, context);
            if self.is_waiting() || !self.held.is_empty() || (is_gated && self.is_open()) {
                self.hold(frame, connection, context.now);
            } else {
                self.handle_frame(frame, input, connection, context)?;
            }
            let mut rest = *input;
            match Frame::take(&mut rest, connection.output.frame_max()) {
                Ok(Some(next)) if next.channel == frame.channel && connection.takes_input() => {
                    frame = next;
                    *input = rest;
                }
                _ => return Ok(()),
            }
        }
    }

    fn hold(&mut self, frame: Frame<'_>, connection: &mut ConnectionState, now: Timestamp) {
        if self.held.ends_with_extension()
            && let Some(extension) = Extension::in_content_header(frame, now)
        {
            extension.apply_early(&mut self.state, connection);
        }
        self.held.push(frame, connection);
    }

    #[inline]
    fn handle_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        input: &mut &'a [u8],
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        let result = match (&self.phase, frame.kind) {
            (_, FrameKind::Heartbeat) => Err(ReplyCode::UnexpectedFrame.because("a heartbeat on a channel")),
            (Phase::Open, FrameKind::Method) if !self.publisher.expects_content() => {
                if let Some(Ok(publish)) = BasicPublish::decode(frame.payload) {
                    self.publisher.begin((frame, publish), input, &mut self.state, connection, context)
                } else if let Some(Ok(BasicAck { delivery_tag, multiple: false })) = BasicAck::decode(frame.payload)
                    && settling::ack_in_a_row(delivery_tag, input, &mut self.state, context)
                {
                    Ok(())
                } else {
                    self.handle_method(frame.payload, connection, context)
                }
            }
            (Phase::Open, _) => self.publisher.add_content(frame, &mut self.state, connection, context),
            _ => self.handle_frame_while_closed(frame, connection, context),
        };
        result.or_else(|exception| {
            let mut fault = Fault::in_frame(exception, frame);
            if frame.kind != FrameKind::Method && fault.exception.code().closes_only_channel() {
                fault.method = BasicPublish::ID;
            }
            self.fail(fault, connection)
        })
    }

    fn handle_method(
        &mut self,
        payload: &[u8],
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let Self { state: channel, publisher, consumers, topology, .. } = self;
        match Method::decode(payload)? {
            Method::BasicAck(ack) => self.settle(ack.delivery_tag, ack.multiple, Outcome::Acked, context)?,
            Method::BasicNack(BasicNack { delivery_tag, multiple, requeue }) => {
                self.settle(delivery_tag, multiple, settling::outcome_of_nack(requeue), context)?;
            }
            Method::BasicReject(BasicReject { delivery_tag, requeue }) => {
                self.settle(delivery_tag, false, settling::outcome_of_reject(requeue), context)?;
            }
            Method::BasicRecover(BasicRecover { requeue }) => {
                settling::recover(requeue, channel, context)?;
                channel.send(&BasicRecoverOk {}, connection);
            }
            Method::BasicRecoverAsync(BasicRecoverAsync { requeue }) => settling::recover(requeue, channel, context)?,
            Method::BasicGet(get) => {
                let queue = topology.readable_queue(get.queue, connection, context)?;
                consumers::get(queue, get.no_ack, channel, connection, context)?;
            }
            Method::BasicQos(qos) => consumers.set_qos(qos, channel, connection, context)?,
            Method::BasicConsume(consume) => {
                self.update_usage(connection);
                self.consumers.consume(consume, &self.topology, &mut self.state, connection, context)?;
            }
            Method::BasicCancel(cancel) => consumers.cancel(cancel, channel, connection, context),
            // Some clients answer the broker's cancel notice.
            Method::BasicCancelOk(_) => {}
            Method::ExchangeDeclare(declare) => topology::declare_exchange(declare, channel, connection, context)?,
            Method::ExchangeDelete(delete) => topology::delete_exchange(delete, channel, connection, context)?,
            Method::ExchangeBind(bind) => topology::bind_exchange(bind, channel, connection, context)?,
            Method::ExchangeUnbind(unbind) => topology::unbind_exchange(unbind, channel, connection, context)?,
            Method::QueueDeclare(declare) => topology::declare_queue(declare, channel, connection, context)?,
            Method::QueueBind(bind) => topology.bind_queue(bind, channel, connection, context)?,
            Method::QueueUnbind(unbind) => topology.unbind_queue(unbind, channel, connection, context)?,
            Method::QueuePurge(purge) => topology.purge_queue(purge, channel, connection, context)?,
            Method::QueueDelete(delete) => topology.delete_queue(delete, channel, connection, context)?,
            Method::ConfirmSelect(select) => publisher.select_confirms(select, channel, connection)?,
            Method::TxSelect(_) => publisher.select_transactions(channel, connection)?,
            Method::TxCommit(_) => publisher.commit(channel, connection, context)?,
            Method::TxRollback(_) => transaction::roll_back(channel, connection)?,
            Method::ChannelFlow(ChannelFlow { active: true }) => {
                channel.send(&ChannelFlowOk { active: true }, connection);
            }
            Method::ChannelFlow(_) => return Err(ReplyCode::NotImplemented.because("active=false")),
            Method::AccessRequest(_) => channel.send(&AccessRequestOk { ticket: 1 }, connection),
            Method::ChannelClose(_) => self.begin_closing(CloseCause::Client),
            Method::ChannelOpen(_) => return Err(ReplyCode::ChannelError.because("second 'channel.open' seen")),
            method => return Err(ReplyCode::CommandInvalid.because(format_args!("unexpected {}", method.label()))),
        }
        Ok(())
    }

    #[inline]
    fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome, context: &mut Context) -> Result<(), Exception> {
        let is_known = settling::settle(tag, multiple, outcome, &mut self.state, context);
        // Without a client, the delivery has gone back to its queue. An error would drop the publishes behind this frame.
        if is_known || self.outlasts_client {
            return Ok(());
        }
        Err(ReplyCode::PreconditionFailed.because(format_args!("unknown delivery tag {tag}")))
    }

    fn handle_frame_while_closed(
        &mut self,
        frame: Frame<'_>,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let method = (frame.kind == FrameKind::Method).then(|| MethodId::of(frame.payload));
        match (&self.phase, method) {
            (Phase::AwaitingCloseOk, Some(ChannelClose::ID)) => self.state.send(&ChannelCloseOk {}, connection),
            (_, Some(ChannelCloseOk::ID)) => self.phase = Phase::Closed,
            (_, Some(ChannelOpen::ID)) => {
                Method::decode(frame.payload)?;
                connection.reservations.reserve_channel_memory(CHANNEL_SIZE, context)?;
                self.permit = Some(context.catalog.take_permit(Limit::UserChannels, &connection.user.name)?);
                context.traffic.churn.channels_opened += 1;
                events::channel_created(self.state.number(), connection, context);
                self.phase = Phase::Open;
                self.state.send(&ChannelOpenOk {}, connection);
            }
            (Phase::AwaitingCloseOk, _) => {}
            (_, Some(_)) => return Err(ReplyCode::ChannelError.because("expected 'channel.open'")),
            (_, None) => return Err(ReplyCode::UnexpectedFrame.because("content on a channel that is not open")),
        }
        Ok(())
    }

    /// Asks for the receipts of this turn's publishes.
    pub(super) fn flush(&mut self, context: &mut Context) {
        self.state.counters.flush_publishes(context);
        self.state.endpoint.flush(&mut context.outbox);
    }

    // From the endpoint to the client.

    #[inline]
    pub(super) fn handle_event(
        &mut self,
        event: Event,
        messages: &mut MessageReader<'_>,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        let number = self.state.number();
        let ChannelState { endpoint, pending, transaction, counters, usage, .. } = &mut self.state;
        if connection.refuses_deliveries {
            endpoint.stop_deliveries();
        }
        let (mut reply, mut cancelled) = (None, None);
        endpoint.handle(event, messages, context.now, &mut context.outbox, |event| match event {
            EndpointEvent::Deliver(deliveries) => {
                counters.count_deliveries(&deliveries, &mut context.traffic, context.now);
                if let Some(deadline) = deliveries.ack_deadline {
                    connection.reservations.add_unacked_run(usage);
                    connection.check_acks_by(deadline);
                }
                if connection.is_traced {
                    let (tracer, ingress_max) = (&mut context.tracer, context.pools.ingress_max);
                    observing::trace_deliveries(&deliveries, number, connection, tracer, &context.catalog, ingress_max);
                }
                consumers::write_deliveries(number, deliveries, connection);
            }
            EndpointEvent::Withheld { queue, cost } => connection.add_delivered(queue.shard(), cost, 0),
            EndpointEvent::CreditReturned { cost } => connection.credit_used -= cost,
            // A transaction's publishes are answered together, by the answer to its commit.
            EndpointEvent::Confirmed { .. } if transaction.is_some() => {}
            EndpointEvent::Refused { .. } if let Some(transaction) = transaction => transaction.note_refusal(),
            EndpointEvent::Confirmed { number: delivery_tag, covers_earlier, count } => {
                counters.note_confirms(count);
                connection.send(number, &BasicAck { delivery_tag, multiple: covers_earlier });
            }
            EndpointEvent::Refused { number: delivery_tag } => {
                connection.send(number, &BasicNack { delivery_tag, multiple: false, requeue: false });
            }
            EndpointEvent::Cancelled(consumer) => {
                cancelled = self.consumers.cancelled_by_queue(number, &consumer, pending, connection)
            }
            EndpointEvent::Replied(answer) => reply = Some(answer),
        });
        if let Some((tag, queue)) = cancelled {
            events::consumer_deleted(number, &tag, &queue, connection, context);
        }
        match reply {
            Some(reply) => self.handle_reply(reply, connection, context),
            None => Ok(()),
        }
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        let pending = self.state.pending.take().expect("each call of the endpoint has its operation");
        let method = pending.method;
        let is_open = self.is_open();
        let Self { state: channel, consumers, topology, .. } = self;
        let result =
            Replies { channel, consumers, topology, is_open }.finish_operation(pending, reply, connection, context);
        result.or_else(|exception| self.fail(Fault { exception, method }, connection))
    }

    // Going on after a wait.

    /// Does whatever the channel no longer has to wait for.
    pub(super) fn advance(&mut self, connection: &mut ConnectionState, context: &mut Context) -> Result<(), Fault> {
        loop {
            if matches!(self.state.pending, Some(Pending { operation: Operation::Commit, .. }))
                && self.state.endpoint.has_all_receipts()
            {
                self.state.pending = None;
                if let Err(exception) = transaction::finish_commit(&self.state, connection) {
                    self.fail(Fault { exception, method: TxCommit::ID }, connection)?;
                }
            }
            self.advance_closing(connection, context);
            if self.is_waiting() || self.held.is_empty() || !self.advance_held(connection, context)? {
                break;
            }
        }
        self.state.endpoint.advance(&context.catalog, &mut context.outbox);
        self.state.counters.flush_answers(context);
        self.update_usage(connection);
        Ok(())
    }

    /// Deals with the first held frame. Returns false if that has to wait.
    #[inline(never)]
    fn advance_held(&mut self, connection: &mut ConnectionState, context: &mut Context) -> Result<bool, Fault> {
        if connection.is_congested() {
            connection.was_congested = true;
            return Ok(false);
        }
        if connection.is_disconnected && self.awaits_lease() {
            self.outlast_client(connection);
            if self.is_waiting() {
                return Ok(true);
            }
        }
        let channel = GatedChannel {
            is_open: self.is_open(),
            expects_content: self.publisher.expects_content(),
            awaits_answers: self.publisher.is_confirming() || self.state.transaction.is_some(),
            is_confirming: self.publisher.is_confirming(),
            has_deliveries: self.state.endpoint.unacked().runs() > 0,
            is_abandoned: self.is_abandoned,
            outlasts_client: self.outlasts_client,
        };
        match self.gate.decide(&self.held, channel, connection, context) {
            Verdict::Pass if !self.quota_gate.admits(&mut self.held, channel, connection, context) => return Ok(false),
            Verdict::Pass => {
                let mut held = mem::take(&mut self.held);
                let result = held.replay_first(connection, |frame, rest, connection| {
                    self.handle_frame(frame, rest, connection, context)
                });
                self.held = held;
                result?;
            }
            Verdict::Refuse => {
                self.held.drop_first(connection);
                if self.state.transaction.is_some() {
                    self.fail_transaction(connection);
                } else {
                    self.publisher.begin_refused(context.now);
                }
            }
            Verdict::Alarm(_) if connection.is_disconnected && !self.awaits_lease() => self.held.clear(connection),
            Verdict::Alarm(reason) => {
                connection.block(reason);
                retry_after_alarm(connection, context);
                return Ok(false);
            }
            Verdict::AwaitLease => {
                connection.block(NO_LEASE);
                return Ok(false);
            }
            Verdict::AwaitHeader => return Ok(false),
        }
        Ok(true)
    }

    /// The quotas have changed, so what was charged to the earlier ones no longer counts.
    pub(super) fn forget_quotas(&mut self) {
        self.quota_gate = QuotaGate::default();
        self.held.paid_end = 0;
        self.held.exempt_end = 0;
    }

    /// Frames that wait for a lease or a quota stay, because otherwise they would have been carried out when they came.
    pub(super) fn drop_held_frames(&mut self, connection: &mut ConnectionState) {
        if !self.awaits_lease() && !self.quota_gate.is_waiting() {
            self.held.clear(connection);
        }
    }

    /// The wait for a lease has no end, so the channel gives up all that other clients may need. It keeps only its frames.
    #[cold]
    fn outlast_client(&mut self, connection: &ConnectionState) {
        self.outlasts_client = true;
        if self.state.transaction.is_some() {
            // Its publishes must not take effect without its acknowledgements.
            self.fail_transaction(connection);
        } else if self.state.endpoint.is_consuming() {
            self.begin_closing(CloseCause::StopConsuming);
        }
    }

    /// A transaction has no nack, so it fails with its channel.
    fn fail_transaction(&mut self, connection: &ConnectionState) {
        let exception = ReplyCode::PreconditionFailed.because(format_args!("transaction rolled back: {NO_LEASE}"));
        self.close_if_open(Fault { exception, method: BasicPublish::ID }, connection);
    }

    // Limits and reports.

    #[inline]
    fn update_usage(&mut self, connection: &mut ConnectionState) {
        let is_closed = matches!(self.phase, Phase::Closed);
        let usage = Usage {
            assembly: self.publisher.assembly_size(&self.state),
            unacked_runs: self.state.endpoint.unacked().runs() + self.state.uncommitted_runs().len(),
            channel_memory: if is_closed { 0 } else { CHANNEL_SIZE + self.consumers.size() },
        };
        connection.reservations.update_usage(&mut self.state.usage, usage);
    }

    /// The broker reads on after a pause that was not the client's doing, so the pause does not count as a stall.
    pub(super) fn reset_stall_timer(&mut self, now: Timestamp) {
        self.publisher.reset_stall_timer(now);
    }

    /// Whether a message is coming in, and has had a frame within `time`.
    pub(super) fn has_grown_within(&self, time: Duration, now: Timestamp) -> bool {
        self.publisher.stalled_for(now).is_some_and(|stall| stall < time)
    }

    /// Closes the channel if its client has left a message half sent.
    pub(super) fn check_incoming(&mut self, connection: &ConnectionState, now: Timestamp) {
        if self.publisher.stalled_for(now).is_some_and(|stall| stall >= STALL_MAX) {
            let exception = ReplyCode::PreconditionFailed
                .because("a half-received message has not grown for 10 s, and others need its memory");
            self.close_if_open(Fault { exception, method: BasicPublish::ID }, connection);
        }
    }

    /// Returns the deliveries whose ack time-out has passed, and closes the channel after a consumer time-out.
    pub(super) fn check_acks(&mut self, connection: &mut ConnectionState, context: &mut Context) {
        settling::time_out(&mut self.state, connection, context);
        if let Err(exception) = settling::check_deadlines(&self.state, connection, context.now) {
            self.close_if_open(exception.into(), connection);
        }
    }

    /// Closes the channel if it holds what its user may no longer have.
    ///
    /// A cancel notice would not do. It gives no reason, some clients do not take one, and it would leave the client
    /// with its unacknowledged messages.
    pub(super) fn review_access(&mut self, connection: &ConnectionState, context: &Context) {
        if let Err(refusal) = access::check(&self.state, connection, context) {
            self.close_if_open(ReplyCode::AccessRefused.because(refusal.detail()).into(), connection);
        }
    }

    /// Gives `None` unless the channel is open.
    pub(super) fn report(&self, now: Timestamp) -> Option<ChannelReport> {
        if !self.is_open() {
            return None;
        }
        let ChannelState { endpoint, transaction, counters, .. } = &self.state;
        Some(ChannelReport {
            number: self.state.number(),
            confirms: self.publisher.is_confirming(),
            is_transactional: transaction.is_some(),
            prefetch: self.consumers.prefetch(),
            global_prefetch: endpoint.granted(),
            unacked: endpoint
                .unacked()
                .iter()
                .filter(|run| !run.has_timed_out())
                .map(|run| u64::from(run.count()))
                .sum(),
            unconfirmed: if self.publisher.is_confirming() { endpoint.unconfirmed() } else { 0 },
            uncommitted: transaction.as_ref().map_or(0, |transaction| transaction.publish_count()),
            uncommitted_acks: self.state.uncommitted_runs().map(|run| u64::from(run.count())).sum(),
            flows: counters.read(now),
            consumers: consumers::report(&self.state),
        })
    }

    // Closing.

    pub(super) fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    /// Closes the channel, or passes the fault on if it is the connection's.
    #[cold]
    fn fail(&mut self, fault: Fault, connection: &ConnectionState) -> Result<(), Fault> {
        if !fault.exception.code().closes_only_channel() {
            return Err(fault);
        }
        self.close_because(fault, connection);
        Ok(())
    }

    /// Closes the channel for a fault that no frame has caused, such as a timeout.
    pub(super) fn close_if_open(&mut self, fault: Fault, connection: &ConnectionState) {
        if self.is_open() {
            self.close_because(fault, connection);
        }
    }

    fn close_because(&mut self, fault: Fault, connection: &ConnectionState) {
        let (peer, channel) = (connection.addresses.peer, self.state.number());
        tracing::info!(%peer, channel, cause = fault.exception.to_string(), "closing channel");
        self.begin_closing(CloseCause::Fault(Box::new(fault)));
    }

    fn begin_closing(&mut self, cause: CloseCause) {
        self.publisher.drop_incoming();
        if let Some(transaction) = &mut self.state.transaction {
            transaction.discard(self.state.endpoint.unacked_mut());
        }
        match cause {
            CloseCause::StopConsuming => self.state.endpoint.close_subscriptions(),
            _ => self.state.endpoint.close(),
        }
        self.phase = Phase::Closing(cause);
    }

    #[inline]
    fn advance_closing(&mut self, connection: &mut ConnectionState, context: &mut Context) {
        if self.state.pending.is_some() {
            return;
        }
        let has_no_more_to_do = self.is_abandoned && self.held.is_empty();
        if has_no_more_to_do && self.is_open() {
            self.begin_closing(CloseCause::Abandoned);
        }
        if let Phase::Closing(_) = self.phase
            && let Some(Closed) = self.state.endpoint.poll_close(&mut context.outbox)
        {
            self.finish_closing(connection, context);
        }
        if has_no_more_to_do && matches!(self.phase, Phase::AwaitingCloseOk) {
            self.phase = Phase::Closed;
        }
    }

    fn finish_closing(&mut self, connection: &mut ConnectionState, context: &mut Context) {
        let Phase::Closing(cause) = mem::replace(&mut self.phase, Phase::Open) else {
            unreachable!("only a closing channel polls its endpoint")
        };
        match cause {
            CloseCause::StopConsuming => self.consumers.clear(self.state.number(), connection, context),
            CloseCause::Abandoned => self.reset(connection, context),
            CloseCause::Client => {
                self.reset(connection, context);
                self.state.send(&ChannelCloseOk {}, connection);
            }
            CloseCause::Fault(fault) => {
                self.reset(connection, context);
                let text = fault.exception.to_string();
                let close = ChannelClose {
                    reply_code: fault.exception.code() as u16,
                    reply_text: ShortStr::truncated(&text),
                    class_id: fault.method.class,
                    method_id: fault.method.method,
                };
                self.state.send(&close, connection);
                self.phase = Phase::AwaitingCloseOk;
            }
        }
    }

    /// Makes it a closed channel, which its held frames may open again.
    fn reset(&mut self, connection: &ConnectionState, context: &mut Context) {
        context.traffic.churn.channels_closed += 1;
        self.consumers.clear(self.state.number(), connection, context);
        events::channel_closed(self.state.number(), connection, context);
        self.state.counters.flush_publishes(context);
        self.state.counters.flush_answers(context);
        let closed = mem::replace(self, Self::new(self.state.endpoint.address(), connection.vhost_id));
        self.held = closed.held;
        self.is_abandoned = closed.is_abandoned;
        self.outlasts_client = closed.outlasts_client;
        self.state.usage = closed.state.usage;
    }
}
