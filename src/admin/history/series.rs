//! Many series of samples on one timeline, which gets coarser with age.

use std::time::Duration;

use crate::model::{IdMap, Timestamp};

const AGE_MAX: Duration = Duration::from_hours(24);

/// Up to each age, the timeline keeps one sample for each step. Each step is a multiple of the one before, so a sample
/// that a later tier needs survives the earlier ones.
pub const TIERS: [Tier; 3] = [
    Tier { age: Duration::from_mins(10), step: Duration::from_secs(5) },
    Tier { age: Duration::from_hours(1), step: Duration::from_secs(30) },
    Tier { age: AGE_MAX, step: Duration::from_mins(5) },
];

pub struct Tier {
    pub age: Duration,
    pub step: Duration,
}

pub struct History<Value> {
    /// The times of the rounds that are kept, oldest first.
    times: Vec<Timestamp>,
    series: IdMap<u64, Series<Value>>,
    samples_max: usize,
}

pub(super) struct Sample<Value> {
    time: Timestamp,
    value: Value,
}

struct Series<Value> {
    /// Each value holds until the next one, so an idle object takes one sample however long it is watched.
    changes: Vec<Sample<Value>>,
    is_in_round: bool,
}

/// Returns the time between the samples that are kept at this age.
fn step_at(age: Duration) -> Duration {
    let [.., last] = &TIERS;
    TIERS.iter().find(|tier| age <= tier.age).unwrap_or(last).step
}

impl<Value: Copy + PartialEq> History<Value> {
    /// After each round, the samples take at most `size_max` bytes, plus two samples for each series.
    pub fn new(size_max: usize) -> Self {
        Self { times: Vec::new(), series: IdMap::default(), samples_max: size_max / size_of::<Sample<Value>>() }
    }

    /// Adds to the round at `time`. Readers see the value once that round has finished.
    pub fn record(&mut self, key: u64, time: Timestamp, value: Value) {
        let series = self.series.entry(key).or_insert_with(|| Series { changes: Vec::new(), is_in_round: true });
        series.is_in_round = true;
        if series.changes.last().is_none_or(|last| last.value != value) {
            // Spare capacity would be outside the bound.
            series.changes.reserve_exact(1);
            series.changes.push(Sample { time, value });
        }
    }

    /// Forgets the series that got no value in this round, and the samples that are no longer needed.
    pub fn finish_round(&mut self, time: Timestamp) {
        self.series.retain(|_, series| std::mem::take(&mut series.is_in_round));
        self.series.shrink_to_fit();
        self.times.retain(|earlier| time.since(*earlier) <= AGE_MAX);
        self.times.push(time);
        // When memory is short, longer steps let every series still cover the whole day.
        let mut stretch = 1;
        while self.thin_out(time, stretch) > self.samples_max && self.times.len() > 2 {
            stretch *= 2;
        }
    }

    pub fn latest(&self, key: u64) -> Option<Value> {
        Some(self.series.get(&key)?.changes.last()?.value)
    }

    /// Returns the times of the rounds that are at most `age` old, from when the first of these series began. They are
    /// as far apart as the oldest are, so that all rates are averaged alike. The newest is always included.
    pub fn times(&self, keys: &[u64], now: Timestamp, age: Duration) -> Vec<Timestamp> {
        let starts = keys.iter().filter_map(|key| Some(self.series.get(key)?.changes.first()?.time));
        let Some(start) = starts.min() else { return Vec::new() };
        let age = age.min(now.since(start));
        let (mut times, step) = (self.times.clone(), step_at(age));
        times.retain(|time| now.since(*time) <= age);
        keep_one_for_each_step(&mut times, |_| step);
        times
    }

    /// Returns the time of the last round that was no later than `time`.
    pub fn round_at(&self, time: Timestamp) -> Option<Timestamp> {
        self.times[..self.times.partition_point(|round| *round <= time)].last().copied()
    }

    /// Returns `None` if the series began after that round.
    pub fn value(&self, key: u64, round: Timestamp) -> Option<Value> {
        let changes = &self.series.get(&key)?.changes;
        changes[..changes.partition_point(|change| change.time <= round)].last().map(|change| change.value)
    }

