//! Paging keeps to its bounds. These tests count bytes, files and jobs, so no result depends on the machine's speed.

use std::{ops::Range, sync::Arc, time::Duration};

use shardmq::internals::{
    amqp::{TableBuf, Value},
    catalog::{Catalog, Command, DEFAULT_VHOST, QueueSpec},
    mail::{Event, Outbox, Outcome, QueueCall, Reply, Request, Settlement, Span},
    model::{ChannelAddress, ConnectionId, QueueAddress, Timestamp},
    store::{Disk, Limits, SyncMode},
};
use shardmq_shards::Placement;

use super::{
    broker::{Broker, Settings},
    message::{self, Number},
};
use crate::disk::{Health, SimulatedDisk};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// These are a sixteenth of the limits that a memory limit of 256 MiB gives.
const LIMITS: Limits =
    Limits { memory_soft: 2 * MIB, memory_hard: 4 * MIB, page: 128 * KIB, segment_min: 8 * KIB, journal: 4 * MIB };

#[test]
fn seventy_backlogs_are_read_from_disk_about_once() {
    let mut rig = Rig::new(70, LIMITS);
    for queue in rig.queues.clone() {
        rig.publish(queue, (0..1000).map(|index| (large(index), true)));
    }
    let read_before = rig.disk.bytes_read();
    let mut delivered = 0;
    for index in 0..300 {
        for queue in rig.queues.clone() {
            assert_eq!(rig.take(queue), Some(large(index)));
            delivered += message::body_size(large(index)) as u64;
        }
    }
    let read = rig.disk.bytes_read() - read_before;
    assert!(read > delivered / 2 && read <= 4 * delivered, "{read} bytes read for {delivered} delivered");
}

#[test]
fn load_does_not_wait_for_the_removal_of_a_purged_backlog() {
    let mut rig = Rig::new(2, Limits { memory_soft: 32 * KIB, memory_hard: 64 * KIB, page: 16 * KIB, ..LIMITS });
    let [purged, other] = rig.queues[..] else { unreachable!() };
    rig.publish(other, (0..1000).map(|index| (large(index), true)));
    rig.publish(purged, (0..10_000).map(|index| (large(index), true)));
    let files = rig.segment_files();
    assert!(files > 200, "{files} files");

    rig.call(purged, QueueCall::Purge);
    rig.broker.now = rig.broker.now + Duration::from_secs(1);
    rig.broker.run_job(0);
    rig.call(other, QueueCall::Take(1));
    while !rig.broker.events.iter().any(|(_, event, _)| matches!(event, Event::Reply(Reply::Found { .. }))) {
        assert!(rig.broker.run_job(0));
        rig.broker.take_reports(0);
    }
    assert!(rig.segment_files() >= files - 3, "the load waited for {} removals", files - rig.segment_files());
    rig.broker.catch_up();
    assert!(rig.segment_files() < files / 5);
}

#[test]
fn restart_holds_no_message_that_is_settled() {
    let mut rig = Rig::new(1, Limits { memory_soft: 64 * MIB, memory_hard: 64 * MIB, journal: 64 * MIB, ..LIMITS });
    let queue = rig.queues[0];
    rig.publish(queue, (0..30_000).map(|index| (large(index), true)));
    rig.call(queue, QueueCall::Purge);
    rig.broker.catch_up();
    assert!(rig.size_of("journal/") > 8 * MIB);

    let peak = rig.restart();
    assert!(peak < 3 * MIB, "the restart took {peak} bytes");
    assert_eq!(rig.take(queue), None);
}

#[test]
fn small_backlogs_share_files() {
    let mut rig = Rig::new(2000, Limits { memory_soft: 256 * KIB, memory_hard: 512 * KIB, ..LIMITS });
    for index in 0..4 {
        let queues = rig.queues.clone();
        for some in queues.chunks(100) {
            let mut outbox = Outbox::off_shard(1);
            for queue in some {
                message::publish(large(index), true, &[*queue], &mut outbox);
            }
            rig.broker.send(outbox);
            rig.broker.catch_up();
        }
    }
    rig.rest();
    assert!(rig.broker.resident() <= 512 * KIB);
    assert!((1..100).contains(&rig.segment_files()), "{} files", rig.segment_files());

    rig.restart();
    for queue in rig.queues.clone() {
        for index in 0..4 {
            assert_eq!(rig.take(queue), Some(large(index)));
        }
    }
    rig.rest();
    assert_eq!(rig.segment_files(), 0);
}

