//! One replica of a Raft group whose entries are numbers, driven as the catalog's is, on a journal in memory.

use std::sync::Arc;

use shardmq::internals::{
    mail::{Packet, PeerLink, Peers, Port, decode_all, encode_to},
    model::{FeatureLevel, NodeId, ReplicaId, Timestamp},
    replication::{BadMessage, ElectionPriority, Message, RaftGroup, Replay},
    store::{self, JournalSeries, JournalWriter, Limits, Report, Store, SyncMode},
};

use super::disk::MemoryDisk;

/// Work that needs no message and no sync ends long before this many rounds.
const ROUNDS_MAX: usize = 100;

pub struct Replica {
    pub group: RaftGroup,
    /// What it has applied.
    pub values: Vec<u16>,
    peers: Peers,
    disk: MemoryDisk,
    store: Store,
    journal: JournalWriter,
    run: u64,
}

impl Replica {
    /// It is blank unless it is one of the `voters`.
    pub fn new(own: ReplicaId, voters: &[ReplicaId], all: impl Iterator<Item = ReplicaId>) -> Self {
        let mut peers = Peers::default();
        for replica in all.filter(|replica| *replica != own) {
            let link = PeerLink { serial: 0, replica, shard_count: 1, feature_level: FeatureLevel::CURRENT };
            peers.add(link, Timestamp::default());
        }
        let (disk, mut store) = (MemoryDisk::default(), new_store());
        let voters = if voters.contains(&own) { voters } else { &[] };
        let group = RaftGroup::begin(0, own, voters, Vec::new().into(), 0, &mut store);
        store.await_sync();
        let mut replica =
            Self { group, values: Vec::new(), peers, journal: new_journal(&disk, 0), disk, store, run: 0 };
        replica.sync();
        replica
    }

    pub fn receive(&mut self, from: NodeId, packet: &[u8], now: Timestamp) {
        for message in self.peers.decode::<Message>(from, packet) {
            let is_decodable = |data| decode_all::<u16>(data).is_ok();
            if message.snapshot_data().is_none_or(is_decodable)
                && let Err(BadMessage(cause)) = self.group.receive(from, message, now)
            {
                self.peers.close(from, cause);
            }
        }
    }

    /// Gives what it sends. A link that it closes comes back at once.
    pub fn work(&mut self, now: Timestamp) -> Vec<Packet> {
        let is_idle = (0..ROUNDS_MAX).any(|_| !self.advance(now));
        assert!(is_idle, "the work never ends");
        let (mut messages, laggards) = self.group.take_messages(&self.peers);
        for follower in laggards {
            messages.push(self.group.snapshot_for(follower, self.encode().into()));
            self.group.end_snapshot(follower, true);
        }
        let mut packets = Vec::new();
        for message in messages {
            self.peers.send(message.to.node(), Port::Controller, true, &message);
            packets.extend(self.peers.take_packets());
        }
        packets.extend(self.peers.take_packets());
        for packet in packets.iter().filter(|packet| packet.closes_link()) {
            let link = *self.peers.link(packet.node).unwrap();
            self.peers.remove(packet.node);
            self.peers.add(link, now);
            self.group.link_changed(packet.node);
        }
        packets
    }

    pub fn sync(&mut self) {
        let now = Timestamp::default();
        if let Some(append) = self.store.take_append(now) {
            self.journal.add(append);
        }
        if let Some(Report::Journaled { serial }) = self.journal.work(now).unwrap() {
            self.group.synced(serial);
        }
    }

    pub fn propose(&mut self, value: u16) {
        let mut data = Vec::new();
        encode_to(&mut data, &value);
        self.group.propose(data);
    }

    pub fn reconcile_voters(&mut self, wanted: &[ReplicaId]) {
        self.group.reconcile_voters(wanted, &self.peers);
    }

    pub fn transfer_leadership(&mut self, transferee: ReplicaId, now: Timestamp) {
        if self.group.is_leader() && self.group.can_transfer_to(transferee, &self.peers) {
            self.group.transfer_leadership(transferee, now);
        }
    }

    pub fn trim(&mut self) {
        self.group.trim(0, 0, &self.peers);
    }

    pub fn checkpoint(&mut self) {
        self.group.checkpoint(self.encode().into(), Vec::new(), &mut self.store);
    }

    /// It starts again with what it has synced.
    pub fn cut_power(&mut self) {
        let mut replay = Replay::default();
        for (serial, step) in store::recover_catalog(&self.disk).unwrap().0 {
            replay.take(serial, &step).unwrap();
        }
        let recovered = replay.finish().expect("no step is missing");
        self.values = decode_all(&recovered.data).unwrap();
        self.group = RaftGroup::resume(0, recovered);
        self.run += 1;
        self.store = new_store();
        self.journal = new_journal(&self.disk, self.run);
    }

    /// Returns whether there was anything to do.
    fn advance(&mut self, now: Timestamp) -> bool {
        self.group.watch(ElectionPriority::After(u32::from(self.group.own().node()) - 1), &self.peers, now);
        let Some(progress) = self.group.advance::<u16>(&mut self.store) else { return false };
        if let Some(data) = progress.installed {
            self.values = decode_all(&data).unwrap();
        }
        self.values.extend(progress.committed.concat());
        true
    }

    fn encode(&self) -> Vec<u8> {
        let mut data = Vec::new();
        self.values.iter().for_each(|value| encode_to(&mut data, value));
        data
    }
}

fn new_store() -> Store {
    Store::new(Limits::new(u64::MAX, 1))
}

fn new_journal(disk: &MemoryDisk, run: u64) -> JournalWriter {
    JournalWriter::new(
        Arc::new(disk.clone()),
        JournalSeries { incarnation: run, shard: JournalSeries::OF_CATALOG },
        SyncMode::Always,
    )
}
