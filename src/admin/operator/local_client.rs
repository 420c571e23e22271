//! One conversation with queues and the catalog. It stands where a client's channel would.

use std::{collections::BTreeSet, mem, sync::Arc};

use tokio::sync::mpsc;

use super::{Operator, locked};
use crate::{
    catalog::{Command, QueueEntry},
    mail::{ConfirmTo, Event, Found, Outbox, Outcome, QueueCall, Recipient, Reply, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, Error, Flags, IdMap, MessageParts, QueueAddress, ShardId},
};

#[derive(Default)]
pub(super) struct LocalClients {
    open: IdMap<ConnectionId, mpsc::UnboundedSender<Event>>,
    opened: u64,
}

/// Whoever takes messages must settle them, so such work belongs in a task that nothing cancels.
pub struct LocalClient {
    pub(super) operator: Arc<Operator>,
    pub address: ChannelAddress,
    outbox: Outbox,
    events: mpsc::UnboundedReceiver<Event>,
    /// The shards with work that has no receipt yet, each with whether that work is stored.
    unconfirmed: IdMap<ShardId, bool>,
    /// The same for relayed queues.
    relayed: IdMap<QueueAddress, bool>,
    refused: BTreeSet<u64>,
}

impl LocalClients {
    pub(super) fn hand_over(&self, to: ChannelAddress, event: Event) {
        // A desk is gone if its HTTP client hung up.
        let _ = self.open.get(&to.connection).map(|client| client.send(event));
    }
}

impl Operator {
    pub(in crate::admin) fn client(self: &Arc<Self>) -> LocalClient {
        let (mut clients, (sender, events)) = (locked(&self.clients), mpsc::unbounded_channel());
        clients.opened += 1;
        let connection = ConnectionId::new(self.shards().end, clients.opened);
        clients.open.insert(connection, sender);
        LocalClient {
            operator: self.clone(),
            address: ChannelAddress { connection, number: 1 },
            outbox: Outbox::off_shard(self.shards().len()),
            events,
            unconfirmed: IdMap::default(),
            relayed: IdMap::default(),
            refused: BTreeSet::new(),
        }
    }
}

impl LocalClient {
    pub async fn change(&mut self, command: Command) -> Result<(), Error> {
        self.operator.handles.catalog().check_joined()?;
        self.outbox.change_catalog(command, Some((self.address, Reply::Done)));
        self.reply().await.map(drop)
    }

    /// A queue that is gone is an error.
    pub async fn ask(&mut self, queue: &QueueEntry, call: QueueCall) -> Result<Reply, Error> {
        self.outbox.request(queue.address.shard(), Request::Call { from: self.address, queue: queue.address, call });
        match self.reply().await? {
            Reply::Gone => Err(queue.spec.resource().not_found()),
            reply => Ok(reply),
        }
    }

    /// For a call that brings messages. Gives also how many the queue then has ready.
    pub async fn fetch(&mut self, queue: &QueueEntry, call: QueueCall) -> Result<(Vec<Found>, u64), Error> {
        Ok(match self.ask(queue, call).await? {
            Reply::Found { messages, ready } => (messages, ready),
            Reply::Got { message, position, redelivered, remaining } => {
                (vec![Found { message, position, redelivered }], remaining)
            }
            _ => (Vec::new(), 0),
        })
    }

    pub fn publish(&mut self, parts: &MessageParts<'_>, queues: &[QueueAddress], confirm_to: ConfirmTo) {
        self.outbox.publish(parts, queues, confirm_to);
        for queue in queues {
            self.note_work(*queue, queue.stores(parts.flags.contains(Flags::PERSISTENT)));
        }
    }

    pub fn settle(&mut self, queue: QueueAddress, position: u64, outcome: Outcome) {
        self.outbox.settle(Settlement { queue, consumer: None, span: Span { first: position, count: 1 }, outcome });
        self.note_work(queue, queue.is_durable());
    }

    fn note_work(&mut self, queue: QueueAddress, is_stored: bool) {
        match queue.is_relayed() {
            true => *self.relayed.entry(queue).or_default() |= is_stored,
            false => *self.unconfirmed.entry(queue.shard()).or_default() |= is_stored,
        }
    }

    /// Waits until the publishes and settlements so far are safe. Gives the numbers of the publishes that were refused.
    pub async fn confirm(&mut self) -> BTreeSet<u64> {
        let shards = mem::take(&mut self.unconfirmed);
        for (&shard, &is_stored) in &shards {
            self.outbox.request(shard, Request::Receipt { from: self.address, group: 0, is_stored });
        }
        let (relayed, to) = (mem::take(&mut self.relayed), Recipient::Channel(self.address, 0));
        for (&queue, &is_stored) in &relayed {
            self.outbox.request(queue.shard(), Request::RelayReceipt { queue, to, is_stored });
        }
        for _ in 0..shards.len() + relayed.len() {
            self.next_event().await;
        }
        mem::take(&mut self.refused)
    }

    async fn reply(&mut self) -> Result<Reply, Error> {
        match self.next_event().await {
            Event::Reply(Reply::Refused(error)) => Err(error),
            Event::Reply(reply) => Ok(reply),
            _ => unreachable!("a desk has no consumers, and waits for each receipt that it asks for"),
        }
    }

    async fn next_event(&mut self) -> Event {
        self.operator.handles.send(&mut self.outbox);
        loop {
            match self.events.recv().await.expect("its sender is kept until it is dropped") {
                Event::Refused { number } => drop(self.refused.insert(number)),
                event => return event,
            }
        }
    }
}

impl Drop for LocalClient {
    fn drop(&mut self) {
        locked(&self.operator.clients).open.remove(&self.address.connection);
    }
}
