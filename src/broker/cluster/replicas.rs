//! Drives a shard's replicas.

use std::mem;

use serde::{Deserialize, Serialize};

use super::{
    Clustered, cluster_of,
    notes::Note,
    replica::{Handover, Replica},
};
use crate::{
    broker::turn::Turn,
    model::{NodeId, QueueAddress, ReplicaId},
    replication::Replay,
    store::Store,
};

/// Of the chunks that a shard has on their way. One may overdraw it.
const CHUNKS_SIZE_MAX: usize = 8 << 20;
/// A queue serves nobody while it changes leaders, which takes longer the more do so at once.
const HANDOVERS_MAX: usize = 16;

/// What a replica knows of its group.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub leader: Option<NodeId>,
    /// It leads, and serves clients.
    pub is_serving: bool,
    pub term: u64,
    pub applied: u64,
    /// Empty unless it leads.
    pub members: Vec<MemberReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemberReport {
    pub replica: ReplicaId,
    pub is_voter: bool,
    /// It is within reach, and has a log to vote with.
    pub is_online: bool,
    /// In entries of the log.
    pub lag: u64,
}

impl Clustered {
    pub(in crate::broker) fn recover(&mut self, address: QueueAddress, replay: Replay, store: &mut Store) {
        self.replicas.insert(address.id(), Box::new(Replica::new(address, self.courier.own, replay, store)));
        self.to_tend.insert(address.id());
    }

    /// A checkpoint has just recorded the queue's messages. Its log must follow in the same append.
    pub(in crate::broker) fn checkpoint(&mut self, address: QueueAddress, store: &mut Store) {
        if let Some(replica) = self.replicas.get_mut(&address.id()) {
            replica.group.checkpoint(replica.summary.encode(), replica.streams.unapplied(), store);
        }
    }

    pub(in crate::broker) fn journaled(&mut self, serial: u64) {
        self.synced = serial;
        self.to_tend.append(&mut self.syncing);
    }

    /// A page of the queue may have come from the disk.
    pub(in crate::broker) fn resume_streams(&mut self, address: QueueAddress, turn: &mut Turn<'_>) {
        if self.replicas.get(&address.id()).is_some_and(|replica| replica.streams.is_sending()) {
            self.send_for(address.id(), turn);
        }
    }

    pub(in crate::broker) fn report(&self, address: QueueAddress) -> Option<ReplicaReport> {
        let Replica { group, reign, .. } = &**self.replicas.get(&address.id())?;
        let members = group.members().into_iter().filter(|_| group.is_leader()).map(|replica| MemberReport {
            replica,
            is_voter: group.voters().contains(&replica),
            is_online: replica == group.own() || (self.courier.peers.reaches(replica) && group.has_log(replica)),
            lag: group.lag_of(replica),
        });
        let (leader, members) = (group.leader().map(ReplicaId::node), members.collect());
        Some(ReplicaReport {
            leader,
            is_serving: reign.is_some(),
            term: group.term(),
            applied: group.applied(),
            members,
        })
    }

