//! Decides in which order a shard's segment jobs run.
//!
//! Consumers wait for loads and publishers wait for writes, but nobody waits for a clean-up: a removal or a rewrite.
//! So each of the three kinds has a queue, and the queues take turns. A purge of a long backlog then delays another
//! queue's load by one removal, and not by all of them.

use std::{collections::VecDeque, time::Duration};

use super::{Disk, Job, SegmentId};
use crate::model::Timestamp;

/// Removals are collected for this long, so that they share one sync of the manifest.
const REMOVAL_DELAY: Duration = Duration::from_millis(100);

const LOADS: usize = 0;
const WRITES: usize = 1;
const CLEAN_UPS: usize = 2;

/// Jobs of one kind run in order. A clean-up also follows every earlier load and write, which may be of its segment.
#[derive(Default)]
pub struct JobQueue {
    /// There is one queue for each kind. Each job comes with its place in the order of arrival.
    queues: [VecDeque<(u64, Job)>; 3],
    arrivals: u64,
    last_kind: usize,
    delayed_removals: Vec<SegmentId>,
    delayed_purge: Option<Job>,
    removals_due: Option<Timestamp>,
}

impl JobQueue {
    pub fn push(&mut self, job: Job, now: Timestamp) {
        let kind = match job {
            Job::Remove(id) if id.durable => {
                self.delayed_removals.push(id);
                self.removals_due.get_or_insert(now + REMOVAL_DELAY);
                return;
            }
            // A removal that came after it could hit a file of the queue's next replica.
            Job::Purge(_) => {
                self.delayed_purge = Some(job);
                self.removals_due.get_or_insert(now);
                return;
            }
            Job::Load { .. } => LOADS,
            // Until the old journals are retired, they take up the disk and lengthen a restart.
            Job::Write { .. } | Job::WritePack { .. } | Job::Retire { .. } => WRITES,
            Job::Shrink { .. } | Job::Persist { .. } | Job::Remove(_) | Job::RemoveUnfinished { .. } => CLEAN_UPS,
        };
        self.add(kind, job);
    }

    /// Returns the job to run now. With [`Timestamp::NEVER`] no job is delayed, which suits a shutdown.
    pub fn pop(&mut self, disk: &dyn Disk, now: Timestamp) -> Option<Job> {
        if self.removals_due.take_if(|due| *due <= now).is_some() {
            // After a failure each job tries again for itself, and reports it.
            let _ = disk.manifest().release(self.delayed_removals.iter().map(|id| id.path()));
            for id in std::mem::take(&mut self.delayed_removals) {
                self.add(CLEAN_UPS, Job::Remove(id));
            }
            if let Some(purge) = self.delayed_purge.take() {
                self.add(CLEAN_UPS, purge);
            }
        }
        let mut in_turn = (1..=3).map(|step| (self.last_kind + step) % 3);
        self.last_kind = in_turn.find(|kind| self.may_run(*kind))?;
        let queue = &mut self.queues[self.last_kind];
        let (_, job) = queue.pop_front()?;
        if queue.is_empty() {
            queue.shrink_to(64);
        }
        Some(job)
    }

    /// Returns when [`pop`](Self::pop) next has a job.
    pub fn deadline(&self) -> Option<Timestamp> {
        if self.queues.iter().all(VecDeque::is_empty) { self.removals_due } else { Some(Timestamp::default()) }
    }

    fn add(&mut self, kind: usize, job: Job) {
        self.arrivals += 1;
        self.queues[kind].push_back((self.arrivals, job));
    }

    fn may_run(&self, kind: usize) -> bool {
        let first_arrival = |kind: usize| self.queues[kind].front().map_or(u64::MAX, |(arrival, _)| *arrival);
        if kind == CLEAN_UPS {
            first_arrival(CLEAN_UPS) < first_arrival(LOADS).min(first_arrival(WRITES))
        } else {
            !self.queues[kind].is_empty()
        }
    }
}
