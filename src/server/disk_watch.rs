//! Raises the disk alarm while the disk is nearly full, failing or hung, and clears it when the disk recovers.
//!
//! The thread that decides never touches the disk. Other threads measure the free space and probe the disk for it.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{DataDir, ShardInput, catalog_writer::Input, disk_activity::HangDetector};
use crate::{
    model::DiskAlarm,
    store::{Disk, SpaceGauge, StoreError},
};

/// Failed work is retried sooner than this, so a lasting failure keeps the alarm on.
const FAILURE_MEMORY: Duration = Duration::from_millis(2500);
/// Free space is checked often enough for a disk that fills at this many bytes a second.
const FILL_RATE_MAX: f64 = 2e9;
/// Space is very low below half of the minimum, within these bounds. A full disk must count even if the minimum is 0.
const VERY_LOW_SPACE_MIN: u64 = 2 << 20;
const VERY_LOW_SPACE_MAX: u64 = 1 << 30;
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// An operation hangs once it has taken this many sample periods.
const HANG_PERIODS: usize = 10;
/// The shards of a node share this many bytes that may wait for a sync, so that even a slow disk ends each one in time.
const UNSYNCED_TOTAL_MAX: usize = 16 << 20;
/// A shard's share is at least this, which is more than a page of messages.
const UNSYNCED_SHARE_MIN: usize = 4 << 20;
/// A node syncs its folder this often, so that it notices a hang while it is idle too.
const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// The next probe is found to hang sooner than this, so a disk that stays that slow keeps the alarm on.
const HANG_MEMORY: Duration = Duration::from_secs(4);

/// The threads that use the disk report their errors here.
pub(super) type Failures = flume::Sender<StoreError>;

pub(super) struct DiskWatch {
    folder: Arc<DataDir>,
    free_min: u64,
    mesh: Mesh<ShardInput>,
    /// This is `None` outside a cluster. It is weak, because the controller ends only when it has no senders left.
    controller: Option<flume::WeakSender<Input>>,
    findings: Mutex<Findings>,
}

struct Findings {
    free: u64,
    gauge: SpaceGauge,
    last_failure: Option<Instant>,
    last_hang: Option<Instant>,
    /// This alarm was announced last.
    alarm: Option<DiskAlarm>,
}

impl DiskWatch {
    pub(super) fn new(
        folder: Arc<DataDir>,
        free_min: u64,
        mesh: Mesh<ShardInput>,
        controller: Option<flume::WeakSender<Input>>,
    ) -> Self {
        let gauge = SpaceGauge::new(free_min, mesh.shard_count());
        let findings = Mutex::new(Findings { free: u64::MAX, gauge, last_failure: None, last_hang: None, alarm: None });
        Self { folder, free_min, mesh, controller, findings }
    }

    /// The thread calls `on_damage` for a fatal error. It ends when every sender is dropped, and returns the first such
    /// error.
    pub(super) fn spawn(
        self,
        on_damage: impl Fn() + Send + 'static,
    ) -> io::Result<(Failures, JoinHandle<Option<StoreError>>)> {
        let watch = Arc::new(self);
        let (failures, reported) = flume::unbounded();
        let (running, stopped) = flume::bounded(0);
        // The first check precedes any connection, so that a disk that is already full takes no publish.
        let pause = watch.measure_space();
        let mut helpers = vec![watch.repeat("disk-space", pause, Self::measure_space, stopped.clone())?];
        if watch.controller.is_some() {
            let share = UNSYNCED_TOTAL_MAX / watch.mesh.shard_count();
            watch.folder.activity().limit_unsynced(share.max(UNSYNCED_SHARE_MIN));
            helpers.push(watch.repeat("disk-probe", PROBE_PERIOD, Self::probe, stopped)?);
        }
        let thread = thread::Builder::new().name("disk-watch".into()).spawn(move || {
            let damage = watch.run(&reported, on_damage);
            drop(running);
            for helper in helpers {
                helper.join().expect("the watch's helpers do not panic");
            }
            damage
        })?;
        Ok((failures, thread))
    }

