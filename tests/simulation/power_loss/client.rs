//! Plays the channels of one run: sends requests, and holds every answer against the model.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shardmq::internals::{
    amqp::{TableBuf, Value},
    catalog::{Command, DEFAULT_VHOST, QueueSpec},
    mail::{ConsumerOptions, Event, Found, Outbox, Outcome, QueueCall, Reply, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, ConsumerId, Message, QueueAddress, ShardId},
    store::{LogId, SyncMode},
};

use super::{
    broker::Broker,
    keys::WINDOW,
    message::{self, Number, Publish},
    model::{Claim, Model, Promise, Queue, RETRY_WAIT},
    operator::{OPERATOR_CHANNEL, Operator},
};

/// On this channel, a connection's serial is the id of the queue that it uses.
const QUEUE_CHANNEL: u16 = 1;
/// On this one it is a key of `Client::claims`.
const CLAIM_CHANNEL: u16 = 2;

pub struct Client<'a> {
    pub broker: Broker,
    pub model: &'a mut Model,
    /// The ids of the queues that it has not asked to delete.
    pub queues: Vec<u64>,
    pub unacked: Vec<Unacked>,
    pub operator: Operator,
    sync: SyncMode,
    consumers: BTreeMap<u64, ConsumerId>,
    claims: BTreeMap<u64, Vec<Claim>>,
    /// By queue and number, this has the log in which a browse last found each delayed message.
    found_in: BTreeMap<(u64, Number), LogId>,
    serial: u64,
}

#[derive(Clone, Copy)]
pub struct Unacked {
    pub queue: u64,
    pub number: Number,
    pub position: u64,
    pub consumer: Option<ConsumerId>,
}

