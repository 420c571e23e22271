//! Joins a shard's proxy sessions to its replicas: decides which sessions it serves, and defers the work that must wait
//! for a commit.

use std::{collections::BTreeSet, mem};

use super::{
    discards::Discards,
    node_statuses::NodeStatuses,
    peer_message::{PeerMessage, PeerSender, ToHost, ToProxy},
    proxy_session::{OpenRequest, SessionKey},
    proxy_sessions::ProxySessions,
    replica::{Deferred, DeferredWork},
    replicas::{Replicas, cluster_of},
};
use crate::{
    broker::turn::Turn,
    catalog::{Catalog, QuorumStatus},
    model::{NodeId, QueueAddress, Timestamp},
    store::{LastSequence, Operation},
};

/// A leader proposes its operations as soon as they reach this size, without waiting for the end of the turn.
const ENTRY_SIZE: usize = 256 << 10;

pub(super) struct Host {
    pub(super) sessions: ProxySessions,
    pub(super) replicas: Replicas,
    pub(super) discards: Discards,
    /// The sessions of these queues may have to be opened or closed.
    sessions_to_reconcile: BTreeSet<u64>,
}

impl Host {
    pub(super) fn new(catalog: &Catalog) -> Self {
        Self {
            sessions: ProxySessions::default(),
            replicas: Replicas::new(catalog),
            discards: Discards::default(),
            sessions_to_reconcile: BTreeSet::new(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if !self.sessions.after_commit.is_empty() {
            return Some(Timestamp::default());
        }
        self.replicas.deadline().into_iter().chain(self.discards.deadline()).min()
    }

    /// Creates, updates or drops the queue's replica, as the catalog says.
    pub(super) fn reconfigure(&mut self, queue: u64, sender: &mut PeerSender, turn: &mut Turn<'_>) {
        let cluster = cluster_of(turn.context.catalog);
        let (own, placement) = (cluster.own.node(), cluster.placement(queue));
        match placement {
            None => self.replicas.remove(queue),
            Some(placement) if placement.is_discarded_by(own) => {
                self.stop_serving(queue, sender, turn);
                self.replicas.remove(queue);
                turn.table.discard(placement.address, turn.context.store);
            }
            Some(placement) if placement.wanted_nodes().any(|it| it == own) || self.replicas.get(queue).is_some() => {
                if let Some(replica) = self.replicas.get_and_mark_dirty(queue, turn) {
                    replica.reporter.placement_changed();
                }
            }
            Some(_) => {}
        }
        // Until the node has joined, its last run's report of the discard may still be on its way to the catalog.
        if cluster.has_joined() {
            self.discards.follow(queue, placement, sender);
        }
        self.sessions_to_reconcile.insert(queue);
    }

    /// Ends what is under way with the node's discarded replica, as its next one must not get the rest of a snapshot.
    pub(super) fn note_discard(&mut self, queue: u64, node: NodeId, shard_key: u64, sender: &mut PeerSender) {
        if let Some(replica) = self.replicas.get_mut(queue) {
            replica.snapshots.link_changed(node);
            replica.group.link_changed(node);
            self.replicas.mark_dirty(queue);
        }
        sender.send(node, shard_key, PeerMessage::DiscardNoted { queue });
    }

    /// Makes this node the leader of a converted queue's new Raft group, and keeps the queue's sessions open. Adds one
    /// for the node's own proxy, and returns its id.
    pub(super) fn lead_in_place(
        &mut self,
        address: QueueAddress,
        own_proxy: OpenRequest,
        statuses: &NodeStatuses,
        sender: &PeerSender,
        turn: &mut Turn<'_>,
    ) -> u64 {
        let (queue, cluster) = (address.id(), cluster_of(turn.context.catalog));
        if let Some(replica) = self.replicas.get_and_mark_dirty(queue, turn)
            && let Some(placement) = cluster.placement(queue)
        {
            replica.lead_in_place(placement, cluster, &statuses.health, &sender.peers, turn.context.now);
        }
        for key in self.sessions.of_queue(queue) {
            let Some(session) = self.sessions.get(key) else { continue };
            session.queue = address;
            if session.is_open {
                session.awaits_conversion = true;
                let last = session.last_published;
                self.record_sequence(key, last, turn);
            }
        }
        let session = self.sessions.add(cluster.own.node(), address, own_proxy, turn);
        session.is_open = true;
        session.id
    }

    /// Without a quorum no deletion can commit, so the next poll closes the sessions that wait for one.
    pub(super) fn review_deletions(&mut self, turn: &Turn<'_>) {
        if turn.table.quorum_status() == QuorumStatus::CutOff {
            self.sessions_to_reconcile.extend(turn.table.dead().map(QueueAddress::id));
        }
    }

    /// Advances the replicas and the sessions that need it, and sends their output.
    pub(super) fn poll(&mut self, statuses: &NodeStatuses, sender: &mut PeerSender, turn: &mut Turn<'_>) {
        for (key, id, answer) in mem::take(&mut self.sessions.after_commit) {
            self.after_commit(key, id, Deferred::Answer(answer), turn);
        }
        self.replicas.resize_windows(&turn.context.store.limits, &sender.peers);
        for queue in self.replicas.take_dirty(turn.context.store, turn.context.now) {
            self.advance_replica(queue, statuses, sender, turn);
            self.replicas.send_output(queue, sender, turn);
        }
        while let Some(queue) = self.replicas.give_next_turn(turn.context.now) {
            self.advance_replica(queue, statuses, sender, turn);
            self.replicas.send_output(queue, sender, turn);
        }
        for queue in mem::take(&mut self.sessions_to_reconcile) {
            self.reconcile_sessions(queue, sender, turn);
        }
        self.sessions.run(turn);
        self.sessions.flush(sender);
    }

    fn advance_replica(
        &mut self,
        queue: u64,
        statuses: &NodeStatuses,
        sender: &mut PeerSender,
        turn: &mut Turn<'_>,
    ) -> Option<()> {
        let cluster = cluster_of(turn.context.catalog);
        self.replicas.get(queue)?;
        let Some(placement) = cluster.placement(queue) else {
            turn.context.store.proposals.take(queue);
            return None;
        };
        self.replicas.apply_synced(queue, placement, sender, turn)?;
        loop {
            let has_own_clients = self.sessions.get((queue, cluster.own.node())).is_some_and(|own| own.has_clients());
            self.replicas.reconcile(queue, placement, has_own_clients, statuses, &sender.peers, turn)?;
            self.stop_serving_if_deposed(queue, sender, turn);
            let has_advanced = self.replicas.advance(queue, placement, turn)?;
            self.resume_deferred(queue, turn);
            if !has_advanced {
                self.reconcile_sessions(queue, sender, turn);
                return Some(());
            }
        }
    }

    pub(super) fn open_session(
        &mut self,
        key: SessionKey,
        request: OpenRequest,
        sender: &mut PeerSender,
        turn: &mut Turn<'_>,
    ) {
        let (queue, node) = key;
        self.disconnect(key, turn);
        match cluster_of(turn.context.catalog).placement(queue) {
            Some(placement) => {
                self.sessions.add(node, placement.address, request, turn);
            }
            None => {
                let items = vec![ToProxy::Closed { leader: None, is_gone: true }];
                sender.send(node, request.shard_key, PeerMessage::ToProxy { queue, session: request.number, items });
            }
        }
        self.reconcile_sessions(queue, sender, turn);
    }

    /// Ends a session whose proxy has lost it, and may open another.
    pub(super) fn disconnect(&mut self, key: SessionKey, turn: &mut Turn<'_>) {
        if self.sessions.get(key).is_some_and(|session| !session.consumers.is_empty())
            && let Some(replica) = self.replicas.get_mut(key.0)
            && let Some(state) = &mut replica.leader_state
            && let Some(queue) = turn.table.stored(replica.address)
        {
            state.returning.expect(queue, turn.context.now);
        }
        self.sessions.disconnect(key, turn);
    }

    /// Opens the queue's waiting sessions, or closes the sessions that this node cannot serve.
    fn reconcile_sessions(&mut self, queue: u64, sender: &mut PeerSender, turn: &mut Turn<'_>) {
        let cluster = cluster_of(turn.context.catalog);
        let replica = self.replicas.get(queue);
        let placement = cluster.placement(queue);
        let own = cluster.own.node();
        let leading = replica.and_then(|replica| replica.leader_state.as_ref());
        let leader = replica.and_then(|replica| replica.group.leader()).map(|leader| leader.node());
        for key in self.sessions.of_queue(queue) {
            let Some(session) = self.sessions.get(key) else { continue };
            let is_here =
                !session.queue.is_relayed() || (replica.is_some() && leader.is_none_or(|leader| leader == own));
            // Without a quorum the deletion cannot commit. The session closes, so that its publishers are nacked.
            let is_deletion_stuck =
                turn.table.quorum_status() == QuorumStatus::CutOff && turn.table.is_dead(session.queue);
            if placement.is_none() {
                // A deletion is answered once every node has seen it, and the session must stay open for that answer.
                if session.pending_calls == 0 {
                    self.sessions.close(key, ToProxy::Closed { leader, is_gone: true }, sender);
                } else {
                    self.sessions_to_reconcile.insert(queue);
                }
            } else if !is_here || is_deletion_stuck {
                self.sessions.close(key, ToProxy::Closed { leader, is_gone: false }, sender);
            } else if !session.is_open && cluster.has_joined() && (leading.is_some() || !session.queue.is_relayed()) {
                let sequence = leading.and_then(|state| state.senders.get(&key.1));
                let sequence = sequence
                    .filter(|sequence| sequence.incarnation == session.incarnation)
                    .copied()
                    .unwrap_or_default();
                session.is_open = true;
                session.last_refused = sequence.last_refused;
                session.awaits_conversion =
                    turn.context.catalog.queue(session.queue).is_some_and(|queue| queue.spec.is_converted());
                self.sessions.send(key, ToProxy::Opened(sequence));
            }
            // Until a conversion is stored, a crash may lose publishes that the log counts as accepted.
            if placement.is_some_and(|placement| placement.is_bootstrapped)
                && let Some(session) = self.sessions.get(key).filter(|session| session.awaits_conversion)
            {
                session.awaits_conversion = false;
                self.sessions.send(key, ToProxy::Replicated);
            }
        }
    }

    pub(super) fn serve(&mut self, key: SessionKey, number: u64, items: Vec<ToHost>, turn: &mut Turn<'_>) {
        let Some(session) = self.sessions.get(key).filter(|session| session.number == number) else { return };
        let id = session.id;
        for item in items {
            match item {
                ToHost::Publish { first, ref messages, .. } => {
                    let last = first + messages.len() as u64 - 1;
                    self.sessions.handle(key, item, turn);
                    self.sessions.run(turn);
                    self.record_sequence(key, last, turn);
                }
                // A barrier or a call must see the publishes before it.
                ToHost::Barrier { .. } | ToHost::Call { .. } | ToHost::CallFrom { .. } => {
                    self.sessions.run(turn);
                    self.after_commit(key, id, Deferred::Item(item), turn);
                }
                item => self.sessions.handle(key, item, turn),
            }
        }
        self.sessions.run(turn);
    }

    /// Does the work once everything that the queue has decided so far is committed.
    fn after_commit(&mut self, key: SessionKey, session: u64, work: Deferred, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(key.0) else { return self.resume(key, session, work, turn) };
        let index = replica.read_index(turn.context.store);
        let Some(state) = &mut replica.leader_state else { return };
        if state.deferred.is_empty() && index <= replica.group.applied() {
            return self.resume(key, session, work, turn);
        }
        if let Some(consumer) = work.new_consumer() {
            self.sessions.expect_consumer(key, consumer);
            if let Some(queue) = turn.table.stored(replica.address) {
                queue.set_expects_consumer(true);
            }
        }
        state.deferred.push_back(DeferredWork { index, key, session, work });
    }

    fn resume_deferred(&mut self, queue: u64, turn: &mut Turn<'_>) {
        let state = self.replicas.get_mut(queue).and_then(|replica| replica.leader_state.as_mut());
        for (key, session, item) in state.map(|state| state.returning.take_due(turn.context.now)).unwrap_or_default() {
            self.after_commit(key, session, Deferred::Item(item), turn);
        }
        while let Some(replica) = self.replicas.get_mut(queue)
            && let Some(state) = &mut replica.leader_state
            && let Some(due) = state.deferred.pop_front_if(|next| next.index <= replica.group.applied())
        {
            let (catalog, now) = (turn.context.catalog, turn.context.now);
            if due.work.new_consumer().is_some()
                && let Some(queue) = turn.table.get_and_mark_dirty(replica.address, catalog, now)
            {
                queue.set_expects_consumer(state.deferred.iter().any(|later| later.work.new_consumer().is_some()));
            }
            self.resume(due.key, due.session, due.work, turn);
        }
        self.sessions.run(turn);
    }

    /// Turns the queue back into a follower if its replica has lost the leadership, or is transferring it.
    pub(super) fn stop_serving_if_deposed(&mut self, queue: u64, sender: &mut PeerSender, turn: &mut Turn<'_>) {
        if self.replicas.get(queue).is_some_and(|replica| !replica.is_serving()) {
            self.stop_serving(queue, sender, turn);
        }
    }

    fn stop_serving(&mut self, queue: u64, sender: &mut PeerSender, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(queue).filter(|it| it.leader_state.is_some()) else { return };
        self.sessions.run(turn);
        if let Some(queue) = turn.table.stored(replica.address) {
            queue.recall_held(&mut turn.context);
        }
        let address = replica.address;
        let leader = replica.group.leader().map(|leader| leader.node());
        replica.leader_state = None;
        turn.context.store.proposals.take(queue);
        turn.context.dead_letter_publisher.forget(address);
        turn.table.abort_delete(address, turn.context.catalog, turn.context.now);
        if let Some(queue) = turn.table.stored(address) {
            queue.follow();
        }
        turn.table.get_and_mark_dirty(address, turn.context.catalog, turn.context.now);
        for key in self.sessions.of_queue(queue) {
            self.sessions.close(key, ToProxy::Closed { leader, is_gone: false }, sender);
        }
        self.sessions.forget_clients_of(address);
        self.sessions.run(turn);
    }

    fn resume(&mut self, key: SessionKey, session: u64, work: Deferred, turn: &mut Turn<'_>) {
        if self.sessions.get_if_current(key, session).is_none() {
            return;
        }
        match work {
            Deferred::Item(item) => {
                let admitted = match self.replicas.get_mut(key.0).and_then(|replica| replica.leader_state.as_mut()) {
                    Some(state) => state.returning.admit(key, session, item, turn.context.now),
                    None => Some(item),
                };
                match admitted {
                    Some(item) => self.sessions.handle(key, item, turn),
                    None => self.replicas.mark_dirty(key.0),
                }
            }
            Deferred::Answer(answer) => self.sessions.send(key, answer),
        }
    }

    /// Records the number of the proxy's last publish, in the same entry as the publishes themselves.
    fn record_sequence(&mut self, key: SessionKey, last: u64, turn: &mut Turn<'_>) {
        let (queue, node) = key;
        let (Some(replica), Some(session)) = (self.replicas.get_mut(queue), self.sessions.get(key)) else {
            return;
        };
        // A queue that is being deleted has dropped the publishes, and the deletion may still be aborted.
        if turn.table.is_dead(session.queue) {
            return;
        }
        let Some(state) = &mut replica.leader_state else { return };
        let sequence = LastSequence { incarnation: session.incarnation, last, last_refused: session.last_refused };
        state.senders.insert(node, sequence);
        let store = &mut *turn.context.store;
        store.proposals.add(session.queue, &Operation::LastSequence(node, sequence));
        if store.proposals.size(queue) >= ENTRY_SIZE {
            replica.propose(store);
            self.replicas.mark_dirty(queue);
        }
    }
}
