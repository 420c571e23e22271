//! A message's life in a queue: enqueue, dispatch and ack, with no socket or second thread.

use std::sync::Arc;

use criterion::{Criterion, Throughput};
use shardmq::internals::{
    catalog::QueueSpec,
    mail::{ConsumerOptions, Event, Outbox, Outcome, Settlement},
    model::{ChannelAddress, ConsumerAddress, ConsumerId, Message, QueueAddress, SessionId},
    queue::{Context, Outlets, Queue},
};

use crate::sample::{self, CHANNEL, SMALL_BODY};

const MESSAGES: u32 = 1000;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("queue/enqueue_dispatch_ack");
    group.throughput(Throughput::Elements(MESSAGES.into()));
    // One consumer takes whole runs of messages. Several take turns, and with prefetch 1 wait for each ack.
    for (consumers, prefetch) in [(1, 100), (8, 100), (8, 1)] {
        group.bench_function(format!("consumers_{consumers}/prefetch_{prefetch}"), |bencher| {
            let (mut rig, draft) = (Rig::new(consumers, prefetch), sample::draft(SMALL_BODY));
            bencher.iter(|| {
                (0..MESSAGES).for_each(|_| rig.queue.enqueue(Message::new(&draft)));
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
    Queue::new(QueueAddress::new(0, 1, false), Arc::new(spec))
}

/// A queue, with what its shard would lend it.
struct Rig {
    queue: Queue,
    outbox: Outbox,
    outlets: Outlets,
}

impl Rig {
    fn new(consumers: u64, prefetch: u16) -> Self {
        let mut queue = new_queue();
        for serial in 0..consumers {
            let channel = ChannelAddress { session: SessionId::new(0, serial), number: CHANNEL };
            let consumer = ConsumerAddress { channel, id: ConsumerId::new(0, serial) };
            queue.consume(consumer, ConsumerOptions { prefetch, ..Default::default() }).unwrap();
        }
        Self { queue, outbox: Outbox::new(0, 1), outlets: Outlets::default() }
    }

    /// Plays the consumers' channels, and returns how many messages they got.
    fn dispatch_and_ack(&mut self) -> u32 {
        self.queue.dispatch(&mut Context { outbox: &mut self.outbox, outlets: &mut self.outlets });
        let mut batch = self.outbox.take_own_mail().expect("the queue delivers");
        let mut acked = 0;
        for (channel, event) in batch.events.drain(..) {
            let Event::Deliver(delivery) = event else { panic!("the queue sends only deliveries") };
            self.outlets.drained(channel.session, delivery.cost);
            self.queue.settle(Settlement {
                queue: delivery.queue,
                consumer: Some(delivery.consumer),
                span: delivery.span,
                outcome: Outcome::Acked,
            });
            acked += delivery.span.count;
        }
        self.outbox.recycle(batch);
        acked
    }
}
