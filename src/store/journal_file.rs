//! The journal file that is being written.

use std::io::{
    self,
    ErrorKind::{QuotaExceeded, StorageFull},
};

use super::{
    Disk, DiskFile,
    disk::ZEROS,
    record::{Checksummer, FILE_HEADER_SIZE, FRAME_SIZE, Record, file_header},
};

/// A sync ends on a block boundary, so that no later write can tear a block that it covered.
const BLOCK_SIZE: u64 = 4096;
/// A file needs at most this much after an append, for a sync and its last record.
const END_SIZE_MAX: u64 = 2 * BLOCK_SIZE;
/// Syncing a file that has grown takes twice as long, so small syncs get zeros written ahead of them.
const SMALL_SYNC_MAX: u64 = 32 << 10;
/// Records are checksummed and written in pieces of about this size, so that the kernel finds them in the cache.
const WRITE_SIZE: usize = 256 << 10;
/// A larger append is written from its own buffer, so that its messages are not copied once more.
const COPIED_SIZE_MAX: usize = 64 << 10;

pub(super) struct JournalFile {
    file: Box<dyn DiskFile>,
    path: String,
    epoch: u64,
    /// A file from the reserve has this many bytes allocated.
    capacity: Option<u64>,
    buffer: Vec<u8>,
    /// `buffer` will be written at this offset.
    offset: u64,
    synced: u64,
    /// This many bytes have been reported. With `--sync interval`, that may be more than is synced.
    reported: u64,
    /// The last sync is not yet on record, so damage to it would pass for a torn tail.
    owes_sync_record: bool,
    zeroed: u64,
}

impl JournalFile {
    pub(super) fn create(disk: &dyn Disk, path: &str, epoch: u64) -> io::Result<Self> {
        Ok(Self::new(disk.create(path)?, path, epoch, None))
    }

    /// Makes a file that can take `size` bytes of records on a full disk, unless the reserve has too little.
    pub(super) fn from_reserve(disk: &dyn Disk, path: &str, epoch: u64, size: usize) -> io::Result<Option<Self>> {
        let taken = disk.reserve().take(disk, path, Self::size_for(size))?;
        Ok(taken.map(|(file, capacity)| Self::new(file, path, epoch, Some(capacity))))
    }

    /// Returns the capacity that a new file needs for `size` bytes of records.
    pub(super) fn size_for(size: usize) -> u64 {
        (FILE_HEADER_SIZE + size) as u64 + END_SIZE_MAX
    }

    fn new(file: Box<dyn DiskFile>, path: &str, epoch: u64, capacity: Option<u64>) -> Self {
        Self {
            file,
            path: path.into(),
            epoch,
            capacity,
            buffer: file_header().to_vec(),
            offset: 0,
            synced: 0,
            reported: 0,
            owes_sync_record: false,
            zeroed: 0,
        }
    }

    pub(super) fn path(&self) -> &str {
        &self.path
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn is_from_reserve(&self) -> bool {
        self.capacity.is_some()
    }

    pub(super) fn has_room_for(&self, size: usize) -> bool {
        let end = self.offset + (self.buffer.len() + size) as u64;
        self.capacity.is_none_or(|capacity| end + END_SIZE_MAX <= capacity)
    }

    pub(super) fn add(&mut self, mut records: &mut [u8]) -> io::Result<()> {
        self.record_sync();
        if records.len() > COPIED_SIZE_MAX {
            self.flush()?;
            let checksummer = Checksummer::for_file(&self.path);
            while !records.is_empty() {
                let size = checksummer.seal_at_least(WRITE_SIZE, records, self.offset);
                self.file.write_all_at(&records[..size], self.offset)?;
                self.offset += size as u64;
                records = &mut records[size..];
            }
            return Ok(());
        }
        self.buffer.extend_from_slice(records);
        if self.buffer.len() >= WRITE_SIZE { self.flush() } else { Ok(()) }
    }

    pub(super) fn record_sync(&mut self) {
        if self.owes_sync_record {
            self.owes_sync_record = false;
            Record::Synced { offset: self.synced }.encode(&mut self.buffer);
        }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let skipped = if self.offset == 0 { FILE_HEADER_SIZE } else { 0 };
        Checksummer::for_file(&self.path).seal(&mut self.buffer[skipped..], self.offset + skipped as u64);
        self.file.write_all_at(&self.buffer, self.offset)?;
        self.offset += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// All that is written so far has been reported.
    pub(super) fn note_report(&mut self) {
        self.reported = self.offset;
    }

    pub(super) fn sync(&mut self, disk: &dyn Disk, folder: &str) -> io::Result<()> {
        let end = self.offset + self.buffer.len() as u64;
        let padded_end = (end + FRAME_SIZE as u64 + 1).next_multiple_of(BLOCK_SIZE);
        Record::Padding { size: (padded_end - end) as usize }.encode(&mut self.buffer);
        self.flush()?;
        let is_small = self.synced > 0 && self.offset - self.synced <= SMALL_SYNC_MAX;
        if self.offset >= self.zeroed && is_small && !self.is_from_reserve() {
            // The zeros only save time, so a disk with no room for them is no failure.
            let _ = self.file.write_all_at(&ZEROS, self.offset);
            self.zeroed = self.offset + ZEROS.len() as u64;
        }
        self.file.sync()?;
        if self.synced == 0 {
            disk.sync_folder(folder)?;
        }
        self.synced = self.offset;
        self.owes_sync_record = true;
        disk.manifest().record_journal(&self.path, self.synced);
        Ok(())
    }

    /// Ends the file. Its unused blocks are freed, unless it `returns_to_reserve` when it is replaced.
    pub(super) fn finish(&mut self, disk: &dyn Disk, returns_to_reserve: bool) -> io::Result<()> {
        let is_synced = self.synced > 0 && self.synced == self.offset;
        self.record_sync();
        match self.flush() {
            // Only the record of the last sync has no room, and the manifest says the same.
            Err(error) if is_synced && matches!(error.kind(), StorageFull | QuotaExceeded) => self.buffer.clear(),
            flushed => flushed?,
        }
        if !returns_to_reserve {
            self.file.truncate(self.offset)?;
        }
        self.file.sync()?;
        disk.manifest().record_journal(&self.path, self.offset);
        Ok(())
    }

    /// After a failed sync the kernel may have dropped the data and forgotten the error, so the file is never
    /// used again. Trimming it gives back space, but spares what was confirmed: a full disk may take no copy.
    pub(super) fn abandon(self, disk: &dyn Disk, folder: &str) {
        let _ = match self.synced.max(self.reported) {
            0 => disk.remove(&self.path),
            kept => self.file.truncate(kept),
        };
        if self.reported > self.synced {
            // These records were confirmed, and their copies may wait for space long after their sync is due.
            let _ = self.file.sync().and_then(|()| disk.sync_folder(folder));
        }
    }
}
