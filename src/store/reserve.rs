//! Keeps disk space for the writes that freeing space needs, such as the record of a purge.
//!
//! The reserve is a few spare files, whose blocks are allocated and hold no data. A journal that finds the disk full
//! goes on in one of them, and becomes a spare again when it is replaced. The blocks are never free in between, so no
//! other process can take them.

use std::{io, sync::Mutex};

use super::{
    Disk, DiskFile, StoreError,
    disk::write_zeros,
    error::AtPath,
    layout::{RESERVE, UNFINISHED_SUFFIX},
    manifest::lock,
};

/// A spare of this size takes the rewrite of any segment.
const SPARE_SIZE_MAX: u64 = 2 << 20;
const SPARE_SIZE_MIN: u64 = 64 << 10;
const TOTAL_SIZE_MAX: u64 = 128 << 20;
/// The reserve takes at most this fraction of a small volume.
const VOLUME_SHARE: u64 = 8;

#[derive(Debug, Clone, Copy, Default)]
pub struct ReserveSize {
    pub spares: usize,
    pub spare_size: u64,
}

/// All the threads that use a data folder share one. It holds nothing until it is opened.
#[derive(Default)]
pub struct Reserve {
    /// This lock is never held during I/O.
    state: Mutex<State>,
    /// A thread holds this while it adds a spare, or uses the space of one that it has removed.
    allocation: Mutex<()>,
}

#[derive(Default)]
struct State {
    size: ReserveSize,
    /// Each number is the name of a spare.
    spares: Vec<u64>,
    next_name: u64,
    /// This many journals are written to spares.
    users: usize,
    /// A spare was removed for a [`Reserve::borrow`], and its space has not come back.
    has_unpaid_loan: bool,
}

impl ReserveSize {
    pub fn new(shard_count: usize, volume_size: u64) -> Self {
        // Each shard has a journal, and so has the catalog of a cluster. A journal that is being replaced needs two.
        let spares = 2 * (shard_count + 1) + 4;
        let total = (volume_size / VOLUME_SHARE).min(TOTAL_SIZE_MAX);
        let spare_size = (total / spares as u64).clamp(SPARE_SIZE_MIN, SPARE_SIZE_MAX);
        Self { spares, spare_size: spare_size / SPARE_SIZE_MIN * SPARE_SIZE_MIN }
    }
}

impl Reserve {
    /// Takes over the spares of the last run, and makes those that are missing as far as the disk has room.
    pub fn open(&self, disk: &dyn Disk, size: ReserveSize) {
        let mut state = State { size, ..State::default() };
        for path in disk.list(RESERVE).unwrap_or_default() {
            let name = path.rsplit_once('/').and_then(|(_, name)| name.parse::<u64>().ok());
            // In a copy of the folder, a spare has no blocks.
            let allocate = || disk.open(&path).and_then(|file| file.allocate(size.spare_size));
            match name.filter(|name| path == path_of(*name) && *name < u64::MAX / 2 && state.spares.len() < size.spares)
            {
                Some(name) if allocate().is_ok() => {
                    state.spares.push(name);
                    state.next_name = state.next_name.max(name + 1);
                }
                _ => _ = disk.remove(&path),
            }
        }
        while state.spares.len() < size.spares
            && create_allocated(disk, &path_of(state.next_name), size.spare_size).is_ok()
        {
            state.spares.push(state.next_name);
            state.next_name += 1;
        }
        *lock(&self.state) = state;
        sync_names(disk);
    }

    pub fn size(&self) -> ReserveSize {
        lock(&self.state).size
    }

    pub fn is_whole(&self) -> bool {
        let state = lock(&self.state);
        state.spares.len() >= state.size.spares
    }

    pub(super) fn is_half_used(&self) -> bool {
        let state = lock(&self.state);
        state.spares.len() * 2 < state.size.spares
    }

    /// Returns how many bytes can be taken before it is half used.
    pub(super) fn size_above_half(&self) -> u64 {
        let state = lock(&self.state);
        state.spares.len().saturating_sub(state.size.spares / 2) as u64 * state.size.spare_size
    }

    /// Makes the spares that are missing. Call it after freeing space, before another process takes that.
    pub fn fill(&self, disk: &dyn Disk) -> Result<(), StoreError> {
        while !self.is_whole()
            && let Ok(_allocation) = self.allocation.try_lock()
        {
            let (name, spare_size) = (self.new_name(), self.size().spare_size);
            let path = path_of(name);
            create_allocated(disk, &path, spare_size).at(&path)?;
            sync_names(disk);
            let mut state = lock(&self.state);
            state.spares.push(name);
            state.has_unpaid_loan = false;
        }
        Ok(())
    }

    /// Runs a write that frees more space than it takes. If the disk is full, the write runs again in the space of one
    /// spare. No second spare is given up until that has come back, as another process may be taking all that is freed.
    pub fn borrow<T>(
        &self,
        disk: &dyn Disk,
        mut write: impl FnMut() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let written = write();
        if !written.as_ref().is_err_and(StoreError::is_disk_full) {
            return written;
        }
        let allocation = lock(&self.allocation);
        if lock(&self.state).has_unpaid_loan || self.is_half_used() || !self.remove_spare(disk) {
            return written;
        }
        lock(&self.state).has_unpaid_loan = true;
        let written = write();
        drop(allocation);
        let _ = self.fill(disk);
        written
    }

