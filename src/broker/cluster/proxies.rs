//! A shard's proxies, and which of them need attention.

use std::{collections::BTreeSet, mem};

use super::{
    leaderless::LeaderlessBudget,
    pacing::{self, Pacing},
    peer_message::{PeerSender, Receiver, ToHost, ToProxy},
    proxy::{QueueProxy, State, Urgency},
};
use crate::{
    broker::deadlines::Deadlines,
    catalog::Catalog,
    mail::{Batch, Delivery, MessageBuffer, Outcome, Reply, Request, Span, cost_of_get},
    model::{ConnectionId, FeatureLevel, IdMap, MessageCow, NodeId, QueueAddress, Timestamp},
    protocol::amqp091::Pool,
    queue::Context,
};

#[derive(Default)]
pub(super) struct Proxies {
    /// The keys are queue ids.
    all: IdMap<u64, Box<QueueProxy>>,
    to_poll: BTreeSet<u64>,
    deadlines: Deadlines<u64>,
    pacing: Pacing,
    pub(super) leaderless_pool: Option<Pool>,
    /// The hosts get this credit back when the connection's socket has accepted the deliveries.
    owed: IdMap<ConnectionId, Vec<OwedCredit>>,
}

struct OwedCredit {
    queue: u64,
    session: u64,
    receiver: Receiver,
    cost: usize,
}

impl Proxies {
    /// Handles the batch's requests for queues that have a proxy, and leaves the others in the batch.
    pub(super) fn take_requests(&mut self, batch: &mut Batch, context: &mut Context<'_>) {
        let is_relayed = |request: &Request| match request {
            Request::Publish { queue, .. } | Request::PublishAgain(queue) => queue.is_relayed(),
            _ => false,
        };
        if batch.requests.iter().any(is_relayed) {
            self.take_publishes(batch, context);
        } else {
            batch.requests.retain(|request| !self.take(request, context));
        }
    }

    fn take_publishes(&mut self, batch: &mut Batch, context: &mut Context<'_>) {
        let mut published = mem::take(&mut batch.published);
        let mut last = None;
        let mut messages = published.take();
        for request in mem::take(&mut batch.requests) {
            let (queue, confirm_to, count) = match (&request, &last) {
                (&Request::Publish { queue, confirm_to, count }, _) => (queue, confirm_to, count),
                (&Request::PublishAgain(queue), &Some((_, confirm_to))) => (queue, confirm_to, 1),
                _ => {
                    let is_handled = self.take(&request, context);
                    if !is_handled {
                        batch.requests.push(request);
                    }
                    continue;
                }
            };
            let mut proxy = queue.is_relayed().then(|| self.get_and_mark_dirty(queue, context.catalog));
            for index in 0..count {
                if matches!(request, Request::Publish { .. }) {
                    last = messages.next().map(|message| (message.into_owned(), confirm_to));
                }
                let (message, _) = last.clone().expect("a publish comes with its message");
                match &mut proxy {
                    Some(proxy) => proxy.publish(message, confirm_to.later(index)),
                    None => MessageBuffer::push(&mut batch.published, message),
                }
            }
            if proxy.is_none() {
                batch.requests.push(Request::Publish { queue, confirm_to, count });
            }
        }
    }

