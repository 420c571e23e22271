//! Decides how much of the free disk space a shard may use for writes that no publisher has asked for.

use super::Reserve;

/// More room than this makes no difference to a shard.
const ROOM_MAX: u64 = 1 << 30;
/// While space is low, dead letters may use this fraction of `--disk-free-min`, but one to four spares' worth.
const DEAD_LETTER_SHARE: u64 = 32;

/// What one shard may use of the disk.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DiskSpace {
    /// Less than `--disk-free-min` is free, or the reserve is not whole.
    pub is_low: bool,
    /// This is the shard's share of the free bytes.
    pub room: u64,
    /// A checkpoint may journal this many bytes more, which the reserve takes.
    pub room_in_reserve: u64,
    /// While space is low, the shard may send this many bytes of dead letters before it is next told.
    pub for_dead_letters: u64,
}

/// Turns readings of the free space into what the shards are told.
pub struct SpaceGauge {
    free_min: u64,
    shard_count: u64,
    /// Dead letters wait unless more than this is free. It is a little under the most that has been free since space
    /// became low, so that they can still pass through queues whose consumers keep up.
    dead_letter_floor: u64,
    last: DiskSpace,
}

impl Default for DiskSpace {
    fn default() -> Self {
        Self { is_low: false, room: ROOM_MAX, room_in_reserve: 0, for_dead_letters: 0 }
    }
}

impl SpaceGauge {
    pub fn new(free_min: u64, shard_count: usize) -> Self {
        Self { free_min, shard_count: shard_count as u64, dead_letter_floor: 0, last: DiskSpace::default() }
    }

    pub fn is_low(&self) -> bool {
        self.last.is_low
    }

    /// Returns what to tell every shard, unless they know it.
    pub fn update(&mut self, free: u64, reserve: &Reserve) -> Option<DiskSpace> {
        let spare_size = reserve.size().spare_size;
        let is_whole = reserve.is_whole();
        let is_low = free < self.free_min.max(spare_size) || !is_whole;
        let mut space = DiskSpace { is_low, room: (free / self.shard_count).min(ROOM_MAX), ..DiskSpace::default() };
        if is_low {
            let slack = (self.free_min / DEAD_LETTER_SHARE).clamp(spare_size, 4 * spare_size);
            self.dead_letter_floor = self.dead_letter_floor.max(free.saturating_sub(slack)).max(free / 2);
            if is_whole {
                space.for_dead_letters = free.saturating_sub(self.dead_letter_floor) / self.shard_count;
            }
            if !reserve.is_half_used() {
                space.room_in_reserve = spare_size / 2;
            }
        } else {
            self.dead_letter_floor = 0;
            // Rounding keeps other writes to the volume from waking idle shards.
            space.room -= space.room % (space.room / 16).next_power_of_two();
        }
        let is_news = space != self.last || space.for_dead_letters > 0;
        self.last = space;
        is_news.then_some(space)
    }
}
