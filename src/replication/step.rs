//! What a group records, and how it comes back.
//!
//! Each step is one record, so it is on the disk whole or not at all. A checkpoint records a step with a base, after
//! which the earlier ones may go, in any order.

use std::collections::BTreeSet;

use bytes::Bytes;
use raft::eraftpb::HardState;
use serde::{Deserialize, Serialize};

use super::{
    log::Log,
    membership::change_voters,
    message::{Base, Entry},
};
use crate::{model::ReplicaId, store::Steps};

/// Stored by position: never reorder or change a field.
#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) replica: ReplicaId,
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
    /// Takes the place of the whole log.
    pub(super) base: Option<Base>,
    pub(super) entries: Vec<Entry>,
    /// Committed data that has come outside the log.
    pub(super) facts: Vec<Bytes>,
}

/// Data that a group's steps hold.
pub enum Fact<'a> {
    Committed(&'a [u8]),
    /// It is at the end of the log, and its commit is not on record.
    Unproven(&'a [u8]),
}

pub struct Recovered {
    pub replica: ReplicaId,
    /// The owner's state as of the last base. The group hands out the entries after that again.
    pub data: Bytes,
    pub(super) log: Log,
    pub(super) serial: u64,
}

/// Whether the steps show that other replicas have all that this one has: it is one of several voters, or none.
pub fn is_shared(steps: &Steps) -> bool {
    let (mut voters, mut changes) = (None, Vec::<Entry>::new());
    for Step { commit, base, entries, .. } in steps.values().filter_map(|bytes| postcard::from_bytes(bytes).ok()) {
        if let Some(base) = base {
            (voters, changes) = (Some(BTreeSet::from_iter(base.voters)), Vec::new());
        }
        changes.retain(|change| entries.first().is_none_or(|first| change.index < first.index));
        changes.extend(entries.into_iter().filter(|entry| !entry.change.is_empty()));
        for committed in changes.extract_if(.., |entry| entry.index <= commit) {
            voters.iter_mut().for_each(|voters| change_voters(voters, &committed.change));
        }
    }
    voters.is_some_and(|voters| voters.len() != 1)
}

impl Recovered {
    /// Shows `learn` all the data, in order, also that before the last base. None if the steps are not all there.
    pub fn replay(steps: Steps, mut learn: impl FnMut(Fact<'_>)) -> Option<Self> {
        let (mut recovered, mut uncommitted, mut last_serial) = (None, Vec::<Entry>::new(), 0);
        for (serial, bytes) in steps {
            let Step { replica, term, vote, commit, base, entries, facts } = postcard::from_bytes(&bytes).ok()?;
            if std::mem::replace(&mut last_serial, serial) + 1 != serial || base.is_some() {
                // A missing step may have replaced these.
                (recovered, uncommitted) = (None, Vec::new());
            }
            if let Some(base) = base {
                let mut log = Log::default();
                log.reset(&base);
                recovered = Some(Self { replica, data: base.data, log, serial });
            }
            if let Some(Self { log, serial: last, .. }) = &mut recovered {
                (log.state, *last) = (HardState { term, vote, commit, ..HardState::default() }, serial);
                entries.iter().for_each(|entry| log.append(entry.clone().into()));
            }
            if let Some(first) = entries.first() {
                uncommitted.retain(|entry| entry.index < first.index);
            }
            uncommitted.extend(entries);
            let committed = uncommitted.extract_if(.., |entry| entry.index <= commit).map(|entry| entry.data);
            committed.chain(facts).for_each(|data| learn(Fact::Committed(&data)));
        }
        uncommitted.iter().for_each(|entry| learn(Fact::Unproven(&entry.data)));
        recovered
    }

    /// The data of the committed entries after the base, which the group will hand out too. For an owner that needs its
    /// state before the group runs.
    pub fn committed(&self) -> impl Iterator<Item = &Bytes> {
        let committed = self.log.unapplied().take_while(|entry| entry.index <= self.log.state.commit);
        committed.filter(|entry| entry.context.is_empty() && !entry.data.is_empty()).map(|entry| &entry.data)
    }
}
