//! The threads that wait for the disk, and the one that blocks publishers while it fails.

use std::{sync::Arc, time::Duration};

use shardmq::internals::{
    model::{DiskAlarm, ShardId, Timestamp},
    store::{Append, Job, JobQueue, JournalSeries, JournalWriter, Report, StoreError, SyncMode},
};

use super::mail::{Envelope, Letter, Outgoing};
use crate::{
    disk::{Health, SimulatedDisk},
    machine::Machine,
};

const FAILURE_MEMORY: Duration = Duration::from_millis(2500);

/// The two of one shard.
pub struct DiskThreads {
    pub appends: Vec<Append>,
    pub jobs: JobQueue,
    pub has_journal_failed: bool,
    series: JournalSeries,
    journal: JournalWriter,
}

impl DiskThreads {
    pub fn new(disk: &SimulatedDisk, series: JournalSeries, sync: SyncMode) -> Self {
        let journal = JournalWriter::new(Arc::new(disk.clone()), series, sync);
        Self { appends: Vec::new(), jobs: JobQueue::default(), has_journal_failed: false, series, journal }
    }

    pub fn journal_deadline(&self) -> Option<Timestamp> {
        self.journal.deadline()
    }

    pub fn is_job_ready(&self, now: Timestamp) -> bool {
        self.jobs.deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn is_journal_ready(&self, now: Timestamp) -> bool {
        !self.appends.is_empty() || self.journal_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn write_journal(&mut self, machine: &mut Machine, outgoing: &mut Outgoing) {
        self.appends.drain(..).for_each(|append| self.journal.add(append));
        match self.journal.work(machine.now) {
            Ok(report) => {
                machine.has_refused_a_journal |= matches!(report, Some(Report::JournaledWithoutMessages { .. }));
                self.tell(report, None, outgoing);
            }
            Err(error) => {
                self.has_journal_failed = true;
                machine.has_refused_a_journal |= machine.disk.health() != Health::Good || error.is_disk_full();
                machine.coverage.count("failed journal write");
                self.tell(None, Some(error), outgoing);
            }
        }
    }

    pub fn run_job(&mut self, machine: &mut Machine, outgoing: &mut Outgoing) {
        let Some(job) = self.jobs.pop(&machine.disk, machine.now) else { return };
        match &job {
            Job::Write { segment, shared_body, .. } => {
                trace!("  segment write of {:x?}", segment.id);
                machine.coverage.count("segment write");
                machine.coverage.count_if(shared_body.is_some(), "shared segment");
            }
            Job::WritePack { segments, .. } => {
                trace!("  pack write of {:x?}", Vec::from_iter(segments.iter().map(|(_, segment)| segment.id)));
                machine.coverage.count("pack write");
            }
            Job::Load { id, wanted, .. } => {
                trace!("  segment load of {id:x?} from {:x}", wanted.from);
                machine.coverage.count("segment load");
                machine.coverage.count_if(wanted.bookmark.is_some(), "segment load from a bookmark");
            }
            _ => {}
        }
        let (report, error) = job.run(&machine.disk, self.series);
        machine.coverage.count_if(error.is_some(), "failed job");
        self.tell(report, error, outgoing);
    }

    pub fn close(mut self, disk: &SimulatedDisk) -> Result<(), StoreError> {
        while let Some(job) = self.jobs.pop(disk, Timestamp::NEVER) {
            job.run(disk, self.series);
        }
        self.journal.close()
    }

    fn tell(&self, report: Option<Report>, error: Option<StoreError>, outgoing: &mut Outgoing) {
        outgoing.add(report.map(|report| Letter::ToShard(self.series.shard, Envelope::Report(report))));
        outgoing.add(error.map(Letter::Failure));
    }
}

#[derive(Default)]
pub struct DiskWatch {
    pub is_low_on_space: bool,
    /// Space is so low that a replica takes no backlog.
    pub is_very_low: bool,
    pub is_hung: bool,
    /// A planted fault: the watch raises no alarm.
    pub is_silent: bool,
    failing_until: Timestamp,
    pub announced: Option<DiskAlarm>,
}

impl DiskWatch {
    pub fn note_failure(&mut self, error: &StoreError, now: Timestamp) {
        trace!("{error}");
        require!(!error.is_fatal(), Storage, "{error}");
        self.failing_until = now + FAILURE_MEMORY;
    }

    pub fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        Some(self.failing_until).filter(|until| *until > now)
    }

    pub fn is_ready(&self, now: Timestamp) -> bool {
        self.alarm(now) != self.announced
    }

    pub fn announce(&mut self, shard_count: usize, now: Timestamp, outgoing: &mut Outgoing) {
        self.announced = self.alarm(now);
        outgoing.add((0..shard_count).map(|shard| Letter::ToShard(shard as ShardId, Envelope::Alarm(self.announced))));
    }

    fn alarm(&self, now: Timestamp) -> Option<DiskAlarm> {
        let alarm = match (self.is_hung, now < self.failing_until, self.is_low_on_space) {
            (true, ..) => DiskAlarm::Hung,
            (_, true, true) => DiskAlarm::OutOfSpace,
            (_, true, false) => DiskAlarm::Failing,
            (_, false, true) if self.is_very_low => DiskAlarm::VeryLowSpace,
            (_, false, true) => DiskAlarm::LowSpace,
            (_, false, false) => return None,
        };
        (!self.is_silent).then_some(alarm)
    }
}
