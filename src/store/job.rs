//! Work on segment files, and the reports that a shard gets back. A [`JobQueue`](super::JobQueue) orders the jobs.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Disk, Holes, InheritedJournals, JournalSeries, Loaded, NewSegment, Purge, SegmentId, SegmentSize, StoreError,
    Wanted,
    error::AtPath,
    layout::is_pack,
    load::load,
    segment,
    shared_bodies::{SharedFile, StoredBodyId},
};
use crate::model::QueueAddress;

/// Each element has a queue's id and a position in that queue.
pub type MessageSet = Arc<BTreeSet<(u64, u64)>>;

pub enum Job {
    Write {
        queue: QueueAddress,
        segment: NewSegment,
        shared_body: Option<SharedFile>,
    },
    /// Writes small segments to one file. They are all durable, or none is. `serial` is unique on the shard.
    WritePack {
        serial: u64,
        segments: Vec<(QueueAddress, NewSegment)>,
    },
    /// Writes a segment again without the messages that have been settled.
    Shrink {
        queue: QueueAddress,
        id: SegmentId,
        holes: Holes,
    },
    /// Writes a segment's unsettled messages to a durable segment, all as persistent ones, and syncs its name.
    Persist {
        queue: QueueAddress,
        id: SegmentId,
        holes: Holes,
    },
    Load {
        queue: QueueAddress,
        id: SegmentId,
        wanted: Wanted,
    },
    Remove(SegmentId),
    /// Removes what a failed write to this path may have left.
    RemoveUnfinished(String),
    /// Removes the journals that a checkpoint has replaced. All shards have `inherited` those of earlier runs, and the
    /// last shard to get here removes them.
    Retire {
        before_epoch: u64,
        inherited: Arc<InheritedJournals>,
    },
    Purge(Purge),
}

pub enum Report {
    /// The appends up to this one are as durable as they asked to be.
    Journaled { serial: u64 },
    /// That holds for all their records but those of new messages, which wait until the disk has room.
    JournaledWithoutMessages {
        serial: u64,
        /// These waiting messages have not been confirmed.
        unconfirmed: MessageSet,
    },
    /// The disk is full, and the reserve cannot spare the room for a checkpoint's copies. They were dropped.
    CopiesRefused,
    /// The journal has failed, and recovery would not trust its delivery windows. So deliveries need not wait for any.
    WindowsVoided { number: u64 },
    Segments {
        /// A pack has one report for each of its segments.
        reports: Vec<SegmentReport>,
        /// After a failed write, this job cleans up. Submit it later, when the disk may work again.
        clean_up: Option<Box<Job>>,
    },
    /// A removal failed. Submit it again later.
    NotRemoved(Box<Job>),
    /// Unless the [`Purge`] is complete, submit it again later.
    Purged { is_complete: bool },
}

pub struct SegmentReport {
    pub queue: QueueAddress,
    /// This is the segment's first position.
    pub first: u64,
    pub result: SegmentResult,
}

/// `None` means that the job failed.
pub enum SegmentResult {
    Written(Option<SegmentSize>),
    Shrunk(Option<SegmentSize>),
    Persisted(Option<SegmentSize>),
    Loaded(Option<Loaded>),
}

impl Job {
    /// A job that fails still gives its report.
    pub fn run(self, disk: &dyn Disk, series: JournalSeries) -> (Option<Report>, Option<StoreError>) {
        let removal = |result: Result<(), StoreError>, job| match result {
            Ok(()) => (None, None),
            Err(error) => (Some(Report::NotRemoved(Box::new(job))), Some(error)),
        };
        match self {
            Self::Write { queue, segment, shared_body } => {
                report(queue, segment.id, write(disk, series, &segment, shared_body), SegmentResult::Written)
            }
            Self::WritePack { serial, segments } => write_pack(disk, series, serial, segments),
            Self::Shrink { queue, id, holes } => report(queue, id, shrink(disk, id, &holes), SegmentResult::Shrunk),
            Self::Persist { queue, id, holes } => {
                let persisted = persist(disk, series, id, &holes);
                report(queue, SegmentId { durable: true, ..id }, persisted, SegmentResult::Persisted)
            }
            Self::Load { queue, id, wanted } => report(queue, id, load(disk, id, wanted), SegmentResult::Loaded),
            Self::Purge(purge) => {
                let result = purge.run(disk, series);
                (Some(Report::Purged { is_complete: matches!(result, Ok(true)) }), result.err())
            }
            Self::Remove(id) => {
                let removed = remove(disk, id);
                let _ = disk.reserve().fill(disk);
                removal(removed, self)
            }
            Self::RemoveUnfinished(ref path) => removal(remove_unfinished(disk, path), self),
            Self::Retire { before_epoch, ref inherited } => {
                removal(retire(disk, series, before_epoch, inherited), self)
            }
        }
    }
}

