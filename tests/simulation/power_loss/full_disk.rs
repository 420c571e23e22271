//! The same runs on a volume that is full for most of the time, so that power is lost while the reserve is in use.

use std::{io::ErrorKind, sync::Arc};

use shardmq::internals::store::{Disk, Job, JournalSeries, ReserveSize, StoreError};

use super::{RUNS_PER_SEED, simulation::Simulation};
use crate::{
    coverage::Coverage,
    disk::{SimulatedDisk, Volume},
    run_seeds, simulate,
};

const SEEDS: u64 = 24;
/// The default seeds must go on reaching each of these.
const HARD_CASES: [&str; 5] = [
    "checkpoint on a full disk",
    "copies refused",
    "halt in a spare",
    "messages waited for space",
    "rewrite on a full disk",
];

#[test]
fn store_survives_a_full_disk_and_frees_it() {
    run_seeds(SEEDS, &HARD_CASES, |seed| play(seed, true));
}

/// These have found faults with moves whose copies wait for space: a window that was restored too soon, an original
/// that outlasted a purge or a checkpoint, and a late publish that passed them.
#[test]
fn moves_that_wait_for_space_survive_a_crash() {
    for seed in [333, 383, 597, 985, 1603, 1787, 1953] {
        simulate(|| play(seed, true)).unwrap();
    }
}

#[test]
fn work_on_chosen_messages_survives_a_full_disk() {
    run_seeds(SEEDS, &["deletion by id", "messages waited for space", "move by id"], |seed| {
        play_runs(Simulation::with_operator(seed), seed, true)
    });
}

#[test]
fn fails_without_a_reserve() {
    let is_caught = |seed| simulate(|| play(seed, false)).is_err_and(|cause| cause.contains("purge gets no answer"));
    assert!((0..SEEDS).any(is_caught));
}

#[test]
fn replaced_journal_repays_a_loan_from_the_reserve() {
    let (disk, series) = (SimulatedDisk::new(0, None), JournalSeries { incarnation: 1, shard: 0 });
    let size = ReserveSize::new(1, 0);
    disk.reserve().open(&disk, size);
    disk.create("journal/0000000000000001-0-00000000-1.journal").unwrap().allocate(size.spare_size).unwrap();
    disk.set_volume(Volume::Contested);
    let count_attempts = || {
        let mut attempts = 0;
        let _: Result<(), _> = disk.reserve().borrow(&disk, || {
            attempts += 1;
            Err(StoreError::Io { path: String::new(), error: ErrorKind::StorageFull.into() })
        });
        attempts
    };
    assert_eq!([count_attempts(), count_attempts()], [2, 1]);
    Job::Retire { before_epoch: 1, inherited: Arc::default() }.run(&disk, series);
    assert_eq!(count_attempts(), 2);
}

fn play(seed: u64, has_reserve: bool) -> Coverage {
    play_runs(Simulation::new(seed, None), seed, has_reserve)
}

fn play_runs(mut simulation: Simulation, seed: u64, has_reserve: bool) -> Coverage {
    simulation.has_work_queues = seed % 2 == 1;
    simulation.disk.set_spare_size(if has_reserve { 32 << 10 } else { 0 });
    for _ in 0..RUNS_PER_SEED / 2 {
        simulation.run_with_faults();
    }
    simulation.purge_on_full_volume();
    simulation.drain();
    simulation.coverage
}
