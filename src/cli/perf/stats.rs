//! What has been sent and received so far.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use hdrhistogram::Histogram;
use tokio::sync::Notify;

use super::Load;

pub(super) const STAMP_SIZE: usize = 16;
const HOUR_NS: u64 = 3_600_000_000_000;

/// The start of every body.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) producer: u32,
    /// The serial number may wrap.
    pub(super) serial: u32,
    /// When the message should have been sent. Measuring from the actual send would hide a broker that stalls
    /// publishers.
    pub(super) intended_ns: u64,
}

pub(super) struct RunStats {
    counts: Mutex<Counts>,
    /// Signals that more has been received, or that the run is stopping.
    pub(super) progress: Notify,
    is_stopping: AtomicBool,
    origin: Instant,
}

pub(super) struct Counts {
    pub(super) published: u64,
    pub(super) confirmed: u64,
    pub(super) received: u64,
    pub(super) out_of_order: u64,
    pub(super) early: u64,
    /// Sums of fingerprints, so that a lost message and a duplicate cannot cancel out.
    pub(super) published_sum: u64,
    pub(super) received_sum: u64,
    /// The latencies of the current second, and of all earlier seconds.
    pub(super) recent_latency: Histogram<u64>,
    pub(super) earlier_latency: Histogram<u64>,
}

/// It counts in nanoseconds.
pub(super) fn latency_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, HOUR_NS, 3).expect("the bounds are valid")
}

impl Stamp {
    #[inline]
    pub(super) fn write(self, body: &mut [u8]) {
        let stamp = u128::from(self.intended_ns) << 64 | u128::from(self.id());
        body[..STAMP_SIZE].copy_from_slice(&stamp.to_le_bytes());
    }

    #[inline]
    pub(super) fn read(body: &[u8]) -> Option<Self> {
        let stamp = u128::from_le_bytes(*body.first_chunk()?);
        Some(Self { producer: (stamp >> 32) as u32, serial: stamp as u32, intended_ns: (stamp >> 64) as u64 })
    }

    #[inline]
    pub(super) fn fingerprint(self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.id().to_le_bytes())
    }

    #[inline]
    fn id(self) -> u64 {
        u64::from(self.producer) << 32 | u64::from(self.serial)
    }
}

impl RunStats {
    pub(super) fn new() -> Self {
        let latency = latency_histogram();
        let counts = Counts {
            published: 0,
            confirmed: 0,
            received: 0,
            out_of_order: 0,
            early: 0,
            published_sum: 0,
            received_sum: 0,
            recent_latency: latency.clone(),
            earlier_latency: latency,
        };
        Self {
            counts: Mutex::new(counts),
            progress: Notify::new(),
            is_stopping: AtomicBool::new(false),
            origin: Instant::now(),
        }
    }

    pub(super) fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn nanoseconds(&self, time: Instant) -> u64 {
        time.duration_since(self.origin).as_nanos() as u64
    }

    /// Returns the number of deliveries that are still to come.
    pub(super) fn outstanding(&self, load: &Load) -> u64 {
        let counts = self.counts();
        (counts.published * load.copies()).saturating_sub(counts.received)
    }

    /// Stops publishing. Returns false if a stop had already been requested.
    pub(super) fn stop(&self) -> bool {
        let is_first = !self.is_stopping.swap(true, Ordering::Relaxed);
        self.progress.notify_waiters();
        is_first
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}
