//! Blocks publishers while the disk is nearly full or failing, and unblocks them when it recovers.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{DataDir, ShardInput};
use crate::store::{Disk, SpaceGauge, StoreError};

const LOW_SPACE: &str = "low on disk";
const FAILING: &str = "the disk is failing";
/// Failed work is retried sooner than this, so a lasting failure keeps the alarm on.
const FAILURE_MEMORY: Duration = Duration::from_millis(2500);
/// Free space is checked often enough for a disk that fills at this many bytes a second.
const FILL_RATE_MAX: f64 = 2e9;

/// The threads that use the disk report their errors here.
pub(super) type Failures = flume::Sender<StoreError>;

pub(super) struct DiskWatch {
    folder: Arc<DataDir>,
    free_min: u64,
    gauge: SpaceGauge,
    mesh: Mesh<ShardInput>,
    alarm: Option<&'static str>,
    last_failure: Option<Instant>,
}

impl DiskWatch {
    pub(super) fn new(folder: Arc<DataDir>, free_min: u64, mesh: Mesh<ShardInput>) -> Self {
        let gauge = SpaceGauge::new(free_min, mesh.shard_count());
        Self { folder, free_min, gauge, mesh, alarm: None, last_failure: None }
    }

    /// The thread calls `on_damage` for a fatal error. It ends when every sender is dropped, and returns the first such
    /// error.
    pub(super) fn spawn(
        mut self,
        on_damage: impl Fn() + Send + 'static,
    ) -> io::Result<(Failures, JoinHandle<Option<StoreError>>)> {
        let (failures, reported) = flume::unbounded::<StoreError>();
        // The first check precedes any connection, so that a disk that is already full takes no publish.
        let mut pause = self.check();
        let thread = thread::Builder::new().name("disk-watch".into()).spawn(move || {
            let mut damage = None;
            loop {
                match reported.recv_timeout(pause) {
                    Ok(error) if error.is_fatal() => {
                        damage.get_or_insert(error);
                        on_damage();
                    }
                    Ok(error) => self.note_failure(&error),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return damage,
                }
                pause = self.check();
            }
        })?;
        Ok((failures, thread))
    }

    fn note_failure(&mut self, error: &StoreError) {
        let is_first = self.last_failure.is_none();
        self.last_failure = Some(Instant::now());
        if is_first {
            tracing::error!(%error, "disk operation failed; it is retried, and nothing is confirmed without it");
        }
    }

    fn free_space(&mut self) -> u64 {
        self.folder.free_space().unwrap_or_else(|error| {
            self.note_failure(&StoreError::Io { path: self.folder.path().display().to_string(), error });
            u64::MAX
        })
    }

    /// Gives the reserve what it lacks, and tells the shards what they may use of the rest. Returns the free bytes.
    fn check_space(&mut self) -> u64 {
        let folder = self.folder.clone();
        let reserve = folder.reserve();
        if !reserve.is_whole()
            && self.free_space() >= reserve.size().spare_size
            && let Err(error) = reserve.fill(&*folder)
            && !error.is_disk_full()
        {
            self.note_failure(&error);
        }
        let free = self.free_space();
        if let Some(space) = self.gauge.update(free, reserve) {
            for shard in 0..self.mesh.shard_count() {
                self.mesh.send(shard, ShardInput::DiskSpace(space));
            }
        }
        free
    }

    /// Updates the alarm, and returns the time until the next check.
    fn check(&mut self) -> Duration {
        self.last_failure.take_if(|failure| failure.elapsed() > FAILURE_MEMORY);
        let free = self.check_space();
        let alarm = if self.gauge.is_low() { Some(LOW_SPACE) } else { self.last_failure.map(|_| FAILING) };
        if alarm != self.alarm {
            self.alarm = alarm;
            match alarm {
                Some(reason) => tracing::warn!(reason, free, disk_free_min = self.free_min, "blocking publishers"),
                None => tracing::info!(free, "unblocking publishers"),
            }
            for shard in 0..self.mesh.shard_count() {
                self.mesh.send(shard, ShardInput::Alarm(alarm));
            }
        }
        match alarm {
            Some(_) => Duration::from_millis(250),
            None => Duration::from_secs_f64(((free - self.free_min) as f64 / FILL_RATE_MAX).clamp(0.02, 1.0)),
        }
    }
}