#[test]
fn holes_take_a_bit_each_in_the_journal_and_at_a_restart() {
    const MESSAGES: u64 = 100_000;
    let mut rig = Rig::new(1, Limits { memory_soft: 256 * KIB, memory_hard: 512 * KIB, journal: MIB, ..LIMITS });
    let queue = rig.queues[0];
    rig.publish(queue, (0..MESSAGES).map(|index| (empty(index), index % 2 == 0)));
    rig.rest();
    // The first restart turns every transient message into a hole, and its checkpoint records those.
    for _ in 0..2 {
        let peak = rig.restart();
        assert!(peak < 2 * MIB, "the restart took {peak} bytes");
        rig.rest();
        assert!(rig.size_of("journal/") < 256 * KIB, "the journal has {} bytes", rig.size_of("journal/"));
    }
    assert_eq!(rig.broker.report(queue.id()).ready, MESSAGES / 2);
    for index in (0..2000).step_by(2) {
        assert_eq!(rig.take(queue), Some(empty(index)));
    }

    // The journal still has the holes, although their segments are gone.
    rig.call(queue, QueueCall::Purge);
    rig.broker.catch_up();
    rig.broker.now = rig.broker.now + Duration::from_millis(200);
    rig.broker.catch_up();
    assert_eq!(rig.segment_files(), 0);
    assert!(rig.size_of("journal/") > MESSAGES as usize / 8);
    let peak = rig.restart();
    assert!(peak < 2 * MIB, "the restart took {peak} bytes");
}

#[test]
fn message_stays_settled_when_its_journal_outlasts_its_segment_and_its_acknowledgement() {
    let mut rig = Rig::new(1, LIMITS);
    let queue = rig.queues[0];
    rig.publish(queue, (0..300).map(|index| (large(index), true)));
    let first_journals =
        Vec::from_iter(rig.disk.list("journal").unwrap().into_iter().map(|it| (rig.disk.contents(&it), it)));

    // The segment is written again without these, and then a checkpoint replaces their acknowledgements.
    rig.restart();
    for index in 0..200 {
        assert_eq!(rig.take(queue), Some(large(index)));
    }
    rig.rest();
    rig.restart();
    rig.rest();
    assert_eq!(rig.segment_files(), 1);
    for index in 200..300 {
        assert_eq!(rig.take(queue), Some(large(index)));
    }
    rig.broker.now = rig.broker.now + Duration::from_millis(200);
    rig.broker.catch_up();
    assert_eq!(rig.segment_files(), 0);

    // A power cut may undo the removal of any journal.
    for (contents, path) in first_journals {
        rig.disk.create(&path).and_then(|file| file.write_all_at(&contents, 0)).unwrap();
    }
    rig.restart();
    assert_eq!(rig.take(queue), None);
}

#[test]
fn pack_gives_up_a_deleted_queue_after_a_restart() {
    let mut rig = Rig::with_packs(0);
    let size = rig.size_of("segments/");
    rig.call(rig.queues[0], QueueCall::Delete { if_unused: false, if_empty: false });
    rig.broker.commit_catalog();
    rig.rest();
    rig.restart();
    rig.rest();
    assert!(rig.size_of("segments/") < size);
    assert_eq!(rig.take(rig.queues[1]), Some(empty(1)));
}

