//! The host's end of the ties to its queues. It turns a relay's items into the requests that a channel here would make.

use std::{collections::BTreeMap, mem, ops::Range};

use rangemap::RangeMap;

use super::notes::{Courier, Note, Pressure, ToHost, ToRelay};
use crate::{
    broker::turn::Turn,
    mail::{ConfirmTo, MessageBuffer, Outcome, QueueCall, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, Flags, IdMap, NodeId, QueueAddress},
};

/// The queue's id, and the relay's node.
pub(super) type TieKey = (u64, NodeId);

#[derive(Default)]
pub(super) struct Ties {
    pub(super) all: BTreeMap<TieKey, Tie>,
    pub(super) guests: IdMap<ConnectionId, Guest>,
    pub(super) to_flush: Vec<TieKey>,
    /// For the next [`Ties::run`].
    pub(super) requests: Vec<Request>,
    pub(super) published: MessageBuffer,
    /// Answers that must wait for what their queue has proposed, each with its tie.
    pub(super) after_commit: Vec<(TieKey, u64, ToRelay)>,
    ties_made: u64,
    guests_made: u64,
}

pub(super) struct Tie {
    pub(super) queue: QueueAddress,
    /// This shard's, for work that waits. The relay's `number` comes again when its node restarts.
    pub(super) id: u64,
    pub(super) number: u64,
    /// That of the relay's node.
    pub(super) run: u64,
    /// Until then it waits for this node to be ready, or to know the leader.
    pub(super) is_open: bool,
    /// For refusals, receipts and the ends of loans.
    pub(super) address: ChannelAddress,
    /// Who has each message that is not settled. None is for `basic.get`.
    pub(super) handed: RangeMap<u64, Option<ConsumerId>>,
    pub(super) consumers: IdMap<ConsumerId, ConnectionId>,
    pub(super) last_refused: u64,
    pub(super) asks_open: usize,
    /// Marks are answered in order, so while one waits for the journal, later ones do too.
    pub(super) marks_stored: usize,
    pub(super) unsent: Vec<ToRelay>,
    key: u64,
    has_stored_publishes: bool,
}

/// What an address stands for, to which a queue sends its events.
pub(super) struct Guest {
    pub(super) key: TieKey,
    pub(super) tie: u64,
    pub(super) queue: QueueAddress,
    /// The question that has no reply yet.
    pub(super) asked: Option<(u64, QueueCall)>,
    pub(super) consumer: Option<ConsumerId>,
    /// A consumer's deliveries that its socket has not taken. Each consumer has a window of its own here.
    pub(super) owed: usize,
}

impl Ties {
    pub(super) fn get(&mut self, key: TieKey, id: u64) -> Option<&mut Tie> {
        self.all.get_mut(&key).filter(|tie| tie.id == id)
    }

    pub(super) fn of_queue(&self, queue: u64) -> Vec<TieKey> {
        self.all.range((queue, 0)..=(queue, NodeId::MAX)).map(|(key, _)| *key).collect()
    }

    pub(super) fn add(&mut self, node: NodeId, queue: QueueAddress, key: u64, number: u64, run: u64, turn: &Turn<'_>) {
        self.ties_made += 1;
        let id = self.ties_made;
        let guest = Guest { key: (queue.id(), node), tie: id, queue, asked: None, consumer: None, owed: 0 };
        let tie = Tie {
            queue,
            id,
            number,
            run,
            is_open: false,
            address: self.admit(guest, turn),
            handed: RangeMap::new(),
            consumers: IdMap::default(),
            last_refused: 0,
            asks_open: 0,
            marks_stored: 0,
            unsent: Vec::new(),
            key,
            has_stored_publishes: false,
        };
        self.all.insert((queue.id(), node), tie);
    }

    pub(super) fn tell(&mut self, key: TieKey, item: ToRelay) {
        if let Some(tie) = self.all.get_mut(&key) {
            self.to_flush.extend(tie.unsent.is_empty().then_some(key));
            tie.unsent.push(item);
        }
    }

    pub(super) fn flush(&mut self, courier: &mut Courier) {
        for key in self.to_flush.drain(..) {
            self.all.get_mut(&key).into_iter().for_each(|tie| tie.flush(key.1, courier));
        }
    }

