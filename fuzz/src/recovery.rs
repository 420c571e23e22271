//! Journal and segment recovery: a folder of records that pass their checksums but may say anything, then harmed.
//!
//! Start-up must refuse it only if `check` finds damage, one repair must mend all of that, and the broker must then
//! deliver all that it has, and keep none of it.

use std::time::Duration;

use shardmq::internals::{
    amqp::{ShortStr, method::*},
    store::{self, LogId},
};

use super::{
    broker::{self, Broker},
    content::frame,
    disk::MemoryDisk,
    files::{self, record},
    input::Input,
    socket::Socket,
};

/// Gives the number of messages that were recovered.
pub fn run(bytes: &[u8]) -> usize {
    let (input, disk) = (&mut Input(bytes), MemoryDisk::default());
    for number in 0..input.below(6) {
        let (path, records) =
            if input.flag() { segment(input) } else { (format!("journal/{number}.journal"), journal(input)) };
        let mut bytes = files::file(&path, &records);
        bytes.resize(bytes.len() + input.pick(&[0, 0, 0, 0, 0, 0, 0, 300]), 0);
        while input.one_in(6) {
            input.harm(&mut bytes);
        }
        disk.put(&path, bytes);
    }
    if input.flag() {
        disk.put("clean-stop", input.bytes(32).into());
    }
    repair_and_drain(&disk)
}

pub fn repair_and_drain(disk: &MemoryDisk) -> usize {
    let findings = match store::check(disk) {
        Err(store::StoreError::NewerFormat { .. }) => return 0,
        findings => findings.unwrap(),
    };
    if !findings.missing.is_empty() {
        store::give_up_missing_files(disk).unwrap();
    }
    findings.damaged.iter().for_each(|damage| drop(store::repair(disk, damage).unwrap()));
    assert!(store::check(disk).unwrap().damaged.is_empty(), "the repair has left damage");

    let mut catalog = broker::catalog();
    catalog.reserve_queue_ids(findings.queues.last().map_or(0, |id| id + 1));
    let mut broker = Broker::start(disk, catalog).unwrap();
    // A checkpoint comes first, so that it has to carry what was recovered.
    broker.settle();
    let consume =
        |name| frame(1, &BasicConsume { queue: ShortStr::truncated(name), no_ack: true, ..Default::default() });
    let id = broker.connect(0, [Socket::handshake(131_072, 0), consume("a"), consume("b")].concat());
    broker.wait(Duration::from_secs(2));
    assert_eq!(broker.messages(), 0, "messages are left that no consumer gets");
    let (deliveries, catalog) = (broker.sockets[&id].deliveries, (*broker.catalog).clone());
    broker.stop();

    assert!(store::check(disk).unwrap().damaged.is_empty(), "the broker has done damage");
    assert_eq!(Broker::start(disk, catalog).unwrap().messages(), 0, "delivered messages have come back");
    deliveries
}

fn journal(input: &mut Input<'_>) -> Vec<Vec<u8>> {
    (0..input.below(16)).map(|_| any_record(input)).collect()
}

/// Mostly as the broker writes one.
fn segment(input: &mut Input<'_>) -> (String, Vec<Vec<u8>>) {
    let shared_body = input.one_in(4).then(|| record(8, &[0, 0, input.number(2)], &[]));
    let span = if shared_body.is_some() && !input.one_in(16) { 1 } else { 1 + input.below(8) };
    let (queue, first) = (queue(input), position(input));
    let (mut records, mut persistent, mut body_size) = (Vec::new(), 0u8, 0);
    for index in 0..span {
        let (is_persistent, body) = (!input.one_in(4), input.bytes(4));
        if !input.one_in(4) {
            records.push(files::enqueued(
                queue,
                first.wrapping_add(index as u64),
                &files::message(is_persistent, body),
            ));
            persistent |= u8::from(is_persistent) << index;
            body_size += if is_persistent { body.len() as u64 } else { 0 };
        }
    }
    while input.one_in(8) {
        records.insert(input.below(records.len() + 1), any_record(input));
    }
    let summary_index = usize::from(shared_body.is_some());
    records.splice(..0, shared_body);
    let mut summary = files::summary(span as u64, body_size, &[persistent], &records);
    if input.one_in(8) {
        input.harm(&mut summary);
    }
    records.insert(summary_index, summary);
    let path = files::segment_path(queue, first);
    (if input.one_in(32) { path.replacen('0', "", 1) } else { path }, records)
}

fn any_record(input: &mut Input<'_>) -> Vec<u8> {
    let (queue, position) = (queue(input), position(input));
    let mut record = match input.below(12) {
        0..4 => files::enqueued(queue, position, &files::message(true, input.bytes(4))),
        4 => record(1, &[queue, position, input.number(2)], input.bytes(64)),
        5 => record(2, &[queue, position, input.number(2)], &[0]),
        6 | 7 => record(3, &[queue, position, position.wrapping_add(input.number(6))], &[]),
        8 => record(4, &[queue, position, position.wrapping_add(input.number(6)), input.number(3)], &[]),
        9 => record(5, &[input.number(250) << 2], &[]),
        10 => record(input.pick(&[6, 8]), &[0, 0, 0], &[]),
        _ => input.bytes(64).into(),
    };
    if input.one_in(16) {
        input.harm(&mut record);
    }
    record
}

/// 3 is a deleted queue.
fn queue(input: &mut Input<'_>) -> u64 {
    if input.one_in(16) { input.number(4) } else { input.pick(&[1, 1, 2]) }
}

fn position(input: &mut Input<'_>) -> u64 {
    let [lowest, second, highest] = [0, 1, 255].map(LogId::of_priority);
    let sorted = LogId::all_sorted().next().unwrap();
    let logs = [lowest, lowest, lowest, lowest, lowest, second, highest, LogId::KEYS, LogId::UNSORTED, sorted];
    input.pick(&logs).first_position().wrapping_add(input.number(40))
}
