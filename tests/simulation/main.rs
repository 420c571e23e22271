//! Runs whole brokers in one thread, on a virtual clock and disk, and checks them against a model.
//!
//! A seed decides one [`History`]. `docs/testing.md` says what is checked, and how to run more seeds.

#[macro_use]
mod verdict;

mod clients;
mod cluster;
mod coverage;
mod disk;
mod extending;
mod file;
mod full_disk;
mod history;
mod log;
mod machine;
mod message;
mod model;
mod plant;
mod power_loss;
mod process;
mod redelivered;
mod regressions;
mod rest;
mod run;
mod script;
mod topology;
mod workload;

use std::{
    env, panic,
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use self::{coverage::Coverage, history::History, plant::Plant, verdict::Broken};

type Random = rand::rngs::Xoshiro256PlusPlus;

const SEEDS: u64 = 300;
const CLUSTER_SEEDS: u64 = 100;
const FAILURES_SHOWN_MAX: usize = 10;
/// The default seeds must go on reaching each of these.
const HARD_CASES: [&str; 39] = [
    "ack time-out",
    "beyond the window of a crash",
    "clean stop",
    "confirmed message that outlived a run",
    "connection moved",
    "dead letter",
    "delayed delivery",
    "delayed message that expired",
    "delayed message that outlived a run",
    "delivery from the delayed exchange",
    "direct reply",
    "duplicate",
    "extension",
    "failed catalog commit",
    "failed job",
    "failed journal write",
    "failed start",
    "group blocked at rest",
    "input paused",
    "kill",
    "late extension",
    "late settlement",
    "marked by a crash",
    "next of a group",
    "pack write",
    "power cut",
    "publisher blocked",
    "queue deleted",
    "redelivery",
    "redelivery in a group",
    "refused publish",
    "retry of a failure",
    "retry of a nack",
    "retry of any",
    "segment load",
    "segment load from a bookmark",
    "segment write",
    "shared segment",
    "transaction committed",
];

#[test]
fn promises_hold() {
    run_seeds(SEEDS, &HARD_CASES, |seed| History::play(seed, None));
}

#[test]
fn cluster_keeps_its_word() {
    run_seeds(CLUSTER_SEEDS, &cluster::HARD_CASES, |seed| cluster::play(seed, None));
}

fn run_seeds(usual_count: u64, hard_cases: &[&str], play: fn(u64) -> Coverage) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, count) =
        (setting("SIMULATION_FIRST_SEED").unwrap_or(0), setting("SIMULATION_SEEDS").unwrap_or(usual_count));
    let next = AtomicU64::new(first);
    let work = || {
        let (mut coverage, mut failed) = (Coverage::default(), Vec::new());
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < first + count
            && failed.len() < FAILURES_SHOWN_MAX
        {
            match simulate(|| play(seed)) {
                Ok(reached) => coverage.add(reached),
                Err(cause) => failed.push(format!("SIMULATION_FIRST_SEED={seed} SIMULATION_SEEDS=1: {cause}")),
            }
        }
        (coverage, failed)
    };
    let (mut coverage, mut failed) = (Coverage::default(), Vec::new());
    thread::scope(|scope| {
        let workers: Vec<_> = (0..thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        for (reached, failures) in workers.into_iter().map(|worker| worker.join().unwrap()) {
            coverage.add(reached);
            failed.extend(failures);
        }
    });
    println!("{coverage:#?}");
    assert!(failed.is_empty(), "to replay one, with SIMULATION_TRACE=1 for its steps:\n{}", failed.join("\n"));
    for case in hard_cases {
        assert!(count < usual_count || coverage.of(case) > 0, "no seed reached this: {case}");
    }
}

