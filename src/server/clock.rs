//! The time that the core is given.

use std::time::{Duration, Instant, SystemTime};

use crate::model::Timestamp;

/// Reads the wall clock once and counts on from there, so that a jump of it fires no deadline.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    started: Instant,
    started_at: Timestamp,
}

impl Clock {
    pub(super) fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
        Self { started: Instant::now(), started_at: Timestamp::default() + since_epoch }
    }

    pub(super) fn now(self) -> Timestamp {
        self.started_at + self.started.elapsed()
    }

    pub(super) fn instant(self, time: Timestamp) -> Instant {
        self.started + time.since(self.started_at)
    }
}
