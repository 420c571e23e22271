//! Drives an `Endpoint` against a shard's real queues, with no frames and no connection.

use std::{mem, sync::Arc, time::Duration};

use shardmq::internals::{
    amqp::{TableBuf, Value},
    broker::Queues,
    catalog::{Catalog, Command, DEFAULT_VHOST, Permission, QueueSpec, Record, User},
    endpoint::{ConfirmMode, Endpoint, EndpointEvent, Publish, Subscription, Timeouts},
    mail::{Batch, ConsumerOptions, Event, Outbox, Outcome, QueueCall, Reply, Request},
    model::{
        Body, ChannelAddress, ConnectionId, ConsumerId, Name, Properties, QueueAddress, QueueKind, ShortStr, Timestamp,
    },
    store::Limits,
};
use shardmq_shards::Placement;

use self::Seen::*;

const NOW: Timestamp = Timestamp(1);
const TIMEOUTS: Timeouts = Timeouts { consumer: Duration::from_secs(60), ack: None };

/// An `EndpointEvent` that can be kept and compared.
#[derive(Debug, PartialEq)]
enum Seen {
    Confirmed { through: u64, count: u64 },
    Refused(u64),
    Delivered { tag: u64, body: String, redelivered: bool },
    Cancelled(&'static str),
    Done,
    Ready(u64),
}

/// One shard with one endpoint.
struct Scene {
    catalog: Catalog,
    user: Arc<User>,
    queues: Queues,
    outbox: Outbox,
    endpoint: Endpoint<&'static str>,
    credit_used: usize,
    subscriptions_made: u64,
}

impl Scene {
    fn new() -> Self {
        let mut catalog = Catalog::new(Placement::new(1));
        let user = Arc::new(User::new("user".into(), Default::default(), Vec::new()));
        catalog.restore(Record::User(user.clone())).unwrap();
        catalog.restore(Record::Permission(Permission::full(DEFAULT_VHOST.into(), user.name.clone()))).unwrap();
        let mut endpoint = Endpoint::new(ChannelAddress { connection: ConnectionId::new(0, 1), number: 1 });
        endpoint.set_confirm_mode(ConfirmMode::On);
        Self {
            queues: Queues::new(0, Limits::new(1 << 30, 1), Default::default(), &catalog, NOW),
            catalog,
            user,
            outbox: Outbox::new(0, 1),
            endpoint,
            credit_used: 0,
            subscriptions_made: 0,
        }
    }

    fn declare(&mut self, name: &str, arguments: TableBuf) -> QueueAddress {
        let (vhost, name) = (Name::from(DEFAULT_VHOST), Name::from(name));
        let spec = QueueSpec {
            vhost: vhost.clone(),
            name: name.clone(),
            durable: false,
            auto_delete: false,
            owner: None,
            arguments,
        };
        self.endpoint.change_catalog(Command::DeclareQueue(Arc::new(spec)), Default::default(), &mut self.outbox);
        assert_eq!(self.run(), [Done]);
        self.catalog.vhost(&vhost).unwrap().queue(name.as_short()).unwrap().address
    }

    /// Publishes through the default exchange.
    fn publish(&mut self, routing_key: &str, bodies: &[&str]) {
        let properties = Properties::default();
        let encoded = properties.to_bytes();
        let vhost = self.catalog.vhost(&DEFAULT_VHOST.into()).unwrap();
        let grants = vhost.grants_of(&self.user.name).unwrap();
        let publish =
            Publish::new(ShortStr::default(), ShortStr::truncated(routing_key), &properties, &encoded).unwrap();
        let mut queues = Vec::new();
        for body in bodies {
            let routed = publish.check_and_route(vhost, &self.user, grants, 0, &mut queues).unwrap();
            let message = publish.parts(&routed, Body::Copied(body.as_bytes()));
            self.credit_used += self.endpoint.publish(&message, &queues, &mut self.outbox).cost;
        }
    }

    fn subscribe(&mut self, queue: QueueAddress, prefetch: u16, name: &'static str) -> ConsumerId {
        self.subscriptions_made += 1;
        let id = ConsumerId::new(0, self.subscriptions_made);
        let options = ConsumerOptions { prefetch, ..ConsumerOptions::default() };
        let subscription = Subscription { queue, options, timeouts: TIMEOUTS, data: name };
        self.endpoint.subscribe(id, subscription, &mut self.outbox);
        id
    }

    fn settle(&mut self, tag: u64, outcome: Outcome) {
        let run = self.endpoint.unacked_mut().take(tag, 1).expect("the tag is unacknowledged");
        self.endpoint.settle(run, outcome, &mut self.outbox);
    }

    fn call(&mut self, queue: QueueAddress, call: QueueCall) -> Vec<Seen> {
        self.endpoint.call(queue, call, &mut self.outbox);
        self.run()
    }

