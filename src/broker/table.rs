//! A shard's queues by address, from their first request until the catalog forgets them.

use std::{
    collections::{BTreeSet, hash_map},
    mem,
    time::Duration,
};

use super::{deadlines::Deadlines, queues::BUDGET};
use crate::{
    catalog::{Catalog, Command, Contact},
    mail::{Origin, Reply},
    model::{ChannelAddress, IdMap, Message, QueueAddress, Timestamp},
    queue::{Context, DropReason, Queue},
    store::{Operation, Store},
};

/// What looking at a due queue takes of the budget, where an expiry takes one.
const COST_PER_QUEUE: usize = 16;
/// How long a deleted queue in a cluster waits for its dead letters' targets, which may be down.
const FAREWELL_TIME_MAX: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Table {
    contact: Contact,
    live: IdMap<QueueAddress, Box<Entry>>,
    /// Deleted here, but still in the catalog. A crash would bring them back, so they keep their messages.
    dead: IdMap<QueueAddress, Box<Entry>>,
    to_review: Vec<QueueAddress>,
    to_dispatch: Vec<QueueAddress>,
    deadlines: Deadlines<QueueAddress>,
}

struct Entry {
    queue: Queue,
    in_to_dispatch: bool,
    rules_revision: u64,
    scheduled: Option<Timestamp>,
    /// A dead queue has one until its dead letters are out.
    farewell: Option<Box<Farewell>>,
}

struct Farewell {
    /// Who waits for the catalog to show the queue gone.
    waiting: Vec<(ChannelAddress, Reply)>,
    until: Option<Timestamp>,
    consent: Consent,
}

/// Whether a deletion may go to the catalog. A leader that has been replaced may not know it yet, and sees a queue as
/// empty or unused that others are using. So its deletion counts only once the queue's own log has it.
#[derive(PartialEq)]
enum Consent {
    Needed,
    Proposed,
    Given,
}

impl Entry {
    /// Tells the catalog of a dead queue once its dead letters are out. Gives when to call it again.
    fn take_leave(&mut self, address: QueueAddress, context: &mut Context<'_>) -> Option<Timestamp> {
        let is_wound_up = self.queue.wind_up(context);
        let farewell = self.farewell.as_mut()?;
        if !context.post.has_lease() {
            // The time is for targets that are down, and no dead letter has been offered to them yet.
            farewell.until = Some(context.now + FAREWELL_TIME_MAX);
        }
        if !is_wound_up && farewell.until.is_none_or(|until| until > context.now) {
            return self.queue.resume_at().into_iter().chain(farewell.until).min();
        }
        if farewell.consent == Consent::Given || context.catalog.queue(address).is_none() {
            let waiting = self.farewell.take()?.waiting;
            // A client's request can be given up, and the deletion must not be.
            let own = (waiting.is_empty() || address.is_replicated()).then_some(None);
            for then in own.into_iter().chain(waiting.into_iter().map(Some)) {
                context.outbox.change_catalog(Command::DeleteQueue(address), then);
            }
        } else if mem::replace(&mut farewell.consent, Consent::Proposed) == Consent::Needed {
            context.store.proposals.add(address, &Operation::Delete);
        }
        None
    }
}

impl Table {
    pub(super) fn contact(&self) -> Contact {
        self.contact
    }

