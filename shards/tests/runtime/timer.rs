//! Tests deadlines. Nothing else ends these waits, so a timer that fails to fire is a hang.

use std::time::{Duration, Instant};

use shardmq_shards::{Driver, Inbox, Reactor};

use crate::run_shard;

const SOON: Duration = Duration::from_millis(20);
/// A wait may end early, but one that keeps doing so is a busy loop.
const WAITS_MAX: usize = 3;

on_each_driver!(
    timer_fires_for_one_deadline_after_another,
    earlier_deadline_replaces_a_later_one,
    passed_deadline_ends_the_wait,
);

fn timer_fires_for_one_deadline_after_another(driver: Driver) {
    let waits = run_shard(driver, async |mut reactor, mut inbox, _| {
        let mut waits = Vec::new();
        for _ in 0..3 {
            waits.push(count_waits(&mut reactor, &mut inbox, Instant::now() + SOON).await);
        }
        waits
    });
    assert!(waits.iter().all(|&count| count <= WAITS_MAX), "{waits:?}");
}

fn earlier_deadline_replaces_a_later_one(driver: Driver) {
    let waits = run_shard(driver, async |mut reactor, mut inbox, mesh| {
        mesh.send(0, ());
        reactor.wait(&mut inbox, Some(Instant::now() + Duration::from_secs(86_400))).await;
        inbox.take();
        count_waits(&mut reactor, &mut inbox, Instant::now() + SOON).await
    });
    assert!(waits <= WAITS_MAX, "{waits}");
}

fn passed_deadline_ends_the_wait(driver: Driver) {
    let waits = run_shard(driver, async |mut reactor, mut inbox, _| {
        count_waits(&mut reactor, &mut inbox, Instant::now()).await
    });
    assert_eq!(waits, 1);
}

async fn count_waits(reactor: &mut Reactor, inbox: &mut Inbox<()>, deadline: Instant) -> usize {
    let mut waits = 0;
    while waits == 0 || Instant::now() < deadline {
        reactor.wait(inbox, Some(deadline)).await;
        waits += 1;
    }
    waits
}
