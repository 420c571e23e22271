//! Finds out at start-up what each queue holds. It changes nothing; a [`Takeover`] does.

use std::{collections::BTreeMap, ops::Range};

use rangemap::{RangeMap, RangeSet};

use super::{
    Disk, DiskFile, Entry, Operation, QueueMetadata, SegmentId, SegmentSummary, StoreError, Takeover,
    error::AtPath,
    known_files::KnownFiles,
    layout::{CLUSTER, JOURNAL_SUFFIX, JOURNALS, SEGMENTS, SPILL, UNFINISHED_SUFFIX},
    record::{Record, lane_of},
    segment,
    windows::read_markers,
};
use crate::model::Message;

/// Segments are read in full up to this total, so that start-up time does not grow with the backlog. The
/// rest are checked when they are loaded.
const VERIFIED_SIZE_MAX: u64 = 64 << 20;

#[derive(Default)]
pub struct Recovered {
    /// By queue id.
    pub queues: BTreeMap<u64, RecoveredQueue>,
    /// Needed until every shard has made a checkpoint.
    pub journals: Vec<String>,
    pub takeover: Takeover,
}

#[derive(Default)]
pub struct RecoveredQueue {
    pub lanes: BTreeMap<u8, RecoveredLane>,
    /// By serial; empty unless it is replicated. They have every message that the journals saw, so they stay there.
    pub steps: BTreeMap<u64, WalPlace>,
    pub metadata: Option<QueueMetadata>,
    /// Otherwise messages may have been delivered beyond the window in the metadata.
    pub is_window_reliable: bool,
    /// Unless the queue is replicated, each delivery is then on record.
    pub stopped_cleanly: bool,
}

pub struct WalPlace {
    /// An index into [`Recovered::journals`].
    journal: usize,
    bytes: Range<u64>,
}

pub struct WalReader<'a> {
    disk: &'a dyn Disk,
    journals: &'a [String],
    open: Option<(usize, Box<dyn DiskFile>)>,
}

/// What a Raft group has recorded, by serial.
pub type WalRecords = BTreeMap<u64, Vec<u8>>;

#[derive(Default)]
pub struct RecoveredLane {
    /// By first position.
    pub segments: BTreeMap<u64, SegmentSummary>,
    /// The unsettled messages that are in no segment.
    pub entries: BTreeMap<u64, Entry>,
    pub settled: RangeSet<u64>,
    /// How often each was returned.
    pub delivered: RangeMap<u64, u32>,
    /// No record of a delivery speaks of this position or a later one.
    pub delivered_end: u64,
    pub parked: RangeSet<u64>,
}

/// `next_queue_id` and `exists` are the catalog's. A lower id that does not exist was deleted.
pub fn recover(disk: &dyn Disk, next_queue_id: u64, exists: impl Fn(u64) -> bool) -> Result<Recovered, StoreError> {
    let known = KnownFiles::read(disk)?;
    known.require("")?;
    let (mut recovered, mut takeover) = (Recovered::default(), Takeover::default());
    let mut garbage = disk.list(SPILL).at(SPILL)?;
    let unknown = |path: &str, queue| StoreError::UnknownQueue { path: path.into(), queue };

    let mut verified_size = 0;
    for path in disk.list(SEGMENTS).at(SEGMENTS)? {
        match SegmentId::of_durable(&path) {
            Some(id) if id.queue >= next_queue_id => return Err(unknown(&path, id.queue)),
            Some(id) if exists(id.queue) => {
                let summary = segment::read_summary(disk, id)?;
                verified_size += summary.size.bytes;
                if verified_size <= VERIFIED_SIZE_MAX {
                    segment::read(disk, id)?;
                }
                let segments = &mut recovered.lane(id.queue, id.first).segments;
                if let Some(earlier) = segments.values().next_back().filter(|it| it.positions().end > id.first) {
                    return Err(StoreError::Damaged { path: earlier.id.path(), offset: segment::SUMMARY_OFFSET });
                }
                segments.insert(id.first, summary);
                takeover.segments.push(path);
            }
            Some(_) => garbage.push(path),
            None => garbage.extend(Some(path).filter(|path| path.ends_with(UNFINISHED_SUFFIX))),
        }
    }

    for path in journal_paths(disk)? {
        let (mut last_message, mut highest_queue) = (None, 0);
        takeover.read_journal(disk, &path, &known, |record, end| {
            highest_queue = highest_queue.max(record.queue().unwrap_or(0));
            recovered.replay(record, end, &mut last_message);
        })?;
        if highest_queue >= next_queue_id {
            return Err(unknown(&path, highest_queue));
        }
        recovered.journals.push(path);
    }
    recovered.queues.retain(|queue, _| exists(*queue));

    let (is_window_reliable, needless_markers) = read_markers(disk, &recovered.journals)?;
    garbage.extend(needless_markers);
    for queue in recovered.queues.values_mut() {
        queue.is_window_reliable = is_window_reliable;
        queue.stopped_cleanly = known.stopped_cleanly;
    }
    for path in catalog_journal_paths(disk)? {
        takeover.read_journal(disk, &path, &known, |_, _| {})?;
    }
    takeover.garbage = garbage;
    Ok(Recovered { takeover, ..recovered })
}

/// The steps of a cluster's catalog, and the journals that have them. The [`Takeover`] of [`recover`] syncs those too.
pub fn recover_catalog(disk: &dyn Disk) -> Result<(WalRecords, Vec<String>), StoreError> {
    let known = KnownFiles::read(disk)?;
    known.require(CLUSTER)?;
    let (mut steps, paths) = (WalRecords::new(), catalog_journal_paths(disk)?);
    for path in &paths {
        Takeover::default().read_journal(disk, path, &known, |record, _| {
            if let Record::Replica { serial, step, .. } = record {
                steps.insert(serial, step.into());
            }
        })?;
    }
    Ok((steps, paths))
}

