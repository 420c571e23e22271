//! Histories on a volume that fills up and stays full. Only the broker frees any of it.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use shardmq::internals::{amqp::ReplyCode, store::Disk};

use crate::{
    Random, assert_some_seed_breaks,
    clients::{Mode, Request},
    coverage::Coverage,
    disk::{SimulatedDisk, Volume},
    history::{History, any_limits, any_settings, any_slots},
    machine::{Choose, End},
    process::{CatalogFile, Envelope},
    run::{PATIENT_GRACE, Run},
    run_seeds,
    script::fill,
    topology::DEAD,
    verdict::Broken,
    workload::Workload,
};

const SEEDS: u64 = 60;
/// The default seeds must go on reaching each of these.
const HARD_CASES: [&str; 5] = [
    "alarm ended by the broker",
    "freed beside a filler",
    "journal in a spare",
    "publisher blocked",
    "start on a full disk",
];
/// Longer than any retry, alarm or checkpoint.
pub const FREEING_TIME: Duration = Duration::from_secs(8);

#[test]
fn space_can_be_freed() {
    run_seeds(SEEDS, &HARD_CASES, |seed| play(seed, true));
}

#[test]
fn catches_a_broker_without_a_reserve() {
    assert_some_seed_breaks(Broken::Stuck, |seed| play(seed, false));
}

fn play(seed: u64, has_reserve: bool) -> Coverage {
    let random = &mut Random::seed_from_u64(seed);
    let slots = any_slots(random);
    let (mut history, workload, limits) =
        (History::with_slots(random.random(), slots), Workload::new(random), any_limits(random));
    let (disk, settings) = (history.disk(), any_settings(limits, &workload, random));
    disk.set_spare_size(if has_reserve { random.one_of(&[32 << 10, 64 << 10]) } else { 0 });

    let mut run = history.start(settings).expect("the disk is healthy");
    workload.play(&mut run);
    run.come_to_rest();
    if random.one_in(4) {
        // The purge of this backlog frees enough to end an alarm.
        fill(&mut run, DEAD, 20, 20_000);
    }
    disk.set_volume(any_full_volume(&disk, random));
    play_without_disk_faults(&workload, &mut run);
    if random.one_in(3) {
        let catalog = end(run, random);
        history.restart(catalog, random.one_in(2));
        run = history.start(settings).expect("a start needs no free space");
        run.machine.coverage.count("start on a full disk");
        play_without_disk_faults(&workload, &mut run);
    }
    free_everything(&mut run);

    disk.set_volume(Volume::Unlimited);
    run.come_to_rest();
    require!(disk.reserve().is_whole() && !run.process.space.is_low(), Stuck, "the alarm outlasts the full disk");
    let catalog = end(run, random);
    history.restart(catalog, random.one_in(2));
    history.start(settings).expect("the disk is healthy").finish();
    history.into_coverage()
}

pub fn any_full_volume(disk: &SimulatedDisk, random: &mut Random) -> Volume {
    if random.one_in(3) {
        Volume::Contested
    } else {
        Volume::Limited { size: disk.used() + random.one_of(&[0, 5000, 50_000, 200_000]) }
    }
}

/// A disk that fails at random loses spares, and a full one could not make them again.
fn play_without_disk_faults(workload: &Workload, run: &mut Run<'_>) {
    workload.without_disk_faults().play(run);
    run.machine.coverage.count_if(run.machine.disk.reserve().is_in_use(), "journal in a spare");
}

fn end(run: Run<'_>, random: &mut Random) -> CatalogFile {
    if random.one_in(2) { run.stop(PATIENT_GRACE) } else { run.kill() }
}

/// Purges or deletes every queue. Each request must be answered, and the space of the messages must come back.
fn free_everything(run: &mut Run<'_>) {
    trace!("the queues are emptied");
    run.process.writer.is_file_failing = false;
    for (&id, connection) in &mut run.clients.connections {
        run.machine.sockets[id].sent.clear();
        connection.drop_socket(&mut run.machine.sockets[id], End::Reset);
        // The broker does not read a blocked connection, so it would keep that one's deliveries.
        connection.causes.push(ReplyCode::ConnectionForced);
        run.process.send_to_all(|| Envelope::Close(id));
    }
    run.wait(FREEING_TIME);
    let was_low = run.process.space.is_low();
    let socket = run.connect(false);
    let line = run.open_channel(socket, Mode::Plain);
    run.ask(line, Request::DeleteDelayed);
    // Each round may let dead letters or blocked publishes through.
    for _ in 0..3 {
        let mut lines = Vec::new();
        for (slot, _) in run.queues().into_iter().filter(|(slot, _)| !slot.is_exclusive) {
            let deletes = slot != DEAD && run.machine.random.one_in(3);
            let line = run.open_channel(socket, Mode::Plain);
            run.ask(line, if deletes { Request::Delete { slot, if_idle: false } } else { Request::Purge(slot) });
            lines.push(line);
        }
        run.wait(FREEING_TIME);
        for (number, channel) in &run.clients.connections[&socket].channels {
            if lines.contains(&(socket, *number)) {
                channel.check_all_is_answered();
            }
        }
    }
    if !is_any_message_pinned(run) {
        check_space_is_back(&run.machine.disk, run.process.shard_count());
        run.machine.coverage.count_if(run.machine.disk.volume() == Volume::Contested, "freed beside a filler");
    }
    run.machine.coverage.count_if(was_low && !run.process.space.is_low(), "alarm ended by the broker");
}

/// Messages that were sent before the disk filled may still wait for it. Meanwhile a dead letter keeps its original, a
/// commit keeps its channel's deliveries, and any publish keeps its connection's exclusive queues.
fn is_any_message_pinned(run: &mut Run<'_>) -> bool {
    let has_dead_letters =
        (0..run.process.shard_count()).any(|it| run.process.shard(it).in_flight().dead_letter_credit > 0);
    let has_deliveries = run.queues().into_iter().any(|(slot, address)| {
        slot.is_exclusive
            || run.process.shard(address.shard().into()).report_queue(address).is_some_and(|it| it.unacked > 0)
    });
    run.process.space.is_low() && (has_dead_letters || has_deliveries)
}

/// No segment may be left, and each shard's journals may have little but padding.
pub fn check_space_is_back(disk: &SimulatedDisk, shard_count: usize) {
    let mut files = disk.sizes();
    files.retain(|path, _| ["journal/", "segments/", "spill/"].iter().any(|folder| path.starts_with(folder)));
    let data: usize = files.keys().map(|path| disk.contents(path).into_iter().filter(|byte| *byte != 0).count()).sum();
    let has_only_journals = files.keys().all(|path| path.ends_with(".journal"));
    require!(has_only_journals && data <= shard_count * 4096, Leftover, "{data} bytes of data in {files:?}");
}