    pub(super) fn set_contact(&mut self, contact: Contact, catalog: &Catalog, now: Timestamp) {
        if mem::replace(&mut self.contact, contact) != Contact::InTouch && contact == Contact::InTouch {
            // The rules may have changed, and clients could not have used the queues.
            for address in self.live.keys().copied().collect::<BTreeSet<_>>() {
                self.touch(address, catalog, now).into_iter().for_each(|queue| queue.note_use(now));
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

    /// Whether it is dead, and the catalog has not been told yet.
    pub(super) fn is_winding_up(&self, address: QueueAddress) -> bool {
        self.dead.get(&address).is_some_and(|entry| entry.farewell.is_some())
    }

    /// A queue, dead or alive, for work on its storage.
    pub(super) fn stored(&mut self, address: QueueAddress) -> Option<&mut Queue> {
        self.live.get_mut(&address).or_else(|| self.dead.get_mut(&address)).map(|entry| &mut entry.queue)
    }

    /// Gives a live queue to change. It will dispatch at the end of the batch.
    ///
    /// A queue comes into being here, on its first request. Whoever sent that found it in a catalog no newer
    /// than this one, so no request can overtake the queue's creation.
    #[inline]
    pub(super) fn touch(&mut self, address: QueueAddress, catalog: &Catalog, now: Timestamp) -> Option<&mut Queue> {
        let entry = match self.live.entry(address) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(_) if self.dead.contains_key(&address) => {
                self.to_dispatch.push(address);
                return None;
            }
            hash_map::Entry::Vacant(place) => place.insert(Box::new(Entry {
                queue: Queue::new(catalog.queue(address)?, now),
                in_to_dispatch: false,
                rules_revision: catalog.rules_revision,
                scheduled: None,
                farewell: None,
            })),
        };
        if entry.rules_revision != catalog.rules_revision {
            entry.rules_revision = catalog.rules_revision;
            catalog.queue(address).into_iter().for_each(|it| entry.queue.configure(&it.rules.settings, now));
        }
        if !mem::replace(&mut entry.in_to_dispatch, true) {
            self.to_dispatch.push(address);
        }
        Some(&mut entry.queue)
    }

    /// The same as a `touch` and an enqueue, and quicker for all of a batch's messages but the first.
    #[inline(always)]
    pub(super) fn enqueue(
        &mut self,
        address: QueueAddress,
        message: Message,
        origin: Origin,
        context: &mut Context<'_>,
    ) {
        let queue = match self.live.get_mut(&address) {
            Some(entry) if entry.in_to_dispatch => Some(&mut entry.queue),
            _ => self.touch(address, context.catalog, context.now),
        };
        match queue {
            Some(queue) => queue.enqueue(message, origin, context),
            None => self.turn_away(address, origin, context),
        }
    }

    /// A publish for a deleted queue is dropped. While the catalog cannot take the deletion, it is not certain.
    #[cold]
    pub(super) fn turn_away(&self, address: QueueAddress, origin: Origin, context: &mut Context<'_>) {
        if self.contact != Contact::InTouch && context.catalog.queue(address).is_some() {
            context.outbox.refuse(origin);
        }
        if !matches!(origin, Origin::Moved(..)) {
            context.count_drops(address, DropReason::QueueDeleted, 1);
        }
    }

    pub(super) fn dispatch(&mut self, context: &mut Context<'_>) {
        if self.contact == Contact::Joining {
            // Old rules could drop messages that the present ones keep.
            return;
        }
        for address in self.to_dispatch.drain(..) {
            if let Some(entry) = self.live.get_mut(&address) {
                entry.in_to_dispatch = false;
                entry.queue.dispatch(context);
                self.deadlines.schedule(address, &mut entry.scheduled, entry.queue.deadline());
            } else if let Some(entry) = self.dead.get_mut(&address) {
                let due = entry.take_leave(address, context);
                self.deadlines.schedule(address, &mut entry.scheduled, due);
            }
        }
        context.post.seal(context.outbox);
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        if self.to_review.is_empty() { self.deadlines.earliest() } else { Some(Timestamp::default()) }
    }

    /// One policy may concern every queue, so they are looked at a few in each turn.
    pub(super) fn review_soon(&mut self, address: QueueAddress) {
        self.to_review.push(address);
    }

    fn review(&mut self, address: QueueAddress, context: &mut Context<'_>) {
        match context.catalog.queue(address) {
            None => self.delete(address, None, context),
            Some(queue) if queue.rules.settings.expires.is_none() && !self.live.contains_key(&address) => {}
            Some(_) => drop(self.touch(address, context.catalog, context.now)),
        }
        self.dispatch(context);
    }

    /// Serves the queues that are due, longest due first, until the budget is spent.
    pub(super) fn tick(&mut self, context: &mut Context<'_>) {
        while context.budget >= BUDGET / 2
            && let Some(address) = self.to_review.pop()
        {
            context.budget -= COST_PER_QUEUE / 4;
            self.review(address, context);
        }
        while context.budget >= COST_PER_QUEUE
            && let Some(address) = self.deadlines.take_due(context.now)
        {
            context.budget -= COST_PER_QUEUE;
            let Some(entry) = self.live.get_mut(&address).or_else(|| self.dead.get_mut(&address)) else { continue };
            entry.scheduled = None;
            // First, so that what has expired by now is dead-lettered and not deleted with the queue.
            self.touch(address, context.catalog, context.now);
            self.dispatch(context);
            if let Some(entry) = self.live.get_mut(&address).filter(|it| it.queue.unused_at() <= context.now) {
                match self.contact {
                    Contact::InTouch if context.post.has_lease() => self.delete(address, None, context),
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
            let until = context.catalog.cluster.is_some().then(|| context.now + FAREWELL_TIME_MAX);
            let consent = if address.is_replicated() { Consent::Needed } else { Consent::Given };
            entry.farewell = Some(Box::new(Farewell { waiting: Vec::from_iter(then), until, consent }));
            self.dead.insert(address, entry);
            self.to_dispatch.push(address);
        } else if let Some(farewell) = self.dead.get_mut(&address).and_then(|entry| entry.farewell.as_mut()) {
            farewell.waiting.extend(then);
            self.to_dispatch.push(address);
        } else if then.is_some() {
            context.outbox.change_catalog(Command::DeleteQueue(address), then);
        }
    }

    pub(super) fn dead(&self) -> impl Iterator<Item = QueueAddress> {
        self.dead.keys().copied()
    }

    /// For the leader of a queue whose log has its deletion, which an earlier leader may have proposed.
    pub(super) fn confirm_deletion(&mut self, address: QueueAddress, context: &mut Context<'_>) {
        self.delete(address, None, context);
        if let Some(farewell) = self.dead.get_mut(&address).and_then(|entry| entry.farewell.as_mut()) {
            farewell.consent = Consent::Given;
        }
    }

    /// For a replicated queue that has lost the lead. Its log tells the next leader whether it is deleted.
    pub(super) fn revive(&mut self, address: QueueAddress, catalog: &Catalog, now: Timestamp) {
        if let Some(queue) = catalog.queue(address)
            && let Some(mut entry) = self.dead.remove(&address)
        {
            entry.queue.configure(&queue.rules.settings, now);
            (entry.farewell, entry.in_to_dispatch) = (None, false);
            self.live.insert(address, entry);
        }
    }

    /// Returns whether any durable queue went.
    pub(super) fn bury(&mut self, catalog: &Catalog, store: &mut Store) -> bool {
        let mut was_any_durable = false;
        if !self.dead.is_empty() {
            let forgotten =
                self.dead.extract_if(|address, entry| entry.farewell.is_none() && catalog.queue(*address).is_none());
            for (address, entry) in forgotten {
                was_any_durable |= address.is_durable();
                entry.queue.discard(store);
            }
        }
        was_any_durable
    }
}
