//! Says since when a queue has been idle if nobody has used it since the start, so that it has no state on its shard.

use crate::model::Timestamp;

const MARKS_MAX: usize = 64;

/// Queue ids only rise. Each mark has the next id, and a time at which every queue with a lower one existed.
#[derive(Default)]
pub(super) struct UnusedQueues(Vec<(u64, Timestamp)>);

impl UnusedQueues {
    /// The time is never before the queue was declared, so a new queue cannot pass for an abandoned one.
    pub(super) fn since(&mut self, id: u64, next_id: u64, now: Timestamp) -> Timestamp {
        if let Some((_, time)) = self.0.iter().find(|(next, _)| id < *next) {
            return *time;
        }
        self.0.truncate(MARKS_MAX - 1);
        self.0.push((next_id, now));
        now
    }
}
