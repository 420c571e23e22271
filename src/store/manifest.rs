//! Keeps the list of the files that must exist, and of how long each journal is known to be, while the broker runs.
//!
//! Whatever part of the list reaches the disk is true. A file or a length is listed only once it is synced, and a file
//! is removed only once its slot is free and synced. So a length needs no sync of its own.

use std::{
    collections::BTreeMap,
    io, mem,
    sync::{Mutex, MutexGuard},
};

use super::{
    Disk, DiskFile, StoreError,
    error::AtPath,
    layout::{MANIFEST, SEGMENTS},
    packs::Packs,
    slots::{self, FREE_SLOT, SLOT_SIZE},
};
use crate::model::ShardId;

/// All the threads that use a data folder share one. It records nothing until it is opened.
#[derive(Default)]
pub struct Manifest {
    /// The folder's format has a manifest, so a missing one is damage.
    pub(super) is_required: bool,
    pub(super) packs: Packs,
    /// This lock is never held during a sync, so that no confirm waits for another thread's.
    table: Mutex<Option<Table>>,
    /// Syncs take turns, because the kernel reports a failed write to only one of them.
    syncs: Mutex<Option<Box<dyn DiskFile>>>,
}

struct Table {
    file: Box<dyn DiskFile>,
    listed: BTreeMap<Box<str>, Slot>,
    free_slots: Vec<usize>,
    /// The names of these segments are not synced yet, so the journals still have their messages. Each comes with the
    /// shard that wrote it.
    new_segments: BTreeMap<String, ShardId>,
    has_unsynced_removals: bool,
    /// After a failed write, the file may lack some of `listed`.
    may_lack_files: bool,
    /// After a failed write or sync, the file may name files that `listed` does not.
    may_have_stale_files: bool,
}

#[derive(Clone, Copy)]
struct Slot {
    index: usize,
    length: u64,
}

impl Manifest {
    /// Call it for a folder whose format has a manifest.
    pub fn required() -> Self {
        Self { is_required: true, ..Self::default() }
    }

    /// Replaces the list with `files`, which must be synced up to their lengths, and their names too.
    pub(super) fn open(&self, disk: &dyn Disk, files: Vec<(String, u64)>) -> Result<(), StoreError> {
        create_manifest(disk)?;
        let mut table = Table {
            file: disk.open(MANIFEST).at(MANIFEST)?,
            listed: files.into_iter().map(|(path, length)| (path.into(), Slot { index: 0, length })).collect(),
            free_slots: Vec::new(),
            new_segments: BTreeMap::new(),
            has_unsynced_removals: false,
            may_lack_files: false,
            may_have_stale_files: false,
        };
        table.compact();
        *lock(&self.syncs) = Some(disk.open(MANIFEST).at(MANIFEST)?);
        *lock(&self.table) = Some(table);
        self.sync().at(MANIFEST)
    }

    /// The journal and its name are synced up to `length`. Only its first length costs a sync.
    pub(super) fn record_journal(&self, path: &str, length: u64) {
        if self.with_table(|table| table.list(path, length)) {
            self.try_to_sync();
        }
    }

    /// Call it for a durable segment file or pack that `shard` has written.
    pub(super) fn note_new_file(&self, path: String, shard: ShardId) {
        self.with_table(|table| table.new_segments.insert(path, shard));
    }

    /// Syncs the names of the segments, and lists the new ones of `shard`. Call it between that shard's jobs.
    pub(super) fn record_segments(&self, disk: &dyn Disk, shard: ShardId) -> Result<(), StoreError> {
        disk.sync_folder(SEGMENTS).at(SEGMENTS)?;
        self.with_table(|table| table.list_new_segments(|writer| writer == shard));
        Ok(())
    }

    /// Once this succeeds, the files may be removed. One sync covers them all.
    pub(super) fn release(&self, paths: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), StoreError> {
        for path in paths {
            self.with_table(|table| table.unlist(path.as_ref()));
        }
        // Another thread's sync may have covered the slots, but it must have ended.
        let syncs = lock(&self.syncs);
        if self.with_table(|table| table.has_unsynced_removals || table.may_have_stale_files) {
            self.sync_in_turn(syncs).at(MANIFEST)?;
        }
        Ok(())
    }

    /// Lists what a full disk had no room for. Call it after freeing space.
    pub(super) fn catch_up(&self) {
        if self.with_table(|table| table.may_lack_files) {
            self.try_to_sync();
        }
    }

