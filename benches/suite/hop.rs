//! A batch's round trip between two real executors: pack, wake the other shard, unpack, and wake back.

use std::{
    hint::black_box,
    sync::mpsc,
    time::{Duration, Instant},
};

use criterion::{BenchmarkId, Criterion, Throughput};
use shardmq::internals::{
    mail::{Batch, ConfirmTo, Outbox},
    model::{QueueAddress, QueueKind},
};
use shardmq_shards::{Inbox, Mesh, Reactor, Shards, usable_cpus};

use crate::sample::{self, SMALL_BODY};

const SENDER: u16 = 0;
const RECEIVER: u16 = 1;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("hop");
    for batch_size in [1, 16, 256] {
        group.throughput(Throughput::Elements(batch_size));
        group.bench_function(BenchmarkId::new("round_trip", batch_size), |bencher| {
            bencher.iter_custom(|trips| time_trips(trips, batch_size));
        });
    }
}

/// The sender keeps the time, so that starting the executors is not counted.
fn time_trips(trips: u64, batch_size: u64) -> Duration {
    let (mesh, inboxes) = Mesh::new(2);
    let (report, elapsed) = mpsc::channel();
    let tasks = inboxes.into_iter().zip([SENDER, RECEIVER]).map(|(inbox, id)| {
        let (mesh, report) = (mesh.clone(), report.clone());
        async move |reactor| {
            let shard = Shard { reactor, inbox, mesh };
            match id {
                SENDER => report.send(shard.send(trips, batch_size).await).unwrap(),
                _ => shard.receive(trips).await,
            }
        }
    });
    Shards::start(&usable_cpus().unwrap(), None, tasks).unwrap().join();
    elapsed.recv().unwrap()
}

struct Shard {
    reactor: Reactor,
    inbox: Inbox<Box<Batch>>,
    mesh: Mesh<Box<Batch>>,
}

impl Shard {
    async fn send(mut self, trips: u64, batch_size: u64) -> Duration {
        let mut outbox = Outbox::new(SENDER, self.mesh.shard_count());
        let (parts, queue) = (sample::parts(SMALL_BODY), QueueAddress::new(RECEIVER, 1, QueueKind::Transient));
        let start = Instant::now();
        for _ in 0..trips {
            (0..batch_size).for_each(|_| outbox.publish(&parts, &[queue], ConfirmTo::Unconfirmed));
            outbox.take_batches().for_each(|(shard, batch)| self.mesh.send(shard.into(), batch));
            outbox.recycle(self.next_batch().await);
        }
        start.elapsed()
    }

    async fn receive(mut self, trips: u64) {
        for _ in 0..trips {
            let mut batch = self.next_batch().await;
            batch.published.take().for_each(|message| drop(black_box(message)));
            self.mesh.send(SENDER.into(), batch);
        }
    }

    async fn next_batch(&mut self) -> Box<Batch> {
        loop {
            if let Some(batch) = self.inbox.take() {
                return batch;
            }
            self.reactor.wait(&mut self.inbox, None).await;
        }
    }
}
