//! Brings a replica up to date that needs entries which the log no longer has.
//!
//! The leader sends its present state as operations, a chunk at a time, and goes on serving meanwhile. It leaves out the
//! messages that the replica has. Once all chunks are on that one's disk, Raft's snapshot says which entry they stand for.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::{
    notes::{Courier, Note},
    replica::Replica,
};
use crate::{
    mail::decode_all,
    model::{NodeId, ReplicaId, Timestamp},
    queue::{Context, Export, Queue},
    replication::Message,
    store::{Operation, Store},
};

const CHUNK_SIZE: usize = 1 << 20;
/// A stream that stands still for this long begins again.
const STALL_MAX: Duration = Duration::from_secs(10);
const ROOM_RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Streams {
    outgoing: Vec<Stream>,
    /// They are applied only after their sync. A segment could otherwise reach the disk before the messages ahead of it.
    arrivals: VecDeque<Arrival>,
    chunks: u64,
}

struct Stream {
    snapshot: Message,
    term: u64,
    export: Export,
    /// The number and the size of the chunk that is on its way.
    awaited: Option<(u64, usize)>,
    moved_at: Timestamp,
}

struct Arrival {
    append: u64,
    from: NodeId,
    number: u64,
    facts: Bytes,
    operations: Vec<Operation>,
}

impl Streams {
    pub(super) fn is_sending(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Of the chunks that are on their way.
    pub(super) fn size(&self) -> usize {
        self.outgoing.iter().filter_map(|stream| stream.awaited).map(|(_, size)| size).sum()
    }

    pub(super) fn unapplied(&self) -> Vec<Bytes> {
        self.arrivals.iter().map(|arrival| arrival.facts.clone()).collect()
    }

    pub(super) fn lose(&mut self, node: NodeId) {
        self.outgoing.retain(|stream| stream.snapshot.to.node() != node);
        // The next link may be to another process, whose chunks have the same numbers.
        self.arrivals.iter_mut().filter(|arrival| arrival.from == node).for_each(|arrival| arrival.number = 0);
    }

    pub(super) fn chunk_taken(&mut self, number: u64, ends: Vec<u64>, now: Timestamp) {
        if let Some(stream) = self.outgoing.iter_mut().find(|it| it.awaited.is_some_and(|it| it.0 == number)) {
            (stream.awaited, stream.export.known, stream.moved_at) = (None, ends, now);
        }
    }

    fn send(&mut self, index: usize, queue: u64, key: u64, facts: Vec<u8>, courier: &mut Courier) {
        self.chunks += 1;
        let (stream, number) = (&mut self.outgoing[index], self.chunks);
        stream.awaited = Some((number, facts.len()));
        let to = stream.snapshot.to;
        courier.send(to.node(), key, Note::Chunk { queue, to, number, facts: facts.into() });
    }
}

impl Replica {
    pub(super) fn begin_stream(
        &mut self,
        to: ReplicaId,
        key: u64,
        queue: &Queue,
        courier: &mut Courier,
        now: Timestamp,
    ) {
        let (snapshot, term) = (self.group.snapshot_for(to, self.summary.encode()), self.group.term());
        self.streams.outgoing.retain(|stream| stream.snapshot.to != to);
        self.streams.outgoing.push(Stream {
            snapshot,
            term,
            export: queue.begin_export(),
            awaited: None,
            moved_at: now,
        });
        self.streams.send(self.streams.outgoing.len() - 1, self.address.id(), key, Vec::new(), courier);
    }

    /// `has_room` says whether the shard may have more chunks on their way. Gives when to call it again.
    pub(super) fn tend_streams(
        &mut self,
        (key, has_room): (u64, bool),
        queue: &mut Queue,
        courier: &mut Courier,
        store: &mut Store,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let (id, streams) = (self.address.id(), &mut self.streams);
        streams.outgoing.retain(|stream| self.group.is_leader() && stream.term == self.group.term());
        for index in 0..streams.outgoing.len() {
            let (stream, mut facts) = (&mut streams.outgoing[index], Vec::new());
            match stream.awaited {
                None if has_room => queue.export(&mut stream.export, &mut facts, CHUNK_SIZE, store),
                None => stream.moved_at = now,
                Some(_) => {}
            }
            if !facts.is_empty() {
                streams.send(index, id, key, facts, courier);
            }
        }
        let is_done = |stream: &Stream| stream.awaited.is_none() && stream.export.is_finished();
        for stream in streams.outgoing.extract_if(.., |it| is_done(it) || now.since(it.moved_at) >= STALL_MAX) {
            let (to, was_sent) = (stream.snapshot.to, is_done(&stream));
            if was_sent {
                courier.send(to.node(), key, Note::Raft { queue: id, message: Box::new(stream.snapshot) });
            }
            self.group.end_snapshot(to, was_sent);
        }
        let wait = |stream: &Stream| if has_room || stream.awaited.is_some() { STALL_MAX } else { ROOM_RETRY_DELAY };
        streams.outgoing.iter().map(|stream| stream.moved_at + wait(stream)).min()
    }

    /// What any leader has applied is committed, so it does not matter whether the sender still leads.
    pub(super) fn take_chunk(
        &mut self,
        from: NodeId,
        number: u64,
        facts: Bytes,
        store: &mut Store,
    ) -> postcard::Result<()> {
        if !self.group.is_leader() {
            let operations = decode_all(&facts)?;
            self.group.record_chunk(facts.clone(), store);
            self.streams.arrivals.push_back(Arrival { append: store.await_sync(), from, number, facts, operations });
        }
        Ok(())
    }

    /// `synced` is the last append that is on the disk.
    pub(super) fn apply_chunks(
        &mut self,
        synced: u64,
        key: u64,
        queue: &mut Queue,
        courier: &mut Courier,
        context: &mut Context<'_>,
    ) {
        while let Some(Arrival { from, number, operations, .. }) =
            self.streams.arrivals.pop_front_if(|it| it.append <= synced)
        {
            for operation in operations {
                queue.apply(operation, context.now, context.store);
            }
            courier.send(from, key, Note::ChunkTaken { queue: self.address.id(), number, ends: queue.ends() });
        }
    }
}
