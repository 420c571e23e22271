//! A shard's proxy sessions. They turn the proxies' items into the requests that a local channel would make, and the
//! queues' events into items.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    peer_message::{PeerSender, Receiver, ToHost, ToProxy},
    proxy_session::{OpenRequest, ProxySession, SessionKey, Undrained},
    remote_clients::{RemoteClient, RemoteClients},
};
use crate::{
    broker::turn::Turn,
    mail::{
        Batch, DelayedCall, Delivery, Event, MessageBuffer, MessageCall, MessageReply, Outcome, QueueCall, Reply,
        Request, Settlement, Span, cost_of_get,
    },
    model::{ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, MessageCow, NodeId, QueueAddress},
};

#[derive(Default)]
pub(super) struct ProxySessions {
    all: BTreeMap<SessionKey, ProxySession>,
    clients: RemoteClients,
    to_flush: Vec<SessionKey>,
    /// The next [`ProxySessions::run`] handles these requests.
    requests: Vec<Request>,
    published: MessageBuffer,
    /// These answers must wait until their queue's proposals are committed. Each comes with its session's id.
    pub(super) after_commit: Vec<(SessionKey, u64, ToProxy)>,
    last_session_id: u64,
}

impl ProxySessions {
    pub(super) fn get(&mut self, key: SessionKey) -> Option<&mut ProxySession> {
        self.all.get_mut(&key)
    }

    /// Returns `None` if the session with this id has ended or been replaced.
    pub(super) fn get_if_current(&mut self, key: SessionKey, id: u64) -> Option<&mut ProxySession> {
        self.all.get_mut(&key).filter(|session| session.id == id)
    }

    pub(super) fn of_queue(&self, queue: u64) -> Vec<SessionKey> {
        self.all.range((queue, 0)..=(queue, NodeId::MAX)).map(|(key, _)| *key).collect()
    }

    pub(super) fn of_node(&self, node: NodeId) -> Vec<SessionKey> {
        self.all.keys().copied().filter(|key| key.1 == node).collect()
    }

    pub(super) fn add(
        &mut self,
        node: NodeId,
        queue: QueueAddress,
        request: OpenRequest,
        turn: &Turn<'_>,
    ) -> &mut ProxySession {
        self.last_session_id += 1;
        let id = self.last_session_id;
        let key = (queue.id(), node);
        let address = self.clients.add(RemoteClient::new(key, id, queue), &turn.context);
        self.all.entry(key).insert_entry(ProxySession::new(queue, id, address, request)).into_mut()
    }

    /// Makes one of the queue's consumers a consumer of this session.
    pub(super) fn adopt_consumer(&mut self, key: SessionKey, consumer: ConsumerAddress, turn: &mut Turn<'_>) {
        let Some(session) = self.all.get_mut(&key) else { return };
        let connection = Some(consumer.channel.connection);
        let client = RemoteClient { connection, ..RemoteClient::new(key, session.id, session.queue) };
        let channel = self.clients.add(client, &turn.context);
        session.consumers.insert(consumer.id, channel);
        if let Some(queue) = turn.table.stored(session.queue) {
            queue.redirect_consumer(consumer.id, channel);
        }
    }

    /// The consumer's subscription awaits a commit. Its time-outs count meanwhile, even if it is being cancelled.
    pub(super) fn expect_consumer(&mut self, key: SessionKey, consumer: ConsumerId) {
        if let Some(session) = self.all.get_mut(&key) {
            session.timed_out.entry(consumer).or_insert(0);
        }
    }

    pub(super) fn send(&mut self, key: SessionKey, item: ToProxy) {
        if let Some(session) = self.all.get_mut(&key) {
            if session.unsent.is_empty() {
                self.to_flush.push(key);
            }
            session.unsent.push(item);
        }
    }

    pub(super) fn flush(&mut self, sender: &mut PeerSender) {
        for key in self.to_flush.drain(..) {
            if let Some(session) = self.all.get_mut(&key) {
                session.flush(key.1, sender);
            }
        }
    }

