//! Stands in for a queue that is on another node, or may be. Channels cannot tell it from the queue itself.
//!
//! It has a **tie** to the queue's host or leader, and remembers all that is not answered. When the tie breaks, it
//! answers for the lost host, or takes everything to the next leader. So a channel gets exactly one answer to each
//! request, whatever happens to other nodes.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Duration,
};

use super::{
    lending::Lending,
    notes::{Courier, Note, Pressure, ToHost, ToRelay},
};
use crate::{
    catalog::{Command, QueuePlacement},
    mail::{ConfirmTo, QueueCall, Recipient, Reply},
    model::{ChannelAddress, ErrorKind, Flags, Message, NodeId, QueueAddress, Timestamp},
    queue::{Context, DropReason},
    store::LastSequence,
};

/// How long a node may take to become a queue's leader, or to name it, before the next is tried.
const OPENING_TIME_MAX: Duration = Duration::from_secs(1);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(4);
const DOUBLINGS_MAX: u32 = 6;
/// A node that has just started may have joined before it has all its links.
const LINKING_TIME: Duration = Duration::from_secs(1);
/// How far one node's catalog is behind another's while all is well.
const CATALOG_LAG_MAX: Duration = Duration::from_secs(1);
/// How long requests wait for a leader.
const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Relay {
    pub(super) address: QueueAddress,
    pub(super) state: State,
    pub(super) lending: Lending,
    /// By ticket. One without a channel subscribes a consumer again.
    pub(super) asks: BTreeMap<u64, (Option<ChannelAddress>, QueueCall)>,
    pub(super) scheduled: Option<Timestamp>,
    sizes: Sizes,
    key: u64,
    ties: u64,
    tickets: u64,
    attempts: u32,
    likely_leader: Option<NodeId>,
    waiting_since: Option<Timestamp>,
    published: u64,
    unconfirmed: VecDeque<Published>,
    marks: VecDeque<Mark>,
    unsent: Vec<ToHost>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Closed {
        retry_at: Timestamp,
    },
    Opening {
        node: NodeId,
        until: Timestamp,
    },
    Open {
        node: NodeId,
    },
    /// The host has no such queue any more. If this node's catalog is far behind, the name may have a new one.
    Vanished {
        since: Timestamp,
    },
    Gone,
}

struct Published {
    number: u64,
    message: Message,
    confirm_to: ConfirmTo,
}

struct Mark {
    /// The number of the last publish before it.
    through: u64,
    /// Of the publishes since the mark before it.
    size: usize,
    to: Recipient,
    is_stored: bool,
}

/// Bytes of publishes. They count as sent with the mark that follows them, since its answer is what frees them.
#[derive(Default)]
struct Sizes {
    unmarked: usize,
    unsent: usize,
    in_flight: usize,
}

impl Published {
    /// Nobody could be told that it was lost, and its source lets go of it at the receipt.
    fn is_dead_letter(&self) -> bool {
        matches!(self.confirm_to, ConfirmTo::Unconfirmed | ConfirmTo::Forced)
            && self.message.view().flags().contains(Flags::DEAD_LETTERED)
    }
}

impl Relay {
    pub(super) fn new(address: QueueAddress, placement: Option<&QueuePlacement>) -> Self {
        Self {
            address,
            state: if placement.is_some() { State::Closed { retry_at: Timestamp::default() } } else { State::Gone },
            lending: Lending::default(),
            asks: BTreeMap::new(),
            scheduled: None,
            sizes: Sizes::default(),
            key: placement.map_or(0, |placement| placement.key),
            ties: 0,
            tickets: 0,
            attempts: 0,
            likely_leader: None,
            waiting_since: None,
            published: 0,
            unconfirmed: VecDeque::new(),
            marks: VecDeque::new(),
            unsent: Vec::new(),
        }
    }

    pub(super) fn node(&self) -> Option<NodeId> {
        let (State::Opening { node, .. } | State::Open { node }) = self.state else { return None };
        Some(node)
    }