    /// Gives a replica to change, which comes into being if the queue exists.
    pub(super) fn replica(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<&mut Replica> {
        if !self.replicas.contains_key(&queue) {
            let address =
                cluster_of(turn.context.catalog).placement(queue).filter(|it| it.address.is_replicated())?.address;
            turn.table.touch(address, turn.context.catalog, turn.context.now)?;
            self.recover(address, Replay::default(), turn.context.store);
        }
        self.to_tend.insert(queue);
        let replica = self.replicas.get_mut(&queue)?;
        replica.bootstrap_if_due(queue >= self.first_new_queue, cluster_of(turn.context.catalog), turn.context.store);
        Some(replica)
    }

    pub(super) fn drop_replica(&mut self, queue: u64) {
        if let Some(replica) = self.replicas.remove(&queue) {
            self.deadlines.cancel(queue, replica.scheduled);
            self.logs.set(queue, 0);
            self.chunks.set(queue, 0);
            self.handing_over.remove(&queue);
        }
    }

    pub(super) fn tend_replicas(&mut self, turn: &mut Turn<'_>) {
        while let Some(queue) = self.deadlines.take_due(turn.context.now) {
            self.replicas.get_mut(&queue).into_iter().for_each(|replica| replica.scheduled = None);
            self.to_tend.insert(queue);
        }
        for queue in turn.context.store.proposals.queues() {
            match self.replicas.contains_key(&queue) {
                true => drop(self.to_tend.insert(queue)),
                false => drop(turn.context.store.proposals.take(queue)),
            }
        }
        for queue in mem::take(&mut self.to_tend) {
            self.advance_group(queue, turn);
            self.send_for(queue, turn);
        }
    }

    fn advance_group(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<()> {
        let (catalog, now) = (turn.context.catalog, turn.context.now);
        let (cluster, replica) = (cluster_of(catalog), self.replicas.get_mut(&queue)?);
        let address = replica.address;
        let Some(placement) = cluster.placement(queue) else {
            return turn.context.store.proposals.take(queue).map(drop);
        };
        replica.group.synced(self.synced);
        replica.apply_chunks(
            self.synced,
            placement.key,
            turn.table.stored(address)?,
            &mut self.courier,
            &mut turn.context,
        );
        loop {
            let (replica, peers) = (self.replicas.get_mut(&queue)?, &self.courier.peers);
            // First, so that nothing else takes the index that deferred work waits for.
            replica.propose(turn.context.store);
            replica.group.watch(replica.election_priority(placement, cluster, peers), peers, now);
            let own_tie = self.ties.all.get(&(queue, cluster.own.node()));
            let has_own_clients = own_tie.is_some_and(|tie| !tie.consumers.is_empty() || !tie.handed.is_empty());
            let may_hand_over = self.handing_over.len() < HANDOVERS_MAX;
            match replica.steer(placement, cluster, (peers, &self.conditions), (may_hand_over, has_own_clients), now) {
                Handover::NotYet(due) => self.deadlines.schedule(queue, &mut replica.scheduled, due),
                Handover::To(heir) => replica.hand_over(heir, turn.table.stored(address)?, &mut turn.context),
            }
            self.handing_over.remove(&queue);
            self.handing_over.extend(replica.group.is_handing_over().then_some(queue));
            self.end_reign(queue, turn);

            let replica = self.replicas.get_mut(&queue)?;
            let (progress, stored) = (replica.group.advance(turn.context.store), turn.table.stored(address)?);
            let has_advanced = progress.map(|progress| replica.apply(progress, stored, &mut turn.context)).is_some();
            let has_begun = replica.take_office(placement, stored, &mut turn.context);
            turn.table.touch(address, catalog, now);
            if replica.summary.is_deleted && replica.reign.is_some() {
                turn.table.confirm_deletion(address, &mut turn.context);
            }
            turn.table.dispatch(&mut turn.context);
            self.resume_deferred(queue, turn);
            if !has_advanced && !has_begun {
                self.review_ties(queue, turn);
                return Some(());
            }
        }
    }

    fn send_for(&mut self, queue: u64, turn: &mut Turn<'_>) -> Option<()> {
        let has_room = self.chunks.total() < CHUNKS_SIZE_MAX;
        let (replica, key) = (self.replicas.get_mut(&queue)?, cluster_of(turn.context.catalog).placement(queue)?.key);
        let (stored, store, now) = (turn.table.stored(replica.address)?, &mut *turn.context.store, turn.context.now);
        if let Some(failure) = replica.group.take_failure() {
            self.failure = Some(failure);
        }
        let (messages, laggards) = replica.group.take_messages(&self.courier.peers);
        for message in messages {
            self.courier.send(message.to.node(), key, Note::Raft { queue, message: Box::new(message) });
        }
        laggards.into_iter().for_each(|to| replica.begin_stream(to, key, stored, &mut self.courier, now));
        let streams_due = replica.tend_streams((key, has_room), stored, &mut self.courier, store, now);
        self.chunks.set(queue, replica.streams.size());

        self.logs.set(queue, 0);
        replica.group.trim(0, store.limits.memory_soft.saturating_sub(self.logs.total()), &self.courier.peers);
        self.logs.set(queue, replica.group.size());

        self.syncing.extend((replica.group.is_syncing() || replica.streams.has_arrivals()).then_some(queue));
        let due = replica.group.deadline().into_iter().chain(streams_due).min();
        self.deadlines.schedule(queue, &mut replica.scheduled, due);
        Some(())
    }
}
