//! A shard's queues by address, from their first request until the catalog forgets them.

use std::{
    collections::{BTreeSet, hash_map},
    mem,
    time::Duration,
};

use super::{deadlines::Deadlines, drops_in_doubt::DropsInDoubt};
use crate::{
    audit::{Actor, AuditEvent},
    catalog::{Catalog, Command, QueueEntry, QuorumStatus},
    mail::{ConfirmTo, Reply},
    model::{ChannelAddress, IdMap, QueueAddress, Timestamp},
    queue::{Context, DropReason, Queue, Role},
    store::{Operation, Store},
};

/// Expiring this many messages takes well under a millisecond.
pub(super) const BUDGET: usize = 1024;
/// Looking at a due queue takes this much of the budget, where an expiry takes one.
const COST_PER_QUEUE: usize = 16;
/// A deleted queue in a cluster waits this long for its dead letters' targets, which may be down.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(15);
/// While disk space is low it waits only this long, since the deletion may be what frees the space.
const DRAIN_TIME_ON_LOW_DISK: Duration = Duration::from_secs(2);
/// In a cluster, `x-expires` spares a new queue for this long. A declaration waits for every node and then asks the
/// queue for its counts, and it starts again if the queue has gone by then.
const DECLARATION_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct QueueTable {
    quorum_status: QuorumStatus,
    live: IdMap<QueueAddress, Box<Entry>>,
    /// These queues are deleted here, but still in the catalog. A crash would bring them back, so they keep their
    /// messages.
    dead: IdMap<QueueAddress, Box<Entry>>,
    pub(super) drops_in_doubt: DropsInDoubt,
    to_reconfigure: Vec<QueueAddress>,
    to_dispatch: Vec<QueueAddress>,
    deadlines: Deadlines<QueueAddress>,
}

// The queue comes last, because its first fields are the ones that each message touches.
#[repr(C, align(64))]
struct Entry {
    in_to_dispatch: bool,
    rules_revision: u64,
    scheduled: Option<Timestamp>,
    /// A dead queue has one until its dead letters are out.
    deleting: Option<Box<Deleting>>,
    queue: Queue,
}

struct Deleting {
    /// These channels get their replies once the catalog shows the queue gone.
    waiting: Vec<(ChannelAddress, Reply)>,
    until: Option<Timestamp>,
    stage: DeleteStage,
}

/// A deletion goes to the catalog only once the queue's own log has it. A leader that has been replaced may not know it
/// yet, and may see a queue as empty or unused while others are using it.
#[derive(PartialEq)]
enum DeleteStage {
    Unproposed,
    Proposed,
    Committed,
}

impl Entry {
    /// Tells the catalog of a dead queue once its dead letters are out. Returns when to call it again.
    fn finish_deleting(&mut self, address: QueueAddress, context: &mut Context<'_>) -> Option<Timestamp> {
        let was_held = self.queue.is_used_by_backup();
        let is_drained = self.queue.drain_dead_letters(context);
        let deleting = self.deleting.as_mut()?;
        if !context.dead_letter_publisher.has_lease() {
            // The time is for targets that are down, and no dead letter has been offered to them yet.
            deleting.until = Some(context.now + DRAIN_TIME_MAX);
        } else if was_held {
            deleting.until = deleting.until.map(|_| context.now + DRAIN_TIME_MAX);
        } else if context.store.space.is_low {
            let until = context.now + DRAIN_TIME_ON_LOW_DISK;
            deleting.until = Some(deleting.until.map_or(until, |earlier| earlier.min(until)));
        }
        if !is_drained && deleting.until.is_none_or(|until| until > context.now) {
            return self.queue.resume_at().into_iter().chain(deleting.until).min();
        }
        if deleting.stage == DeleteStage::Committed || context.catalog.queue(address).is_none() {
            let (address, waiting) = (self.queue.address(), self.deleting.take()?.waiting);
            self.queue.abandon_dead_letters(context);
            // A client's request may be abandoned, so the shard also asks for the deletion itself.
            if waiting.is_empty() || address.is_replicated() {
                context.outbox.change_catalog(Command::DeleteQueue(address), None);
            }
            for then in waiting {
                context.outbox.change_catalog(Command::DeleteQueue(address), Some(then));
            }
        } else if deleting.stage == DeleteStage::Unproposed {
            deleting.stage = DeleteStage::Proposed;
            context.store.proposals.add(address, &Operation::Delete);
        }
        None
    }
}

