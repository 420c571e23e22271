//! A group's write-ahead log (WAL) records, and their replay.
//!
//! Each change of the Raft state is one record, so it is on disk whole or not at all. A checkpoint writes a record with
//! a snapshot, after which the earlier records may be removed in any order.

use std::collections::BTreeSet;

use bytes::Bytes;
use raft::eraftpb::HardState;
use serde::{Deserialize, Serialize};

use super::{
    log::RaftLog,
    membership::change_voters,
    message::{RaftEntry, SnapshotMeta},
};
use crate::{model::ReplicaId, store::WalRecords};

/// Fields are stored by position: never reorder or change one.
#[derive(Serialize, Deserialize)]
pub(super) struct WalRecord {
    pub(super) replica: ReplicaId,
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
    /// A snapshot replaces the whole log.
    pub(super) snapshot: Option<SnapshotMeta>,
    pub(super) entries: Vec<RaftEntry>,
    /// Snapshot chunks are committed data that arrived outside the log.
    pub(super) chunks: Vec<Bytes>,
}

/// Replays a group's WAL records, in the order of their serials.
#[derive(Default)]
pub struct Replay {
    recovered: Option<Recovered>,
    uncommitted: Vec<RaftEntry>,
    last_serial: u64,
}

pub struct Recovered {
    pub replica: ReplicaId,
    /// This is the owner's state as of the last snapshot. The group hands out the later entries again.
    pub data: Bytes,
    pub(super) log: RaftLog,
    pub(super) serial: u64,
}

/// Whether the WAL shows that other replicas have all of this one's data: the group has several voters, or none.
pub fn is_shared(records: &WalRecords) -> bool {
    let mut voters = None;
    let mut changes = Vec::<RaftEntry>::new();
    for WalRecord { commit, snapshot, entries, .. } in
        records.values().filter_map(|bytes| postcard::from_bytes(bytes).ok())
    {
        if let Some(snapshot) = snapshot {
            voters = Some(BTreeSet::from_iter(snapshot.voters));
            changes.clear();
        }
        changes.retain(|change| entries.first().is_none_or(|first| change.index < first.index));
        changes.extend(entries.into_iter().filter(|entry| !entry.change.is_empty()));
        for committed in changes.extract_if(.., |entry| entry.index <= commit) {
            let Some(voters) = &mut voters else { continue };
            if change_voters(voters, &committed.change).is_err() {
                return false;
            }
        }
    }
    voters.is_some_and(|voters| voters.len() != 1)
}

impl Replay {
    /// Returns the data that this record shows to be committed, even if a later snapshot covers it.
    pub fn take(&mut self, serial: u64, bytes: &[u8]) -> postcard::Result<Vec<Bytes>> {
        let follows = self.last_serial + 1 == serial;
        self.last_serial = serial;
        let WalRecord { replica, term, vote, commit, snapshot, entries, chunks } = postcard::from_bytes(bytes)?;
        if !follows || snapshot.is_some() {
            // A snapshot replaces the state so far, and a missing record may have done so.
            self.recovered = None;
            self.uncommitted = Vec::new();
        }
        if let Some(snapshot) = snapshot {
            let mut log = RaftLog::default();
            log.reset(&snapshot);
            self.recovered = Some(Recovered { replica, data: snapshot.data, log, serial });
        }
        if let Some(Recovered { log, serial: last, .. }) = &mut self.recovered {
            log.state = HardState { term, vote, commit, ..HardState::default() };
            *last = serial;
            for entry in &entries {
                log.append(entry.clone().into());
            }
        }
        if let Some(first) = entries.first() {
            self.uncommitted.retain(|entry| entry.index < first.index);
        }
        self.uncommitted.extend(entries);
        let committed = self.uncommitted.extract_if(.., |entry| entry.index <= commit);
        Ok(committed.map(|entry| entry.data).chain(chunks).collect())
    }

    /// Folds the committed entries into the snapshot, which frees them. `apply` returns the owner's state after an
    /// entry. This stops at a membership change, since only a running group can apply that.
    pub fn advance_snapshot(
        &mut self,
        apply: impl Fn(&[u8], &[u8]) -> postcard::Result<Bytes>,
    ) -> postcard::Result<()> {
        let Some(Recovered { data, log, .. }) = &mut self.recovered else { return Ok(()) };
        let mut applied = log.applied;
        for entry in log.unapplied().take_while(|entry| entry.index <= log.state.commit && entry.context.is_empty()) {
            *data = apply(data, &entry.data)?;
            applied = entry.index;
        }
        log.applied = applied;
        log.trim(u64::MAX, 0, 0);
        Ok(())
    }

    /// Returns the owner's state as of the snapshot.
    pub fn data(&self) -> Option<&Bytes> {
        self.recovered.as_ref().map(|recovered| &recovered.data)
    }

    /// Returns the data at the end of the log that no record shows to be committed.
    pub fn uncommitted(&self) -> impl Iterator<Item = &Bytes> {
        self.uncommitted.iter().map(|entry| &entry.data)
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// Returns `None` if a record is missing since the last snapshot.
    pub fn finish(self) -> Option<Recovered> {
        self.recovered
    }
}

impl Recovered {
    /// Returns the data of the committed entries after the snapshot, for an owner that needs its state before the group
    /// runs. The group will hand them out too.
    pub fn committed(&self) -> impl Iterator<Item = &Bytes> {
        let committed = self.log.unapplied().take_while(|entry| entry.index <= self.log.state.commit);
        committed.filter(|entry| entry.context.is_empty() && !entry.data.is_empty()).map(|entry| &entry.data)
    }
}
