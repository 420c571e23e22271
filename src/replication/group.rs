//! Drives Raft for one replica: writes its WAL records, and holds messages back until those are synced.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use raft::{
    Config, RawNode, SnapshotStatus, StateRole,
    eraftpb::{self, MessageType},
};
use serde::de::DeserializeOwned;

use super::{
    Message, Recovered,
    flow_control::{AppendWindows, FlowControl},
    leadership::Timers,
    log::RaftLog,
    message::{RaftEntry, SnapshotMeta},
    validation::{BadMessage, validate},
    wal::WalRecord,
};
use crate::{
    mail::{Peers, decode_all},
    model::{NodeId, ReplicaId, Timestamp},
    store::{Store, StoreError},
};

const MESSAGE_SIZE_MAX: u64 = 512 << 10;
pub(super) const MESSAGES_IN_FLIGHT_MAX: usize = 64;

pub struct RaftGroup {
    /// This is the queue's id, or 0 for the catalog.
    pub(super) number: u64,
    pub(super) node: RawNode<RaftLog>,
    pub(super) timers: Timers,
    pub(super) flow_control: FlowControl,
    /// The leader sends these followers no entries and no snapshot, and keeps no entries for them.
    pub(super) excluded: Vec<ReplicaId>,
    serial: u64,
    unsynced: VecDeque<Unsynced>,
    pub(super) outgoing: Vec<eraftpb::Message>,
    /// While the current term is not synced, this has the append that records it and the leader's messages that wait
    /// for it.
    unsynced_term: Option<(u64, Vec<eraftpb::Message>)>,
    /// The replica has met a committed entry that it cannot decode. It applies nothing more, and takes no further part.
    pub(super) is_halted: bool,
    failure: Option<StoreError>,
}

struct Unsynced {
    /// This is the serial of the journal append that must be synced.
    append: u64,
    ready: u64,
    messages: Vec<eraftpb::Message>,
}

/// What the owner must apply, in this order.
pub struct Progress<Value> {
    /// This is the data of a snapshot that replaces the owner's state.
    pub installed: Option<Bytes>,
    /// Each committed entry holds a list of values.
    pub committed: Vec<Vec<Value>>,
}

impl RaftGroup {
    /// Creates a replica. All initial voters must be given the same `voters`; with none, the replica waits for a
    /// leader's snapshot. `serial` is that of the last WAL record that the journals may have for this group.
    pub fn begin(
        number: u64,
        own: ReplicaId,
        voters: &[ReplicaId],
        data: Bytes,
        serial: u64,
        store: &mut Store,
    ) -> Self {
        let mut log = RaftLog::default();
        let first = u64::from(!voters.is_empty());
        let voters = voters.iter().map(|voter| voter.0).collect();
        log.reset(&SnapshotMeta { index: first, term: first, voters, ..SnapshotMeta::default() });
        log.state.term = first;
        log.state.commit = first;
        let mut group = Self::resume(number, Recovered { replica: own, data: Bytes::new(), log, serial });
        group.checkpoint(data, Vec::new(), store);
        group
    }

    pub fn resume(number: u64, Recovered { replica, log, serial, .. }: Recovered) -> Self {
        let config = Config {
            id: replica.0,
            applied: log.applied,
            max_size_per_msg: MESSAGE_SIZE_MAX,
            max_inflight_msgs: MESSAGES_IN_FLIGHT_MAX,
            pre_vote: true,
            // A queue's followers learn the commit index from the next append or heartbeat.
            skip_bcast_commit: number != 0,
            ..Config::default()
        };
        let silent = slog::Logger::root(slog::Discard, slog::o!());
        let node = RawNode::new(&config, log, &silent).expect("the configuration is valid");
        Self {
            number,
            node,
            timers: Timers::default(),
            excluded: Vec::new(),
            flow_control: FlowControl::default(),
            serial,
            unsynced: VecDeque::new(),
            outgoing: Vec::new(),
            unsynced_term: None,
            is_halted: false,
            failure: None,
        }
    }

    /// Restarts a blank group with its initial voters.
    pub fn bootstrap(&mut self, voters: &[ReplicaId], data: Bytes, store: &mut Store) {
        *self = Self::begin(self.number, self.own(), voters, data, self.serial, store);
    }

