//! Records which disk operations are under way, so that another thread can tell when one hangs.

use std::{
    collections::VecDeque,
    fs::File,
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

    fn operations(&self) -> MutexGuard<'_, Operations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct TrackedFile {
    pub(super) file: File,
    pub(super) activity: DiskActivity,
}

impl DiskFile for TrackedFile {
    fn size(&self) -> io::Result<u64> {
        self.activity.track(|| self.file.size())
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.activity.track(|| self.file.read_exact_at(buffer, offset))
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.activity.track(|| self.file.write_all_at(bytes, offset))
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.activity.track(|| self.file.truncate(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.activity.track(|| self.file.sync())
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
    use super::*;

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
