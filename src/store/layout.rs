//! The names of the files in a data folder. No name depends on where a queue is placed.

use super::record::is_possible_place;

pub const FORMAT_VERSION: u32 = 5;

pub const CATALOG: &str = "catalog.redb";
/// This folder has the journal of a cluster's catalog. Only a node's data folder has it.
pub const CLUSTER: &str = "cluster";
pub const DAMAGED: &str = "damaged";
pub const FOLDERS: [&str; 5] = [JOURNALS, RESERVE, SEGMENTS, SPILL, WINDOWS];

pub(super) const JOURNALS: &str = "journal";
/// This folder has the spare files that keep room for freeing space on a full disk.
pub const RESERVE: &str = "reserve";
pub(super) const SEGMENTS: &str = "segments";
/// This folder has the segments with nothing in them that must survive a restart.
pub(super) const SPILL: &str = "spill";
/// This folder has an empty file for each series of journals whose delivery windows can be trusted.
pub(super) const WINDOWS: &str = "windows";
/// This file lists the journals and segments that must exist.
pub(super) const MANIFEST: &str = "manifest";
/// This file exists only between a clean stop and the next start.
pub(super) const CLEAN_STOP: &str = "clean-stop";

pub(super) const JOURNAL_SUFFIX: &str = ".journal";
pub(super) const SEGMENT_SUFFIX: &str = ".segment";
const PACK_SUFFIX: &str = ".pack";
pub(super) const UNFINISHED_SUFFIX: &str = ".unfinished";

/// Returns whether a run may write to this file or folder as it finds it.
pub fn is_written_in_place(path: &str) -> bool {
    [CATALOG, MANIFEST, CLUSTER].contains(&path) || FOLDERS.contains(&path) || path.ends_with(JOURNAL_SUFFIX)
}

pub(super) fn is_pack(path: &str) -> bool {
    path.ends_with(PACK_SUFFIX)
}

/// The journal files that one shard writes while the broker runs.
#[derive(Debug, Clone, Copy)]
pub struct JournalSeries {
    /// This is random. A file's checksums depend on its name, so no publisher can forge a record inside a body.
    pub incarnation: u64,
    pub shard: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub queue: u64,
    /// This is the first position that the segment covers.
    pub first: u64,
    pub durable: bool,
}

impl JournalSeries {
    /// This stands for the shard in the series of a cluster's catalog.
    pub const OF_CATALOG: u16 = u16::MAX;
    /// The journals of this series have the metadata of queues that were found without any, and the messages that a
    /// repair has saved from packs.
    pub(super) const OF_UPGRADE: Self = Self { incarnation: 0, shard: 0 };

    pub(super) fn folder(self) -> &'static str {
        if self.shard == Self::OF_CATALOG { CLUSTER } else { JOURNALS }
    }

    /// An epoch ends with a checkpoint. It takes another part whenever a write fails.
    pub(super) fn path(self, epoch: u64, part: u64) -> String {
        format!("{}{epoch:08}-{part}{JOURNAL_SUFFIX}", self.prefix())
    }

    pub(super) fn pack_path(self, serial: u64, is_durable: bool) -> String {
        let folder = if is_durable { SEGMENTS } else { SPILL };
        format!("{folder}/{:016x}-{}-{serial}{PACK_SUFFIX}", self.incarnation, self.shard)
    }

    pub(super) fn epoch_of(self, path: &str) -> Option<u64> {
        path.strip_prefix(&self.prefix())?.split_once('-')?.0.parse().ok()
    }

    fn prefix(self) -> String {
        format!("{}/{:016x}-{}-", self.folder(), self.incarnation, self.shard)
    }
}

impl SegmentId {
    pub(super) fn path(self) -> String {
        let folder = if self.durable { SEGMENTS } else { SPILL };
        format!("{folder}/{}-{:016x}{SEGMENT_SUFFIX}", self.queue, self.first)
    }

    pub(super) fn is_in_durable_folder(path: &str) -> bool {
        path.starts_with(SEGMENTS)
    }

    /// Returns `None` for a name that the broker never uses.
    pub(super) fn of_durable(path: &str) -> Option<Self> {
        Self::of(path).filter(|id| id.durable)
    }

    pub(super) fn of(path: &str) -> Option<Self> {
        let (queue, first) = path.rsplit_once('/')?.1.strip_suffix(SEGMENT_SUFFIX)?.split_once('-')?;
        let id = Self {
            queue: queue.parse().ok()?,
            first: u64::from_str_radix(first, 16).ok()?,
            durable: Self::is_in_durable_folder(path),
        };
        (is_possible_place(id.queue, id.first) && id.path() == path).then_some(id)
    }
}
