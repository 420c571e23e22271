//! Records which disk operations are under way, so that another thread can tell when one hangs.

use std::{
    cell::Cell,
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::store::DiskFile;

#[derive(Clone, Default)]
pub(super) struct DiskActivity(Arc<Mutex<Operations>>);

/// Operations are numbered as they start.
#[derive(Default)]
struct Operations {
    started: u64,
    /// The oldest comes first.
    running: Vec<u64>,
    unsynced_max: Option<usize>,
}

impl DiskActivity {
    /// `operation` should be a single system call, so that a disk that is only slow shows progress.
    pub(super) fn track<Output>(&self, operation: impl FnOnce() -> Output) -> Output {
        let number = {
            let mut operations = self.operations();
            let number = operations.started;
            operations.started += 1;
            operations.running.push(number);
            number
        };
        let output = operation();
        self.operations().running.retain(|running| *running != number);
        output
    }

    /// Makes the files that are opened from now on sync after every `size` bytes. A single sync of all that has piled
    /// up on a busy disk would take long enough to pass for a hang.
    pub(super) fn limit_unsynced(&self, size: usize) {
        self.operations().unsynced_max = Some(size);
    }

    fn operations(&self) -> MutexGuard<'_, Operations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct TrackedFile<File> {
    file: File,
    activity: DiskActivity,
    unsynced: Cell<usize>,
    unsynced_max: usize,
    /// A sync that the caller did not ask for has failed. The kernel reports that only once, so the next sync must.
    sync_error: Cell<Option<io::Error>>,
}

impl<File> TrackedFile<File> {
    pub(super) fn new(file: File, activity: DiskActivity) -> Self {
        let unsynced_max = activity.operations().unsynced_max.unwrap_or(usize::MAX);
        Self { file, activity, unsynced: Cell::new(0), unsynced_max, sync_error: Cell::new(None) }
    }
}

impl<File: DiskFile> DiskFile for TrackedFile<File> {
    fn size(&self) -> io::Result<u64> {
        self.activity.track(|| self.file.size())
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.activity.track(|| self.file.read_exact_at(buffer, offset))
    }

    fn write_all_at(&self, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.unsynced.get() == self.unsynced_max {
                self.sync_error.set(self.sync().err());
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(self.unsynced_max - self.unsynced.get()));
            self.activity.track(|| self.file.write_all_at(piece, offset))?;
            self.unsynced.set(self.unsynced.get() + piece.len());
            offset += piece.len() as u64;
            bytes = rest;
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.activity.track(|| self.file.truncate(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.unsynced.set(0);
        let synced = self.activity.track(|| self.file.sync());
        self.sync_error.take().map_or(synced, Err)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.activity.track(|| self.file.allocate(size))
    }
}

/// It counts its own samples instead of reading a clock, so a pause of the whole process does not look like a hang.
pub(super) struct HangDetector {
    activity: DiskActivity,
    samples_max: usize,
    /// This many operations had started at each of the last samples.
    started: VecDeque<u64>,
}

impl HangDetector {
    /// An operation hangs once it has outlasted this many intervals between samples.
    pub(super) fn new(activity: DiskActivity, intervals: usize) -> Self {
        Self { activity, samples_max: intervals, started: VecDeque::new() }
    }

    /// Returns whether an operation hangs.
    pub(super) fn sample(&mut self) -> bool {
        let operations = self.activity.operations();
        self.started.push_back(operations.started);
        let long_ago = if self.started.len() > self.samples_max { self.started.pop_front() } else { None };
        operations.running.first().zip(long_ago).is_some_and(|(oldest, started)| *oldest < started)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// A file in memory, which records its size at each sync.
    #[derive(Default)]
    struct Recorder {
        bytes: RefCell<Vec<u8>>,
        synced_sizes: RefCell<Vec<usize>>,
        fails_next_sync: Cell<bool>,
    }

    impl DiskFile for Recorder {
        fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
            assert_eq!(offset, self.size()?);
            self.bytes.borrow_mut().extend_from_slice(bytes);
            Ok(())
        }

        fn sync(&self) -> io::Result<()> {
            self.synced_sizes.borrow_mut().push(self.bytes.borrow().len());
            if self.fails_next_sync.take() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
        }

        fn size(&self) -> io::Result<u64> {
            Ok(self.bytes.borrow().len() as u64)
        }

        fn read_exact_at(&self, _: &mut [u8], _: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn truncate(&self, _: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn allocate(&self, _: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    fn file_with_limit(size: usize) -> TrackedFile<Recorder> {
        let activity = DiskActivity::default();
        activity.limit_unsynced(size);
        TrackedFile::new(Recorder::default(), activity)
    }

    #[test]
    fn no_sync_covers_more_than_the_limit() {
        let tracked = file_with_limit(4);
        tracked.write_all_at(b"abc", 0).unwrap();
        tracked.write_all_at(b"defghi", 3).unwrap();
        tracked.sync().unwrap();
        tracked.write_all_at(b"jklm", 9).unwrap();
        tracked.sync().unwrap();
        assert_eq!(tracked.file.bytes.take(), b"abcdefghijklm");
        assert_eq!(tracked.file.synced_sizes.take(), [4, 8, 9, 13]);
    }

    #[test]
    fn a_failed_early_sync_fails_the_callers_sync() {
        let tracked = file_with_limit(4);
        tracked.file.fails_next_sync.set(true);
        tracked.write_all_at(b"abcdefghi", 0).unwrap();
        assert_eq!(tracked.sync().unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    #[test]
    fn only_a_single_long_operation_is_a_hang() {
        let activity = DiskActivity::default();
        let mut detector = HangDetector::new(activity.clone(), 2);
        for _ in 0..5 {
            assert_eq!(activity.track(|| [detector.sample(), detector.sample()]), [false; 2]);
        }
        assert_eq!(activity.track(|| [(); 4].map(|()| detector.sample())), [false, false, true, true]);
        assert!(!detector.sample());
    }
}