impl QueueTable {
    pub(super) fn quorum_status(&self) -> QuorumStatus {
        self.quorum_status
    }

    pub(super) fn set_quorum_status(&mut self, quorum_status: QuorumStatus, catalog: &Catalog, now: Timestamp) {
        let earlier = mem::replace(&mut self.quorum_status, quorum_status);
        if earlier != QuorumStatus::InQuorum && quorum_status == QuorumStatus::InQuorum {
            // The rules may have changed, and clients could not have used the queues.
            for address in self.live.keys().copied().collect::<BTreeSet<_>>() {
                if let Some(queue) = self.get_and_mark_dirty(address, catalog, now) {
                    queue.note_use(now);
                }
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.live.len() + self.dead.len()
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = QueueAddress> {
        self.live.keys().chain(self.dead.keys()).copied()
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.live.values().chain(self.dead.values()).map(|entry| &entry.queue)
    }

    pub(super) fn queues_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.live.values_mut().chain(self.dead.values_mut()).map(|entry| &mut entry.queue)
    }

    pub(super) fn live(&self, address: QueueAddress) -> Option<&Queue> {
        self.live.get(&address).map(|entry| &entry.queue)
    }

    pub(super) fn is_dead(&self, address: QueueAddress) -> bool {
        self.dead.contains_key(&address)
    }

    /// Returns whether the queue is dead, and the catalog has not been told yet.
    pub(super) fn is_deleting(&self, address: QueueAddress) -> bool {
        self.dead.get(&address).is_some_and(|entry| entry.deleting.is_some())
    }

    /// Returns a queue, dead or alive, for work on its storage.
    pub(super) fn stored(&mut self, address: QueueAddress) -> Option<&mut Queue> {
        self.live.get_mut(&address).or_else(|| self.dead.get_mut(&address)).map(|entry| &mut entry.queue)
    }

    /// Returns a live queue to change. It will dispatch at the end of the batch.
    ///
    /// A queue comes into being here, on its first request. Whoever sent that found it in a catalog no newer
    /// than this one, so no request can overtake the queue's creation.
    #[inline]
    pub(super) fn get_and_mark_dirty(
        &mut self,
        address: QueueAddress,
        catalog: &Catalog,
        now: Timestamp,
    ) -> Option<&mut Queue> {
        let entry = match self.live.entry(address) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(_) if self.dead.contains_key(&address) => {
                self.to_dispatch.push(address);
                return None;
            }
            // A late report or receipt must not bring back a replica that has been discarded.
            hash_map::Entry::Vacant(_) if !catalog.may_store(address) => return None,
            hash_map::Entry::Vacant(place) => place.insert(Box::new(Entry {
                queue: new_queue(catalog.queue(address)?, catalog, now),
                in_to_dispatch: false,
                rules_revision: catalog.rules_revision,
                scheduled: None,
                deleting: None,
            })),
        };
        if entry.rules_revision != catalog.rules_revision {
            entry.rules_revision = catalog.rules_revision;
            if let Some(queue) = catalog.queue(address) {
                entry.queue.configure(&queue.rules.settings, now);
            }
        }
        if !entry.in_to_dispatch {
            entry.in_to_dispatch = true;
            self.to_dispatch.push(address);
        }
        Some(&mut entry.queue)
    }

    /// A publish for a deleted queue is dropped. Until the catalog has the deletion, it is not certain.
    #[cold]
    pub(super) fn turn_away(&mut self, address: QueueAddress, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        if context.catalog.queue(address).is_some()
            && let ConfirmTo::Confirmed(channel, number) | ConfirmTo::Moved(channel, number) = confirm_to
        {
            let is_in_quorum = self.quorum_status == QuorumStatus::InQuorum;
            // A replicated queue's own log orders its deletion with the confirms.
            let may_come_back = address.is_durable() && !address.is_replicated();
            // A channel's refusals must stay in order.
            if may_come_back && (is_in_quorum || self.drops_in_doubt.concerns(channel)) {
                self.drops_in_doubt.add(address, channel, number);
            } else if !is_in_quorum {
                context.outbox.refuse(confirm_to);
            }
        }
        if !matches!(confirm_to, ConfirmTo::Moved(..)) {
            context.count_drops(address, DropReason::QueueDeleted, 1);
        }
    }

    pub(super) fn dispatch(&mut self, context: &mut Context<'_>) {
        if self.quorum_status == QuorumStatus::Joining {
            // Old rules could drop messages that the present ones keep.
            return;
        }
        for address in self.to_dispatch.drain(..) {
            if let Some(entry) = self.live.get_mut(&address) {
                entry.in_to_dispatch = false;
                entry.queue.dispatch(context);
                self.deadlines.schedule(address, &mut entry.scheduled, entry.queue.deadline());
            } else if let Some(entry) = self.dead.get_mut(&address) {
                let due = entry.finish_deleting(address, context);
                self.deadlines.schedule(address, &mut entry.scheduled, due);
            }
        }
        context.dead_letter_publisher.seal(context.outbox);
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.to_reconfigure.is_empty() { self.deadlines.earliest() } else { Some(Timestamp::default()) }
    }

    /// One policy may concern every queue, so they are looked at a few in each turn.
    pub(super) fn reconfigure_soon(&mut self, address: QueueAddress) {
        self.to_reconfigure.push(address);
    }

    fn reconfigure(&mut self, address: QueueAddress, context: &mut Context<'_>) {
        match context.catalog.queue(address) {
            None => self.delete(address, None, context),
            Some(queue) if queue.rules.settings.expires.is_none() && !self.live.contains_key(&address) => {}
            Some(_) => {
                self.get_and_mark_dirty(address, context.catalog, context.now);
            }
        }
        self.dispatch(context);
    }

    /// Serves the queues that are due, longest due first, until the budget is spent.
    pub(super) fn tick(&mut self, context: &mut Context<'_>) {
        while context.budget >= BUDGET / 2
            && let Some(address) = self.to_reconfigure.pop()
        {
            context.budget -= COST_PER_QUEUE / 4;
            self.reconfigure(address, context);
        }
        while context.budget >= COST_PER_QUEUE
            && let Some(address) = self.deadlines.take_due(context.now)
        {
            context.budget -= COST_PER_QUEUE;
            let Some(entry) = self.live.get_mut(&address).or_else(|| self.dead.get_mut(&address)) else { continue };
            entry.scheduled = None;
            // This comes first, so that the messages that have expired by now are dead-lettered, not deleted.
            self.get_and_mark_dirty(address, context.catalog, context.now);
            self.dispatch(context);
            if let Some(entry) = self.live.get_mut(&address).filter(|it| it.queue.unused_at() <= context.now) {
                let may_delete =
                    context.dead_letter_publisher.has_lease() && entry.queue.dead_letters_awaiting_disk(context) == 0;
                match self.quorum_status {
                    QuorumStatus::InQuorum if may_delete => self.delete_unused(address, "x-expires", None, context),
                    _ => entry.queue.note_use(context.now),
                }
                self.dispatch(context);
            }
        }
    }

    /// The queue dies at once, and the reply is sent once its dead letters are out and the catalog shows it gone.
    /// That holds too if it is dead already, since a crash could still bring it back.
    pub(super) fn delete(
        &mut self,
        address: QueueAddress,
        then: Option<(ChannelAddress, Reply)>,
        context: &mut Context<'_>,
    ) {
        if let Some(mut entry) = self.live.remove(&address) {
            entry.queue.dismiss_clients(context);
            self.deadlines.cancel(address, entry.scheduled.take());
            let until = context.catalog.cluster.is_some().then(|| context.now + DRAIN_TIME_MAX);
            // The caller's address may be from before a conversion.
            let stage =
                if entry.queue.address().is_replicated() { DeleteStage::Unproposed } else { DeleteStage::Committed };
            entry.deleting = Some(Box::new(Deleting { waiting: Vec::from_iter(then), until, stage }));
            self.dead.insert(address, entry);
            self.to_dispatch.push(address);
        } else if let Some(deleting) = self.dead.get_mut(&address).and_then(|entry| entry.deleting.as_mut()) {
            deleting.waiting.extend(then);
            self.to_dispatch.push(address);
        } else if then.is_some() {
            context.outbox.change_catalog(Command::DeleteQueue(address), then);
        }
    }

    /// Deletes a queue that no client has asked to delete. `reason` names the setting that has caused that.
    pub(super) fn delete_unused(
        &mut self,
        address: QueueAddress,
        reason: &str,
        then: Option<(ChannelAddress, Reply)>,
        context: &mut Context<'_>,
    ) {
        let event =
            context.catalog.queue(address).and_then(|it| AuditEvent::queue_deleted(&it.spec, &Actor::default()));
        context.outbox.audit_all(event.map(|event| event.text("reason", reason)));
        self.delete(address, then, context);
    }

    pub(super) fn dead(&self) -> impl Iterator<Item = QueueAddress> {
        self.dead.keys().copied()
    }

    /// The leader calls this once the queue's log has its deletion, which an earlier leader may have proposed.
    pub(super) fn confirm_deletion(&mut self, address: QueueAddress, context: &mut Context<'_>) {
        self.delete(address, None, context);
        if let Some(deleting) = self.dead.get_mut(&address).and_then(|entry| entry.deleting.as_mut()) {
            deleting.stage = DeleteStage::Committed;
        }
    }

    /// Revives a replicated queue that has lost the leadership. Its log tells the next leader whether it is deleted.
    pub(super) fn abort_delete(&mut self, address: QueueAddress, catalog: &Catalog, now: Timestamp) {
        if let Some(queue) = catalog.queue(address)
            && let Some(mut entry) = self.dead.remove(&address)
        {
            entry.queue.configure(&queue.rules.settings, now);
            entry.deleting = None;
            entry.in_to_dispatch = false;
            self.live.insert(address, entry);
        }
    }

    /// Frees this node's replica of a queue that lives on elsewhere.
    pub(super) fn discard(&mut self, address: QueueAddress, store: &mut Store) {
        if let Some(entry) = self.live.remove(&address).or_else(|| self.dead.remove(&address)) {
            self.deadlines.cancel(address, entry.scheduled);
            entry.queue.discard(store);
            store.loads.forget(address);
        }
    }

    /// Returns whether any durable queue went.
    pub(super) fn reap(&mut self, catalog: &Catalog, store: &mut Store) -> bool {
        let mut was_any_durable = false;
        if !self.dead.is_empty() {
            let forgotten =
                self.dead.extract_if(|address, entry| entry.deleting.is_none() && catalog.queue(*address).is_none());
            for (address, entry) in forgotten {
                was_any_durable |= address.is_durable();
                entry.queue.discard(store);
            }
        }
        was_any_durable
    }
}

/// A replica follows until its Raft group elects it.
fn new_queue(entry: &QueueEntry, catalog: &Catalog, now: Timestamp) -> Queue {
    let role = if entry.address.is_replicated() { Role::Follower } else { Role::Local };
    let mut queue = Queue::new(entry, role, now);
    if catalog.cluster.is_some() {
        queue.keep_until(now + DECLARATION_TIME);
    }
    queue
}
