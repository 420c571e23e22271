//! The second of a restore's two passes: it writes a backup's messages as segments, and their state as journals.

use std::{collections::BTreeMap, io::Read, mem};

use super::{BackupContents, BackupError, BackupReader, LogState, Section, section::decode_entry};
use crate::{
    model::{Due, Flags, Message, MessageParts, MessageView},
    store::{
        Disk, Entry, JournalSeries, LogId, NewSegment, SPAN_MAX, SegmentId, StoreError,
        check::replace_journal,
        error::AtPath,
        layout::{JOURNALS, SEGMENTS},
        mark_clean_stop, pack,
        record::{ENQUEUED_OVERHEAD, Record},
        segment,
    },
};

/// No file is larger than this, unless it has a single message. It is the size of the largest page.
const FILE_SIZE: usize = 2 << 20;
/// A smaller segment goes in a pack, so that many short queues do not cost a sync each.
const SEGMENT_SIZE_MIN: usize = 32 << 10;
/// This is the run that names the files which no running broker has written.
const SERIES: JournalSeries = JournalSeries::OF_UPGRADE;

struct FileWriter<'a> {
    disk: &'a dyn Disk,
    /// Each comes with its length if it is a journal.
    written: Vec<(String, u64)>,
    segment: Option<NewSegment>,
    segment_size: usize,
    small_segments: Vec<NewSegment>,
    pack_size: usize,
    records: Vec<u8>,
    /// Each of these queues must go on after this position of its unsorted log. See [`Due::ARRIVALS_PER_POSITION`].
    unsorted_ends: BTreeMap<u64, u64>,
}

/// Fills the empty subfolders of a data folder from the backup that `contents` were read from. The folder is left as
/// after a clean stop, but without a catalog. Returns the number of messages.
pub fn restore_messages(source: impl Read, contents: &BackupContents, disk: &dyn Disk) -> Result<u64, BackupError> {
    let mut reader = BackupReader::new(source)?;
    let mut writer = FileWriter::new(disk);
    let (mut attempts, mut restored) = (0, 0);
    loop {
        match reader.next_section()? {
            Section::Messages { queue, .. } => {
                let mut data = reader.data();
                while let Some((position, enqueued_at, message)) = decode_entry(&mut data) {
                    if contents.keeps(queue, position) {
                        writer.add_message(queue, position, Entry { message: as_persistent(message), enqueued_at })?;
                        restored += u64::from(LogId::of(position) != LogId::KEYS);
                    }
                }
            }
            Section::LastPass => attempts += 1,
            Section::State { queue } if attempts == contents.attempts => {
                writer.add_state(queue, LogState::decode(queue, reader.data()).ok_or(BackupError::Changed)?)?;
            }
            Section::End { .. } if reader.checksum() != contents.checksum => return Err(BackupError::Changed),
            Section::End { .. } => {
                writer.finish()?;
                return Ok(restored);
            }
            _ => {}
        }
    }
}

/// A quorum queue stores every message, but a start takes only the persistent ones from a segment.
fn as_persistent(message: MessageView<'_>) -> Message {
    if message.is_persistent() {
        return message.to_message();
    }
    Message::new(&MessageParts { flags: message.flags() | Flags::PERSISTENT, ..message.parts() })
}

impl<'a> FileWriter<'a> {
    fn new(disk: &'a dyn Disk) -> Self {
        Self {
            disk,
            written: Vec::new(),
            segment: None,
            segment_size: 0,
            small_segments: Vec::new(),
            pack_size: 0,
            records: Vec::new(),
            unsorted_ends: BTreeMap::new(),
        }
    }

