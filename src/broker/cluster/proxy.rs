//! A proxy stands in for a queue that is replicated or on another node. Channels cannot tell it from the queue itself.
//!
//! The proxy has a session with the queue's host or leader, and remembers every unanswered request. When the session
//! ends, the proxy either answers in place of the lost host or sends the requests to the next leader. A channel
//! therefore gets exactly one answer to each request, whatever happens to other nodes.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Duration,
};

use super::{
    leaderless::{LeaderlessBudget, LeaderlessUsage},
    peer_message::{OverflowMode, PeerMessage, PeerSender, ToHost, ToProxy},
    proxy_consumers::ProxyConsumers,
    proxy_session::OpenRequest,
};
use crate::{
    catalog::{Command, QueuePlacement, TRACE_EXCHANGE},
    mail::{ConfirmTo, QueueCall, Recipient, Reply, WindowUsage},
    model::{
        ChannelAddress, ClientKind, ConnectionId, ErrorKind, FeatureLevel, Flags, Message, NodeId, QueueAddress,
        QueueKind, Timestamp,
    },
    queue::{Context, DropReason},
    store::LastSequence,
};

/// A node has this long to become the queue's leader or to name the leader. Then the proxy tries the next node.
const OPEN_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(4);
const DOUBLINGS_MAX: u32 = 6;
/// A node that has just started may have joined before it has all its links.
const LINKING_TIME: Duration = Duration::from_secs(1);
/// In a healthy cluster, one node's catalog is at most this far behind another's.
const CATALOG_LAG_MAX: Duration = Duration::from_secs(1);
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(3);
/// Requests wait at most this long for a leader.
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct QueueProxy {
    pub(super) address: QueueAddress,
    pub(super) state: State,
    pub(super) consumers: ProxyConsumers,
    /// These are the unanswered calls, by ticket. A call without a channel resubscribes a consumer.
    pub(super) calls: BTreeMap<u64, (Option<ChannelAddress>, QueueCall)>,
    pub(super) scheduled: Option<Timestamp>,
    bytes: PublishBytes,
    shard_key: u64,
    /// This is the number of the latest session.
    session: u64,
    /// The queue's log records which publishes it has accepted, so a later session can go on where this one ends.
    can_resume: bool,
    last_ticket: u64,
    attempts: u32,
    likely_leader: Option<NodeId>,
    waiting_since: Option<Timestamp>,
    /// The proxy has tried to open a session since this time.
    closed_since: Option<Timestamp>,
    leaderless: LeaderlessUsage,
    published: u64,
    unconfirmed: VecDeque<Published>,
    barriers: VecDeque<Barrier>,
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
    /// The host no longer has the queue. If this node's catalog is far behind, a new queue may already have the name.
    Vanished {
        since: Timestamp,
    },
    Gone,
}

/// This says when unsent publishes may go if the window to their node is full.
pub(super) enum Urgency {
    InTurn,
    /// They need no turn while few other proxies skip theirs.
    Soon,
    Now,
}

struct Published {
    number: u64,
    message: Message,
    confirm_to: ConfirmTo,
}

struct Barrier {
    /// This is the number of the last publish before the barrier.
    through: u64,
    /// This is the size of the publishes since the previous barrier.
    size: usize,
    to: Recipient,
    is_stored: bool,
}

/// Publishes count as sent together with the barrier that follows them, since the barrier's answer frees them.
#[derive(Default)]
struct PublishBytes {
    since_barrier: usize,
    unsent: usize,
    in_flight: WindowUsage,
}

impl Published {
    /// A dead letter must never be dropped: nobody can be nacked for it, and its source removes it at the receipt. A
    /// delayed exchange's due message counts as one, and is always forced.
    fn is_dead_letter(&self) -> bool {
        match self.confirm_to {
            ConfirmTo::Forced => true,
            ConfirmTo::Unconfirmed => self.message.view().flags().contains(Flags::DEAD_LETTERED),
            ConfirmTo::Confirmed(..) | ConfirmTo::Moved(..) => false,
        }
    }

    /// No client can publish to the trace exchange, but an operator can move a trace.
    fn is_trace(&self) -> bool {
        self.confirm_to == ConfirmTo::Unconfirmed && self.message.view().parts().exchange == TRACE_EXCHANGE
    }
}

