//! Sends a snapshot to a replica that needs entries which the log no longer has.
//!
//! The leader sends its current state as operations, one chunk at a time, and keeps serving clients meanwhile. It skips
//! the messages that the replica already has. Once the replica has synced every chunk, Raft's snapshot message tells it
//! which log index they represent.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::peer_message::{PeerMessage, PeerSender};
use crate::{
    mail::decode_all,
    model::{NodeId, Timestamp},
    queue::{Context, Export, Queue},
    replication::{Message, RaftGroup},
    store::{Operation, Store},
};

const CHUNK_SIZE: usize = 1 << 20;
/// A transfer that makes no progress for this long starts again.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const ROOM_RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) struct SnapshotTransfers {
    queue: u64,
    outgoing: Vec<SnapshotTransfer>,
    /// A chunk is applied only after its sync. Otherwise a segment could reach the disk before earlier messages do.
    incoming: VecDeque<SnapshotChunk>,
    last_chunk_number: u64,
}

struct SnapshotTransfer {
    snapshot: Message,
    term: u64,
    export: Export,
    /// This is the number and the size of the unacknowledged chunk.
    in_flight: Option<(u64, usize)>,
    progress_at: Timestamp,
}

struct SnapshotChunk {
    append: u64,
    from: NodeId,
    number: u64,
    data: Bytes,
    operations: Vec<Operation>,
}

impl SnapshotTransfers {
    pub(super) fn new(queue: u64) -> Self {
        Self { queue, outgoing: Vec::new(), incoming: VecDeque::new(), last_chunk_number: 0 }
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn has_unapplied(&self) -> bool {
        !self.incoming.is_empty()
    }

    pub(super) fn bytes_in_flight(&self) -> usize {
        self.outgoing.iter().filter_map(|transfer| transfer.in_flight).map(|(_, size)| size).sum()
    }

    pub(super) fn unapplied(&self) -> Vec<Bytes> {
        self.incoming.iter().map(|chunk| chunk.data.clone()).collect()
    }

    pub(super) fn link_changed(&mut self, node: NodeId) {
        self.outgoing.retain(|transfer| transfer.snapshot.to.node() != node);
        // The next link may be to another process, whose chunks have the same numbers.
        for chunk in self.incoming.iter_mut().filter(|chunk| chunk.from == node) {
            chunk.number = 0;
        }
    }

    pub(super) fn chunk_stored(&mut self, number: u64, ends: Vec<u64>, now: Timestamp) {
        let awaits_it = |transfer: &SnapshotTransfer| transfer.in_flight.is_some_and(|(sent, _)| sent == number);
        if let Some(transfer) = self.outgoing.iter_mut().find(|transfer| awaits_it(transfer)) {
            transfer.in_flight = None;
            transfer.export.known = ends;
            transfer.progress_at = now;
        }
    }

    pub(super) fn begin(
        &mut self,
        snapshot: Message,
        term: u64,
        shard_key: u64,
        queue: &Queue,
        sender: &mut PeerSender,
        now: Timestamp,
    ) {
        self.outgoing.retain(|transfer| transfer.snapshot.to != snapshot.to);
        self.outgoing.push(SnapshotTransfer {
            snapshot,
            term,
            export: queue.begin_export(),
            in_flight: None,
            progress_at: now,
        });
        self.send(self.outgoing.len() - 1, shard_key, Vec::new(), sender);
    }

    /// Sends the next chunks, and returns when to poll again. `has_room` says whether the shard may send more.
    pub(super) fn poll(
        &mut self,
        group: &mut RaftGroup,
        shard_key: u64,
        has_room: bool,
        queue: &mut Queue,
        sender: &mut PeerSender,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let now = context.now;
        self.outgoing.retain(|transfer| group.is_leader() && transfer.term == group.term());
        for index in 0..self.outgoing.len() {
            let transfer = &mut self.outgoing[index];
            let mut data = Vec::new();
            match transfer.in_flight {
                None if has_room => queue.export(&mut transfer.export, &mut data, CHUNK_SIZE, context.store),
                None => transfer.progress_at = now,
                Some(_) => {}
            }
            if !data.is_empty() {
                self.send(index, shard_key, data, sender);
            }
        }
        let is_done = |transfer: &SnapshotTransfer| transfer.in_flight.is_none() && transfer.export.is_finished();
        for transfer in self.outgoing.extract_if(.., |it| is_done(it) || now.since(it.progress_at) >= STALL_TIMEOUT) {
            let to = transfer.snapshot.to;
            let was_sent = is_done(&transfer);
            if was_sent {
                sender.send(
                    to.node(),
                    shard_key,
                    PeerMessage::Raft { queue: self.queue, message: Box::new(transfer.snapshot) },
                );
            }
            group.end_snapshot(to, was_sent);
        }
        let wait = |transfer: &SnapshotTransfer| {
            if has_room || transfer.in_flight.is_some() { STALL_TIMEOUT } else { ROOM_RETRY_DELAY }
        };
        self.outgoing.iter().map(|transfer| transfer.progress_at + wait(transfer)).min()
    }

    /// Everything that a leader has applied is committed, so it does not matter whether the sender still leads.
    pub(super) fn receive_chunk(
        &mut self,
        group: &mut RaftGroup,
        from: NodeId,
        number: u64,
        data: Bytes,
        store: &mut Store,
    ) -> postcard::Result<()> {
        if !group.is_leader() {
            let operations = decode_all(&data)?;
            group.record_chunk(data.clone(), store);
            self.incoming.push_back(SnapshotChunk { append: store.await_sync(), from, number, data, operations });
        }
        Ok(())
    }

    /// `synced` is the serial of the last append that has been synced.
    pub(super) fn apply_chunks(
        &mut self,
        synced: u64,
        shard_key: u64,
        queue: &mut Queue,
        sender: &mut PeerSender,
        context: &mut Context<'_>,
    ) {
        while let Some(SnapshotChunk { from, number, operations, .. }) =
            self.incoming.pop_front_if(|it| it.append <= synced)
        {
            for operation in operations {
                queue.apply(operation, context.now, context.store);
            }
            sender.send(from, shard_key, PeerMessage::ChunkStored { queue: self.queue, number, ends: queue.ends() });
        }
    }

    fn send(&mut self, index: usize, shard_key: u64, data: Vec<u8>, sender: &mut PeerSender) {
        self.last_chunk_number += 1;
        let number = self.last_chunk_number;
        let transfer = &mut self.outgoing[index];
        transfer.in_flight = Some((number, data.len()));
        let to = transfer.snapshot.to;
        sender.send(to.node(), shard_key, PeerMessage::Chunk { queue: self.queue, to, number, data: data.into() });
    }
}
