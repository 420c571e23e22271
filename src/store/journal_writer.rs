//! Writes one shard's journal. Whatever piles up during one sync is covered by the next.

use std::{collections::VecDeque, io, mem, ops::Range, sync::Arc, time::Duration};

use super::{
    Disk, JournalSeries, Report, StoreError, error::AtPath, journal_file::JournalFile, on_reserve::OnReserve,
    windows::Marker,
};
use crate::model::Timestamp;

/// This leaves as long again for the sync itself, within the 200 ms that `--sync interval` promises.
pub(super) const SYNC_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Unsynced records are also kept in memory, in case the sync fails.
const UNSYNCED_SIZE_MAX: usize = 8 << 20;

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
    /// This part of `records` is a step of a checkpoint.
    pub(super) copies: Range<usize>,
    /// Its messages are written with the rest, even on a full disk.
    pub(super) is_indivisible: bool,
    /// With [`SyncMode::Interval`], its messages may be confirmed before they are synced.
    pub(super) is_reported: bool,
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
    file: Option<JournalFile>,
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
    /// These have yet to be sent.
    reports: VecDeque<Report>,
    last_serial: u64,
    last_epoch: u64,
    on_reserve: Option<OnReserve>,
    /// The first of `unsynced` has all the records of this file, which goes at the next sync.
    superseded: Option<String>,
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
            reports: VecDeque::new(),
            last_serial: 0,
            last_epoch: 0,
            on_reserve: None,
            superseded: None,
        }
    }

    pub fn add(&mut self, append: Append) {
        self.need = self.need.max(append.need);
        self.unsynced_size += append.records.len();
        self.last_serial = append.serial;
        self.last_epoch = append.epoch;
        self.unsynced.push_back(append);
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        if !self.reports.is_empty() {
            return Some(Timestamp::default());
        }
        let check_at = self.on_reserve.as_ref().map(|it| it.check_at);
        self.due.into_iter().chain(check_at).min()
    }

    /// After an error nothing is lost: the unsynced records go to a new file at the deadline.
    pub fn work(&mut self, now: Timestamp) -> Result<Option<Report>, StoreError> {
        if let Some(report) = self.reports.pop_front() {
            return Ok(Some(report));
        }
        if let Some(on_reserve) = self.on_reserve.as_mut().filter(|it| it.check_at <= now) {
            on_reserve.check_at = now + RETRY_DELAY;
            self.leave_reserve();
        }
        let is_due = self.due.is_some_and(|due| due <= now);
        if self.failed && !is_due {
            return Ok(None);
        }
        let serial = self.unsynced.back().map(|append| append.serial);
        let sync_need = if self.mode == SyncMode::Always { Need::Confirm } else { Need::Sync };
        let syncs = serial.is_some() && (is_due || self.need >= sync_need || self.unsynced_size >= UNSYNCED_SIZE_MAX);
        if let Err(error) = self.write_or_use_reserve(syncs, is_due, now) {
            self.abandon_file();
            self.reports.extend(self.marker.void(&*self.disk));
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
        let is_awaited = mem::take(&mut self.need) > Need::Nothing;
        if let Some(serial) = serial.filter(|_| is_awaited) {
            let report = self.report(serial);
            self.reports.push_back(report);
        }
        Ok(self.reports.pop_front())
    }

    fn report(&mut self, serial: u64) -> Report {
        if let Some(file) = &mut self.file {
            file.note_report();
        }
        for append in self.unsynced.iter_mut().rev().take_while(|append| !append.is_reported) {
            append.is_reported = true;
        }
        match self.on_reserve.as_ref().filter(|it| !it.messages.is_empty()) {
            Some(on_reserve) => {
                Report::JournaledWithoutMessages { serial, unconfirmed: on_reserve.unconfirmed.clone() }
            }
            None => Report::Journaled { serial },
        }
    }

    /// Returns whether records wait for another attempt after an error.
    #[cfg(feature = "internals")]
    pub fn is_failing(&self) -> bool {
        self.failed
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty() && !self.has_waiting_messages()
    }

    pub fn close(mut self) -> Result<(), StoreError> {
        let closed = self.write_all();
        if closed.is_err() {
            self.abandon_file();
        }
        closed
    }

    fn write_all(&mut self) -> Result<(), StoreError> {
        self.write_or_use_reserve(!self.unsynced.is_empty(), false, Timestamp::default())?;
        let messages = self.on_reserve.as_mut().map(|it| mem::take(&mut it.messages)).unwrap_or_default();
        if !messages.is_empty() {
            // This is the last chance for these messages, but the next run needs the reserve too.
            if !self.disk.reserve().can_afford(&*self.disk, messages.len() as u64) {
                self.close_file()?;
                return Err(io::Error::from(io::ErrorKind::StorageFull)).at(self.series.folder());
            }
            self.add(Append::of_own(messages, self.last_serial, self.last_epoch));
            self.write(true, false)?;
        }
        self.close_file()
    }

    fn has_waiting_messages(&self) -> bool {
        self.on_reserve.as_ref().is_some_and(|it| !it.messages.is_empty())
    }

    fn write_or_use_reserve(&mut self, syncs: bool, records_sync: bool, now: Timestamp) -> Result<(), StoreError> {
        match self.write(syncs, records_sync) {
            Err(error)
                if error.is_disk_full() && self.on_reserve.is_none() && self.disk.reserve().size().spares > 0 =>
            {
                self.abandon_file();
                self.on_reserve = Some(OnReserve { check_at: now + RETRY_DELAY, ..OnReserve::default() });
                self.disk.reserve().add_user();
                self.write(syncs, records_sync)
            }
            written => written,
        }
    }

    /// Goes back to ordinary files if the disk has room again.
    fn leave_reserve(&mut self) {
        let (disk, reserve) = (&*self.disk, self.disk.reserve());
        let size = self.unsynced_size as u64 + reserve.size().spare_size;
        let Some(OnReserve { messages, has_reported_messages, .. }) =
            self.on_reserve.take_if(|it| reserve.has_room_besides(disk, size + it.messages.len() as u64))
        else {
            return;
        };
        reserve.remove_user();
        if !messages.is_empty() {
            // They wait again if the disk fills before they are written.
            let epoch = self.unsynced.get(self.written).map_or(self.last_epoch, |next| next.epoch);
            let append = Append::of_own(messages, self.last_serial, epoch);
            self.need = Need::Sync;
            self.unsynced_size += append.records.len();
            // They go before any newer message, which may have been moved from one of them.
            let append = Append { is_indivisible: false, is_reported: has_reported_messages, ..append };
            self.unsynced.insert(self.written, append);
        }
    }

    fn write(&mut self, syncs: bool, records_sync: bool) -> Result<(), StoreError> {
        if let Some(on_reserve) = &mut self.on_reserve {
            for append in self.unsynced.range_mut(self.written..).filter(|append| !append.is_indivisible) {
                self.unsynced_size -= append.records.len();
                self.reports.extend(on_reserve.take_messages(append, &*self.disk));
                self.unsynced_size += append.records.len();
            }
        }
        while let Some((epoch, size)) = self.unsynced.get(self.written).map(|it| (it.epoch, it.records.len())) {
            match &mut self.file {
                None => self.file = Some(self.create_file(epoch, size)?),
                Some(file) if file.epoch() != epoch => self.close_file()?,
                Some(file) if file.is_from_reserve() && self.on_reserve.is_none() => self.close_file()?,
                Some(file) if !file.has_room_for(size) => self.replace_spare(size)?,
                Some(file) => {
                    file.add(&mut self.unsynced[self.written].records).at(file.path())?;
                    self.written += 1;
                }
            }
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        if syncs {
            return self.sync();
        }
        if records_sync {
            file.record_sync();
        }
        file.flush().at(file.path())
    }

    /// The file has room for `size` bytes of records.
    fn create_file(&mut self, epoch: u64, size: usize) -> Result<JournalFile, StoreError> {
        self.marker.create_if_due(&*self.disk)?;
        self.parts += 1;
        let path = self.series.path(epoch, self.parts);
        if let Some(on_reserve) = &mut self.on_reserve {
            on_reserve.synced.clear();
            if let Some(file) = JournalFile::from_reserve(&*self.disk, &path, epoch, size).at(&path)? {
                return Ok(file);
            }
        }
        JournalFile::create(&*self.disk, &path, epoch).at(&path)
    }

    /// Closes a spare that has no room for the next append, which has `size` bytes.
    fn replace_spare(&mut self, size: usize) -> Result<(), StoreError> {
        let Some((path, epoch)) = self.file.as_ref().map(|file| (file.path().to_owned(), file.epoch())) else {
            return Ok(());
        };
        self.close_file()?;
        let records = self.on_reserve.as_mut().map(|it| mem::take(&mut it.synced)).unwrap_or_default();
        let spare_size = self.disk.reserve().size().spare_size;
        if records.len() as u64 <= spare_size / 2 && JournalFile::size_for(records.len() + size) <= spare_size {
            self.unsynced_size += records.len();
            self.unsynced.push_front(Append::of_own(records, 0, epoch));
            self.superseded = Some(path);
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<(), StoreError> {
        let Some(file) = self.file.as_mut().filter(|_| self.written > 0) else { return Ok(()) };
        file.sync(&*self.disk, self.series.folder()).at(file.path())?;
        if let Some(number) = self.unsynced.range(..self.written).filter_map(|append| append.restores_windows).max() {
            self.marker.restore(number);
        }
        self.marker.create_if_due(&*self.disk)?;
        for append in self.unsynced.drain(..mem::take(&mut self.written)) {
            self.unsynced_size -= append.records.len();
            if let Some(on_reserve) = self.on_reserve.as_mut().filter(|_| file.is_from_reserve()) {
                on_reserve.synced.extend_from_slice(&append.records);
            }
        }
        if let Some(path) = self.superseded.take() {
            // After a failure, the next checkpoint removes the file.
            let (disk, folder) = (&*self.disk, self.series.folder());
            let _ = disk.manifest().release([&path]).and_then(|()| disk.reserve().remove_journal(disk, folder, &path));
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<(), StoreError> {
        self.sync()?;
        let Some(mut file) = self.file.take() else { return Ok(()) };
        file.finish(&*self.disk, file.is_from_reserve() && self.on_reserve.is_some()).at(file.path())
    }

    fn abandon_file(&mut self) {
        self.written = 0;
        if let Some(file) = self.file.take() {
            file.abandon(&*self.disk, self.series.folder());
        }
    }
}

impl Append {
    /// The writer makes this of records that it has had before.
    fn of_own(records: Vec<u8>, serial: u64, epoch: u64) -> Self {
        Self {
            records,
            serial,
            epoch,
            need: Need::Sync,
            copies: 0..0,
            is_indivisible: true,
            is_reported: false,
            restores_windows: None,
        }
    }
}
