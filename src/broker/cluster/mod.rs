//! A shard's work as part of a cluster.
//!
//! A queue has a shard on every node, and channels write to the one on their own. If the queue is elsewhere or is
//! replicated, a [relay] there passes their requests to its host or leader, whose [ties] make them requests again.
//! So connections know nothing of nodes.

mod guests;
mod hosting;
mod lending;
mod notes;
mod pacing;
mod relay;
mod relays;
mod replica;
mod replicas;
mod streams;
mod summary;
mod tally;
mod ties;

use std::{collections::BTreeSet, mem};

use self::{
    notes::{Condition, Conditions, Courier, Note},
    relays::Relays,
    replica::{Deferred, Replica},
    summary::Summary,
    tally::Tally,
    ties::Ties,
};
pub use self::{
    replicas::ReplicaReport,
    summary::{replay_unproven, replay_wal},
};
use super::{deadlines::Deadlines, turn::Turn};
use crate::{
    catalog::{Catalog, Cluster, QuorumStatus},
    mail::{Batch, PeerEvent, Peers, Port, Request},
    model::{IdMap, NodeId, QueueAddress, ShardId, Timestamp},
    replication::BadMessage,
    store::{Store, StoreError},
};

/// Notes within the node are answered in the same turn, but only this often.
const ROUNDS_MAX: usize = 4;
/// Further ones are dropped, and their senders try again.
const PARKED_MAX: usize = 16_384;

pub(super) struct Clustered {
    shard: ShardId,
    courier: Courier,
    relays: Relays,
    ties: Ties,
    /// By queue id, as are all sets of queues here.
    replicas: IdMap<u64, Box<Replica>>,
    to_tend: BTreeSet<u64>,
    deadlines: Deadlines<u64>,
    /// The replicas that wait for the journal, and its last append that is on the disk.
    syncing: BTreeSet<u64>,
    synced: u64,
    handing_over: BTreeSet<u64>,
    /// The entries in memory, and the chunks on their way.
    logs: Tally,
    chunks: Tally,
    /// The queues whose ties must be looked at, such as deleted ones that still owe an answer.
    ties_to_review: BTreeSet<u64>,
    /// Notes about queues that this node's catalog does not show yet.
    parked: Vec<(NodeId, Note)>,
    next_queue_id: u64,
    /// What that was when the node started.
    first_new_queue: u64,
    membership_revision: Option<u64>,
    /// Of this node, and of those within reach.
    conditions: Conditions,
    failure: Option<StoreError>,
}

impl Clustered {
    pub(super) fn new(shard: ShardId, catalog: &Catalog, now: Timestamp) -> Self {
        Self {
            shard,
            courier: Courier {
                own: cluster_of(catalog).own,
                started_at: now,
                peers: Peers::default(),
                to_self: Vec::new(),
            },
            relays: Relays::default(),
            ties: Ties::default(),
            replicas: IdMap::default(),
            to_tend: BTreeSet::new(),
            deadlines: Deadlines::default(),
            syncing: BTreeSet::new(),
            synced: 0,
            handing_over: BTreeSet::new(),
            logs: Tally::default(),
            chunks: Tally::default(),
            ties_to_review: BTreeSet::new(),
            parked: Vec::new(),
            next_queue_id: 0,
            first_new_queue: catalog.next_queue_id(),
            membership_revision: None,
            conditions: Conditions::new(),
            failure: None,
        }
    }

    pub(super) fn peers(&mut self) -> &mut Peers {
        &mut self.courier.peers
    }

