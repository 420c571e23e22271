//! Collects a turn's mail into one batch for each shard.

use std::{
    mem,
    net::IpAddr,
    sync::{Arc, Weak},
};

use super::{
    Batch, ConfirmTo, Delivery, Event, Move, QueueCall, Recipient, Reply, Request, Settlement, batch::SpareBatches,
    lazy_credit::LazyCredit,
};
use crate::{
    audit::{Actor, AuditEvent},
    catalog::{Command, HashMemory, User},
    model::{
        Body, ChannelAddress, ClientKind, ConnectionId, IdMap, Message, MessageCow, MessageParts, Name,
        PACKED_SIZE_MAX, QueueAddress, ShardId, Timestamp,
    },
};

/// A change for the catalog's writer.
pub struct CatalogRequest {
    pub command: Command,
    pub by: Actor,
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
    pub fn verify(&self, memory: &mut HashMemory) -> bool {
        self.password.upgrade().is_some_and(|password| User::verify(self.user.as_deref(), &password, memory))
    }
}

#[derive(Clone, Copy, Default)]
pub struct PublishCounts {
    pub messages: u64,
    /// Each message counts once for each of its queues.
    pub copies: u64,
}

impl PublishCounts {
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self { messages: self.messages - earlier.messages, copies: self.copies - earlier.copies }
    }
}

pub struct Outbox {
    shard: ShardId,
    shard_count: usize,
    /// There is a place for each mail address.
    batches: Vec<Option<Box<Batch>>>,
    /// The other shards that have a batch, so that a turn's cost does not grow with the shard count.
    addressed: Vec<ShardId>,
    spares: SpareBatches,
    lazy_credit: LazyCredit,
    /// Where the connections that have moved are now. Every shard knows them all.
    moved: IdMap<ConnectionId, ShardId>,
    counts: PublishCounts,
    catalog_requests: Vec<CatalogRequest>,
    logins: Vec<LoginRequest>,
    audit_events: Vec<AuditEvent>,
}

impl Outbox {
    pub fn new(shard: ShardId, shard_count: usize) -> Self {
        let batches = (0..ClientKind::address_count(shard_count)).map(|_| None).collect();
        Self {
            shard,
            shard_count,
            batches,
            addressed: Vec::new(),
            spares: SpareBatches::default(),
            lazy_credit: LazyCredit::default(),
            moved: IdMap::default(),
            counts: PublishCounts::default(),
            catalog_requests: Vec::new(),
            logins: Vec::new(),
            audit_events: Vec::new(),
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
        self.counts.messages += 1;
        self.counts.copies += queues.len() as u64;
        let publish = self.counts.messages;
        let own_shard = self.shard;
        for &queue in queues {
            let batch = self.batch(queue.shard());
            if batch.last_publish == publish {
                batch.requests.push(Request::PublishAgain(queue));
            } else {
                batch.last_publish = publish;
                let is_alone_and_small = queues.len() == 1 && parts.size() <= PACKED_SIZE_MAX;
                if matches!(parts.body, Body::Copied(_)) && (is_alone_and_small || queue.shard() != own_shard) {
                    batch.published.pack_parts(parts);
                } else {
                    batch.published.push(Message::new(parts));
                }
                if queues.len() == 1 {
                    batch.add_publishes(queue, confirm_to, 1);
                } else {
                    batch.requests.push(Request::Publish { queue, confirm_to, count: 1 });
                }
            }
        }
    }

    /// Publishes messages of at most [`PACKED_SIZE_MAX`] bytes, and gives their number. `confirm_to` is the first one's.
    #[inline(always)]
    pub fn publish_small<'a>(
        &mut self,
        messages: impl Iterator<Item = MessageParts<'a>>,
        queue: QueueAddress,
        confirm_to: ConfirmTo,
    ) -> u32 {
        let (batch, mut count) = (self.batch(queue.shard()), 0);
        for parts in messages {
            batch.published.pack_parts(&parts);
            count += 1;
        }
        if count > 0 {
            batch.add_publishes(queue, confirm_to, count);
        }
        self.counts.messages += u64::from(count);
        self.counts.copies += u64::from(count);
        count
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

    pub fn announce_extra_receipt(&mut self, to: Recipient) {
        match to {
            Recipient::Channel(channel, barrier) => self.event(channel, Event::ExtraReceipt { barrier }),
            Recipient::DeadLetters(shard, barrier) => self.request(shard, Request::ExtraDeadLetterReceipt { barrier }),
        }
    }

    /// `messages` are those of `delivery.span`.
    #[inline]
    pub fn deliver<'a>(
        &mut self,
        to: ChannelAddress,
        delivery: Delivery,
        messages: impl Iterator<Item = MessageCow<'a>>,
    ) {
        let shard = self.shard_of(to.connection);
        let crosses_shards = shard != self.shard;
        let batch = self.batch(shard);
        messages.for_each(|message| batch.delivered.add(message.view(), crosses_shards));
        batch.events.push((to, Event::Deliver(delivery)));
    }

