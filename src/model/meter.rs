//! Counters that remember just enough to give a rate on demand.
//!
//! Nothing samples a meter in the background, so an idle one costs no time.

use std::{array, ops::AddAssign, time::Duration};

use serde::{Deserialize, Serialize};

use super::Timestamp;

/// A rate covers the current slot of time and the one before.
const SLOT_MILLISECONDS: u64 = 2500;
const FLOWS: usize = Flow::BytesOut as usize + 1;

#[derive(Clone, Copy)]
pub enum Flow {
    Publish,
    Deliver,
    DeliverNoAck,
    Ack,
    Redeliver,
    /// This counts once for each queue that a publish reaches.
    Route,
    PublishToConfirm,
    Confirm,
    Get,
    GetNoAck,
    GetEmpty,
    ReturnUnroutable,
    DropUnroutable,
    BytesIn,
    BytesOut,
}

// With the fields in this order, the message path touches only one cache line.
#[derive(Clone, Default)]
#[repr(C)]
pub struct Meter {
    slot_end: Timestamp,
    counts: [u64; FLOWS],
    /// The counts when the previous slot began, and when this one did.
    slot_starts: [[u64; FLOWS]; 2],
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Reading {
    counts: [u64; FLOWS],
    rates: [f32; FLOWS],
}

/// A meter for the rate of one flow, where there are too many to give each a [`Meter`].
#[derive(Clone, Copy, Default)]
pub struct Rate {
    slot_end: Timestamp,
    /// The counts of the previous slot and of this one.
    counts: [u32; 2],
}

impl Flow {
    pub fn delivery(no_ack: bool) -> Self {
        if no_ack { Self::DeliverNoAck } else { Self::Deliver }
    }

    pub fn get(no_ack: bool) -> Self {
        if no_ack { Self::GetNoAck } else { Self::Get }
    }
}

impl Meter {
    #[inline]
    pub fn add(&mut self, flow: Flow, count: u64, now: Timestamp) {
        if now >= self.slot_end {
            self.begin_slot(now);
        }
        self.counts[flow as usize] += count;
    }

    pub fn read(&self, now: Timestamp) -> Reading {
        let mut meter = self.clone();
        meter.add(Flow::Publish, 0, now);
        let seconds = seconds_covered(meter.slot_end, now);
        let rates = array::from_fn(|flow| (meter.counts[flow] - meter.slot_starts[0][flow]) as f32 / seconds);
        Reading { counts: meter.counts, rates }
    }

    /// Nothing has been counted since this time, which is at most one slot after the last count.
    pub fn unchanged_since(&self) -> Timestamp {
        self.slot_end
    }

    #[cold]
    fn begin_slot(&mut self, now: Timestamp) {
        let (end, follows_directly) = next_slot(self.slot_end, now);
        self.slot_starts = [if follows_directly { self.slot_starts[1] } else { self.counts }, self.counts];
        self.slot_end = end;
    }
}

impl Rate {
    /// A rate covers at most this long.
    pub const WINDOW_MAX: Duration = Duration::from_millis(2 * SLOT_MILLISECONDS);

    #[inline]
    pub fn add(&mut self, count: u32, now: Timestamp) {
        if now >= self.slot_end {
            let (end, follows_directly) = next_slot(self.slot_end, now);
            *self = Self { slot_end: end, counts: [if follows_directly { self.counts[1] } else { 0 }, 0] };
        }
        self.counts[1] = self.counts[1].saturating_add(count);
    }

    /// Gives the rate per second.
    pub fn read(mut self, now: Timestamp) -> f64 {
        self.add(0, now);
        (f64::from(self.counts[0]) + f64::from(self.counts[1])) / f64::from(seconds_covered(self.slot_end, now))
    }
}

/// Gives the end of the slot that `now` is in, and whether that slot directly follows the one that ended at `slot_end`.
fn next_slot(slot_end: Timestamp, now: Timestamp) -> (Timestamp, bool) {
    let end = (now.0 / SLOT_MILLISECONDS + 1) * SLOT_MILLISECONDS;
    (Timestamp(end), end == slot_end.0 + SLOT_MILLISECONDS)
}

/// Gives the time from the start of the previous slot until `now`.
fn seconds_covered(slot_end: Timestamp, now: Timestamp) -> f32 {
    (now.0 + 2 * SLOT_MILLISECONDS).saturating_sub(slot_end.0).max(1) as f32 / 1000.0
}

impl Reading {
    pub fn count(&self, flows: &[Flow]) -> u64 {
        flows.iter().map(|flow| self.counts[*flow as usize]).sum()
    }

    /// Gives the rate per second.
    pub fn rate(&self, flows: &[Flow]) -> f64 {
        flows.iter().map(|flow| f64::from(self.rates[*flow as usize])).sum()
    }

    /// Keeps the counts and sets the rates to zero, for something that has ended.
    #[must_use]
    pub fn at_rest(self) -> Self {
        Self { counts: self.counts, ..Self::default() }
    }
}

impl AddAssign<&Self> for Reading {
    fn add_assign(&mut self, other: &Self) {
        for flow in 0..FLOWS {
            self.counts[flow] += other.counts[flow];
            self.rates[flow] += other.rates[flow];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_flow_reads_as_its_rate_and_then_dies_away() {
        let mut meter = Meter::default();
        (10_000..20_000).for_each(|now| meter.add(Flow::Ack, 3, Timestamp(now)));
        let rate_at = |now| meter.read(Timestamp(now)).rate(&[Flow::Ack]);
        assert_eq!([rate_at(20_000), rate_at(22_500), rate_at(90_000)], [3000.0, 0.0, 0.0]);
        assert_eq!(meter.read(Timestamp(90_000)).count(&[Flow::Ack]), 30_000);
    }
}
