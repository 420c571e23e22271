//! Matching a routing key. Each key matches one binding, so only the size of the trie varies.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use shardmq::internals::{amqp::ShortStr, routing::TopicTrie};

/// Enough that a large trie is not served from a few hot cache lines.
const KEYS: usize = 10_000;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("topic");
    group.throughput(Throughput::Elements(KEYS as u64));
    for bindings in [10, 1_000, 100_000] {
        // Criterion calls the closure for every sample, and not at all when it is filtered out.
        let mut prepared = None;
        group.bench_function(BenchmarkId::new("match", bindings), |bencher| {
            let (trie, keys) = prepared.get_or_insert_with(|| (trie_of(bindings), random_keys(bindings)));
            bencher.iter(|| {
                let mut matches = 0;
                for key in &*keys {
                    let key = ShortStr::new(black_box(key.as_bytes())).unwrap();
                    trie.route(key, &mut |targets| matches += targets.iter().count());
                }
                assert_eq!(matches, KEYS);
            });
        });
    }
}

/// Exact patterns, and patterns with each wildcard, in equal parts.
fn trie_of(bindings: u32) -> TopicTrie<u32> {
    let mut trie = TopicTrie::default();
    for device in 0..bindings {
        let site = site_of(device);
        let pattern = match device % 4 {
            0 => format!("site{site}.device{device}.power.high"),
            1 => format!("site{site}.device{device}.*.high"),
            2 => format!("site{site}.device{device}.#"),
            _ => format!("*.device{device}.#.high"),
        };
        trie.bind(ShortStr::truncated(&pattern), &device);
    }
    trie
}

fn random_keys(bindings: u32) -> Vec<String> {
    let mut rng = StdRng::seed_from_u64(0);
    let devices = (0..KEYS).map(|_| rng.random_range(0..bindings));
    devices.map(|device| format!("site{}.device{device}.power.high", site_of(device))).collect()
}

fn site_of(device: u32) -> u32 {
    device / 100
}