    /// Returns whether the request has been handled.
    fn take(&mut self, request: &Request, context: &mut Context<'_>) -> bool {
        let catalog = context.catalog;
        match *request {
            Request::RelayReceipt { queue, to, is_stored } => {
                self.get_and_mark_dirty(queue, catalog).request_receipt(to, is_stored)
            }
            Request::Call { from, queue, call } if queue.is_relayed() => {
                self.get_and_mark_dirty(queue, catalog).call(Some(from), call, context)
            }
            Request::Settle(mut settlement) if settlement.queue.is_relayed() => {
                let is_nack = matches!(settlement.outcome, Outcome::Nacked | Outcome::Failed);
                if is_nack && catalog.feature_level() < FeatureLevel::SAFE_DEFAULTS {
                    // The host may run a release that cannot decode those outcomes.
                    settlement.outcome = Outcome::Requeued;
                }
                let proxy = self.get_and_mark_dirty(settlement.queue, catalog);
                if matches!(proxy.state, State::Vanished { .. }) || catalog.queue(settlement.queue).is_none() {
                    context.settle_in_deleted_queue(settlement);
                }
                for item in proxy.consumers.settle(settlement) {
                    proxy.send(item);
                }
            }
            Request::TimedOut { queue, consumer, count } if queue.is_relayed() => {
                let proxy = self.get_and_mark_dirty(queue, catalog);
                if let Some(item) = proxy.consumers.set_timed_out(consumer, count) {
                    proxy.send(item);
                }
            }
            Request::CreditGrant { queue, consumer, asked, granted } if queue.is_relayed() => {
                let proxy = self.get_and_mark_dirty(queue, catalog);
                if let Some(item) = proxy.consumers.grant_credit(consumer, asked, granted, proxy.is_open(), context) {
                    proxy.send(item);
                }
            }
            Request::Drained { connection, cost } => {
                self.return_credit(connection, cost);
                return false;
            }
            _ => return false,
        }
        true
    }

    /// Passes credit on to the hosts, oldest deliveries first. The connection may not have taken the later ones yet.
    fn return_credit(&mut self, connection: ConnectionId, mut drained: usize) {
        let Some(mut owed) = self.owed.remove(&connection) else { return };
        owed.retain_mut(|OwedCredit { queue, session, receiver, cost }| {
            let returned = drained.min(*cost);
            drained -= returned;
            *cost -= returned;
            if returned > 0
                && let Some(proxy) = self.all.get_mut(queue).filter(|proxy| proxy.session() == *session)
            {
                proxy.send(match *receiver {
                    Receiver::Consumer(consumer) => ToHost::Drained { consumer, cost: returned },
                    Receiver::Get(ticket) => ToHost::DrainedGet { ticket, cost: returned },
                });
                self.to_poll.insert(*queue);
            }
            *cost > 0
        });
        if !owed.is_empty() {
            self.owed.insert(connection, owed);
        }
    }

    pub(super) fn receive(&mut self, queue: u64, session: u64, items: Vec<ToProxy>, context: &mut Context<'_>) {
        let Some(proxy) = self.all.get_mut(&queue).filter(|it| it.session() == session && it.node().is_some()) else {
            return;
        };
        self.to_poll.insert(queue);
        for item in items {
            match item {
                ToProxy::Answer { ticket, reply } => {
                    let Some((from, call)) = proxy.calls.remove(&ticket) else { continue };
                    if let Reply::Got { message, .. } = &reply
                        && let cost @ 1.. = cost_of_get(message.view().size())
                        && let Some(connection) = proxy.connection_to_name(from, call, context)
                    {
                        let owed = OwedCredit { queue, session, receiver: Receiver::Get(ticket), cost };
                        self.owed.entry(connection).or_default().push(owed);
                    }
                    proxy.consumers.answer(from, call, reply, context);
                }
                ToProxy::Deliver { consumer, span, redelivered, cost, messages } => {
                    let Some(channel) = proxy.consumers.channel_of(consumer) else { continue };
                    let span = Span { first: proxy.consumers.assign_positions(span.positions()), ..span };
                    let delivery = Delivery { queue: proxy.address, consumer, span, redelivered, cost };
                    context.outbox.deliver(channel, delivery, messages.into_iter().map(MessageCow::Owned));
                    context.flow_control.spend(channel.connection, cost);
                    let owed = self.owed.entry(channel.connection).or_default();
                    let receiver = Receiver::Consumer(consumer);
                    match owed.last_mut().filter(|last| (last.session, last.receiver) == (session, receiver)) {
                        Some(last) => last.cost += cost,
                        None => owed.push(OwedCredit { queue, session, receiver, cost }),
                    }
                }
                ToProxy::Cancelled(consumer) => proxy.consumers.cancel(consumer, context),
                ToProxy::CreditRequest { consumer, slots } => proxy.consumers.request_credit(consumer, slots, context),
                ToProxy::CreditReturn => proxy.consumers.return_credit(context),
                ToProxy::SlowConsumer(consumer) => {
                    if let Some(channel) = proxy.consumers.channel_of(consumer) {
                        context.outbox.report_slow_consumer(channel.connection);
                    }
                }
                ToProxy::SlowConnection(connection) => {
                    if self.owed.contains_key(&connection) {
                        context.outbox.report_slow_consumer(connection);
                    }
                }
                item => proxy.receive(item, context),
            }
        }
    }

