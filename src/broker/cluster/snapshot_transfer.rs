//! Sends a snapshot to a replica that needs entries which the log no longer has.
//!
//! The leader sends its current state as operations, one chunk at a time, and keeps serving clients meanwhile. It skips
//! the messages that the replica already has. Once the replica has synced every chunk, Raft's snapshot message tells it
//! which log index they represent.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::peer_message::{PeerMessage, PeerSender};
use crate::{
    mail::{SendWindows, WindowUsage, decode_all},
    model::{NodeId, ReplicaId, Timestamp},
    queue::{self, Context, Export, Queue},
    replication::{Message, RaftGroup},
    store::{Operation, Store},
};

const CHUNK_SIZE: usize = 1 << 20;
/// A transfer that makes no progress for this long starts again.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const WINDOW_MAX: usize = 8 * CHUNK_SIZE;

/// Bounds the chunks that all of a shard's leaders have in flight to each node. Appends have windows of their own, or
/// else a replica that has caught up would fall behind again while the others do.
#[derive(Default)]
pub(super) struct ChunkWindows {
    windows: SendWindows,
    size: usize,
}

pub(super) struct SnapshotTransfers {
    queue: u64,
    outgoing: Vec<SnapshotTransfer>,
    /// A chunk is applied only after its sync. Otherwise a segment could reach the disk before earlier messages do.
    incoming: VecDeque<SnapshotChunk>,
    /// These transfers timed out with a chunk of this size in flight, which may still be on a slow link or disk.
    abandoned: Vec<(ReplicaId, usize)>,
    /// The windows count some bytes for this queue.
    is_counted: bool,
    last_chunk_number: u64,
}

struct SnapshotTransfer {
    snapshot: Message,
    term: u64,
    export: Export,
    /// This is the number and the size of the unacknowledged chunk.
    in_flight: Option<(u64, usize)>,
    /// The window has room set aside for the next chunk, whose messages may have to be loaded first.
    has_turn: bool,
    progress_at: Timestamp,
    /// The follower has no room for the messages that it lacks.
    is_held: bool,
}

struct SnapshotChunk {
    append: u64,
    from: NodeId,
    number: u64,
    data: Bytes,
    operations: Vec<Operation>,
}

impl ChunkWindows {
    pub(super) fn resize(&mut self, size: usize) {
        self.size = size.min(WINDOW_MAX);
    }

    pub(super) fn next_turn(&mut self) -> Option<(u64, NodeId)> {
        self.windows.next_turn(self.size)
    }

    pub(super) fn release(&mut self, queue: u64) {
        self.windows.release(queue);
    }

    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> usize {
        self.windows.total()
    }
}

impl SnapshotTransfers {
    pub(super) fn new(queue: u64) -> Self {
        Self {
            queue,
            outgoing: Vec::new(),
            incoming: VecDeque::new(),
            abandoned: Vec::new(),
            is_counted: false,
            last_chunk_number: 0,
        }
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn is_held_for(&self, follower: ReplicaId) -> bool {
        self.outgoing.iter().any(|transfer| transfer.is_held && transfer.snapshot.to == follower)
    }

    /// Holds the transfers that would bring messages to these followers, and lets the others go on.
    pub(super) fn hold_for(&mut self, without_room: &[ReplicaId], queue: &Queue) {
        for transfer in self.outgoing.iter_mut().filter(|transfer| transfer.in_flight.is_none()) {
            transfer.is_held = without_room.contains(&transfer.snapshot.to)
                && queue::has_messages_beyond(queue.messages(), &transfer.export.known);
        }
    }

    pub(super) fn has_unapplied(&self) -> bool {
        !self.incoming.is_empty()
    }

    /// Whether a chunk waits for something other than its sync.
    pub(super) fn has_synced_chunk(&self, synced: u64) -> bool {
        self.incoming.front().is_some_and(|chunk| chunk.append <= synced)
    }

    pub(super) fn give_turn(&mut self, node: NodeId, now: Timestamp) {
        for transfer in self.outgoing.iter_mut().filter(|it| it.snapshot.to.node() == node && it.in_flight.is_none()) {
            transfer.has_turn = true;
            transfer.progress_at = now;
        }
    }

    pub(super) fn unapplied(&self) -> Vec<Bytes> {
        self.incoming.iter().map(|chunk| chunk.data.clone()).collect()
    }

    pub(super) fn link_changed(&mut self, node: NodeId) {
        self.outgoing.retain(|transfer| transfer.snapshot.to.node() != node);
        self.abandoned.retain(|(to, _)| to.node() != node);
        // The next link may be to another process, whose chunks have the same numbers.
        for chunk in self.incoming.iter_mut().filter(|chunk| chunk.from == node) {
            chunk.number = 0;
        }
    }

    pub(super) fn chunk_stored(&mut self, number: u64, ends: Vec<u64>, now: Timestamp) {
        let awaits_it = |transfer: &SnapshotTransfer| transfer.in_flight.is_some_and(|(sent, _)| sent == number);
        if let Some(transfer) = self.outgoing.iter_mut().find(|transfer| awaits_it(transfer)) {
            transfer.in_flight = None;
            // Chunks are stored in order.
            self.abandoned.retain(|(to, _)| *to != transfer.snapshot.to);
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
            export: Export::new(queue.messages()),
            in_flight: None,
            has_turn: false,
            progress_at: now,
            is_held: false,
        });
        self.send(self.outgoing.len() - 1, shard_key, Vec::new(), sender);
    }

