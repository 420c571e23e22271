//! Knows which segments are in which pack, and gives back the space of those that are removed.
//!
//! A removed segment stays in its pack until half of the pack is unused. Recovery may find it there, and learns from
//! the journal that it is settled. After the shard count has changed, several shards have segments in one pack.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{Disk, NewSegment, SegmentId, SegmentSize, StoreError, error::AtPath, manifest::lock, pack, segment};
use crate::model::ShardId;

#[derive(Default)]
pub(super) struct Packs(Mutex<BTreeMap<SegmentId, Arc<Mutex<Pack>>>>);

pub(super) struct Pack {
    path: String,
    /// These are the byte ranges of the segments that are still needed.
    members: BTreeMap<SegmentId, Range<u64>>,
    /// The file still has removed segments of the queues with these ids.
    removed_queues: BTreeSet<u64>,
    used_size: u64,
    /// The file is written again once `used_size` has fallen to this.
    rewrite_at: u64,
    /// A rewrite has failed, or recovery has found a deleted queue's segment here.
    is_rewrite_owed: bool,
    /// A rewrite has failed. Its rename may still have taken effect, and moved the members.
    are_places_in_doubt: bool,
}

impl Packs {
    /// Replaces all that is known with the packs that recovery has found.
    pub(super) fn open(&self, packs: Vec<Pack>) {
        lock(&self.0).clear();
        for pack in packs {
            self.add(pack);
        }
    }

    /// Returns the size of each segment.
    pub(super) fn create(
        &self,
        disk: &dyn Disk,
        path: &str,
        shard: ShardId,
        segments: &[NewSegment],
    ) -> Result<Vec<SegmentSize>, StoreError> {
        // A rename can report a failure and still take effect. The next attempt would then overlap this file.
        let written = pack::write(disk, path, segments).inspect_err(|_| _ = disk.remove(path))?;
        let (places, sizes): (Vec<_>, _) = written.into_iter().unzip();
        if SegmentId::is_in_durable_folder(path) {
            disk.manifest().note_new_file(path.into(), shard);
        }
        self.add(Pack::new(path.into(), segments.iter().map(|segment| segment.id).zip(places).collect(), false));
        Ok(sizes)
    }

    /// Calls `read` with the path of the segment's pack and its bytes there. Returns `None` if it is in no pack.
    pub(super) fn with_place<T>(
        &self,
        disk: &dyn Disk,
        id: SegmentId,
        read: impl FnOnce(&str, Range<u64>) -> Result<T, StoreError>,
    ) -> Option<Result<T, StoreError>> {
        let pack = lock(&self.0).get(&id)?.clone();
        // The lock keeps another shard from rewriting the file during the read.
        let mut pack = lock(&pack);
        if let Err(error) = pack.resolve_places(disk) {
            return Some(Err(error));
        }
        Some(read(&pack.path, pack.members.get(&id)?.clone()))
    }

    /// Reads a whole segment. Returns `None` if it is in no pack.
    pub(super) fn read(&self, disk: &dyn Disk, id: SegmentId) -> Option<Result<NewSegment, StoreError>> {
        self.with_place(disk, id, |path, bytes| {
            let found = pack::read(disk, path)?.into_iter().map(|(_, _, segment)| segment).find(|it| it.id == id);
            found.ok_or_else(|| StoreError::Damaged { path: path.into(), offset: bytes.start })
        })
    }

    /// Writes the segment's pack again, with these contents for it. Returns `None` if it is in no pack.
    pub(super) fn replace(&self, disk: &dyn Disk, segment: &NewSegment) -> Option<Result<SegmentSize, StoreError>> {
        let pack = lock(&self.0).get(&segment.id)?.clone();
        let mut pack = lock(&pack);
        pack.is_rewrite_owed = true;
        Some(pack.rewrite(disk, Some(segment)).map(|()| {
            let bytes = &pack.members[&segment.id];
            SegmentSize { messages: segment.entries.len() as u32, bytes: bytes.end - bytes.start, is_packed: true }
        }))
    }

    /// Returns false if the segment is in no pack. After an error, call it again.
    pub(super) fn remove(&self, disk: &dyn Disk, id: SegmentId) -> Result<bool, StoreError> {
        let Some(pack) = lock(&self.0).get(&id).cloned() else { return Ok(false) };
        lock(&pack).remove(disk, id)?;
        lock(&self.0).remove(&id);
        Ok(true)
    }

