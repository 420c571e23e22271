//! One channel.
//!
//! A channel has at most one operation open with a queue or the catalog. While it waits, its frames are
//! held, so that answers keep the order of requests; the connection's other channels go on.

mod access;
mod binding;
mod closing;
mod consuming;
mod counting;
mod direct_reply;
mod gating;
mod holding;
mod ledger;
mod publishing;
mod receipts;
mod settling;
mod topology;
mod transaction;
mod window;

use std::sync::Arc;

use bytes::{Buf, BytesMut};

pub use self::publishing::BODY_SIZE_MAX;
use self::{
    closing::Closing,
    consuming::{NewConsumer, Subscriptions},
    direct_reply::ReplyConsumer,
    gating::{Gate, LeaseWait},
    ledger::Ledger,
    publishing::Incoming,
    receipts::Receipts,
    transaction::Transaction,
    window::Window,
};
use super::{ConnectionState, Context, Fault, Publishes, usage::Usage};
use crate::{
    amqp::{Exception, FRAME_END, Frame, FrameKind, Method, MethodId, ReplyCode, frame_start, method::*},
    catalog::{Command, NO_LEASE, Permit, QueueEntry, QueueSpec},
    mail::{Event, QueueCall, Reply, Request},
    model::{ChannelAddress, ConsumerId, Meter, Name, QueueAddress},
};

pub(super) struct Channel {
    address: ChannelAddress,
    state: State,
    pending: Option<Pending>,
    held: BytesMut,
    /// The first held frame is a publish that has had to wait for the node's lease.
    awaits_lease: bool,
    lease_wait: LeaseWait,
    /// The client went while a publish waited for the lease. The held frames go on without it.
    outlasts_client: bool,
    /// The connection is ending: close without a word, once the held frames are done.
    abandoned: bool,
    incoming: Option<Box<Incoming>>,
    receipts: Receipts,
    subscriptions: Subscriptions,
    ledger: Ledger,
    window: Window,
    transaction: Option<Box<Transaction>>,
    reply_consumer: Option<ReplyConsumer>,
    /// What an empty queue name stands for.
    last_declared: Option<Name>,
    /// Of its user, while it is open.
    seat: Option<Permit>,
    /// As its connection has them in its sum.
    holdings: Usage,
    vhost_id: u64,
    uncounted: Publishes,
    uncounted_acks: u64,
    meter: Meter,
}

enum State {
    Closed,
    Open,
    Closing(Closing),
    AwaitingCloseOk,
}

/// The operation that the channel waits on.
struct Pending {
    method: MethodId,
    nowait: bool,
    operation: Operation,
}

enum Operation {
    /// Sends `answer` after this many replies.
    Await {
        replies: usize,
        answer: Method<'static>,
    },
    DeclareQueue(Arc<QueueSpec>),
    InspectQueue(QueueEntry),
    Purge(QueueEntry),
    DeleteQueue,
    CreateReplyQueue(Name, NewConsumer),
    /// Ends with the receipts, not with a reply.
    Commit,
    Consume(ConsumerId, QueueEntry),
    Cancel(ConsumerId),
    Get {
        queue: QueueEntry,
        no_ack: bool,
    },
}

impl Channel {
    pub(super) fn new(address: ChannelAddress, vhost_id: u64) -> Self {
        Self {
            address,
            state: State::Closed,
            pending: None,
            held: BytesMut::new(),
            awaits_lease: false,
            lease_wait: LeaseWait::None,
            outlasts_client: false,
            abandoned: false,
            incoming: None,
            receipts: Receipts::default(),
            subscriptions: Subscriptions::default(),
            ledger: Ledger::default(),
            window: Window::default(),
            transaction: None,
            reply_consumer: None,
            last_declared: None,
            seat: None,
            holdings: Usage::default(),
            vhost_id,
            uncounted: Publishes::default(),
            uncounted_acks: 0,
            meter: Meter::default(),
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.state, State::Closed) && self.held.is_empty()
    }

