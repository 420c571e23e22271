//! Collects a turn's mail into one batch for each shard.

use std::{
    borrow::Borrow,
    mem,
    net::IpAddr,
    sync::{Arc, Weak},
};

use super::{
    ConfirmTo, Delivery, Event, MessageBuffer, MessageReader, QueueCall, Recipient, Reply, Request, Settlement,
};
use crate::{
    catalog::{Command, User},
    model::{ChannelAddress, ClientKind, ConnectionId, IdMap, Message, MessageParts, Name, QueueAddress, ShardId},
};

/// This many emptied batches are kept for their buffers, which would otherwise grow from nothing in every turn.
const SPARE_BATCHES_MAX: usize = 4;
/// A batch that a burst has grown beyond this size is freed, or it would keep that memory for good.
const SPARE_SIZE_MAX: usize = 8 << 20;

#[derive(Default)]
pub struct Batch {
    pub requests: Vec<Request>,
    pub published: MessageBuffer,
    pub events: Vec<(ChannelAddress, Event)>,
    pub delivered: MessageBuffer,
    pub moves: Vec<Move>,
    /// These connections hold delivery memory that others wait for. They may have ended or moved since.
    pub slow_consumers: Vec<ConnectionId>,
    last_publish: u64,
}

/// What shards tell each other about a connection that moves. `broker/migration.rs` has the steps.
#[derive(Clone, Copy)]
pub enum Move {
    Leaving { connection: ConnectionId, from: ShardId, to: ShardId },
    Redirected(ConnectionId),
    Ended(ConnectionId),
}

/// A change for the catalog's writer.
pub struct CatalogRequest {
    pub command: Command,
    /// This reply is sent once every shard can see the change. If the change fails, a refusal is sent instead.
    pub then: Option<(ChannelAddress, Reply)>,
    /// The shard of the endpoint that gets the reply. A connection does not move while it waits.
    pub reply_shard: ShardId,
}

/// A password to check off the shard. The reply is `Done` if it is right.
pub struct LoginRequest {
    pub from: ChannelAddress,
    pub credentials: Credentials,
}

/// The name and password that a client has sent, and its address.
pub struct Credentials {
    pub source: IpAddr,
    pub name: Name,
    /// `None` means that no user of that name may connect from that address.
    pub user: Option<Arc<User>>,
    /// The client owns the password, so the request of a client that has gone takes no memory and needs no hash.
    pub password: Weak<Vec<u8>>,
}

impl Credentials {
    /// Hashes the password, which is too slow to do on a shard.
    pub fn verify(&self) -> bool {
        self.password.upgrade().is_some_and(|password| User::verify(self.user.as_deref(), &password))
    }
}

pub struct Outbox {
    shard: ShardId,
    shard_count: usize,
    /// There is a place for each mail address.
    batches: Vec<Option<Box<Batch>>>,
    /// The other shards that have a batch, so that a turn's cost does not grow with the shard count.
    addressed: Vec<ShardId>,
    #[allow(clippy::vec_box, reason = "batches travel boxed")]
    spares: Vec<Box<Batch>>,
    /// Where the connections that have moved are now. Every shard knows them all.
    moved: IdMap<ConnectionId, ShardId>,
    publishes: u64,
    catalog_requests: Vec<CatalogRequest>,
    logins: Vec<LoginRequest>,
}

impl Batch {
    /// Adds an event from another batch, together with its messages.
    pub fn keep(&mut self, to: ChannelAddress, event: Event, messages: &mut MessageReader<'_>) {
        if let Event::Deliver(delivery) = &event {
            for message in messages.take(delivery.span.count as usize) {
                self.delivered.add(&message.to_message(), false);
            }
        }
        self.events.push((to, event));
    }

    /// Gives the capacity in bytes.
    fn capacity(&self) -> usize {
        self.requests.capacity() * size_of::<Request>()
            + self.events.capacity() * size_of::<(ChannelAddress, Event)>()
            + self.published.capacity()
            + self.delivered.capacity()
    }

    pub fn messages(&self) -> u64 {
        (self.published.len() + self.delivered.len()) as u64
    }
}

