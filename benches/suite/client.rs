//! The CPU time that a message costs this crate's client, beside `lapin`.
//!
//! The broker is another process, so its CPU time is not counted. Throughput is in messages per CPU-second.

use std::{cell::LazyCell, hint::black_box, time::Duration};

use criterion::{Criterion, SamplingMode, Throughput};
use futures_lite::{StreamExt, future::poll_once};
use shardmq::client::{Channel, Connection, Message, Queue};
use tokio::runtime::{Builder, Runtime};

use crate::{
    cpu_time::CpuTime,
    sample::{KIBIBYTE_BODY, SMALL_BODY},
    support::Broker,
};

const QUEUE: &str = "bench";
const BURST: usize = 10_000;
const PREFETCH: u16 = 1_000;
/// How many of lapin's calls are started before any is awaited. It divides [`BURST`], and is below [`PREFETCH`].
const PIPELINE: usize = 250;

#[derive(Clone, Copy)]
enum Library {
    Shardmq,
    /// Awaits each publish and ack, as lapin's examples do.
    Lapin,
    /// Each of lapin's calls waits for its I/O thread, so it is cheaper to have many under way.
    LapinPipelined,
}

#[derive(Clone, Copy)]
enum Work {
    Publish,
    /// Acknowledges each delivery by itself.
    Consume,
}

struct Rig {
    ours: Channel,
    theirs: lapin::Channel,
    _their_connection: lapin::Connection,
    _broker: Broker,
}

pub fn bench(criterion: &mut Criterion<CpuTime>) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    // A run that filters these benchmarks out starts no broker.
    let rig = LazyCell::new(|| runtime.block_on(Rig::start()));
    for (work_name, work) in [("publish", Work::Publish), ("consume", Work::Consume)] {
        for (size, body) in [("small", SMALL_BODY), ("1k", KIBIBYTE_BODY)] {
            let mut group = criterion.benchmark_group(format!("client/{work_name}/{size}"));
            group.throughput(Throughput::Elements(BURST as u64)).sampling_mode(SamplingMode::Flat).sample_size(10);
            for (name, library) in
                [("shardmq", Library::Shardmq), ("lapin", Library::Lapin), ("lapin-pipelined", Library::LapinPipelined)]
            {
                group.bench_function(name, |bencher| {
                    bencher.iter_custom(|bursts| (0..bursts).map(|_| rig.burst(&runtime, work, library, body)).sum());
                });
            }
        }
    }
}

impl Rig {
    async fn start() -> Self {
        let broker = Broker::start(1, &[]);
        let url = format!("amqp://guest:guest@{}/%2F", broker.address());

        let ours = Connection::open(&url).await.unwrap().channel().await.unwrap();
        ours.declare_queue(Queue::transient(QUEUE)).await.unwrap();
        ours.set_prefetch(PREFETCH).await.unwrap();

        let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
        let theirs = connection.create_channel().await.unwrap();
        theirs.basic_qos(PREFETCH, Default::default()).await.unwrap();
        Self { ours, theirs, _their_connection: connection, _broker: broker }
    }

    /// Filling the queue beforehand and emptying it afterwards are not measured.
    fn burst(&self, runtime: &Runtime, work: Work, library: Library, body: &[u8]) -> Duration {
        runtime.block_on(async {
            let (spent, expected) = match work {
                Work::Publish => (CpuTime::of(self.publish(library, body)).await, BURST),
                Work::Consume => {
                    self.publish(Library::Shardmq, body).await;
                    (CpuTime::of(self.consume(library)).await, 0)
                }
            };
            assert_eq!(self.ours.purge_queue(QUEUE).await.unwrap() as usize, expected);
            spent
        })
    }

    /// Ends with a round trip, so that all the writing is counted.
    async fn publish(&self, library: Library, body: &[u8]) {
        let publish_with_lapin = async || {
            let (options, properties) = Default::default();
            self.theirs.basic_publish("".into(), QUEUE.into(), options, body, properties).await.unwrap();
        };
        if let Library::Shardmq = library {
            for _ in 0..BURST {
                self.ours.publish(Message::to_queue(QUEUE, body)).await.unwrap();
            }
            self.ours.inspect_queue(QUEUE).await.unwrap();
        } else {
            drive_lapin(library, async || publish_with_lapin()).await;
            self.theirs.queue_declare(QUEUE.into(), Default::default(), Default::default()).await.unwrap();
        }
    }

    /// The cancel at the end is a round trip too.
    async fn consume(&self, library: Library) {
        if let Library::Shardmq = library {
            let mut consumer = self.ours.consume(QUEUE).await.unwrap();
            for _ in 0..BURST {
                let delivery = consumer.next().await.unwrap().unwrap();
                black_box(delivery.body());
                delivery.ack().unwrap();
            }
            consumer.cancel().await.unwrap();
        } else {
            let (options, arguments) = Default::default();
            let mut consumer = self.theirs.basic_consume(QUEUE.into(), "".into(), options, arguments).await.unwrap();
            #[allow(clippy::async_yields_async, reason = "the driver decides when to await the ack")]
            drive_lapin(library, async || {
                let delivery = consumer.next().await.unwrap().unwrap();
                black_box(&delivery.data);
                async move { assert!(delivery.ack(Default::default()).await.unwrap()) }
            })
            .await;
            self.theirs.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        }
    }
}

/// Makes a burst of the calls that `next_call` gives.
async fn drive_lapin<Call: Future<Output = ()>>(library: Library, mut next_call: impl AsyncFnMut() -> Call) {
    let mut under_way = Vec::with_capacity(PIPELINE);
    for _ in 0..BURST / PIPELINE {
        for _ in 0..PIPELINE {
            let call = next_call().await;
            if let Library::LapinPipelined = library {
                let mut call = Box::pin(call);
                if poll_once(&mut call).await.is_none() {
                    under_way.push(call);
                }
            } else {
                call.await;
            }
        }
        // They finish in order, so waiting for the last one first takes a single wake-up.
        while let Some(call) = under_way.pop() {
            call.await;
        }
    }
}
