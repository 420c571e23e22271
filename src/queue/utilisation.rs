//! Measures the share of time in which a queue's consumers could take every message at once.

use crate::model::Timestamp;

/// A moment's weight in the average falls by a factor of e in this time.
const TIME_CONSTANT_SECONDS: f32 = 5.0;

/// The average is brought up to date only when the state changes, so a steady queue does no work for it.
#[derive(Clone, Copy)]
pub(super) struct Utilisation {
    /// Messages are ready, and no consumer has room for one.
    awaits_consumers: bool,
    /// The average as it was at `since`.
    average: f32,
    since: Timestamp,
}

impl Utilisation {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { awaits_consumers: false, average: 1.0, since: now }
    }

    #[inline]
    pub(super) fn update(&mut self, awaits_consumers: bool, now: Timestamp) {
        if awaits_consumers != self.awaits_consumers {
            if now != self.since {
                self.average = self.average_at(now);
                self.since = now;
            }
            self.awaits_consumers = awaits_consumers;
        }
    }

    pub(super) fn read(self, now: Timestamp) -> f64 {
        self.average_at(now).into()
    }

    #[cold]
    fn average_at(self, now: Timestamp) -> f32 {
        let present = if self.awaits_consumers { 0.0 } else { 1.0 };
        let weight_of_past = (-now.since(self.since).as_secs_f32() / TIME_CONSTANT_SECONDS).exp();
        present + (self.average - present) * weight_of_past
    }
}
