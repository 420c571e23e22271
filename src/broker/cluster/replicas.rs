//! A shard's replicas, which of them need attention, and the limits that they share.

use std::{collections::BTreeSet, mem, ops::Range, time::Duration};

use bytes::Bytes;

use super::{
    intake::{Intake, is_paging_behind},
    node_statuses::NodeStatuses,
    peer_message::{PeerMessage, PeerSender},
    producer_state::ProducerState,
    replica::{Replica, Transfer, TransferGate},
    snapshot_transfer::ChunkWindows,
};
use crate::{
    broker::{deadlines::Deadlines, turn::Turn},
    catalog::{Catalog, Cluster, QueuePlacement},
    mail::{ByteCounts, Peers},
    model::{FeatureLevel, IdMap, NodeId, QueueAddress, ReplicaId, Timestamp},
    queue,
    replication::{AppendWindows, BadMessage, Message, Replay},
    store::{Limits, Store, StoreError},
};

const PAGING_POLL_DELAY: Duration = Duration::from_millis(10);
/// A queue serves nobody during a leadership transfer, and each takes longer when many run at once.
const TRANSFERS_MAX: usize = 16;

/// Every `u64` that keys a map or a set here is a queue id.
pub(super) struct Replicas {
    own: ReplicaId,
    all: IdMap<u64, Box<Replica>>,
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
    append_windows: AppendWindows,
    chunk_windows: ChunkWindows,
    intake: Intake,
    /// Queues from this id on were declared after the node started.
    first_new_queue: u64,
    failure: Option<StoreError>,
}

impl Replicas {
    pub(super) fn new(catalog: &Catalog) -> Self {
        Self {
            own: cluster_of(catalog).own,
            all: IdMap::default(),
            to_poll: BTreeSet::new(),
            deadlines: Deadlines::default(),
            syncing: BTreeSet::new(),
            synced: 0,
            transferring: BTreeSet::new(),
            log_bytes: ByteCounts::default(),
            append_windows: AppendWindows::default(),
            chunk_windows: ChunkWindows::default(),
            intake: Intake::default(),
            first_new_queue: catalog.next_queue_id(),
            failure: None,
        }
    }

    pub(super) fn get(&self, queue: u64) -> Option<&Replica> {
        self.all.get(&queue).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, queue: u64) -> Option<&mut Replica> {
        self.all.get_mut(&queue).map(Box::as_mut)
    }