    /// Like [`deliver`](Self::deliver), for pieces that each have packed messages and their sizes.
    #[inline]
    pub fn deliver_packed<'a>(
        &mut self,
        to: ChannelAddress,
        delivery: Delivery,
        pieces: impl Iterator<Item = (&'a [u8], impl Iterator<Item = u32>)>,
    ) {
        let batch = self.batch(self.shard_of(to.connection));
        for (bytes, sizes) in pieces {
            batch.delivered.add_packed(bytes, sizes);
        }
        batch.events.push((to, Event::Deliver(delivery)));
    }

    /// Tells `shard` that the connection's socket has taken deliveries of this cost. A small amount waits for other mail
    /// to that shard, or for the [`deadline`](Self::deadline).
    pub fn return_credit(&mut self, shard: ShardId, connection: ConnectionId, cost: usize, now: Timestamp) {
        let has_mail = self.batches[usize::from(shard)].is_some();
        if has_mail || !self.lazy_credit.try_hold(shard, connection, cost, now) {
            self.request(shard, Request::Drained { connection, cost });
        }
    }

    /// Returns when [`tick`](Self::tick) is next due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.lazy_credit.deadline()
    }

    pub fn tick(&mut self, now: Timestamp) {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            for shard in self.lazy_credit.shards() {
                self.wake(shard);
            }
        }
    }

    /// Gives a shard a turn even if there is no mail for it.
    pub fn wake(&mut self, shard: ShardId) {
        self.batch(shard);
    }

    /// Asks for a change on behalf of the broker itself.
    pub fn change_catalog(&mut self, command: Command, then: Option<(ChannelAddress, Reply)>) {
        self.change_catalog_as(Actor::default(), command, then);
    }

    pub fn change_catalog_as(&mut self, by: Actor, command: Command, then: Option<(ChannelAddress, Reply)>) {
        let reply_shard = match &then {
            Some((to, _)) if self.kind_of(to.connection) != ClientKind::Remote => self.shard_of(to.connection),
            _ => self.shard,
        };
        self.catalog_requests.push(CatalogRequest { command, by, then, reply_shard });
    }

    pub fn audit(&mut self, event: AuditEvent) {
        self.audit_events.push(event);
    }

    pub fn audit_all(&mut self, events: impl IntoIterator<Item = AuditEvent>) {
        self.audit_events.extend(events);
    }

    /// Record these before any reply is sent, so that a client finds the events of what it has done.
    #[inline]
    pub fn take_audit_events(&mut self) -> Vec<AuditEvent> {
        mem::take(&mut self.audit_events)
    }

    pub fn check_login(&mut self, request: LoginRequest) {
        self.logins.push(request);
    }

    pub fn take_logins(&mut self) -> Vec<LoginRequest> {
        mem::take(&mut self.logins)
    }

    /// Counts the publishes so far, so it differs from one publish to the next.
    pub fn publishes(&self) -> u64 {
        self.counts.messages
    }

    pub fn publish_counts(&self) -> PublishCounts {
        self.counts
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

    pub fn recycle(&mut self, batch: Box<Batch>) {
        self.spares.keep(batch, self.shard_count);
    }

    #[inline(always)]
    fn batch(&mut self, shard: ShardId) -> &mut Batch {
        if self.batches[usize::from(shard)].is_none() {
            self.begin_batch(shard);
        }
        self.batches[usize::from(shard)].as_mut().expect("it has been begun")
    }

    #[inline(never)]
    fn begin_batch(&mut self, shard: ShardId) {
        if shard != self.shard && shard != self.remote_address() {
            self.addressed.push(shard);
        }
        let mut batch = self.spares.take();
        self.lazy_credit.release(shard, &mut batch.requests);
        self.batches[usize::from(shard)] = Some(batch);
    }
}
