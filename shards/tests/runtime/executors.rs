//! Starting and pinning.

use std::sync::mpsc;

use shardmq_shards::{Mesh, Shards, StartError, allowed_cpus};

use crate::{TIMEOUT, next_batch, run_shards};

#[test]
fn tasks_are_pinned_to_the_cpus_in_a_cycle() {
    let cpus = allowed_cpus().unwrap();
    let shard_count = (cpus.len() + 1).min(9);
    let masks = run_shards((0..shard_count).map(|_| async |_| allowed_cpus().unwrap()));
    assert_eq!(masks, Vec::from_iter(cpus.iter().cycle().take(shard_count).map(|&cpu| vec![cpu])));
}

#[test]
fn more_executors_than_cpus_all_make_progress() {
    const SHARDS: usize = 6;
    const LAPS: usize = 50;
    let (mesh, inboxes) = Mesh::new(SHARDS);
    let (report, reports) = mpsc::channel();
    // A counter goes round a ring of shards that share one CPU, so each needs all the others to run.
    let tasks = inboxes.into_iter().enumerate().map(|(shard, mut inbox)| {
        let (mesh, report) = (mesh.clone(), report.clone());
        async move |mut reactor| {
            for _ in 0..LAPS {
                let hops: usize = next_batch(&mut reactor, &mut inbox).await;
                let _ = report.send((shard, hops));
                mesh.send((shard + 1) % SHARDS, hops + 1);
            }
        }
    });
    let shards = Shards::start(&allowed_cpus().unwrap()[..1], None, tasks).unwrap();
    mesh.send(0, 0);

    for hops in 0..SHARDS * LAPS {
        assert_eq!(reports.recv_timeout(TIMEOUT), Ok((hops % SHARDS, hops)));
    }
    shards.join();
}

#[test]
fn no_task_begins_when_one_executor_cannot_start() {
    const MISSING_CPU: usize = 1_000_000;
    let (report, begun) = mpsc::channel();
    let tasks = [report.clone(), report].map(|report| async move |_| report.send(()).unwrap_or_default());

    let started = Shards::start(&[allowed_cpus().unwrap()[0], MISSING_CPU], None, tasks);

    assert!(matches!(started, Err(StartError::Executor { shard: 1, cpu: MISSING_CPU, .. })));
    assert_eq!(begun.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}
