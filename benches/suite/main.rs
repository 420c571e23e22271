//! Benchmarks, from the codec up to a whole broker. `cargo bench --bench suite -- topic` runs one group.

mod client;
mod sample;

mod broker;
mod frames;
mod hop;
mod queue;
mod store;
mod topic;

/// As in the binary: much of a message's cost is its allocation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

criterion::criterion_group!(suite, frames::bench, topic::bench, queue::bench, store::bench, hop::bench, broker::bench);
criterion::criterion_main!(suite);
