//! Gathers the removals of segments, so that they share one sync of the manifest.

use std::time::Duration;

use super::{Disk, Job, SPAN_MAX, SegmentId};
use crate::model::Timestamp;

const DELAY: Duration = Duration::from_millis(100);

/// Without this, a backlog would drain no faster than the disk syncs, because its loads wait behind its removals.
#[derive(Default)]
pub struct Removals {
    held: Vec<SegmentId>,
    due: Option<Timestamp>,
}

impl Removals {
    /// Gives the jobs to run now, in order.
    pub fn admit(&mut self, job: Job, disk: &dyn Disk, now: Timestamp) -> Vec<Job> {
        let must_follow = match &job {
            Job::Remove(id) if id.durable => {
                self.held.push(*id);
                self.due.get_or_insert(now + DELAY);
                return Vec::new();
            }
            Job::Write { id, .. } => {
                let may_overlap = |held: &SegmentId| held.first.abs_diff(id.first) < SPAN_MAX.into();
                self.held.iter().any(|held| held.queue == id.queue && may_overlap(held))
            }
            // Its sync of the folder makes the removals last.
            Job::Retire { .. } => true,
            _ => false,
        };
        let mut jobs = if must_follow { self.take(disk) } else { Vec::new() };
        jobs.push(job);
        jobs
    }

    /// When to call [`take`](Self::take).
    pub fn deadline(&self) -> Option<Timestamp> {
        self.due
    }

    pub fn take(&mut self, disk: &dyn Disk) -> Vec<Job> {
        if self.due.take().is_some() {
            // After a failure each job tries again for itself, and reports it.
            let _ = disk.manifest().release(self.held.iter().map(|id| id.path()));
        }
        std::mem::take(&mut self.held).into_iter().map(Job::Remove).collect()
    }
}
