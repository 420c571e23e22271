//! Writes one shard's journal. Whatever piles up during one sync is covered by the next.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use super::{
    Disk, DiskFile, JournalSeries, Report, StoreError,
    error::AtPath,
    record::{Checksummer, FILE_HEADER_SIZE, FRAME_SIZE, Record, file_header},
    windows::Marker,
};
use crate::model::Timestamp;

/// This leaves as long again for the sync itself, within the 200 ms that `--sync interval` promises.
pub(super) const SYNC_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Unsynced records are also kept in memory, in case the sync fails.
const UNSYNCED_SIZE_MAX: usize = 8 << 20;
/// A sync ends on a block boundary, so that no later write can tear a block that it covered.
const BLOCK_SIZE: u64 = 4096;
/// Syncing a file that has grown takes twice as long, so small syncs get zeros written ahead of them.
const SMALL_SYNC_MAX: u64 = 32 << 10;
static ZEROS: [u8; 256 << 10] = [0; _];
/// Records are checksummed and written in pieces of about this size, so that the kernel finds them in the cache.
const WRITE_SIZE: usize = 256 << 10;
/// A larger append is written from its own buffer, so that its messages are not copied once more.
const COPIED_SIZE_MAX: usize = 64 << 10;

/// This decides when a persistent message is confirmed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SyncMode {
    /// A message is confirmed once it is on the disk.
    #[default]
    Always,
    /// A message is confirmed once the operating system has it.
    Interval,
}

/// An append holds the records of one turn.
pub struct Append {
    pub(super) records: Vec<u8>,
    pub(super) serial: u64,
    pub(super) epoch: u64,
    pub(super) need: Need,
    /// It has delivery windows for all that was delivered after the [`Report::WindowsVoided`] with this number.
    pub(super) restores_windows: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    #[default]
    Nothing,
    /// Somebody waits for what the [`SyncMode`] promises.
    Confirm,
    Sync,
}

/// Call [`work`](Self::work) after adding appends and at the [`deadline`](Self::deadline), and
/// [`close`](Self::close) at the end.
pub struct JournalWriter {
    disk: Arc<dyn Disk>,
    series: JournalSeries,
    mode: SyncMode,
    file: Option<OpenFile>,
    parts: u64,
    unsynced: VecDeque<Append>,
    unsynced_size: usize,
    /// This many of `unsynced` are in `file`.
    written: usize,
    /// This is the greatest need among the appends that have not been reported.
    need: Need,
    due: Option<Timestamp>,
    failed: bool,
    marker: Marker,
    /// The last failure has left this report to send.
    voided: Option<Report>,
}

struct OpenFile {
    file: Box<dyn DiskFile>,
    path: String,
    epoch: u64,
    buffer: Vec<u8>,
    /// `buffer` will be written at this offset.
    offset: u64,
    synced: u64,
    /// This many bytes have been reported. With [`SyncMode::Interval`], that may be more than is synced.
    reported: u64,
    /// The last sync is not yet on record, so damage to it would pass for a torn tail.
    owes_sync_record: bool,
    zeroed: u64,
}

impl JournalWriter {
    pub fn new(disk: Arc<dyn Disk>, series: JournalSeries, mode: SyncMode) -> Self {
        Self {
            disk,
            series,
            mode,
            file: None,
            parts: 0,
            unsynced: VecDeque::new(),
            unsynced_size: 0,
            written: 0,
            need: Need::Nothing,
            due: None,
            failed: false,
            marker: Marker::new(series),
            voided: None,
        }
    }

    pub fn add(&mut self, append: Append) {
        self.need = self.need.max(append.need);
        self.unsynced_size += append.records.len();
        self.unsynced.push_back(append);
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        if self.voided.is_some() { Some(Timestamp::default()) } else { self.due }
    }

