//! Finds out at start-up what each queue holds. It changes nothing; a [`Takeover`] does.

use std::{collections::BTreeMap, ops::Range};

use super::{
    DedupKey, Disk, DiskFile, Extra, LogId, Operation, RecoveredQueue, SegmentId, StoreError, Takeover,
    check::scan_intact,
    error::AtPath,
    known_files::KnownFiles,
    layout::{CLUSTER, JOURNAL_SUFFIX, JOURNALS, SEGMENTS, SPILL, UNFINISHED_SUFFIX, is_pack},
    pack,
    packs::Pack,
    record::Record,
    scan::survey_journal,
    segment,
    windows::read_markers,
};
use crate::model::Timestamp;

/// Segment files are read in full up to this total, so that start-up time does not grow with the backlog. The rest are
/// checked when they are loaded.
const VERIFIED_SIZE_MAX: u64 = 64 << 20;

#[derive(Default)]
pub struct Recovered {
    /// The keys are queue ids.
    pub queues: BTreeMap<u64, RecoveredQueue>,
    /// These are needed until every shard has made a checkpoint.
    pub journals: Vec<String>,
    pub takeover: Takeover,
}

/// This locates a WAL record.
pub struct WalPlace {
    /// This is an index into [`Recovered::journals`].
    journal: usize,
    bytes: Range<u64>,
}

pub struct WalReader<'a> {
    disk: &'a dyn Disk,
    journals: &'a [String],
    open: Option<(usize, Box<dyn DiskFile>)>,
}

/// These are a Raft group's WAL records, by serial.
pub type WalRecords = BTreeMap<u64, Vec<u8>>;

struct Recovery<'a> {
    disk: &'a dyn Disk,
    next_queue_id: u64,
    exists: &'a dyn Fn(u64) -> bool,
    queues: BTreeMap<u64, RecoveredQueue>,
    takeover: Takeover,
}

/// `next_queue_id` and `exists` are the catalog's. A lower id that does not exist was deleted.
pub fn recover(disk: &dyn Disk, next_queue_id: u64, exists: impl Fn(u64) -> bool) -> Result<Recovered, StoreError> {
    let known = KnownFiles::read(disk)?;
    known.require("")?;
    let mut recovery =
        Recovery { disk, next_queue_id, exists: &exists, queues: BTreeMap::new(), takeover: Takeover::default() };
    recovery.takeover.garbage = disk.list(SPILL).at(SPILL)?;
    recovery.read_segments()?;
    let journals: Vec<_> = journal_paths(disk)?.collect();
    for (index, path) in journals.iter().enumerate() {
        recovery.read_all_but_messages(index, path, &known)?;
    }
    for path in &journals {
        recovery.read_messages(path)?;
    }

    let Recovery { mut queues, mut takeover, .. } = recovery;
    let (is_window_reliable, needless_markers) = read_markers(disk, &journals)?;
    takeover.garbage.extend(needless_markers);
    for queue in queues.values_mut() {
        queue.is_window_reliable = is_window_reliable;
        queue.stopped_cleanly = known.stopped_cleanly;
    }
    for path in catalog_journal_paths(disk)? {
        takeover.read_journal(disk, &path, &known, |_, _| {})?;
    }
    Ok(Recovered { queues, journals, takeover })
}

/// Returns the Raft log of a cluster's catalog, and the journals that have it. The [`Takeover`] of [`recover`] syncs
/// those.
pub fn recover_catalog(disk: &dyn Disk) -> Result<(WalRecords, Vec<String>), StoreError> {
    let known = KnownFiles::read(disk)?;
    known.require(CLUSTER)?;
    let (mut records, paths) = (WalRecords::new(), catalog_journal_paths(disk)?);
    for path in &paths {
        Takeover::default().read_journal(disk, path, &known, |record, _| {
            if let Record::Wal { serial, bytes, .. } = record {
                records.insert(serial, bytes.into());
            }
        })?;
    }
    Ok((records, paths))
}

/// Returns the intact records of a cluster's catalog.
pub fn salvage_catalog(disk: &dyn Disk) -> Result<WalRecords, StoreError> {
    let mut records = WalRecords::new();
    for path in catalog_journal_paths(disk)? {
        scan_intact(disk, &path, |record| {
            if let Record::Wal { serial, bytes, .. } = record {
                records.insert(serial, bytes.into());
            }
        })?;
    }
    Ok(records)
}

fn catalog_journal_paths(disk: &dyn Disk) -> Result<Vec<String>, StoreError> {
    Ok(disk.list(CLUSTER).at(CLUSTER)?.into_iter().filter(|path| path.ends_with(JOURNAL_SUFFIX)).collect())
}

pub(super) fn journal_paths(disk: &dyn Disk) -> Result<impl Iterator<Item = String>, StoreError> {
    Ok(disk.list(JOURNALS).at(JOURNALS)?.into_iter().filter(|path| path.ends_with(JOURNAL_SUFFIX)))
}