    /// Handles one item. Some of the work waits for the next [`run`](Self::run).
    pub(super) fn handle(&mut self, key: SessionKey, item: ToHost, turn: &mut Turn<'_>) {
        let Some(session) = self.all.get_mut(&key) else { return };
        let (queue, from) = (session.queue, session.address);
        match item {
            ToHost::Publish { first, overflow, messages } => {
                let request = session.publish(first, overflow, messages, &mut self.published, turn.context.store);
                self.requests.push(request);
            }
            // A queue that is being deleted confirms nothing. The proxy does, once the deletion is certain.
            ToHost::Barrier { .. } if turn.table.is_dead(queue) => {}
            ToHost::Barrier { is_stored } => self.requests.push(session.barrier(is_stored)),
            ToHost::Settle { positions, outcome } => session.settle(positions, outcome, &mut self.requests),
            ToHost::TimedOut { consumer, count, .. } if session.consumers.contains_key(&consumer) => {
                self.requests.push(Request::TimedOut { queue, consumer, count });
            }
            ToHost::TimedOut { consumer, is_leaving: true, .. } if !session.timed_out.contains_key(&consumer) => {}
            ToHost::TimedOut { consumer, count, .. } => {
                session.timed_out.insert(consumer, count);
            }
            // A queue that is being deleted answers no declare, which would find it in the catalog and retry at once.
            ToHost::Call { call: QueueCall::Count, .. } if turn.table.is_dead(queue) => {}
            ToHost::Call { ticket, call } => self.call(key, (ticket, call), None, turn),
            ToHost::CallFrom { ticket, call, connection } => self.call(key, (ticket, call), Some(connection), turn),
            ToHost::CreditGrant { consumer, asked, granted } => {
                let consumer = ConsumerAddress { channel: from, id: consumer };
                self.requests.push(Request::CreditGrant { queue, consumer, asked, granted });
            }
            ToHost::Drained { consumer, cost } => {
                self.requests.extend(session.drained(Receiver::Consumer(consumer), cost))
            }
            ToHost::DrainedGet { ticket, cost } => self.requests.extend(session.drained(Receiver::Get(ticket), cost)),
        }
    }

    fn call(
        &mut self,
        key: SessionKey,
        (ticket, call): (u64, QueueCall),
        connection: Option<ConnectionId>,
        turn: &mut Turn<'_>,
    ) {
        let Some(session) = self.all.get_mut(&key) else { return };
        session.pending_calls += 1;
        let queue = session.queue;
        let client = RemoteClient {
            pending_call: Some((ticket, call)),
            connection,
            ..RemoteClient::new(key, session.id, queue)
        };
        let from = self.clients.add(client, &turn.context);
        self.requests.push(Request::Call { from, queue, call });
        if let QueueCall::Consume(consumer, _) = call
            && let Some(count) = session.timed_out.remove(&consumer).filter(|count| *count > 0)
        {
            self.requests.push(Request::TimedOut { queue, consumer, count });
        }
        self.run(turn);
    }

    /// Handles the pending requests, and forwards the queues' events to the remote clients.
    pub(super) fn run(&mut self, turn: &mut Turn<'_>) {
        loop {
            self.forward_events(turn);
            if self.requests.is_empty() {
                return;
            }
            turn.carry_out(&mut self.requests, &mut self.published);
            turn.table.dispatch(&mut turn.context);
            self.published = MessageBuffer::default();
        }
    }

    /// Cancels the session's consumers and requeues their messages, as for a lost connection. Call this after a `run`.
    pub(super) fn disconnect(&mut self, key: SessionKey, turn: &mut Turn<'_>) {
        let Some(session) = self.all.get(&key) else { return };
        let (from, queue) = (session.address, session.queue);
        let request = |call| Request::Call { from, queue, call };
        // The consumers are paused first, or else their returned credit would allow more deliveries to them. A queue
        // dispatches before it answers, so the session must still be there to take those deliveries.
        self.requests.extend(session.consumers.keys().map(|id| request(QueueCall::Pause(*id))));
        self.run(turn);
        let Some(mut session) = self.remove(key) else { return };
        session.settle(0..u64::MAX, Outcome::Requeued, &mut self.requests);
        self.requests.extend(session.consumers.keys().map(|id| request(QueueCall::Cancel(*id))));
        self.run(turn);
    }