    /// After an error nothing is lost: the unsynced records go to a new file at the deadline.
    pub fn work(&mut self, now: Timestamp) -> Result<Option<Report>, StoreError> {
        if let Some(report) = self.voided.take() {
            return Ok(Some(report));
        }
        let is_due = self.due.is_some_and(|due| due <= now);
        if self.failed && !is_due {
            return Ok(None);
        }
        let serial = self.unsynced.back().map(|append| append.serial);
        let sync_need = if self.mode == SyncMode::Always { Need::Confirm } else { Need::Sync };
        let syncs = serial.is_some() && (is_due || self.need >= sync_need || self.unsynced_size >= UNSYNCED_SIZE_MAX);
        if let Err(error) = self.write(syncs, is_due) {
            self.abandon_file();
            self.voided = self.marker.void(&*self.disk);
            self.failed = serial.is_some();
            self.due = serial.map(|_| now + RETRY_DELAY);
            return Err(error);
        }
        self.failed = false;
        self.due = match serial {
            Some(_) if syncs => Some(now + SYNC_DELAY),
            Some(_) => self.due.or(Some(now + SYNC_DELAY)),
            None => self.due.filter(|_| !is_due),
        };
        let is_awaited = std::mem::take(&mut self.need) > Need::Nothing;
        if let Some(file) = self.file.as_mut().filter(|_| is_awaited) {
            file.reported = file.offset;
        }
        Ok(serial.filter(|_| is_awaited).map(|serial| Report::Journaled { serial }))
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn close(mut self) -> Result<(), StoreError> {
        let closed = self.write(!self.unsynced.is_empty(), false).and_then(|()| self.close_file());
        if closed.is_err() {
            self.abandon_file();
        }
        closed
    }

    fn write(&mut self, syncs: bool, records_sync: bool) -> Result<(), StoreError> {
        while let Some(epoch) = self.unsynced.get(self.written).map(|append| append.epoch) {
            if self.file.as_ref().is_some_and(|file| file.epoch != epoch) {
                self.close_file()?;
            }
            let file = match &mut self.file {
                Some(file) => file,
                None => {
                    self.marker.create_if_due(&*self.disk)?;
                    self.parts += 1;
                    self.file.insert(OpenFile::create(&*self.disk, self.series.path(epoch, self.parts), epoch)?)
                }
            };
            file.add(&mut self.unsynced[self.written].records).at(&file.path)?;
            self.written += 1;
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        if syncs {
            return self.sync();
        }
        if records_sync {
            file.record_sync();
        }
        file.flush().at(&file.path)
    }

    fn sync(&mut self) -> Result<(), StoreError> {
        let Some(file) = self.file.as_mut().filter(|_| self.written > 0) else { return Ok(()) };
        file.sync(&*self.disk, self.series.folder()).at(&file.path)?;
        if let Some(number) = self.unsynced.range(..self.written).filter_map(|append| append.restores_windows).max() {
            self.marker.restore(number);
        }
        self.marker.create_if_due(&*self.disk)?;
        let synced = self.unsynced.drain(..std::mem::take(&mut self.written));
        self.unsynced_size -= synced.map(|append| append.records.len()).sum::<usize>();
        Ok(())
    }

    fn close_file(&mut self) -> Result<(), StoreError> {
        self.sync()?;
        self.file.take().map_or(Ok(()), |mut file| file.finish(&*self.disk).at(&file.path))
    }

    /// After a failed sync the kernel may have dropped the data and forgotten the error, so the file is never
    /// used again. Trimming it gives back space, but spares what was confirmed: a full disk may take no copy.
    fn abandon_file(&mut self) {
        self.written = 0;
        let Some(file) = self.file.take() else { return };
        let _ = match file.synced.max(file.reported) {
            0 => self.disk.remove(&file.path),
            kept => file.file.truncate(kept),
        };
    }
}

impl OpenFile {
    fn create(disk: &dyn Disk, path: String, epoch: u64) -> Result<Self, StoreError> {
        let file = disk.create(&path).at(&path)?;
        let buffer = file_header().to_vec();
        Ok(Self { file, path, epoch, buffer, offset: 0, synced: 0, reported: 0, owes_sync_record: false, zeroed: 0 })
    }

    fn add(&mut self, mut records: &mut [u8]) -> io::Result<()> {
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

    fn record_sync(&mut self) {
        if self.owes_sync_record {
            self.owes_sync_record = false;
            Record::Synced { offset: self.synced }.encode(&mut self.buffer);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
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

    fn sync(&mut self, disk: &dyn Disk, folder: &str) -> io::Result<()> {
        let end = self.offset + self.buffer.len() as u64;
        let padded_end = (end + FRAME_SIZE as u64 + 1).next_multiple_of(BLOCK_SIZE);
        Record::Padding { size: (padded_end - end) as usize }.encode(&mut self.buffer);
        self.flush()?;
        if self.offset >= self.zeroed && self.synced > 0 && self.offset - self.synced <= SMALL_SYNC_MAX {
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

    fn finish(&mut self, disk: &dyn Disk) -> io::Result<()> {
        self.record_sync();
        self.flush()?;
        self.file.truncate(self.offset)?;
        self.file.sync()?;
        disk.manifest().record_journal(&self.path, self.offset);
        Ok(())
    }
}
