//! Decides how much of the free disk space a shard may use for writes that no publisher has asked for.

use super::Reserve;

/// More room than this makes no difference to a shard.
const ROOM_MAX: u64 = 1 << 30;
/// While space is low, dead letters may use this fraction of `--disk-free-min`, but one to four spares' worth.
const DEAD_LETTER_SHARE: u64 = 32;
/// Free space that stays well under their floor for this many readings was taken by something else.
const READINGS_TO_LOWER_FLOOR: u32 = 8;
/// Very large dead letters can have the same effect, so the floor is lowered only this often while space stays low.
const FLOOR_LOWERINGS_MAX: u32 = 2;

/// What one shard may use of the disk.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DiskSpace {
    /// Less than `--disk-free-min` is free, or the reserve is needed or not whole.
    pub is_low: bool,
    /// This is the shard's share of the free bytes.
    pub room: u64,
    /// This is half of all the free bytes. One shard at a time may use it for a checkpoint that frees twice as much.
    pub overdraft: u64,
    /// A checkpoint of this size fits in the spare that its journal needs anyway.
    pub room_in_spare: u64,
    /// A checkpoint that frees far more than it writes may take this much of the reserve until it has.
    pub room_in_reserve: u64,
    /// While space is low, the shard may send this many bytes of dead letters before it is next told.
    pub for_dead_letters: u64,
}

/// Turns readings of the free space into what the shards are told.
pub struct SpaceGauge {
    free_min: u64,
    shard_count: u64,
    dead_letter_floor: Floor,
    last: DiskSpace,
}

/// While space is low, dead letters wait unless more than this is free. It is a little under the most that has been free
/// since space became low, so that they can still pass through queues whose consumers keep up.
#[derive(Default)]
struct Floor {
    level: u64,
    readings_under: u32,
    lowerings: u32,
}

impl Default for DiskSpace {
    fn default() -> Self {
        Self { is_low: false, room: ROOM_MAX, overdraft: 0, room_in_spare: 0, room_in_reserve: 0, for_dead_letters: 0 }
    }
}

impl SpaceGauge {
    pub fn new(free_min: u64, shard_count: usize) -> Self {
        Self {
            free_min,
            shard_count: shard_count as u64,
            dead_letter_floor: Floor::default(),
            last: DiskSpace::default(),
        }
    }

    pub fn is_low(&self) -> bool {
        self.last.is_low
    }

    /// Returns what to tell every shard, unless they know it. Call it about four times a second while space is low.
    pub fn update(&mut self, free: u64, reserve: &Reserve) -> Option<DiskSpace> {
        let spare_size = reserve.size().spare_size;
        // The reserve has first call on free space. If it lacks a spare all the same, a quota is in the way.
        let free = if reserve.is_whole() { free } else { free.min(spare_size) };
        let is_full = reserve.is_in_use() || !reserve.is_whole();
        let is_low = is_full || free < self.free_min.max(spare_size);
        let mut space = DiskSpace { is_low, room: (free / self.shard_count).min(ROOM_MAX), ..DiskSpace::default() };
        if is_low {
            let slack = (self.free_min / DEAD_LETTER_SHARE).clamp(spare_size, 4 * spare_size);
            self.dead_letter_floor.follow(free, slack);
            if !is_full {
                space.for_dead_letters = free.saturating_sub(self.dead_letter_floor.level) / self.shard_count;
            }
            space.room_in_spare = spare_size / 2;
            space.room_in_reserve = reserve.size_above_half() / self.shard_count;
        } else {
            self.dead_letter_floor = Floor::default();
            // Rounding keeps other writes to the volume from waking idle shards.
            space.room -= space.room % (space.room / 16).next_power_of_two();
        }
        space.overdraft = space.room * self.shard_count / 2;
        let is_news = space != self.last || space.for_dead_letters > 0;
        self.last = space;
        is_news.then_some(space)
    }
}

impl Floor {
    fn follow(&mut self, free: u64, slack: u64) {
        self.readings_under =
            if free.saturating_add(slack / 2) < self.level { self.readings_under.saturating_add(1) } else { 0 };
        if self.readings_under >= READINGS_TO_LOWER_FLOOR && self.lowerings < FLOOR_LOWERINGS_MAX {
            self.lowerings += 1;
            self.level = 0;
        }
        self.level = self.level.max(free.saturating_sub(slack)).max(free / 2);
    }
}