impl Recovery<'_> {
    fn read_segments(&mut self) -> Result<(), StoreError> {
        let (mut verified_size, mut packs) = (0, Vec::new());
        for path in self.disk.list(SEGMENTS).at(SEGMENTS)? {
            match SegmentId::of_durable(&path) {
                Some(id) if self.has_queue(id.queue, &path)? => {
                    let summary = segment::read_summary(self.disk, id)?;
                    verified_size += summary.size.bytes;
                    if LogId::of(id.first) == LogId::KEYS {
                        self.queues.entry(id.queue).or_default().key_lists.extend(segment::read(self.disk, id)?.1);
                    } else if verified_size <= VERIFIED_SIZE_MAX {
                        segment::read(self.disk, id)?;
                    }
                    if let Err(earlier) = self.queues.entry(id.queue).or_default().add_segment(summary) {
                        return Err(StoreError::Damaged { path: earlier.id.path(), offset: segment::SUMMARY_OFFSET });
                    }
                    self.takeover.segments.push(path);
                }
                Some(_) => self.takeover.garbage.push(path),
                None if is_pack(&path) => packs.push(path),
                None if path.ends_with(UNFINISHED_SUFFIX) => self.takeover.garbage.push(path),
                None => {}
            }
        }
        packs.into_iter().try_for_each(|path| self.read_pack(path))
    }

    fn read_pack(&mut self, path: String) -> Result<(), StoreError> {
        let (mut members, mut has_deleted_queue) = (BTreeMap::new(), false);
        for (bytes, summary, segment) in pack::read(self.disk, &path)? {
            let id = summary.id;
            if self.has_queue(id.queue, &path)? {
                let queue = self.queues.entry(id.queue).or_default();
                if queue.add_segment(summary).is_err() {
                    return Err(StoreError::Damaged { path, offset: bytes.start });
                }
                if LogId::of(id.first) == LogId::KEYS {
                    queue.key_lists.extend(segment.entries);
                }
                members.insert(id, bytes);
            } else {
                has_deleted_queue = true;
            }
        }
        if members.is_empty() {
            self.takeover.garbage.push(path);
        } else {
            self.takeover.packs.push(Pack::new(path, members, has_deleted_queue));
        }
        Ok(())
    }

    fn read_all_but_messages(&mut self, journal: usize, path: &str, known: &KnownFiles) -> Result<(), StoreError> {
        let mut highest_queue = 0;
        self.takeover.read_journal(self.disk, path, known, |record, end| {
            let Some(id) = record.queue() else { return };
            highest_queue = highest_queue.max(id);
            if matches!(record, Record::Enqueued { extra: Extra::None | Extra::Key(_), .. }) || !(self.exists)(id) {
                return;
            }
            let queue = self.queues.entry(id).or_default();
            match record {
                Record::Settled { positions, .. } => queue.add(Operation::Settle(positions)),
                Record::Enqueued { extra: Extra::Origin(from), .. } => queue.add(Operation::Settle(from..from + 1)),
                Record::Retried { positions, due, .. } => queue.add(Operation::Retry(positions, due)),
                Record::Holes { first, bits, .. } => queue.add_holes(first, bits),
                Record::Delivered { positions, returns, .. } => {
                    queue.reserve(&positions);
                    queue.add(Operation::DeliveryCount(positions, returns));
                }
                Record::Parked { positions, .. } => queue.add(Operation::Park(positions)),
                Record::Metadata { metadata, .. } => queue.add(Operation::Metadata(*metadata)),
                Record::Wal { serial, bytes, .. } => {
                    queue.wal.insert(serial, WalPlace { journal, bytes: end - bytes.len() as u64..end });
                }
                _ => {}
            }
        })?;
        self.has_queue(highest_queue, path).map(drop)
    }

    fn read_messages(&mut self, path: &str) -> Result<(), StoreError> {
        // A message that goes to several queues is recorded once, so it is kept even if its first queue needs it no
        // more.
        let mut last_message = None;
        let mut unlisted_keys = BTreeMap::<u64, (Vec<DedupKey>, Timestamp)>::new();
        survey_journal(self.disk, path, 0, |record, _| {
            let Record::Enqueued { queue, position, at, message, extra } = record else { return };
            if let Extra::Key(key) = extra {
                let (keys, latest) = unlisted_keys.entry(queue).or_default();
                keys.push(key);
                *latest = at;
            } else if LogId::of(position) == LogId::KEYS {
                unlisted_keys.remove(&queue);
            }
            if let Some(message) = message {
                last_message = Some(message.to_stored());
            }
            if let Some(message) = last_message.clone().filter(|_| (self.exists)(queue)) {
                self.queues.entry(queue).or_default().add(Operation::Enqueue { position, at, message });
            }
        })?;
        for (queue, keys) in unlisted_keys {
            if let Some(queue) = self.queues.get_mut(&queue) {
                queue.unlisted_keys.push(keys);
            }
        }
        Ok(())
    }

    /// Returns false for a deleted queue, and fails for one that the catalog has never had.
    fn has_queue(&self, queue: u64, path: &str) -> Result<bool, StoreError> {
        if queue >= self.next_queue_id {
            return Err(StoreError::UnknownQueue { path: path.into(), queue });
        }
        Ok((self.exists)(queue))
    }
}

impl<'a> WalReader<'a> {
    pub fn new(disk: &'a dyn Disk, journals: &'a [String]) -> Self {
        Self { disk, journals, open: None }
    }

    pub fn read(&mut self, WalPlace { journal, bytes }: &WalPlace) -> Result<Vec<u8>, StoreError> {
        let (path, mut record) = (&self.journals[*journal], vec![0; (bytes.end - bytes.start) as usize]);
        let (_, file) = match &mut self.open {
            Some(open) if open.0 == *journal => open,
            other => other.insert((*journal, self.disk.open_to_read(path).at(path)?)),
        };
        file.read_exact_at(&mut record, bytes.start).at(path)?;
        Ok(record)
    }
}