fn catalog_journal_paths(disk: &dyn Disk) -> Result<Vec<String>, StoreError> {
    Ok(disk.list(CLUSTER).at(CLUSTER)?.into_iter().filter(|path| path.ends_with(JOURNAL_SUFFIX)).collect())
}

pub(super) fn journal_paths(disk: &dyn Disk) -> Result<impl Iterator<Item = String>, StoreError> {
    Ok(disk.list(JOURNALS).at(JOURNALS)?.into_iter().filter(|path| path.ends_with(JOURNAL_SUFFIX)))
}

impl Recovered {
    fn lane(&mut self, queue: u64, position: u64) -> &mut RecoveredLane {
        self.queues.entry(queue).or_default().lanes.entry(lane_of(position)).or_default()
    }

    fn replay(&mut self, record: Record<'_>, end: u64, last_message: &mut Option<Message>) {
        if let Record::Replica { queue, serial, step } = record {
            let place = WalPlace { journal: self.journals.len(), bytes: end - step.len() as u64..end };
            self.queues.entry(queue).or_default().steps.insert(serial, place);
            return;
        }
        if let Record::Metadata { queue, metadata } = record {
            return self.queues.entry(queue).or_default().take_metadata(*metadata);
        }
        let Some(lane) = record.place().map(|(queue, position)| self.lane(queue, position)) else { return };
        match record {
            Record::Enqueued { position, at, message, .. } => {
                if let Some(message) = message {
                    *last_message = Some(message.to_stored());
                }
                if let Some(message) = last_message.as_ref().filter(|_| !lane.knows(position)) {
                    lane.entries.insert(position, Entry { message: message.clone(), enqueued_at: at });
                }
            }
            Record::Settled { positions, .. } => lane.settle(positions),
            Record::Delivered { positions, returns, .. } => {
                lane.delivered_end = lane.delivered_end.max(positions.end);
                lane.mark_delivered(positions, returns);
            }
            Record::Parked { positions, .. } => lane.parked.insert(positions),
            Record::Synced { .. } | Record::Padding { .. } | Record::Summary { .. } | Record::SharedBody(_) => {}
            Record::Replica { .. } | Record::Metadata { .. } => unreachable!("it belongs to no lane"),
        }
    }
}

impl<'a> WalReader<'a> {
    pub fn new(disk: &'a dyn Disk, journals: &'a [String]) -> Self {
        Self { disk, journals, open: None }
    }

    pub fn read(&mut self, WalPlace { journal, bytes }: WalPlace) -> Result<Vec<u8>, StoreError> {
        let (path, mut step) = (&self.journals[journal], vec![0; (bytes.end - bytes.start) as usize]);
        let (_, file) = match &mut self.open {
            Some(open) if open.0 == journal => open,
            other => other.insert((journal, self.disk.open_to_read(path).at(path)?)),
        };
        file.read_exact_at(&mut step, bytes.start).at(path).map(|()| step)
    }
}

impl RecoveredQueue {
    /// For an operation that is committed.
    pub fn replay(&mut self, operation: Operation) {
        match operation {
            Operation::Enqueue { position, at, message } => {
                let lane = self.lanes.entry(lane_of(position)).or_default();
                if !lane.knows(position) {
                    lane.entries.entry(position).or_insert(Entry { message, enqueued_at: at });
                }
            }
            Operation::Settle(positions) => self.lanes.entry(lane_of(positions.start)).or_default().settle(positions),
            Operation::DeliveryCount(positions, returns) => {
                self.lanes.entry(lane_of(positions.start)).or_default().mark_delivered(positions, returns);
            }
            Operation::Park(positions) => {
                self.lanes.entry(lane_of(positions.start)).or_default().parked.insert(positions)
            }
            Operation::Metadata(metadata) => self.take_metadata(metadata),
            Operation::LastSequence(..) | Operation::Delete => {}
        }
    }

    fn take_metadata(&mut self, metadata: QueueMetadata) {
        if metadata.replaces(self.metadata.as_ref()) {
            self.metadata = Some(metadata);
        }
    }

    /// For an operation that is in the log, with no record of its commit. A segment may have reached the disk before
    /// that record did, and proves that the messages before its own were committed.
    pub fn replay_if_proven(&mut self, operation: Operation) {
        if let Operation::Enqueue { position, .. } = operation
            && self.lanes.get(&lane_of(position)).is_some_and(|lane| lane.segments.range(position..).next().is_some())
        {
            self.replay(operation);
        }
    }
}

impl RecoveredLane {
    fn settle(&mut self, positions: Range<u64>) {
        self.entries.extract_if(positions.clone(), |_, _| true).for_each(drop);
        self.settled.insert(positions);
    }

    fn knows(&self, position: u64) -> bool {
        let segment = self.segments.range(..=position).next_back();
        segment.is_some_and(|(_, summary)| summary.positions().contains(&position)) || self.settled.contains(&position)
    }

    /// The highest count wins, so that the order of records does not matter.
    fn mark_delivered(&mut self, positions: Range<u64>, returns: u32) {
        let higher = self.delivered.overlapping(&positions).filter(|(_, known)| **known > returns);
        let higher: Vec<_> = higher.map(|(positions, known)| (positions.clone(), *known)).collect();
        self.delivered.insert(positions, returns);
        self.delivered.extend(higher);
    }
}