    pub(super) fn node_down(&mut self, node: NodeId, context: &mut Context<'_>) {
        for (queue, proxy) in self.all.iter_mut().filter(|(_, proxy)| proxy.node() == Some(node)) {
            proxy.close_session(context);
            self.to_poll.insert(*queue);
        }
    }

    /// Returns the bytes that count against the send windows.
    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> usize {
        self.pacing.in_flight()
    }

    pub(super) fn get(&self, queue: u64) -> Option<&QueueProxy> {
        self.all.get(&queue).map(Box::as_ref)
    }

    /// The queue has been converted, and has this address now.
    pub(super) fn convert(&mut self, address: QueueAddress) {
        if let Some(proxy) = self.all.get_mut(&address.id()) {
            proxy.address = address;
        }
    }

    pub(super) fn wake(&mut self, queue: u64) {
        if self.all.contains_key(&queue) {
            self.to_poll.insert(queue);
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.to_poll.is_empty() { self.deadlines.earliest() } else { Some(Timestamp::default()) }
    }

    pub(super) fn poll(
        &mut self,
        leader_of: impl Fn(u64) -> Option<NodeId>,
        sender: &mut PeerSender,
        context: &mut Context<'_>,
    ) {
        while let Some(queue) = self.deadlines.take_due(context.now) {
            if let Some(proxy) = self.all.get_mut(&queue) {
                proxy.scheduled = None;
            }
            self.to_poll.insert(queue);
        }
        let limits = context.store.limits;
        let mut waiting = Vec::new();
        let mut leaderless = self.leaderless_pool.as_ref().map(LeaderlessBudget::new);
        for queue in mem::take(&mut self.to_poll) {
            let Some(proxy) = self.all.get_mut(&queue) else { continue };
            let mut due = None;
            match proxy.state {
                State::Open { node } if !proxy.has_unsent_publishes() || self.pacing.has_room(node, &limits) => {
                    proxy.flush(sender)
                }
                State::Open { node } => match proxy.urgency(pacing::allowance(&limits)) {
                    Urgency::Now => proxy.flush_out_of_turn(sender),
                    Urgency::Soon if self.pacing.has_room_out_of_turn(node, &limits) => proxy.flush_out_of_turn(sender),
                    Urgency::Soon | Urgency::InTurn => {
                        self.pacing.request_turn(queue, node);
                        waiting.push(queue);
                    }
                },
                _ => {
                    due = proxy.connect(leader_of(queue), sender, context);
                    if let Some(budget) = leaderless.as_mut().filter(|_| proxy.is_leaderless(sender, context)) {
                        proxy.discard_beyond(budget, context);
                    }
                }
            }
            self.pacing.set_in_flight(queue, proxy.node(), proxy.in_flight());
            self.deadlines.schedule(queue, &mut proxy.scheduled, due);
            if proxy.state == State::Gone && context.catalog.queue(proxy.address).is_none() {
                self.deadlines.cancel(queue, proxy.scheduled);
                self.all.remove(&queue);
            }
        }
        while let Some((queue, node)) = self.pacing.next_turn(&limits) {
            if let Some(proxy) = self.all.get_mut(&queue).filter(|proxy| proxy.state == State::Open { node }) {
                proxy.flush(sender);
                self.pacing.set_in_flight(queue, Some(node), proxy.in_flight());
            }
        }
        for queue in waiting {
            if let Some(proxy) = self.all.get_mut(&queue) {
                proxy.flush_for_consumers(sender);
            }
        }
    }

    pub(super) fn get_and_mark_dirty(&mut self, address: QueueAddress, catalog: &Catalog) -> &mut QueueProxy {
        self.to_poll.insert(address.id());
        let placement = || catalog.cluster.as_ref()?.placement(address.id());
        self.all.entry(address.id()).or_insert_with(|| Box::new(QueueProxy::new(address, placement())))
    }
}
