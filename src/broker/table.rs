//! A shard's queues by address, from their first request until the catalog forgets them.

use std::{collections::hash_map, mem};

use super::deadlines::Deadlines;
use crate::{
    catalog::{Catalog, Command},
    mail::Reply,
    model::{ChannelAddress, IdMap, QueueAddress, Timestamp},
    queue::{Context, Queue},
    store::Store,
};

/// What looking at a due queue takes of the budget, where an expiry takes one.
const COST_PER_QUEUE: usize = 16;

#[derive(Default)]
pub(super) struct Table {
    live: IdMap<QueueAddress, Box<Entry>>,
    /// Deleted here, but still in the catalog. A crash would bring them back, so they keep their messages.
    dead: IdMap<QueueAddress, Box<Entry>>,
    to_dispatch: Vec<QueueAddress>,
    deadlines: Deadlines<QueueAddress>,
}

struct Entry {
    queue: Queue,
    in_to_dispatch: bool,
    scheduled: Option<Timestamp>,
}

impl Table {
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
            hash_map::Entry::Vacant(place) => {
                let spec = catalog.queue(address).filter(|_| !self.dead.contains_key(&address))?;
                place.insert(Box::new(Entry {
                    queue: Queue::new(address, spec.clone(), now),
                    in_to_dispatch: false,
                    scheduled: None,
                }))
            }
        };
        if !mem::replace(&mut entry.in_to_dispatch, true) {
            self.to_dispatch.push(address);
        }
        Some(&mut entry.queue)
    }

    pub(super) fn dispatch(&mut self, context: &mut Context<'_>) {
        for address in self.to_dispatch.drain(..) {
            if let Some(entry) = self.live.get_mut(&address) {
                entry.in_to_dispatch = false;
                entry.queue.dispatch(context);
                self.deadlines.schedule(address, &mut entry.scheduled, entry.queue.deadline());
            }
        }
        context.post.seal(context.outbox);
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.deadlines.earliest()
    }

    /// Serves the queues that are due, longest due first, until the budget is spent.
    pub(super) fn tick(&mut self, context: &mut Context<'_>) {
        while context.budget >= COST_PER_QUEUE
            && let Some(address) = self.deadlines.take_due(context.now)
        {
            context.budget -= COST_PER_QUEUE;
            let Some(entry) = self.live.get_mut(&address) else { continue };
            entry.scheduled = None;
            if entry.queue.unused_at() <= context.now {
                self.delete(address, None, context);
            } else {
                self.to_dispatch.push(address);
                self.dispatch(context);
            }
        }
    }

    /// The queue dies at once, and the reply is sent once the catalog shows it.
    pub(super) fn delete(
        &mut self,
        address: QueueAddress,
        then: Option<(ChannelAddress, Reply)>,
        context: &mut Context<'_>,
    ) {
        if let Some(mut entry) = self.live.remove(&address) {
            entry.queue.dismiss_clients(context);
            self.deadlines.cancel(address, entry.scheduled);
            self.dead.insert(address, entry);
        }
        context.outbox.change_catalog(Command::DeleteQueue(address), then);
    }

    pub(super) fn bury(&mut self, catalog: &Catalog, store: &mut Store) {
        if !self.dead.is_empty() {
            let forgotten = self.dead.extract_if(|address, _| catalog.queue(*address).is_none());
            forgotten.for_each(|(_, entry)| entry.queue.discard(store));
        }
    }
}