    /// Passes mail between the endpoint, the queues and the catalog until there is none.
    fn run(&mut self) -> Vec<Seen> {
        let mut seen = Vec::new();
        loop {
            self.endpoint.advance(&self.catalog, &mut self.outbox);
            self.endpoint.flush(&mut self.outbox);
            self.queues.tick(&self.catalog, &mut self.outbox, NOW);
            self.queues.maintain(&self.catalog, &mut self.outbox, NOW);
            for request in self.outbox.take_catalog_requests() {
                self.catalog.apply(&request.command, &mut Vec::new()).unwrap();
                if let Some((to, reply)) = request.then {
                    self.outbox.reply(to, reply);
                }
            }
            let Some(mut batch) = self.outbox.take_own_mail() else { return seen };
            let mut messages = batch.delivered.read();
            for (_, event) in mem::take(&mut batch.events) {
                self.endpoint.handle(event, &mut messages, NOW, &mut self.outbox, |event| {
                    record(event, &mut seen, &mut self.credit_used);
                });
            }
            self.queues.carry_out(&mut batch, &self.catalog, &mut self.outbox, NOW);
            self.queues.dispatch(&self.catalog, &mut self.outbox, NOW);
        }
    }
}

fn record(event: EndpointEvent<'_, '_, &'static str>, seen: &mut Vec<Seen>, credit_used: &mut usize) {
    match event {
        EndpointEvent::Confirmed { number, count, .. } => seen.push(Confirmed { through: number, count }),
        EndpointEvent::Refused { number } => seen.push(Refused(number)),
        EndpointEvent::CreditReturned { cost } => *credit_used -= cost,
        EndpointEvent::Deliver(deliveries) => {
            for (tag, message) in deliveries.messages {
                let body = String::from_utf8(message.parts().body.as_bytes().to_vec()).unwrap();
                seen.push(Delivered { tag, body, redelivered: deliveries.redelivered });
            }
        }
        EndpointEvent::Withheld { .. } => {}
        EndpointEvent::Cancelled(name) => seen.push(Cancelled(name)),
        EndpointEvent::Replied(Reply::Done) => seen.push(Done),
        EndpointEvent::Replied(Reply::Counts { messages, .. }) => seen.push(Ready(messages)),
        EndpointEvent::Replied(_) => panic!("no test expects this reply"),
    }
}

fn first_delivery(tag: u64, body: &str) -> Seen {
    Delivered { tag, body: body.into(), redelivered: false }
}

fn redelivery(tag: u64, body: &str) -> Seen {
    Delivered { tag, body: body.into(), redelivered: true }
}

#[test]
fn messages_are_published_confirmed_delivered_and_settled() {
    let mut scene = Scene::new();
    let queue = scene.declare("work", TableBuf::default());
    scene.publish("work", &["a", "b", "c"]);
    assert_eq!(scene.endpoint.unconfirmed(), 3);
    assert!(scene.credit_used > 0);
    assert_eq!(scene.run(), [Confirmed { through: 3, count: 3 }]);
    assert_eq!((scene.endpoint.unconfirmed(), scene.credit_used), (0, 0));

    let worker = scene.subscribe(queue, 2, "worker");
    assert_eq!(scene.run(), [Done, first_delivery(1, "a"), first_delivery(2, "b")]);
    scene.settle(2, Outcome::Acked);
    assert_eq!(scene.run(), [first_delivery(3, "c")]);
    scene.settle(1, Outcome::Nacked);
    assert_eq!(scene.run(), [redelivery(4, "a")]);
    scene.settle(3, Outcome::Acked);
    scene.settle(4, Outcome::Rejected);
    assert!(scene.endpoint.unsubscribe(worker, &mut scene.outbox));
    assert_eq!(scene.run(), [Done]);

    assert!(!scene.endpoint.is_consuming());
    assert_eq!(scene.call(queue, QueueCall::Count), [Ready(0)]);
    assert_eq!(scene.queues.report(queue, NOW).unwrap().unacked, 0);
}

#[test]
fn full_queue_refuses_and_unrouted_publish_is_confirmed() {
    let mut scene = Scene::new();
    let limit = TableBuf::default().with("x-max-length", Value::I64(1));
    scene.declare("short", limit.with("x-overflow", Value::text("reject-publish")));
    scene.publish("short", &["a", "b"]);
    assert_eq!(scene.run(), [Refused(2), Confirmed { through: 1, count: 1 }]);
    scene.publish("missing", &["c"]);
    assert_eq!(scene.run(), [Confirmed { through: 3, count: 1 }]);
    assert_eq!(scene.credit_used, 0);
}

#[test]
fn granted_credit_is_shared_by_all_subscriptions() {
    let mut scene = Scene::new();
    let left = scene.declare("left", TableBuf::default());
    let right = scene.declare("right", TableBuf::default());
    scene.publish("left", &["a"]);
    scene.publish("right", &["b"]);
    scene.run();
    assert!(!scene.endpoint.grant(1, &mut scene.outbox));
    scene.subscribe(left, 0, "left");
    assert_eq!(scene.run(), [Done, first_delivery(1, "a")]);
    scene.subscribe(right, 0, "right");
    assert_eq!(scene.run(), [Done]);
    scene.settle(1, Outcome::Acked);
    assert_eq!(scene.run(), [first_delivery(2, "b")]);
}

#[test]
fn deleting_a_queue_cancels_its_subscription() {
    let mut scene = Scene::new();
    let queue = scene.declare("work", TableBuf::default());
    let worker = scene.subscribe(queue, 0, "worker");
    assert_eq!(scene.run(), [Done]);
    let delete = QueueCall::Delete { if_unused: false, if_empty: false };
    assert_eq!(scene.call(queue, delete), [Cancelled("worker"), Ready(0)]);
    assert!(!scene.endpoint.is_subscribed(worker));
}

#[test]
fn closing_returns_unacknowledged_messages_to_their_queue() {
    let mut scene = Scene::new();
    let queue = scene.declare("work", TableBuf::default());
    scene.publish("work", &["a", "b"]);
    scene.run();
    scene.subscribe(queue, 1, "first");
    assert_eq!(scene.run(), [Done, first_delivery(1, "a")]);

    scene.endpoint.close();
    let is_closed = (0..10).any(|_| {
        assert_eq!(scene.run(), []);
        scene.endpoint.poll_close(&mut scene.outbox).is_some()
    });
    assert!(is_closed && !scene.outbox.has_own_mail());

    scene.endpoint = Endpoint::new(scene.endpoint.address());
    scene.subscribe(queue, 0, "second");
    assert_eq!(scene.run(), [Done, redelivery(1, "a"), first_delivery(2, "b")]);
}

#[test]
fn closing_waits_for_a_deleted_queue_on_another_node_to_answer_its_grant() {
    let Scene { catalog, mut outbox, mut endpoint, .. } = Scene::new();
    let (queue, consumer) = (QueueAddress::new(0, 7, QueueKind::Durable).relayed(), ConsumerId::new(0, 1));
    assert!(!endpoint.grant(1, &mut outbox));
    let subscription = Subscription { queue, options: Default::default(), timeouts: TIMEOUTS, data: "" };
    endpoint.subscribe(consumer, subscription, &mut outbox);
    for event in [Event::Reply(Reply::Done), Event::CreditRequest { consumer, slots: 1 }, Event::Cancelled(consumer)] {
        endpoint.handle(event, &mut Batch::default().delivered.read(), NOW, &mut outbox, |_| {});
        endpoint.advance(&catalog, &mut outbox);
    }
    endpoint.close();
    assert!(endpoint.poll_close(&mut outbox).is_none());
    let requests = outbox.take_own_mail().unwrap().requests;
    assert!(matches!(requests[..], [.., Request::CreditGrant { .. }, Request::RelayReceipt { .. }]));
}

#[test]
fn dropping_keeps_up_with_a_large_batch_of_publishes() {
    let mut scene = Scene::new();
    let queue = scene.declare("latest", TableBuf::default().with("x-max-length", Value::I32(1)));
    scene.publish("latest", &["a"; 50_000]);
    scene.endpoint.flush(&mut scene.outbox);
    let mut batch = scene.outbox.take_own_mail().unwrap();
    scene.queues.carry_out(&mut batch, &scene.catalog, &mut scene.outbox, NOW);
    scene.queues.dispatch(&scene.catalog, &mut scene.outbox, NOW);
    assert_eq!(scene.queues.report(queue, NOW).unwrap().ready, 1);
}

#[test]
fn small_credit_returns_with_other_mail_or_at_its_deadline() {
    let (mut outbox, connection) = (Outbox::new(0, 3), ConnectionId::new(0, 1));
    let returned = |outbox: &mut Outbox| {
        let cost = |request: &Request| if let Request::Drained { cost, .. } = request { *cost } else { 0 };
        Vec::from_iter(outbox.take_batches().map(|(shard, batch)| (shard, batch.requests.iter().map(cost).sum())))
    };
    outbox.return_credit(1, connection, 100, NOW);
    outbox.return_credit(2, connection, 200, NOW);
    outbox.tick(NOW);
    assert_eq!(returned(&mut outbox), []);
    outbox.wake(1);
    assert_eq!(returned(&mut outbox), [(1, 100)]);
    outbox.tick(outbox.deadline().unwrap());
    assert_eq!((returned(&mut outbox), outbox.deadline()), (vec![(2, 200)], None));

    outbox.return_credit(1, connection, 10_000, NOW);
    outbox.return_credit(1, connection, 10_000, NOW);
    assert_eq!(returned(&mut outbox), [(1, 20_000usize)]);
}