    fn add_message(&mut self, queue: u64, position: u64, entry: Entry) -> Result<(), StoreError> {
        if let Some(due) = entry.message.view().envelope().due().filter(|_| LogId::of(position).is_internal()) {
            let end = self.unsorted_ends.entry(queue).or_default();
            *end = (*end).max(LogId::UNSORTED.first_position() + due.arrival / Due::ARRIVALS_PER_POSITION);
        }
        if LogId::of(position) == LogId::UNSORTED {
            let end = self.unsorted_ends.entry(queue).or_default();
            *end = (*end).max(position + 1);
        }
        let size = entry.message.view().size() + ENQUEUED_OVERHEAD;
        let is_next = |NewSegment { id, span, .. }: &NewSegment| {
            id.queue == queue && (id.first + u64::from(*span)..id.first + u64::from(SPAN_MAX)).contains(&position)
        };
        if !self.segment.as_ref().is_some_and(is_next) || self.segment_size + size > FILE_SIZE {
            self.end_segment()?;
        }
        let id = SegmentId { queue, first: position, durable: true };
        let segment = self.segment.get_or_insert(NewSegment { id, span: 0, entries: Vec::new() });
        segment.span = (position + 1 - segment.id.first) as u32;
        segment.entries.push((position, entry));
        self.segment_size += size;
        // A large message should leave memory before the next is read.
        if self.segment_size >= FILE_SIZE { self.end_segment() } else { Ok(()) }
    }

    fn end_segment(&mut self) -> Result<(), StoreError> {
        let Some(segment) = self.segment.take() else { return Ok(()) };
        let size = mem::take(&mut self.segment_size);
        if size >= SEGMENT_SIZE_MIN {
            segment::write(self.disk, &segment)?;
            self.written.push((segment.id.path(), 0));
            return Ok(());
        }
        if self.pack_size + size > FILE_SIZE {
            self.end_pack()?;
        }
        self.small_segments.push(segment);
        self.pack_size += size;
        Ok(())
    }

    fn end_pack(&mut self) -> Result<(), StoreError> {
        if !self.small_segments.is_empty() {
            let path = SERIES.pack_path(self.written.len() as u64, true);
            pack::write(self.disk, &path, &mem::take(&mut self.small_segments))?;
            self.written.push((path, 0));
            self.pack_size = 0;
        }
        Ok(())
    }

    fn add_state(&mut self, queue: u64, state: LogState) -> Result<(), StoreError> {
        Record::Metadata { queue, metadata: Box::new(state.metadata) }.encode(&mut self.records);
        for (positions, returns) in state.delivery_counts {
            Record::Delivered { queue, positions, returns }.encode(&mut self.records);
        }
        for positions in state.parked {
            Record::Parked { queue, positions }.encode(&mut self.records);
        }
        for (positions, due) in state.retries {
            Record::Retried { queue, positions, due }.encode(&mut self.records);
        }
        if self.records.len() >= FILE_SIZE { self.end_journal() } else { Ok(()) }
    }

    fn end_journal(&mut self) -> Result<(), StoreError> {
        if !self.records.is_empty() {
            let path = SERIES.path(0, self.written.len() as u64);
            replace_journal(self.disk, &path, mem::take(&mut self.records))?;
            let length = self.disk.open_to_read(&path).and_then(|file| file.size()).at(&path)?;
            self.written.push((path, length));
        }
        Ok(())
    }

    /// The manifest lists every file, so that `shardmq check` notices one that gets lost before the first start.
    fn finish(mut self) -> Result<(), StoreError> {
        self.end_segment()?;
        self.end_pack()?;
        // A backup lacks the logs that were empty, and their positions count towards the arrivals.
        for (&queue, &end) in self.unsorted_ends.iter().filter(|(_, end)| LogId::UNSORTED.could_have(**end)) {
            Record::Settled { queue, positions: end..end + 1 }.encode(&mut self.records);
        }
        self.end_journal()?;
        for folder in [SEGMENTS, JOURNALS] {
            self.disk.sync_folder(folder).at(folder)?;
        }
        self.disk.manifest().open(self.disk, self.written)?;
        mark_clean_stop(self.disk)
    }
}