    /// Makes this replica the only member, outside Raft's rules, once its log is on disk. No other member may ever take
    /// part again with the log that it has. The arguments are those of [`Self::checkpoint`].
    pub fn force_sole_voter(&mut self, data: Bytes, chunks: Vec<Bytes>, store: &mut Store) {
        if !self.is_persisted() || self.is_halted {
            return;
        }
        let replica = self.own();
        if self.is_blank() {
            self.bootstrap(&[replica], data.clone(), store);
        }
        let old = self.node.store();
        let mut log = RaftLog::default();
        log.state = old.state.clone();
        log.reset(&SnapshotMeta { voters: vec![replica.0], learners: Vec::new(), ..old.snapshot_meta(Bytes::new()) });
        for entry in old.unapplied() {
            // A change of the members at the end of the log would bring a lost replica back.
            log.append(RaftEntry { change: Bytes::new(), ..RaftEntry::from(entry) }.into());
        }
        let resumed = Self::resume(self.number, Recovered { replica, data: Bytes::new(), log, serial: self.serial });
        // The shard's windows may still count appends to the former members.
        *self = Self { flow_control: mem::take(&mut self.flow_control), ..resumed };
        self.checkpoint(data, chunks, store);
        store.await_sync();
    }

    pub fn own(&self) -> ReplicaId {
        ReplicaId(self.node.raft.id)
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn leader(&self) -> Option<ReplicaId> {
        Some(self.node.raft.leader_id).filter(|id| *id != raft::INVALID_ID).map(ReplicaId)
    }

    pub fn last_index(&self) -> u64 {
        self.node.raft.raft_log.last_index()
    }

    pub fn last_term(&self) -> u64 {
        self.node.raft.raft_log.last_term()
    }

    pub fn applied(&self) -> u64 {
        self.node.store().applied
    }

    /// Whether the replica has neither been created with voters nor received a snapshot.
    pub fn is_blank(&self) -> bool {
        self.last_index() == 0
    }

    pub fn is_syncing(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// Whether the whole log is on disk. Raft asserts that of a replica that becomes the leader.
    pub(super) fn is_persisted(&self) -> bool {
        !self.is_syncing() && self.node.raft.raft_log.persisted == self.last_index()
    }

    /// Returns the size of the entries that are in memory.
    pub fn size(&self) -> usize {
        self.node.store().size
    }

    /// A follower forwards the proposal to its leader. It may be lost on the way, or if the leader changes.
    pub fn propose(&mut self, data: Vec<u8>) -> bool {
        self.node.propose(Vec::new(), data).is_ok()
    }

    /// `sender` is the node at the other end of the link.
    pub fn receive(&mut self, sender: NodeId, message: Message, now: Timestamp) -> Result<(), BadMessage> {
        if message.to != self.own() {
            return Ok(());
        }
        let message = message.into_raft().ok_or(BadMessage("it has a Raft message of an unknown kind"))?;
        validate(&message, sender)?;
        if message.msg_type == MessageType::MsgPropose && self.number != 0 {
            return Err(BadMessage("it has a Raft proposal for a queue, whose leader makes them all"));
        }
        if message.msg_type == MessageType::MsgHeartbeat && message.commit > self.last_index() {
            // The leader knows that this replica had these entries on disk, so the replica's log has regressed.
            let what = if self.number == 0 { "the catalog" } else { "a replicated queue" };
            let cause = format!("this node's copy of {what} is older than one that it has had");
            self.failure = Some(StoreError::ReplicaDamaged(cause));
            return Ok(());
        }
        if self.is_halted {
            return Ok(());
        }
        self.observe_election(&message, now);
        if self.is_leader() && message.term == self.term() {
            self.flow_control.observe(&message);
        }
        if self.accepts(&message) && !self.is_being_answered(&message) {
            // An error only says that the message has come too late.
            let _ = self.node.step(message);
        }
        Ok(())
    }

    /// Whether the message only repeats a request whose answer still waits for the journal. On a stalled disk, such
    /// answers would pile up.
    fn is_being_answered(&self, message: &eraftpb::Message) -> bool {
        let kind = match message.msg_type {
            MessageType::MsgHeartbeat if self.knows(message.from, message.term, message.commit) => {
                MessageType::MsgHeartbeatResponse
            }
            MessageType::MsgRequestPreVote => MessageType::MsgRequestPreVoteResponse,
            _ => return false,
        };
        let mut held = self.unsynced.iter().flat_map(|unsynced| &unsynced.messages);
        held.any(|answer| answer.msg_type == kind && answer.to == message.from)
    }

    /// Whether the message is a heartbeat that tells this replica nothing new.
    pub fn is_idle_heartbeat(&self, message: &Message) -> bool {
        message.as_heartbeat().is_some_and(|(term, commit)| self.knows(message.from.0, term, commit))
    }

    fn knows(&self, leader: u64, term: u64, commit: u64) -> bool {
        let raft = &self.node.raft;
        raft.leader_id == leader && raft.term == term && raft.raft_log.committed >= commit
    }

    /// The journal has synced the appends up to this one.
    pub fn synced(&mut self, append: u64) {
        if let Some((_, mut held)) = self.unsynced_term.take_if(|(awaited, _)| *awaited <= append) {
            self.outgoing.append(&mut held);
        }
        while let Some(mut unsynced) = self.unsynced.pop_front_if(|first| first.append <= append) {
            self.node.on_persist_ready(unsynced.ready);
            self.outgoing.append(&mut unsynced.messages);
        }
        self.node.advance_apply_to(self.applied().min(self.node.raft.raft_log.persisted));
    }

    /// Call this until it returns `None`, after anything else that may have changed the group.
    pub fn advance<Value: DeserializeOwned>(&mut self, store: &mut Store) -> Option<Progress<Value>> {
        if !self.has_work() {
            return None;
        }
        let mut ready = self.node.ready();
        let log = self.node.mut_store();
        let mut progress = Progress { installed: None, committed: Vec::new() };
        let snapshot = (!ready.snapshot().is_empty()).then(|| SnapshotMeta::from(ready.snapshot()));
        if let Some(snapshot) = &snapshot {
            log.reset(snapshot);
            progress.installed = Some(snapshot.data.clone());
        }
        let entries: Vec<_> = ready.entries().iter().map(RaftEntry::from).collect();
        for entry in ready.take_entries() {
            log.append(entry);
        }
        let has_new_term = ready.hs().is_some_and(|state| state.term != log.state.term);
        if let Some(state) = ready.hs() {
            log.state = state.clone();
        }
        if ready.must_sync() || ready.hs().is_some() {
            self.record(snapshot, entries, Vec::new(), store);
        }

        let messages = ready.take_persisted_messages();
        let committed = ready.take_committed_entries();
        let earlier = self.unsynced.back().map_or(0, |last| last.append);
        let append = if ready.must_sync() { store.await_sync() } else { earlier };
        if has_new_term {
            self.unsynced_term = Some((append, Vec::new()));
        }
        // Raft lets a leader send at once, and a sole voter leads before its term is on disk. After a power cut it
        // would reuse that term, and a learner would mistake its old entries for the new ones.
        match &mut self.unsynced_term {
            Some((_, held)) => held.append(&mut ready.take_messages()),
            None => self.outgoing.append(&mut ready.take_messages()),
        }
        self.unsynced.push_back(Unsynced { append, ready: ready.number(), messages });
        self.node.advance_append_async(ready);

        for entry in committed {
            if let Err(error) = self.apply(&entry, &mut progress) {
                self.halt(entry.index, error);
                break;
            }
        }
        self.synced(0);
        Some(progress)
    }

    fn apply<Value: DeserializeOwned>(
        &mut self,
        entry: &eraftpb::Entry,
        progress: &mut Progress<Value>,
    ) -> postcard::Result<()> {
        if !entry.context.is_empty() {
            self.apply_change(&entry.context)?;
        } else if !entry.data.is_empty() {
            progress.committed.push(decode_all(&entry.data)?);
        }
        self.node.mut_store().applied = entry.index;
        Ok(())
    }

    /// The entry stays in the log as unapplied, so a checkpoint keeps it for a release that can decode it.
    #[cold]
    fn halt(&mut self, index: u64, error: postcard::Error) {
        let owner = if self.number == 0 { "the catalog".into() } else { format!("queue {}", self.number) };
        self.failure = Some(StoreError::undecodable(format!("committed entry {index} in the log of {owner}"), error));
        self.is_halted = true;
        self.timers = Timers::default();
        let term = self.term();
        self.node.raft.become_follower(term, raft::INVALID_ID);
    }

    /// Returns the error for which the node must stop, if there is one.
    pub fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take()
    }

    pub fn has_work(&self) -> bool {
        !self.is_halted && self.node.has_ready()
    }

    /// Returns the messages to send, and the followers that need a snapshot; see [`Self::snapshot_for`].
    pub fn take_messages(&mut self, peers: &Peers) -> (Vec<Message>, Vec<ReplicaId>) {
        let laggards = self.sort_outgoing(peers);
        (mem::take(&mut self.outgoing).into_iter().filter_map(Message::new).collect(), laggards)
    }

    /// Works like [`Self::take_messages`], but appends that find no room in the `windows` wait for a turn.
    pub fn take_messages_within(
        &mut self,
        windows: &mut AppendWindows,
        peers: &Peers,
    ) -> (Vec<Message>, Vec<ReplicaId>) {
        let laggards = self.sort_outgoing(peers);
        let mut messages = mem::take(&mut self.outgoing);
        self.flow_control.limit(self.number, &mut messages, &mut self.node.raft, windows);
        (messages.into_iter().filter_map(Message::new).collect(), laggards)
    }

    /// Lets the leader send one append to this node. [`AppendWindows::next_turn`] says when.
    pub fn give_turn(&mut self, node: NodeId) {
        self.flow_control.give_turn(node, &mut self.node.raft);
    }

    /// Leaves the messages that can be sent, and returns the followers that need a snapshot.
    fn sort_outgoing(&mut self, peers: &Peers) -> Vec<ReplicaId> {
        let has_data = |it: &eraftpb::Message| matches!(it.msg_type, MessageType::MsgAppend | MessageType::MsgSnapshot);
        self.outgoing.retain(|message| !(self.excluded.contains(&ReplicaId(message.to)) && has_data(message)));
        // Raft visits its members in the order of a hash map, so sorting makes the output deterministic.
        self.outgoing.sort_by_key(|message| message.to);
        let is_leader = self.is_leader();
        let for_snapshots = self.outgoing.extract_if(.., |message| message.msg_type == MessageType::MsgSnapshot);
        let laggards = for_snapshots.map(|message| ReplicaId(message.to)).filter(|_| is_leader).collect();
        self.outgoing.retain(|message| peers.reaches(ReplicaId(message.to)));
        laggards
    }

    /// `data` is the owner's current state. Call [`Self::end_snapshot`] once the message is sent or abandoned.
    pub fn snapshot_for(&self, follower: ReplicaId, data: Bytes) -> Message {
        let (from, to, term) = (self.own().0, follower.0, self.term());
        let mut message = eraftpb::Message { msg_type: MessageType::MsgSnapshot, from, to, term, ..Default::default() };
        message.set_snapshot(self.node.store().snapshot_meta(data).to_raft());
        Message::new(message).expect("a snapshot is sent")
    }

    /// Whether this replica leads, and the member does not get its entries as they come.
    pub fn needs_snapshot(&self, member: ReplicaId) -> bool {
        self.is_leader() && self.node.raft.prs().get(member.0).is_some() && !self.is_following(member)
    }

    pub fn end_snapshot(&mut self, follower: ReplicaId, was_sent: bool) {
        self.node.report_snapshot(follower.0, if was_sent { SnapshotStatus::Finish } else { SnapshotStatus::Failure });
    }

    /// Frees applied entries: down to `least` bytes if no reachable follower needs them, and down to `most` in any
    /// case.
    pub fn trim(&mut self, least: usize, most: usize, peers: &Peers) {
        let followers = self
            .node
            .raft
            .prs()
            .iter()
            .filter(|(id, _)| self.is_leader() && self.replicates_to(ReplicaId(**id), peers));
        let replicated = followers.map(|(_, progress)| match progress.state {
            raft::ProgressState::Replicate => progress.matched,
            raft::ProgressState::Probe => progress.next_idx.saturating_sub(1),
            raft::ProgressState::Snapshot => progress.pending_snapshot,
        });
        let replicated = replicated.min().unwrap_or(u64::MAX);
        self.node.mut_store().trim(replicated, least, most);
    }

    /// A group that has no [`AppendWindows`] calls this after each trim. Trimmed entries that are in flight still take
    /// memory, so a follower that lags behind the trimmed log gets one message at a time.
    pub fn throttle_laggards(&mut self) {
        let first = self.node.raft.raft_log.first_index();
        for (_, progress) in self.node.raft.mut_prs().iter_mut() {
            progress.ins.set_cap(if progress.matched + 1 < first { 1 } else { MESSAGES_IN_FLIGHT_MAX });
        }
    }

    /// Writes a WAL record that supersedes all earlier ones. `data` is the owner's current state, and `chunks` are the
    /// snapshot chunks that this state does not include yet.
    pub fn checkpoint(&mut self, data: Bytes, chunks: Vec<Bytes>, store: &mut Store) {
        let log = self.node.store();
        self.record(Some(log.snapshot_meta(data)), log.unapplied().map(RaftEntry::from).collect(), chunks, store);
    }

    /// Records a snapshot chunk, which is committed data that arrived outside the log.
    pub fn record_chunk(&mut self, chunk: Bytes, store: &mut Store) {
        self.record(None, Vec::new(), vec![chunk], store);
    }

    fn record(
        &mut self,
        snapshot: Option<SnapshotMeta>,
        entries: Vec<RaftEntry>,
        chunks: Vec<Bytes>,
        store: &mut Store,
    ) {
        let eraftpb::HardState { term, vote, commit, .. } = self.node.store().state;
        let record = WalRecord { replica: self.own(), term, vote, commit, snapshot, entries, chunks };
        self.serial += 1;
        store.record_wal(self.number, self.serial, &record);
    }
}