#[test]
fn estimated_size_of_a_paged_out_message_drops_nothing_from_a_queue_within_its_byte_limit() {
    let (huge, small) = (|index| 60 + index * message::SIZE_PERIOD, |index| 1 + index * message::SIZE_PERIOD);
    let limit = Value::I64(900 * message::body_size(small(0)) as i64);
    let limits = Limits { memory_soft: 128 * KIB, memory_hard: 128 * KIB, page: 256 * KIB, ..LIMITS };
    let mut rig = Rig::with_arguments(1, limits, &TableBuf::default().with("x-max-length-bytes", limit));
    let queue = rig.queues[0];
    for index in 0..6 {
        rig.publish(queue, [(huge(index), true)].into_iter());
        rig.call(queue, QueueCall::Take(1));
    }
    rig.publish(queue, (0..900).map(|index| (small(index), true)));
    assert!(rig.broker.report(queue.id()).paged_out > 500);

    // These count as their page's average, which leaves the rest of the page looking far larger than it is.
    let span = Span { first: 0, count: 6 };
    rig.broker.request(0, Request::Settle(Settlement { queue, consumer: None, span, outcome: Outcome::Acked }));
    for index in 0..100 {
        assert_eq!(rig.take(queue), Some(small(index)));
    }
    rig.rest();
    rig.restart();
    for index in 100..900 {
        assert_eq!(rig.take(queue), Some(small(index)));
    }
}

#[test]
fn estimate_for_a_later_page_drops_nothing_from_an_earlier_one() {
    let (huge, small) = (|index| 60 + index * message::SIZE_PERIOD, |index| 1 + index * message::SIZE_PERIOD);
    let limit = Value::I64(700 * message::body_size(small(0)) as i64);
    let limits = Limits { memory_soft: 16 * KIB, memory_hard: 16 * KIB, segment_min: KIB, ..LIMITS };
    let mut rig = Rig::with_arguments(1, limits, &TableBuf::default().with("x-max-length-bytes", limit));
    let queue = rig.queues[0];
    rig.publish(queue, (0..400).map(|index| (small(index), true)));
    while rig.broker.report(queue.id()).ready > 0 {
        rig.call(queue, QueueCall::Take(400));
        rig.broker.catch_up();
    }
    rig.publish(queue, [(huge(0), true)].into_iter().chain((400..499).map(|index| (small(index), true))));
    assert_eq!(rig.take(queue), Some(huge(0)));
    rig.publish(queue, (499..700).map(|index| (small(index), true)));

    rig.restart();
    for index in 0..700 {
        assert_eq!(rig.take(queue), Some(small(index)));
    }
}

#[test]
fn pack_outlasts_a_rename_that_reports_a_failure_but_takes_effect() {
    // First the rename is that of a rewrite.
    let mut rig = Rig::with_packs(0);
    let [first, second, third, fourth] = rig.queues[..] else { unreachable!() };
    rig.disk.set_health(Health::Misreporting);
    for queue in [first, third, fourth] {
        rig.call(queue, QueueCall::Purge);
    }
    rig.rest();
    rig.disk.set_health(Health::Good);
    assert_eq!(rig.take(second), Some(empty(1)));

    // Then it is that of a new pack.
    rig.disk.set_health(Health::Misreporting);
    rig.publish_to_each(12..24);
    rig.broker.catch_up();
    rig.disk.set_health(Health::Good);
    rig.rest();
    rig.restart();
    assert_eq!(rig.take(first), Some(empty(12)));
}

/// Gives a folder whose messages are in packs, and in no journal. `run` goes into the names of its files.
pub fn folder_with_packs(run: u64) -> (SimulatedDisk, Catalog) {
    let rig = Rig::with_packs(run);
    (rig.disk.copy(), rig.broker.catalog)
}

/// Gives the number of a message with a body of about 300 bytes.
fn large(index: u64) -> Number {
    8 + index * message::SIZE_PERIOD
}

fn empty(index: u64) -> Number {
    index * message::SIZE_PERIOD
}

/// One shard with durable queues.
struct Rig {
    disk: SimulatedDisk,
    broker: Broker,
    settings: Settings,
    queues: Vec<QueueAddress>,
}

impl Rig {
    fn new(queue_count: usize, limits: Limits) -> Self {
        Self::with_arguments(queue_count, limits, &TableBuf::default())
    }