/// Each in a process of its own, since hash keys and addresses differ only between processes.
#[test]
fn seeds_give_the_same_trace_twice() {
    let trace = |test: &str, seed: u64| {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", test, "--nocapture"])
            .env("SIMULATION_FIRST_SEED", seed.to_string())
            .envs([("SIMULATION_SEEDS", "1"), ("SIMULATION_TRACE", "1")])
            .output()
            .unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    for (test, seed) in
        ["promises_hold", "cluster_keeps_its_word"].into_iter().flat_map(|test| (0..8).map(move |it| (test, it)))
    {
        let (first, second) = (trace(test, seed), trace(test, seed));
        assert!(first.contains("ConnectionStart"), "seed {seed} left no trace");
        assert_eq!(first.lines().zip(second.lines()).find(|(one, other)| one != other), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}

#[test]
fn catches_a_confirm_that_does_not_wait_for_the_disk() {
    assert_caught(Plant::EarlyConfirm, Broken::Lost);
}

#[test]
fn catches_a_rejection_that_drops_what_it_should_requeue() {
    assert_caught(Plant::DroppedRequeue, Broken::Lost);
}

#[test]
fn catches_a_message_that_is_requeued_while_a_consumer_has_it() {
    assert_caught(Plant::RequeuedAck, Broken::Duplicated);
}

#[test]
fn catches_publishes_that_overtake_each_other() {
    assert_caught(Plant::SwappedPublishes, Broken::Order);
}

#[test]
fn catches_a_body_that_nobody_sent() {
    assert_caught(Plant::AlteredBody, Broken::Invented);
}

#[test]
fn catches_a_redelivery_that_is_not_marked() {
    assert_caught(Plant::MissingMark, Broken::Marked);
}

#[test]
fn catches_a_first_delivery_that_is_marked() {
    assert_caught(Plant::NeedlessMark, Broken::Marked);
}

#[test]
fn catches_a_confirm_that_comes_twice() {
    assert_caught(Plant::RepeatedConfirm, Broken::Confirm);
}

#[test]
fn catches_a_prefetch_that_is_one_too_high() {
    assert_caught(Plant::LoosePrefetch, Broken::Prefetch);
}

#[test]
fn catches_a_receipt_that_never_comes() {
    assert_caught(Plant::LostReceipt, Broken::Stuck);
}

#[test]
fn catches_a_leak_of_one_byte_of_credit() {
    assert_caught(Plant::LeakedCredit, Broken::Leftover);
}

#[test]
fn catches_a_segment_that_is_never_removed() {
    assert_caught(Plant::KeptSegment, Broken::Leftover);
}

#[test]
fn catches_a_due_time_that_is_ignored() {
    assert_caught(Plant::IgnoredDueTime, Broken::Early);
}

#[test]
fn catches_a_retry_that_does_not_wait() {
    assert_caught(Plant::SkippedBackOff, Broken::Early);
}

#[test]
fn catches_an_ack_timeout_that_never_comes() {
    assert_caught(Plant::IgnoredAckTimeout, Broken::Stuck);
}

#[test]
fn catches_two_messages_of_a_group_at_once() {
    assert_caught(Plant::IgnoredGroups, Broken::Group);
}

#[test]
fn catches_a_key_that_is_forgotten_early() {
    assert_caught(Plant::ShortDedupWindow, Broken::Duplicated);
}

#[test]
fn catches_a_key_that_is_never_forgotten() {
    assert_caught(Plant::LongDedupWindow, Broken::Lost);
}

#[test]
fn catches_replicas_that_do_not_sync() {
    assert_some_seed_breaks(Broken::Lost, |seed| cluster::play(seed, Some(cluster::Flaw::NoSync)));
}

#[test]
fn catches_a_lease_that_never_runs_out() {
    assert_some_seed_breaks(Broken::Lost, |seed| cluster::play(seed, Some(cluster::Flaw::EndlessLease)));
}

#[test]
fn catches_a_bad_disk_that_raises_no_alarm() {
    assert_some_seed_breaks(Broken::Stuck, |seed| cluster::play(seed, Some(cluster::Flaw::SilentAlarm)));
}

#[test]
fn catches_a_deletion_that_ignores_its_condition() {
    assert_some_seed_breaks(Broken::Lost, |seed| cluster::play(seed, Some(cluster::Flaw::IgnoredCondition)));
}

#[test]
fn catches_a_move_that_lowers_a_queues_copies() {
    assert_some_seed_breaks(Broken::Lost, |seed| cluster::play(seed, Some(cluster::Flaw::EarlyRemoval)));
}

fn assert_caught(plant: Plant, by: Broken) {
    assert_some_seed_breaks(by, |seed| History::play(seed, Some(plant)));
}

/// These seeds pass without the planted fault, so it is the cause.
fn assert_some_seed_breaks(promise: Broken, play: impl Fn(u64) -> Coverage + panic::RefUnwindSafe) {
    let is_caught =
        |seed: &u64| simulate(|| play(*seed)).is_err_and(|cause| cause.starts_with(&format!("{promise:?}")));
    let seed = (0..SEEDS).find(is_caught).unwrap_or_else(|| panic!("no seed catches it as {promise:?}"));
    println!("seed {seed} catches it");
}

/// A panic of the broker's own is a failure like any other.
fn simulate(play: impl FnOnce() -> Coverage + panic::UnwindSafe) -> Result<Coverage, String> {
    panic::catch_unwind(play).map_err(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str).or_else(|| cause.downcast_ref().copied());
        text.unwrap_or("a panic").to_owned()
    })
}
