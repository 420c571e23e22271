//! Finds out which queues a connection publishes to, without looking at every message of a fast one.
//!
//! A sampled publish stands for itself and for those up to the next sample. So the total is exact, and only its split
//! among different routes is an estimate.
//!
//! The gaps are random, and go on from one read of the socket to the next. Otherwise the samples could always meet the
//! same queue of a publisher that goes round its queues, or the first message of each batch.

use std::{mem, time::Duration};

use smallvec::SmallVec;

use crate::model::{QueueAddress, Timestamp};

/// No sample outlasts its period, so a publisher that has slowed down is followed exactly again.
pub(super) const PERIOD: Duration = Duration::from_secs(1);
/// The first publishes of a period are all sampled. The longest gap then grows by one for each further this many.
const PUBLISHES_PER_STEP: u32 = 512;
const GAP_MAX: u32 = 128;

#[derive(Default)]
pub(super) struct RouteSampler {
    /// This many publishes are passed over before the next sample.
    to_skip: u32,
    /// These are the sample's publishes that have not been taken, including those still to be passed over.
    untaken: u32,
    routes: SmallVec<[QueueAddress; 2]>,
    publishes_in_period: u32,
    period_end: Timestamp,
}

impl RouteSampler {
    /// Call it for each publish. If it returns false, [`take`](Self::take) the rest of the last sample and
    /// [`begin`](Self::begin) the next.
    #[inline(always)]
    pub(super) fn skips(&mut self, now: Timestamp) -> bool {
        if self.to_skip == 0 || now >= self.period_end {
            return false;
        }
        self.to_skip -= 1;
        true
    }

    /// `serial` must differ from one publish to the next. Returns true for the period's first sample that may be
    /// followed by a gap.
    pub(super) fn begin(&mut self, routes: &[QueueAddress], serial: u64, now: Timestamp) -> bool {
        if now >= self.period_end {
            self.period_end = now + PERIOD;
            self.publishes_in_period = 0;
        }
        let gap_max = (1 + self.publishes_in_period / PUBLISHES_PER_STEP).min(GAP_MAX);
        let scrambled = (serial.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ serial).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32;
        self.to_skip = scrambled as u32 % gap_max;
        self.untaken = self.to_skip + 1;
        self.routes = routes.into();
        self.publishes_in_period == PUBLISHES_PER_STEP
    }

    /// Gives the sample's queues, and the number of publishes that it has stood for since the last call.
    #[inline]
    pub(super) fn take(&mut self) -> Option<(SmallVec<[QueueAddress; 2]>, u32)> {
        let count = mem::replace(&mut self.untaken, self.to_skip) - self.to_skip;
        if count == 0 {
            return None;
        }
        self.publishes_in_period = self.publishes_in_period.saturating_add(count);
        let routes = if self.to_skip == 0 { mem::take(&mut self.routes) } else { self.routes.clone() };
        Some((routes, count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::QueueKind;

    /// A route's number is the count of its queues.
    #[derive(Default)]
    struct Publisher {
        sampler: RouteSampler,
        serial: u64,
        counts: [u32; 8],
    }

    impl Publisher {
        fn publish(&mut self, route: usize, now: Timestamp) {
            self.serial += 1;
            if !self.sampler.skips(now) {
                self.flush();
                self.sampler.begin(&vec![QueueAddress::new(0, 1, QueueKind::Transient); route], self.serial, now);
            }
        }

        fn flush(&mut self) {
            if let Some((routes, count)) = self.sampler.take() {
                self.counts[routes.len()] += count;
            }
        }
    }

    #[test]
    fn routes_in_turn_get_equal_shares_however_they_are_batched() {
        const TOTAL: u32 = 840_000;
        for (routes, batch) in [(2, 1), (2, 2), (3, 3), (8, 8), (8, 64), (7, 1000)] {
            let mut publisher = Publisher::default();
            for number in 0..TOTAL {
                publisher.publish((number % routes) as usize, Timestamp(u64::from(number / 200)));
                if (number + 1) % batch == 0 {
                    publisher.flush();
                }
            }
            assert_eq!(publisher.counts.iter().sum::<u32>(), TOTAL);
            for count in &publisher.counts[..routes as usize] {
                assert!(count.abs_diff(TOTAL / routes) < TOTAL / routes / 10, "{batch}: {:?}", publisher.counts);
            }
        }
    }

    #[test]
    fn sample_does_not_stand_for_publishes_after_its_period() {
        let mut publisher = Publisher::default();
        (0..100_000).for_each(|_| publisher.publish(0, Timestamp(0)));
        (0..3).for_each(|_| publisher.publish(1, Timestamp(0) + PERIOD));
        publisher.flush();
        assert_eq!(publisher.counts[..2], [100_000, 3]);
    }
}
