//! One channel's calls, consumers and modes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{
    SUCCESS,
    confirms::{Confirms, Pending},
    extensions::{self, Extensions},
    inbound::Incoming,
    republisher::may_republish_after,
};
use crate::{
    amqp::{MethodId, Outgoing, ShortStr, method::*},
    client::{Consume, Error, Received, Result, delivery::DeliveryData, listener::Listeners},
};

pub(in crate::client) struct ChannelState {
    pub(super) number: u16,
    status: Status,
    pub(super) has_handle: bool,
    /// The pending calls, oldest first, each with the reply that it awaits. A cancelled call keeps its place.
    calls: VecDeque<(MethodId, oneshot::Sender<Result<Answer>>)>,
    pub(super) incoming: Option<Box<Incoming>>,
    /// The consumers, by tag.
    pub(in crate::client) subscriptions: BTreeMap<Box<[u8]>, Subscription>,
    pub(in crate::client) confirms: Option<Confirms>,
    pub(in crate::client) extensions: Extensions,
    pub(in crate::client) transaction: Transaction,
    pub(in crate::client) returns: Listeners<Received>,
    /// `prefetch` applies to each new consumer, and `global_prefetch` to the whole channel.
    pub(in crate::client) prefetch: u16,
    pub(in crate::client) global_prefetch: u16,
}

enum Status {
    Open,
    Closing,
    Closed(Error),
}

pub(in crate::client) enum Answer {
    Method(Bytes),
    Message(DeliveryData),
}

pub(in crate::client) struct Subscription {
    pub(in crate::client) options: Consume,
    pub(in crate::client) prefetch: u16,
    pub(in crate::client) arrived: VecDeque<DeliveryData>,
    /// Tells the handle that the broker has requeued the batch that it last took. It changes only under the lock.
    pub(in crate::client) is_batch_stale: Arc<AtomicBool>,
    pub(in crate::client) waker: Option<Waker>,
    pub(in crate::client) is_cancelling: bool,
    pub(in crate::client) has_handle: bool,
    /// Nothing arrives after this is set.
    pub(in crate::client) end: Option<Result<()>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::client) enum Transaction {
    #[default]
    Off,
    Empty,
    UnderWay,
    /// Part of the transaction was lost in a disconnection, so the rest must not be committed.
    Lost,
}

impl Transaction {
    #[inline]
    pub(in crate::client) fn record_work(&mut self) {
        if *self == Self::Empty {
            *self = Self::UnderWay;
        }
    }

    pub(super) fn record_lost_work(&mut self) {
        if *self != Self::Off {
            *self = Self::Lost;
        }
    }
}

impl ChannelState {
    pub(super) fn new(number: u16) -> Self {
        Self {
            number,
            status: Status::Open,
            has_handle: true,
            calls: VecDeque::new(),
            incoming: None,
            subscriptions: BTreeMap::new(),
            confirms: None,
            extensions: Extensions::default(),
            transaction: Transaction::Off,
            returns: Listeners::default(),
            prefetch: 0,
            global_prefetch: 0,
        }
    }

    #[inline]
    pub(in crate::client) fn check_open(&self) -> Result<()> {
        match &self.status {
            Status::Open => Ok(()),
            Status::Closing => Err(Error::Closed),
            Status::Closed(error) => Err(error.clone()),
        }
    }

    /// Whether the channel's number can be reused. If both sides closed at once, a `close-ok` is still pending.
    pub(super) fn is_unused(&self) -> bool {
        !self.has_handle && matches!(self.status, Status::Closed(_)) && self.calls.is_empty()
    }

    pub(super) fn consumes(&self, queue: &str) -> bool {
        self.subscriptions.values().any(|it| it.options.queue == queue && !it.is_cancelling && it.end.is_none())
    }

    /// A dropped consumer keeps its tag until the broker has answered its cancel.
    pub(in crate::client) fn is_freeing_tag(&self, tag: &str) -> bool {
        self.subscriptions.get(tag.as_bytes()).is_some_and(|it| !it.has_handle && it.end.is_none())
    }

    pub(in crate::client) fn expect(&mut self, answer: MethodId) -> Pending<Answer> {
        let (sender, receiver) = oneshot::channel();
        self.calls.push_back((answer, sender));
        receiver
    }

    /// Calls are matched by method and not only by order, because RabbitMQ may answer a cancel after later calls.
    pub(super) fn take_call(&mut self, answer: MethodId) -> Option<oneshot::Sender<Result<Answer>>> {
        let index = self.calls.iter().position(|(awaited, _)| *awaited == answer)?;
        self.calls.remove(index).map(|(_, sender)| sender)
    }

    pub(in crate::client) fn enable_confirms(&mut self, out: &mut Vec<u8>) -> Result<&mut Confirms> {
        if self.transaction != Transaction::Off {
            return Err(Error::Invalid("a channel cannot have both transactions and confirms".into()));
        }
        if self.confirms.is_none() {
            ConfirmSelect { nowait: true }.encode(self.number, out);
        }
        Ok(self.confirms.get_or_insert_default())
    }

    /// Moves a delivery's deadline. Returns the confirm to wait for, if confirms are on.
    pub(in crate::client) fn extend(&mut self, tag: u64, timeout: Duration, out: &mut Vec<u8>) -> Option<Pending<()>> {
        extensions::encode(self.number, tag, timeout, out);
        self.confirms.as_mut().map(Confirms::add_extension)
    }