impl<'a> Client<'a> {
    pub fn new(broker: Broker, model: &'a mut Model, sync: SyncMode) -> Self {
        let (queues, consumers, claims) = (model.queues.keys().copied().collect(), BTreeMap::new(), BTreeMap::new());
        Self {
            broker,
            model,
            queues,
            unacked: Vec::new(),
            operator: Operator::default(),
            sync,
            consumers,
            claims,
            found_in: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn declare(&mut self, durable: bool, retries: bool, deduplicates: bool) {
        let id = self.broker.catalog.next_queue_id();
        let (vhost, name) = (DEFAULT_VHOST.into(), format!("queue-{id}").as_str().into());
        let (mut arguments, milliseconds) = (TableBuf::default(), |time: Duration| Value::I64(time.as_millis() as i64));
        if retries {
            arguments = arguments.with("x-delayed-retry-type", Value::text("all"));
            arguments = arguments.with("x-delayed-retry-min", milliseconds(RETRY_WAIT));
        }
        if deduplicates {
            arguments = arguments.with("x-dedup-window", milliseconds(WINDOW));
        }
        let spec = QueueSpec { vhost, name, durable, auto_delete: false, owner: None, arguments };
        self.broker.catalog.apply(&Command::DeclareQueue(Arc::new(spec)), &mut Vec::new()).unwrap();
        self.model.queues.insert(id, Queue::new(retries, deduplicates));
        self.queues.push(id);
    }

    /// Messages with keys go to one queue, and one that may be a duplicate goes alone.
    pub fn publish(&mut self, messages: &[Publish], queues: &[u64], wants_receipt: bool) {
        trace!("a publish to {queues:?} at {:?}", self.broker.now);
        let addresses: Vec<_> = queues.iter().map(|&queue| self.broker.address_of(queue)).collect();
        let (mut outbox, mut receipts) = (Outbox::off_shard(self.broker.shard_count()), BTreeMap::new());
        for message in messages {
            let from = message.key.map(|_| self.channel_of(queues[0]));
            message.send(&addresses, from, &mut outbox);
            for address in &addresses {
                *receipts.entry(address.shard()).or_insert(false) |= address.stores(message.is_persistent);
            }
        }
        let mut serials = BTreeMap::new();
        for (shard, is_stored) in receipts.into_iter().filter(|_| wants_receipt) {
            outbox
                .request(shard, Request::Receipt { from: self.await_answer(shard, Vec::new()), barrier: 0, is_stored });
            serials.insert(shard, self.serial);
        }
        let duplicates = self.broker.report(queues[0]).work.duplicates;
        self.broker.send(outbox);
        let is_duplicate = self.broker.report(queues[0]).work.duplicates > duplicates;
        self.broker.coverage.count_if(is_duplicate, "duplicate");
        for message in messages {
            for address in &addresses {
                let claim = self.note_publish(message, *address, is_duplicate);
                if let Some(serial) = serials.get(&address.shard()) {
                    self.claims.entry(*serial).or_default().extend(claim);
                }
            }
        }
    }

    /// Gives what the publish's receipt would speak for.
    fn note_publish(&mut self, message: &Publish, address: QueueAddress, is_duplicate: bool) -> Option<Claim> {
        let (&Publish { number, is_persistent, delay, key }, now) = (message, self.broker.now);
        let (queue, is_stored) = (address.id(), address.stores(is_persistent));
        if let (Some(key), Some(keys)) = (key, &mut self.model.queue(queue).keys) {
            if self.broker.events.iter().any(|(_, it, _)| matches!(it, Event::Refused { number: of } if *of == number))
            {
                self.broker.coverage.count("no room for a key");
                return None;
            }
            if is_duplicate {
                return keys.drop_duplicate(key, is_stored, now).map(|number| Claim::Published { queue, number });
            }
            keys.take(key, number, is_stored, now);
        }
        self.model.queue(queue).publish(number, is_stored, delay, now);
        is_stored.then_some(Claim::Published { queue, number })
    }

    fn channel_of(&self, queue: u64) -> ChannelAddress {
        ChannelAddress {
            connection: ConnectionId::new(self.broker.address_of(queue).shard(), queue),
            number: QUEUE_CHANNEL,
        }
    }

    pub fn ask(&mut self, queue: u64, call: QueueCall) {
        self.read_events();
        let (address, from) = (self.broker.address_of(queue), self.channel_of(queue));
        self.broker.request(address.shard(), Request::Call { from, queue: address, call });
        self.read_events();
    }

    /// Cancels the queue's consumer instead, if it has one.
    pub fn toggle_consumer(&mut self, queue: u64, prefetch: u16) {
        if let Some(consumer) = self.consumers.remove(&queue) {
            return self.ask(queue, QueueCall::Cancel(consumer));
        }
        self.serial += 1;
        let consumer = ConsumerId::new(0, self.serial);
        self.consumers.insert(queue, consumer);
        self.ask(queue, QueueCall::Consume(consumer, ConsumerOptions { prefetch, ..Default::default() }));
    }

    pub fn settle(&mut self, deliveries: Vec<Unacked>, outcome: Outcome) {
        let mut outbox = Outbox::off_shard(self.broker.shard_count());
        for Unacked { queue, number, position, consumer } in deliveries {
            match outcome {
                Outcome::Acked | Outcome::Rejected => self.model.queue(queue).remove(number),
                _ => self.model.queue(queue).requeue(number, outcome == Outcome::Requeued, self.broker.now),
            }
            let (queue, span) = (self.broker.address_of(queue), Span { first: position, count: 1 });
            outbox.settle(Settlement { queue, consumer, span, outcome });
        }
        self.broker.send(outbox);
    }

    pub fn purge(&mut self, queue: u64) {
        trace!("queue {queue} is purged");
        // Any question makes the queue deliver what it can first, and that must not count as purged.
        // Due messages come in steps, and a report at the end of one question may allow the next.
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            let unacked = self.unacked.len();
            self.ask(queue, QueueCall::Count);
            quiet_rounds = if self.unacked.len() == unacked { quiet_rounds + 1 } else { 0 };
        }
        let (address, ready) = (self.broker.address_of(queue), Vec::from_iter(self.model.queue(queue).ready()));
        ready.iter().for_each(|&number| self.model.queue(queue).remove(number));
        let claims = ready.into_iter().map(|number| Claim::Purged { queue, number }).collect();
        let from = self.await_answer(address.shard(), claims);
        self.broker.request(address.shard(), Request::Call { from, queue: address, call: QueueCall::Purge });
    }

    pub fn cancel_consumers(&mut self) {
        for queue in self.queues.clone() {
            if self.consumers.contains_key(&queue) {
                self.toggle_consumer(queue, 0);
            }
        }
    }

    /// Lets time pass, with every thread on time.
    pub fn wait(&mut self, time: Duration) {
        let end = self.broker.now + time;
        while self.broker.now < end {
            self.broker.now = self.broker.now + Duration::from_millis(100);
            self.commit_catalog();
            self.broker.catch_up();
            self.read_events();
        }
    }

    pub fn has_unanswered_purge(&self) -> bool {
        self.claims.values().flatten().any(|claim| matches!(claim, Claim::Purged { .. }))
    }

    pub fn delete(&mut self, queue: u64) {
        self.read_events();
        trace!("queue {queue} is deleted");
        // A deletion cuts a conversion short, which must not pass for its end.
        self.queues.retain(|other| *other != queue);
        self.ask(queue, QueueCall::Delete { if_unused: false, if_empty: false });
        self.unacked.retain(|delivery| delivery.queue != queue);
    }

    pub fn convert(&mut self, queue: u64) {
        trace!("queue {queue} is converted");
        self.broker.convert(queue);
        if self.broker.address_of(queue).is_durable() {
            self.model.queue(queue).begin_conversion();
        }
    }

    pub fn commit_catalog(&mut self) {
        self.broker.commit_catalog().iter().for_each(|queue| drop(self.model.queues.remove(queue)));
    }

    /// The model must know which messages are handed out, so deliveries that wait for their window get their sync.
    pub fn read_events(&mut self) {
        let mut found_empty = Vec::new();
        self.take_events(&mut found_empty);
        let mut turns = 0;
        while let Some(queue) = self.queues.iter().copied().find(|queue| self.has_held_deliveries(*queue))
            && self.broker.await_journal(self.broker.address_of(queue).shard().into())
        {
            turns += 1;
            assert!(turns < 1000, "queue {queue} holds its deliveries back without end");
            self.take_events(&mut found_empty);
        }
        for &queue in self.queues.iter().filter(|queue| !self.broker.is_converting(**queue)) {
            self.model.queue(queue).end_conversion();
        }
        // An earlier get may have been waiting with the last message. If the disk has halted, that never comes.
        for queue in found_empty.into_iter().filter(|_| !self.broker.has_halted()) {
            assert_eq!(self.model.queue(queue).first_undelayed(), None);
        }
    }

    fn has_held_deliveries(&self, queue: u64) -> bool {
        let (report, expected) = (self.broker.report(queue), self.model.queues[&queue].ready().count() as u64);
        let waiting = report.ready + report.work.delayed;
        assert!(waiting <= expected, "queue {queue} has {waiting} ready and delayed messages, and not {expected}");
        waiting < expected
    }

    fn take_events(&mut self, found_empty: &mut Vec<u64>) {
        while let Some((ChannelAddress { connection, number: channel }, event, messages)) =
            self.broker.events.pop_front()
        {
            let serial = connection.0 >> ShardId::BITS;
            match event {
                _ if channel == CLAIM_CHANNEL => self.answered(serial),
                _ if channel == OPERATOR_CHANNEL => {
                    self.unacked.extend(self.operator.take_event(serial, event, &mut self.broker, self.model));
                }
                Event::Deliver(delivery) => {
                    for (position, message) in delivery.span.positions().zip(&messages) {
                        self.receive(serial, position, message, delivery.redelivered, Some(delivery.consumer));
                    }
                    self.broker.request(connection.shard(), Request::Drained { connection, cost: delivery.cost });
                }
                Event::Reply(Reply::Got { message, position, redelivered, .. }) => {
                    self.receive(serial, position, &message, redelivered, None);
                }
                // Deliveries that wait for a disk which has halted never come.
                Event::Reply(Reply::Counts { .. }) if self.broker.has_halted() => {}
                Event::Reply(Reply::Empty) => found_empty.push(serial),
                Event::Reply(Reply::Counts { messages, .. }) => {
                    let queue = self.model.queue(serial);
                    let expected = queue.undelayed_count()..=queue.ready().count();
                    assert!(expected.contains(&(messages as usize)), "{messages} ready messages, and not {expected:?}");
                }
                Event::Reply(Reply::Found { messages, .. }) => self.count_moves(serial, &messages),
                Event::Reply(Reply::Refused(exception)) => panic!("refused: {exception:?}"),
                _ => {}
            }
        }
    }

    /// A message's position shows how its queue has moved it.
    fn count_moves(&mut self, queue: u64, delayed: &[Found]) {
        for Found { message, position, redelivered } in delayed {
            let (log, coverage) = (LogId::of(*position), &mut self.broker.coverage);
            let earlier = self.found_in.insert((queue, message::number_of(message.view())), log);
            coverage.count_if(log.is_internal() && *redelivered, "surplus retry");
            if let Some(earlier) = earlier.filter(|earlier| *earlier != log && !redelivered) {
                coverage.count(if earlier.is_sorted() { "merge" } else { "flush" });
            }
        }
    }

    fn receive(&mut self, queue: u64, position: u64, message: &Message, marked: bool, consumer: Option<ConsumerId>) {
        let number = message::number_of(message.view());
        trace!("queue {queue} delivers message {number} from {position:#x}, marked: {marked}");
        let was_delayed = self.model.queue(queue).deliver(number, marked, self.broker.now);
        self.broker.coverage.count_if(was_delayed, "delayed delivery");
        self.unacked.push(Unacked { queue, number, position, consumer });
    }

    fn await_answer(&mut self, shard: ShardId, claims: Vec<Claim>) -> ChannelAddress {
        self.serial += 1;
        self.claims.insert(self.serial, claims);
        ChannelAddress { connection: ConnectionId::new(shard, self.serial), number: CLAIM_CHANNEL }
    }

    fn answered(&mut self, serial: u64) {
        let promise = match self.sync {
            SyncMode::Always => Promise::OnDisk,
            SyncMode::Interval => Promise::InPageCache { since: self.broker.now },
        };
        self.claims.remove(&serial).expect("one answer each").iter().for_each(|it| self.model.promise(it, promise));
    }
}
