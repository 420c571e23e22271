//! A shard's queues by address, from their first request until the catalog forgets them.

use std::{collections::hash_map, mem};

use crate::{
    catalog::Catalog,
    model::{IdMap, QueueAddress},
    queue::{Context, Queue},
    store::Store,
};

#[derive(Default)]
pub(super) struct Table {
    live: IdMap<QueueAddress, Box<Entry>>,
    /// Deleted here, but still in the catalog. A crash would bring them back, so they keep their messages.
    dead: IdMap<QueueAddress, Box<Entry>>,
    to_dispatch: Vec<QueueAddress>,
}

struct Entry {
    queue: Queue,
    in_to_dispatch: bool,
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
    pub(super) fn touch(&mut self, address: QueueAddress, catalog: &Catalog) -> Option<&mut Queue> {
        let entry = match self.live.entry(address) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let spec = catalog.queue(address).filter(|_| !self.dead.contains_key(&address))?;
                place.insert(Box::new(Entry { queue: Queue::new(address, spec.clone()), in_to_dispatch: false }))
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
            }
        }
    }

    pub(super) fn kill(&mut self, address: QueueAddress, context: &mut Context<'_>) {
        if let Some(mut entry) = self.live.remove(&address) {
            entry.queue.dismiss_clients(context);
            self.dead.insert(address, entry);
        }
    }

    pub(super) fn bury(&mut self, catalog: &Catalog, store: &mut Store) {
        if !self.dead.is_empty() {
            let forgotten = self.dead.extract_if(|address, _| catalog.queue(*address).is_none());
            forgotten.for_each(|(_, entry)| entry.queue.discard(store));
        }
    }
}
