//! A whole broker in this process: bursts from one publisher, over several queues, to one consumer.
//!
//! The client's thread competes with the shards unless the machine has a CPU to spare.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use shardmq::internals::{
    amqp::{
        FrameKind, ShortStr,
        method::{BasicAck, BasicConsume, BasicQos, ConfirmSelect, QueueDeclare},
    },
    protocol::amqp091::Settings,
    server::{Config, Listen, Server},
};

use crate::{
    raw_client::Client,
    sample::{self, CHANNEL, KIBIBYTE_BODY, SMALL_BODY},
};

/// Enough for every shard to own some.
const QUEUES: usize = 16;
const BURST: u64 = 10_000;
const PREFETCH: u16 = 200;
/// Divides [`BURST`], and is below [`PREFETCH`] so that deliveries never stop.
const ACK_EVERY: u64 = 100;

const WORKLOADS: [Workload; 3] = [
    Workload { name: "small", body: SMALL_BODY, acknowledged: false },
    Workload { name: "1k", body: KIBIBYTE_BODY, acknowledged: false },
    Workload { name: "small_acknowledged", body: SMALL_BODY, acknowledged: true },
];

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    body: &'static [u8],
    /// With publisher confirms, prefetch and manual acks.
    acknowledged: bool,
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("broker");
    group.throughput(Throughput::Elements(BURST)).sampling_mode(SamplingMode::Flat);
    for workload in WORKLOADS {
        for shards in [1, 2] {
            // Criterion calls the closure for every sample, and not at all when it is filtered out.
            let (folder, mut running) = (tempfile::tempdir().unwrap(), None);
            group.bench_function(BenchmarkId::new(workload.name, format!("shards_{shards}")), |bencher| {
                let folder = folder.path();
                let (_, traffic) = running.get_or_insert_with(|| {
                    let server = Server::start(&config(shards, folder), || {}).unwrap();
                    let traffic = Traffic::new(server.addresses("amqp").next().unwrap(), workload);
                    (server, traffic)
                });
                bencher.iter(|| traffic.pass_burst());
            });
            if let Some((server, traffic)) = running {
                // Left open, the clients would make the broker wait for an answer to its close.
                drop(traffic);
                server.stop(Duration::ZERO).unwrap();
            }
        }
    }
}

fn config(shards: u16, data_dir: &std::path::Path) -> Config {
    Config {
        listen: vec![Listen { address: (Ipv4Addr::LOCALHOST, 0).into(), optional: false, tls: false }],
        http: Vec::new(),
        shards: NonZeroU16::new(shards).unwrap(),
        cpus: shardmq_shards::usable_cpus().unwrap(),
        driver: None,
        connections: Settings::default(),
        tls: None,
        definitions: None,
        default_user: None,
        default_vhost: None,
        proxies: Default::default(),
        data_dir: data_dir.into(),
        sync: Default::default(),
        memory_limit: 1 << 30,
        disk_free_min: 0,
        cluster: None,
    }
}

struct Traffic {
    publisher: Client,
    consumer: Client,
    acknowledged: bool,
    encoded_burst: Vec<u8>,
    /// Also the last delivery tag, and between bursts the last publish's number.
    delivered: u64,
}

impl Traffic {
    fn new(broker: SocketAddr, Workload { body, acknowledged, .. }: Workload) -> Self {
        let (mut publisher, mut consumer) = (Client::connect(broker), Client::connect(broker));
        if acknowledged {
            publisher.call(ConfirmSelect::default());
            consumer.call(BasicQos { prefetch_count: PREFETCH, ..Default::default() });
        }
        let queues: Vec<_> = (0..QUEUES).map(|number| format!("jobs-{number}")).collect();
        for queue in queues.iter().map(|name| ShortStr::truncated(name)) {
            consumer.call(QueueDeclare { queue, ..Default::default() });
            consumer.call(BasicConsume { queue, no_ack: !acknowledged, ..Default::default() });
        }
        let mut encoded_burst = Vec::new();
        for queue in queues.iter().cycle().take(BURST as usize) {
            sample::encode_publish(queue, body, &mut encoded_burst);
        }
        Self { publisher, consumer, acknowledged, encoded_burst, delivered: 0 }
    }

    /// One thread can write and then read, because the queues hold what the consumer's socket does not.
    fn pass_burst(&mut self) {
        self.publisher.write(&self.encoded_burst);
        for _ in 0..BURST {
            self.consumer.read_until(|frame| frame.kind == FrameKind::Body);
            self.delivered += 1;
            if self.acknowledged && self.delivered.is_multiple_of(ACK_EVERY) {
                self.consumer.send(CHANNEL, BasicAck { delivery_tag: self.delivered, multiple: true });
            }
        }
        if self.acknowledged {
            self.publisher.read_until(|frame| {
                BasicAck::decode(frame.payload).expect("only confirms come").unwrap().delivery_tag == self.delivered
            });
        }
    }
}