    /// Starts a thread that calls `work`, which returns the next pause, until `stopped` has no sender.
    fn repeat(
        self: &Arc<Self>,
        name: &str,
        mut pause: Duration,
        work: fn(&Self) -> Duration,
        stopped: flume::Receiver<Infallible>,
    ) -> io::Result<JoinHandle<()>> {
        let watch = self.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                pause = work(&watch);
            }
        })
    }

    fn run(&self, reported: &flume::Receiver<StoreError>, on_damage: impl Fn()) -> Option<StoreError> {
        let mut damage = None;
        // A standalone broker has no other node to turn to, so it simply waits for its disk.
        let mut hangs = self.controller.is_some().then(|| HangDetector::new(self.folder.activity(), HANG_PERIODS));
        let mut sample_at = Instant::now();
        loop {
            if let Some(hangs) = hangs.as_mut().filter(|_| sample_at <= Instant::now()) {
                sample_at = Instant::now() + SAMPLE_PERIOD;
                let last_hang = hangs.sample().then(Instant::now);
                self.update(|findings| findings.last_hang = last_hang.or(findings.last_hang));
            }
            let report = match hangs {
                Some(_) => reported.recv_deadline(sample_at),
                None => reported.recv().map_err(RecvTimeoutError::from),
            };
            match report {
                Ok(error) if error.is_fatal() => {
                    damage.get_or_insert(error);
                    on_damage();
                }
                Ok(error) => self.note_failure(&error),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return damage,
            }
        }
    }

    fn free_space(&self) -> u64 {
        self.folder.free_space().unwrap_or_else(|error| {
            self.note_own_failure(error);
            u64::MAX
        })
    }

    /// Gives the reserve what it lacks, and tells the shards what they may use of the rest. Returns the time until the
    /// next measurement.
    fn measure_space(&self) -> Duration {
        let reserve = self.folder.reserve();
        if !reserve.is_whole()
            && self.free_space() >= reserve.size().spare_size
            && let Err(error) = reserve.fill(&*self.folder)
            && !error.is_disk_full()
        {
            self.note_failure(&error);
        }
        let free = self.free_space();
        let alarm = self.update(|findings| {
            findings.free = free;
            if let Some(space) = findings.gauge.update(free, reserve) {
                for shard in 0..self.mesh.shard_count() {
                    self.mesh.send(shard, ShardInput::DiskSpace(space));
                }
            }
        });
        match alarm {
            Some(_) => SAMPLE_PERIOD,
            None => Duration::from_secs_f64(((free - self.free_min) as f64 / FILL_RATE_MAX).clamp(0.02, 1.0)),
        }
    }

    fn probe(&self) -> Duration {
        if let Err(error) = self.folder.probe() {
            self.note_own_failure(error);
        }
        PROBE_PERIOD
    }

    fn note_own_failure(&self, error: io::Error) {
        self.note_failure(&StoreError::Io { path: self.folder.path().display().to_string(), error });
    }

    fn note_failure(&self, error: &StoreError) {
        self.update(|findings| {
            let earlier = findings.last_failure.replace(Instant::now());
            if earlier.is_none() {
                tracing::error!(%error, "disk operation failed; it is retried, and nothing is confirmed without it");
            }
        });
    }

    /// Announces the alarm if it has changed, and returns it.
    fn update(&self, change: impl FnOnce(&mut Findings)) -> Option<DiskAlarm> {
        let mut findings = self.findings.lock().unwrap_or_else(PoisonError::into_inner);
        findings.last_failure.take_if(|failure| failure.elapsed() > FAILURE_MEMORY);
        findings.last_hang.take_if(|hang| hang.elapsed() > HANG_MEMORY);
        change(&mut findings);
        let (alarm, free) = (findings.diagnose(self.free_min), findings.free);
        let earlier = std::mem::replace(&mut findings.alarm, alarm);
        if alarm != earlier {
            for shard in 0..self.mesh.shard_count() {
                self.mesh.send(shard, ShardInput::Alarm(alarm));
            }
            if let Some(controller) = self.controller.as_ref().and_then(flume::WeakSender::upgrade) {
                // A controller that has ended needs no alarm.
                let _ = controller.send(Input::Alarm(alarm));
            }
        }
        // The log may be on the disk that hangs, so it comes last.
        match alarm.map(DiskAlarm::reason) {
            reason if reason == earlier.map(DiskAlarm::reason) => {}
            Some(reason) => tracing::warn!(reason, free, disk_free_min = self.free_min, "blocking publishers"),
            None => tracing::info!(free, "unblocking publishers"),
        }
        alarm
    }
}

impl Findings {
    fn diagnose(&self, free_min: u64) -> Option<DiskAlarm> {
        let is_low = self.gauge.is_low();
        if self.last_hang.is_some() {
            Some(DiskAlarm::Hung)
        } else if self.last_failure.is_some() {
            Some(if is_low { DiskAlarm::OutOfSpace } else { DiskAlarm::Failing })
        } else if is_low && self.free < (free_min / 2).clamp(VERY_LOW_SPACE_MIN, VERY_LOW_SPACE_MAX) {
            Some(DiskAlarm::VeryLowSpace)
        } else {
            is_low.then_some(DiskAlarm::LowSpace)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Reserve;

    const MIB: u64 = 1 << 20;

    fn alarm(free_min: u64, free: u64) -> Option<DiskAlarm> {
        let mut gauge = SpaceGauge::new(free_min, 1);
        gauge.update(free, &Reserve::default());
        Findings { free, gauge, last_failure: None, last_hang: None, alarm: None }.diagnose(free_min)
    }

    #[test]
    fn a_full_disk_takes_no_backlog_however_small_the_minimum_is() {
        assert_eq!(alarm(256 * MIB, 256 * MIB), None);
        assert_eq!(alarm(256 * MIB, 128 * MIB), Some(DiskAlarm::LowSpace));
        assert_eq!(alarm(256 * MIB, 127 * MIB), Some(DiskAlarm::VeryLowSpace));
        assert_eq!(alarm(1, 0), Some(DiskAlarm::VeryLowSpace));
    }
}
