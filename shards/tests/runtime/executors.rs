//! Starting and pinning.

use std::sync::mpsc;

use shardmq_shards::{Driver, Mesh, Shards, StartError, allowed_cpus};

use crate::{TIMEOUT, next_batch, run_shards, sandbox::refusing};

on_each_driver!(
    tasks_are_pinned_to_the_cpus_in_a_cycle,
    more_executors_than_cpus_all_make_progress,
    no_task_begins_when_one_executor_cannot_start,
    tasks_run_unpinned_where_pinning_is_forbidden,
);

fn tasks_are_pinned_to_the_cpus_in_a_cycle(driver: Driver) {
    let cpus = allowed_cpus().unwrap();
    let shard_count = (cpus.len() + 1).min(9);
    let masks = run_shards(driver, (0..shard_count).map(|_| async |_| allowed_cpus().unwrap()));
    assert_eq!(masks, Vec::from_iter(cpus.iter().cycle().take(shard_count).map(|&cpu| vec![cpu])));
}

fn more_executors_than_cpus_all_make_progress(driver: Driver) {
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
    let shards = Shards::start(&allowed_cpus().unwrap()[..1], Some(driver), tasks).unwrap();
    mesh.send(0, 0);

    for hops in 0..SHARDS * LAPS {
        assert_eq!(reports.recv_timeout(TIMEOUT), Ok((hops % SHARDS, hops)));
    }
    shards.join();
}

fn no_task_begins_when_one_executor_cannot_start(driver: Driver) {
    const MISSING_CPU: usize = 1_000_000;
    let (report, begun) = mpsc::channel();
    let tasks = [report.clone(), report].map(|report| async move |_| report.send(()).unwrap_or_default());

    let started = Shards::start(&[allowed_cpus().unwrap()[0], MISSING_CPU], Some(driver), tasks);

    assert!(matches!(started, Err(StartError::Executor { shard: 1, cpu: MISSING_CPU, .. })));
    assert_eq!(begun.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}

fn tasks_run_unpinned_where_pinning_is_forbidden(driver: Driver) {
    let cpus = allowed_cpus().unwrap();
    for errno in [libc::EPERM, libc::ENOSYS] {
        let (report, masks) = mpsc::channel();
        let task = async move |_| report.send(allowed_cpus().unwrap()).unwrap_or_default();
        let shards =
            refusing(&[libc::SYS_sched_setaffinity], errno, || Shards::start(&cpus, Some(driver), [task])).unwrap();
        assert_eq!((shards.is_pinned(), masks.recv_timeout(TIMEOUT).as_ref()), (false, Ok(&cpus)));
        shards.join();
    }
}
