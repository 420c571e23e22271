//! The client side of queues, in no protocol's terms.
//!
//! A protocol checks and routes a message with [`Publish`], and does everything else through an [`Endpoint`]. An AMQP
//! channel has one endpoint, and so has each HTTP request. Dead-lettering only publishes, so it uses [`Publish`] and
//! [`Receipts`] directly.
//!
//! Nothing here reads or writes a client's bytes.

mod closing;
mod confirms;
mod due_message;
mod event;
mod headers;
mod publish;
mod receipts;
mod shared_credit;
mod timeouts;
mod unacked;
mod x_death;

use std::mem;

use self::{
    closing::{Closing, ClosingStage},
    confirms::Confirms,
    shared_credit::SharedCredit,
    timeouts::TimedOutCounts,
};
pub use self::{
    confirms::{ConfirmMode, Published},
    due_message::DueMessage,
    event::{Closed, Deliveries, EndpointEvent, TaggedMessages},
    headers::{BrokerHeaders, DelayHeaders},
    publish::Publish,
    receipts::Receipts,
    timeouts::{Deadline, Timeouts},
    unacked::{Run, Unacked},
    x_death::{DeadLetter, before_last_death},
};
use crate::{
    audit::Actor,
    catalog::{Catalog, Command},
    mail::{
        ConsumerOptions, Delivery, Event, MessageReader, Outbox, Outcome, QueueCall, Reply, Request, Settlement, Span,
    },
    model::{ChannelAddress, ConsumerAddress, ConsumerId, IdMap, MessageParts, QueueAddress, Timestamp},
};

/// One client of queues: its publishes and their confirms, its subscriptions, and its unacknowledged deliveries.
///
/// `Data` is what the protocol keeps for each subscription, such as a consumer tag.
///
/// # Calling order
///
/// 1. [`publish`](Self::publish) and [`settle`](Self::settle) at any time.
/// 2. Have at most one call open. [`call`](Self::call), [`change_catalog`](Self::change_catalog),
///    [`subscribe`](Self::subscribe), [`unsubscribe`](Self::unsubscribe) and [`grant`](Self::grant) each open one, and
///    [`EndpointEvent::Replied`] ends it.
/// 3. Give all mail for its address to [`handle`](Self::handle), in order.
/// 4. After any of those, call [`advance`](Self::advance). Before the outbox is sent, call [`flush`](Self::flush).
/// 5. To end, call [`close`](Self::close), and then [`poll_close`](Self::poll_close) after each piece of mail until it
///    gives [`Closed`]. No mail comes after that.
pub struct Endpoint<Data = ()> {
    address: ChannelAddress,
    confirms: Confirms,
    subscriptions: IdMap<ConsumerId, Subscription<Data>>,
    unacked: Unacked,
    timed_out: TimedOutCounts,
    shared_credit: SharedCredit,
    /// Each grant of credit is answered, even by a deleted queue.
    grants_unanswered: u32,
    open_call: Option<OpenCall>,
    closing: Option<Box<Closing>>,
    /// The client can take no more deliveries, although the endpoint may not be closing yet.
    has_stopped_deliveries: bool,
    /// Deliveries that the client never saw. They go back once their consumers are paused, or the queue would only
    /// send them again.
    withheld: Vec<Settlement>,
}

/// A consumer of one queue.
pub struct Subscription<Data> {
    pub queue: QueueAddress,
    /// The endpoint sets `needs_credit` itself.
    pub options: ConsumerOptions,
    pub timeouts: Timeouts,
    pub data: Data,
}

/// What the next reply answers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OpenCall {
    /// The reply changes nothing in the endpoint.
    Plain,
    Subscribe(ConsumerId),
    Unsubscribe(ConsumerId),
    Grant {
        replies_missing: usize,
    },
}

impl<Data> Endpoint<Data> {
    pub fn new(address: ChannelAddress) -> Self {
        Self {
            address,
            confirms: Confirms::new(address),
            subscriptions: IdMap::default(),
            unacked: Unacked::default(),
            timed_out: TimedOutCounts::default(),
            shared_credit: SharedCredit::default(),
            grants_unanswered: 0,
            open_call: None,
            closing: None,
            has_stopped_deliveries: false,
            withheld: Vec::new(),
        }
    }

