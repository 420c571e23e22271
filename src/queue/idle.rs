//! Decides when `x-expires` deletes a queue that has no consumers.

use std::time::Duration;

use crate::model::Timestamp;

pub(super) struct IdleTimer {
    pub(super) last_used: Timestamp,
    /// The queue is not deleted before this time.
    pub(super) kept_until: Timestamp,
    /// A consumer's subscription waits for a commit, and the deletion must wait with it.
    pub(super) expects_consumer: bool,
}

impl IdleTimer {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { last_used: now, kept_until: Timestamp::default(), expects_consumer: false }
    }

    #[inline]
    pub(super) fn deadline(&self, expires: Option<Duration>) -> Timestamp {
        match expires {
            Some(idle_time) if !self.expects_consumer => self.kept_until.max(self.last_used + idle_time),
            _ => Timestamp::NEVER,
        }
    }
}
