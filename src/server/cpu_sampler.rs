//! Measures each shard's use of its CPU, and shares that among the shards.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};

use crate::model::{CpuLoads, Timestamp};

const PERIOD: Duration = Duration::from_millis(100);
/// A shard takes samples only while it works, so one whose last is older than this is idle.
const AGE_MAX: Duration = Duration::from_millis(250);
/// From this share of a CPU on, the time for which a shard waits for that CPU counts as load too.
const WAITING_COUNTS_FROM: u8 = 35;
/// A CPU is full when its shards together use this much of it.
const FULL: usize = 75;

/// One shard's end. Use it only on that shard's thread.
pub(super) struct CpuSampler {
    all: Arc<[Sample]>,
    own: usize,
    cpu_count: usize,
    sampled_at: Timestamp,
    cpu_time: Duration,
    waiting_time: Option<Duration>,
    shares_full_cpu: bool,
}

/// The shares are in percent of one CPU.
#[derive(Default)]
struct Sample {
    running: AtomicU8,
    waiting: AtomicU8,
    time: AtomicU64,
}

impl CpuSampler {
    /// The shards are pinned to `cpu_count` CPUs in a cycle.
    pub(super) fn for_each_shard(shard_count: usize, cpu_count: usize) -> impl Iterator<Item = Self> {
        let all: Arc<[_]> = (0..shard_count).map(|_| Sample::default()).collect();
        (0..shard_count).map(move |own| Self {
            all: all.clone(),
            own,
            cpu_count,
            sampled_at: Timestamp::default(),
            cpu_time: Duration::ZERO,
            waiting_time: None,
            shares_full_cpu: false,
        })
    }

    /// Gives the loads of all shards, if a new sample is due.
    #[inline]
    pub(super) fn sample(&mut self, now: Timestamp) -> Option<CpuLoads> {
        if self.all.len() == 1 || now < self.sampled_at + PERIOD {
            return None;
        }
        self.measure(now);
        let shares = Vec::from_iter(self.all.iter().map(|sample| sample.read(now)));
        let on_own_cpu = shares.iter().skip(self.own % self.cpu_count).step_by(self.cpu_count);
        self.shares_full_cpu =
            on_own_cpu.len() > 1 && on_own_cpu.map(|(running, _)| usize::from(*running)).sum::<usize>() >= FULL;
        Some(shares.iter().map(|(running, waiting)| (running + waiting).min(100)).collect())
    }

    /// Whether other shards have the same CPU, and they all keep it busy.
    #[inline]
    pub(super) fn shares_full_cpu(&self) -> bool {
        self.shares_full_cpu
    }

    fn measure(&mut self, now: Timestamp) {
        let elapsed = now.since(self.sampled_at);
        let percent = |time: Duration| (100.0 * time.div_duration_f32(elapsed).min(1.0)).round() as u8;
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("CPU time is not negative");
        let running = percent(cpu_time - self.cpu_time);
        // Where shards share CPUs, they wait for each other, and moving connections among them would not end that.
        let counts_waiting = running >= WAITING_COUNTS_FROM && self.all.len() <= self.cpu_count;
        let waiting_time = counts_waiting.then(time_in_run_queue).flatten();
        let waiting = waiting_time.zip(self.waiting_time).map_or(0, |(new, old)| percent(new.saturating_sub(old)));
        self.sampled_at = now;
        self.cpu_time = cpu_time;
        self.waiting_time = waiting_time;

        let sample = &self.all[self.own];
        sample.running.store(running, Relaxed);
        sample.waiting.store(waiting, Relaxed);
        sample.time.store(now.0, Relaxed);
    }
}

impl Sample {
    fn read(&self, now: Timestamp) -> (u8, u8) {
        let is_recent = now.since(Timestamp(self.time.load(Relaxed))) <= AGE_MAX;
        if is_recent { (self.running.load(Relaxed), self.waiting.load(Relaxed)) } else { (0, 0) }
    }
}

/// Gives the time for which the calling thread has been ready while another had its CPU, if the kernel keeps that.
fn time_in_run_queue() -> Option<Duration> {
    let figures = fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    figures.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The shards have had these shares until `time`, and the first takes a sample at 1,000 ms.
    fn sampled(cpu_count: usize, time: u64, running: &[u8]) -> (CpuLoads, bool) {
        let mut sampler = CpuSampler::for_each_shard(running.len(), cpu_count).next().unwrap();
        for (sample, percent) in sampler.all.iter().zip(running) {
            sample.running.store(*percent, Relaxed);
            sample.time.store(time, Relaxed);
        }
        let loads = sampler.sample(Timestamp(1000)).unwrap();
        assert!(sampler.sample(Timestamp(1099)).is_none());
        (loads, sampler.shares_full_cpu())
    }

    #[test]
    fn shard_that_has_stopped_sampling_is_idle() {
        assert_eq!([900, 700].map(|time| sampled(2, time, &[0, 90]).0.percent(1)), [90, 0]);
    }

    #[test]
    fn cpu_is_shared_only_with_the_shards_that_are_pinned_to_it() {
        assert!(sampled(2, 1000, &[0, 0, 90, 0]).1);
        assert!(!sampled(4, 1000, &[0, 90, 90, 90]).1);
    }
}
