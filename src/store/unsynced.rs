//! The queues that wait for the journal to sync messages which they have appended.

use std::collections::VecDeque;

use crate::model::QueueAddress;

#[derive(Default)]
pub struct UnsyncedQueues {
    /// Each comes with the serial of the append that it waits for.
    waiting: VecDeque<(u64, QueueAddress)>,
    /// The messages of the appends up to this one are on the disk.
    synced: u64,
    /// The original of a duplicate may be in the appends up to this one.
    originals_end: u64,
}

impl UnsyncedQueues {
    pub(super) fn add(&mut self, serial: u64, queue: QueueAddress) {
        if self.waiting.back() != Some(&(serial, queue)) {
            self.waiting.push_back((serial, queue));
        }
    }

    pub(super) fn has_any_up_to(&self, serial: u64) -> bool {
        self.waiting.front().is_some_and(|(awaited, _)| *awaited <= serial)
    }

    pub fn synced(&self) -> u64 {
        self.synced
    }

    pub fn queues(&self) -> impl Iterator<Item = QueueAddress> {
        self.waiting.iter().map(|(_, queue)| *queue)
    }

    /// Gives the queues to tell of a report. They go on waiting unless the journal `has_messages` too.
    pub fn journaled(&mut self, serial: u64, has_messages: bool) -> Vec<QueueAddress> {
        let count = self.waiting.partition_point(|(awaited, _)| *awaited <= serial);
        let queues = self.waiting.range(..count).map(|(_, queue)| *queue).collect();
        if has_messages {
            self.synced = serial;
            self.waiting.drain(..count);
        }
        queues
    }

    /// A transient publish has been dropped as the duplicate of a stored one, which may not be synced yet.
    pub fn note_duplicate(&mut self) {
        if let Some((serial, _)) = self.waiting.back() {
            self.originals_end = *serial;
        }
    }

    /// Whether even the receipt of a transient publish has to wait for the journal.
    #[inline]
    pub fn has_unsynced_original(&self) -> bool {
        self.originals_end > self.synced
    }
}
