//! A histogram with fixed buckets.

use std::{marker::PhantomData, ops::AddAssign};

const BUCKETS: usize = 8;

pub trait Bounds {
    /// Gives the largest value that the bucket takes.
    fn of(bucket: usize) -> u64;
}

/// The first bucket takes values up to `LEAST`, and each next one up to `FACTOR` times as much.
#[derive(Clone, Copy, Default)]
pub struct Powers<const LEAST: u64, const FACTOR: u64>;

/// RabbitMQ's dashboards ask for exactly these bounds.
#[derive(Clone, Copy, Default)]
pub struct BodySizes;

#[derive(Clone, Copy, Default)]
pub struct Histogram<Buckets> {
    pub sum: u64,
    /// The last bucket takes every value that is too large for the others.
    counts: [u64; BUCKETS + 1],
    bounds: PhantomData<Buckets>,
}

impl<const LEAST: u64, const FACTOR: u64> Bounds for Powers<LEAST, FACTOR> {
    #[inline]
    fn of(bucket: usize) -> u64 {
        LEAST * FACTOR.pow(bucket as u32)
    }
}

impl Bounds for BodySizes {
    #[inline]
    fn of(bucket: usize) -> u64 {
        [100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000][bucket]
    }
}

impl<Buckets: Bounds> Histogram<Buckets> {
    #[inline]
    pub fn record(&mut self, figure: u64) {
        self.counts[(0..BUCKETS).find(|bucket| figure <= Buckets::of(*bucket)).unwrap_or(BUCKETS)] += 1;
        self.sum += figure;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Gives each bucket's upper bound, with the number of values up to it.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..BUCKETS).map(|bucket| (Buckets::of(bucket), self.counts[..=bucket].iter().sum()))
    }
}

impl<Buckets> AddAssign<&Self> for Histogram<Buckets> {
    fn add_assign(&mut self, other: &Self) {
        self.sum += other.sum;
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count += more;
        }
    }
}
