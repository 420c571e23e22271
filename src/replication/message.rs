//! Raft's entries and messages in shardmq's own encoding, so that no format depends on a library.

use bytes::Bytes;
use raft::eraftpb::{self, ConfState, EntryType, MessageType, MessageType::*};
use serde::{Deserialize, Serialize};

use crate::model::ReplicaId;

/// A kind's index here is its number on the wire.
const KINDS: [MessageType; 11] = [
    MsgPropose,
    MsgAppend,
    MsgAppendResponse,
    MsgRequestVote,
    MsgRequestVoteResponse,
    MsgSnapshot,
    MsgHeartbeat,
    MsgHeartbeatResponse,
    MsgTimeoutNow,
    MsgRequestPreVote,
    MsgRequestPreVoteResponse,
];

#[derive(Serialize, Deserialize)]
pub struct Message {
    kind: u8,
    pub from: ReplicaId,
    pub to: ReplicaId,
    /// These are the term, log term, index, commit, commit term and reject hint.
    numbers: [u64; 6],
    reject: bool,
    context: Bytes,
    entries: Vec<RaftEntry>,
    snapshot: Option<SnapshotMeta>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RaftEntry {
    pub(super) index: u64,
    pub(super) term: u64,
    pub(super) data: Bytes,
    /// This is empty unless the entry changes the membership.
    pub(super) change: Bytes,
}

/// A snapshot that replaces all entries up to `index`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SnapshotMeta {
    pub(super) index: u64,
    pub(super) term: u64,
    pub(super) voters: Vec<u64>,
    pub(super) learners: Vec<u64>,
    /// This is the owner's encoded state.
    pub(super) data: Bytes,
}

impl Message {
    pub fn term(&self) -> u64 {
        self.numbers[0]
    }
}

impl SnapshotMeta {
    pub(super) fn members(&self) -> ConfState {
        ConfState { voters: self.voters.clone(), learners: self.learners.clone(), ..ConfState::default() }
    }

    pub(super) fn to_raft(&self) -> eraftpb::Snapshot {
        let mut snapshot = eraftpb::Snapshot { data: self.data.clone(), ..Default::default() };
        let metadata = snapshot.mut_metadata();
        metadata.index = self.index;
        metadata.term = self.term;
        metadata.set_conf_state(self.members());
        snapshot
    }
}

impl From<&eraftpb::Snapshot> for SnapshotMeta {
    fn from(snapshot: &eraftpb::Snapshot) -> Self {
        let (metadata, data) = (snapshot.get_metadata(), snapshot.data.clone());
        let ConfState { voters, learners, .. } = metadata.get_conf_state().clone();
        Self { index: metadata.index, term: metadata.term, voters, learners, data }
    }
}

impl From<&eraftpb::Entry> for RaftEntry {
    fn from(entry: &eraftpb::Entry) -> Self {
        let data = if entry.context.is_empty() { entry.data.clone() } else { Bytes::new() };
        Self { index: entry.index, term: entry.term, data, change: entry.context.clone() }
    }
}

impl From<RaftEntry> for eraftpb::Entry {
    fn from(RaftEntry { index, term, data, change }: RaftEntry) -> Self {
        let entry_type = if change.is_empty() { EntryType::EntryNormal } else { EntryType::EntryConfChange };
        Self { entry_type, index, term, data, context: change, ..Self::default() }
    }
}

impl Message {
    /// Returns the owner's part of a snapshot, which the owner must check before the group receives it.
    pub fn snapshot_data(&self) -> Option<&[u8]> {
        self.snapshot.as_ref().map(|snapshot| &snapshot.data[..])
    }

    /// Returns the data that a follower asks its leader to append. The owner must check it, because an entry that
    /// cannot be decoded would halt every replica.
    pub fn proposed_data(&self) -> impl Iterator<Item = &[u8]> {
        let is_proposal = KINDS.get(usize::from(self.kind)) == Some(&MsgPropose);
        self.entries.iter().filter(move |_| is_proposal).map(|entry| &entry.data[..])
    }

    pub fn entries_size(&self) -> usize {
        self.entries.iter().map(|entry| size_of::<RaftEntry>() + entry.data.len()).sum()
    }

    /// Returns the term and the commit index if the message is a heartbeat.
    pub(super) fn as_heartbeat(&self) -> Option<(u64, u64)> {
        let [term, _, _, commit, ..] = self.numbers;
        (KINDS.get(usize::from(self.kind)) == Some(&MsgHeartbeat)).then_some((term, commit))
    }

    /// Returns `None` for a kind of message that never leaves its node.
    pub(super) fn new(raft: eraftpb::Message) -> Option<Self> {
        Some(Self {
            kind: KINDS.iter().position(|kind| *kind == raft.msg_type)? as u8,
            from: ReplicaId(raft.from),
            to: ReplicaId(raft.to),
            numbers: [raft.term, raft.log_term, raft.index, raft.commit, raft.commit_term, raft.reject_hint],
            reject: raft.reject,
            entries: raft.entries.iter().map(RaftEntry::from).collect(),
            snapshot: raft.snapshot.as_ref().map(SnapshotMeta::from),
            context: raft.context,
        })
    }

    pub(super) fn into_raft(self) -> Option<eraftpb::Message> {
        let [term, log_term, index, commit, commit_term, reject_hint] = self.numbers;
        Some(eraftpb::Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from: self.from.0,
            to: self.to.0,
            term,
            log_term,
            index,
            commit,
            commit_term,
            reject_hint,
            reject: self.reject,
            context: self.context,
            entries: self.entries.into_iter().map(Into::into).collect(),
            snapshot: self.snapshot.as_ref().map(SnapshotMeta::to_raft).into(),
            ..Default::default()
        })
    }
}
