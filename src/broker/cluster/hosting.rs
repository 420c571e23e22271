//! Decides which proxy sessions this shard serves, and defers the work that must wait for a commit.

use super::{
    Clustered, cluster_of,
    peer_message::{PeerMessage, ToHost, ToProxy},
    proxy_session::{OpenRequest, SessionKey},
    replica::{Deferred, DeferredWork},
};
use crate::{
    broker::turn::Turn,
    catalog::QuorumStatus,
    store::{LastSequence, Operation},
};

/// A leader proposes its operations as soon as they reach this size, without waiting for the end of the turn.
const ENTRY_SIZE: usize = 256 << 10;

impl Clustered {
    pub(super) fn open_session(&mut self, key: SessionKey, request: OpenRequest, turn: &mut Turn<'_>) {
        let (queue, node) = key;
        self.sessions.disconnect(key, turn);
        match cluster_of(turn.context.catalog).placement(queue) {
            Some(placement) => self.sessions.add(node, placement.address, request, turn),
            None => {
                let items = vec![ToProxy::Closed { leader: None, is_gone: true }];
                self.sender.send(
                    node,
                    request.shard_key,
                    PeerMessage::ToProxy { queue, session: request.number, items },
                );
            }
        }
        self.reconcile_sessions(queue, turn);
    }

    /// Opens the queue's waiting sessions, or closes the sessions that this node cannot serve.
    pub(super) fn reconcile_sessions(&mut self, queue: u64, turn: &mut Turn<'_>) {
        let (cluster, replica) = (cluster_of(turn.context.catalog), self.replicas.get(&queue));
        let (placement, own) = (cluster.placement(queue), cluster.own.node());
        let leading = replica.and_then(|replica| replica.leader_state.as_ref());
        let leader = replica.and_then(|replica| replica.group.leader()).map(|leader| leader.node());
        for key in self.sessions.of_queue(queue) {
            let Some(session) = self.sessions.all.get_mut(&key) else { continue };
            let is_here =
                !session.queue.is_relayed() || (replica.is_some() && leader.is_none_or(|leader| leader == own));
            // Without a quorum the deletion cannot commit. The session closes, so that its publishers are nacked.
            let is_deletion_stuck =
                turn.table.quorum_status() == QuorumStatus::CutOff && turn.table.is_dead(session.queue);
            if placement.is_none() {
                // A deletion is answered once every node has seen it, and the session must stay open for that answer.
                if session.pending_calls == 0 {
                    self.sessions.close(key, ToProxy::Closed { leader, is_gone: true }, &mut self.sender);
                } else {
                    self.sessions_to_reconcile.insert(queue);
                }
            } else if !is_here || is_deletion_stuck {
                self.sessions.close(key, ToProxy::Closed { leader, is_gone: false }, &mut self.sender);
            } else if !session.is_open && cluster.has_joined() && (leading.is_some() || !session.queue.is_relayed()) {
                let sequence = leading.and_then(|state| state.senders.get(&key.1));
                let sequence =
                    sequence.filter(|sequence| sequence.run == session.incarnation).copied().unwrap_or_default();
                session.is_open = true;
                session.last_refused = sequence.last_refused;
                self.sessions.send(key, ToProxy::Opened(sequence));
            }
        }
    }

    pub(super) fn serve(&mut self, key: SessionKey, number: u64, items: Vec<ToHost>, turn: &mut Turn<'_>) {
        let Some(session) = self.sessions.all.get(&key).filter(|session| session.number == number) else { return };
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
                ToHost::Barrier { .. } | ToHost::Call { .. } => {
                    self.sessions.run(turn);
                    self.after_commit(key, id, Deferred::Item(item), turn);
                }
                item => self.sessions.handle(key, item, turn),
            }
        }
        self.sessions.run(turn);
    }

    /// Does the work once everything that the queue has decided so far is committed.
    pub(super) fn after_commit(&mut self, key: SessionKey, session: u64, work: Deferred, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(&key.0) else { return self.resume(key, session, work, turn) };
        let index = replica.read_index(turn.context.store);
        let Some(state) = &mut replica.leader_state else { return };
        if state.deferred.is_empty() && index <= replica.group.applied() {
            self.resume(key, session, work, turn);
        } else {
            state.deferred.push_back(DeferredWork { index, key, session, work });
        }
    }

    pub(super) fn resume_deferred(&mut self, queue: u64, turn: &mut Turn<'_>) {
        while let Some(replica) = self.replicas.get_mut(&queue)
            && let Some(state) = &mut replica.leader_state
            && let Some(due) = state.deferred.pop_front_if(|next| next.index <= replica.group.applied())
        {
            self.resume(due.key, due.session, due.work, turn);
        }
        self.sessions.run(turn);
    }

    /// Turns the queue back into a follower if its replica has lost the leadership, or is transferring it.
    pub(super) fn stop_serving_if_deposed(&mut self, queue: u64, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(&queue) else { return };
        if replica.leader_state.is_none() || replica.is_serving() {
            return;
        }
        self.sessions.run(turn);
        if let Some(queue) = turn.table.stored(replica.address) {
            queue.recall_held(&mut turn.context);
        }
        let (address, leader) = (replica.address, replica.group.leader().map(|leader| leader.node()));
        replica.leader_state = None;
        turn.context.store.proposals.take(queue);
        turn.context.dead_letter_publisher.forget(address);
        turn.table.abort_delete(address, turn.context.catalog, turn.context.now);
        if let Some(queue) = turn.table.stored(address) {
            queue.follow();
        }
        turn.table.touch(address, turn.context.catalog, turn.context.now);
        for key in self.sessions.of_queue(queue) {
            self.sessions.close(key, ToProxy::Closed { leader, is_gone: false }, &mut self.sender);
        }
        self.sessions.clients.retain(|_, client| client.queue != address);
        self.sessions.run(turn);
    }

    fn resume(&mut self, key: SessionKey, session: u64, work: Deferred, turn: &mut Turn<'_>) {
        if self.sessions.get(key, session).is_none() {
            return;
        }
        match work {
            Deferred::Item(item) => self.sessions.handle(key, item, turn),
            Deferred::Answer(answer) => self.sessions.send(key, answer),
        }
    }

    /// Records the number of the proxy's last publish, in the same entry as the publishes themselves.
    fn record_sequence(&mut self, key: SessionKey, last: u64, turn: &mut Turn<'_>) {
        let (queue, node) = key;
        let (Some(replica), Some(session)) = (self.replicas.get_mut(&queue), self.sessions.all.get(&key)) else {
            return;
        };
        // A queue that is being deleted has dropped the publishes, and the deletion may still be aborted.
        if turn.table.is_dead(session.queue) {
            return;
        }
        let Some(state) = &mut replica.leader_state else { return };
        let sequence = LastSequence { run: session.incarnation, last, last_refused: session.last_refused };
        state.senders.insert(node, sequence);
        let store = &mut *turn.context.store;
        store.proposals.add(session.queue, &Operation::LastSequence(node, sequence));
        if store.proposals.size(queue) >= ENTRY_SIZE {
            replica.propose(store);
            self.to_poll.insert(queue);
        }
    }
}
