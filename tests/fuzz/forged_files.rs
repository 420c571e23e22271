//! Records whose checksums are sound, but which contradict each other, their file or the format.
//!
//! Each case is damage that start-up refuses, and that a repair mends at the cost of no other message.

use shardmq::internals::store::{self, LogId};

use super::targets::{
    disk::MemoryDisk,
    files::{self, record, segment_path},
    recovery::repair_and_drain,
};

const QUEUE: u64 = 1;

#[test]
fn segment_with_a_message_out_of_place() {
    for stray in [at(9), at(18), at(10), files::enqueued(2, 12, &files::message(true, b"m"))] {
        assert_damage(&[segment(10, 0b11, 2, vec![at(10), at(11), stray])], 2);
    }
}

#[test]
fn segment_whose_summary_is_not_of_its_messages() {
    for (persistent, body_size) in [(0b111, 2), (0b01, 2), (0b11, 3), (0b11, u64::MAX)] {
        assert_damage(&[segment(10, persistent, body_size, vec![at(10), at(11)])], 2);
    }
}

#[test]
fn segment_without_a_summary_and_with_a_distant_message() {
    assert_damage(&[(segment_path(QUEUE, 10), vec![at(10), at(1 << 31)])], 1);
}

#[test]
fn segments_that_overlap() {
    assert_damage(
        &[segment(10, 0b111, 3, vec![at(10), at(11), at(12)]), segment(12, 0b11, 2, vec![at(12), at(13)])],
        4,
    );
}

#[test]
fn journal_with_a_position_or_queue_that_cannot_be() {
    let settled_across_lanes = record(3, &[QUEUE, 5, LogId::of_priority(1).first_position() + 5], &[]);
    let of_no_queue = files::enqueued(u64::MAX, 1, &files::message(true, b"m"));
    for impossible in [at(u64::MAX), at(LogId::of_priority(1).first_position() - 1), settled_across_lanes, of_no_queue]
    {
        assert_damage(&[("journal/0.journal".into(), vec![at(0), impossible, at(1), record(5, &[200], &[])])], 2);
    }
}

#[test]
fn file_with_a_name_that_the_broker_never_gives_is_passed_over() {
    for path in ["segments/1-a.segment".into(), segment_path(QUEUE, u64::MAX), segment_path(u64::MAX, 10)] {
        let disk = folder(&[(path, segment(10, 1, 1, vec![at(10)]).1)]);
        assert!(store::recover(&disk, 3, |_| true).unwrap().queues.is_empty());
    }
}

fn assert_damage(files: &[(String, Vec<Vec<u8>>)], messages_kept: usize) {
    let disk = folder(files);
    let error = store::recover(&disk, 3, |_| true).err().expect("start-up refuses it");
    assert!(error.to_string().starts_with(&format!("{} is damaged", files[0].0)), "{error}");
    assert_eq!(repair_and_drain(&disk), messages_kept);
}

fn folder(files: &[(String, Vec<Vec<u8>>)]) -> MemoryDisk {
    let disk = MemoryDisk::default();
    files.iter().for_each(|(path, records)| disk.put(path, files::file(path, records)));
    disk
}

/// It covers eight positions.
fn segment(first: u64, persistent: u8, body_size: u64, mut records: Vec<Vec<u8>>) -> (String, Vec<Vec<u8>>) {
    records.insert(0, files::summary(8, body_size, &[persistent], &records));
    (segment_path(QUEUE, first), records)
}

fn at(position: u64) -> Vec<u8> {
    files::enqueued(QUEUE, position, &files::message(true, b"m"))
}
