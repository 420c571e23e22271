//! Raft's entries and messages as shardmq encodes them. Its formats then depend on no library's.

use bytes::Bytes;
use raft::eraftpb::{self, ConfState, EntryType, MessageType, MessageType::*};
use serde::{Deserialize, Serialize};

use crate::model::ReplicaId;

/// By their number on the wire.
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
    /// The term, log term, index, commit, commit term and reject hint.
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
    /// Empty unless it changes the group.
    pub(super) change: Bytes,
}

/// What stands for all entries up to `index`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SnapshotMeta {
    pub(super) index: u64,
    pub(super) term: u64,
    pub(super) voters: Vec<u64>,
    pub(super) learners: Vec<u64>,
    /// The owner's.
    pub(super) data: Bytes,
}

impl SnapshotMeta {
    pub(super) fn members(&self) -> ConfState {
        ConfState { voters: self.voters.clone(), learners: self.learners.clone(), ..ConfState::default() }
    }

    pub(super) fn snapshot(&self) -> eraftpb::Snapshot {
        let mut snapshot = eraftpb::Snapshot { data: self.data.clone(), ..Default::default() };
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.index, self.term);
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
    /// The owner's part of a snapshot, which the owner must check before the group receives it.
    pub fn snapshot_data(&self) -> Option<&[u8]> {
        self.snapshot.as_ref().map(|base| &base.data[..])
    }

    /// The data that a follower asks its leader to append. The owner must check it, as it would stop every replica
    /// that could not decode it.
    pub fn proposed_data(&self) -> impl Iterator<Item = &[u8]> {
        let is_proposal = KINDS.get(usize::from(self.kind)) == Some(&MsgPropose);
        self.entries.iter().filter(move |_| is_proposal).map(|entry| &entry.data[..])
    }

    /// None for a kind that never leaves its node.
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
            snapshot: self.snapshot.as_ref().map(SnapshotMeta::snapshot).into(),
            ..Default::default()
        })
    }
}
