//! A segment file: one stretch of one queue. It appears whole or not at all, and never changes in place.

use std::{
    mem,
    ops::{ControlFlow, Range},
};

use super::{
    Disk, Entry, SegmentId, StoreError,
    error::AtPath,
    layout::{SEGMENTS, UNFINISHED_SUFFIX},
    record::{Checksummer, FILE_HEADER_SIZE, Record, file_header},
    scan::{Gap, Item, scan, scan_fitting},
    shared_bodies::StoredBodyId,
};

/// The most positions in a segment, and so in a page. Pages let the middle of a lane go while one old message stays
/// unacknowledged.
pub const SPAN_MAX: u32 = 4096;
/// Where damage is said to be when the records are intact, but the summary is not true.
pub(super) const SUMMARY_OFFSET: u64 = FILE_HEADER_SIZE as u64;

#[derive(Debug, Clone, Copy)]
pub struct SegmentSize {
    pub messages: u32,
    pub bytes: u64,
}

/// What start-up needs to know of a segment.
#[derive(Clone)]
pub struct SegmentSummary {
    pub id: SegmentId,
    /// How many positions it covers. It has every message that was there when it was written.
    pub span: u32,
    pub size: SegmentSize,
    /// Of the persistent messages.
    pub body_size: u64,
    /// Other segments with the same have the same message. Only [`read_summary`] gives it.
    pub shared_body: Option<StoredBodyId>,
    persistent: Vec<u8>,
}

/// Everything that can be read of a segment.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) summary: Option<SegmentSummary>,
    pub(super) entries: Vec<(u64, Entry)>,
    pub(super) gaps: Vec<Gap>,
}

impl SegmentSummary {
    pub fn positions(&self) -> Range<u64> {
        self.id.first..self.id.first + u64::from(self.span)
    }

    /// Whether it has a persistent message at each of its positions.
    pub fn persistent(&self) -> impl Iterator<Item = bool> {
        (0..self.span as usize).map(|index| self.persistent[index / 8] >> (index % 8) & 1 == 1)
    }

    fn is_true_of(&self, entries: &[(u64, Entry)]) -> bool {
        let messages = entries.iter().map(|(position, entry)| (*position, entry.message.view()));
        let persistent = messages.filter(|(_, message)| message.is_persistent());
        let marked =
            self.positions().zip(self.persistent()).filter_map(|(position, is_marked)| is_marked.then_some(position));
        entries.len() == self.size.messages as usize
            && persistent.clone().map(|(position, _)| position).eq(marked)
            && persistent.map(|(_, message)| message.body_size()).sum::<u64>() == self.body_size
    }

    fn of(id: SegmentId, record: &Record<'_>) -> Option<Self> {
        let &Record::Summary { span, count, file_size, body_size, persistent } = record else { return None };
        let size = SegmentSize { messages: count, bytes: file_size };
        Some(Self { id, span, size, body_size, shared_body: None, persistent: persistent.to_vec() })
    }
}

pub(super) fn write(
    disk: &dyn Disk,
    id: SegmentId,
    span: u32,
    entries: &[(u64, Entry)],
) -> Result<SegmentSize, StoreError> {
    write_as(disk, id, span, entries, None)
}

/// For a page of one message. It takes no room if the `earlier` segment of that message is still there.
pub(super) fn write_shared(
    disk: &dyn Disk,
    id: SegmentId,
    entries: &[(u64, Entry)],
    shared_body: StoredBodyId,
    earlier: Option<SegmentId>,
) -> Result<SegmentSize, StoreError> {
    let link = |earlier: SegmentId| {
        let summary = read_summary(disk, earlier).ok().filter(|summary| summary.shared_body == Some(shared_body))?;
        disk.link(&earlier.path(), &id.path()).ok().map(|()| summary.size)
    };
    earlier.and_then(link).map_or_else(|| write_as(disk, id, 1, entries, Some(shared_body)), Ok)
}

fn write_as(
    disk: &dyn Disk,
    id: SegmentId,
    span: u32,
    entries: &[(u64, Entry)],
    shared_body: Option<StoredBodyId>,
) -> Result<SegmentSize, StoreError> {
    let (mut persistent, mut body_size) = (vec![0; (span as usize).div_ceil(8)], 0);
    let mut records = Vec::with_capacity(entries.iter().map(|(_, entry)| entry.message.view().size() + 48).sum());
    for (position, Entry { message, enqueued_at }) in entries {
        let (index, parts) = ((position - id.first) as usize, message.view().parts());
        if message.view().is_persistent() {
            persistent[index / 8] |= 1 << (index % 8);
            body_size += parts.body.as_bytes().len() as u64;
        }
        let message = Some(message.view());
        Record::Enqueued { queue: id.queue, position: *position, at: *enqueued_at, message }.encode(&mut records);
    }
    let count = entries.len() as u32;
    let head_for = |file_size| {
        let mut head = file_header().to_vec();
        shared_body.into_iter().for_each(|shared_body| Record::SharedBody(shared_body).encode(&mut head));
        Record::Summary { span, count, file_size, body_size, persistent: &persistent }.encode(&mut head);
        head
    };
    let file_size = (head_for(0).len() + records.len()) as u64;
    let (mut head, path) = (head_for(file_size), id.path());
    let checksummer =
        if shared_body.is_some() { Checksummer::for_shared_bodies() } else { Checksummer::for_file(&path) };
    checksummer.seal(&mut head[FILE_HEADER_SIZE..], FILE_HEADER_SIZE as u64);
    checksummer.seal(&mut records, head.len() as u64);
    replace(disk, &path, &[&head, &records], id.durable)?;
    Ok(SegmentSize { messages: count, bytes: file_size })
}

