//! Kills the real process at random moments under confirmed load, and starts it with another shard count.
//!
//! `CRASH_KILLS` and `CRASH_SEED` lengthen and vary the run. The seed fixes every choice that the test makes,
//! but not how far the broker has got when it is killed.

mod ledger;
mod load;

use std::{env, fs, rc::Rc, time::Duration};

use anyhow::Result;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    runtime::LocalRuntime,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::support::{Broker, PATIENCE, client::Client};
use load::Stream;

const STREAMS: usize = 12;
const SHARDS_MAX: u16 = 6;
const LIFETIME_MAX: Duration = Duration::from_millis(800);
/// About as long as recovery takes in a debug build.
const INTERRUPTED_START_MAX: Duration = Duration::from_millis(400);
/// For the clients to read what the broker sent before it died. Missing some only makes the checks weaker.
const LAST_WORDS: Duration = Duration::from_millis(500);

#[test]
fn confirmed_messages_survive_kills_in_order() -> Result<()> {
    let (kills, seed) = (setting("CRASH_KILLS", 8), setting("CRASH_SEED", 1));
    println!("CRASH_KILLS={kills} CRASH_SEED={seed}");
    let run = run(kills, StdRng::seed_from_u64(seed));
    LocalRuntime::new()?.block_on(async { timeout(PATIENCE + 10 * LIFETIME_MAX * kills as u32, run).await? })
}

async fn run(kills: u64, mut random: StdRng) -> Result<()> {
    let streams: Vec<_> = (0..STREAMS).map(|number| Rc::new(Stream::new(number))).collect();
    let mut shards = 1;
    let mut broker = Broker::start(shards, &["--memory-limit", "16MiB"]);
    let client = Client::connect(broker.address()).await?;
    for stream in &streams {
        stream.declare(&client.channel).await?;
    }

    let (mut kills_with_segments, mut interrupted_starts) = (0, 0);
    for _ in 0..kills {
        kill_under_load(&mut broker, &streams, &mut random).await?;
        kills_with_segments += u64::from(fs::read_dir(broker.data_dir().join("segments"))?.next().is_some());
        if random.random_ratio(1, 3) {
            let lifetime = random.random_range(Duration::ZERO..INTERRUPTED_START_MAX);
            broker.interrupt_a_start(random.random_range(1..=SHARDS_MAX), lifetime);
            interrupted_starts += 1;
        }
        shards = (shards - 1 + random.random_range(1..SHARDS_MAX)) % SHARDS_MAX + 1;
        broker.restart(shards);
    }

    let mut counts = ledger::Counts::default();
    let client = Client::connect(broker.address()).await?;
    for queue in streams.iter().flat_map(|stream| &stream.queues) {
        queue.drain(&client).await?;
        queue.ledger.borrow().add_to(&mut counts);
    }
    println!("{kills} kills under load, {kills_with_segments} with segments; {interrupted_starts} during start-up");
    println!("{counts:?}");
    assert!(counts.confirmed > 0 && counts.seen_again > 0 && kills_with_segments > 0, "the load was too light to tell");
    Ok(())
}

/// Publishes to every stream and consumes from some queues, so that the others build a backlog.
async fn kill_under_load(broker: &mut Broker, streams: &[Rc<Stream>], random: &mut StdRng) -> Result<()> {
    let (mut tasks, mut connections) = (JoinSet::new(), Vec::new());
    for streams in streams.chunks(STREAMS / 3) {
        let publishers = Client::connect(broker.address()).await?.connection;
        let consumers = Client::connect(broker.address()).await?.connection;
        for stream in streams {
            tasks.spawn_local(stream.clone().publish(publishers.create_channel().await?));
            for queue in &stream.queues {
                if random.random_ratio(1, 2) {
                    tasks.spawn_local(queue.clone().consume(consumers.create_channel().await?, random.random()));
                }
            }
        }
        connections.extend([publishers, consumers]);
    }

    sleep(random.random_range(Duration::ZERO..LIFETIME_MAX)).await;
    assert!(broker.is_running(), "the broker died by itself");
    if let Some(outcome) = tasks.try_join_next() {
        panic!("a client ended before the kill: {outcome:?}");
    }
    broker.kill();

    while let Ok(Some(outcome)) = timeout(LAST_WORDS, tasks.join_next()).await {
        // Each client ends with the loss of its connection, unless a check has failed.
        let _lost_connection = outcome?;
    }
    tasks.shutdown().await;
    Ok(())
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}