impl Outbox {
    pub fn new(shard: ShardId, shard_count: usize) -> Self {
        let batches = (0..ClientKind::address_count(shard_count)).map(|_| None).collect();
        Self {
            shard,
            shard_count,
            batches,
            addressed: Vec::new(),
            spares: Vec::new(),
            moved: IdMap::default(),
            publishes: 0,
            catalog_requests: Vec::new(),
            logins: Vec::new(),
        }
    }

    /// Makes an outbox for a thread that is not a shard, and so has no mail of its own.
    pub fn off_shard(shard_count: usize) -> Self {
        Self::new(ShardId::MAX, shard_count)
    }

    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn shard_count(&self) -> usize {
        self.shard_count
    }

    #[inline]
    pub fn kind_of(&self, client: ConnectionId) -> ClientKind {
        ClientKind::of(client, self.shard_count)
    }

    /// The mail address of other nodes' clients. Mail for them stays on this shard, which passes it on.
    pub fn remote_address(&self) -> ShardId {
        ClientKind::remote_address(self.shard_count)
    }

    pub fn take_remote_mail(&mut self) -> Option<Box<Batch>> {
        let address = self.remote_address();
        self.batches[usize::from(address)].take()
    }

    #[inline]
    pub fn shard_of(&self, connection: ConnectionId) -> ShardId {
        self.moved_to(connection).unwrap_or(connection.shard())
    }

    #[inline]
    pub fn moved_to(&self, connection: ConnectionId) -> Option<ShardId> {
        self.moved.get(&connection).copied()
    }