/// Gives `path` these contents in one step. If `durable`, a power cut leaves the old or the new.
pub(super) fn replace(disk: &dyn Disk, path: &str, pieces: &[&[u8]], durable: bool) -> Result<(), StoreError> {
    let unfinished = format!("{path}{UNFINISHED_SUFFIX}");
    let written = disk.create(&unfinished).and_then(|file| {
        pieces
            .iter()
            .try_fold(0, |offset, piece| file.write_all_at(piece, offset).map(|()| offset + piece.len() as u64))?;
        if durable {
            file.sync()?;
        }
        disk.rename(&unfinished, path)
    });
    if written.is_err() {
        // To give back the space at once. A later job, or start-up, removes it otherwise.
        let _ = disk.remove(&unfinished);
    }
    written.at(path)
}

pub(super) fn read_summary(disk: &dyn Disk, id: SegmentId) -> Result<SegmentSummary, StoreError> {
    let (path, mut shared_body, mut summary) = (id.path(), None, None);
    let file_size = scan(disk, &path, |item| {
        match item {
            Item::Record(Record::SharedBody(id), _) => {
                shared_body = Some(id);
                return ControlFlow::Continue(());
            }
            Item::Record(record, _) => summary = SegmentSummary::of(id, &record),
            Item::Gap(_) => {}
        }
        ControlFlow::Break(())
    })?;
    match summary {
        Some(summary) if summary.size.bytes == file_size => {
            Ok(SegmentSummary { shared_body: shared_body.filter(|_| summary.span == 1), ..summary })
        }
        Some(summary) => Err(StoreError::Damaged { path, offset: file_size.min(summary.size.bytes) }),
        None => Err(StoreError::Damaged { path, offset: 0 }),
    }
}

/// Fails unless the whole file is intact.
pub(super) fn read(disk: &dyn Disk, id: SegmentId) -> Result<(SegmentSummary, Vec<(u64, Entry)>), StoreError> {
    match salvage(disk, id, u64::MAX)? {
        Contents { summary: Some(summary), entries, gaps } if gaps.is_empty() => Ok((summary, entries)),
        Contents { gaps, .. } => {
            Err(StoreError::Damaged { path: id.path(), offset: gaps.first().map_or(0, |gap| gap.bytes.start) })
        }
    }
}

/// The queue's next segment begins at `next_first`.
pub(super) fn salvage(disk: &dyn Disk, id: SegmentId, next_first: u64) -> Result<Contents, StoreError> {
    let (mut contents, mut awaits_summary) = (Contents::default(), true);
    let mut unused = id.first..next_first.min(id.first + u64::from(SPAN_MAX));
    let fits = |record: &Record<'_>| match *record {
        Record::Summary { span, .. } if mem::take(&mut awaits_summary) => {
            unused.end = unused.end.min(id.first + u64::from(span));
            true
        }
        Record::Enqueued { queue, position, message: Some(_), .. }
            if queue == id.queue && unused.contains(&position) =>
        {
            (unused.start, awaits_summary) = (position + 1, false);
            true
        }
        Record::SharedBody(_) => awaits_summary,
        Record::Summary { .. } | Record::Enqueued { .. } | Record::Replica { .. } => false,
        Record::Settled { .. } | Record::Delivered { .. } | Record::Synced { .. } | Record::Padding { .. } => false,
        Record::Metadata { .. } | Record::Parked { .. } => false,
    };
    let file_size = scan_fitting(disk, &id.path(), fits, |item| {
        match item {
            Item::Record(Record::Enqueued { position, at, message: Some(message), .. }, _) => {
                contents.entries.push((position, Entry { message: message.to_stored(), enqueued_at: at }));
            }
            Item::Record(record, _) => contents.summary = SegmentSummary::of(id, &record),
            Item::Gap(gap) => contents.gaps.push(gap),
        }
        ControlFlow::Continue(())
    })?;
    let expected_size = contents.summary.as_ref().map_or(SUMMARY_OFFSET + 1, |summary| summary.size.bytes);
    let is_true = |summary: &SegmentSummary| {
        file_size == expected_size && summary.positions().end <= next_first && summary.is_true_of(&contents.entries)
    };
    if file_size < expected_size {
        contents.gaps.push(Gap::blank(file_size..expected_size));
    } else if contents.gaps.is_empty() && !contents.summary.as_ref().is_some_and(is_true) {
        contents.gaps.push(Gap::blank(SUMMARY_OFFSET..SUMMARY_OFFSET));
    }
    Ok(contents)
}

/// The durable segments, each with where its queue's next one begins.
pub(super) fn list(disk: &dyn Disk) -> Result<Vec<(SegmentId, u64)>, StoreError> {
    // In order of name, a queue's segments follow each other by position.
    let ids: Vec<_> = disk.list(SEGMENTS).at(SEGMENTS)?.iter().filter_map(|path| SegmentId::of_durable(path)).collect();
    let next_first = |index: usize| {
        ids.get(index + 1).filter(|next| next.queue == ids[index].queue).map_or(u64::MAX, |next| next.first)
    };
    Ok(ids.iter().enumerate().map(|(index, id)| (*id, next_first(index))).collect())
}
