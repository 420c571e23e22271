//! The steps of a script. It runs under the same checks as a random history, in several interleavings.

use shardmq::internals::store::{Limits, SyncMode};

use crate::{
    clients::{Mode, Request, Verdict},
    history::History,
    message::{Message, Route},
    process::Settings,
    run::{Line, Run},
    topology::Slot,
};

const INTERLEAVINGS: u64 = 12;
pub const ROOMY: Settings = Settings {
    shard_count: 2,
    sync: SyncMode::Always,
    limits: Limits { memory_soft: 1 << 20, memory_hard: 2 << 20, page: 4096, segment_min: 4096, journal: 1 << 16 },
    memory_limit: 1 << 30,
    move_after: None,
};
/// Every message goes to disk.
pub const CRAMPED: Settings =
    Settings { limits: Limits { memory_soft: 256, memory_hard: 512, ..ROOMY.limits }, ..ROOMY };

pub fn script(name: &str, play: impl Fn(&mut History, Slot)) {
    let slot = Slot::named(name.as_bytes()).unwrap();
    (0..INTERLEAVINGS).for_each(|seed| play(&mut History::with_slots(seed, vec![slot]), slot));
}

/// Declares the queue on a new connection, and has this many messages confirmed.
pub fn fill(run: &mut Run<'_>, slot: Slot, count: usize, size: usize) -> Line {
    let socket = run.connect(false);
    let line = run.open_channel(socket, Mode::Confirms);
    run.ask(line, Request::Declare(slot));
    run.catch_up();
    publish(run, line, slot, count, size);
    run.come_to_rest();
    line
}

pub fn publish(run: &mut Run<'_>, line: Line, slot: Slot, count: usize, size: usize) {
    let (channel, mut wire) = run.channel(line);
    for _ in 0..count {
        channel.publish(Message::persistent(wire.model.next_number(), Route::To(slot), size), &mut wire);
    }
}

pub fn take(run: &mut Run<'_>, line: Line, slot: Slot) {
    run.ask(line, Request::Get { slot, no_ack: false });
    run.catch_up();
}

pub fn settle(run: &mut Run<'_>, line: Line, tag: u64, verdict: Verdict) {
    let (channel, mut wire) = run.channel(line);
    channel.settle(tag, false, verdict, &mut wire);
}
