//! Appending to a journal and reading it back at start-up, in a real folder under `target`.

use std::sync::Arc;

use criterion::{BatchSize, Criterion, Throughput};
use shardmq::internals::{
    model::{Flags, Message, MessageParts, QueueAddress, QueueKind, Timestamp},
    server::DataDir,
    store::{self, Job, JournalSeries, JournalWriter, Limits, Store, SyncMode},
};
use tempfile::TempDir;

use crate::sample::{self, KIBIBYTE_BODY, SMALL_BODY};

const SERIES: JournalSeries = JournalSeries { incarnation: 0, shard: 0 };
const QUEUE_ID: u64 = 1;
const RECOVERED_MESSAGES: u64 = 50_000;
/// The clock stands still, so that only a confirm or a full buffer brings a sync about.
const NOW: Timestamp = Timestamp(0);

pub fn bench(criterion: &mut Criterion) {
    append(criterion);
    recovery(criterion);
}

/// From a turn's messages to the report that lets them be confirmed.
fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("store/append");
    for (name, mode) in [("always", SyncMode::Always), ("interval", SyncMode::Interval)] {
        for messages in [1, 1000] {
            group.throughput(Throughput::Elements(messages));
            group.bench_function(format!("sync_{name}/1_KiB/batch_{messages}"), |bencher| {
                let mut journal = Journal::new(mode);
                bencher.iter(|| {
                    journal.append(messages, KIBIBYTE_BODY);
                    journal.replace_if_full();
                });
            });
        }
    }
}

/// The file is in the page cache, so this measures checksums and replay.
fn recovery(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("store/recovery");
    group.sample_size(20).throughput(Throughput::Elements(RECOVERED_MESSAGES));
    for (name, body) in [("16_B", SMALL_BODY), ("1_KiB", KIBIBYTE_BODY)] {
        group.bench_function(name, |bencher| {
            let mut journal = Journal::new(SyncMode::Always);
            journal.append(RECOVERED_MESSAGES, body);
            let recover = |()| store::recover(&*journal.folder, QUEUE_ID + 1, |_| true).unwrap();
            let queue = recover(()).queues.remove(&QUEUE_ID).unwrap();
            assert_eq!(queue.into_items().count() as u64, RECOVERED_MESSAGES);
            bencher.iter_batched(|| (), recover, BatchSize::PerIteration);
        });
    }
}

struct Journal {
    store: Store,
    writer: JournalWriter,
    position: u64,
    file_start: u64,
    epoch: u64,
    folder: Arc<DataDir>,
    _parent: TempDir,
}

impl Journal {
    fn new(mode: SyncMode) -> Self {
        // The system's temporary folder is often in memory, where a sync costs nothing.
        let parent = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let folder = Arc::new(DataDir::open_or_create(parent.path()).unwrap());
        folder.prepare().unwrap();
        store::recover(&*folder, 0, |_| true).unwrap().takeover.run(&*folder).unwrap();
        let (store, writer) = (Store::new(Limits::new(1 << 30, 1)), JournalWriter::new(folder.clone(), SERIES, mode));
        Self { store, writer, position: 0, file_start: 0, epoch: 0, folder, _parent: parent }
    }

    fn append(&mut self, messages: u64, body: &[u8]) {
        let (queue, parts) = (
            QueueAddress::new(0, QUEUE_ID, QueueKind::Durable),
            MessageParts { flags: Flags::PERSISTENT, ..sample::parts(body) },
        );
        for position in self.position..self.position + messages {
            self.store.record_enqueued(queue, position, NOW, Message::new(&parts).view());
        }
        self.position += messages;
        self.store.await_confirm();
        self.writer.add(self.store.take_append(NOW).expect("a confirm waits"));
        self.writer.work(NOW).unwrap().expect("the append is reported");
    }

    /// As a checkpoint of empty queues would, so that a long measurement does not fill the disk.
    fn replace_if_full(&mut self) {
        if self.store.journaled() - self.file_start >= self.store.limits.journal as u64 {
            let retire = Job::Retire { before_epoch: self.epoch, inherited: Arc::default() };
            assert!(retire.run(&*self.folder, SERIES).1.is_none());
            (self.epoch, self.file_start) = (self.store.rotate(), self.store.journaled());
        }
    }
}
