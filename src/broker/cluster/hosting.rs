//! Decides which ties this shard serves, and holds back what must wait for a commit.

use super::{
    Clustered, cluster_of,
    notes::{Note, ToHost, ToRelay},
    replica::Deferred,
    ties::TieKey,
};
use crate::{
    broker::turn::Turn,
    catalog::QuorumStatus,
    model::NodeId,
    store::{LastSequence, Operation},
};

/// From this size on, what a leader has decided becomes an entry without waiting for the end of the turn.
const ENTRY_SIZE: usize = 256 << 10;

impl Clustered {
    pub(super) fn open_tie(&mut self, node: NodeId, [queue, key, tie, run]: [u64; 4], turn: &mut Turn<'_>) {
        self.ties.cut((queue, node), turn);
        match cluster_of(turn.context.catalog).placement(queue) {
            Some(placement) => self.ties.add(node, placement.address, key, tie, run, turn),
            None => {
                let items = vec![ToRelay::Closed { leader: None, is_gone: true }];
                self.courier.send(node, key, Note::ToRelay { queue, tie, items });
            }
        }
        self.review_ties(queue, turn);
    }

    /// Opens the queue's ties that wait, or closes those that this node cannot serve.
    pub(super) fn review_ties(&mut self, queue: u64, turn: &mut Turn<'_>) {
        let (cluster, replica) = (cluster_of(turn.context.catalog), self.replicas.get(&queue));
        let (placement, own) = (cluster.placement(queue), cluster.own.node());
        let reign = replica.and_then(|replica| replica.reign.as_ref());
        let leader = replica.and_then(|replica| replica.group.leader()).map(|leader| leader.node());
        for key in self.ties.of_queue(queue) {
            let Some(tie) = self.ties.all.get_mut(&key) else { continue };
            let is_here = !tie.queue.is_relayed() || (replica.is_some() && leader.is_none_or(|leader| leader == own));
            // Its marks get no answer until the deletion is certain, which could now take for ever.
            let is_in_limbo = turn.table.quorum_status() == QuorumStatus::CutOff && turn.table.is_dead(tie.queue);
            if placement.is_none() {
                // The answer to a deletion comes once every node has seen it.
                match tie.asks_open {
                    0 => self.ties.close(key, ToRelay::Closed { leader, is_gone: true }, &mut self.courier),
                    _ => drop(self.ties_to_review.insert(queue)),
                }
            } else if !is_here || is_in_limbo {
                self.ties.close(key, ToRelay::Closed { leader, is_gone: false }, &mut self.courier);
            } else if !tie.is_open && cluster.has_joined() && (reign.is_some() || !tie.queue.is_relayed()) {
                let taken = reign.and_then(|reign| reign.senders.get(&key.1)).filter(|taken| taken.run == tie.run);
                let taken = taken.copied().unwrap_or_default();
                (tie.is_open, tie.last_refused) = (true, taken.last_refused);
                self.ties.tell(key, ToRelay::Opened(taken));
            }
        }
    }

    pub(super) fn serve(&mut self, key: TieKey, number: u64, items: Vec<ToHost>, turn: &mut Turn<'_>) {
        let Some(id) = self.ties.all.get(&key).filter(|tie| tie.number == number).map(|tie| tie.id) else { return };
        for item in items {
            match item {
                ToHost::Publish { first, ref messages, .. } => {
                    let last = first + messages.len() as u64 - 1;
                    self.ties.carry_out(key, item, turn);
                    self.ties.run(turn);
                    self.note_taken(key, last, turn);
                }
                // A question must see the publishes before it.
                ToHost::Mark { .. } | ToHost::Ask { .. } => {
                    self.ties.run(turn);
                    self.after_commit(key, id, Deferred::Item(item), turn);
                }
                item => self.ties.carry_out(key, item, turn),
            }
        }
        self.ties.run(turn);
    }

    pub(super) fn after_commit(&mut self, key: TieKey, id: u64, work: Deferred, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(&key.0) else { return self.resume(key, id, work, turn) };
        let horizon = replica.horizon(turn.context.store);
        match &mut replica.reign {
            Some(reign) if reign.deferred.is_empty() && horizon <= replica.group.applied() => {
                self.resume(key, id, work, turn)
            }
            Some(reign) => reign.deferred.push_back((horizon, key, id, work)),
            None => {}
        }
    }

    pub(super) fn resume_deferred(&mut self, queue: u64, turn: &mut Turn<'_>) {
        while let Some(replica) = self.replicas.get_mut(&queue)
            && let Some(reign) = &mut replica.reign
            && let Some((_, key, id, work)) = reign.deferred.pop_front_if(|it| it.0 <= replica.group.applied())
        {
            self.resume(key, id, work, turn);
        }
        self.ties.run(turn);
    }

    /// For a leader that is deposed or about to hand over.
    pub(super) fn end_reign(&mut self, queue: u64, turn: &mut Turn<'_>) {
        let Some(replica) = self.replicas.get_mut(&queue) else { return };
        if replica.reign.is_none() || replica.is_reigning() {
            return;
        }
        self.ties.run(turn);
        if let Some(queue) = turn.table.stored(replica.address) {
            queue.recall_held(&mut turn.context);
        }
        let (address, leader) = (replica.address, replica.group.leader().map(|leader| leader.node()));
        replica.reign = None;
        turn.context.store.proposals.take(queue);
        turn.context.dead_letter_publisher.forget(address);
        turn.table.abort_delete(address, turn.context.catalog, turn.context.now);
        turn.table.stored(address).into_iter().for_each(|queue| queue.follow());
        turn.table.touch(address, turn.context.catalog, turn.context.now);
        for key in self.ties.of_queue(queue) {
            self.ties.close(key, ToRelay::Closed { leader, is_gone: false }, &mut self.courier);
        }
        self.ties.guests.retain(|_, guest| guest.queue != address);
        self.ties.run(turn);
    }

    fn resume(&mut self, key: TieKey, id: u64, work: Deferred, turn: &mut Turn<'_>) {
        match work {
            _ if self.ties.get(key, id).is_none() => {}
            Deferred::Item(item) => self.ties.carry_out(key, item, turn),
            Deferred::Answer(answer) => self.ties.tell(key, answer),
        }
    }

    /// In the same entry as the publishes themselves.
    fn note_taken(&mut self, key: TieKey, last: u64, turn: &mut Turn<'_>) {
        let (Some(replica), Some(tie)) = (self.replicas.get_mut(&key.0), self.ties.all.get(&key)) else { return };
        // A queue that is being deleted has dropped them, and the deletion may yet come to nothing.
        let Some(reign) = replica.reign.as_mut().filter(|_| !turn.table.is_dead(tie.queue)) else { return };
        let (taken, store) =
            (LastSequence { run: tie.run, last, last_refused: tie.last_refused }, &mut *turn.context.store);
        reign.senders.insert(key.1, taken);
        store.proposals.add(tie.queue, &Operation::LastSequence(key.1, taken));
        if store.proposals.size(key.0) >= ENTRY_SIZE {
            replica.propose(store);
            self.to_tend.insert(key.0);
        }
    }
}
