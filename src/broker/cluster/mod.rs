//! A shard's work as part of a cluster.
//!
//! Every node assigns each queue to one of its shards, and channels send their requests to that local shard. If the
//! queue is replicated or on another node, a [proxy] forwards the requests to the queue's host or leader. A
//! [proxy session](proxy_session) there turns them into ordinary requests again, so connections know nothing of nodes.

mod byte_counts;
mod hosting;
mod pacing;
mod peer_message;
mod producer_state;
mod proxies;
mod proxy;
mod proxy_consumers;
mod proxy_session;
mod remote_clients;
mod replica;
mod replicas;
mod snapshot_transfer;

use std::{collections::BTreeSet, mem};

use self::{
    byte_counts::ByteCounts,
    peer_message::{NodeStatus, NodeStatuses, PeerMessage, PeerSender},
    producer_state::ProducerState,
    proxies::Proxies,
    proxy_session::{OpenRequest, ProxySessions},
    replica::{Deferred, Replica},
};
pub use self::{producer_state::replay_wal, replicas::ReplicaReport};
use super::{deadlines::Deadlines, turn::Turn};
use crate::{
    catalog::{Catalog, Cluster, QuorumStatus},
    mail::{Batch, PeerEvent, Peers, Port, Request},
    model::{IdMap, NodeId, QueueAddress, ShardId, Timestamp},
    replication::BadMessage,
    store::{Store, StoreError},
};

/// A shard handles its messages to itself in the same turn, for at most this many rounds.
const ROUNDS_MAX: usize = 4;
/// Further early messages are dropped, and their senders retry.
const EARLY_MESSAGES_MAX: usize = 16_384;

/// Every `u64` that keys a map or a set here is a queue id.
pub(super) struct Clustered {
    shard: ShardId,
    sender: PeerSender,
    proxies: Proxies,
    sessions: ProxySessions,
    replicas: IdMap<u64, Box<Replica>>,
    to_poll: BTreeSet<u64>,
    deadlines: Deadlines<u64>,
    /// These replicas wait for a journal sync.
    syncing: BTreeSet<u64>,
    /// This is the serial of the last append that has been synced.
    synced: u64,
    /// These replicas are transferring their leadership.
    transferring: BTreeSet<u64>,
    /// This counts the Raft entries that are in memory.
    log_bytes: ByteCounts,
    /// This counts the snapshot chunks that are in flight.
    chunk_bytes: ByteCounts,
    /// The sessions of these queues may have to be opened or closed.
    sessions_to_reconcile: BTreeSet<u64>,
    /// These messages are about queues that this node's catalog does not show yet.
    early_messages: Vec<(NodeId, PeerMessage)>,
    next_queue_id: u64,
    /// Queues from this id on were declared after the node started.
    first_new_queue: u64,
    membership_revision: Option<u64>,
    /// This covers the own node and every node that it has a link with.
    statuses: NodeStatuses,
    failure: Option<StoreError>,
}

impl Clustered {
    pub(super) fn new(shard: ShardId, catalog: &Catalog, now: Timestamp) -> Self {
        Self {
            shard,
            sender: PeerSender {
                own: cluster_of(catalog).own,
                started_at: now,
                peers: Peers::default(),
                to_self: Vec::new(),
            },
            proxies: Proxies::default(),
            sessions: ProxySessions::default(),
            replicas: IdMap::default(),
            to_poll: BTreeSet::new(),
            deadlines: Deadlines::default(),
            syncing: BTreeSet::new(),
            synced: 0,
            transferring: BTreeSet::new(),
            log_bytes: ByteCounts::default(),
            chunk_bytes: ByteCounts::default(),
            sessions_to_reconcile: BTreeSet::new(),
            early_messages: Vec::new(),
            next_queue_id: 0,
            first_new_queue: catalog.next_queue_id(),
            membership_revision: None,
            statuses: NodeStatuses::new(),
            failure: None,
        }
    }

    pub(super) fn peers(&mut self) -> &mut Peers {
        &mut self.sender.peers
    }