    /// Multiplies each tier's step by `stretch`. Returns the number of samples left, apart from each series' first.
    fn thin_out(&mut self, now: Timestamp, stretch: u32) -> usize {
        keep_one_for_each_step(&mut self.times, |time| step_at(now.since(time)) * stretch);
        self.series.values_mut().map(|series| series.keep_needed(&self.times) - 1).sum()
    }
}

impl<Value> Series<Value> {
    /// Keeps the changes that give the value at one of the `times`, and returns their number.
    fn keep_needed(&mut self, times: &[Timestamp]) -> usize {
        // Of the changes that lead up to the same round, only the last can be read.
        let next_round = |change: &Sample<Value>| times.partition_point(|time| *time < change.time);
        self.changes.dedup_by(|later, kept| {
            let is_replaced = next_round(later) == next_round(kept);
            if is_replaced {
                std::mem::swap(later, kept);
            }
            is_replaced
        });
        self.changes.shrink_to_fit();
        self.changes.len()
    }
}

/// Keeps the first time in each step, and the newest. Steps count from the epoch, so the choice does not move.
fn keep_one_for_each_step(times: &mut Vec<Timestamp>, step_of: impl Fn(Timestamp) -> Duration) {
    let newest = times.last().copied();
    times.dedup_by(|time, kept| {
        let step = step_of(*time).as_millis() as u64;
        time.0 / step == kept.0 / step && Some(*time) != newest
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_800_000_000;
    const DAY: u64 = 86_400;

    fn at(second: u64) -> Timestamp {
        Timestamp((START + second) * 1000)
    }

    /// Runs a round every `step` seconds. Each series gets the value that its key and the second give.
    fn run(history: &mut History<u64>, seconds: u64, step: usize, keys: u64, value: impl Fn(u64, u64) -> u64) {
        for second in (0..=seconds).step_by(step) {
            for key in 0..keys {
                history.record(key, at(second), value(key, second));
            }
            history.finish_round(at(second));
        }
    }

    #[test]
    fn each_tier_is_whole_and_exact_after_more_than_a_day() {
        let (mut history, end) = (History::new(1 << 20), DAY + 3600);
        run(&mut history, end, 5, 2, |key, second| key * second);
        for Tier { age, step } in TIERS {
            let seconds = Vec::from_iter((end - age.as_secs()..=end).step_by(step.as_secs() as usize));
            assert_eq!(history.times(&[0, 1], at(end), age), Vec::from_iter(seconds.iter().copied().map(at)));
            for second in seconds {
                assert_eq!([history.value(0, at(second)), history.value(1, at(second))], [Some(0), Some(second)]);
            }
        }
        assert_eq!(history.round_at(at(end - DAY - 1)), None);
        assert_eq!(history.series[&0].changes.capacity(), 1);
        assert!(history.series[&1].changes.capacity() <= 500);
    }

    #[test]
    fn busy_series_get_coarser_to_fit_and_still_cover_the_day() {
        let mut history = History::new(1000 * size_of::<Sample<u64>>());
        run(&mut history, DAY, 60, 20, |key, second| key + second);
        assert!(history.series.values().map(|series| series.changes.capacity()).sum::<usize>() <= 1020);
        let times = history.times(&[7], at(DAY), AGE_MAX);
        assert!(times.len() >= 20);
        assert_eq!([times[0], times[times.len() - 1]], [at(0), at(DAY)]);
        for time in times {
            assert_eq!(history.value(7, time), Some(7 + time.0 / 1000 - START));
        }
    }

    #[test]
    fn a_series_has_no_values_before_it_begins_or_after_it_is_left_out() {
        let mut history = History::new(1 << 20);
        run(&mut history, 10, 5, 1, |_, _| 3);
        history.record(1, at(15), 4);
        history.finish_round(at(15));
        assert_eq!([history.value(1, at(10)), history.value(1, at(15))], [None, Some(4)]);
        assert_eq!(history.times(&[1], at(15), AGE_MAX), [at(15)]);
        assert_eq!(history.latest(0), None);
    }
}
