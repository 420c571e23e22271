//! A shard's relays, and which of them need attention.

use std::{collections::BTreeSet, mem};

use super::{
    notes::{Courier, ToHost, ToRelay},
    pacing::{self, Pacing},
    relay::{Relay, State},
};
use crate::{
    broker::deadlines::Deadlines,
    catalog::Catalog,
    mail::{Batch, Delivery, MessageBuffer, Outcome, Request, Span},
    model::{ConnectionId, ConsumerId, FeatureLevel, IdMap, NodeId, QueueAddress, Timestamp},
    queue::Context,
};

#[derive(Default)]
pub(super) struct Relays {
    /// By queue id.
    all: IdMap<u64, Box<Relay>>,
    to_tend: BTreeSet<u64>,
    deadlines: Deadlines<u64>,
    pacing: Pacing,
    /// The hosts get their windows back when the connection's socket has taken the deliveries.
    debts: IdMap<ConnectionId, Vec<Debt>>,
}

struct Debt {
    queue: u64,
    tie: u64,
    consumer: ConsumerId,
    cost: usize,
}

impl Relays {
    /// Carries out the batch's requests for relayed queues, and leaves the others in it.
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
        let (mut published, mut last) = (mem::take(&mut batch.published), None);
        let mut messages = published.take();
        for request in mem::take(&mut batch.requests) {
            let (queue, confirm_to, count) = match (&request, &last) {
                (&Request::Publish { queue, confirm_to, count }, _) => (queue, confirm_to, count),
                (&Request::PublishAgain(queue), &Some((_, confirm_to))) => (queue, confirm_to, 1),
                _ => {
                    batch.requests.extend((!self.take(&request, context)).then_some(request));
                    continue;
                }
            };
            let mut relay = queue.is_relayed().then(|| self.touch(queue, context.catalog));
            for index in 0..count {
                if matches!(request, Request::Publish { .. }) {
                    last = messages.next().map(|message| (message, confirm_to));
                }
                let (message, _) = last.clone().expect("a publish comes with its message");
                match &mut relay {
                    Some(relay) => relay.publish(message, confirm_to.later(index)),
                    None => MessageBuffer::push(&mut batch.published, message),
                }
            }
            batch.requests.extend(relay.is_none().then_some(Request::Publish { queue, confirm_to, count }));
        }
    }

    /// Returns whether the request has been dealt with.
    fn take(&mut self, request: &Request, context: &mut Context<'_>) -> bool {
        let catalog = context.catalog;
        match *request {
            Request::RelayReceipt { queue, to, is_stored } => self.touch(queue, catalog).ask_for_receipt(to, is_stored),
            Request::Call { from, queue, call } if queue.is_relayed() => {
                self.touch(queue, catalog).ask(Some(from), call)
            }
            Request::Settle(mut settlement) if settlement.queue.is_relayed() => {
                if settlement.outcome == Outcome::Nacked && catalog.feature_level() < FeatureLevel::SAFE_DEFAULTS {
                    // The host may be of a release that cannot decode it.
                    settlement.outcome = Outcome::Requeued;
                }
                let relay = self.touch(settlement.queue, catalog);
                if matches!(relay.state, State::Vanished { .. }) || catalog.queue(settlement.queue).is_none() {
                    context.settle_in_deleted_queue(settlement);
                }
                relay.lending.settle(settlement).into_iter().for_each(|item| relay.send(item));
            }
            Request::CreditGrant { queue, consumer, asked, granted } if queue.is_relayed() => {
                let relay = self.touch(queue, catalog);
                let item = relay.lending.lend(consumer, (asked, granted), relay.is_open(), context);
                item.into_iter().for_each(|item| relay.send(item));
            }
            Request::Drained { connection, .. } => {
                for Debt { queue, tie, consumer, cost } in self.debts.remove(&connection).unwrap_or_default() {
                    if let Some(relay) = self.all.get_mut(&queue).filter(|relay| relay.tie() == tie) {
                        relay.send(ToHost::Drained { consumer, cost });
                        self.to_tend.insert(queue);
                    }
                }
                return false;
            }
            _ => return false,
        }
        true
    }

    pub(super) fn receive(&mut self, queue: u64, tie: u64, items: Vec<ToRelay>, context: &mut Context<'_>) {
        let Some(relay) = self.all.get_mut(&queue).filter(|it| it.tie() == tie && it.node().is_some()) else { return };
        self.to_tend.insert(queue);
        for item in items {
            match item {
                ToRelay::Answer { ticket, reply } => {
                    let Some((from, call)) = relay.asks.remove(&ticket) else { continue };
                    relay.lending.answer(from, call, reply, context);
                }
                ToRelay::Deliver { consumer, span, redelivered, cost, messages } => {
                    let Some(channel) = relay.lending.channel_of(consumer) else { continue };
                    let span = Span { first: relay.lending.hand_out(span.positions()), ..span };
                    let delivery = Delivery { queue: relay.address, consumer, span, redelivered, cost };
                    context.outbox.deliver(channel, delivery, messages.into_iter());
                    context.flow_control.spend(channel.connection, cost);
                    let debts = self.debts.entry(channel.connection).or_default();
                    match debts.last_mut().filter(|last| (last.tie, last.consumer) == (tie, consumer)) {
                        Some(last) => last.cost += cost,
                        None => debts.push(Debt { queue, tie, consumer, cost }),
                    }
                }
                ToRelay::Cancelled(consumer) => relay.lending.cancel(consumer, context),
                ToRelay::CreditRequest { consumer, slots } => relay.lending.request_credit(consumer, slots, context),
                ToRelay::CreditReturn => relay.lending.return_credit(context),
                ToRelay::InTheWay(consumer) => {
                    if let Some(channel) = relay.lending.channel_of(consumer) {
                        context.outbox.report_slow_consumer(channel.connection);
                    }
                }
                item => relay.receive(item, context),
            }
        }
    }

    pub(super) fn lose(&mut self, node: NodeId, context: &mut Context<'_>) {
        for (queue, relay) in self.all.iter_mut().filter(|(_, relay)| relay.node() == Some(node)) {
            relay.break_tie(context);
            self.to_tend.insert(*queue);
        }
    }

    pub(super) fn wake(&mut self, queue: u64) {
        self.to_tend.extend(self.all.contains_key(&queue).then_some(queue));
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.to_tend.is_empty() { self.deadlines.earliest() } else { Some(Timestamp::default()) }
    }

    pub(super) fn tend(
        &mut self,
        leader_of: impl Fn(u64) -> Option<NodeId>,
        courier: &mut Courier,
        context: &mut Context<'_>,
    ) {
        while let Some(queue) = self.deadlines.take_due(context.now) {
            self.all.get_mut(&queue).into_iter().for_each(|relay| relay.scheduled = None);
            self.to_tend.insert(queue);
        }
        let (limits, mut lined_up) = (context.store.limits, Vec::new());
        for queue in mem::take(&mut self.to_tend) {
            let Some(relay) = self.all.get_mut(&queue) else { continue };
            let mut due = None;
            match relay.state {
                State::Open { node } if relay.needs_turn(pacing::allowance(&limits)) => {
                    self.pacing.line_up(queue, node);
                    lined_up.push(queue);
                }
                State::Open { .. } => relay.flush(courier),
                _ => due = relay.seek_host(leader_of(queue), courier, context),
            }
            self.pacing.count(queue, relay.node(), relay.in_flight());
            self.deadlines.schedule(queue, &mut relay.scheduled, due);
            if relay.state == State::Gone && context.catalog.queue(relay.address).is_none() {
                self.deadlines.cancel(queue, relay.scheduled);
                self.all.remove(&queue);
            }
        }
        while let Some((queue, node)) = self.pacing.next_turn(&limits) {
            if let Some(relay) = self.all.get_mut(&queue).filter(|relay| relay.state == State::Open { node }) {
                relay.flush(courier);
                self.pacing.count(queue, Some(node), relay.in_flight());
            }
        }
        for queue in lined_up {
            self.all.get_mut(&queue).into_iter().for_each(|relay| relay.flush_for_consumers(courier));
        }
    }

    fn touch(&mut self, address: QueueAddress, catalog: &Catalog) -> &mut Relay {
        self.to_tend.insert(address.id());
        let placement = || catalog.cluster.as_ref()?.placement(address.id());
        self.all.entry(address.id()).or_insert_with(|| Box::new(Relay::new(address, placement())))
    }
}
