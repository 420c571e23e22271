//! The real binary, driven over sockets by `lapin`, a client that shares no code with it.

mod content;
mod dispatch;
mod errors;
mod publishing;
mod routing;
mod settlement;

use crate::support::{Broker, PATIENCE};

/// Runs `case` against a fresh broker with one shard, and then one with four, where most mail crosses shards.
fn at_each_shard_count(case: impl AsyncFn(&mut Broker) -> anyhow::Result<()>) {
    for shards in [1, 4] {
        eprintln!("with --shards {shards}");
        let mut broker = Broker::start(shards, &[]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let outcome = runtime.block_on(async { tokio::time::timeout(PATIENCE, case(&mut broker)).await });
        outcome.expect("the case waits for something that never comes").unwrap();
        assert!(broker.is_running(), "the broker died");
    }
}