    pub(super) fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take()
    }

    pub(super) fn has_alarm(&self) -> bool {
        self.statuses.values().any(|status| status.has_alarm)
    }

    /// Sets or clears the alarm of this node's own disk.
    pub(super) fn set_alarm(&mut self, is_on: bool) {
        self.update_status(|own| own.has_alarm = is_on);
    }

    /// Handles the requests that are not for this shard's own queues, and removes them from the batch.
    pub(super) fn take_requests(&mut self, batch: &mut Batch, turn: &mut Turn<'_>) {
        self.proxies.take_requests(batch, &mut turn.context);
        batch.requests.retain(|request| {
            let &Request::Reconfigure(address) = request else { return true };
            self.reconfigure(address, turn);
            !address.is_relayed() || turn.table.stored(address).is_some()
        });
    }

    pub(super) fn receive(&mut self, event: PeerEvent, turn: &mut Turn<'_>) {
        self.sessions.run(turn);
        match event {
            PeerEvent::Packet(node, bytes) => {
                for message in self.sender.peers.decode(node, &bytes) {
                    self.handle_message(node, message, turn);
                }
            }
            PeerEvent::Up(link) => {
                let node = link.replica.node();
                self.sender.peers.add(link, turn.context.now);
                self.send_status(node);
                self.link_changed(node);
            }
            PeerEvent::Down(node) => {
                self.sender.peers.remove(node);
                self.statuses.remove(&node);
                self.early_messages.retain(|(from, _)| *from != node);
                self.proxies.node_down(node, &mut turn.context);
                for key in self.sessions.of_node(node) {
                    self.sessions.disconnect(key, turn);
                }
                self.link_changed(node);
            }
        }
    }

    /// Does all the work that has become possible, and sends the output.
    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) {
        self.follow_catalog(turn);
        if turn.table.quorum_status() == QuorumStatus::CutOff {
            self.sessions_to_reconcile.extend(turn.table.dead().map(QueueAddress::id));
        }
        for _ in 0..ROUNDS_MAX {
            self.sessions.run(turn);
            for message in mem::take(&mut self.sender.to_self) {
                self.handle_message(self.sender.own.node(), message, turn);
            }
            for (key, id, answer) in mem::take(&mut self.sessions.after_commit) {
                self.after_commit(key, id, Deferred::Answer(answer), turn);
            }
            self.poll_replicas(turn);
            for queue in mem::take(&mut self.sessions_to_reconcile) {
                self.reconcile_sessions(queue, turn);
            }
            self.sessions.run(turn);
            self.sessions.flush(&mut self.sender);
            let leader_of = |queue| Some(self.replicas.get(&queue)?.group.leader()?.node());
            self.proxies.poll(leader_of, &mut self.sender, &mut turn.context);
            if self.sender.to_self.is_empty() && turn.context.store.proposals.is_empty() {
                break;
            }
        }
    }

    pub(super) fn deadline(&self, store: &Store) -> Option<Timestamp> {
        let is_idle =
            self.sender.to_self.is_empty() && self.to_poll.is_empty() && self.sessions.after_commit.is_empty();
        if !is_idle || !store.proposals.is_empty() {
            return Some(Timestamp::default());
        }
        self.deadlines.earliest().into_iter().chain(self.proxies.deadline()).min()
    }

    fn link_changed(&mut self, node: NodeId) {
        for (queue, replica) in &mut self.replicas {
            replica.snapshots.link_changed(node);
            replica.group.link_changed(node);
            self.to_poll.insert(*queue);
        }
    }

    fn handle_message(&mut self, from: NodeId, message: PeerMessage, turn: &mut Turn<'_>) {
        let (now, next_queue_id) = (turn.context.now, turn.context.catalog.next_queue_id());
        // This handles the early messages first, so that a later one cannot overtake them.
        self.follow_catalog(turn);
        match message {
            PeerMessage::Open { queue, .. } | PeerMessage::Raft { queue, .. } | PeerMessage::Chunk { queue, .. }
                if queue >= next_queue_id =>
            {
                if self.early_messages.len() < EARLY_MESSAGES_MAX {
                    self.early_messages.push((from, message));
                }
            }
            PeerMessage::Open { queue, shard_key, session, incarnation } => {
                self.open_session((queue, from), OpenRequest { shard_key, number: session, incarnation }, turn)
            }
            PeerMessage::ToHost { queue, session, items } => self.serve((queue, from), session, items, turn),
            PeerMessage::ToProxy { queue, session, items } => {
                self.proxies.receive(queue, session, items, &mut turn.context)
            }
            PeerMessage::Raft { message, .. } if message.to != self.sender.own => {}
            PeerMessage::Raft { queue, message } => {
                if let Some(Err(error)) = message.snapshot_data().map(ProducerState::decode) {
                    self.failure = Some(undecodable_snapshot(queue, from, error));
                } else if let Some(replica) = self.replica(queue, turn)
                    && let Err(BadMessage(cause)) = replica.group.receive(from, *message, now)
                {
                    self.sender.peers.close(from, cause);
                }
                self.stop_serving_if_deposed(queue, turn);
            }
            PeerMessage::Chunk { to, .. } if to != self.sender.own => {}
            PeerMessage::Chunk { queue, number, data, .. } => {
                if let Some(replica) = self.replica(queue, turn)
                    && let Err(error) = replica.receive_chunk(from, number, data, turn.context.store)
                {
                    self.failure = Some(undecodable_snapshot(queue, from, error));
                }
            }
            PeerMessage::ChunkStored { queue, number, ends } => {
                if let Some(replica) = self.replica(queue, turn) {
                    replica.snapshots.chunk_stored(number, ends, now);
                }
            }
            PeerMessage::Status(status) => {
                self.statuses.insert(from, status);
                // That node may now be able to accept a leadership transfer.
                self.to_poll.extend(self.replicas.keys());
            }
        }
    }

    /// Reacts to a queue that was declared or deleted, or whose placement or rules have changed.
    fn reconfigure(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        let (queue, cluster) = (address.id(), cluster_of(turn.context.catalog));
        match cluster.placement(queue) {
            None => self.drop_replica(queue),
            Some(placement) if placement.nodes.contains(&cluster.own.node()) || self.replicas.contains_key(&queue) => {
                if let Some(replica) = self.replica(queue, turn) {
                    replica.has_reported_voters = false;
                }
            }
            Some(_) => {}
        }
        self.sessions_to_reconcile.insert(queue);
        self.proxies.wake(queue);
    }

    fn follow_catalog(&mut self, turn: &mut Turn<'_>) {
        let (catalog, cluster) = (turn.context.catalog, cluster_of(turn.context.catalog));
        let has_quorum_changed = turn.table.quorum_status() != cluster.quorum_status();
        if has_quorum_changed {
            turn.table.set_quorum_status(cluster.quorum_status(), catalog, turn.context.now);
            turn.table.dispatch(&mut turn.context);
            self.update_status(|own| own.is_in_quorum = cluster.quorum_status() == QuorumStatus::InQuorum);
        }
        let revision = Some(cluster.membership.revision);
        if self.membership_revision != revision || has_quorum_changed {
            self.membership_revision = revision;
            let addresses = cluster.placements().map(|placement| placement.address);
            let on_this_shard: BTreeSet<_> = addresses.filter(|address| address.shard() == self.shard).collect();
            for address in on_this_shard {
                self.reconfigure(address, turn);
            }
        }
        if self.next_queue_id != catalog.next_queue_id() {
            self.next_queue_id = catalog.next_queue_id();
            self.sessions.run(turn);
            for (from, message) in mem::take(&mut self.early_messages) {
                self.handle_message(from, message, turn);
            }
        }
    }

    fn update_status(&mut self, change: impl FnOnce(&mut NodeStatus)) {
        change(self.statuses.entry(self.sender.own.node()).or_default());
        let nodes: Vec<_> = self.sender.peers.links().map(|link| link.replica.node()).collect();
        for node in nodes {
            self.send_status(node);
        }
    }

    /// Shard 0 sends this node's status to every shard of the peer.
    fn send_status(&mut self, node: NodeId) {
        if self.shard != 0 {
            return;
        }
        let Some(shard_count) = self.sender.peers.link(node).map(|link| link.shard_count) else { return };
        let message = PeerMessage::Status(self.statuses.get(&self.sender.own.node()).copied().unwrap_or_default());
        for shard in 0..shard_count {
            self.sender.peers.send(node, Port::Shard(shard), false, &message);
        }
    }
}

fn undecodable_snapshot(queue: u64, from: NodeId, error: postcard::Error) -> StoreError {
    StoreError::undecodable(format!("the snapshot of queue {queue} from node {from}"), error)
}

fn cluster_of(catalog: &Catalog) -> &Cluster {
    catalog.cluster.as_ref().expect("a shard in a cluster has a node's catalog")
}