    pub(super) fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take()
    }

    pub(super) fn has_alarm(&self) -> bool {
        self.conditions.values().any(|condition| condition.has_alarm)
    }

    /// For this node's own disk.
    pub(super) fn set_alarm(&mut self, is_on: bool) {
        self.set_condition(|own| own.has_alarm = is_on);
    }

    /// Takes out of the batch what is not for this shard's own queues.
    pub(super) fn take_requests(&mut self, batch: &mut Batch, turn: &mut Turn<'_>) {
        self.relays.take_requests(batch, &mut turn.context);
        batch.requests.retain(|request| {
            let &Request::Reconfigure(address) = request else { return true };
            self.review(address, turn);
            !address.is_relayed() || turn.table.stored(address).is_some()
        });
    }

    pub(super) fn receive(&mut self, event: PeerEvent, turn: &mut Turn<'_>) {
        self.ties.run(turn);
        let node = match event {
            PeerEvent::Packet(node, bytes) => {
                for note in self.courier.peers.decode(node, &bytes) {
                    self.take_note(node, note, turn);
                }
                return;
            }
            PeerEvent::Up(link) => {
                self.courier.peers.add(link, turn.context.now);
                self.send_condition(link.replica.node());
                link.replica.node()
            }
            PeerEvent::Down(node) => {
                self.courier.peers.remove(node);
                self.conditions.remove(&node);
                self.parked.retain(|(from, _)| *from != node);
                self.relays.lose(node, &mut turn.context);
                let keys: Vec<_> = self.ties.all.keys().copied().filter(|key| key.1 == node).collect();
                keys.into_iter().for_each(|key| self.ties.cut(key, turn));
                node
            }
        };
        for (queue, replica) in &mut self.replicas {
            replica.streams.lose(node);
            replica.group.link_changed(node);
            self.to_tend.insert(*queue);
        }
    }

    /// Does all that has become possible, and sends what has gathered.
    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) {
        self.follow_catalog(turn);
        if turn.table.quorum_status() == QuorumStatus::CutOff {
            self.ties_to_review.extend(turn.table.dead().map(QueueAddress::id));
        }
        for _ in 0..ROUNDS_MAX {
            self.ties.run(turn);
            for note in mem::take(&mut self.courier.to_self) {
                self.take_note(self.courier.own.node(), note, turn);
            }
            for (key, tie, answer) in mem::take(&mut self.ties.after_commit) {
                self.after_commit(key, tie, Deferred::Answer(answer), turn);
            }
            self.tend_replicas(turn);
            mem::take(&mut self.ties_to_review).into_iter().for_each(|queue| self.review_ties(queue, turn));
            self.ties.run(turn);
            self.ties.flush(&mut self.courier);
            let leader_of = |queue| Some(self.replicas.get(&queue)?.group.leader()?.node());
            self.relays.tend(leader_of, &mut self.courier, &mut turn.context);
            if self.courier.to_self.is_empty() && turn.context.store.proposals.is_empty() {
                break;
            }
        }
    }

    pub(super) fn deadline(&self, store: &Store) -> Option<Timestamp> {
        let is_idle = self.courier.to_self.is_empty() && self.to_tend.is_empty() && self.ties.after_commit.is_empty();
        if !is_idle || !store.proposals.is_empty() {
            return Some(Timestamp::default());
        }
        self.deadlines.earliest().into_iter().chain(self.relays.deadline()).min()
    }

    fn take_note(&mut self, from: NodeId, note: Note, turn: &mut Turn<'_>) {
        let (now, next_queue_id) = (turn.context.now, turn.context.catalog.next_queue_id());
        // A later note must not overtake one that was parked.
        self.follow_catalog(turn);
        match note {
            Note::Open { queue, .. } | Note::Raft { queue, .. } | Note::Chunk { queue, .. }
                if queue >= next_queue_id =>
            {
                self.parked.extend((self.parked.len() < PARKED_MAX).then_some((from, note)))
            }
            Note::Open { queue, key, tie, run } => self.open_tie(from, [queue, key, tie, run], turn),
            Note::ToHost { queue, tie, items } => self.serve((queue, from), tie, items, turn),
            Note::ToRelay { queue, tie, items } => self.relays.receive(queue, tie, items, &mut turn.context),
            Note::Raft { message, .. } if message.to != self.courier.own => {}
            Note::Raft { queue, message } => {
                if let Some(Err(error)) = message.snapshot_data().map(Summary::decode) {
                    self.failure = Some(undecodable_snapshot(queue, from, error));
                } else if let Some(replica) = self.replica(queue, turn)
                    && let Err(BadMessage(cause)) = replica.group.receive(from, *message, now)
                {
                    self.courier.peers.close(from, cause);
                }
                self.end_reign(queue, turn);
            }
            Note::Chunk { to, .. } if to != self.courier.own => {}
            Note::Chunk { queue, number, facts, .. } => {
                if let Some(replica) = self.replica(queue, turn)
                    && let Err(error) = replica.take_chunk(from, number, facts, turn.context.store)
                {
                    self.failure = Some(undecodable_snapshot(queue, from, error));
                }
            }
            Note::ChunkTaken { queue, number, ends } => {
                if let Some(replica) = self.replica(queue, turn) {
                    replica.streams.chunk_taken(number, ends, now);
                }
            }
            Note::Condition(condition) => {
                self.conditions.insert(from, condition);
                // It may be able to take a lead now.
                self.to_tend.extend(self.replicas.keys());
            }
        }
    }

    /// The queue has come, gone, or has another home or other rules.
    fn review(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        let (queue, cluster) = (address.id(), cluster_of(turn.context.catalog));
        match cluster.placement(queue) {
            None => self.drop_replica(queue),
            Some(placement) if placement.nodes.contains(&cluster.own.node()) || self.replicas.contains_key(&queue) => {
                self.replica(queue, turn).into_iter().for_each(|replica| replica.has_reported = false)
            }
            Some(_) => {}
        }
        self.ties_to_review.insert(queue);
        self.relays.wake(queue);
    }

    fn follow_catalog(&mut self, turn: &mut Turn<'_>) {
        let (catalog, cluster) = (turn.context.catalog, cluster_of(turn.context.catalog));
        let has_new_contact = turn.table.quorum_status() != cluster.quorum_status();
        if has_new_contact {
            turn.table.set_quorum_status(cluster.quorum_status(), catalog, turn.context.now);
            turn.table.dispatch(&mut turn.context);
            self.set_condition(|own| own.is_in_touch = cluster.quorum_status() == QuorumStatus::InQuorum);
        }
        if self.membership_revision.replace(cluster.membership.revision) != Some(cluster.membership.revision)
            || has_new_contact
        {
            let addresses =
                cluster.placements().map(|placement| placement.address).filter(|it| it.shard() == self.shard);
            addresses.collect::<BTreeSet<_>>().into_iter().for_each(|address| self.review(address, turn));
        }
        if mem::replace(&mut self.next_queue_id, catalog.next_queue_id()) != catalog.next_queue_id() {
            self.ties.run(turn);
            mem::take(&mut self.parked).into_iter().for_each(|(from, note)| self.take_note(from, note, turn));
        }
    }

    fn set_condition(&mut self, change: impl FnOnce(&mut Condition)) {
        change(self.conditions.entry(self.courier.own.node()).or_default());
        let nodes: Vec<_> = self.courier.peers.links().map(|link| link.replica.node()).collect();
        nodes.into_iter().for_each(|node| self.send_condition(node));
    }

    /// The first shard speaks for the node.
    fn send_condition(&mut self, node: NodeId) {
        let note = Note::Condition(self.conditions.get(&self.courier.own.node()).copied().unwrap_or_default());
        let shards = self.courier.peers.link(node).filter(|_| self.shard == 0).map_or(0, |link| link.shard_count);
        (0..shards).for_each(|shard| self.courier.peers.send(node, Port::Shard(shard), false, &note));
    }
}

fn undecodable_snapshot(queue: u64, from: NodeId, error: postcard::Error) -> StoreError {
    StoreError::undecodable(format!("the snapshot of queue {queue} from node {from}"), error)
}

fn cluster_of(catalog: &Catalog) -> &Cluster {
    catalog.cluster.as_ref().expect("a shard in a cluster has a node's catalog")
}
