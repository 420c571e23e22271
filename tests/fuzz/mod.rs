//! Runs the bodies of the fuzz targets on seeded random bytes.

mod forged_files;
#[path = "../../fuzz/src/lib.rs"]
mod targets;

use std::{env, panic};

use rand::{RngExt, SeedableRng, rngs::StdRng};

#[test]
fn session_takes_any_frames() {
    assert_some_go_deep(targets::session::run, 200, 2000);
}

#[test]
fn tables_take_any_bytes() {
    assert_some_go_deep(targets::tables::run, 500, 40);
}

#[test]
fn recovery_takes_any_records() {
    assert_some_go_deep(targets::recovery::run, 500, 400);
}

#[test]
fn client_takes_any_frames() {
    assert_some_go_deep(targets::client::run, 300, 600);
}

#[test]
fn replicas_take_any_packets() {
    assert_some_go_deep(targets::peers::run, 200, 800);
}

/// A target that no longer gets past a handshake or a checksum would find nothing, and never fail.
fn assert_some_go_deep(run: fn(&[u8]) -> usize, seeds: u64, size: usize) {
    let seeds = env::var("FUZZ_SEEDS").map_or(seeds, |count| count.parse().expect("FUZZ_SEEDS is a number"));
    let goes_deep = |seed: &u64| {
        let mut random = StdRng::seed_from_u64(*seed);
        let bytes: Vec<u8> = (0..size).map(|_| random.random()).collect();
        panic::catch_unwind(|| run(&bytes)).unwrap_or_else(|_| panic!("with seed {seed}")) > 0
    };
    let deep = (0..seeds).filter(goes_deep).count() as u64;
    assert!(deep > seeds / 10, "only {deep} of {seeds} inputs reached a message or an entry");
}
