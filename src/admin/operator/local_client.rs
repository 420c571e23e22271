//! The endpoint through which one HTTP request reaches queues and the catalog.

use std::{collections::BTreeSet, mem, sync::Arc};

use tokio::sync::mpsc;

use super::{Operator, locked};
use crate::{
    admin::audit::current_actor,
    catalog::{Command, QueueEntry},
    endpoint::{ConfirmMode, Deadline, Endpoint, EndpointEvent},
    mail::{Event, Found, MessageBuffer, Outbox, Outcome, QueueCall, Reply},
    model::{ChannelAddress, ClientKind, ConnectionId, Error, IdMap, MessageParts, QueueAddress},
};

#[derive(Default)]
pub(super) struct LocalClients {
    open: IdMap<ConnectionId, mpsc::UnboundedSender<Event>>,
    opened: u64,
}

/// Drives an [`Endpoint`] from async code.
///
/// Whoever takes messages must settle them, so such work belongs in a task that nothing cancels.
pub struct LocalClient {
    pub(super) operator: Arc<Operator>,
    endpoint: Endpoint,
    outbox: Outbox,
    events: mpsc::UnboundedReceiver<Event>,
    /// The numbers of the publishes that were refused since the last [`confirm`](Self::confirm).
    refused: BTreeSet<u64>,
}

impl LocalClients {
    pub(super) fn forward(&self, to: ChannelAddress, event: Event) {
        // The client is gone if its HTTP request was cancelled.
        if let Some(client) = self.open.get(&to.connection) {
            client.send(event).ok();
        }
    }
}

impl Operator {
    pub(in crate::admin) fn client(self: &Arc<Self>) -> LocalClient {
        let (sender, events) = mpsc::unbounded_channel();
        let mut clients = locked(&self.clients);
        clients.opened += 1;
        let shard_count = self.shards().len();
        let connection = ConnectionId::new(ClientKind::operator_address(shard_count), clients.opened);
        clients.open.insert(connection, sender);
        LocalClient {
            operator: self.clone(),
            endpoint: Endpoint::new(ChannelAddress { connection, number: 1 }),
            outbox: Outbox::off_shard(shard_count),
            events,
            refused: BTreeSet::new(),
        }
    }
}

impl LocalClient {
    pub async fn change(&mut self, command: Command) -> Result<(), Error> {
        self.operator.handles.catalog().check_joined()?;
        self.endpoint.change_catalog(command, current_actor(), &mut self.outbox);
        self.reply().await.map(drop)
    }

    /// Fails if the queue no longer exists.
    pub async fn call(&mut self, queue: &QueueEntry, call: QueueCall) -> Result<Reply, Error> {
        match self.call_at(queue.address, call).await? {
            Reply::Gone => Err(queue.spec.resource().not_found()),
            reply => Ok(reply),
        }
    }

    /// Gives [`Reply::Gone`] if no queue has that address any more.
    pub async fn call_at(&mut self, queue: QueueAddress, call: QueueCall) -> Result<Reply, Error> {
        self.endpoint.call(queue, call, &mut self.outbox);
        self.reply().await
    }

    /// Makes a call that brings messages. Gives them, and how many the queue then has ready.
    pub async fn fetch(&mut self, queue: &QueueEntry, call: QueueCall) -> Result<(Vec<Found>, u64), Error> {
        Ok(match self.call(queue, call).await? {
            Reply::Found { messages, ready } => (messages, ready),
            Reply::Got { message, position, redelivered, remaining } => {
                (vec![Found { message, position, redelivered }], remaining)
            }
            _ => (Vec::new(), 0),
        })
    }

    /// Gives the publish's number. There must be at least one queue, since the operator has no shard of its own that
    /// could give the receipt.
    pub fn publish(&mut self, message: &MessageParts<'_>, queues: &[QueueAddress], mode: ConfirmMode) -> u64 {
        debug_assert!(!queues.is_empty());
        self.endpoint.set_confirm_mode(mode);
        self.endpoint.publish(message, queues, &mut self.outbox).number
    }

    /// Settles a message that [`fetch`](Self::fetch) has taken.
    pub fn settle(&mut self, queue: QueueAddress, position: u64, outcome: Outcome) {
        let run = self.endpoint.fetched(queue, position, Deadline::NEVER);
        self.endpoint.settle_with_receipt(run, outcome, &mut self.outbox);
    }

    /// Waits until the publishes and settlements so far are safe. Gives the numbers of the publishes that were refused.
    pub async fn confirm(&mut self) -> BTreeSet<u64> {
        self.endpoint.flush(&mut self.outbox);
        while !self.endpoint.has_all_receipts() {
            self.handle_next_event().await;
        }
        mem::take(&mut self.refused)
    }

    async fn reply(&mut self) -> Result<Reply, Error> {
        loop {
            match self.handle_next_event().await {
                Some(Reply::Refused(error)) => return Err(error),
                Some(reply) => return Ok(reply),
                None => {}
            }
        }
    }

    /// Sends the outbox, and waits for one piece of mail. Gives the reply, if that was one.
    async fn handle_next_event(&mut self) -> Option<Reply> {
        self.operator.handles.send(&mut self.outbox);
        let event = self.events.recv().await.expect("the sender is kept until the client is dropped");
        // The client has no subscriptions, so no mail comes with delivered messages.
        let no_messages = MessageBuffer::default();
        let now = self.operator.handles.now();
        let mut reply = None;
        self.endpoint.handle(event, &mut no_messages.read(), now, &mut self.outbox, |event| match event {
            EndpointEvent::Refused { number } => {
                self.refused.insert(number);
            }
            EndpointEvent::Replied(answer) => reply = Some(answer),
            _ => {}
        });
        reply
    }
}

impl Drop for LocalClient {
    fn drop(&mut self) {
        locked(&self.operator.clients).open.remove(&self.endpoint.address().connection);
    }
}
