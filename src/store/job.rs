//! Work on segment files, and the reports that a shard gets back. One shard's jobs run in order.

use std::sync::Arc;

use super::{
    Disk, Entry, InheritedJournals, JournalSeries, SegmentId, SegmentSize, StoreError,
    error::AtPath,
    layout::UNFINISHED_SUFFIX,
    segment,
    shared_bodies::{SharedFile, StoredBodyId},
};
use crate::model::QueueAddress;

pub enum Job {
    Write {
        queue: QueueAddress,
        id: SegmentId,
        span: u32,
        entries: Vec<(u64, Entry)>,
        shared_body: Option<SharedFile>,
    },
    /// Writes a segment again without the positions that are `dead`.
    Shrink {
        queue: QueueAddress,
        id: SegmentId,
        dead: Vec<bool>,
    },
    Load {
        queue: QueueAddress,
        id: SegmentId,
    },
    Remove(SegmentId),
    /// Removes what a failed write of a segment may have left. The queue is given by its id.
    RemoveUnfinished {
        queue: u64,
        first: u64,
    },
    /// Removes the journals that a checkpoint has made needless. Those of earlier runs are `inherited` by all
    /// shards together, and the last to get here removes them.
    Retire {
        before_epoch: u64,
        inherited: Arc<InheritedJournals>,
    },
}

pub enum Report {
    /// The appends up to this one are as safe as they asked to be.
    Journaled {
        serial: u64,
    },
    /// The journal has failed, and recovery would not trust its delivery windows. So deliveries need not wait for any.
    WindowsVoided {
        number: u64,
    },
    Written {
        queue: QueueAddress,
        first: u64,
        size: Option<SegmentSize>,
    },
    Shrunk {
        queue: QueueAddress,
        first: u64,
        size: Option<SegmentSize>,
    },
    Loaded {
        queue: QueueAddress,
        first: u64,
        entries: Option<Vec<(u64, Entry)>>,
    },
    /// A removal failed. Submit it again later.
    NotRemoved(Box<Job>),
}

impl Job {
    /// A job that fails still gives its report, with nothing in it.
    pub fn run(self, disk: &dyn Disk, series: JournalSeries) -> (Option<Report>, Option<StoreError>) {
        fn report<T>(
            result: Result<T, StoreError>,
            make: impl FnOnce(Option<T>) -> Report,
        ) -> (Option<Report>, Option<StoreError>) {
            match result {
                Ok(value) => (Some(make(Some(value))), None),
                Err(error) => (Some(make(None)), Some(error)),
            }
        }
        let removal = |result: Result<(), StoreError>, job| match result {
            Ok(()) => (None, None),
            Err(error) => (Some(Report::NotRemoved(Box::new(job))), Some(error)),
        };
        match self {
            Self::Write { queue, id, span, entries, shared_body } => {
                let written = match shared_body {
                    None => segment::write(disk, id, span, &entries),
                    Some(SharedFile { id: shared_body, earlier }) => {
                        let shared_body = StoredBodyId([series.incarnation, series.shard.into(), shared_body.0.get()]);
                        segment::write_shared(disk, id, &entries, shared_body, earlier)
                    }
                };
                if written.is_ok() {
                    disk.manifest().note_segment(id, series.shard);
                }
                report(written, |size| Report::Written { queue, first: id.first, size })
            }
            Self::Shrink { queue, id, dead } => {
                report(shrink(disk, id, &dead), |size| Report::Shrunk { queue, first: id.first, size })
            }
            Self::Load { queue, id } => {
                let entries = segment::read(disk, id).map(|(_, entries)| entries);
                report(entries, |entries| Report::Loaded { queue, first: id.first, entries })
            }
            Self::Remove(id) => removal(remove(disk, id), self),
            Self::RemoveUnfinished { queue, first } => {
                let paths = [true, false].map(|durable| SegmentId { queue, first, durable }.path() + UNFINISHED_SUFFIX);
                removal(paths.iter().try_for_each(|path| disk.remove(path).at(path)), self)
            }
            Self::Retire { before_epoch, ref inherited } => {
                removal(retire(disk, series, before_epoch, inherited), self)
            }
        }
    }
}

fn remove(disk: &dyn Disk, id: SegmentId) -> Result<(), StoreError> {
    let path = id.path();
    if id.durable {
        disk.manifest().release([&path])?;
    }
    disk.remove(&path).at(&path)
}

fn shrink(disk: &dyn Disk, id: SegmentId, dead: &[bool]) -> Result<SegmentSize, StoreError> {
    let (summary, mut entries) = segment::read(disk, id)?;
    entries.retain(|(position, _)| dead.get((position - id.first) as usize) != Some(&true));
    segment::write(disk, id, summary.span, &entries)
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
        disk.remove(path).at(path)?;
    }
    disk.manifest().catch_up();
    Ok(())
}
