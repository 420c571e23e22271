//! Makes sure that no file has anything of some queues, so that their ids can be used again.
//!
//! A deleted queue needs none of this, because recovery ignores an id that the catalog lacks. A node that has given up
//! a replica may get another of the same queue, and recovery would mix their records.

use std::collections::BTreeSet;

use super::{
    Disk, JournalSeries, SegmentId, StoreError,
    error::AtPath,
    layout::{JOURNALS, SEGMENTS},
    recovery::journal_paths,
};

pub struct Purge {
    /// These are the ids of queues that the shard has discarded.
    pub queues: BTreeSet<u64>,
    /// The shard's journals from this epoch on have no records of them.
    pub before_epoch: u64,
}

impl Purge {
    /// Removes the queues' segments. Returns false if a journal that may have their records is not retired yet.
    pub(super) fn run(&self, disk: &dyn Disk, series: JournalSeries) -> Result<bool, StoreError> {
        let of_this_run = format!("{JOURNALS}/{:016x}-", series.incarnation);
        let is_old = |path: String| {
            !path.starts_with(&of_this_run) || series.epoch_of(&path).is_some_and(|epoch| epoch < self.before_epoch)
        };
        if journal_paths(disk)?.any(is_old) {
            return Ok(false);
        }
        // A write that has reported a failure may have left a file that no page knows of.
        let mut paths = disk.list(SEGMENTS).at(SEGMENTS)?;
        paths.retain(|path| SegmentId::of(path).is_some_and(|id| self.queues.contains(&id.queue)));
        disk.manifest().release(&paths)?;
        for path in &paths {
            disk.remove(path).at(path)?;
        }
        disk.manifest().packs.purge(disk, &self.queues)?;
        for folder in [JOURNALS, SEGMENTS] {
            disk.sync_folder(folder).at(folder)?;
        }
        Ok(true)
    }
}
