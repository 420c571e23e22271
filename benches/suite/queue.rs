//! A message's life in a queue: enqueue, dispatch and ack, with no socket or second thread.

use std::sync::Arc;

use criterion::{Criterion, Throughput};
use shardmq::internals::{
    catalog::{Catalog, QueueEntry, QueueSpec, Rules},
    mail::{ConfirmTo, ConsumerOptions, Event, Outbox, Outcome, Settlement},
    model::{
        ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, MessageCow, MessageView, QueueAddress, QueueKind,
    },
    queue::{Context, DeadLetterPublisher, Drops, FlowControl, Queue, Role},
    store::{Limits, Store},
};

use crate::sample::{self, CHANNEL, SMALL_BODY};

const MESSAGES: u32 = 1000;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("queue/enqueue_dispatch_ack");
    group.throughput(Throughput::Elements(MESSAGES.into()));
    // One consumer takes whole runs of messages. Several take turns, and with prefetch 1 wait for each ack.
    for (consumers, prefetch) in [(1, 100), (8, 100), (8, 1)] {
        group.bench_function(format!("consumers_{consumers}/prefetch_{prefetch}"), |bencher| {
            let (mut rig, mut packed) = (Rig::new(consumers, prefetch), Vec::new());
            sample::parts(SMALL_BODY).pack(&mut packed);
            bencher.iter(|| {
                (0..MESSAGES).for_each(|_| {
                    let message = MessageCow::Borrowed(MessageView::of_packed(&packed));
                    rig.queue.enqueue(message, ConfirmTo::Unconfirmed, &mut rig.shard.context())
                });
                let mut acked = 0;
                while acked < MESSAGES {
                    acked += rig.dispatch_and_ack();
                }
            });
        });
    }
}

fn new_queue() -> Queue {
    let spec = QueueSpec {
        vhost: "/".into(),
        name: "jobs".into(),
        durable: false,
        auto_delete: false,
        owner: None,
        arguments: Default::default(),
    };
    let rules = Arc::new(Rules { settings: spec.settings(), policies: Default::default() });
    Queue::new(
        &QueueEntry { address: QueueAddress::new(0, 1, QueueKind::Transient), spec: Arc::new(spec), rules },
        Role::Local,
        Default::default(),
    )
}

/// A queue, with what its shard would lend it.
struct Rig {
    queue: Queue,
    shard: Shard,
}

struct Shard {
    outbox: Outbox,
    flow_control: FlowControl,
    store: Store,
    catalog: Catalog,
    dead_letter_publisher: DeadLetterPublisher,
    drops: Drops,
}

impl Shard {
    fn context(&mut self) -> Context<'_> {
        Context {
            now: Default::default(),
            catalog: &self.catalog,
            dead_letter_publisher: &mut self.dead_letter_publisher,
            drops: &mut self.drops,
            budget: 0,
            outbox: &mut self.outbox,
            flow_control: &mut self.flow_control,
            store: &mut self.store,
        }
    }
}

impl Rig {
    fn new(consumers: u64, prefetch: u16) -> Self {
        let mut queue = new_queue();
        for serial in 0..consumers {
            let channel = ChannelAddress { connection: ConnectionId::new(0, serial), number: CHANNEL };
            let consumer = ConsumerAddress { channel, id: ConsumerId::new(0, serial) };
            queue.consume(consumer, ConsumerOptions { prefetch, ..Default::default() }).unwrap();
        }
        let store = Store::new(Limits::new(1 << 30, 1));
        Self {
            queue,
            shard: Shard {
                outbox: Outbox::new(0, 1),
                flow_control: FlowControl::default(),
                store,
                catalog: Catalog::new(shardmq_shards::Placement::new(1)),
                dead_letter_publisher: DeadLetterPublisher::default(),
                drops: Drops::default(),
            },
        }
    }

    /// Plays the consumers' channels, and returns how many messages they got.
    fn dispatch_and_ack(&mut self) -> u32 {
        self.queue.dispatch(&mut self.shard.context());
        let mut batch = self.shard.outbox.take_own_mail().expect("the queue delivers");
        let mut acked = 0;
        for (channel, event) in batch.events.drain(..) {
            let Event::Deliver(delivery) = event else { panic!("the queue sends only deliveries") };
            self.shard.flow_control.drained(channel.connection, delivery.cost);
            let settlement = Settlement {
                queue: delivery.queue,
                consumer: Some(delivery.consumer),
                span: delivery.span,
                outcome: Outcome::Acked,
            };
            self.queue.settle(settlement, &mut self.shard.context());
            acked += delivery.span.count;
        }
        self.shard.outbox.recycle(batch);
        acked
    }
}
