//! The host's end of one proxy's session.

use std::{mem, ops::Range};

use rangemap::RangeMap;

use super::peer_message::{OverflowMode, PeerMessage, PeerSender, Receiver, ToProxy};
use crate::{
    mail::{ConfirmTo, MessageBuffer, Outcome, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, ConsumerId, Flags, IdMap, Message, NodeId, QueueAddress},
    store::Store,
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
    /// The queue is a converted one, and the proxy has yet to get [`ToProxy::Replicated`].
    pub(super) awaits_conversion: bool,
    /// The queue sends refusals, receipts and returned credit to this address.
    pub(super) address: ChannelAddress,
    /// This maps each unsettled position to its consumer. `None` means a `basic.get`.
    pub(super) unsettled: RangeMap<u64, Option<ConsumerId>>,
    pub(super) consumers: IdMap<ConsumerId, ChannelAddress>,
    /// These are the counts of timed-out deliveries for consumers that are about to subscribe again.
    pub(super) timed_out: IdMap<ConsumerId, u64>,
    /// This stays after a consumer is cancelled, since its deliveries still take memory on its node.
    pub(super) undrained: IdMap<Receiver, Undrained>,
    pub(super) last_published: u64,
    pub(super) last_refused: u64,
    pub(super) pending_calls: usize,
    /// This many barriers wait for the journal. Barriers are answered in order, so later ones must wait for it too.
    pub(super) stored_barriers: usize,
    pub(super) unsent: Vec<ToProxy>,
    shard_key: u64,
    has_stored_publishes: bool,
}

/// These deliveries have been sent, and the client's socket has not accepted them.
pub(super) struct Undrained {
    /// They count against the window of this local connection id.
    pub(super) window: ConnectionId,
    /// This is the client's connection on its own node, if the proxy has named it.
    pub(super) connection: Option<ConnectionId>,
    pub(super) cost: usize,
}

impl ProxySession {
    pub(super) fn new(queue: QueueAddress, id: u64, address: ChannelAddress, request: OpenRequest) -> Self {
        let OpenRequest { shard_key, number, incarnation } = request;
        Self {
            queue,
            id,
            number,
            incarnation,
            is_open: false,
            awaits_conversion: false,
            address,
            unsettled: RangeMap::new(),
            consumers: IdMap::default(),
            timed_out: IdMap::default(),
            last_published: 0,
            undrained: IdMap::default(),
            last_refused: 0,
            pending_calls: 0,
            stored_barriers: 0,
            unsent: Vec::new(),
            shard_key,
            has_stored_publishes: false,
        }
    }

    /// Returns whether the proxy's clients consume from the queue, or hold any of its messages.
    pub(super) fn has_clients(&self) -> bool {
        !self.consumers.is_empty() || !self.unsettled.is_empty()
    }

    /// Adds the messages to `published`, and returns the request that enqueues them.
    pub(super) fn publish(
        &mut self,
        first: u64,
        overflow: OverflowMode,
        messages: Vec<Message>,
        published: &mut MessageBuffer,
        store: &mut Store,
    ) -> Request {
        let queue = self.queue;
        let confirm_to = match overflow {
            OverflowMode::Usual => ConfirmTo::Confirmed(self.address, first),
            OverflowMode::Forced => ConfirmTo::Forced,
            OverflowMode::Moved => ConfirmTo::Moved(self.address, first),
        };
        let count = messages.len() as u32;
        self.last_published = first + u64::from(count) - 1;
        for message in messages {
            let flags = message.view().flags();
            let is_stored = !queue.is_replicated() && queue.stores(flags.contains(Flags::PERSISTENT));
            // The receipt makes the source drop its original, so this copy is synced in every sync mode.
            if is_stored && (overflow != OverflowMode::Usual || flags.contains(Flags::DEAD_LETTERED)) {
                store.await_sync();
            }
            self.has_stored_publishes |= is_stored;
            published.push(message);
        }
        Request::Publish { queue, confirm_to, count }
    }

    /// Returns the request whose receipt answers the barrier.
    pub(super) fn barrier(&mut self, is_stored: bool) -> Request {
        let has_stored_publishes = mem::take(&mut self.has_stored_publishes);
        let follows_stored = has_stored_publishes || self.stored_barriers > 0;
        // A commit does not cover the publishes from before a conversion, which are only in the journal.
        let is_stored = if self.queue.is_replicated() {
            follows_stored && self.awaits_conversion
        } else {
            follows_stored || is_stored
        };
        self.stored_barriers += usize::from(is_stored);
        Request::Receipt { from: self.address, barrier: is_stored.into(), is_stored }
    }

    pub(super) fn settle(&mut self, positions: Range<u64>, outcome: Outcome, requests: &mut Vec<Request>) {
        for (unsettled, &consumer) in self.unsettled.overlapping(&positions) {
            let (first, end) = (unsettled.start.max(positions.start), unsettled.end.min(positions.end));
            let span = Span { first, count: (end - first) as u32 };
            requests.push(Request::Settle(Settlement { queue: self.queue, consumer, span, outcome }));
        }
        self.unsettled.remove(positions);
    }

    pub(super) fn add_undrained(&mut self, receiver: Receiver, new: Undrained) {
        self.undrained.entry(receiver).and_modify(|undrained| undrained.cost += new.cost).or_insert(new);
    }

    /// Returns the request that gives the credit back.
    pub(super) fn drained(&mut self, receiver: Receiver, cost: usize) -> Option<Request> {
        let undrained = self.undrained.get_mut(&receiver)?;
        let (connection, cost) = (undrained.window, cost.min(undrained.cost));
        undrained.cost -= cost;
        if undrained.cost == 0 {
            self.undrained.remove(&receiver);
        }
        Some(Request::Drained { connection, cost })
    }

    pub(super) fn flush(&mut self, node: NodeId, sender: &mut PeerSender) {
        if !self.unsent.is_empty() {
            let queue = self.queue.id();
            let items = mem::take(&mut self.unsent);
            sender.send(node, self.shard_key, PeerMessage::ToProxy { queue, session: self.number, items });
        }
    }
}