fn report<T>(
    queue: QueueAddress,
    id: SegmentId,
    result: Result<T, StoreError>,
    kind: fn(Option<T>) -> SegmentResult,
) -> (Option<Report>, Option<StoreError>) {
    let (value, error) = match result {
        Ok(value) => (Some(value), None),
        Err(error) => (None, Some(error)),
    };
    let result = kind(value);
    let has_failed_to_write =
        matches!(result, SegmentResult::Written(None) | SegmentResult::Shrunk(None) | SegmentResult::Persisted(None));
    let clean_up = has_failed_to_write.then(|| Box::new(Job::RemoveUnfinished(id.path())));
    (Some(Report::Segments { reports: vec![SegmentReport { queue, first: id.first, result }], clean_up }), error)
}

fn write(
    disk: &dyn Disk,
    series: JournalSeries,
    segment: &NewSegment,
    shared_body: Option<SharedFile>,
) -> Result<SegmentSize, StoreError> {
    let size = match shared_body {
        None => segment::write(disk, segment)?,
        Some(SharedFile { id, earlier }) => {
            let stored_id = StoredBodyId([series.incarnation, series.shard.into(), id.0.get()]);
            segment::write_shared(disk, segment, stored_id, earlier)?
        }
    };
    if segment.id.durable {
        disk.manifest().note_new_file(segment.id.path(), series.shard);
    }
    Ok(size)
}

fn write_pack(
    disk: &dyn Disk,
    series: JournalSeries,
    serial: u64,
    segments: Vec<(QueueAddress, NewSegment)>,
) -> (Option<Report>, Option<StoreError>) {
    let (queues, segments): (Vec<_>, Vec<_>) = segments.into_iter().unzip();
    let path = series.pack_path(serial, segments.iter().any(|segment| segment.id.durable));
    let written = disk.manifest().packs.create(disk, &path, series.shard, &segments);
    let clean_up = written.is_err().then(|| Box::new(Job::RemoveUnfinished(path)));
    let reports = queues.into_iter().zip(&segments).enumerate().map(|(index, (queue, segment))| {
        let size = written.as_ref().ok().map(|sizes| sizes[index]);
        SegmentReport { queue, first: segment.id.first, result: SegmentResult::Written(size) }
    });
    (Some(Report::Segments { reports: reports.collect(), clean_up }), written.err())
}

fn remove_unfinished(disk: &dyn Disk, path: &str) -> Result<(), StoreError> {
    if is_pack(path) {
        // Its segments are written again under another name, and would overlap it.
        disk.remove(path).at(path)?;
    }
    segment::remove_unfinished(disk, path)
}

fn remove(disk: &dyn Disk, id: SegmentId) -> Result<(), StoreError> {
    if disk.manifest().packs.remove(disk, id)? {
        return Ok(());
    }
    let path = id.path();
    if id.durable {
        disk.manifest().release([&path])?;
    }
    disk.remove(&path).at(&path)
}

/// The segment must have a file of its own.
fn shrink(disk: &dyn Disk, id: SegmentId, holes: &Holes) -> Result<SegmentSize, StoreError> {
    let (summary, mut entries) = segment::read(disk, id)?;
    entries.retain(|(position, _)| !holes.contains((position - id.first) as usize));
    let segment = NewSegment { id, span: summary.span, entries };
    disk.reserve().borrow(disk, || segment::write(disk, &segment))
}

/// A segment in the spill folder stays there too, until the caller removes it.
fn persist(disk: &dyn Disk, series: JournalSeries, id: SegmentId, holes: &Holes) -> Result<SegmentSize, StoreError> {
    let packs = &disk.manifest().packs;
    let mut segment = match packs.read(disk, id) {
        Some(packed) => packed?,
        None => segment::read(disk, id).map(|(summary, entries)| NewSegment { id, span: summary.span, entries })?,
    };
    segment.id.durable = true;
    segment.entries.retain(|(position, _)| !holes.contains((position - id.first) as usize));
    for (_, entry) in &mut segment.entries {
        entry.message = entry.message.view().to_persistent();
    }
    // A file of its own would overlap the member of a durable pack.
    let size = match packs.replace(disk, &segment) {
        Some(replaced) => replaced?,
        None => write(disk, series, &segment, None)?,
    };
    disk.manifest().record_segments(disk, series.shard)?;
    Ok(size)
}

fn retire(
    disk: &dyn Disk,
    series: JournalSeries,
    before_epoch: u64,
    inherited: &InheritedJournals,
) -> Result<(), StoreError> {
    // The segments are synced already, but their names are not.
    disk.manifest().record_segments(disk, series.shard)?;
    let released = inherited.release(series.shard);
    let is_needless =
        |path: &String| series.epoch_of(path).map_or(released.contains(path), |epoch| epoch < before_epoch);
    let folder = series.folder();
    let mut needless = disk.list(folder).at(folder)?;
    needless.retain(is_needless);
    disk.manifest().release(&needless)?;
    for path in &needless {
        disk.reserve().remove_journal(disk, folder, path)?;
    }
    disk.manifest().catch_up();
    disk.manifest().packs.catch_up(disk);
    Ok(())
}