    /// Returns the replica and marks it for polling. It is created first if the queue should have one here.
    pub(super) fn get_and_mark_dirty(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<&mut Replica> {
        if !self.all.contains_key(&queue) {
            let cluster = cluster_of(turn.context.catalog);
            let address = cluster.placement(queue).filter(|placement| cluster.may_create_replica(placement))?.address;
            turn.table.get_and_mark_dirty(address, turn.context.catalog, turn.context.now)?;
            self.recover(address, Replay::default(), turn.context.store);
        }
        self.to_poll.insert(queue);
        let replica = self.all.get_mut(&queue)?;
        replica.bootstrap_if_due(queue >= self.first_new_queue, cluster_of(turn.context.catalog), turn.context.store);
        Some(replica)
    }

    pub(super) fn remove(&mut self, queue: u64) {
        if let Some(replica) = self.all.remove(&queue) {
            self.deadlines.cancel(queue, replica.scheduled);
            self.log_bytes.set(queue, 0);
            self.append_windows.remove_group(queue);
            self.chunk_windows.release(queue);
            // The poll gives the room to the replicas that wait for it.
            self.to_poll.insert(queue);
            self.transferring.remove(&queue);
        }
    }

    pub(super) fn mark_dirty(&mut self, queue: u64) {
        self.to_poll.insert(queue);
    }

    pub(super) fn mark_all_dirty(&mut self) {
        self.to_poll.extend(self.all.keys());
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.to_poll.is_empty() { self.deadlines.earliest() } else { Some(Timestamp::default()) }
    }

    /// Returns the bytes that count against the send windows.
    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> usize {
        self.append_windows.in_flight() + self.chunk_windows.in_flight()
    }

    pub(super) fn take_failure(&mut self) -> Option<StoreError> {
        self.failure.take()
    }

    pub(super) fn recover(&mut self, address: QueueAddress, replay: Replay, store: &mut Store) {
        self.all.insert(address.id(), Box::new(Replica::new(address, self.own, replay, store)));
        self.to_poll.insert(address.id());
    }

    pub(super) fn checkpoint(&mut self, address: QueueAddress, store: &mut Store) {
        if let Some(replica) = self.all.get_mut(&address.id()) {
            replica.group.checkpoint(replica.producers.encode(), replica.snapshots.unapplied(), store);
        }
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        self.synced = serial;
        self.intake.journaled(serial);
        self.to_poll.append(&mut self.syncing);
    }

    pub(super) fn link_changed(&mut self, node: NodeId) {
        for (queue, replica) in &mut self.all {
            replica.snapshots.link_changed(node);
            replica.group.link_changed(node);
            self.to_poll.insert(*queue);
        }
    }

    pub(super) fn receive_raft(
        &mut self,
        queue: u64,
        from: NodeId,
        message: Message,
        peers: &mut Peers,
        turn: &mut Turn<'_>,
    ) {
        let now = turn.context.now;
        if let Some(Err(error)) = message.snapshot_data().map(ProducerState::decode) {
            self.failure = Some(undecodable_snapshot(queue, from, error));
            return;
        }
        let (size, is_full) = (message.entries_size(), self.intake.is_full(turn.context.store));
        let Some(placement) = cluster_of(turn.context.catalog).placement(queue) else { return };
        let Some(replica) = self.get_and_mark_dirty(queue, turn) else { return };
        // A deposed leader may take a blank replica for the one that this node had before, and has discarded.
        let is_for_earlier_replica = replica.group.is_blank() && message.term() < placement.group().term;
        if is_for_earlier_replica || placement.is_discarded_by(from) {
            return;
        }
        // An answer to a heartbeat would only make the leader send the dropped entries again.
        if is_full && (size > 0 || replica.group.is_idle_heartbeat(&message)) {
            return;
        }
        if let Err(BadMessage(cause)) = replica.group.receive(from, message, now) {
            peers.close(from, cause);
        } else if size > 0 {
            self.intake.add(size, turn.context.store);
        }
    }

    pub(super) fn receive_chunk(&mut self, queue: u64, from: NodeId, number: u64, data: Bytes, turn: &mut Turn<'_>) {
        let Some(Replica { snapshots, group, .. }) = self.get_and_mark_dirty(queue, turn) else { return };
        if let Err(error) = snapshots.receive_chunk(group, from, number, data, turn.context.store) {
            self.failure = Some(undecodable_snapshot(queue, from, error));
        }
    }

    pub(super) fn resize_windows(&mut self, limits: &Limits, peers: &Peers) {
        self.append_windows.resize(limits, peers);
        self.chunk_windows.resize(self.append_windows.size());
    }

    /// Gives a turn to a replica that waits for room in a window, and returns its queue. Advance that replica and send
    /// its output before the next call.
    pub(super) fn give_next_turn(&mut self, now: Timestamp) -> Option<u64> {
        if let Some((queue, node)) = self.append_windows.next_turn() {
            if let Some(replica) = self.all.get_mut(&queue) {
                replica.group.give_turn(node);
            }
            return Some(queue);
        }
        let (queue, node) = self.chunk_windows.next_turn()?;
        if let Some(replica) = self.all.get_mut(&queue) {
            replica.snapshots.give_turn(node, now);
        }
        Some(queue)
    }

    /// Settlements are committed facts, so it does not matter whether the sender still leads.
    pub(super) fn receive_settled(&mut self, queue: u64, positions: Vec<Range<u64>>, turn: &mut Turn<'_>) {
        if let Some(replica) = self.all.get(&queue).filter(|it| !it.group.is_leader() && it.leader_state.is_none())
            && let Some(stored) = turn.table.stored(replica.address)
        {
            queue::drop_settled(stored.messages_mut(), positions, turn.context.now, turn.context.store);
        }
    }

    /// Returns the queues whose replicas are marked, are due, or have operations to propose.
    pub(super) fn take_dirty(&mut self, store: &mut Store, now: Timestamp) -> BTreeSet<u64> {
        while let Some(queue) = self.deadlines.take_due(now) {
            if let Some(replica) = self.all.get_mut(&queue) {
                replica.scheduled = None;
            }
            self.to_poll.insert(queue);
        }
        for queue in store.proposals.queues() {
            if self.all.contains_key(&queue) {
                self.to_poll.insert(queue);
            } else {
                store.proposals.take(queue);
            }
        }
        mem::take(&mut self.to_poll)
    }

    /// Tells the replica how far the journal is synced, and applies the snapshot chunks that waited for that.
    pub(super) fn apply_synced(
        &mut self,
        queue: u64,
        placement: &QueuePlacement,
        sender: &mut PeerSender,
        turn: &mut Turn<'_>,
    ) -> Option<()> {
        let replica = self.all.get_mut(&queue)?;
        replica.group.synced(self.synced);
        let stored = turn.table.stored(replica.address)?;
        // The leader sends the next chunk only after this one is applied, so waiting here slows it to the disk's pace.
        if !is_paging_behind(turn.context.store) {
            replica.snapshots.apply_chunks(self.synced, placement.key, stored, sender, &mut turn.context);
        }
        Some(())
    }

    /// Proposes the queue's operations, and starts the election, change of voters or leadership transfer that is due.
    pub(super) fn reconcile(
        &mut self,
        queue: u64,
        placement: &QueuePlacement,
        has_own_clients: bool,
        statuses: &NodeStatuses,
        peers: &Peers,
        turn: &mut Turn<'_>,
    ) -> Option<()> {
        let cluster = cluster_of(turn.context.catalog);
        let now = turn.context.now;
        let replica = self.all.get_mut(&queue)?;
        // This comes first, so that no other entry takes the index that deferred work waits for.
        replica.propose(turn.context.store);
        replica.follow_salvage(placement, &mut turn.context);
        replica.group.watch(replica.election_priority(placement, cluster, &statuses.health, peers), peers, now);
        // Below this level an alarm blocks all publishers instead.
        if cluster.feature_level >= FeatureLevel::SAFE_DEFAULTS {
            replica.review_followers(&statuses.health, turn.table.stored(replica.address)?, peers);
        }
        let is_used_by_backup = turn.table.live(replica.address).is_some_and(|queue| queue.is_used_by_backup());
        let gate =
            TransferGate { has_room: self.transferring.len() < TRANSFERS_MAX, has_own_clients, is_used_by_backup };
        match replica.reconcile(placement, cluster, peers, statuses, gate, now) {
            Transfer::NotYet(due) => self.deadlines.schedule(queue, &mut replica.scheduled, due),
            Transfer::To(transferee) => {
                replica.transfer_leadership(transferee, turn.table.stored(replica.address)?, &mut turn.context)
            }
        }
        if replica.group.is_transferring() {
            self.transferring.insert(queue);
        } else {
            self.transferring.remove(&queue);
        }
        Some(())
    }

    /// Applies the entries that are committed. Returns whether the replica made progress, and so may make more.
    pub(super) fn advance(&mut self, queue: u64, placement: &QueuePlacement, turn: &mut Turn<'_>) -> Option<bool> {
        let replica = self.all.get_mut(&queue)?;
        let address = replica.address;
        let progress = replica.group.advance(turn.context.store);
        let stored = turn.table.stored(address)?;
        let has_advanced = progress.is_some();
        if let Some(progress) = progress {
            replica.apply(progress, stored, &mut turn.context);
        }
        let starts_serving = replica.serve_if_ready(placement, stored, &mut turn.context);
        turn.table.get_and_mark_dirty(address, turn.context.catalog, turn.context.now);
        if replica.producers.is_deleted && replica.leader_state.is_some() {
            turn.table.confirm_deletion(address, &mut turn.context);
        }
        turn.table.dispatch(&mut turn.context);
        Some(has_advanced || starts_serving)
    }

    /// Sends the replica's Raft messages and snapshot chunks, trims its log, and schedules its next poll.
    pub(super) fn send_output(&mut self, queue: u64, sender: &mut PeerSender, turn: &mut Turn<'_>) -> Option<()> {
        let replica = self.all.get_mut(&queue)?;
        let key = cluster_of(turn.context.catalog).placement(queue)?.key;
        let stored = turn.table.stored(replica.address)?;
        if let Some(failure) = replica.group.take_failure() {
            self.failure = Some(failure);
        }
        let (messages, laggards) = replica.group.take_messages_within(&mut self.append_windows, &sender.peers);
        for message in messages {
            sender.send(message.to.node(), key, PeerMessage::Raft { queue, message: Box::new(message) });
        }
        for to in laggards {
            let snapshot = replica.group.snapshot_for(to, replica.producers.encode());
            replica.snapshots.begin(snapshot, replica.group.term(), key, stored, sender, turn.context.now);
        }
        let settlements_due =
            replica.unhealthy.send_settlements(&replica.group, (queue, key), stored, sender, turn.context.now);
        replica.snapshots.hold_for(replica.unhealthy.without_room(), stored);
        let snapshots_due =
            replica.snapshots.poll(&mut replica.group, key, &mut self.chunk_windows, stored, sender, &mut turn.context);

        self.log_bytes.set(queue, 0);
        let size_max = turn.context.store.limits.memory_soft.saturating_sub(self.log_bytes.total());
        replica.group.trim(0, size_max, &sender.peers);
        self.log_bytes.set(queue, replica.group.size());

        if replica.group.is_syncing() || replica.snapshots.has_unapplied() {
            self.syncing.insert(queue);
        }
        let paging_due = replica.snapshots.has_synced_chunk(self.synced).then(|| turn.context.now + PAGING_POLL_DELAY);
        let deletions_due = replica.leader_state.as_ref().and_then(|state| state.returning.deadline());
        let deadlines = [replica.group.deadline(), snapshots_due, settlements_due, paging_due, deletions_due];
        let due = deadlines.into_iter().flatten().min();
        self.deadlines.schedule(queue, &mut replica.scheduled, due);
        Some(())
    }
}

fn undecodable_snapshot(queue: u64, from: NodeId, error: postcard::Error) -> StoreError {
    StoreError::undecodable(format!("the snapshot of queue {queue} from node {from}"), error)
}

pub(super) fn cluster_of(catalog: &Catalog) -> &Cluster {
    catalog.cluster.as_ref().expect("a shard in a cluster has a node's catalog")
}
