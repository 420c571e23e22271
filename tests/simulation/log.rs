//! A log serves any number of readers, each with its own position, and needs no queue for that.

use shardmq::internals::{
    amqp::ShortStr,
    log::{Demand, Log},
    model::{Body, Flags, MessageCow, MessageParts, MessageView, QueueAddress, QueueKind, Timestamp},
    store::{JournalSeries, Limits, LogId, Report, SegmentResult, Store},
};

use crate::disk::SimulatedDisk;

const LIMITS: Limits = Limits { memory_soft: 2048, memory_hard: 4096, page: 2048, segment_min: 256, journal: 1 << 20 };

#[test]
fn two_cursors_read_one_log_through_holes_and_paging() {
    let mut rig = Rig::new();
    for position in 0..200 {
        rig.append(position);
    }
    rig.log.remove(50..60, &mut rig.store);
    rig.evict_all();
    assert_eq!(rig.store.resident, 0);
    assert_eq!(rig.log.usage().paged_out, 190);

    let (mut fast, mut slow) = (0, 0);
    assert_eq!(rig.read(&mut fast, 120), Vec::from_iter((0..50).chain(60..130)));
    assert_eq!(rig.read(&mut slow, 30), Vec::from_iter(0..30));

    // One reader's progress takes nothing away from the other. Only a removal does.
    rig.log.remove(40..45, &mut rig.store);
    rig.evict_all();
    rig.append(200);
    assert_eq!(rig.read(&mut fast, 1000), Vec::from_iter(130..=200));
    assert_eq!(rig.read(&mut slow, 1000), Vec::from_iter((30..40).chain(45..50).chain(60..=200)));

    rig.log.remove(0..201, &mut rig.store);
    rig.run_jobs();
    assert_eq!((rig.store.resident, rig.log.positions()), (0, 201..201));
    assert!(!rig.disk.sizes().keys().any(|path| path.starts_with("spill/")));
}

#[test]
fn messages_between_holes_share_a_page() {
    // This is how a replica takes a snapshot.
    let mut rig = Rig::new();
    for position in (0..20).step_by(2) {
        rig.log.remove(position..position + 1, &mut rig.store);
        rig.append(position + 1);
    }
    assert_eq!(rig.log.measure(0..20).count(), 1);
    assert_eq!(rig.read(&mut 0, 20), Vec::from_iter((1..20).step_by(2)));
}

#[test]
fn unsettled_message_keeps_only_its_own_chunk() {
    let mut rig = Rig::new();
    rig.store.limits.page = 2 << 20;
    for position in 0..1000 {
        rig.append_with_size(position, 1000, true);
    }
    assert!(rig.store.resident > 1_000_000);
    rig.log.remove(0..500, &mut rig.store);
    rig.log.remove(501..1000, &mut rig.store);
    assert!(rig.store.resident < 50_000, "{}", rig.store.resident);
    assert_eq!((rig.read(&mut 0, 10), rig.log.usage().body_size), (vec![500], 1000));
}

#[test]
fn log_that_never_empties_takes_no_more_memory_for_its_bodies() {
    let mut rig = Rig::new();
    rig.store.limits.page = 2 << 20;
    for position in 0..1000 {
        rig.append_with_size(position, 1000, true);
        if position >= 2 {
            rig.log.remove(position - 2..position - 1, &mut rig.store);
        }
    }
    assert!(rig.store.resident < 100_000, "{}", rig.store.resident);
    assert_eq!(rig.read(&mut 0, 10), [998, 999]);
}

struct Rig {
    log: Log,
    store: Store,
    disk: SimulatedDisk,
}

impl Rig {
    fn new() -> Self {
        let log = Log::new(QueueAddress::new(0, 1, QueueKind::Transient), LogId::of_priority(0));
        Self { log, store: Store::new(LIMITS), disk: SimulatedDisk::new(0, None) }
    }

    /// Most messages are packed, and some have allocations of their own.
    fn append(&mut self, position: u64) {
        self.append_with_size(position, 8, !position.is_multiple_of(3));
    }

    /// The body begins with the position.
    fn append_with_size(&mut self, position: u64, size: usize, is_packed: bool) {
        let (mut body, mut packed) = (position.to_le_bytes().to_vec(), Vec::new());
        body.resize(size, 0);
        let parts = MessageParts {
            exchange: ShortStr::truncated(""),
            routing_key: ShortStr::truncated("key"),
            envelope: Default::default(),
            properties: &[],
            body: Body::Copied(&body),
            flags: Flags::empty(),
        };
        parts.pack(&mut packed);
        let view = MessageView::of_packed(&packed);
        let message = if is_packed { MessageCow::Borrowed(view) } else { MessageCow::Owned(view.to_message()) };
        self.log.append(position, message, Timestamp::default(), &mut self.store);
    }

    /// Gives the numbers of up to `count` messages from the `cursor` on, and moves it past them.
    fn read(&mut self, cursor: &mut u64, count: usize) -> Vec<u64> {
        let mut numbers = Vec::new();
        while numbers.len() < count
            && let Some(first) = self.log.next_message(*cursor)
        {
            let Some(run) = self.log.read(first..u64::MAX, &mut self.store) else {
                assert!(self.run_jobs() > 0, "a message that is not in memory is being loaded");
                continue;
            };
            for (position, entry) in (first..).zip(run.entries()).take(count - numbers.len()) {
                numbers.push(u64::from_le_bytes(entry.message.parts().body.as_bytes()[..8].try_into().unwrap()));
                *cursor = position + 1;
            }
        }
        numbers
    }

    fn evict_all(&mut self) {
        let demand = Demand { position: 0, is_active: false, is_pinned: false };
        for page in Vec::from_iter(self.log.evictable(demand, Timestamp::default(), &self.store)) {
            self.log.evict(page.first, &mut self.store);
        }
        self.run_jobs();
    }

    /// Gives how many there were.
    fn run_jobs(&mut self) -> usize {
        let jobs = self.store.take_jobs();
        let count = jobs.len();
        for job in jobs {
            let (report, error) = job.run(&self.disk, JournalSeries { incarnation: 0, shard: 0 });
            assert!(error.is_none(), "{error:?}");
            let Some(Report::Segments { reports, .. }) = report else { continue };
            for report in reports {
                if matches!(report.result, SegmentResult::Loaded(_)) {
                    self.store.loads.end();
                }
                self.log.take_report(report.first, report.result, &mut self.store);
            }
        }
        count
    }
}