    pub(super) fn tie(&self) -> u64 {
        self.ties
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    pub(super) fn in_flight(&self) -> usize {
        if self.is_open() { self.sizes.in_flight } else { 0 }
    }

    /// A question takes the publishes before it along, as it may be what frees the disk for which all others wait.
    pub(super) fn needs_turn(&self, allowance: usize) -> bool {
        self.sizes.unsent > 0
            && self.sizes.in_flight + self.sizes.unsent > allowance
            && !self.unsent.iter().skip_while(|item| !item.is_paced()).any(|item| matches!(item, ToHost::Ask { .. }))
    }

    pub(super) fn publish(&mut self, message: Message, confirm_to: ConfirmTo) {
        self.published += 1;
        self.sizes.unmarked += message.view().size();
        self.unconfirmed.push_back(Published { number: self.published, message, confirm_to });
        self.send_publish(self.unconfirmed.len() - 1);
    }

    pub(super) fn ask_for_receipt(&mut self, to: Recipient, is_stored: bool) {
        let size = mem::take(&mut self.sizes.unmarked);
        self.sizes.unsent += size;
        self.marks.push_back(Mark { through: self.published, size, to, is_stored });
        self.send(ToHost::Mark { is_stored });
    }

    pub(super) fn ask(&mut self, from: Option<ChannelAddress>, call: QueueCall) {
        self.tickets += 1;
        self.lending.note_question(call);
        self.asks.insert(self.tickets, (from, call));
        self.send(ToHost::Ask { ticket: self.tickets, call });
    }

    /// Without a tie, what matters is sent when the next one opens.
    pub(super) fn send(&mut self, item: ToHost) {
        if self.is_open() {
            self.unsent.push(item);
        }
    }

    /// For all that is not about consumers and deliveries.
    pub(super) fn receive(&mut self, item: ToRelay, context: &mut Context<'_>) {
        match item {
            ToRelay::Opened(taken) => self.open(taken, context),
            ToRelay::Closed { is_gone: true, .. } => {
                self.lending.forget_tie(context);
                self.state = State::Vanished { since: context.now };
            }
            ToRelay::Closed { leader, .. } => {
                self.break_tie(context);
                self.likely_leader = leader;
            }
            ToRelay::Refused(number) => {
                let index = self.unconfirmed.binary_search_by_key(&number, |published| published.number);
                index.into_iter().for_each(|index| context.outbox.refuse(self.unconfirmed[index].confirm_to));
            }
            ToRelay::Marked => {
                let Some(Mark { through, size, to, .. }) = self.marks.pop_front() else { return };
                self.sizes.in_flight -= size;
                self.unconfirmed.drain(..self.unconfirmed.partition_point(|published| published.number <= through));
                context.outbox.receipt(to);
            }
            _ => unreachable!("the lending takes these"),
        }
    }

    pub(super) fn break_tie(&mut self, context: &mut Context<'_>) {
        let was_open = self.is_open();
        let delay = RETRY_DELAY_MIN * (1 << self.attempts.min(DOUBLINGS_MAX));
        (self.state, self.unsent) = (State::Closed { retry_at: context.now + delay }, Vec::new());
        self.lending.forget_tie(context);
        self.asks.retain(|_, (from, _)| from.is_some());
        // Only a replicated queue remembers which publishes it has taken.
        if was_open && !self.address.is_replicated() {
            self.give_up(context);
        } else if was_open {
            self.refuse_purges(context);
        }
    }

    pub(super) fn flush(&mut self, courier: &mut Courier) {
        self.sizes.in_flight += mem::take(&mut self.sizes.unsent);
        let items = mem::take(&mut self.unsent);
        self.send_items(items, courier);
    }

    /// While its publishes wait for their turn, its consumers go on.
    pub(super) fn flush_for_consumers(&mut self, courier: &mut Courier) {
        let items = self.unsent.extract_if(.., |item| !item.is_paced()).collect();
        self.send_items(items, courier);
    }

    /// For a relay that is not open. `leader` is what this node's own replica believes. Gives when to call it again.
    pub(super) fn seek_host(
        &mut self,
        leader: Option<NodeId>,
        courier: &mut Courier,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let (queue, now, catalog) = (self.address.id(), context.now, context.catalog);
        let found = catalog.cluster.as_ref().and_then(|cluster| Some((cluster.placement(queue)?, cluster.incarnation)));
        let Some((placement, run)) = found else {
            self.answer_as_gone(context);
            return None;
        };
        if let State::Vanished { since } = self.state {
            if now < since + CATALOG_LAG_MAX {
                return Some(since + CATALOG_LAG_MAX);
            }
            self.lending.cancel_all(context);
            self.give_up(context);
            return None;
        }
        let is_hopeless = !self.address.is_replicated()
            && !courier.reaches(placement.nodes[0])
            && now.since(courier.started_at) >= LINKING_TIME;
        if is_hopeless || self.waiting_since.take_if(|since| now.since(*since) >= PATIENCE).is_some() {
            self.give_up(context);
        }
        self.answer_what_needs_no_host(context);
        if matches!(self.state, State::Opening { until, .. } if until <= now) {
            self.state = State::Closed { retry_at: now };
        }
        let has_requests = !self.unconfirmed.is_empty() || !self.asks.is_empty();
        self.waiting_since = has_requests.then(|| self.waiting_since.unwrap_or(now));
        if !has_requests && !self.lending.has_consumers() {
            return None;
        }
        if matches!(self.state, State::Closed { retry_at } if retry_at <= now) {
            let members = placement.nodes.iter().copied().chain(placement.voters.iter().map(|voter| voter.node()));
            let in_turn = members.filter(|node| courier.reaches(*node)).cycle().nth(self.attempts as usize % 1024);
            let known = self.likely_leader.take().into_iter().chain(leader).find(|node| courier.reaches(*node));
            self.attempts = self.attempts.wrapping_add(1);
            self.state = State::Closed { retry_at: now + RETRY_DELAY_MIN * (1 << DOUBLINGS_MAX) };
            if let Some(node) = known.or(in_turn) {
                (self.ties, self.state) = (self.ties + 1, State::Opening { node, until: now + OPENING_TIME_MAX });
                courier.send(node, self.key, Note::Open { queue, key: self.key, tie: self.ties, run });
            }
        }
        let (State::Closed { retry_at: due } | State::Opening { until: due, .. }) = self.state else { return None };
        Some(due)
    }

    fn open(&mut self, taken: LastSequence, context: &mut Context<'_>) {
        let State::Opening { node, .. } = self.state else { return };
        self.answer_what_needs_no_host(context);
        (self.state, self.attempts, self.waiting_since) = (State::Open { node }, 0, None);
        (self.sizes.unsent, self.sizes.in_flight) = (self.marks.iter().map(|mark| mark.size).sum(), 0);
        let asks = mem::take(&mut self.asks);
        self.lending.subscriptions().into_iter().for_each(|call| self.ask(None, call));
        for index in 0..self.unconfirmed.len() {
            match self.unconfirmed[index].number {
                // The news of a refusal may have been lost with the last tie, and a needless one loses nothing.
                number if number <= taken.last_refused => context.outbox.refuse(self.unconfirmed[index].confirm_to),
                number if number <= taken.last => {}
                _ => self.send_publish(index),
            }
        }
        self.unsent.extend(self.marks.iter().map(|mark| ToHost::Mark { is_stored: mark.is_stored }));
        asks.into_values().for_each(|(from, call)| self.ask(from, call));
    }

    fn send_items(&self, items: Vec<ToHost>, courier: &mut Courier) {
        if let (State::Open { node }, false) = (self.state, items.is_empty()) {
            courier.send(node, self.key, Note::ToHost { queue: self.address.id(), tie: self.ties, items });
        }
    }

    fn send_publish(&mut self, index: usize) {
        let Published { number, message, confirm_to } = &self.unconfirmed[index];
        let (number, message) = (*number, message.clone());
        let pressure = match confirm_to {
            ConfirmTo::Unconfirmed | ConfirmTo::Confirmed(..) => Pressure::Usual,
            ConfirmTo::Forced => Pressure::Forced,
            ConfirmTo::Moved(..) => Pressure::Moved,
        };
        match self.unsent.last_mut() {
            Some(ToHost::Publish { first, pressure: same, messages })
                if *same == pressure && *first + messages.len() as u64 == number =>
            {
                messages.push(message)
            }
            _ => self.send(ToHost::Publish { first: number, pressure, messages: vec![message] }),
        }
    }

    /// The end of a tie has cancelled its consumers and returned its deliveries already.
    fn answer_what_needs_no_host(&mut self, context: &mut Context<'_>) {
        let is_moot = |call: QueueCall| {
            matches!(call, QueueCall::Pause(_) | QueueCall::Cancel(_) | QueueCall::SetNeedsCredit(..))
        };
        for (_, (from, call)) in self.asks.extract_if(.., |_, (_, call)| is_moot(*call)) {
            self.lending.answer(from, call, Reply::Done, context);
        }
        let first_unconfirmed = self.unconfirmed.front().map_or(u64::MAX, |published| published.number);
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.through < first_unconfirmed) {
            context.outbox.receipt(mark.to);
        }
    }