    /// Returns the reply to wait for, unless the consumer has ended or is already being cancelled.
    pub(in crate::client) fn cancel(&mut self, tag: &str, out: &mut Vec<u8>) -> Option<Pending<Answer>> {
        let subscription = self.subscriptions.get_mut(tag.as_bytes()).filter(|it| it.end.is_none())?;
        if subscription.is_cancelling {
            return None;
        }
        subscription.is_cancelling = true;
        BasicCancel { consumer_tag: ShortStr::truncated(tag), nowait: false }.encode(self.number, out);
        Some(self.expect(BasicCancelOk::ID))
    }

    /// Requeues a delivery that the program will never see. A `basic.reject` would count as a failed attempt.
    pub(in crate::client) fn requeue(&self, data: &DeliveryData, out: &mut Vec<u8>) {
        if data.needs_ack && matches!(self.status, Status::Open) {
            BasicNack { delivery_tag: data.tag, multiple: false, requeue: true }.encode(self.number, out);
        }
    }

    pub(in crate::client) fn end_subscription(&mut self, tag: &[u8], end: Result<()>) {
        if let Some(subscription) = self.subscriptions.get_mut(tag) {
            subscription.finish(end);
            if !subscription.has_handle {
                self.subscriptions.remove(tag);
            }
        }
    }

    pub(super) fn begin_closing(&mut self, out: &mut Vec<u8>) -> Pending<Answer> {
        self.status = Status::Closing;
        ChannelClose { reply_code: SUCCESS, ..Default::default() }.encode(self.number, out);
        self.expect(ChannelCloseOk::ID)
    }

    pub(super) fn closed_by_broker(&mut self, error: &Error, out: &mut Vec<u8>) {
        let closes_crossed = matches!(self.status, Status::Closing);
        ChannelCloseOk {}.encode(self.number, out);
        self.end(error);
        if closes_crossed {
            self.expect(ChannelCloseOk::ID);
        }
    }

    pub(super) fn end(&mut self, error: &Error) {
        self.fail_pending(error, false);
        if !matches!(self.status, Status::Closed(_)) {
            let end = if matches!(error, Error::Closed) { Ok(()) } else { Err(error.clone()) };
            for subscription in self.subscriptions.values_mut() {
                subscription.finish(end.clone());
            }
            self.status = Status::Closed(error.clone());
            self.returns = Listeners::default();
        }
    }

    /// Handles a broken socket when the connection is going to reconnect.
    pub(super) fn interrupt(&mut self, error: &Error) {
        self.fail_pending(error, matches!(self.status, Status::Open) && may_republish_after(error));
        if let Status::Closing = self.status {
            self.end(&Error::Closed);
        }
        if self.transaction == Transaction::UnderWay {
            self.transaction = Transaction::Lost;
        }
        for subscription in self.subscriptions.values_mut().filter(|it| it.is_cancelling) {
            subscription.finish(Ok(()));
        }
        self.subscriptions.retain(|_, subscription| subscription.has_handle);
    }

    /// Restores the channel after a reconnect, without waiting for the replies. If the broker refuses a step it closes
    /// the channel, as it would have the first time.
    pub(super) fn reopen(&mut self, frame_max: usize, out: &mut Vec<u8>) {
        if !matches!(self.status, Status::Open) {
            return;
        }
        let number = self.number;
        let mut answers = vec![ChannelOpenOk::ID];
        ChannelOpen {}.encode(number, out);
        if self.confirms.is_some() {
            ConfirmSelect { nowait: true }.encode(number, out);
        }
        if self.transaction != Transaction::Off {
            TxSelect {}.encode(number, out);
            answers.push(TxSelectOk::ID);
        }
        let qos = |prefetch_count, global, out: &mut Vec<u8>| {
            BasicQos { prefetch_size: 0, prefetch_count, global }.encode(number, out);
            BasicQosOk::ID
        };
        // Setting the per-consumer prefetch clears the global one, so the global one is set again each time.
        let mut current = None;
        let mut set_prefetch = |count, out: &mut Vec<u8>| {
            let previous = current.replace(count);
            let mut replies = Vec::new();
            if previous.unwrap_or(0) != count {
                replies.push(qos(count, false, out));
            }
            if self.global_prefetch > 0 && previous != Some(count) {
                replies.push(qos(self.global_prefetch, true, out));
            }
            replies
        };
        for subscription in self.subscriptions.values().filter(|subscription| subscription.end.is_none()) {
            answers.extend(set_prefetch(subscription.prefetch, out));
            answers.extend(subscription.options.encode(number, out));
        }
        answers.extend(set_prefetch(self.prefetch, out));
        for answer in answers {
            self.expect(answer);
        }
        if let Some(confirms) = &mut self.confirms {
            confirms.republish(frame_max, out);
        }
    }

    fn fail_pending(&mut self, error: &Error, may_republish: bool) {
        for (_, sender) in self.calls.drain(..) {
            let _ = sender.send(Err(error.clone()));
        }
        if let Some(confirms) = &mut self.confirms {
            confirms.interrupt(error, may_republish);
        }
        self.extensions.clear();
        self.incoming = None;
        // The broker has requeued the buffered deliveries. It has forgotten the auto-ack ones, so those are kept.
        for subscription in self.subscriptions.values_mut().filter(|it| !it.options.auto_ack) {
            subscription.arrived.clear();
            subscription.is_batch_stale.store(true, Ordering::Relaxed);
        }
    }
}

impl Subscription {
    fn finish(&mut self, end: Result<()>) {
        self.end.get_or_insert(end);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
