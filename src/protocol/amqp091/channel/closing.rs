//! Opens and closes a channel.
//!
//! A channel stops its consumers, hands back what it holds, and waits until every shard that it worked with
//! has taken that in. Only then does the client hear of the close, so it can rely on all of this.

use super::{Channel, ConnectionState, Context, Fault, State, consuming::Subscriptions, holding::CHANNEL_SIZE};
use crate::{
    amqp::{Exception, Frame, FrameKind, Method, MethodId, ReplyCode, ShortStr, method::*},
    catalog::Limit,
    mail::QueueCall,
    model::ConsumerId,
};

pub(super) struct Closing {
    stage: Stage,
    answers_missing: usize,
    cause: Cause,
}

#[derive(Default)]
enum Cause {
    Client,
    Fault(Box<Fault>),
    #[default]
    Abandoned,
    /// Only the consumers and the deliveries go. The channel is then open again.
    StopConsuming,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    NotBegun,
    PausingConsumers,
    HandingBack,
}

impl Channel {
    pub(in crate::protocol::amqp091) fn abandon(&mut self) {
        self.abandoned = true;
    }

    pub(super) fn close_for_client(&mut self) {
        self.begin_closing(Cause::Client);
    }

    pub(super) fn stop_consuming(&mut self) {
        self.begin_closing(Cause::StopConsuming);
    }

    /// Closes the channel, or passes the fault on if it is the connection's.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault, link: &ConnectionState) -> Result<(), Fault> {
        if !fault.exception.code().closes_only_channel() {
            return Err(fault);
        }
        self.close_because(fault, link);
        Ok(())
    }

    /// For a fault that time has brought, and no frame.
    pub(in crate::protocol::amqp091) fn close_if_open(&mut self, fault: Fault, link: &ConnectionState) {
        if matches!(self.state, State::Open) {
            self.close_because(fault, link);
        }
    }

    fn close_because(&mut self, fault: Fault, link: &ConnectionState) {
        let (peer, channel) = (link.addresses.peer, self.address.number);
        tracing::info!(%peer, channel, cause = fault.exception.to_string(), "closing channel");
        self.begin_closing(Cause::Fault(Box::new(fault)));
    }

    pub(super) fn handle_frame_while_closed(
        &mut self,
        frame: Frame<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let method = (frame.kind == FrameKind::Method).then(|| MethodId::of(frame.payload));
        match (&self.state, method) {
            (State::AwaitingCloseOk, Some(ChannelClose::ID)) => self.send(&ChannelCloseOk {}, link),
            (_, Some(ChannelCloseOk::ID)) => self.state = State::Closed,
            (_, Some(ChannelOpen::ID)) => {
                Method::decode(frame.payload)?;
                link.claims.register(CHANNEL_SIZE, context)?;
                self.seat = Some(context.catalog.take_permit(Limit::UserChannels, &link.user.name)?);
                context.traffic.churn.channels_opened += 1;
                self.state = State::Open;
                self.send(&ChannelOpenOk {}, link);
            }
            (State::AwaitingCloseOk, _) => {}
            (_, Some(_)) => return Err(ReplyCode::ChannelError.because("expected 'channel.open'")),
            (_, None) => return Err(ReplyCode::UnexpectedFrame.because("content on a channel that is not open")),
        }
        Ok(())
    }

    pub(super) fn consumer_answered_for_close(&mut self) {
        if let State::Closing(closing) = &mut self.state {
            closing.answers_missing -= 1;
        }
    }

    pub(super) fn advance_closing(&mut self, link: &mut ConnectionState, context: &mut Context) {
        if self.pending.is_some() {
            return;
        }
        if self.abandoned && self.held.is_empty() && matches!(self.state, State::Open) {
            self.begin_closing(Cause::Abandoned);
        }
        while let State::Closing(closing @ Closing { answers_missing: 0, .. }) = &mut self.state {
            match closing.stage {
                Stage::NotBegun => {
                    self.subscriptions.stop();
                    self.ask_all_consumers(QueueCall::Pause, Stage::PausingConsumers, context);
                }
                // Every delivery that was in flight came before its consumer's answer.
                Stage::PausingConsumers => {
                    // This fails only if there is no transaction.
                    let _ = self.roll_back(link);
                    self.hand_back_unsent(context);
                    self.requeue_all(context);
                    self.ask_all_consumers(QueueCall::Cancel, Stage::HandingBack, context);
                    self.request_last_receipts(context);
                }
                Stage::HandingBack if matches!(closing.cause, Cause::StopConsuming) => {
                    self.subscriptions = Subscriptions::default();
                    self.state = State::Open;
                }
                Stage::HandingBack if self.receipts.are_all_in() => {
                    let cause = std::mem::take(&mut closing.cause);
                    context.traffic.churn.channels_closed += 1;
                    self.finish_closing(cause, link);
                }
                Stage::HandingBack => break,
            }
        }
        if self.abandoned && self.held.is_empty() && matches!(self.state, State::AwaitingCloseOk) {
            self.state = State::Closed;
        }
    }

    fn begin_closing(&mut self, cause: Cause) {
        self.incoming = None;
        self.state = State::Closing(Closing { stage: Stage::NotBegun, answers_missing: 0, cause });
    }

    fn ask_all_consumers(&mut self, call: fn(ConsumerId) -> QueueCall, next: Stage, context: &mut Context) {
        let consumers = self.subscriptions.stopped();
        consumers.iter().for_each(|&(consumer, queue)| self.ask(queue, call(consumer), context));
        if let State::Closing(closing) = &mut self.state {
            (closing.stage, closing.answers_missing) = (next, consumers.len());
        }
    }

    fn finish_closing(&mut self, cause: Cause, link: &mut ConnectionState) {
        *self = Self {
            held: std::mem::take(&mut self.held),
            abandoned: self.abandoned,
            outlasts_client: self.outlasts_client,
            holdings: self.holdings,
            ..Self::new(self.address, self.vhost_id)
        };
        match cause {
            Cause::Fault(fault) => {
                let Fault { exception, method } = *fault;
                let text = exception.to_string();
                let close = ChannelClose {
                    reply_code: exception.code() as u16,
                    reply_text: ShortStr::truncated(&text),
                    class_id: method.class,
                    method_id: method.method,
                };
                self.send(&close, link);
                self.state = State::AwaitingCloseOk;
            }
            Cause::Client => self.send(&ChannelCloseOk {}, link),
            Cause::Abandoned | Cause::StopConsuming => {}
        }
    }
}