    /// Ends the session of a queue that is gone or has dropped its clients. Call this after a `run`.
    pub(super) fn close(&mut self, key: SessionKey, last_item: ToProxy, sender: &mut PeerSender) {
        if let Some(mut session) = self.remove(key) {
            session.unsent.push(last_item);
            session.flush(key.1, sender);
        }
    }

    /// Drops the queue's remaining clients, whose calls will get no reply.
    pub(super) fn forget_clients_of(&mut self, queue: QueueAddress) {
        self.clients.remove_all_of(queue);
    }

    fn remove(&mut self, key: SessionKey) -> Option<ProxySession> {
        let session = self.all.remove(&key)?;
        self.clients.remove(session.address);
        for address in session.consumers.values() {
            self.clients.remove(*address);
        }
        let undrained = session.undrained.values();
        self.requests.extend(undrained.map(|it| Request::Drained { connection: it.window, cost: it.cost }));
        Some(session)
    }

    /// Turns the events that queues have sent to remote clients into items for their proxies.
    fn forward_events(&mut self, turn: &mut Turn<'_>) {
        let Some(mut batch) = turn.context.outbox.take_remote_mail() else { return };
        let Batch { events, delivered, .. } = &mut *batch;
        let mut delivered = delivered.take();
        for (to, event) in events.drain(..) {
            let count = if let Event::Deliver(delivery) = &event { delivery.span.count } else { 0 };
            let messages = delivered.by_ref().take(count as usize).map(MessageCow::into_owned).collect();
            let Some(client) = self.clients.get(to) else {
                // A deleted queue may deliver until it learns of its deletion.
                let cost = match &event {
                    Event::Deliver(delivery) => delivery.cost,
                    Event::Reply(reply) => cost_of_reply(to, reply),
                    _ => 0,
                };
                if cost > 0 {
                    self.requests.push(Request::Drained { connection: to.connection, cost });
                }
                continue;
            };
            let key = client.key;
            let item = match (event, self.all.get_mut(&key).filter(|session| session.id == client.session)) {
                (Event::Reply(reply), _) => self.handle_reply(to, reply),
                (_, None) => None,
                (Event::Deliver(Delivery { consumer, span, redelivered, cost, .. }), Some(session)) => {
                    let undrained = Undrained { window: to.connection, connection: client.connection, cost };
                    session.add_undrained(Receiver::Consumer(consumer), undrained);
                    if client.consumers > 1 {
                        turn.context.flow_control.widen(to.connection, client.consumers);
                    }
                    session.unsettled.insert(span.positions(), Some(consumer));
                    Some(ToProxy::Deliver { consumer, span, redelivered, cost, messages })
                }
                (Event::Receipt { barrier: was_stored }, Some(session)) => {
                    session.stored_barriers -= was_stored as usize;
                    Some(ToProxy::BarrierPassed)
                }
                (Event::Refused { number }, Some(session)) => {
                    session.last_refused = number;
                    Some(ToProxy::Refused(number))
                }
                (Event::Cancelled(consumer), Some(session)) => {
                    session.consumers.remove(&consumer);
                    self.clients.remove(to);
                    Some(ToProxy::Cancelled(consumer))
                }
                (Event::CreditRequest { consumer, slots }, _) => Some(ToProxy::CreditRequest { consumer, slots }),
                (Event::CreditReturn { .. }, _) => Some(ToProxy::CreditReturn),
                (Event::ExtraReceipt { .. } | Event::Converted { .. }, _) => {
                    unreachable!("only a local client gets these")
                }
            };
            if let Some(item) = item {
                self.send(key, item);
            }
        }
        drop(delivered);
        if !batch.slow_consumers.is_empty() {
            self.report_slow_consumers(batch.slow_consumers.iter().copied().collect());
        }
        turn.context.outbox.recycle(batch);
    }