    /// Takes `frame`, and from `input` the frames that follow it for as long as they are this channel's.
    pub(super) fn read<'a>(
        &mut self,
        mut frame: Frame<'a>,
        input: &mut &'a [u8],
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        loop {
            if self.is_waiting() || !self.held.is_empty() || self.is_gated(frame, context) {
                self.hold(frame, link);
            } else {
                self.handle_frame(frame, input, link, context)?;
            }
            let mut rest = *input;
            match Frame::take(&mut rest, link.output.frame_max()) {
                Ok(Some(next)) if next.channel == frame.channel && link.takes_input() => (frame, *input) = (next, rest),
                _ => return Ok(()),
            }
        }
    }

    pub(super) fn handle_event(
        &mut self,
        event: Event,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        match event {
            Event::Reply(reply) => return self.handle_reply(reply, link, context),
            Event::Receipt { group } => self.take_receipt(group, link, context),
            Event::Refused { number } => self.receipts.note_refusal(number),
            Event::Cancelled(consumer) => self.cancelled_by_queue(consumer, link),
            Event::CreditRequest { consumer, slots } => self.answer_credit_request(consumer, slots, context),
            Event::CreditReturn { slots } => self.window.release(slots),
            Event::Deliver(_) => unreachable!("the connection hands deliveries over together with their messages"),
        }
        Ok(())
    }

    /// Does whatever the channel no longer has to wait for.
    pub(super) fn advance(&mut self, link: &mut ConnectionState, context: &mut Context) -> Result<(), Fault> {
        loop {
            if self
                .pending
                .take_if(|it| matches!(it.operation, Operation::Commit) && self.receipts.are_all_in())
                .is_some()
            {
                self.finish_commit(link)
                    .or_else(|exception| self.fail(Fault { exception, method: TxCommit::ID }, link))?;
            }
            self.advance_closing(link, context);
            if self.is_waiting() || self.held.is_empty() {
                break;
            }
            if link.is_congested() {
                link.was_congested = true;
                break;
            }
            if link.is_disconnected && self.awaits_lease {
                self.outlast_client(link);
                if self.is_waiting() {
                    continue;
                }
            }
            let gate = self.gate(link, context);
            if !matches!(gate, Gate::Alarm(_)) {
                self.awaits_lease = matches!(gate, Gate::AwaitLease);
            }
            match gate {
                Gate::Open => self.replay_held_frame(link, context)?,
                Gate::Alarm(_) if link.is_disconnected => self.drop_held_frames(link),
                Gate::Alarm(reason) => break link.block(reason),
                Gate::AwaitLease => break link.block(NO_LEASE),
                Gate::AwaitHeader => break,
                Gate::Refuse => self.refuse_held_publish(link, context),
            }
        }
        self.offer_credit(context);
        self.count_acks(context);
        self.recount(link);
        Ok(())
    }

    /// Those that wait for a lease stay. With one, they would have been carried out when they came.
    pub(super) fn drop_held_frames(&mut self, link: &mut ConnectionState) {
        if !self.awaits_lease {
            link.held_size -= std::mem::take(&mut self.held).len();
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.pending.is_some() || matches!(self.state, State::Closing(_))
    }

    fn hold(&mut self, frame: Frame<'_>, link: &mut ConnectionState) {
        let before = self.held.len();
        self.held.extend_from_slice(&frame_start(frame.kind, frame.channel, frame.payload.len()));
        self.held.extend_from_slice(frame.payload);
        self.held.extend_from_slice(&[FRAME_END]);
        link.held_size += self.held.len() - before;
    }

    fn replay_held_frame(&mut self, link: &mut ConnectionState, context: &mut Context) -> Result<(), Fault> {
        let mut held = std::mem::take(&mut self.held);
        let mut rest = &held[..];
        let frame = first_frame(&mut rest);
        let result = self.handle_frame(frame, &mut rest, link, context);
        let size = held.len() - rest.len();
        link.held_size -= size;
        held.advance(size);
        if !held.is_empty() {
            self.held = held;
        }
        result
    }

    #[inline]
    fn handle_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        input: &mut &'a [u8],
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Fault> {
        let result = match (&self.state, frame.kind) {
            (_, FrameKind::Heartbeat) => Err(ReplyCode::UnexpectedFrame.because("a heartbeat on a channel")),
            (State::Open, FrameKind::Method) if self.incoming.is_none() => match BasicPublish::decode(frame.payload) {
                Some(Ok(publish)) => self.begin_publish(publish, input, link, context),
                _ => self.handle_method(frame.payload, link, context),
            },
            (State::Open, _) => self.continue_publish(frame, link, context),
            _ => self.handle_frame_while_closed(frame, link, context),
        };
        result.or_else(|exception| {
            let mut fault = Fault::in_frame(exception, frame);
            if frame.kind != FrameKind::Method && fault.exception.code().closes_only_channel() {
                fault.method = BasicPublish::ID;
            }
            self.fail(fault, link)
        })
    }

    fn handle_method(
        &mut self,
        payload: &[u8],
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        match Method::decode(payload)? {
            Method::BasicAck(ack) => self.ack(ack, context)?,
            Method::BasicNack(nack) => self.nack(nack, context)?,
            Method::BasicReject(BasicReject { delivery_tag, requeue }) => {
                self.nack(BasicNack { delivery_tag, requeue, multiple: false }, context)?;
            }
            Method::BasicRecover(BasicRecover { requeue }) => {
                self.recover(requeue, context)?;
                self.send(&BasicRecoverOk {}, link);
            }
            Method::BasicRecoverAsync(BasicRecoverAsync { requeue }) => self.recover(requeue, context)?,
            Method::BasicGet(get) => self.get(get, link, context)?,
            Method::BasicQos(qos) => self.set_qos(qos, link, context)?,
            Method::BasicConsume(consume) => self.consume(consume, link, context)?,
            Method::BasicCancel(cancel) => self.cancel(cancel, link, context),
            // Some clients answer the broker's cancel notice.
            Method::BasicCancelOk(_) => {}
            Method::ExchangeDeclare(declare) => self.declare_exchange(declare, link, context)?,
            Method::ExchangeDelete(delete) => self.delete_exchange(delete, link, context)?,
            Method::QueueDeclare(declare) => self.declare_queue(declare, link, context)?,
            Method::QueueBind(bind) => self.bind_queue(bind, link, context)?,
            Method::QueueUnbind(unbind) => self.unbind_queue(unbind, link, context)?,
            Method::QueuePurge(purge) => self.purge_queue(purge, link, context)?,
            Method::QueueDelete(delete) => self.delete_queue(delete, link, context)?,
            Method::ConfirmSelect(select) => self.select_confirms(select, link)?,
            Method::ChannelFlow(ChannelFlow { active: true }) => self.send(&ChannelFlowOk { active: true }, link),
            Method::ChannelFlow(_) => return Err(ReplyCode::NotImplemented.because("active=false")),
            Method::AccessRequest(_) => self.send(&AccessRequestOk { ticket: 1 }, link),
            Method::ChannelClose(_) => self.close_for_client(),
            Method::ChannelOpen(_) => return Err(ReplyCode::ChannelError.because("second 'channel.open' seen")),
            Method::ExchangeBind(bind) => self.set_exchange_binding(bind, true, link, context)?,
            Method::ExchangeUnbind(ExchangeUnbind { destination, source, routing_key, nowait, arguments }) => {
                let bind = ExchangeBind { destination, source, routing_key, nowait, arguments };
                self.set_exchange_binding(bind, false, link, context)?;
            }
            Method::TxSelect(_) => self.select_transactions(link)?,
            Method::TxCommit(_) => self.commit(link, context)?,
            Method::TxRollback(_) => {
                self.roll_back(link)?;
                self.send(&TxRollbackOk {}, link);
            }
            method => return Err(ReplyCode::CommandInvalid.because(format_args!("unexpected {}", method.label()))),
        }
        Ok(())
    }

    fn handle_reply(&mut self, reply: Reply, link: &mut ConnectionState, context: &mut Context) -> Result<(), Fault> {
        let Some(pending) = self.pending.take() else {
            self.consumer_answered_for_close();
            return Ok(());
        };
        let method = pending.method;
        let result = self.finish(pending, reply, link, context);
        result.or_else(|exception| self.fail(Fault { exception, method }, link))
    }

    fn finish(
        &mut self,
        pending: Pending,
        reply: Reply,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let Pending { method, nowait, operation } = pending;
        match (operation, reply) {
            (Operation::Consume(consumer, queue), reply) => {
                self.finish_consume(consumer, &queue, reply, nowait, link)?
            }
            (_, Reply::Refused(exception)) => return Err(exception.into()),
            (Operation::Await { replies: 1, answer }, _) => self.answer(nowait, &answer, link),
            (Operation::Await { replies, answer }, _) => {
                self.wait(method, nowait, Operation::Await { replies: replies - 1, answer });
            }
            (
                Operation::DeclareQueue(spec) | Operation::InspectQueue(QueueEntry { spec, .. }),
                Reply::Counts { messages, consumers },
            ) => self.finish_declare(&spec, messages, consumers, nowait, link),
            (Operation::DeclareQueue(spec), Reply::Done) => self.inspect_or_create(spec, nowait, context)?,
            (Operation::DeclareQueue(spec), _) => self.create_queue(spec, nowait, context),
            (Operation::Purge(_), Reply::Counts { messages, .. }) => {
                self.answer(nowait, &QueuePurgeOk { message_count: wire_count(messages) }, link);
            }
            (Operation::DeleteQueue, reply) => {
                let messages = if let Reply::Counts { messages, .. } = reply { messages } else { 0 };
                self.answer(nowait, &QueueDeleteOk { message_count: wire_count(messages) }, link);
            }
            (Operation::CreateReplyQueue(name, consumer), _) => {
                let queue = context.catalog.vhost(&link.vhost)?.queue(name.as_short())?.clone();
                self.start_consumer(queue, consumer, nowait, context);
            }
            (Operation::Commit, _) => unreachable!("a commit asks no question"),
            (Operation::Cancel(consumer), _) => self.finish_cancel(consumer, nowait, link),
            (Operation::Get { queue, no_ack }, reply @ (Reply::Got { .. } | Reply::Empty)) => {
                self.finish_get(&queue, no_ack, reply, link, context);
            }
            (Operation::InspectQueue(queue) | Operation::Purge(queue) | Operation::Get { queue, .. }, _) => {
                return Err(queue.spec.resource().not_found().into());
            }
        }
        Ok(())
    }

    fn wait(&mut self, method: MethodId, nowait: bool, operation: Operation) {
        self.pending = Some(Pending { method, nowait, operation });
    }

    fn ask(&self, queue: QueueAddress, call: QueueCall, context: &mut Context) {
        context.outbox.request(queue.shard(), Request::Call { from: self.address, queue, call });
    }

    fn change_catalog(&self, command: Command, context: &mut Context) {
        context.outbox.change_catalog(command, Some((self.address, Reply::Done)));
    }

    fn send(&self, method: &impl Outgoing, link: &mut ConnectionState) {
        link.send(self.address.number, method);
    }

    fn answer(&self, nowait: bool, method: &impl Outgoing, link: &mut ConnectionState) {
        if !nowait {
            self.send(method, link);
        }
    }
}

fn first_frame<'a>(held: &mut &'a [u8]) -> Frame<'a> {
    Frame::take(held, usize::MAX).ok().flatten().expect("only whole frames are held")
}

fn wire_count(messages: u64) -> u32 {
    messages.try_into().unwrap_or(u32::MAX)
}