    /// Returns whether the reserve is whole, and the disk has `size` bytes more.
    pub(super) fn has_room_besides(&self, disk: &dyn Disk, size: u64) -> bool {
        let path = unfinished_path_of(self.new_name());
        self.is_whole() && create_allocated(disk, &path, size).and_then(|()| disk.remove(&path)).is_ok()
    }

    /// Returns whether messages of this size may go to a journal on a full disk. Half of the spares are kept for the
    /// records that free space.
    pub(super) fn can_afford(&self, disk: &dyn Disk, size: u64) -> bool {
        size <= self.size_above_half().max(self.size().spare_size / 2) || self.has_room_besides(disk, size)
    }

    /// Returns whether a journal has found the disk full, and has not found room since.
    pub fn is_in_use(&self) -> bool {
        lock(&self.state).users > 0
    }

    pub(super) fn add_user(&self) {
        lock(&self.state).users += 1;
    }

    pub(super) fn remove_user(&self) {
        lock(&self.state).users -= 1;
    }

    /// Turns a spare into the file `path`, which reads as empty or as zeros. Returns it with the number of bytes that
    /// it can take, at least `size`, or `None` if the reserve has too little.
    pub(super) fn take(&self, disk: &dyn Disk, path: &str, size: u64) -> io::Result<Option<(Box<dyn DiskFile>, u64)>> {
        let (name, capacity, spare_size) = {
            let mut state = lock(&self.state);
            let spare_size = state.size.spare_size;
            if size > state.spares.len() as u64 * spare_size {
                return Ok(None);
            }
            let Some(name) = state.spares.pop() else { return Ok(None) };
            (name, size.max(spare_size), spare_size)
        };
        let take = || {
            disk.rename(&path_of(name), path)?;
            // A power cut must not bring the old name back, or the journal would be taken for a spare.
            disk.sync_folder(RESERVE)?;
            let file = disk.open(path)?;
            if capacity > spare_size {
                let _allocation = lock(&self.allocation);
                let mut removals_left = capacity.div_ceil(spare_size);
                while file.allocate(capacity).is_err() && removals_left > 0 && self.remove_spare(disk) {
                    removals_left -= 1;
                }
            }
            Ok(Some((file, capacity)))
        };
        take().inspect_err(|_| {
            let _ = disk.remove(&path_of(name));
            let _ = disk.remove(path);
        })
    }

    /// Removes a journal from its `folder`. If a spare is missing, the journal's blocks become one.
    pub(super) fn remove_journal(&self, disk: &dyn Disk, folder: &str, path: &str) -> Result<(), StoreError> {
        if !self.is_whole() {
            let _allocation = lock(&self.allocation);
            let name = self.new_name();
            match self.recycle(disk, folder, path, name) {
                Ok(()) => {
                    let mut state = lock(&self.state);
                    state.spares.push(name);
                    // The journal may have been a spare, which repays no loan.
                    state.has_unpaid_loan &= state.spares.len() < state.size.spares;
                }
                Err(_) => {
                    let _ = disk.remove(&unfinished_path_of(name));
                    let _ = disk.remove(&path_of(name));
                }
            }
        }
        disk.remove(path).at(path)?;
        let _ = self.fill(disk);
        Ok(())
    }

    fn recycle(&self, disk: &dyn Disk, folder: &str, journal: &str, name: u64) -> io::Result<()> {
        let (unfinished, spare_size) = (unfinished_path_of(name), self.size().spare_size);
        disk.rename(journal, &unfinished)?;
        // A journal that a power cut brought back half erased would be damaged.
        disk.sync_folder(folder)?;
        let file = disk.open(&unfinished)?;
        if file.size()? > spare_size {
            file.truncate(spare_size)?;
        }
        file.allocate(spare_size)?;
        write_zeros(&*file, 0..file.size()?)?;
        file.sync()?;
        disk.rename(&unfinished, &path_of(name))?;
        sync_names(disk);
        Ok(())
    }

    /// Returns whether there was one.
    fn remove_spare(&self, disk: &dyn Disk) -> bool {
        let name = lock(&self.state).spares.pop();
        name.is_some_and(|name| disk.remove(&path_of(name)).is_ok())
    }

    fn new_name(&self) -> u64 {
        let mut state = lock(&self.state);
        state.next_name += 1;
        state.next_name - 1
    }
}

fn create_allocated(disk: &dyn Disk, path: &str, size: u64) -> io::Result<()> {
    disk.create(path).and_then(|file| file.allocate(size)).inspect_err(|_| _ = disk.remove(path))
}

/// A full disk could not replace the spares that a power cut has lost. They hold no data, so a failure does no other harm.
fn sync_names(disk: &dyn Disk) {
    let _ = disk.sync_folder(RESERVE);
}

fn path_of(name: u64) -> String {
    format!("{RESERVE}/{name}")
}

fn unfinished_path_of(name: u64) -> String {
    format!("{RESERVE}/{name}{UNFINISHED_SUFFIX}")
}
