//! Finds out which queues a connection publishes to, without looking at every message of a fast one.
//!
//! A sampled publish stands for itself and for those up to the next sample or the end of the round. So the total is
//! exact, and only its split among different routes is an estimate.

use std::{mem, time::Duration};

use smallvec::SmallVec;

use crate::model::{QueueAddress, Timestamp};

const PERIOD: Duration = Duration::from_secs(1);
/// The first publishes of a period are all sampled. The longest gap then grows by one for each further this many.
const PUBLISHES_PER_STEP: u32 = 512;
const GAP_MAX: u32 = 128;

#[derive(Default)]
pub(super) struct RouteSampler {
    /// This many publishes are passed over before the next sample.
    to_skip: u32,
    /// The sample stands for this many publishes once `to_skip` is 0. It is 0 while there is no sample.
    gap: u32,
    routes: SmallVec<[QueueAddress; 2]>,
    publishes_in_period: u32,
    period_end: Timestamp,
}

impl RouteSampler {
    /// Call it for each publish. If it returns false, [`take`](Self::take) the last sample and [`begin`](Self::begin)
    /// the next.
    #[inline(always)]
    pub(super) fn skips(&mut self) -> bool {
        if self.to_skip == 0 {
            return false;
        }
        self.to_skip -= 1;
        true
    }

    /// `serial` must differ from one publish to the next.
    pub(super) fn begin(&mut self, routes: &[QueueAddress], serial: u64, now: Timestamp) {
        if now >= self.period_end {
            self.period_end = now + PERIOD;
            self.publishes_in_period = 0;
        }
        let gap_max = (1 + self.publishes_in_period / PUBLISHES_PER_STEP).min(GAP_MAX);
        // A fixed gap could always meet the same queue of a publisher that goes round its queues.
        let scrambled = (serial.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ serial).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32;
        self.to_skip = scrambled as u32 % gap_max;
        self.gap = self.to_skip + 1;
        self.routes = routes.into();
    }

    /// Ends the sample, if there is one. Gives its queues, and the number of publishes that it stands for.
    #[inline]
    pub(super) fn take(&mut self) -> Option<(SmallVec<[QueueAddress; 2]>, u32)> {
        if self.gap == 0 {
            return None;
        }
        let count = mem::take(&mut self.gap) - mem::take(&mut self.to_skip);
        self.publishes_in_period = self.publishes_in_period.saturating_add(count);
        Some((mem::take(&mut self.routes), count))
    }
}
