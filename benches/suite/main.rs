//! Benchmarks, from the codec up to a whole broker. `cargo bench --bench suite -- topic` runs one group.

#[path = "../../tests/support/mod.rs"]
mod support;

mod cpu_time;
mod raw_client;
mod sample;

mod broker;
mod client;
mod frames;
mod hop;
mod queue;
mod store;
mod topic;

/// As in the binary: much of a message's cost is its allocation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

criterion::criterion_group!(suite, frames::bench, topic::bench, queue::bench, store::bench, hop::bench, broker::bench);
criterion::criterion_group! {
    name = by_cpu_time;
    config = criterion::Criterion::default().with_measurement(cpu_time::CpuTime);
    targets = client::bench
}
criterion::criterion_main!(suite, by_cpu_time);
