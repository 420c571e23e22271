//! Workers settle at random, and every delivery is checked against a model of where each message is.
//!
//! The seed fixes the choices but not the order of arrival, so runs differ a little.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    net::SocketAddr,
    task::{Context, Poll},
};

use anyhow::Result;
use futures_lite::StreamExt;
use lapin::{
    Consumer,
    options::{BasicAckOptions, BasicNackOptions, BasicQosOptions, BasicRejectOptions},
};
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, IteratorRandom},
};

use super::at_each_shard_count;
use crate::support::client::{Client, text};

const QUEUES: usize = 12;
const MESSAGES_PER_QUEUE: usize = 100;
const PREFETCHES: [Prefetch; 4] = [
    Prefetch { per_consumer: 2, global: 0 },
    Prefetch { per_consumer: 0, global: 7 },
    Prefetch { per_consumer: 2, global: 9 },
    Prefetch { per_consumer: 0, global: 1 },
];

#[test]
fn random_settlement_ends_each_message_once_within_prefetch() {
    for seed in 0..2 {
        eprintln!("with seed {seed}");
        at_each_shard_count(async |broker| settle_everything(broker.address(), StdRng::seed_from_u64(seed)).await);
    }
}

async fn settle_everything(broker: SocketAddr, mut rng: StdRng) -> Result<()> {
    let publisher = Client::connect(broker).await?;
    let queues: Vec<_> = (0..QUEUES).map(|number| format!("jobs-{number}")).collect();
    for queue in &queues {
        publisher.declare(queue).await?;
    }
    let mut workers = Vec::new();
    for prefetch in PREFETCHES {
        workers.push(Worker::start(broker, prefetch, &queues).await?);
    }
    let mut states = [State::Queued { redelivered: false }; QUEUES * MESSAGES_PER_QUEUE];
    for (first, queue) in queues.iter().enumerate() {
        publisher.fill(queue, (first..states.len()).step_by(QUEUES)).await?;
    }

    while states.iter().any(|state| *state != State::Ended) {
        let worker = poll_fn(|context| {
            workers.iter_mut().for_each(|worker| worker.take_arrivals(&mut states, context));
            let holders = (0..workers.len()).filter(|&worker| !workers[worker].held.is_empty());
            holders.choose(&mut rng).map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        workers[worker].settle_some(&mut states, &mut rng).await?;
        if rng.random_bool(0.3) {
            // A round trip lets the broker fill the window, so that a delivery too many would be seen.
            workers[worker].client.ready_count(queues.choose(&mut rng).unwrap()).await?;
        }
    }

    // Closing puts back whatever the broker still takes to be unacknowledged.
    for worker in &workers {
        worker.client.channel.close(200, "done".into()).await?;
        assert!(worker.deliveries > 0, "the worker with {:?} was starved", worker.prefetch);
    }
    for queue in &queues {
        assert_eq!(publisher.ready_count(queue).await?, 0, "{queue}");
    }
    Ok(())
}

/// Where a message is. Its body is its index among the states.
#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Queued { redelivered: bool },
    Held,
    Ended,
}

/// 0 is no limit.
#[derive(Debug, Clone, Copy)]
struct Prefetch {
    per_consumer: u16,
    global: u16,
}

/// A channel with a consumer on every queue.
struct Worker {
    client: Client,
    prefetch: Prefetch,
    consumers: Vec<Consumer>,
    /// By delivery tag.
    held: BTreeMap<u64, Held>,
    deliveries: usize,
}

struct Held {
    message: usize,
    consumer: usize,
}

impl Worker {
    async fn start(broker: SocketAddr, prefetch: Prefetch, queues: &[String]) -> Result<Self> {
        let client = Client::connect(broker).await?;
        // In this order, because setting the consumers' limit lifts the global one.
        client.set_prefetch(prefetch.per_consumer).await?;
        client.channel.basic_qos(prefetch.global, BasicQosOptions { global: true }).await?;
        let mut consumers = Vec::new();
        for queue in queues {
            consumers.push(client.consume(queue).await?);
        }
        Ok(Self { client, prefetch, consumers, held: BTreeMap::new(), deliveries: 0 })
    }

    /// Ends only after a pass that finds nothing. Each consumer has its own stream, so an earlier pass may
    /// have missed a lower tag, which `multiple` would settle unseen.
    fn take_arrivals(&mut self, states: &mut [State], context: &mut Context<'_>) {
        while let Some((consumer, delivery)) = self.consumers.iter_mut().enumerate().find_map(|(index, consumer)| {
            let Poll::Ready(delivery) = consumer.poll_next(context) else { return None };
            Some((index, delivery.expect("no consumer is cancelled").unwrap()))
        }) {
            let message: usize = text(&delivery).parse().unwrap();
            assert_eq!(message % QUEUES, consumer, "message {message} came from the wrong queue");
            assert_eq!(states[message], State::Queued { redelivered: delivery.redelivered }, "message {message}");
            states[message] = State::Held;
            self.held.insert(delivery.delivery_tag, Held { message, consumer });
            self.deliveries += 1;
            self.assert_within_prefetch(consumer);
        }
    }

    fn assert_within_prefetch(&self, consumer: usize) {
        let own = self.held.values().filter(|held| held.consumer == consumer).count();
        for (count, limit) in [(own, self.prefetch.per_consumer), (self.held.len(), self.prefetch.global)] {
            assert!(limit == 0 || count <= limit.into(), "{count} unacknowledged with {:?}", self.prefetch);
        }
    }

    async fn settle_some(&mut self, states: &mut [State], rng: &mut StdRng) -> Result<()> {
        let tag = *self.held.keys().choose(rng).expect("the worker holds a message");
        let (multiple, requeue) = (rng.random_bool(0.2), rng.random_bool(0.7));
        let channel = &self.client.channel;
        let is_ack = rng.random_bool(0.5);
        if is_ack {
            channel.basic_ack(tag, BasicAckOptions { multiple }).await?;
        } else if multiple || rng.random() {
            channel.basic_nack(tag, BasicNackOptions { multiple, requeue }).await?;
        } else {
            channel.basic_reject(tag, BasicRejectOptions { requeue }).await?;
        }

        let first_tag = if multiple { 0 } else { tag };
        for (_, held) in self.held.extract_if(first_tag..=tag, |_, _| true) {
            states[held.message] = if requeue && !is_ack { State::Queued { redelivered: true } } else { State::Ended };
        }
        Ok(())
    }
}
