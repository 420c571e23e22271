//! The codec's share of a message: parsing its publish and encoding its delivery, three frames each.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use shardmq::internals::amqp::{
    ContentHeader, Frame, FrameKind, Outgoing, Properties, ShortStr,
    method::{BasicDeliver, BasicPublish},
};

use crate::sample::{self, CHANNEL, FRAME_MAX, KIBIBYTE_BODY, SMALL_BODY};

const MESSAGES: u64 = 100;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("frames");
    group.throughput(Throughput::Elements(MESSAGES));
    for body in [SMALL_BODY, KIBIBYTE_BODY] {
        group.bench_function(BenchmarkId::new("parse", body.len()), |bencher| {
            let mut input = Vec::new();
            (0..MESSAGES).for_each(|_| sample::encode_publish("jobs", body, &mut input));
            bencher.iter(|| assert_eq!(parse_publishes(black_box(&input)), MESSAGES));
        });
        group.bench_function(BenchmarkId::new("encode", body.len()), |bencher| {
            let mut output = Vec::new();
            bencher.iter(|| {
                output.clear();
                encode_deliveries(black_box(body), &mut output);
                black_box(&output);
            });
        });
    }
}

fn parse_publishes(mut input: &[u8]) -> u64 {
    let mut messages = 0;
    while let Some(frame) = Frame::take(&mut input, FRAME_MAX).unwrap() {
        match frame.kind {
            FrameKind::Method => {
                black_box(BasicPublish::decode(frame.payload).unwrap().unwrap());
            }
            FrameKind::Header => {
                black_box(Properties::decode(ContentHeader::decode(frame.payload).unwrap().properties).unwrap());
            }
            FrameKind::Body => messages += 1,
            FrameKind::Heartbeat => {}
        }
    }
    messages
}

fn encode_deliveries(body: &[u8], out: &mut Vec<u8>) {
    let (consumer_tag, routing_key) = black_box((ShortStr::truncated("worker-1"), ShortStr::truncated("jobs")));
    for delivery_tag in 1..=MESSAGES {
        BasicDeliver { consumer_tag, delivery_tag, routing_key, ..Default::default() }.encode(CHANNEL, out);
        sample::encode_content(body, out);
    }
}
