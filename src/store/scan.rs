//! Reads a file's records, and finds the next intact one after any that is not.

use std::ops::{ControlFlow, Range};

use super::{
    Disk, DiskFile, FORMAT_VERSION, SegmentId, StoreError,
    error::AtPath,
    record::{self, Checksummer, FILE_HEADER_SIZE, FRAME_SIZE, Record},
};

/// This is enough for a segment's summary, which is all that start-up reads of most segments.
const FIRST_READ_SIZE: usize = 4 << 10;
const READ_SIZE: usize = 256 << 10;
/// A journal may end in a long run of zeros, which is skipped about this many bytes at a time.
const BLANK: [u8; 128] = [0; _];

pub(super) enum Item<'a> {
    /// A record comes with the offset of its end.
    Record(Record<'a>, u64),
    Gap(Gap),
}

/// Bytes that are no intact record.
#[derive(Clone)]
pub(super) struct Gap {
    pub(super) bytes: Range<u64>,
    /// The gap has only zeros, as in the part of a journal that was never written.
    pub(super) is_blank: bool,
    /// This is the queue and the position of the message that the gap seems to have held.
    pub(super) seems_to_hold: Option<(u64, u64)>,
}

struct Window {
    file: Box<dyn DiskFile>,
    file_size: u64,
    start: u64,
    bytes: Vec<u8>,
}

/// Calls `visit` with everything in the file, in order. Returns the file's size.
pub(super) fn scan(
    disk: &dyn Disk,
    path: &str,
    visit: impl FnMut(Item<'_>) -> ControlFlow<()>,
) -> Result<u64, StoreError> {
    scan_fitting(disk, path, |_| true, visit)
}

/// Works like `scan`, but an intact record is a gap too unless it `fits`.
pub(super) fn scan_fitting(
    disk: &dyn Disk,
    path: &str,
    mut fits: impl FnMut(&Record<'_>) -> bool,
    mut visit: impl FnMut(Item<'_>) -> ControlFlow<()>,
) -> Result<u64, StoreError> {
    let file = disk.open_to_read(path).at(path)?;
    let file_size = file.size().at(path)?;
    let mut window = Window { file, file_size, start: 0, bytes: Vec::new() };
    let first_frame = window.get(0, FILE_HEADER_SIZE + FRAME_SIZE).at(path)?.map(|head| &head[FILE_HEADER_SIZE..]);
    let is_shared = |frame| Checksummer::for_shared_bodies().payload_size(frame, FILE_HEADER_SIZE as u64).is_some();
    let shared_body = SegmentId::of(path).filter(|_| first_frame.is_some_and(is_shared));
    let checksummer =
        if shared_body.is_some() { Checksummer::for_shared_bodies() } else { Checksummer::for_file(path) };

    let (mut offset, mut gap) = (0, None);
    match window.get(0, FILE_HEADER_SIZE).at(path)?.and_then(record::version_in) {
        Some(version) if version > FORMAT_VERSION => {
            return Err(StoreError::NewerFormat { path: path.into(), version });
        }
        Some(_) => offset = FILE_HEADER_SIZE as u64,
        None => {}
    }
    while offset < file_size {
        if window.get(offset, BLANK.len()).at(path)? == Some(&BLANK) {
            // A frame may begin with zeros, so one could start among the last of these.
            let end = offset + (BLANK.len() - FRAME_SIZE) as u64;
            gap.get_or_insert(Gap::blank(offset..offset)).bytes.end = end;
            offset = end;
            continue;
        }
        let size = window.get(offset, FRAME_SIZE).at(path)?.and_then(|frame| checksummer.payload_size(frame, offset));
        let size = size.map(|size| size + FRAME_SIZE).filter(|size| offset + *size as u64 <= file_size).unwrap_or(1);
        let bytes = window.get(offset, size).at(path)?.unwrap_or_default();
        match bytes.get(FRAME_SIZE..).and_then(Record::decode).map(|record| placed(record, shared_body)) {
            Some(record) if Checksummer::payload_is_intact(bytes) && fits(&record) => {
                if gap.take().is_some_and(|gap| visit(Item::Gap(gap)).is_break())
                    || visit(Item::Record(record, offset + size as u64)).is_break()
                {
                    return Ok(file_size);
                }
            }
            doubtful => {
                let gap = gap.get_or_insert(Gap::blank(offset..offset));
                gap.bytes.end += size as u64;
                gap.is_blank &= bytes == [0];
                if let Some(Record::Enqueued { queue, position, .. }) = doubtful {
                    gap.seems_to_hold.get_or_insert((queue, position));
                }
            }
        }
        offset += size as u64;
    }
    let _ = gap.map(|gap| visit(Item::Gap(gap)));
    Ok(file_size)
}

/// Only the file's name says where a shared body belongs.
fn placed(record: Record<'_>, shared_body: Option<SegmentId>) -> Record<'_> {
    match (record, shared_body) {
        (Record::Enqueued { at, message, extra, .. }, Some(id)) => {
            Record::Enqueued { queue: id.queue, position: id.first, at, message, extra }
        }
        (record, _) => record,
    }
}

/// This says what is wrong with a journal file, if anything.
pub(super) struct JournalSurvey {
    /// These gaps are in the part that had been synced.
    pub(super) damage: Vec<Gap>,
    /// This says where the unsynced rest stops making sense, and whether anything was written beyond.
    pub(super) tail: Option<(u64, bool)>,
    pub(super) file_size: u64,
}

/// Calls `visit` with the records up to the first gap, each with the offset of its end, and judges the rest. The
/// manifest gives `known_length`.
pub(super) fn survey_journal(
    disk: &dyn Disk,
    path: &str,
    known_length: u64,
    mut visit: impl FnMut(Record<'_>, u64),
) -> Result<JournalSurvey, StoreError> {
    let (mut gaps, mut synced) = (Vec::new(), 0);
    let file_size = scan(disk, path, |item| {
        match item {
            Item::Record(Record::Synced { offset }, _) => synced = offset,
            Item::Record(record, end) if gaps.is_empty() => visit(record, end),
            Item::Record(..) => {}
            Item::Gap(gap) => gaps.push(gap),
        }
        ControlFlow::Continue(())
    })?;
    if file_size < known_length {
        match gaps.last_mut() {
            Some(gap) if gap.bytes.end == file_size => gap.bytes.end = known_length,
            _ => gaps.push(Gap::blank(file_size..known_length)),
        }
    }
    let tail = gaps.split_off(gaps.partition_point(|gap| gap.bytes.start < synced.max(known_length)));
    let tail = tail.first().map(|gap| (gap.bytes.start, !gap.is_blank || gap.bytes.end < file_size));
    Ok(JournalSurvey { damage: gaps, tail, file_size })
}

impl Gap {
    pub(super) fn blank(bytes: Range<u64>) -> Self {
        Self { bytes, is_blank: true, seems_to_hold: None }
    }
}

impl Window {
    /// Returns `None` if the file is too short.
    fn get(&mut self, offset: u64, size: usize) -> std::io::Result<Option<&[u8]>> {
        let end = offset + size as u64;
        if end > self.file_size {
            return Ok(None);
        }
        if offset < self.start || end > self.start + self.bytes.len() as u64 {
            let wanted = size.max(if offset == 0 { FIRST_READ_SIZE } else { READ_SIZE }) as u64;
            self.bytes.resize(wanted.min(self.file_size - offset) as usize, 0);
            self.start = offset;
            self.file.read_exact_at(&mut self.bytes, offset)?;
        }
        Ok(Some(&self.bytes[(offset - self.start) as usize..][..size]))
    }
}
