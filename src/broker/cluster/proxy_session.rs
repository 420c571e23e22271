//! The host's end of a proxy's session. It turns the proxy's items into the requests that a local channel would make.

use std::{collections::BTreeMap, mem, ops::Range};

use rangemap::RangeMap;

use super::peer_message::{OverflowMode, PeerMessage, PeerSender, ToHost, ToProxy};
use crate::{
    broker::turn::Turn,
    mail::{ConfirmTo, MessageBuffer, Outcome, QueueCall, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, Flags, IdMap, NodeId, QueueAddress},
};

/// A session is identified by the queue's id and the proxy's node.
pub(super) type SessionKey = (u64, NodeId);

/// A proxy sends these values to open a session.
#[derive(Clone, Copy)]
pub(super) struct OpenRequest {
    pub(super) shard_key: u64,
    pub(super) number: u64,
    pub(super) incarnation: u64,
}

#[derive(Default)]
pub(super) struct ProxySessions {
    pub(super) all: BTreeMap<SessionKey, ProxySession>,
    pub(super) clients: IdMap<ConnectionId, RemoteClient>,
    pub(super) to_flush: Vec<SessionKey>,
    /// The next [`ProxySessions::run`] handles these requests.
    pub(super) requests: Vec<Request>,
    pub(super) published: MessageBuffer,
    /// These answers must wait until their queue's proposals are committed. Each comes with its session's id.
    pub(super) after_commit: Vec<(SessionKey, u64, ToProxy)>,
    last_session_id: u64,
    last_client_id: u64,
}

pub(super) struct ProxySession {
    pub(super) queue: QueueAddress,
    /// This local id lets deferred work detect that the session has been replaced.
    pub(super) id: u64,
    /// The proxy chooses this number, and reuses it after its node restarts.
    pub(super) number: u64,
    /// This identifies the process that the proxy runs in.
    pub(super) incarnation: u64,
    /// A session that is not open waits for this node to be ready, or to know the leader.
    pub(super) is_open: bool,
    /// The queue sends refusals, receipts and returned credit to this address.
    pub(super) address: ChannelAddress,
    /// This maps each unsettled position to its consumer. `None` means a `basic.get`.
    pub(super) unsettled: RangeMap<u64, Option<ConsumerId>>,
    pub(super) consumers: IdMap<ConsumerId, ConnectionId>,
    pub(super) last_refused: u64,
    pub(super) pending_calls: usize,
    /// This many barriers wait for the journal. Barriers are answered in order, so later ones must wait for it too.
    pub(super) stored_barriers: usize,
    pub(super) unsent: Vec<ToProxy>,
    shard_key: u64,
    has_stored_publishes: bool,
}

/// A remote session, call or consumer has a local address, to which the queue sends its events.
pub(super) struct RemoteClient {
    pub(super) key: SessionKey,
    pub(super) session: u64,
    pub(super) queue: QueueAddress,
    /// This is the ticket and the call that await a reply.
    pub(super) pending_call: Option<(u64, QueueCall)>,
    pub(super) consumer: Option<ConsumerId>,
    /// This is the cost of the deliveries that the client's socket has not accepted. Each consumer has its own window.
    pub(super) owed: usize,
}

impl ProxySessions {
    pub(super) fn get(&mut self, key: SessionKey, id: u64) -> Option<&mut ProxySession> {
        self.all.get_mut(&key).filter(|session| session.id == id)
    }

    pub(super) fn of_queue(&self, queue: u64) -> Vec<SessionKey> {
        self.all.range((queue, 0)..=(queue, NodeId::MAX)).map(|(key, _)| *key).collect()
    }

    pub(super) fn of_node(&self, node: NodeId) -> Vec<SessionKey> {
        self.all.keys().copied().filter(|key| key.1 == node).collect()
    }

