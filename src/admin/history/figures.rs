//! One sample of a queue or a vhost. What was not measured is `None`, so that it never reads as zero.

use std::{array, num::NonZeroU32, time::Duration};

use crate::{
    model::{Flow, Reading},
    queue::QueueReport,
};

/// RabbitMQ's names for the parts of a [`Depth`].
pub const DEPTHS: [&str; 3] = ["messages", "messages_ready", "messages_unacknowledged"];

/// RabbitMQ's names for the parts of [`Counts`], with the flows that each adds up.
pub const COUNTERS: [(&str, &[Flow]); 4] = [
    ("publish", &[Flow::Publish]),
    ("deliver_get", &[Flow::Deliver, Flow::DeliverNoAck, Flow::Get, Flow::GetNoAck]),
    ("ack", &[Flow::Ack]),
    ("redeliver", &[Flow::Redeliver]),
];

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Figures {
    pub depth: Option<Depth>,
    pub counts: Option<Counts>,
}

/// The numbers saturate, because 32 bits keep a whole sample at 64 bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Depth(pub [u32; DEPTHS.len()]);

#[derive(Clone, Copy, PartialEq)]
pub struct Counts {
    pub values: [u64; COUNTERS.len()],
    /// This identifies the processes that counted.
    source: u32,
    /// This is the round since which the counters have only risen. Counts can be compared only if they agree on it.
    since_round: NonZeroU32,
}

impl Figures {
    /// A sum lacks whatever either part lacks.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            depth: self.depth.zip(other.depth).map(|(own, other)| own.plus(other)),
            counts: self.counts.zip(other.counts).map(|(own, other)| own.plus(other)),
        }
    }
}

impl Depth {
    pub fn of(report: &QueueReport) -> Self {
        Self([report.messages(), report.ready, report.unacked].map(|count| count.try_into().unwrap_or(u32::MAX)))
    }

    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self(array::from_fn(|index| self.0[index].saturating_add(other.0[index])))
    }
}

impl Counts {
    /// `before` is the same series' sample from the round before.
    pub fn of(reading: &Reading, source: u32, round: NonZeroU32, before: Option<Figures>) -> Self {
        let values = COUNTERS.map(|(_, flows)| reading.count(flows));
        let has_only_risen = |before: &Self| before.values.iter().zip(values).all(|(then, now)| *then <= now);
        let continued = before.and_then(|it| it.counts).filter(|it| it.source == source).filter(has_only_risen);
        Self { values, source, since_round: continued.map_or(round, |before| before.since_round) }
    }

    /// Returns the rates per second, or `None` if the counters were reset or not read in between.
    pub fn rates_since(&self, earlier: &Self, elapsed: Duration) -> Option<[f64; COUNTERS.len()]> {
        let rate =
            |index: usize| self.values[index].saturating_sub(earlier.values[index]) as f64 / elapsed.as_secs_f64();
        self.continues(earlier).then(|| array::from_fn(rate))
    }

    pub fn continues(&self, earlier: &Self) -> bool {
        self.since_round == earlier.since_round
    }

    fn plus(self, other: Self) -> Self {
        let values = array::from_fn(|index| self.values[index] + other.values[index]);
        Self { values, since_round: self.since_round.max(other.since_round), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        admin::history::series::Sample,
        model::{Meter, Timestamp},
    };

    /// Each round has a source and a count of publishes, or is missed. Returns the rate from the first to the last.
    fn rate_over(rounds: &[Option<(u32, u64)>]) -> Option<f64> {
        let mut samples = Vec::new();
        for (round, number) in rounds.iter().zip(1..) {
            let counts = round.map(|(source, count)| {
                let mut meter = Meter::default();
                meter.add(Flow::Publish, count, Timestamp(0));
                Counts::of(&meter.read(Timestamp(0)), source, NonZeroU32::new(number).unwrap(), samples.last().copied())
            });
            samples.push(Figures { depth: None, counts });
        }
        Some(samples.last()?.counts?.rates_since(&samples[0].counts?, Duration::from_secs(10))?[0])
    }

    #[test]
    fn a_reset_another_source_or_a_missed_round_gives_no_rate() {
        assert_eq!(rate_over(&[Some((1, 100)), Some((1, 100)), Some((1, 150))]), Some(5.0));
        assert_eq!(rate_over(&[Some((1, 100)), Some((1, 20)), Some((1, 150))]), None);
        assert_eq!(rate_over(&[Some((1, 100)), Some((2, 9000))]), None);
        assert_eq!(rate_over(&[Some((1, 100)), None, Some((1, 150))]), None);
    }

    #[test]
    fn a_sample_has_the_documented_size() {
        assert_eq!(size_of::<Sample<Figures>>(), 64);
    }
}
