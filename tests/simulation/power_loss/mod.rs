//! Runs the real queues and store on a simulated disk that loses power, fills up and fails.
//!
//! `POWER_LOSS_SEEDS` says how many histories to try, from `POWER_LOSS_FIRST_SEED` on. A failure prints its seed.

mod audit;
mod broker;
mod client;
mod damage;
mod message;
mod model;
mod simulation;
mod workload;

use std::{env, panic};

use self::simulation::Simulation;
use crate::{coverage::Coverage, disk::IgnoredSync};

const SEEDS: u64 = 60;
const RUNS_PER_SEED: usize = 8;

#[test]
fn promises_hold_through_power_cuts_kills_and_disk_faults() {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, count) = (setting("POWER_LOSS_FIRST_SEED").unwrap_or(0), setting("POWER_LOSS_SEEDS").unwrap_or(SEEDS));
    let mut coverage = Coverage::default();
    (first..first + count).for_each(|seed| coverage.add(simulate(seed, None)));
    println!("{coverage:#?}");
    let work = ["checkpoint", "segment write", "load", "sparse rewrite", "removal"];
    let faults = ["power cut", "kill", "clean stop", "torn tail", "failed journal write", "failed job"];
    let halts = ["recovery", "a checkpoint", "a journal write", "a segment write", "a sparse rewrite"];
    for what in work.into_iter().chain(faults).map(String::from).chain(halts.map(|it| format!("halt in {it}"))) {
        assert!(count < SEEDS || coverage.of(&what) > 0, "no {what} happened");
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
    assert!((0..SEEDS).any(|seed| panic::catch_unwind(|| simulate(seed, Some(sync))).is_err()));
}

fn simulate(seed: u64, ignored: Option<IgnoredSync>) -> Coverage {
    let mut simulation = Simulation::new(seed, ignored);
    (0..RUNS_PER_SEED).for_each(|_| simulation.run_with_faults());
    simulation.drain();
    std::mem::take(&mut simulation.coverage)
}