    pub(super) fn add(&mut self, node: NodeId, queue: QueueAddress, request: OpenRequest, turn: &Turn<'_>) {
        let OpenRequest { shard_key, number, incarnation } = request;
        self.last_session_id += 1;
        let id = self.last_session_id;
        let client =
            RemoteClient { key: (queue.id(), node), session: id, queue, pending_call: None, consumer: None, owed: 0 };
        let session = ProxySession {
            queue,
            id,
            number,
            incarnation,
            is_open: false,
            address: self.add_client(client, turn),
            unsettled: RangeMap::new(),
            consumers: IdMap::default(),
            last_refused: 0,
            pending_calls: 0,
            stored_barriers: 0,
            unsent: Vec::new(),
            shard_key,
            has_stored_publishes: false,
        };
        self.all.insert((queue.id(), node), session);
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
                let confirm_to = match overflow {
                    OverflowMode::Usual => ConfirmTo::Confirmed(from, first),
                    OverflowMode::Forced => ConfirmTo::Forced,
                    OverflowMode::Moved => ConfirmTo::Moved(from, first),
                };
                self.requests.push(Request::Publish { queue, confirm_to, count: messages.len() as u32 });
                for message in messages {
                    let flags = message.view().flags();
                    let is_stored = !queue.is_replicated() && queue.stores(flags.contains(Flags::PERSISTENT));
                    // The receipt makes the source drop its original, so this copy is synced in every sync mode.
                    if is_stored && (overflow == OverflowMode::Moved || flags.contains(Flags::DEAD_LETTERED)) {
                        turn.context.store.await_sync();
                    }
                    session.has_stored_publishes |= is_stored;
                    self.published.push(message);
                }
            }
            // A queue that is being deleted confirms nothing. The proxy does, once the deletion is certain.
            ToHost::Barrier { .. } if turn.table.is_dead(queue) => {}
            ToHost::Barrier { is_stored } => {
                let has_stored_publishes = mem::take(&mut session.has_stored_publishes);
                let is_stored = has_stored_publishes || is_stored || session.stored_barriers > 0;
                let is_stored = is_stored && !queue.is_replicated();
                session.stored_barriers += usize::from(is_stored);
                self.requests.push(Request::Receipt { from, barrier: is_stored.into(), is_stored });
            }
            ToHost::Settle { positions, outcome } => session.settle(positions, outcome, &mut self.requests),
            // A queue that is being deleted answers no declare, which would find it in the catalog and retry at once.
            ToHost::Call { call: QueueCall::Count, .. } if turn.table.is_dead(queue) => {}
            ToHost::Call { ticket, call } => {
                session.pending_calls += 1;
                let client = RemoteClient {
                    key,
                    session: session.id,
                    queue,
                    pending_call: Some((ticket, call)),
                    consumer: None,
                    owed: 0,
                };
                let from = self.add_client(client, turn);
                self.requests.push(Request::Call { from, queue, call });
                self.run(turn);
            }
            ToHost::CreditGrant { consumer, asked, granted } => {
                let consumer = ConsumerAddress { channel: from, id: consumer };
                self.requests.push(Request::CreditGrant { queue, consumer, asked, granted });
            }
            ToHost::Drained { consumer, cost } => {
                let Some(&connection) = session.consumers.get(&consumer) else { return };
                self.clients.entry(connection).and_modify(|client| client.owed -= cost);
                self.requests.push(Request::Drained { connection, cost });
            }
        }
    }

    /// Handles the pending requests, and forwards the queues' events to the remote clients.
    pub(super) fn run(&mut self, turn: &mut Turn<'_>) {
        loop {
            self.forward_events(turn);
            if self.requests.is_empty() {
                return;
            }
            turn.handle(&mut self.requests, &mut self.published);
            self.published = MessageBuffer::default();
        }
    }

    /// Cancels the session's consumers and requeues their messages, as for a lost connection. Call this after a `run`.
    pub(super) fn disconnect(&mut self, key: SessionKey, turn: &mut Turn<'_>) {
        let Some(mut session) = self.remove(key) else { return };
        let (from, queue) = (session.address, session.queue);
        let request = |call| Request::Call { from, queue, call };
        // The consumers are paused first, or else their returned credit would allow more deliveries to them.
        self.requests.splice(..0, session.consumers.keys().map(|id| request(QueueCall::Pause(*id))));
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

    /// Returns the credit of a consumer that has ended.
    pub(super) fn remove_client(&mut self, connection: ConnectionId) {
        if let Some(client) = self.clients.remove(&connection) {
            self.requests.push(Request::Drained { connection, cost: client.owed });
        }
    }

    fn remove(&mut self, key: SessionKey) -> Option<ProxySession> {
        let session = self.all.remove(&key)?;
        self.clients.remove(&session.address.connection);
        for connection in session.consumers.values() {
            self.remove_client(*connection);
        }
        Some(session)
    }

    fn add_client(&mut self, client: RemoteClient, turn: &Turn<'_>) -> ChannelAddress {
        self.last_client_id += 1;
        let connection = ConnectionId::new(turn.context.outbox.remote_address(), self.last_client_id);
        self.clients.insert(connection, client);
        ChannelAddress { connection, number: 1 }
    }
}

impl ProxySession {
    fn settle(&mut self, positions: Range<u64>, outcome: Outcome, requests: &mut Vec<Request>) {
        for (unsettled, &consumer) in self.unsettled.overlapping(&positions) {
            let (first, end) = (unsettled.start.max(positions.start), unsettled.end.min(positions.end));
            let span = Span { first, count: (end - first) as u32 };
            requests.push(Request::Settle(Settlement { queue: self.queue, consumer, span, outcome }));
        }
        self.unsettled.remove(positions);
    }

    fn flush(&mut self, node: NodeId, sender: &mut PeerSender) {
        if !self.unsent.is_empty() {
            let (queue, items) = (self.queue.id(), mem::take(&mut self.unsent));
            sender.send(node, self.shard_key, PeerMessage::ToProxy { queue, session: self.number, items });
        }
    }
}
