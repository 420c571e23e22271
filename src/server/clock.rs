//! The time that the core is given.

use std::time::{Duration, Instant, SystemTime};

use crate::model::Timestamp;

/// Starts at the wall clock's time and counts on from there, so that a jump of that clock fires no deadline.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    started: Instant,
    started_at: Timestamp,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self { started: Instant::now(), started_at: wall_time() }
    }

    pub(super) fn now(self) -> Timestamp {
        self.started_at + self.started.elapsed()
    }

    /// Returns the milliseconds by which the wall clock has been set forward since the start. `now` has just been read,
    /// and a pause since then can only make stored messages look younger.
    pub(super) fn offset_at(self, now: Timestamp) -> i64 {
        wall_time().0.cast_signed() - now.0.cast_signed()
    }

    pub(super) fn instant(self, time: Timestamp) -> Instant {
        self.started + time.since(self.started_at)
    }
}

fn wall_time() -> Timestamp {
    Timestamp::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO)
}
