//! Each shard has two threads that do its blocking disk I/O. The journal has one to itself, so that no
//! confirm waits behind a segment.

use std::{
    io,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Instant,
};

use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{Clock, DataDir, ShardInput, disk_watch::Failures};
use crate::{
    admin::SyncTimes,
    model::Timestamp,
    store::{Append, Job, JobQueue, JournalSeries, JournalWriter, Report, Store, StoreError, SyncMode},
};

/// The shard submits its disk work here. The threads finish their work and end when this is dropped.
pub(super) struct DiskQueue {
    appends: flume::Sender<Append>,
    jobs: flume::Sender<Job>,
}

pub(super) struct DiskThreads {
    journal: JoinHandle<Result<(), StoreError>>,
    segments: JoinHandle<()>,
}

#[derive(Clone)]
pub(super) struct DiskContext {
    pub(super) folder: Arc<DataDir>,
    pub(super) series: JournalSeries,
    pub(super) sync: SyncMode,
    pub(super) clock: Clock,
    pub(super) mesh: Mesh<ShardInput>,
    pub(super) failures: Failures,
    pub(super) sync_times: Arc<Mutex<SyncTimes>>,
}

impl DiskQueue {
    pub(super) fn submit(&self, store: &mut Store, now: Timestamp) {
        if let Some(append) = store.take_append(now) {
            self.appends.send(append).expect("the journal's thread outlives its shard");
        }
        for job in store.take_jobs() {
            self.jobs.send(job).expect("the segments' thread outlives its shard");
        }
    }
}

impl DiskThreads {
    pub(super) fn spawn(context: DiskContext) -> io::Result<(DiskQueue, Self)> {
        let named = |name| thread::Builder::new().name(format!("{name}{}", context.series.shard));
        let (journal, segments) = (named("journal"), named("segments"));
        let (appends, to_append) = flume::unbounded();
        let (jobs, to_run) = flume::unbounded();
        let journal_context = context.clone();
        let journal = journal.spawn(move || journal_context.write_journal(&to_append))?;
        let segments = segments.spawn(move || context.run_jobs(&to_run))?;
        Ok((DiskQueue { appends, jobs }, Self { journal, segments }))
    }

    /// Fails unless everything that the shard recorded is on the disk.
    pub(super) fn join(self) -> Result<(), StoreError> {
        self.segments.join().expect("the segments' thread does not panic");
        self.journal.join().expect("the journal's thread does not panic")
    }
}

impl DiskContext {
    fn write_journal(&self, appends: &flume::Receiver<Append>) -> Result<(), StoreError> {
        let mut writer = JournalWriter::new(self.folder.clone(), self.series, self.sync);
        loop {
            let first = match writer.deadline() {
                Some(deadline) => appends.recv_deadline(self.clock.instant(deadline)),
                None => appends.recv().map_err(RecvTimeoutError::from),
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return writer.close();
            }
            for append in first.into_iter().chain(appends.drain()) {
                writer.add(append);
            }
            let was_synced = writer.is_synced();
            let start = Instant::now();
            match writer.work(self.clock.now()) {
                Ok(report) => self.report(report, None),
                Err(error) => self.report(None, Some(error)),
            }
            if !was_synced
                && writer.is_synced()
                && let Ok(mut times) = self.sync_times.lock()
            {
                times.record(start.elapsed().as_micros() as u64);
            }
        }
    }

    fn run_jobs(&self, submitted: &flume::Receiver<Job>) {
        let disk = &*self.folder;
        let mut jobs = JobQueue::default();
        loop {
            let first = match jobs.deadline() {
                Some(deadline) if deadline <= self.clock.now() => None,
                Some(deadline) => submitted.recv_deadline(self.clock.instant(deadline)).ok(),
                None => submitted.recv().ok(),
            };
            let is_stopping = submitted.is_disconnected();
            let now = self.clock.now();
            for job in first.into_iter().chain(submitted.drain()) {
                jobs.push(job, now);
            }
            match jobs.pop(disk, if is_stopping { Timestamp::NEVER } else { now }) {
                Some(job) => {
                    let (report, error) = job.run(disk, self.series);
                    self.report(report, error);
                }
                None if is_stopping => return,
                None => {}
            }
        }
    }

    fn report(&self, report: Option<Report>, error: Option<StoreError>) {
        if let Some(report) = report {
            self.mesh.send(self.series.shard.into(), ShardInput::Report(report));
        }
        if let Some(error) = error {
            self.failures.send(error).expect("the watch outlives those that report to it");
        }
    }
}
