//! Reads some of a segment's messages back into memory.

use std::ops::Range;

use super::{
    Disk, DiskFile, Entry, SegmentId, StoreError,
    error::AtPath,
    record::{Checksummer, FILE_HEADER_SIZE, FRAME_SIZE, Record},
    segment,
};

/// The part of a segment that a load should read.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// The segment must have a message here.
    pub from: u64,
    /// The load reads about this many bytes from there on. The first message is read whatever its size.
    pub size: usize,
    /// The search for `from` starts here.
    pub bookmark: Option<Bookmark>,
}

impl Wanted {
    /// This size asks for the whole segment, checked against its summary. A shared body must be read this way.
    pub const WHOLE: usize = usize::MAX;
}

/// A place in a segment's file that an earlier load has found. Segments have no index, so a load without one reads
/// from the start.
#[derive(Clone, Copy)]
pub struct Bookmark {
    /// No message at or after this position comes before `offset`.
    pub position: u64,
    offset: u64,
    /// A rewrite always makes the file smaller, so this shows whether the offset still holds.
    file_size: u64,
}

#[derive(Default)]
pub struct Loaded {
    pub entries: Vec<(u64, Entry)>,
    /// These mark the start and the end of what was read, unless that was the whole segment.
    pub bookmarks: Vec<Bookmark>,
}

/// While a load looks for its first message, it reads at least this much at a time.
const SEEK_READ_SIZE: usize = 64 << 10;

pub(super) fn load(disk: &dyn Disk, id: SegmentId, wanted: Wanted) -> Result<Loaded, StoreError> {
    let packed = disk.manifest().packs.with_place(disk, id, |path, bytes| read(disk, path, Some(bytes), id, wanted));
    match packed {
        Some(loaded) => loaded,
        None if wanted.size == Wanted::WHOLE => {
            let (_, entries) = segment::read(disk, id)?;
            if entries.iter().any(|(position, _)| *position == wanted.from) {
                Ok(Loaded { entries, bookmarks: Vec::new() })
            } else {
                Err(StoreError::Damaged { path: id.path(), offset: segment::SUMMARY_OFFSET })
            }
        }
        None => read(disk, &id.path(), None, id, wanted),
    }
}

/// `in_pack` has the segment's bytes if it shares the file.
fn read(
    disk: &dyn Disk,
    path: &str,
    in_pack: Option<Range<u64>>,
    id: SegmentId,
    wanted: Wanted,
) -> Result<Loaded, StoreError> {
    let file = disk.open_to_read(path).at(path)?;
    let file_size = file.size().at(path)?;
    let Range { start, end } = in_pack.unwrap_or(FILE_HEADER_SIZE as u64..file_size);
    let bookmark = wanted.bookmark.filter(|bookmark| bookmark.file_size == file_size);
    let offset = bookmark.map_or(start, |bookmark| bookmark.offset);
    let mut reader = Reader { file, path, buffer: Vec::new(), used: 0, offset, end: end.min(file_size) };

    let mut loaded = Loaded::default();
    let (mut next, mut read_size) = (wanted.from, wanted.size);
    while reader.offset < end && (loaded.entries.is_empty() || reader.has_whole_record()) {
        let offset = reader.offset;
        let damage = || StoreError::Damaged { path: path.into(), offset };
        match reader.next(read_size)? {
            Record::Enqueued { queue, position, at, message: Some(message), .. } if queue == id.queue => {
                if loaded.entries.is_empty() && position < wanted.from {
                    read_size = read_size.max(SEEK_READ_SIZE);
                    continue;
                }
                if position < next || (loaded.entries.is_empty() && position > next) {
                    return Err(damage());
                }
                if loaded.entries.is_empty() {
                    loaded.bookmarks.push(Bookmark { position, offset, file_size });
                }
                loaded.entries.push((position, Entry { message: message.to_stored(), enqueued_at: at }));
                next = position + 1;
            }
            Record::Member { .. } | Record::Summary { .. } => {}
            _ => return Err(damage()),
        }
        if loaded.bookmarks.first().is_some_and(|first| reader.offset - first.offset >= wanted.size as u64) {
            break;
        }
    }
    if loaded.entries.is_empty() {
        return Err(StoreError::Damaged { path: path.into(), offset: reader.offset });
    }
    loaded.bookmarks.push(Bookmark { position: next, offset: reader.offset, file_size });
    Ok(loaded)
}

/// Returns a file's records in order. Anything but an intact record is damage.
struct Reader<'a> {
    file: Box<dyn DiskFile>,
    path: &'a str,
    buffer: Vec<u8>,
    /// This much of `buffer` lies before `offset`.
    used: usize,
    offset: u64,
    end: u64,
}

impl Reader<'_> {
    /// Returns whether the next record needs no further read.
    fn has_whole_record(&self) -> bool {
        let unused = &self.buffer[self.used..];
        unused.first_chunk().is_some_and(|size| FRAME_SIZE + u32::from_le_bytes(*size) as usize <= unused.len())
    }

    fn next(&mut self, read_size: usize) -> Result<Record<'_>, StoreError> {
        let (path, offset) = (self.path, self.offset);
        let damage = || StoreError::Damaged { path: path.into(), offset };
        self.fill(FRAME_SIZE, read_size)?;
        let payload_size = Checksummer::for_file(path).payload_size(&self.buffer[self.used..], offset);
        let size = FRAME_SIZE + payload_size.ok_or_else(damage)?;
        self.fill(size, read_size)?;
        let bytes = &self.buffer[self.used..][..size];
        self.used += size;
        self.offset += size as u64;
        Record::decode(&bytes[FRAME_SIZE..]).filter(|_| Checksummer::payload_is_intact(bytes)).ok_or_else(damage)
    }

    /// Makes sure that the buffer has `needed` unused bytes. If it has to read, it fills it to `read_size`.
    fn fill(&mut self, needed: usize, read_size: usize) -> Result<(), StoreError> {
        let (buffered, left) = (self.buffer.len() - self.used, self.end.saturating_sub(self.offset) as usize);
        if buffered >= needed {
            return Ok(());
        }
        if left < needed {
            return Err(StoreError::Damaged { path: self.path.into(), offset: self.offset });
        }
        self.buffer.drain(..self.used);
        self.used = 0;
        self.buffer.resize(needed.max(read_size).min(left), 0);
        self.file.read_exact_at(&mut self.buffer[buffered..], self.offset + buffered as u64).at(self.path)
    }
}
