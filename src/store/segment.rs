//! A segment file: one stretch of one queue. It appears whole or not at all, and never changes in place.

use std::{
    mem,
    ops::{ControlFlow, Range},
};

use super::{
    Disk, Entry, Extra, Holes, SegmentId, StoreError,
    error::AtPath,
    layout::{SEGMENTS, UNFINISHED_SUFFIX},
    record::{Checksummer, ENQUEUED_OVERHEAD, FILE_HEADER_SIZE, Record, file_header},
    scan::{Gap, Item, scan, scan_fitting},
    shared_bodies::StoredBodyId,
};

/// A segment, and so a page, covers at most this many positions. Pages let the middle of a log go while one old message
/// stays unacknowledged.
pub const SPAN_MAX: u32 = 4096;
/// Damage is reported at this place when the records are intact, but the summary is wrong.
pub(super) const SUMMARY_OFFSET: u64 = FILE_HEADER_SIZE as u64;

#[derive(Debug, Clone, Copy)]
pub struct SegmentSize {
    pub messages: u32,
    pub bytes: u64,
    /// A packed segment shares its file with others, so it is never rewritten by itself.
    pub is_packed: bool,
}

/// This is a segment that is about to be written.
pub struct NewSegment {
    pub id: SegmentId,
    pub span: u32,
    /// These are sorted by position.
    pub entries: Vec<(u64, Entry)>,
}

/// Start-up needs to know only this much of a segment.
#[derive(Clone)]
pub struct SegmentSummary {
    pub id: SegmentId,
    /// The segment covers this many positions. It has every message that was there when it was written.
    pub span: u32,
    pub size: SegmentSize,
    /// This is the number of its persistent messages, and the size of their bodies.
    pub persistent: u32,
    pub body_size: u64,
    /// Other segments with the same id have the same message. Only [`read_summary`] gives it.
    pub shared_body: Option<StoredBodyId>,
    /// These positions have no persistent message. Recovery adds those that are settled.
    pub holes: Holes,
    /// This many positions are not holes.
    pub live: u32,
}

/// This has everything that can be read of a segment.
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

    pub(super) fn of(id: SegmentId, record: &Record<'_>) -> Option<Self> {
        let &Record::Summary { span, count, file_size, body_size, persistent } = record else { return None };
        let size = SegmentSize { messages: count, bytes: file_size, is_packed: false };
        let holes = Holes::complement_of(persistent, span);
        let live = span - holes.count();
        Some(Self { id, span, size, persistent: live, body_size, shared_body: None, holes, live })
    }

    /// Returns the positions that are not holes.
    pub(super) fn live_positions(&self) -> impl Iterator<Item = u64> {
        self.positions().filter(|position| !self.holes.contains((position - self.id.first) as usize))
    }

    pub(super) fn settle(&mut self, positions: &Range<u64>) {
        let own = self.positions();
        if positions.start <= own.start && own.end <= positions.end {
            // A purge settles every segment, and none of them needs a bitmap for that.
            self.live = 0;
            self.holes = Holes::default();
        }
        if self.live > 0 {
            for position in positions.start.max(own.start)..positions.end.min(own.end) {
                self.live -= u32::from(self.holes.insert((position - own.start) as usize, self.span));
            }
        }
    }

    pub(super) fn is_true_of(&self, entries: &[(u64, Entry)]) -> bool {
        let messages = entries.iter().map(|(position, entry)| (*position, entry.message.view()));
        let persistent = messages.filter(|(_, message)| message.is_persistent());
        entries.len() == self.size.messages as usize
            && persistent.clone().map(|(position, _)| position).eq(self.live_positions())
            && persistent.map(|(_, message)| message.body_size()).sum::<u64>() == self.body_size
    }
}

impl NewSegment {
    /// Returns the size of its messages' records.
    pub(super) fn size(&self) -> usize {
        self.entries.iter().map(|(_, entry)| entry.message.view().size() + ENQUEUED_OVERHEAD).sum()
    }