    /// One that has been made already would now take the messages that were confirmed since.
    fn refuse_purges(&mut self, context: &mut Context<'_>) {
        let Some(queue) = context.catalog.queue(self.address) else { return };
        let is_purge = |call: QueueCall| matches!(call, QueueCall::Purge | QueueCall::PurgeParked);
        for (_, (from, call)) in self.asks.extract_if(.., |_, (_, call)| is_purge(*call)) {
            let cause = format_args!("{}: its leader was lost, and may have purged it", queue.spec.resource());
            self.lending.answer(from, call, Reply::Refused(ErrorKind::NotFound.because(cause)), context);
        }
    }

    /// Refuses all that waits, apart from dead letters. The consumers of a replicated queue wait on.
    fn give_up(&mut self, context: &mut Context<'_>) {
        if !self.address.is_replicated() {
            self.lending.cancel_all(context);
        }
        self.unconfirmed.iter().for_each(|published| context.outbox.refuse(published.confirm_to));
        let untold =
            self.unconfirmed.iter().filter(|it| it.confirm_to == ConfirmTo::Unconfirmed && !it.is_dead_letter());
        context.count_drops(self.address, DropReason::QueueUnavailable, untold.count() as u64);
        self.unconfirmed.retain(Published::is_dead_letter);
        self.answer_what_needs_no_host(context);
        for mark in mem::take(&mut self.marks) {
            match mark.to {
                Recipient::Channel(..) => context.outbox.receipt(mark.to),
                Recipient::DeadLetters(..) => self.marks.push_back(mark),
            }
        }
        let Some(queue) = context.catalog.queue(self.address) else { return };
        let why = if self.address.is_replicated() { "most of its nodes are" } else { "its node is" };
        let refusal =
            ErrorKind::NotFound.because(format_args!("{}: {why} down or inaccessible", queue.spec.resource()));
        for (from, call) in mem::take(&mut self.asks).into_values() {
            match (from, call) {
                // Or a queue whose nodes are lost could never be declared anew.
                (Some(from), QueueCall::Delete { if_unused: false, if_empty: false }) => {
                    context.outbox.change_catalog(Command::DeleteQueue(self.address), Some((from, Reply::Done)))
                }
                _ => self.lending.answer(from, call, Reply::Refused(refusal.clone()), context),
            }
        }
    }

    fn answer_as_gone(&mut self, context: &mut Context<'_>) {
        self.state = State::Gone;
        self.lending.cancel_all(context);
        context.count_drops(self.address, DropReason::QueueDeleted, self.unconfirmed.len() as u64);
        self.unconfirmed.clear();
        self.answer_what_needs_no_host(context);
        for (from, call) in mem::take(&mut self.asks).into_values() {
            self.lending.answer(from, call, Reply::Gone, context);
        }
    }
}