impl QueueProxy {
    pub(super) fn new(address: QueueAddress, placement: Option<&QueuePlacement>) -> Self {
        Self {
            // The request's address may be from before a conversion.
            address: placement.map_or(address, |placement| placement.address),
            state: if placement.is_some() { State::Closed { retry_at: Timestamp::default() } } else { State::Gone },
            consumers: ProxyConsumers::default(),
            calls: BTreeMap::new(),
            scheduled: None,
            bytes: PublishBytes::default(),
            shard_key: placement.map_or(0, |placement| placement.key),
            session: 0,
            can_resume: false,
            last_ticket: 0,
            attempts: 0,
            likely_leader: None,
            waiting_since: None,
            closed_since: None,
            leaderless: LeaderlessUsage::default(),
            published: 0,
            unconfirmed: VecDeque::new(),
            barriers: VecDeque::new(),
            unsent: Vec::new(),
        }
    }

    pub(super) fn node(&self) -> Option<NodeId> {
        let (State::Opening { node, .. } | State::Open { node }) = self.state else { return None };
        Some(node)
    }

    pub(super) fn session(&self) -> u64 {
        self.session
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    /// Opens a new proxy without asking, for a converted queue on its own node. Returns the request for its session.
    pub(super) fn open_in_place(&mut self, node: NodeId, incarnation: u64) -> OpenRequest {
        self.session += 1;
        self.state = State::Open { node };
        self.can_resume = true;
        self.consumers.avoid_queue_positions();
        OpenRequest { shard_key: self.shard_key, number: self.session, incarnation }
    }

    /// Returns the number of the last publish.
    pub(super) fn published(&self) -> u64 {
        self.published
    }

    /// Whether any publish up to this number is unconfirmed.
    pub(super) fn is_unconfirmed(&self, number: u64) -> bool {
        self.unconfirmed.front().is_some_and(|first| first.number <= number)
    }

    pub(super) fn in_flight(&self) -> WindowUsage {
        if self.is_open() { self.bytes.in_flight } else { WindowUsage::default() }
    }

    pub(super) fn has_unsent_publishes(&self) -> bool {
        self.bytes.unsent > 0
    }

    /// A call flushes earlier publishes, and may free the disk space that other proxies await.
    pub(super) fn urgency(&self, allowance: usize) -> Urgency {
        let mut calls = self.unsent.iter().skip_while(|item| !item.is_paced()).filter_map(ToHost::call).peekable();
        if calls.peek().is_none() && self.bytes.in_flight.total() + self.bytes.unsent > allowance {
            Urgency::InTurn
        } else if calls.any(|call| matches!(call, QueueCall::Purge | QueueCall::PurgeParked | QueueCall::Delete { .. }))
        {
            Urgency::Now
        } else {
            Urgency::Soon
        }
    }

    /// Returns the connection whose window at the host the call's messages count against.
    pub(super) fn connection_to_name(
        &self,
        from: Option<ChannelAddress>,
        call: QueueCall,
        context: &Context<'_>,
    ) -> Option<ConnectionId> {
        let channel = match call {
            QueueCall::Consume(consumer, _) => from.or_else(|| self.consumers.channel_of(consumer))?,
            QueueCall::Get { .. } => from?,
            _ => return None,
        };
        let is_client = context.outbox.kind_of(channel.connection) == ClientKind::Connection;
        // The level may rise while a get is under way. The host then ignores the credit that comes back for it.
        let is_understood = context.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS;
        (is_client && is_understood).then_some(channel.connection)
    }

    pub(super) fn publish(&mut self, message: Message, confirm_to: ConfirmTo) {
        self.published += 1;
        self.bytes.since_barrier += message.view().size();
        self.unconfirmed.push_back(Published { number: self.published, message, confirm_to });
        self.send_publish(self.unconfirmed.len() - 1);
    }

    pub(super) fn request_receipt(&mut self, to: Recipient, is_stored: bool) {
        let size = mem::take(&mut self.bytes.since_barrier);
        self.bytes.unsent += size;
        self.barriers.push_back(Barrier { through: self.published, size, to, is_stored });
        self.send(ToHost::Barrier { is_stored });
    }

    pub(super) fn call(&mut self, from: Option<ChannelAddress>, call: QueueCall, context: &Context<'_>) {
        self.last_ticket += 1;
        self.consumers.record_call(call);
        self.calls.insert(self.last_ticket, (from, call));
        let ticket = self.last_ticket;
        self.send(match self.connection_to_name(from, call, context) {
            Some(connection) => ToHost::CallFrom { ticket, call, connection },
            None => ToHost::Call { ticket, call },
        });
    }

    /// Drops the item if no session is open. [`Self::open`] resends everything that still matters.
    pub(super) fn send(&mut self, item: ToHost) {
        if self.is_open() {
            self.unsent.push(item);
        }
    }

    /// Handles the items that are not about consumers and deliveries.
    pub(super) fn receive(&mut self, item: ToProxy, context: &mut Context<'_>) {
        match item {
            ToProxy::Opened(sequence) => self.open(sequence, context),
            ToProxy::Closed { is_gone: true, .. } => {
                self.consumers.forget_session(context);
                self.state = State::Vanished { since: context.now };
            }
            ToProxy::Closed { leader, .. } => {
                self.close_session(context);
                self.likely_leader = leader;
            }
            ToProxy::Replicated => {
                self.can_resume = true;
                // This node's catalog may not show the conversion yet.
                self.address = QueueAddress::new(self.address.shard(), self.address.id(), QueueKind::Quorum).relayed();
            }
            ToProxy::Refused(number) => {
                if let Ok(index) = self.unconfirmed.binary_search_by_key(&number, |published| published.number) {
                    context.outbox.refuse(self.unconfirmed[index].confirm_to);
                }
            }
            ToProxy::BarrierPassed => {
                let Some(Barrier { through, size, to, .. }) = self.barriers.pop_front() else { return };
                self.bytes.in_flight.release(size);
                self.unconfirmed.drain(..self.unconfirmed.partition_point(|published| published.number <= through));
                context.outbox.receipt(to);
            }
            _ => unreachable!("`Proxies::receive` handles the other items"),
        }
    }

    pub(super) fn close_session(&mut self, context: &mut Context<'_>) {
        let was_open = self.is_open();
        let delay = RETRY_DELAY_MIN * (1 << self.attempts.min(DOUBLINGS_MAX));
        self.state = State::Closed { retry_at: context.now + delay };
        self.unsent = Vec::new();
        self.consumers.forget_session(context);
        self.calls.retain(|_, (from, _)| from.is_some());
        if was_open && !self.can_resume {
            self.fail_requests(context);
        } else if was_open {
            self.refuse_purges(context);
        }
    }

    pub(super) fn flush(&mut self, sender: &mut PeerSender) {
        self.bytes.in_flight.in_turn += mem::take(&mut self.bytes.unsent);
        let items = mem::take(&mut self.unsent);
        self.send_items(items, sender);
    }

    pub(super) fn flush_out_of_turn(&mut self, sender: &mut PeerSender) {
        self.bytes.in_flight.out_of_turn += mem::take(&mut self.bytes.unsent);
        self.flush(sender);
    }

    /// Sends the items that bypass pacing, so that consumers continue while publishes wait for their turn.
    pub(super) fn flush_for_consumers(&mut self, sender: &mut PeerSender) {
        let is_about_consumer = |call| {
            use QueueCall::{Cancel, Consume, Pause, SetNeedsCredit};
            matches!(call, Consume(..) | Pause(_) | Cancel(_) | SetNeedsCredit(..))
        };
        let mut is_after_publish = false;
        let bypasses = |item: &mut ToHost| {
            is_after_publish |= item.is_paced();
            !item.is_paced() && (!is_after_publish || item.call().is_none_or(is_about_consumer))
        };
        let items = self.unsent.extract_if(.., bypasses).collect();
        self.send_items(items, sender);
    }

    /// Whether the wait for a leader is no ordinary failover. Call it while no session is open.
    pub(super) fn is_leaderless(&self, sender: &PeerSender, context: &Context<'_>) -> bool {
        let placement = context.catalog.cluster.as_ref().and_then(|cluster| cluster.placement(self.address.id()));
        let lacks_majority = placement.is_some_and(|placement| {
            placement.nodes.iter().filter(|node| sender.reaches(**node)).count() <= placement.nodes.len() / 2
        });
        lacks_majority || self.closed_since.is_some_and(|since| context.now.since(since) >= FAILOVER_TIME_MAX)
    }

    /// Fails the publishes for which the budget has no room. Dead letters and traces have limits of their own, and
    /// must not take the room of clients' publishes.
    pub(super) fn discard_beyond(&mut self, budget: &mut LeaderlessBudget<'_>, context: &mut Context<'_>) {
        let checked = mem::replace(&mut self.leaderless.checked_through, self.published);
        let first_new = self.unconfirmed.partition_point(|published| published.number <= checked);
        let mut dropped = 0;
        for published in self.unconfirmed.drain(first_new..).collect::<Vec<_>>() {
            if published.is_dead_letter()
                || published.is_trace()
                || budget.admit(&published.message, &mut self.leaderless)
            {
                self.unconfirmed.push_back(published);
            } else {
                context.outbox.refuse(published.confirm_to);
                dropped += u64::from(published.confirm_to == ConfirmTo::Unconfirmed);
            }
        }
        context.count_drops(self.address, DropReason::QueueUnavailable, dropped);
    }

    /// Tries to open a session, and returns when to try again. `leader` is the leader that the local replica knows.
    pub(super) fn connect(
        &mut self,
        leader: Option<NodeId>,
        sender: &mut PeerSender,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let (queue, now, catalog) = (self.address.id(), context.now, context.catalog);
        let found = catalog.cluster.as_ref().and_then(|cluster| Some((cluster.placement(queue)?, cluster.incarnation)));
        let Some((placement, incarnation)) = found else {
            self.answer_as_gone(context);
            return None;
        };
        if let State::Vanished { since } = self.state {
            if now < since + CATALOG_LAG_MAX {
                return Some(since + CATALOG_LAG_MAX);
            }
            self.consumers.cancel_all(context);
            self.fail_requests(context);
            return None;
        }
        let is_host_down = !self.address.is_replicated()
            && !sender.reaches(placement.nodes[0])
            && now.since(sender.started_at) >= LINKING_TIME;
        if is_host_down {
            self.fail_requests(context);
        } else if self.waiting_since.is_some_and(|since| now.since(since) >= LEADER_TIMEOUT) {
            self.waiting_since = None;
            self.fail_requests(context);
        }
        self.answer_locally(context);
        if matches!(self.state, State::Opening { until, .. } if until <= now) {
            self.state = State::Closed { retry_at: now };
        }
        let has_requests = !self.unconfirmed.is_empty() || !self.calls.is_empty() || self.leaderless.has_discarded;
        self.waiting_since = has_requests.then(|| self.waiting_since.unwrap_or(now));
        if !has_requests && !self.consumers.has_consumers() {
            // The queue may well have a leader again by the time of the next request.
            self.closed_since = None;
            return None;
        }
        self.closed_since.get_or_insert(now);
        if matches!(self.state, State::Closed { retry_at } if retry_at <= now) {
            let members = placement.nodes.iter().copied().chain(placement.voters.iter().map(|voter| voter.node()));
            let next_member = members.filter(|node| sender.reaches(*node)).cycle().nth(self.attempts as usize % 1024);
            let known = self.likely_leader.take().into_iter().chain(leader).find(|node| sender.reaches(*node));
            self.attempts = self.attempts.wrapping_add(1);
            self.state = State::Closed { retry_at: now + RETRY_DELAY_MIN * (1 << DOUBLINGS_MAX) };
            if let Some(node) = known.or(next_member) {
                self.session += 1;
                self.state = State::Opening { node, until: now + OPEN_TIMEOUT };
                let open = PeerMessage::Open { queue, shard_key: self.shard_key, session: self.session, incarnation };
                sender.send(node, self.shard_key, open);
            }
        }
        let (State::Closed { retry_at: due } | State::Opening { until: due, .. }) = self.state else { return None };
        Some(due)
    }

    fn open(&mut self, sequence: LastSequence, context: &mut Context<'_>) {
        let State::Opening { node, .. } = self.state else { return };
        self.leaderless = LeaderlessUsage::default();
        self.answer_locally(context);
        self.state = State::Open { node };
        self.closed_since = None;
        // The host of a converted queue may still serve it as a classic one, and says when that has changed.
        let is_converted = context.catalog.queue(self.address).is_some_and(|queue| queue.spec.is_converted());
        self.can_resume |= self.address.is_replicated() && !is_converted;
        let sequence = if self.can_resume { sequence } else { LastSequence::default() };
        self.attempts = 0;
        self.waiting_since = None;
        self.bytes.unsent = self.barriers.iter().map(|barrier| barrier.size).sum();
        self.bytes.in_flight = WindowUsage::default();
        let calls = mem::take(&mut self.calls);
        self.unsent.extend(self.consumers.timed_out());
        for call in self.consumers.subscriptions() {
            self.call(None, call, context);
        }
        for index in 0..self.unconfirmed.len() {
            match self.unconfirmed[index].number {
                // A refusal may have been lost with the last session, and a needless nack loses no message.
                number if number <= sequence.last_refused => context.outbox.refuse(self.unconfirmed[index].confirm_to),
                number if number <= sequence.last => {}
                _ => self.send_publish(index),
            }
        }
        self.unsent.extend(self.barriers.iter().map(|barrier| ToHost::Barrier { is_stored: barrier.is_stored }));
        for (from, call) in calls.into_values() {
            self.call(from, call, context);
        }
    }

    fn send_items(&self, items: Vec<ToHost>, sender: &mut PeerSender) {
        if let State::Open { node } = self.state
            && !items.is_empty()
        {
            sender.send(
                node,
                self.shard_key,
                PeerMessage::ToHost { queue: self.address.id(), session: self.session, items },
            );
        }
    }

    fn send_publish(&mut self, index: usize) {
        let Published { number, message, confirm_to } = &self.unconfirmed[index];
        let (number, message) = (*number, message.clone());
        let overflow = match confirm_to {
            ConfirmTo::Unconfirmed | ConfirmTo::Confirmed(..) => OverflowMode::Usual,
            ConfirmTo::Forced => OverflowMode::Forced,
            ConfirmTo::Moved(..) => OverflowMode::Moved,
        };
        match self.unsent.last_mut() {
            Some(ToHost::Publish { first, overflow: same, messages })
                if *same == overflow && *first + messages.len() as u64 == number =>
            {
                messages.push(message)
            }
            _ => self.send(ToHost::Publish { first: number, overflow, messages: vec![message] }),
        }
    }

    /// Answers what needs no host. A closed session has already cancelled its consumers and requeued its deliveries.
    fn answer_locally(&mut self, context: &mut Context<'_>) {
        let is_moot = |call: QueueCall| {
            matches!(call, QueueCall::Pause(_) | QueueCall::Cancel(_) | QueueCall::SetNeedsCredit(..))
        };
        for (_, (from, call)) in self.calls.extract_if(.., |_, (_, call)| is_moot(*call)) {
            self.consumers.answer(from, call, Reply::Done, context);
        }
        if self.leaderless.has_discarded {
            return;
        }
        let first_unconfirmed = self.unconfirmed.front().map_or(u64::MAX, |published| published.number);
        while let Some(barrier) = self.barriers.pop_front_if(|barrier| barrier.through < first_unconfirmed) {
            context.outbox.receipt(barrier.to);
        }
    }

    /// A purge is never retried: it may have run already, and a second run would remove messages confirmed since then.
    fn refuse_purges(&mut self, context: &mut Context<'_>) {
        let Some(queue) = context.catalog.queue(self.address) else { return };
        let is_purge = |call: QueueCall| matches!(call, QueueCall::Purge | QueueCall::PurgeParked);
        for (_, (from, call)) in self.calls.extract_if(.., |_, (_, call)| is_purge(*call)) {
            let cause = format_args!("{}: its leader was lost, and may have purged it", queue.spec.resource());
            self.consumers.answer(from, call, Reply::Refused(ErrorKind::NotFound.because(cause)), context);
        }
    }

    /// Refuses every waiting request except dead letters. The consumers of a replicated queue keep waiting.
    fn fail_requests(&mut self, context: &mut Context<'_>) {
        if !self.address.is_replicated() {
            self.consumers.cancel_all(context);
        }
        for published in &self.unconfirmed {
            context.outbox.refuse(published.confirm_to);
        }
        let dropped =
            self.unconfirmed.iter().filter(|it| it.confirm_to == ConfirmTo::Unconfirmed && !it.is_dead_letter());
        context.count_drops(self.address, DropReason::QueueUnavailable, dropped.count() as u64);
        self.unconfirmed.retain(Published::is_dead_letter);
        self.leaderless = LeaderlessUsage::default();
        self.answer_locally(context);
        for barrier in mem::take(&mut self.barriers) {
            match barrier.to {
                Recipient::Channel(..) => context.outbox.receipt(barrier.to),
                Recipient::DeadLetters(..) => self.barriers.push_back(barrier),
            }
        }
        let Some(queue) = context.catalog.queue(self.address) else { return };
        let why = if self.address.is_replicated() { "most of its nodes are" } else { "its node is" };
        let refusal =
            ErrorKind::NotFound.because(format_args!("{}: {why} down or inaccessible", queue.spec.resource()));
        for (from, call) in mem::take(&mut self.calls).into_values() {
            match (from, call) {
                // The deletion goes ahead, or else a queue whose nodes are lost could never be declared again.
                (Some(from), QueueCall::Delete { if_unused: false, if_empty: false }) => {
                    context.outbox.change_catalog(Command::DeleteQueue(self.address), Some((from, Reply::Done)))
                }
                _ => self.consumers.answer(from, call, Reply::Refused(refusal.clone()), context),
            }
        }
    }

    fn answer_as_gone(&mut self, context: &mut Context<'_>) {
        self.state = State::Gone;
        self.consumers.cancel_all(context);
        context.count_drops(self.address, DropReason::QueueDeleted, self.unconfirmed.len() as u64);
        self.unconfirmed.clear();
        self.leaderless = LeaderlessUsage::default();
        self.answer_locally(context);
        for (from, call) in mem::take(&mut self.calls).into_values() {
            self.consumers.answer(from, call, Reply::Gone, context);
        }
    }
}