    /// Appends `first_record`, the summary and the messages, all without checksums. The size in the summary counts from
    /// the offset `start` of `out`.
    pub(super) fn encode(&self, first_record: Option<Record<'_>>, start: usize, out: &mut Vec<u8>) -> SegmentSize {
        let (mut persistent, mut body_size) = (vec![0; (self.span as usize).div_ceil(8)], 0);
        for (position, entry) in self.entries.iter().filter(|(_, entry)| entry.message.view().is_persistent()) {
            let index = (position - self.id.first) as usize;
            persistent[index / 8] |= 1 << (index % 8);
            body_size += entry.message.view().body_size();
        }
        let is_packed = matches!(first_record, Some(Record::Member { .. }));
        if let Some(record) = first_record {
            record.encode(out);
        }

        // The summary has the size of everything, itself included, so it is encoded once to be measured.
        let (count, summary_start, messages_size) = (self.entries.len() as u32, out.len(), self.size());
        let summary =
            |file_size| Record::Summary { span: self.span, count, file_size, body_size, persistent: &persistent };
        summary(0).encode(out);
        let bytes = (out.len() - start + messages_size) as u64;
        out.truncate(summary_start);
        summary(bytes).encode(out);

        out.reserve(messages_size);
        for (position, Entry { message, enqueued_at }) in &self.entries {
            let message = Some(message.view());
            Record::Enqueued {
                queue: self.id.queue,
                position: *position,
                at: *enqueued_at,
                message,
                extra: Extra::None,
            }
            .encode(out);
        }
        SegmentSize { messages: count, bytes, is_packed }
    }
}

pub(super) fn write(disk: &dyn Disk, segment: &NewSegment) -> Result<SegmentSize, StoreError> {
    write_as(disk, segment, None)
}

/// Writes a page of one shared body. It takes no room if the `earlier` segment of that message is still there.
pub(super) fn write_shared(
    disk: &dyn Disk,
    segment: &NewSegment,
    shared_body: StoredBodyId,
    earlier: Option<SegmentId>,
) -> Result<SegmentSize, StoreError> {
    if let Some(earlier) = earlier
        && let Ok(summary) = read_summary(disk, earlier)
        && summary.shared_body == Some(shared_body)
        && disk.link(&earlier.path(), &segment.id.path()).is_ok()
    {
        return Ok(summary.size);
    }
    write_as(disk, segment, Some(shared_body))
}

fn write_as(
    disk: &dyn Disk,
    segment: &NewSegment,
    shared_body: Option<StoredBodyId>,
) -> Result<SegmentSize, StoreError> {
    let (mut file, path) = (file_header().to_vec(), segment.id.path());
    let size = segment.encode(shared_body.map(Record::SharedBody), 0, &mut file);
    let checksummer =
        if shared_body.is_some() { Checksummer::for_shared_bodies() } else { Checksummer::for_file(&path) };
    checksummer.seal(&mut file[FILE_HEADER_SIZE..], FILE_HEADER_SIZE as u64);
    replace(disk, &path, &[&file], segment.id.durable)?;
    Ok(size)
}

/// Atomically replaces the contents of `path`. If `durable`, a power cut leaves the old or the new.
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
        // This frees the space at once. If it fails, a later job or start-up removes the file.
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
            unused.start = position + 1;
            awaits_summary = false;
            true
        }
        Record::SharedBody(_) => awaits_summary,
        _ => false,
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

/// Returns the durable segments, each with the position at which its queue's next one begins.
pub(super) fn list(disk: &dyn Disk) -> Result<Vec<(SegmentId, u64)>, StoreError> {
    // In order of name, a queue's segments follow each other by position.
    let ids: Vec<_> = disk.list(SEGMENTS).at(SEGMENTS)?.iter().filter_map(|path| SegmentId::of_durable(path)).collect();
    let next_first = |index: usize| {
        ids.get(index + 1).filter(|next| next.queue == ids[index].queue).map_or(u64::MAX, |next| next.first)
    };
    Ok(ids.iter().enumerate().map(|(index, id)| (*id, next_first(index))).collect())
}

/// Removes what a failed [`replace`] of `path` may have left.
pub(super) fn remove_unfinished(disk: &dyn Disk, path: &str) -> Result<(), StoreError> {
    let unfinished = format!("{path}{UNFINISHED_SUFFIX}");
    disk.remove(&unfinished).at(&unfinished)
}