    fn with_arguments(queue_count: usize, limits: Limits, arguments: &TableBuf) -> Self {
        let mut catalog = Catalog::new(Placement::new(1));
        for index in 0..queue_count {
            let (vhost, name) = (DEFAULT_VHOST.into(), format!("queue-{index}").as_str().into());
            let spec =
                QueueSpec { vhost, name, durable: true, auto_delete: false, owner: None, arguments: arguments.clone() };
            catalog.apply(&Command::DeclareQueue(Arc::new(spec)), &mut Vec::new()).unwrap();
        }
        let (disk, settings) =
            (SimulatedDisk::new(0, None), Settings { run: 0, shard_count: 1, sync: SyncMode::Always, limits });
        let broker = Broker::start(&disk, &catalog, settings, Timestamp::default()).unwrap();
        Self { queues: broker.catalog.queue_addresses().collect(), disk, broker, settings }
    }

    fn with_packs(run: u64) -> Self {
        let mut rig = Self::new(4, Limits { memory_soft: 128, memory_hard: 256, ..LIMITS });
        rig.settings.run = run;
        rig.restart();
        rig.publish_to_each(0..12);
        rig.rest();
        rig.restart();
        rig.rest();
        rig
    }

    /// Each message is a number, with whether it is persistent.
    fn publish(&mut self, queue: QueueAddress, messages: impl Iterator<Item = (Number, bool)>) {
        for batch in Vec::from_iter(messages).chunks(100) {
            let mut outbox = Outbox::off_shard(1);
            for &(number, is_persistent) in batch {
                message::publish(number, is_persistent, &[queue], &mut outbox);
            }
            outbox.request(0, Request::Receipt { from: channel(), barrier: 0, is_stored: true });
            self.broker.send(outbox);
            self.broker.catch_up();
        }
        self.broker.events.clear();
    }

    /// Gives the queues empty messages in turn.
    fn publish_to_each(&mut self, indices: Range<u64>) {
        let mut outbox = Outbox::off_shard(1);
        for (index, queue) in indices.zip(self.queues.iter().cycle()) {
            message::publish(empty(index), true, &[*queue], &mut outbox);
        }
        self.broker.send(outbox);
    }

    fn call(&mut self, queue: QueueAddress, call: QueueCall) {
        self.broker.events.clear();
        self.broker.request(0, Request::Call { from: channel(), queue, call });
    }

    /// Takes the next message out of the queue.
    fn take(&mut self, queue: QueueAddress) -> Option<Number> {
        self.call(queue, QueueCall::Take(1));
        if self.broker.events.is_empty() {
            self.broker.catch_up();
        }
        let Event::Reply(Reply::Found { messages, .. }) = self.broker.events.pop_front().unwrap().1 else {
            return None;
        };
        let span = Span { first: messages[0].position, count: 1 };
        self.broker.request(0, Request::Settle(Settlement { queue, consumer: None, span, outcome: Outcome::Acked }));
        Some(message::number_of(messages[0].message.view()))
    }

    /// Lets checkpoints and removals finish.
    fn rest(&mut self) {
        for _ in 0..10 {
            self.broker.now = self.broker.now + Duration::from_secs(1);
            self.broker.catch_up();
        }
    }

    /// Kills the broker and starts another. Gives the most memory that the start took.
    fn restart(&mut self) -> usize {
        self.settings.run += 1;
        self.disk = self.disk.copy();
        // The simulated disk allocates when it syncs, which must not count.
        for path in self.disk.sizes().keys() {
            self.disk.open(path).and_then(|file| file.sync()).unwrap();
        }
        let mut started = None;
        let memory = allocation_counter::measure(|| {
            started = Some(Broker::start(&self.disk, &self.broker.catalog, self.settings, self.broker.now).unwrap());
        });
        self.broker = started.unwrap();
        memory.bytes_max as usize
    }

    fn segment_files(&self) -> usize {
        self.disk.sizes().keys().filter(|path| path.starts_with("segments/")).count()
    }

    fn size_of(&self, folder: &str) -> usize {
        self.disk.sizes().iter().filter(|(path, _)| path.starts_with(folder)).map(|(_, size)| size).sum()
    }
}

fn channel() -> ChannelAddress {
    ChannelAddress { connection: ConnectionId::new(0, 1), number: 1 }
}
