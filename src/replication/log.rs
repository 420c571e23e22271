//! The tail of a group's log, in memory. The owner's state includes the effects of the trimmed entries.

use std::collections::VecDeque;

use bytes::Bytes;
use raft::{
    GetEntriesContext, RaftState, Storage, StorageError,
    eraftpb::{ConfState, Entry, HardState, Snapshot},
};

use super::message::SnapshotMeta;

#[derive(Default)]
pub(super) struct RaftLog {
    pub(super) state: HardState,
    /// This is the membership as of `applied`.
    pub(super) members: ConfState,
    pub(super) applied: u64,
    /// These are the index and the term of the entry before the first.
    before: (u64, u64),
    entries: VecDeque<Entry>,
    /// The entries take this much memory.
    pub(super) size: usize,
}

fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.data.len()
}

impl RaftLog {
    pub(super) fn reset(&mut self, snapshot: &SnapshotMeta) {
        let state = std::mem::take(&mut self.state);
        *self = Self {
            state,
            members: snapshot.members(),
            applied: snapshot.index,
            before: (snapshot.index, snapshot.term),
            ..Self::default()
        };
    }

    pub(super) fn last(&self) -> u64 {
        self.before.0 + self.entries.len() as u64
    }

    /// Replaces any entry at its index, and all after that.
    pub(super) fn append(&mut self, entry: Entry) {
        while let Some(replaced) = self.entries.pop_back_if(|last| last.index >= entry.index) {
            self.size -= size_of_entry(&replaced);
        }
        self.size += size_of_entry(&entry);
        self.entries.push_back(entry);
    }

    /// Drops applied entries until the log has `least` bytes. Those after `replicated` are dropped only down to `most`
    /// bytes.
    pub(super) fn trim(&mut self, replicated: u64, least: usize, most: usize) {
        while let Some(entry) = self.entries.pop_front_if(|first| {
            let size_max = if first.index <= replicated { least } else { most };
            first.index <= self.applied && self.size > size_max
        }) {
            self.size -= size_of_entry(&entry);
            self.before = (entry.index, entry.term);
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(4);
        }
    }

    pub(super) fn unapplied(&self) -> impl Iterator<Item = &Entry> {
        self.entries.range((self.applied - self.before.0) as usize..)
    }

    /// `data` is the owner's state as of `applied`.
    pub(super) fn snapshot_meta(&self, data: Bytes) -> SnapshotMeta {
        let term = self.term(self.applied).expect("no entry is trimmed before it is applied");
        let (mut voters, mut learners) = (self.members.voters.clone(), self.members.learners.clone());
        voters.sort_unstable();
        learners.sort_unstable();
        SnapshotMeta { index: self.applied, term, voters, learners, data }
    }
}

impl Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.state.clone(), self.members.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        size_max: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let skipped = low.checked_sub(self.before.0 + 1).ok_or(StorageError::Compacted)? as usize;
        let size_max = size_max.into().unwrap_or(u64::MAX);
        let mut size = 0;
        let fitting = self.entries.range(skipped..).take((high - low) as usize).take_while(|entry| {
            let is_first = size == 0;
            size += size_of_entry(entry) as u64;
            is_first || size <= size_max
        });
        Ok(fitting.cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.before.0).ok_or(StorageError::Compacted)? {
            0 => Ok(self.before.1),
            after => Ok(self.entries.get(after as usize - 1).ok_or(StorageError::Unavailable)?.term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// This empty snapshot only signals that a follower needs one. The owner makes the real one.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(self.snapshot_meta(Bytes::new()).to_raft())
    }
}