    /// Does the rewrites that are owed, as far as the disk takes them. The others stay owed.
    pub(super) fn catch_up(&self, disk: &dyn Disk) {
        let packs: Vec<_> = lock(&self.0).values().cloned().collect();
        for pack in packs {
            let mut pack = lock(&pack);
            if pack.is_rewrite_owed
                && !pack.members.is_empty()
                && let Err(error) = pack.rewrite(disk, None)
            {
                return tracing::warn!(%error, "cannot give back the unused space in a pack yet");
            }
        }
    }

    /// Leaves no segment of these queues in any pack, not even a removed one.
    pub(super) fn purge(&self, disk: &dyn Disk, queues: &BTreeSet<u64>) -> Result<(), StoreError> {
        let leftovers: Vec<_> = lock(&self.0).keys().copied().filter(|id| queues.contains(&id.queue)).collect();
        for id in leftovers {
            self.remove(disk, id)?;
        }
        let packs: Vec<_> = lock(&self.0).values().cloned().collect();
        for pack in packs {
            let mut pack = lock(&pack);
            if !pack.is_rewrite_owed && pack.removed_queues.is_disjoint(queues) {
                continue;
            }
            if pack.members.is_empty() {
                // Another shard has yet to remove the file.
                disk.manifest().release([&pack.path])?;
                disk.remove(&pack.path).at(&pack.path)?;
            } else {
                pack.is_rewrite_owed = true;
                pack.rewrite(disk, None)?;
            }
        }
        Ok(())
    }

    fn add(&self, pack: Pack) {
        let ids: Vec<_> = pack.members.keys().copied().collect();
        let pack = Arc::new(Mutex::new(pack));
        lock(&self.0).extend(ids.into_iter().map(|id| (id, pack.clone())));
    }
}

impl Pack {
    pub(super) fn new(path: String, members: BTreeMap<SegmentId, Range<u64>>, is_rewrite_owed: bool) -> Self {
        let used_size = members.values().map(|bytes| bytes.end - bytes.start).sum();
        let known_end = members.values().map(|bytes| bytes.end).max().unwrap_or(0);
        Self {
            path,
            members,
            removed_queues: BTreeSet::new(),
            used_size,
            rewrite_at: known_end / 2,
            is_rewrite_owed,
            are_places_in_doubt: false,
        }
    }

    pub(super) fn path(&self) -> &str {
        &self.path
    }

    fn remove(&mut self, disk: &dyn Disk, id: SegmentId) -> Result<(), StoreError> {
        if let Some(bytes) = self.members.remove(&id) {
            self.used_size -= bytes.end - bytes.start;
            self.removed_queues.insert(id.queue);
        }
        if self.is_rewrite_owed {
            segment::remove_unfinished(disk, &self.path)?;
        }
        if self.members.is_empty() {
            disk.manifest().release([&self.path])?;
            return disk.remove(&self.path).at(&self.path);
        }
        if self.used_size <= self.rewrite_at {
            // A full disk refuses the rewrite, and must not get another attempt with each removal.
            self.rewrite_at = self.used_size / 2;
            self.is_rewrite_owed = true;
            self.rewrite(disk, None)?;
        }
        Ok(())
    }

    fn resolve_places(&mut self, disk: &dyn Disk) -> Result<(), StoreError> {
        if self.are_places_in_doubt {
            for (bytes, summary, _) in pack::read(disk, &self.path)? {
                self.members.entry(summary.id).and_modify(|place| *place = bytes);
            }
            self.are_places_in_doubt = false;
        }
        Ok(())
    }

    fn rewrite(&mut self, disk: &dyn Disk, replacement: Option<&NewSegment>) -> Result<(), StoreError> {
        let all = pack::read(disk, &self.path)?.into_iter().map(|(_, _, segment)| segment);
        let mut needed: Vec<_> = all.filter(|segment| self.members.contains_key(&segment.id)).collect();
        if let Some(replacement) = replacement
            && let Some(member) = needed.iter_mut().find(|member| member.id == replacement.id)
        {
            member.entries = replacement.entries.clone();
        }
        self.are_places_in_doubt = true;
        let written = disk.reserve().borrow(disk, || pack::write(disk, &self.path, &needed))?;
        let places = written.into_iter().map(|(bytes, _)| bytes);
        *self = Self::new(self.path.clone(), needed.iter().map(|segment| segment.id).zip(places).collect(), false);
        Ok(())
    }
}