    #[inline]
    pub fn address(&self) -> ChannelAddress {
        self.address
    }

    // Publishing.

    /// Applies to the publishes that follow.
    pub fn set_confirm_mode(&mut self, mode: ConfirmMode) {
        self.confirms.set_mode(mode);
    }

    /// Sends a message to the `queues` that [`Publish`] has found for it.
    #[inline(always)]
    pub fn publish(&mut self, message: &MessageParts<'_>, queues: &[QueueAddress], outbox: &mut Outbox) -> Published {
        self.confirms.publish(message, queues, outbox)
    }

    /// Sends small messages with the same flags as the last publish, which went to `queue` alone. There must have been no
    /// flush since. It stops once they cost `credit`, and gives their number and their cost.
    #[inline(always)]
    pub fn publish_more<'a>(
        &mut self,
        messages: impl Iterator<Item = MessageParts<'a>>,
        queue: QueueAddress,
        credit: usize,
        outbox: &mut Outbox,
    ) -> (u32, usize) {
        self.confirms.publish_more(messages, queue, credit, outbox)
    }

    /// Numbers a publish that must go to no queue, and refuses it in its turn among the confirms.
    pub fn refuse_publish(&mut self, outbox: &mut Outbox) {
        self.confirms.refuse_publish(outbox);
    }

    /// Numbers a publish that the protocol has carried out itself, and confirms or refuses it in its turn.
    pub fn answer_publish(&mut self, is_accepted: bool, outbox: &mut Outbox) -> Published {
        self.confirms.answer_publish(is_accepted, outbox)
    }

    /// Whether [`flush`](Self::flush) has anything to do.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.confirms.receipts().has_open_barrier()
    }

    /// Asks for one receipt from each shard, for everything that was published since the last flush.
    #[inline]
    pub fn flush(&mut self, outbox: &mut Outbox) {
        self.confirms.flush(outbox);
    }

    /// Whether the queues have taken in every publish, and every settlement that asked for a receipt.
    #[inline]
    pub fn has_all_receipts(&self) -> bool {
        self.confirms.has_all_receipts()
    }

    /// The number of publishes that are neither confirmed nor refused yet.
    pub fn unconfirmed(&self) -> u64 {
        self.confirms.unconfirmed()
    }

    // Calls.

    /// A message that the reply brings must be passed to [`fetched`](Self::fetched).
    pub fn call(&mut self, queue: QueueAddress, call: QueueCall, outbox: &mut Outbox) {
        self.begin_call(OpenCall::Plain);
        outbox.call(self.address, queue, call);
    }

    /// The reply comes once every shard can see the change.
    pub fn change_catalog(&mut self, command: Command, by: Actor, outbox: &mut Outbox) {
        self.begin_call(OpenCall::Plain);
        outbox.change_catalog_as(by, command, Some((self.address, Reply::Done)));
    }

    fn begin_call(&mut self, call: OpenCall) {
        debug_assert!(self.open_call.is_none(), "an endpoint has one call open at a time");
        self.open_call = Some(call);
    }

    // Subscriptions.

    /// Unless the reply is [`Reply::Done`], the subscription has ended again.
    pub fn subscribe(&mut self, id: ConsumerId, mut subscription: Subscription<Data>, outbox: &mut Outbox) {
        subscription.options.needs_credit = !subscription.options.no_ack && self.shared_credit.is_limited();
        self.begin_call(OpenCall::Subscribe(id));
        outbox.call(self.address, subscription.queue, QueueCall::Consume(id, subscription.options));
        self.subscriptions.insert(id, subscription);
    }

    /// The reply follows the subscription's last delivery. Returns false, and opens no call, for an unknown `id`.
    #[must_use]
    pub fn unsubscribe(&mut self, id: ConsumerId, outbox: &mut Outbox) -> bool {
        let Some(subscription) = self.subscriptions.get(&id) else { return false };
        outbox.call(self.address, subscription.queue, QueueCall::Cancel(id));
        self.begin_call(OpenCall::Unsubscribe(id));
        true
    }

    pub fn is_subscribed(&self, id: ConsumerId) -> bool {
        self.subscriptions.contains_key(&id)
    }

    pub fn subscription(&self, id: ConsumerId) -> Option<&Subscription<Data>> {
        self.subscriptions.get(&id)
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = (ConsumerId, &Subscription<Data>)> {
        self.subscriptions.iter().map(|(id, subscription)| (*id, subscription))
    }

    /// Grants all subscriptions together credit for `limit` unacknowledged deliveries, where 0 is no limit.
    ///
    /// Returns whether it has opened a call. If so, the limit holds from the reply on, and otherwise at once.
    #[must_use]
    pub fn grant(&mut self, limit: u16, outbox: &mut Outbox) -> bool {
        if !self.shared_credit.set_limit(limit) {
            return false;
        }
        let mut replies_missing = 0;
        for (&id, subscription) in &self.subscriptions {
            if !subscription.options.no_ack {
                outbox.call(self.address, subscription.queue, QueueCall::SetNeedsCredit(id, limit > 0));
                replies_missing += 1;
            }
        }
        if replies_missing > 0 {
            self.begin_call(OpenCall::Grant { replies_missing });
        }
        replies_missing > 0
    }

    /// The limit of the last [`grant`](Self::grant).
    pub fn granted(&self) -> u16 {
        self.shared_credit.limit()
    }

    /// Shares the credit that has come free among the queues that wait for some.
    #[inline]
    pub fn advance(&mut self, catalog: &Catalog, outbox: &mut Outbox) {
        while !self.is_changing_credit()
            && let Some((id, slots)) = self.shared_credit.next_offer()
        {
            self.send_credit(id, 0, slots, outbox);
        }
        // Closing must still wait for the answer of a queue that has been deleted since its grant.
        if self.grants_unanswered == 0 {
            self.confirms.receipts_mut().forget_deleted_queues(catalog);
        }
    }

    /// No credit goes out until every queue has heard of a new limit, as its earlier deliveries may be on their way.
    #[inline]
    fn is_changing_credit(&self) -> bool {
        matches!(self.open_call, Some(OpenCall::Grant { .. }))
    }

    fn answer_credit_request(&mut self, id: ConsumerId, asked: u32, outbox: &mut Outbox) {
        let granted = if self.is_changing_credit() { 0 } else { self.shared_credit.available().min(asked) };
        if granted < asked {
            self.shared_credit.add_waiting(id, &self.subscriptions);
        }
        self.send_credit(id, asked, granted, outbox);
    }

    fn send_credit(&mut self, id: ConsumerId, asked: u32, granted: u32, outbox: &mut Outbox) {
        let Some(&Subscription { queue, .. }) = self.subscriptions.get(&id) else { return };
        self.shared_credit.occupy(granted);
        self.grants_unanswered += 1;
        let consumer = ConsumerAddress { channel: self.address, id };
        outbox.request(queue.shard(), Request::CreditGrant { queue, consumer, asked, granted });
        self.confirms.receipts_mut().involve(queue);
    }

    // Settling.

    #[inline]
    pub fn unacked(&self) -> &Unacked {
        &self.unacked
    }

    /// A [`Run`] that is taken out must be settled or put back before the endpoint closes.
    #[inline]
    pub fn unacked_mut(&mut self) -> &mut Unacked {
        &mut self.unacked
    }

    /// Gives a delivery tag to a message that a call has fetched. Settle it, or add it to the unacknowledged ones.
    pub fn fetched(&mut self, queue: QueueAddress, position: u64, deadline: Deadline) -> Run {
        self.unacked.issue_tags(queue, None, Span { first: position, count: 1 }, deadline)
    }

    /// Tells the queue what became of the deliveries. Those that have timed out only stop filling the prefetch.
    #[inline]
    pub fn settle(&mut self, run: Run, outcome: Outcome, outbox: &mut Outbox) {
        if run.consumer().is_some() {
            self.shared_credit.release(run.count());
        }
        if run.has_timed_out() {
            self.settle_late(run, outbox);
        } else {
            self.send_settlement(run.settlement(outcome), outbox);
        }
    }

    #[cold]
    fn settle_late(&mut self, run: Run, outbox: &mut Outbox) {
        if let Some(consumer) = run.consumer() {
            let count = self.timed_out.subtract(consumer, run.count());
            self.send_timed_out(consumer, count, outbox);
        }
    }

    /// Returns the messages whose ack time-out has passed to their queues, and gives their runs. `taken` are the runs
    /// that the protocol has taken out, and has yet to settle.
    pub fn time_out<'a>(
        &mut self,
        taken: impl Iterator<Item = &'a mut Run>,
        now: Timestamp,
        outbox: &mut Outbox,
    ) -> Vec<Run> {
        let time_out = |run: &mut Run| run.time_out(now).then_some(*run);
        let mut runs: Vec<_> = self.unacked.iter_mut().filter_map(time_out).collect();
        runs.extend(taken.filter_map(time_out));
        // The counts go first, or a queue would take the settlements for room in the prefetch.
        for run in &runs {
            if let Some(consumer) = run.consumer() {
                let count = self.timed_out.add(consumer, run.count());
                self.send_timed_out(consumer, count, outbox);
            }
        }
        for run in &runs {
            self.send_settlement(run.settlement(Outcome::Failed), outbox);
        }
        runs
    }

    fn send_timed_out(&self, consumer: ConsumerId, count: u64, outbox: &mut Outbox) {
        if let Some(&Subscription { queue, .. }) = self.subscriptions.get(&consumer) {
            outbox.request(queue.shard(), Request::TimedOut { queue, consumer, count });
        }
    }

    /// Like [`settle`](Self::settle), but [`has_all_receipts`](Self::has_all_receipts) is false until the settlement
    /// is safe.
    pub fn settle_with_receipt(&mut self, run: Run, outcome: Outcome, outbox: &mut Outbox) {
        self.settle(run, outcome, outbox);
        self.confirms.cover_settlement(run.queue(), outbox);
    }

    /// Returns every unacknowledged delivery to its place in its queue.
    pub fn requeue_all(&mut self, outbox: &mut Outbox) {
        while let Some(run) = self.unacked.take_oldest(u64::MAX) {
            self.settle(run, Outcome::Requeued, outbox);
        }
    }

    #[inline]
    fn send_settlement(&mut self, settlement: Settlement, outbox: &mut Outbox) {
        self.confirms.receipts_mut().involve(settlement.queue);
        outbox.settle(settlement);
    }

    // Mail from the queues.

    /// Takes one piece of mail, and calls `emit` with each thing that the client should hear of.
    ///
    /// `messages` reads the delivered messages of the batch that the mail came in.
    #[inline]
    pub fn handle<'batch>(
        &mut self,
        event: Event,
        messages: &mut MessageReader<'batch>,
        now: Timestamp,
        outbox: &mut Outbox,
        mut emit: impl FnMut(EndpointEvent<'_, 'batch, Data>),
    ) {
        match event {
            Event::Deliver(delivery) => self.deliver(delivery, messages, now, outbox, emit),
            Event::Receipt { barrier } => self.confirms.take_receipt(barrier, emit),
            Event::ExtraReceipt { barrier } => self.confirms.receipts_mut().expect_extra_receipt(barrier),
            Event::Converted { consumer, queue } => {
                if let Some(subscription) = self.subscriptions.get_mut(&consumer) {
                    subscription.queue = queue;
                }
            }
            Event::Refused { number } => self.confirms.note_refusal(number),
            Event::CreditRequest { consumer, slots } => self.answer_credit_request(consumer, slots, outbox),
            Event::CreditReturn { slots } => {
                self.grants_unanswered -= 1;
                self.shared_credit.release(slots);
            }
            Event::Reply(reply) => {
                if let Some(reply) = self.take_reply(reply) {
                    emit(EndpointEvent::Replied(reply));
                }
            }
            // The client is cancelling this subscription too, and the reply will end it.
            Event::Cancelled(id) if self.open_call == Some(OpenCall::Unsubscribe(id)) => {}
            Event::Cancelled(id) => {
                if let Some(subscription) = self.subscriptions.remove(&id) {
                    emit(EndpointEvent::Cancelled(subscription.data));
                }
            }
        }
    }

    #[inline]
    fn deliver<'batch>(
        &mut self,
        Delivery { queue, consumer, span, redelivered, cost }: Delivery,
        messages: &mut MessageReader<'batch>,
        now: Timestamp,
        outbox: &mut Outbox,
        mut emit: impl FnMut(EndpointEvent<'_, 'batch, Data>),
    ) {
        // A closing endpoint keeps its subscriptions until its open call ends, and may have lost the right to read.
        let takes_deliveries = !self.has_stopped_deliveries && self.closing.is_none();
        let Some(subscription) = self.subscriptions.get(&consumer).filter(|_| takes_deliveries) else {
            messages.take(span.count as usize).for_each(drop);
            self.withheld.push(Settlement { queue, consumer: Some(consumer), span, outcome: Outcome::Unsent });
            return emit(EndpointEvent::Withheld { queue, cost });
        };
        let no_ack = subscription.options.no_ack;
        let run = self.unacked.issue_tags(queue, Some(consumer), span, subscription.timeouts.deadline(now));
        emit(EndpointEvent::Deliver(Deliveries {
            subscription: &subscription.data,
            queue,
            redelivered,
            ack_deadline: if no_ack { None } else { run.deadline() },
            cost,
            messages: TaggedMessages::new(run.tags(), messages),
        }));
        if no_ack {
            self.send_settlement(run.settlement(Outcome::Taken), outbox);
        } else {
            self.unacked.insert(run);
            self.shared_credit.occupy(span.count);
        }
    }

    /// Gives the reply for the client, if this one ends a call of the client's.
    fn take_reply(&mut self, reply: Reply) -> Option<Reply> {
        let Some(call) = self.open_call.take() else {
            self.closing.as_mut()?.take_reply();
            return None;
        };
        match (call, reply) {
            (OpenCall::Grant { replies_missing: missing @ 2.. }, _) => {
                self.open_call = Some(OpenCall::Grant { replies_missing: missing - 1 });
                None
            }
            (OpenCall::Subscribe(id), Reply::Done) if self.is_subscribed(id) => Some(Reply::Done),
            (OpenCall::Subscribe(id), reply) => {
                self.subscriptions.remove(&id);
                Some(if matches!(reply, Reply::Refused(_)) { reply } else { Reply::Gone })
            }
            (OpenCall::Unsubscribe(id), reply) if !matches!(reply, Reply::Refused(_)) => {
                self.subscriptions.remove(&id);
                Some(reply)
            }
            (_, reply) => Some(reply),
        }
    }

    // Closing.

    /// Withholds all deliveries from now on. They return to their queues, unmarked, when the endpoint closes.
    #[inline]
    pub fn stop_deliveries(&mut self) {
        self.has_stopped_deliveries = true;
    }

    /// Whether it has subscriptions, or messages that other clients cannot get meanwhile.
    pub fn is_consuming(&self) -> bool {
        !self.subscriptions.is_empty() || !self.withheld.is_empty() || self.unacked.runs() > 0
    }

    /// Begins to close. Deliveries stop at once, but calls may still be made until the first
    /// [`poll_close`](Self::poll_close).
    pub fn close(&mut self) {
        self.closing = Some(Box::new(Closing::new(true)));
    }

    /// Like [`close`](Self::close), but [`Closed`] does not wait for receipts, and the endpoint can be used after it.
    pub fn close_subscriptions(&mut self) {
        self.closing = Some(Box::new(Closing::new(false)));
    }

    /// Takes the steps of closing that no longer have to wait.
    pub fn poll_close(&mut self, outbox: &mut Outbox) -> Option<Closed> {
        if self.open_call.is_some() {
            return None;
        }
        let mut closing = self.closing.take()?;
        while let Some(stage) = closing.finished_stage() {
            match stage {
                ClosingStage::NotBegun => {
                    let consumers = self.subscriptions.drain().map(|(id, subscription)| (id, subscription.queue));
                    closing.pause(consumers.collect(), self.address, outbox);
                }
                // Each delivery that was in flight has come before its consumer's reply.
                ClosingStage::Pausing => {
                    for settlement in mem::take(&mut self.withheld) {
                        self.send_settlement(settlement, outbox);
                    }
                    self.requeue_all(outbox);
                    closing.cancel(self.address, outbox);
                    self.confirms.receipts_mut().cover_involved();
                    self.flush(outbox);
                }
                ClosingStage::Cancelling if closing.awaits_receipts() && !self.has_all_receipts() => break,
                ClosingStage::Cancelling => return Some(Closed),
            }
        }
        self.closing = Some(closing);
        None
    }
}
