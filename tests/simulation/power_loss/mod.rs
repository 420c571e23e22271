//! Runs the real queues and store, without connections, on a simulated disk that loses power, fills up and fails.
//!
//! Its client sends mail straight to the queues, so no answer races with another. That allows a stricter model than
//! the one for whole brokers: it knows the exact contents of each queue, and checks them after every restart.

mod audit;
mod broker;
mod client;
mod damage;
mod full_disk;
mod keys;
mod message;
mod model;
mod operator;
mod paging;
mod regressions;
mod simulation;
mod workload;

use self::simulation::Simulation;
use crate::{coverage::Coverage, disk::IgnoredSync, run_seeds, simulate};

const SEEDS: u64 = 60;
const OPERATOR_SEEDS: u64 = 30;
const RUNS_PER_SEED: usize = 8;
/// The default seeds must go on reaching each of these.
const HARD_CASES: [&str; 27] = [
    "checkpoint",
    "clean stop",
    "converted segment",
    "converted spill",
    "delayed delivery",
    "duplicate",
    "failed job",
    "failed journal write",
    "flush",
    "halt in a checkpoint",
    "halt in a journal write",
    "halt in a segment write",
    "halt in a sparse rewrite",
    "halt in recovery",
    "key that outlived a run",
    "kill",
    "load",
    "load of delayed messages",
    "merge",
    "no room for a key",
    "pack write",
    "power cut",
    "removal",
    "segment write",
    "sparse rewrite",
    "surplus retry",
    "torn tail",
];

#[test]
fn store_survives_power_cuts_kills_and_disk_faults() {
    run_seeds(SEEDS, &HARD_CASES, |seed| play(seed, None));
}

#[test]
fn work_on_chosen_messages_survives_power_cuts() {
    let hard_cases = [
        "chosen message on disk",
        "deletion by id",
        "id of an unacked message",
        "id that outlived a run",
        "move by id",
        "stale id",
    ];
    run_seeds(OPERATOR_SEEDS, &hard_cases, |seed| play_runs(Simulation::with_operator(seed), seed));
}

#[test]
fn conversion_survives_a_power_cut_at_any_step() {
    let mut coverage = Coverage::default();
    for (operations, seed) in (1..60).chain([u64::MAX; 6]).zip(0..) {
        let mut simulation = Simulation::new(seed, None);
        simulation.convert_and_cut_power(operations);
        simulation.drain();
        coverage.add(simulation.coverage);
    }
    for case in ["converted segment", "converted spill", "halt in a conversion", "finished conversion"] {
        assert!(coverage.of(case) > 0, "no run reached this: {case}");
    }
}

#[test]
fn fails_without_the_sync_of_journal_files() {
    assert_fails_without(IgnoredSync::FilesIn("journal"));
}

#[test]
fn fails_without_the_sync_of_segment_files() {
    assert_fails_without(IgnoredSync::FilesIn("segments"));
}

#[test]
fn fails_without_the_sync_of_the_journal_folder() {
    assert_fails_without(IgnoredSync::Folder("journal"));
}

#[test]
fn fails_without_the_sync_of_the_segments_folder() {
    assert_fails_without(IgnoredSync::Folder("segments"));
}

/// These seeds pass on an honest disk, so the missing sync is the cause.
fn assert_fails_without(sync: IgnoredSync) {
    assert!((0..SEEDS).any(|seed| simulate(|| play(seed, Some(sync))).is_err()));
}

fn play(seed: u64, ignored: Option<IgnoredSync>) -> Coverage {
    play_runs(Simulation::new(seed, ignored), seed)
}

fn play_runs(mut simulation: Simulation, seed: u64) -> Coverage {
    simulation.has_work_queues = seed % 2 == 1;
    for _ in 0..RUNS_PER_SEED {
        simulation.run_with_faults();
    }
    simulation.drain();
    simulation.coverage
}
