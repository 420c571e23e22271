//! Moves a lane's pages between memory and segment files.

use std::{mem, time::Duration};

use super::{
    lane::Lane,
    page::{Page, Task},
};
use crate::{
    model::{QueueAddress, Timestamp},
    store::{Entry, Footprint, Job, SegmentId, SegmentSize, Store},
};

/// Deliveries younger than this will probably be acknowledged before a write would pay off.
const ACK_PATIENCE: Duration = Duration::from_secs(2);

/// A page that could leave memory.
pub struct Evictable {
    pub queue: QueueAddress,
    pub first: u64,
    pub size: usize,
    /// It is not needed soon, and is worth a file.
    pub is_cold: bool,
    /// It can go without a write.
    pub is_on_disk: bool,
}

impl Lane {
    /// `is_read` says that the front of the lane is in demand.
    pub(super) fn evictable(&self, is_read: bool, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let front = self.page_index(self.front_position());
        let in_demand = if is_read { front..front + 2 } else { 0..0 };
        let candidates = self.pages.iter().enumerate().filter(|(_, page)| page.size > 0 && !page.is_leaving());
        candidates.map(move |(index, page)| {
            let is_young =
                || page.entries().next().is_some_and(|(_, entry)| now.since(entry.enqueued_at) < ACK_PATIENCE);
            let is_worth_writing = || page.size >= store.limits.segment_min && !(index < front && is_young());
            let is_cold = !in_demand.contains(&index) && (page.segment.is_some() || is_worth_writing());
            Evictable {
                queue: self.queue,
                first: page.first,
                size: page.size,
                is_cold,
                is_on_disk: page.segment.is_some(),
            }
        })
    }

    pub(super) fn evict(&mut self, first: u64, store: &mut Store) {
        let queue = self.queue;
        let Some(page) = self.page_at(first) else { return };
        if page.segment.is_some() {
            return page.change_size(store, Page::evict);
        }
        page.write(queue, store);
        page.change_size(store, |page| page.task = Task::Write { evicts: true });
    }

    /// Has the page after the front loaded once half of the front's page is handed out.
    pub(super) fn read_ahead(&mut self, store: &mut Store) {
        let index = self.page_index(self.cursor);
        if self.pages.get(index).is_some_and(|page| self.cursor >= page.first + u64::from(page.span / 2))
            && store.has_room_to_read_ahead()
        {
            self.load(index + 1, store);
        }
    }

    /// Returns whether that brought the page into memory at once. Otherwise a report follows, if it was missing.
    pub(super) fn load(&mut self, index: usize, store: &mut Store) -> bool {
        let is_missing = |page: &&mut Page| page.slots().is_none() && page.task == Task::None;
        let Some(page) = self.pages.get_mut(index).filter(is_missing) else { return false };
        if let Some(entries) = page.entries_of_shared_body(store) {
            let first = page.first;
            self.loaded(first, Some(entries), store);
            return true;
        }
        page.task = Task::Load;
        store.load(self.queue, page.segment_id(self.queue), page.segment.map_or(0, |size| size.bytes as usize));
        false
    }

    pub(super) fn written(&mut self, first: u64, size: Option<SegmentSize>, store: &mut Store) {
        let Some(page) = self.page_at(first) else { return };
        let evicts = page.is_leaving();
        page.change_size(store, |page| (page.task, page.segment) = (Task::None, size));
        store.has_sparse_segments |= size.is_some_and(|size| page.live < size.messages);
        if evicts && size.is_some() {
            page.change_size(store, Page::evict);
        }
    }

    pub(super) fn loaded(&mut self, first: u64, entries: Option<Vec<(u64, Entry)>>, store: &mut Store) {
        let Some(page) = self.page_at(first) else { return };
        page.task = Task::None;
        if let Some(entries) = entries.map(|own| page.entries_of_shared_body(store).unwrap_or(own)) {
            page.change_size(store, |page| page.load(entries));
            self.recount_bytes(self.page_index(first));
        }
    }

    pub(super) fn shrunk(&mut self, first: u64, size: Option<SegmentSize>) {
        if let Some(page) = self.page_at(first) {
            page.segment = size.or(page.segment);
        }
    }

    /// Has those segments written again that were mostly settled at the last call too. One that is being
    /// drained is gone by then.
    pub(super) fn shrink_sparse_segments(&mut self, store: &mut Store) {
        for page in &mut self.pages {
            let is_worth_it = |size: SegmentSize| size.bytes >= store.limits.segment_min as u64;
            let is_sparse = page.segment.is_some_and(|size| page.live <= size.messages / 2 && is_worth_it(size));
            if is_sparse && mem::take(&mut page.was_sparse) {
                let (queue, id) = (self.queue, page.segment_id(self.queue));
                store.submit(Job::Shrink { queue, id, dead: page.dead().collect() });
                // So that it is not asked for again while the job waits.
                page.segment = page.segment.map(|size| SegmentSize { messages: page.live, ..size });
            } else {
                page.was_sparse = is_sparse;
                store.has_sparse_segments |= is_sparse;
            }
        }
    }

    pub(super) fn discard(&mut self, store: &mut Store) {
        for mut page in self.pages.drain(..) {
            page.change_size(store, |page| page.size = 0);
            page.discard(self.queue, store);
        }
    }

    fn page_at(&mut self, first: u64) -> Option<&mut Page> {
        let index = self.page_index(first);
        self.pages.get_mut(index).filter(|page| page.first == first)
    }
}

impl Page {
    /// Keeps the shard's account of memory right through a change.
    #[inline]
    pub(super) fn change_size(&mut self, store: &mut Store, change: impl FnOnce(&mut Self)) {
        let before = self.footprint();
        change(self);
        let (before, after) = match self.shared_body {
            None => (before, self.footprint()),
            Some(shared_body) => {
                store.shared_bodies.account(shared_body, self.entries().next().map(|it| it.1), before, self.footprint())
            }
        };
        store.resident = store.resident + after.resident - before.resident;
        store.evicting = store.evicting + after.evicting - before.evicting;
    }

    #[inline]
    fn footprint(&self) -> Footprint {
        Footprint { resident: self.size, evicting: if self.is_leaving() { self.size } else { 0 } }
    }

    /// Its message, if another queue has that in memory.
    fn entries_of_shared_body(&self, store: &Store) -> Option<Vec<(u64, Entry)>> {
        Some(vec![(self.first, store.shared_bodies.entry(self.shared_body?)?.clone())])
    }

    pub(super) fn write(&mut self, queue: QueueAddress, store: &mut Store) {
        if self.task == Task::None {
            self.task = Task::Write { evicts: false };
            let entries = self.entries().map(|(position, entry)| (position, entry.clone())).collect();
            let id = self.segment_id(queue);
            let shared_body = self.shared_body.map(|shared_body| store.shared_bodies.file(shared_body, id));
            store.submit(Job::Write { queue, id, span: self.span, entries, shared_body });
        }
    }

    /// For a page with nothing left in it. Jobs run in order, so the removal follows any write.
    pub(super) fn discard(self, queue: QueueAddress, store: &mut Store) {
        if self.segment.is_some() || self.task != Task::None {
            store.submit(Job::Remove(self.segment_id(queue)));
        }
    }

    fn is_leaving(&self) -> bool {
        self.task == Task::Write { evicts: true }
    }

    fn segment_id(&self, queue: QueueAddress) -> SegmentId {
        SegmentId { queue: queue.id(), first: self.first, durable: self.is_durable }
    }
}