    /// Call it at a clean stop, when no job is left.
    pub(super) fn close(&self, disk: &dyn Disk) {
        let are_names_synced = disk.sync_folder(SEGMENTS).is_ok();
        self.with_table(|table| {
            table.list_new_segments(|_| are_names_synced);
            table.compact();
        });
        self.try_to_sync();
        *lock(&self.syncs) = None;
        *lock(&self.table) = None;
    }

    /// A list that lacks something is still true, and the next sync tries again. So nothing else has to fail.
    fn try_to_sync(&self) {
        if let Err(error) = self.sync() {
            tracing::warn!(file = MANIFEST, %error, "cannot bring the list of files up to date");
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_in_turn(lock(&self.syncs))
    }

    fn sync_in_turn(&self, turn: MutexGuard<'_, Option<Box<dyn DiskFile>>>) -> io::Result<()> {
        let Some(file) = turn.as_deref() else { return Ok(()) };
        let is_sound = self.with_table(|table| {
            table.has_unsynced_removals = false;
            table.write_if_lacking();
            !table.may_have_stale_files
        });
        if is_sound && file.sync().is_ok() {
            return Ok(());
        }
        // A copy-on-write file system that is full refuses even a write in place. An empty list is true, and takes no
        // room, so files can still be removed.
        let emptied = lock(&self.table).as_mut().map_or(Ok(()), Table::empty_file).and_then(|()| file.sync());
        self.with_table(|table| {
            table.may_have_stale_files |= emptied.is_err();
            table.write_if_lacking();
        });
        emptied
    }

    fn with_table<T: Default>(&self, work: impl FnOnce(&mut Table) -> T) -> T {
        lock(&self.table).as_mut().map(work).unwrap_or_default()
    }
}

/// Makes an empty manifest, unless the folder has one.
pub fn create_manifest(disk: &dyn Disk) -> Result<(), StoreError> {
    match disk.open(MANIFEST) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(MANIFEST).at(MANIFEST)?,
        opened => opened.at(MANIFEST)?,
    };
    disk.sync_folder("").at(MANIFEST)
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder of the lock panics")
}

impl Table {
    /// Returns whether the file is new to the list.
    fn list(&mut self, path: &str, length: u64) -> bool {
        let (index, is_new) = match self.listed.get_mut(path) {
            Some(slot) => {
                slot.length = length;
                (slot.index, false)
            }
            None => {
                let index = self.free_slots.pop().unwrap_or(self.listed.len());
                self.listed.insert(path.into(), Slot { index, length });
                (index, true)
            }
        };
        let written = self.file.write_all_at(&slots::encode(path, length), slots::offset_of(index));
        self.may_lack_files |= written.is_err();
        is_new
    }

    /// A segment's own summary has its length, which a rewrite may lower.
    fn list_new_segments(&mut self, is_synced: impl Fn(ShardId) -> bool) {
        let synced: Vec<_> = self.new_segments.extract_if(.., |_, shard| is_synced(*shard)).collect();
        for (path, _) in synced {
            self.list(&path, 0);
        }
    }

    fn unlist(&mut self, path: &str) {
        self.new_segments.remove(path);
        if let Some(slot) = self.listed.remove(path) {
            let written = self.file.write_all_at(&FREE_SLOT, slots::offset_of(slot.index));
            self.may_have_stale_files |= written.is_err();
            self.has_unsynced_removals = true;
            self.free_slots.push(slot.index);
        }
    }

    /// Writes the file anew, without free slots.
    fn compact(&mut self) {
        self.free_slots.clear();
        for (index, slot) in self.listed.values_mut().enumerate() {
            slot.index = index;
        }
        let written = self.write_all().and_then(|()| self.file.truncate(slots::offset_of(self.listed.len())));
        self.may_have_stale_files |= written.is_err();
    }

    fn write_if_lacking(&mut self) {
        if mem::take(&mut self.may_lack_files) {
            self.may_lack_files = self.write_all().is_err();
        }
    }

    fn write_all(&self) -> io::Result<()> {
        let mut snapshot = vec![[0; SLOT_SIZE]; self.listed.len() + self.free_slots.len()];
        for (path, slot) in &self.listed {
            snapshot[slot.index] = slots::encode(path, slot.length);
        }
        self.file.write_all_at(snapshot.as_flattened(), 0)
    }

    fn empty_file(&mut self) -> io::Result<()> {
        let emptied = self.file.truncate(0);
        self.may_lack_files = true;
        self.may_have_stale_files = emptied.is_err();
        emptied
    }
}
