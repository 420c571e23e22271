//! The thread that measures the free space and keeps the reserve whole.

use std::time::Duration;

use shardmq::internals::{
    model::Timestamp,
    store::{Disk, DiskSpace, ReserveSize, SpaceGauge},
};

use crate::disk::{SimulatedDisk, Volume};

const PERIOD: Duration = Duration::from_millis(250);

pub struct SpaceWatch {
    disk: SimulatedDisk,
    gauge: SpaceGauge,
    check_at: Timestamp,
}

impl SpaceWatch {
    /// Opens the reserve, if the disk has one. Call it before the takeover.
    pub fn open(disk: &SimulatedDisk, shard_count: usize) -> Self {
        let spare_size = disk.spare_size();
        if spare_size > 0 {
            disk.reserve().open(disk, ReserveSize { spare_size, ..ReserveSize::new(shard_count, u64::MAX) });
        }
        let gauge = SpaceGauge::new(2 * spare_size, shard_count);
        Self { disk: disk.clone(), gauge, check_at: Timestamp::default() }
    }

    pub fn is_low(&self) -> bool {
        self.gauge.is_low()
    }

    /// It sleeps while nothing can change, so that an idle broker has no deadline. Without a reserve it never runs.
    pub fn deadline(&self) -> Option<Timestamp> {
        let reserve = self.disk.reserve();
        let is_needed =
            self.disk.volume() != Volume::Unlimited || self.is_low() || reserve.is_in_use() || !reserve.is_whole();
        (is_needed && self.disk.spare_size() > 0).then_some(self.check_at)
    }

    pub fn is_ready(&self, now: Timestamp) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    /// Gives what to tell the shards.
    pub fn check(&mut self, now: Timestamp) -> Option<DiskSpace> {
        self.check_at = now + PERIOD;
        let reserve = self.disk.reserve();
        if self.disk.free() as u64 >= reserve.size().spare_size {
            let _ = reserve.fill(&self.disk);
        }
        self.gauge.update(self.disk.free() as u64, reserve)
    }
}