    /// Tells the proxies which of their clients hold these windows.
    #[cold]
    fn report_slow_consumers(&mut self, mut windows: BTreeSet<ConnectionId>) {
        let mut reports = Vec::new();
        for (key, session) in &self.all {
            for (receiver, undrained) in &session.undrained {
                let is_unreported = windows.remove(&undrained.window);
                match (undrained.connection, receiver) {
                    _ if !is_unreported => {}
                    (Some(connection), _) => reports.push((*key, ToProxy::SlowConnection(connection))),
                    (None, Receiver::Consumer(consumer)) => reports.push((*key, ToProxy::SlowConsumer(*consumer))),
                    (None, Receiver::Get(_)) => {}
                }
            }
        }
        for (key, report) in reports {
            self.send(key, report);
        }
    }

    fn handle_reply(&mut self, to: ChannelAddress, reply: Reply) -> Option<ToProxy> {
        let mut client = self.clients.remove(to)?;
        let (ticket, call) = client.pending_call.take()?;
        let cost = cost_of_reply(to, &reply);
        let positions: Vec<_> = match (&reply, call) {
            (Reply::Got { position, .. }, _) => vec![*position],
            (Reply::Found { messages, .. }, QueueCall::Take(_) | QueueCall::TakeParked(_)) => {
                messages.iter().map(|found| found.position).collect()
            }
            (Reply::Message(reply), _) if let MessageReply::Taken(found, _) = &**reply => vec![found.position],
            _ => Vec::new(),
        };
        let Some(session) = self.get_if_current(client.key, client.session) else {
            let unsent = positions.into_iter().map(|first| Settlement {
                queue: client.queue,
                consumer: None,
                span: Span { first, count: 1 },
                outcome: Outcome::Unsent,
            });
            self.requests.extend(unsent.map(Request::Settle));
            if cost > 0 {
                self.requests.push(Request::Drained { connection: to.connection, cost });
            }
            return None;
        };
        session.pending_calls -= 1;
        if cost > 0 {
            let undrained = Undrained { window: to.connection, connection: client.connection, cost };
            session.add_undrained(Receiver::Get(ticket), undrained);
        }
        session.unsettled.extend(positions.into_iter().map(|position| (position..position + 1, None)));
        let is_replicated = session.queue.is_replicated();
        match (call, &reply) {
            (QueueCall::Consume(consumer, _), Reply::Done) => {
                session.consumers.insert(consumer, to);
                self.clients.insert(to, client);
            }
            (QueueCall::Cancel(consumer), _) => {
                if let Some(cancelled) = session.consumers.remove(&consumer) {
                    self.clients.remove(cancelled);
                }
            }
            _ if is_replicated && awaits_commit(call) => {
                self.after_commit.push((client.key, client.session, ToProxy::Answer { ticket, reply }));
                return None;
            }
            _ => {}
        }
        Some(ToProxy::Answer { ticket, reply })
    }
}

/// Whether a leader answers the call only once all that it has proposed is committed.
fn awaits_commit(call: QueueCall) -> bool {
    match call {
        QueueCall::Purge | QueueCall::PurgeParked => true,
        QueueCall::Backup(call) => call.confirms_leader(),
        QueueCall::Delayed(call) => !matches!(call, DelayedCall::Browse { .. }),
        QueueCall::Message(call) => matches!(call, MessageCall::Delete(_)),
        _ => false,
    }
}

/// Returns what the queue has taken of a delivery window for this reply.
fn cost_of_reply(to: ChannelAddress, reply: &Reply) -> usize {
    match reply {
        Reply::Got { message, .. } if to.number != 0 => cost_of_get(message.view().size()),
        _ => 0,
    }
}