    /// Sends the next chunks, and returns when to poll again.
    pub(super) fn poll(
        &mut self,
        group: &mut RaftGroup,
        shard_key: u64,
        windows: &mut ChunkWindows,
        queue: &mut Queue,
        sender: &mut PeerSender,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let now = context.now;
        self.outgoing.retain(|transfer| {
            group.is_leader() && transfer.term == group.term() && !group.is_excluded(transfer.snapshot.to)
        });
        // An excluded follower gets no new transfer whose answer would free the room, and other queues may need it.
        self.abandoned.retain(|(to, _)| group.needs_snapshot(*to) && !group.is_excluded(*to));
        self.count(windows);
        for index in 0..self.outgoing.len() {
            let transfer = &mut self.outgoing[index];
            if transfer.in_flight.is_some() {
                continue;
            }
            if transfer.is_held {
                transfer.has_turn = false;
                transfer.progress_at = now;
                continue;
            }
            let node = transfer.snapshot.to.node();
            transfer.has_turn |= windows.windows.has_room(node, windows.size);
            let mut data = Vec::new();
            if transfer.has_turn {
                transfer.export.advance(queue.messages_mut(), &mut data, CHUNK_SIZE, context.store);
            } else {
                windows.windows.request_turn(self.queue, node);
                transfer.progress_at = now;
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
            if let Some((_, size @ 1..)) = transfer.in_flight {
                self.abandoned.push((to, size));
            }
            group.end_snapshot(to, was_sent);
        }
        self.count(windows);
        self.outgoing.iter().map(|transfer| transfer.progress_at + STALL_TIMEOUT).min()
    }

    fn count(&mut self, windows: &mut ChunkWindows) {
        if self.is_counted {
            windows.release(self.queue);
        }
        let size_of = |transfer: &SnapshotTransfer| match transfer.in_flight {
            Some((_, size)) => size,
            None if transfer.has_turn => CHUNK_SIZE,
            None => 0,
        };
        let all = self.outgoing.iter().map(|it| (it.snapshot.to, size_of(it))).chain(self.abandoned.iter().copied());
        self.is_counted = false;
        for (to, _) in all.clone() {
            let size = all.clone().filter(|(other, _)| other.node() == to.node()).map(|(_, size)| size).sum();
            windows.windows.set_usage(self.queue, to.node(), WindowUsage { in_turn: size, out_of_turn: 0 });
            self.is_counted = true;
        }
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
                queue.messages_mut().apply_committed(operation.into(), context.now, context.store);
            }
            sender.send(
                from,
                shard_key,
                PeerMessage::ChunkStored { queue: self.queue, number, ends: queue.messages().levels.ends() },
            );
        }
    }

    fn send(&mut self, index: usize, shard_key: u64, data: Vec<u8>, sender: &mut PeerSender) {
        self.last_chunk_number += 1;
        let number = self.last_chunk_number;
        let transfer = &mut self.outgoing[index];
        transfer.in_flight = Some((number, data.len()));
        transfer.has_turn = false;
        let to = transfer.snapshot.to;
        sender.send(to.node(), shard_key, PeerMessage::Chunk { queue: self.queue, to, number, data: data.into() });
    }
}
