//! Drives a shard's replicas.

use std::mem;

use serde::{Deserialize, Serialize};

use super::{
    Clustered, cluster_of,
    peer_message::PeerMessage,
    replica::{Replica, Transfer, TransferGate},
};
use crate::{
    broker::turn::Turn,
    model::{NodeId, QueueAddress, ReplicaId},
    replication::Replay,
    store::Store,
};

/// A shard has at most this many bytes of snapshot chunks in flight, plus one chunk.
const CHUNKS_SIZE_MAX: usize = 8 << 20;
/// A queue serves nobody during a leadership transfer, and each takes longer when many run at once.
const TRANSFERS_MAX: usize = 16;

/// This is one replica's view of its group.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub leader: Option<NodeId>,
    /// The replica is the leader, and serves clients.
    pub is_serving: bool,
    pub term: u64,
    pub applied: u64,
    /// This is empty unless the replica is the leader.
    pub members: Vec<MemberReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemberReport {
    pub replica: ReplicaId,
    pub is_voter: bool,
    /// The member is reachable, and has a log to vote with.
    pub is_online: bool,
    /// The member is this many log entries behind.
    pub lag: u64,
}

impl Clustered {
    pub(in crate::broker) fn recover(&mut self, address: QueueAddress, replay: Replay, store: &mut Store) {
        self.replicas.insert(address.id(), Box::new(Replica::new(address, self.sender.own, replay, store)));
        self.to_poll.insert(address.id());
    }

    /// A checkpoint has just recorded the queue's messages. Its log must follow in the same append.
    pub(in crate::broker) fn checkpoint(&mut self, address: QueueAddress, store: &mut Store) {
        if let Some(replica) = self.replicas.get_mut(&address.id()) {
            replica.group.checkpoint(replica.producers.encode(), replica.snapshots.unapplied(), store);
        }
    }

    pub(in crate::broker) fn journaled(&mut self, serial: u64) {
        self.synced = serial;
        self.to_poll.append(&mut self.syncing);
    }

    /// Continues the queue's snapshot transfers, since a page that they wait for may have been loaded.
    pub(in crate::broker) fn resume_snapshots(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        if self.replicas.get(&address.id()).is_some_and(|replica| replica.snapshots.is_sending()) {
            self.send_output(address.id(), turn);
        }
    }

    pub(in crate::broker) fn report(&self, address: QueueAddress) -> Option<ReplicaReport> {
        let Replica { group, leader_state, .. } = &**self.replicas.get(&address.id())?;
        let members = group.members().into_iter().filter(|_| group.is_leader()).map(|replica| MemberReport {
            replica,
            is_voter: group.voters().contains(&replica),
            is_online: replica == group.own() || (self.sender.peers.reaches(replica) && group.has_log(replica)),
            lag: group.lag_of(replica),
        });
        let (leader, members) = (group.leader().map(ReplicaId::node), members.collect());
        Some(ReplicaReport {
            leader,
            is_serving: leader_state.is_some(),
            term: group.term(),
            applied: group.applied(),
            members,
        })
    }

