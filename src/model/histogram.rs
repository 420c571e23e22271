//! A histogram with exponential buckets.

use std::ops::AddAssign;

const BUCKETS: usize = 8;

/// The first bucket takes values up to `LEAST`, and each next one up to `FACTOR` times as much.
#[derive(Clone, Copy, Default)]
pub struct Histogram<const LEAST: u64, const FACTOR: u64> {
    pub sum: u64,
    /// The last bucket takes every value that is too large for the others.
    counts: [u64; BUCKETS + 1],
}

impl<const LEAST: u64, const FACTOR: u64> Histogram<LEAST, FACTOR> {
    #[inline]
    pub fn record(&mut self, figure: u64) {
        self.counts[(0..BUCKETS).find(|bucket| figure <= Self::bound(*bucket)).unwrap_or(BUCKETS)] += 1;
        self.sum += figure;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Gives each bucket's upper bound, with the number of values up to it.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..BUCKETS).map(|bucket| (Self::bound(bucket), self.counts[..=bucket].iter().sum()))
    }

    #[inline]
    fn bound(bucket: usize) -> u64 {
        LEAST * FACTOR.pow(bucket as u32)
    }
}

impl<const LEAST: u64, const FACTOR: u64> AddAssign<&Self> for Histogram<LEAST, FACTOR> {
    fn add_assign(&mut self, other: &Self) {
        self.sum += other.sum;
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count += more;
        }
    }
}