    pub fn moved_connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.moved.keys().copied()
    }

    /// Sends the connection's later events to the shard `to`. `None` means that the connection has ended.
    pub fn redirect(&mut self, connection: ConnectionId, to: Option<ShardId>) {
        match to {
            Some(shard) => self.moved.insert(connection, shard),
            None => self.moved.remove(&connection),
        };
    }

    pub fn tell(&mut self, shard: ShardId, news: Move) {
        self.batch(shard).moves.push(news);
    }

    pub fn tell_all(&mut self, news: Move) {
        for shard in 0..self.shard_count {
            self.tell(shard as ShardId, news);
        }
    }

    pub fn report_slow_consumer(&mut self, connection: ConnectionId) {
        self.batch(self.shard_of(connection)).slow_consumers.push(connection);
    }

    #[inline]
    pub fn request(&mut self, shard: ShardId, request: Request) {
        self.batch(shard).requests.push(request);
    }

    pub fn call(&mut self, from: ChannelAddress, queue: QueueAddress, call: QueueCall) {
        self.request(queue.shard(), Request::Call { from, queue, call });
    }

    /// Asks `shard` for a receipt for all that its own queues have been sent so far.
    pub fn request_receipt(&mut self, shard: ShardId, to: Recipient, is_stored: bool) {
        let request = match to {
            Recipient::Channel(from, barrier) => Request::Receipt { from, barrier, is_stored },
            Recipient::DeadLetters(from, barrier) => Request::DeadLetterReceipt { from, barrier, is_stored },
        };
        self.request(shard, request);
    }

    #[inline(always)]
    pub fn publish(&mut self, parts: &MessageParts<'_>, queues: &[QueueAddress], confirm_to: ConfirmTo) {
        self.publishes += 1;
        let publish = self.publishes;
        let own_shard = self.shard;
        for &queue in queues {
            let batch = self.batch(queue.shard());
            if batch.last_publish == publish {
                batch.requests.push(Request::PublishAgain(queue));
            } else {
                batch.last_publish = publish;
                batch.published.add_parts(parts, queue.shard() != own_shard);
                match batch.requests.last_mut() {
                    Some(Request::Publish { queue: last, confirm_to: first, count })
                        if *last == queue && queues.len() == 1 && first.later(*count) == confirm_to =>
                    {
                        *count += 1
                    }
                    _ => batch.requests.push(Request::Publish { queue, confirm_to, count: 1 }),
                }
            }
        }
    }

    #[inline]
    pub fn settle(&mut self, next: Settlement) {
        let requests = &mut self.batch(next.queue.shard()).requests;
        if let Some(Request::Settle(last)) = requests.last_mut()
            && (last.queue, last.consumer, last.outcome) == (next.queue, next.consumer, next.outcome)
            && last.span.absorb(next.span)
        {
            return;
        }
        requests.push(Request::Settle(next));
    }

    pub fn event(&mut self, to: ChannelAddress, event: Event) {
        self.event_at(self.shard_of(to.connection), to, event);
    }

    pub fn event_at(&mut self, shard: ShardId, to: ChannelAddress, event: Event) {
        self.batch(shard).events.push((to, event));
    }

    /// Refuses a publish, if anybody waits for its confirm.
    pub fn refuse(&mut self, confirm_to: ConfirmTo) {
        if let ConfirmTo::Confirmed(channel, number) | ConfirmTo::Moved(channel, number) = confirm_to {
            self.event(channel, Event::Refused { number });
        }
    }

    pub fn reply(&mut self, to: ChannelAddress, reply: Reply) {
        self.event(to, Event::Reply(reply));
    }

    pub fn receipt(&mut self, to: Recipient) {
        match to {
            Recipient::Channel(channel, barrier) => self.event(channel, Event::Receipt { barrier }),
            Recipient::DeadLetters(shard, barrier) => self.request(shard, Request::DeadLettersTaken { barrier }),
        }
    }

    /// `messages` are those of `delivery.span`.
    #[inline]
    pub fn deliver(
        &mut self,
        to: ChannelAddress,
        delivery: Delivery,
        messages: impl Iterator<Item = impl Borrow<Message>>,
    ) {
        let shard = self.shard_of(to.connection);
        let crosses_shards = shard != self.shard;
        let batch = self.batch(shard);
        messages.for_each(|message| batch.delivered.add(message.borrow(), crosses_shards));
        batch.events.push((to, Event::Deliver(delivery)));
    }

    /// Gives a shard a turn even if there is no mail for it.
    pub fn wake(&mut self, shard: ShardId) {
        self.batch(shard);
    }

    pub fn change_catalog(&mut self, command: Command, then: Option<(ChannelAddress, Reply)>) {
        let reply_shard = match &then {
            Some((to, _)) if self.kind_of(to.connection) != ClientKind::Remote => self.shard_of(to.connection),
            _ => self.shard,
        };
        self.catalog_requests.push(CatalogRequest { command, then, reply_shard });
    }

    pub fn check_login(&mut self, request: LoginRequest) {
        self.logins.push(request);
    }

    pub fn take_logins(&mut self) -> Vec<LoginRequest> {
        mem::take(&mut self.logins)
    }

    /// Counts the publishes so far, so it differs from one publish to the next.
    pub fn publishes(&self) -> u64 {
        self.publishes
    }

    pub fn has_own_mail(&self) -> bool {
        self.batches[usize::from(self.shard)].is_some()
    }

    pub fn take_own_mail(&mut self) -> Option<Box<Batch>> {
        self.batches[usize::from(self.shard)].take()
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = (ShardId, Box<Batch>)> {
        self.addressed.drain(..).filter_map(|shard| Some((shard, self.batches[usize::from(shard)].take()?)))
    }

    /// Send these after the batches: a reply that goes through the writer must not overtake deliveries.
    pub fn take_catalog_requests(&mut self) -> Vec<CatalogRequest> {
        mem::take(&mut self.catalog_requests)
    }

    pub fn recycle(&mut self, mut batch: Box<Batch>) {
        if self.spares.len() < SPARE_BATCHES_MAX && batch.capacity() <= SPARE_SIZE_MAX {
            batch.requests.clear();
            batch.published.clear();
            batch.events.clear();
            batch.delivered.clear();
            batch.moves.clear();
            batch.slow_consumers.clear();
            batch.last_publish = 0;
            self.spares.push(batch);
        }
    }

    #[inline(always)]
    fn batch(&mut self, shard: ShardId) -> &mut Batch {
        let remote = self.remote_address();
        self.batches[usize::from(shard)].get_or_insert_with(|| {
            if shard != self.shard && shard != remote {
                self.addressed.push(shard);
            }
            self.spares.pop().unwrap_or_default()
        })
    }
}