    /// Returns the replica and marks it for polling. It is created first if the queue exists and has none here.
    pub(super) fn replica(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<&mut Replica> {
        if !self.replicas.contains_key(&queue) {
            let address =
                cluster_of(turn.context.catalog).placement(queue).filter(|it| it.address.is_replicated())?.address;
            turn.table.touch(address, turn.context.catalog, turn.context.now)?;
            self.recover(address, Replay::default(), turn.context.store);
        }
        self.to_poll.insert(queue);
        let replica = self.replicas.get_mut(&queue)?;
        replica.bootstrap_if_due(queue >= self.first_new_queue, cluster_of(turn.context.catalog), turn.context.store);
        Some(replica)
    }

    pub(super) fn drop_replica(&mut self, queue: u64) {
        if let Some(replica) = self.replicas.remove(&queue) {
            self.deadlines.cancel(queue, replica.scheduled);
            self.log_bytes.set(queue, 0);
            self.chunk_bytes.set(queue, 0);
            self.transferring.remove(&queue);
        }
    }

    pub(super) fn poll_replicas(&mut self, turn: &mut Turn<'_>) {
        while let Some(queue) = self.deadlines.take_due(turn.context.now) {
            if let Some(replica) = self.replicas.get_mut(&queue) {
                replica.scheduled = None;
            }
            self.to_poll.insert(queue);
        }
        for queue in turn.context.store.proposals.queues() {
            if self.replicas.contains_key(&queue) {
                self.to_poll.insert(queue);
            } else {
                turn.context.store.proposals.take(queue);
            }
        }
        for queue in mem::take(&mut self.to_poll) {
            self.advance_group(queue, turn);
            self.send_output(queue, turn);
        }
    }

    fn advance_group(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<()> {
        let (catalog, now) = (turn.context.catalog, turn.context.now);
        let (cluster, replica) = (cluster_of(catalog), self.replicas.get_mut(&queue)?);
        let address = replica.address;
        let Some(placement) = cluster.placement(queue) else {
            turn.context.store.proposals.take(queue);
            return None;
        };
        replica.group.synced(self.synced);
        replica.apply_chunks(
            self.synced,
            placement.key,
            turn.table.stored(address)?,
            &mut self.sender,
            &mut turn.context,
        );
        loop {
            let (replica, peers) = (self.replicas.get_mut(&queue)?, &self.sender.peers);
            // This comes first, so that no other entry takes the index that deferred work waits for.
            replica.propose(turn.context.store);
            replica.group.watch(replica.election_priority(placement, cluster, peers), peers, now);
            let own_session = self.sessions.all.get(&(queue, cluster.own.node()));
            let has_own_clients =
                own_session.is_some_and(|session| !session.consumers.is_empty() || !session.unsettled.is_empty());
            let gate = TransferGate { has_room: self.transferring.len() < TRANSFERS_MAX, has_own_clients };
            match replica.reconcile(placement, cluster, peers, &self.statuses, gate, now) {
                Transfer::NotYet(due) => self.deadlines.schedule(queue, &mut replica.scheduled, due),
                Transfer::To(transferee) => {
                    replica.transfer_leadership(transferee, turn.table.stored(address)?, &mut turn.context)
                }
            }
            if replica.group.is_transferring() {
                self.transferring.insert(queue);
            } else {
                self.transferring.remove(&queue);
            }
            self.stop_serving_if_deposed(queue, turn);

            let replica = self.replicas.get_mut(&queue)?;
            let (progress, stored) = (replica.group.advance(turn.context.store), turn.table.stored(address)?);
            let has_advanced = progress.is_some();
            if let Some(progress) = progress {
                replica.apply(progress, stored, &mut turn.context);
            }
            let starts_serving = replica.serve_if_ready(placement, stored, &mut turn.context);
            turn.table.touch(address, catalog, now);
            if replica.producers.is_deleted && replica.leader_state.is_some() {
                turn.table.confirm_deletion(address, &mut turn.context);
            }
            turn.table.dispatch(&mut turn.context);
            self.resume_deferred(queue, turn);
            if !has_advanced && !starts_serving {
                self.reconcile_sessions(queue, turn);
                return Some(());
            }
        }
    }

    fn send_output(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<()> {
        let has_room = self.chunk_bytes.total() < CHUNKS_SIZE_MAX;
        let (replica, key) = (self.replicas.get_mut(&queue)?, cluster_of(turn.context.catalog).placement(queue)?.key);
        let (stored, store, now) = (turn.table.stored(replica.address)?, &mut *turn.context.store, turn.context.now);
        if let Some(failure) = replica.group.take_failure() {
            self.failure = Some(failure);
        }
        let (messages, laggards) = replica.group.take_messages(&self.sender.peers);
        for message in messages {
            self.sender.send(message.to.node(), key, PeerMessage::Raft { queue, message: Box::new(message) });
        }
        for to in laggards {
            replica.begin_snapshot(to, key, stored, &mut self.sender, now);
        }
        let snapshots_due = replica.poll_snapshots(key, has_room, stored, &mut self.sender, store, now);
        self.chunk_bytes.set(queue, replica.snapshots.bytes_in_flight());

        self.log_bytes.set(queue, 0);
        replica.group.trim(0, store.limits.memory_soft.saturating_sub(self.log_bytes.total()), &self.sender.peers);
        self.log_bytes.set(queue, replica.group.size());

        if replica.group.is_syncing() || replica.snapshots.has_unapplied() {
            self.syncing.insert(queue);
        }
        let due = replica.group.deadline().into_iter().chain(snapshots_due).min();
        self.deadlines.schedule(queue, &mut replica.scheduled, due);
        Some(())
    }
}