    /// Some of its work waits for the next [`run`](Self::run).
    pub(super) fn carry_out(&mut self, key: TieKey, item: ToHost, turn: &mut Turn<'_>) {
        let Some(tie) = self.all.get_mut(&key) else { return };
        let (queue, from) = (tie.queue, tie.address);
        match item {
            ToHost::Publish { first, pressure, messages } => {
                let confirm_to = match pressure {
                    Pressure::Usual => ConfirmTo::Confirmed(from, first),
                    Pressure::Forced => ConfirmTo::Forced,
                    Pressure::Moved => ConfirmTo::Moved(from, first),
                };
                self.requests.push(Request::Publish { queue, confirm_to, count: messages.len() as u32 });
                for message in messages {
                    let marks = message.view().flags();
                    let is_stored = !queue.is_replicated() && queue.stores(marks.contains(Flags::PERSISTENT));
                    // Its original is dropped on the receipt, so it is synced in any mode.
                    if is_stored && (pressure == Pressure::Moved || marks.contains(Flags::DEAD_LETTERED)) {
                        turn.context.store.await_sync();
                    }
                    tie.has_stored_publishes |= is_stored;
                    self.published.push(message);
                }
            }
            // A queue that is being deleted confirms nothing. The relay does, once the deletion is certain.
            ToHost::Mark { .. } if turn.table.is_dead(queue) => {}
            ToHost::Mark { is_stored } => {
                let is_stored = mem::take(&mut tie.has_stored_publishes) || is_stored || tie.marks_stored > 0;
                let is_stored = is_stored && !queue.is_replicated();
                tie.marks_stored += usize::from(is_stored);
                self.requests.push(Request::Receipt { from, group: is_stored.into(), is_stored });
            }
            ToHost::Settle { positions, outcome } => tie.settle(positions, outcome, &mut self.requests),
            // Nor does it answer a declare, which would find it in the catalog and ask again without pause.
            ToHost::Ask { call: QueueCall::Count, .. } if turn.table.is_dead(queue) => {}
            ToHost::Ask { ticket, call } => {
                tie.asks_open += 1;
                let guest = Guest { key, tie: tie.id, queue, asked: Some((ticket, call)), consumer: None, owed: 0 };
                let from = self.admit(guest, turn);
                self.requests.push(Request::Call { from, queue, call });
                self.run(turn);
            }
            ToHost::CreditGrant { consumer, asked, granted } => {
                let consumer = ConsumerAddress { channel: from, id: consumer };
                self.requests.push(Request::CreditGrant { queue, consumer, asked, granted });
            }
            ToHost::Drained { consumer, cost } => {
                let Some(&connection) = tie.consumers.get(&consumer) else { return };
                self.guests.entry(connection).and_modify(|guest| guest.owed -= cost);
                self.requests.push(Request::Drained { connection, cost });
            }
        }
    }

    /// Carries out the requests, and passes on all that queues have said to guests.
    pub(super) fn run(&mut self, turn: &mut Turn<'_>) {
        loop {
            self.take_guest_mail(turn);
            if self.requests.is_empty() {
                return;
            }
            turn.handle(&mut self.requests, &mut self.published);
            self.published = MessageBuffer::default();
        }
    }

    /// Its consumers end, and their messages go back, as when a connection is lost. Call it after a `run`.
    pub(super) fn cut(&mut self, key: TieKey, turn: &mut Turn<'_>) {
        let Some(mut tie) = self.remove(key) else { return };
        let (from, queue) = (tie.address, tie.queue);
        let ask = |call| Request::Call { from, queue, call };
        // Before all else, or the windows that come back would let more be delivered to them.
        self.requests.splice(..0, tie.consumers.keys().map(|id| ask(QueueCall::Pause(*id))));
        tie.settle(0..u64::MAX, Outcome::Requeued, &mut self.requests);
        self.requests.extend(tie.consumers.keys().map(|id| ask(QueueCall::Cancel(*id))));
        self.run(turn);
    }

    /// For a queue that is gone, or has forgotten its clients. Call it after a `run`.
    pub(super) fn close(&mut self, key: TieKey, deleting: ToRelay, courier: &mut Courier) {
        if let Some(mut tie) = self.remove(key) {
            tie.unsent.push(deleting);
            tie.flush(key.1, courier);
        }
    }

    /// Gives back the window of a consumer that has ended.
    pub(super) fn dismiss(&mut self, connection: ConnectionId) {
        if let Some(guest) = self.guests.remove(&connection) {
            self.requests.push(Request::Drained { connection, cost: guest.owed });
        }
    }

    fn remove(&mut self, key: TieKey) -> Option<Tie> {
        let tie = self.all.remove(&key)?;
        self.guests.remove(&tie.address.connection);
        tie.consumers.values().for_each(|connection| self.dismiss(*connection));
        Some(tie)
    }

    fn admit(&mut self, guest: Guest, turn: &Turn<'_>) -> ChannelAddress {
        self.guests_made += 1;
        let connection = ConnectionId::new(turn.context.outbox.guests(), self.guests_made);
        self.guests.insert(connection, guest);
        ChannelAddress { connection, number: 1 }
    }
}

impl Tie {
    fn settle(&mut self, positions: Range<u64>, outcome: Outcome, requests: &mut Vec<Request>) {
        for (handed, &consumer) in self.handed.overlapping(&positions) {
            let (first, end) = (handed.start.max(positions.start), handed.end.min(positions.end));
            let span = Span { first, count: (end - first) as u32 };
            requests.push(Request::Settle(Settlement { queue: self.queue, consumer, span, outcome }));
        }
        self.handed.remove(positions);
    }

    fn flush(&mut self, node: NodeId, courier: &mut Courier) {
        if !self.unsent.is_empty() {
            let (queue, items) = (self.queue.id(), mem::take(&mut self.unsent));
            courier.send(node, self.key, Note::ToRelay { queue, tie: self.number, items });
        }
    }
}
