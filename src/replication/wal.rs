//! What a group records, and how it comes back.
//!
//! Each step is one record, so it is on the disk whole or not at all. A checkpoint records a step with a base, after
//! which the earlier ones may go, in any order.

use std::{collections::BTreeSet, mem};

use bytes::Bytes;
use raft::eraftpb::HardState;
use serde::{Deserialize, Serialize};

use super::{
    log::RaftLog,
    membership::change_voters,
    message::{RaftEntry, SnapshotMeta},
};
use crate::{model::ReplicaId, store::WalRecords};

/// Stored by position: never reorder or change a field.
#[derive(Serialize, Deserialize)]
pub(super) struct WalRecord {
    pub(super) replica: ReplicaId,
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
    /// Takes the place of the whole log.
    pub(super) base: Option<SnapshotMeta>,
    pub(super) entries: Vec<RaftEntry>,
    /// Committed data that has come outside the log.
    pub(super) facts: Vec<Bytes>,
}

/// Takes a group's steps, in the order of their serials.
#[derive(Default)]
pub struct Replay {
    recovered: Option<Recovered>,
    uncommitted: Vec<RaftEntry>,
    last_serial: u64,
}

pub struct Recovered {
    pub replica: ReplicaId,
    /// The owner's state as of the last base. The group hands out the entries after that again.
    pub data: Bytes,
    pub(super) log: RaftLog,
    pub(super) serial: u64,
}

/// Whether the steps show that other replicas have all that this one has: it is one of several voters, or none.
pub fn is_shared(steps: &WalRecords) -> bool {
    let (mut voters, mut changes) = (None, Vec::<RaftEntry>::new());
    for WalRecord { commit, base, entries, .. } in steps.values().filter_map(|bytes| postcard::from_bytes(bytes).ok()) {
        if let Some(base) = base {
            (voters, changes) = (Some(BTreeSet::from_iter(base.voters)), Vec::new());
        }
        changes.retain(|change| entries.first().is_none_or(|first| change.index < first.index));
        changes.extend(entries.into_iter().filter(|entry| !entry.change.is_empty()));
        for committed in changes.extract_if(.., |entry| entry.index <= commit) {
            if let Some(voters) = &mut voters
                && change_voters(voters, &committed.change).is_err()
            {
                return false;
            }
        }
    }
    voters.is_some_and(|voters| voters.len() != 1)
}

impl Replay {
    /// Gives the data that this step shows to be committed, whether or not it comes before the last base.
    pub fn take(&mut self, serial: u64, bytes: &[u8]) -> postcard::Result<Vec<Bytes>> {
        let follows = mem::replace(&mut self.last_serial, serial) + 1 == serial;
        let WalRecord { replica, term, vote, commit, base, entries, facts } = postcard::from_bytes(bytes)?;
        if !follows || base.is_some() {
            // A missing step may have replaced these.
            (self.recovered, self.uncommitted) = (None, Vec::new());
        }
        if let Some(base) = base {
            let mut log = RaftLog::default();
            log.reset(&base);
            self.recovered = Some(Recovered { replica, data: base.data, log, serial });
        }
        if let Some(Recovered { log, serial: last, .. }) = &mut self.recovered {
            (log.state, *last) = (HardState { term, vote, commit, ..HardState::default() }, serial);
            entries.iter().for_each(|entry| log.append(entry.clone().into()));
        }
        if let Some(first) = entries.first() {
            self.uncommitted.retain(|entry| entry.index < first.index);
        }
        self.uncommitted.extend(entries);
        let committed = self.uncommitted.extract_if(.., |entry| entry.index <= commit);
        Ok(committed.map(|entry| entry.data).chain(facts).collect())
    }

    /// Moves the base past the committed entries, which frees them. `apply` gives the owner's state after an entry.
    /// It stops at a change of members, since only a running group can apply that.
    pub fn advance_base(&mut self, apply: impl Fn(&[u8], &[u8]) -> postcard::Result<Bytes>) -> postcard::Result<()> {
        let Some(Recovered { data, log, .. }) = &mut self.recovered else { return Ok(()) };
        let mut applied = log.applied;
        for entry in log.unapplied().take_while(|entry| entry.index <= log.state.commit && entry.context.is_empty()) {
            (*data, applied) = (apply(data, &entry.data)?, entry.index);
        }
        log.applied = applied;
        log.trim(u64::MAX, 0, 0);
        Ok(())
    }

    /// The owner's state as of the base.
    pub fn data(&self) -> Option<&Bytes> {
        self.recovered.as_ref().map(|recovered| &recovered.data)
    }

    /// The data at the end of the log, whose commit is not on record.
    pub fn unproven(&self) -> impl Iterator<Item = &Bytes> {
        self.uncommitted.iter().map(|entry| &entry.data)
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// None if the steps are not all there.
    pub fn finish(self) -> Option<Recovered> {
        self.recovered
    }
}

impl Recovered {
    /// The data of the committed entries after the base, which the group will hand out too. For an owner that needs its
    /// state before the group runs.
    pub fn committed(&self) -> impl Iterator<Item = &Bytes> {
        let committed = self.log.unapplied().take_while(|entry| entry.index <= self.log.state.commit);
        committed.filter(|entry| entry.context.is_empty() && !entry.data.is_empty()).map(|entry| &entry.data)
    }
}
