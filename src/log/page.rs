//! Up to a few thousand neighbouring positions of a log. They move to disk together, as one segment.

use std::{mem, ops::Range};

use super::{
    slot::EntryView,
    slots::{SizeHint, Slots, memory_of},
};
use crate::{
    model::{PackedRun, QueueAddress, Timestamp},
    store::{
        Bookmark, ENQUEUED_OVERHEAD, Entry, Footprint, Job, Loaded, NewSegment, SPAN_MAX, SegmentId, SegmentSize,
        SegmentSummary, SharedBodyId, Store, Wanted,
    },
};

/// A reader needs the bookmarks of its last two loads: one that it is using, and one that was read ahead.
const BOOKMARKS_MAX: usize = 4;
/// A checkpoint journals a page's old messages again if they are less than this many small segments.
const COPIED_SEGMENTS_MAX: usize = 8;

pub(super) struct Page {
    first: u64,
    slots: Slots,
    /// Some of its messages must survive a restart.
    is_durable: bool,
    /// This and the next field describe the segment from when its write begins.
    folder: Folder,
    has_transient_in_segment: bool,
    segment: Option<Segment>,
    task: Task,
    /// It has just one message, which other queues have too.
    shared_body: Option<SharedBodyId>,
    bookmarks: Box<[Bookmark]>,
}

/// How much a load reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// It takes a share of the free memory.
    Share {
        size_max: usize,
    },
    Page,
}

/// Where a page's segment is. Only a conversion makes a page durable whose segment is not.
#[derive(Clone, Copy, PartialEq)]
enum Folder {
    Durable,
    Spill,
    /// The segment is in the spill folder, and a durable copy may exist too.
    LeavingSpill,
}

/// What a page knows of its copy on disk.
struct Segment {
    size: SegmentSize,
    sparseness: Sparseness,
}

#[derive(Clone, Copy, PartialEq)]
enum Sparseness {
    Dense,
    /// The segment was mostly settled at the last check. A page that is being drained is gone by the next check.
    Seen,
    Rewriting,
}

/// What the page waits for from the disk.
#[derive(Clone, Copy, PartialEq)]
enum Task {
    None,
    /// If `evicts`, the page leaves memory once it is written.
    Write {
        evicts: bool,
    },
    Load,
    Persist,
}

impl Page {
    pub(super) fn new(first: u64, hint: SizeHint) -> Self {
        Self::with_slots(first, Slots::new(hint))
    }

    pub(super) fn with_shared_body(
        id: SharedBodyId,
        position: u64,
        entry: Entry,
        is_durable: bool,
        store: &mut Store,
    ) -> Self {
        let mut page = Self { shared_body: Some(id), is_durable, ..Self::new(position, SizeHint::default()) };
        page.account_for(store, |page| _ = page.slots.push(0, entry));
        page
    }

    /// It has the segment's persistent messages that are not settled.
    pub(super) fn recovered(summary: SegmentSummary, store: &mut Store) -> Self {
        let SegmentSummary { id, span, size, persistent, body_size, shared_body, holes, live } = summary;
        let body_size = body_size * u64::from(live) / u64::from(persistent.max(1));
        Self {
            is_durable: true,
            segment: Some(Segment::new(size)),
            shared_body: shared_body.map(|stored| store.shared_bodies.recovered(stored)),
            ..Self::with_slots(id.first, Slots::on_disk(span, live, holes, body_size, live < persistent))
        }
    }

    fn with_slots(first: u64, slots: Slots) -> Self {
        Self {
            first,
            slots,
            is_durable: false,
            folder: Folder::Durable,
            has_transient_in_segment: false,
            segment: None,
            task: Task::None,
            shared_body: None,
            bookmarks: Box::default(),
        }
    }

    #[inline]
    pub(super) fn first(&self) -> u64 {
        self.first
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.slots.span())
    }

    #[inline]
    pub(super) fn slots(&self) -> &Slots {
        &self.slots
    }

    #[inline]
    pub(super) fn is_durable(&self) -> bool {
        self.is_durable
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.segment.is_some()
    }

    pub(super) fn is_being_evicted(&self) -> bool {
        self.task == Task::Write { evicts: true }
    }

    pub(super) fn overlaps(&self, positions: &Range<u64>) -> bool {
        positions.start < self.end() && self.first < positions.end
    }

    /// Clips `positions` to the page, which they must not lie wholly before or after.
    #[inline]
    pub(super) fn indices_of(&self, positions: &Range<u64>) -> Range<usize> {
        (positions.start.max(self.first) - self.first) as usize..(positions.end.min(self.end()) - self.first) as usize
    }

    /// The messages that are in memory, with their positions.
    pub(super) fn entries(&self) -> impl Iterator<Item = (u64, EntryView<'_>)> {
        self.slots.entries().map(|(index, entry)| (self.first + index as u64, entry))
    }

    /// A page that is in a segment, or on its way there, never grows.
    #[inline]
    pub(super) fn has_room_for(&self, position: u64, memory: usize, size_max: usize) -> bool {
        let is_open = self.segment.is_none() && self.task == Task::None && self.shared_body.is_none();
        is_open && position - self.first < SPAN_MAX.into() && self.slots.memory() + memory <= size_max
    }

    #[inline(always)]
    pub(super) fn push(&mut self, position: u64, entry: Entry, is_durable: bool, store: &mut Store) {
        store.resident += self.slots.push((position - self.first) as usize, entry);
        self.is_durable |= is_durable;
    }

    /// Takes at least one message off the `run`.
    #[inline(always)]
    pub(super) fn push_packed(
        &mut self,
        position: u64,
        run: &mut PackedRun<'_>,
        at: Timestamp,
        is_durable: bool,
        store: &mut Store,
    ) {
        let room = store.limits.page.saturating_sub(self.slots.memory());
        store.resident += self.slots.push_packed((position - self.first) as usize, run, at, room);
        self.is_durable |= is_durable;
    }

    #[inline]
    pub(super) fn remove(&mut self, positions: &Range<u64>, store: &mut Store) {
        store.has_sparse_segments |= self.segment.is_some();
        self.account_for(store, |page| page.slots.remove(page.indices_of(positions)));
    }

    /// Gives back the page's memory and its segment.
    pub(super) fn discard(mut self, queue: QueueAddress, store: &mut Store) {
        if self.slots.memory() > 0 {
            self.account_for(store, |page| page.slots = Slots::default());
        }
        if self.segment.is_some() || self.task != Task::None {
            store.submit(Job::Remove(self.segment_id(queue)));
        }
        if self.folder == Folder::LeavingSpill {
            store.submit(Job::Remove(SegmentId { durable: true, ..self.segment_id(queue) }));
        }
    }

    pub(super) fn evict(&mut self, queue: QueueAddress, store: &mut Store) {
        if self.segment.is_some() {
            self.account_for(store, |page| page.slots.evict());
        } else {
            self.write(queue, store);
            self.account_for(store, |page| page.task = Task::Write { evicts: true });
        }
    }

    /// Asks for messages from `position` on, which is paged out. A report follows, unless another queue has the message
    /// in memory.
    pub(super) fn load(&mut self, position: u64, extent: Extent, queue: QueueAddress, store: &mut Store) {
        let Some(segment_size) = self.segment.as_ref().map(|segment| segment.size.bytes as usize) else { return };
        if self.task != Task::None {
            return;
        }
        if self.shared_entry(store).is_some() {
            return self.loaded(Some(Loaded::default()), store);
        }
        self.task = Task::Load;
        let is_indivisible = extent == Extent::Page || self.slots.span() == 1;
        let size_max = match extent {
            Extent::Share { size_max } if !is_indivisible => size_max.min(segment_size),
            _ => segment_size,
        };
        if let Some(size) =
            store.loads.begin((queue, self.first), size_max, is_indivisible, store.resident, &store.limits)
        {
            let earlier = self.bookmarks.iter().filter(|bookmark| bookmark.position <= position);
            let bookmark = earlier.max_by_key(|bookmark| bookmark.position).copied();
            let size =
                if size == segment_size && (is_indivisible || bookmark.is_none()) { Wanted::WHOLE } else { size };
            let wanted = Wanted { from: position, size, bookmark };
            store.submit(Job::Load { queue, id: self.segment_id(queue), wanted });
        }
    }

    pub(super) fn loaded(&mut self, loaded: Option<Loaded>, store: &mut Store) {
        self.task = Task::None;
        let Some(Loaded { mut entries, mut bookmarks }) = loaded else { return };
        if let Some(entry) = self.shared_entry(store) {
            entries = vec![(self.first, entry.clone())];
        }
        let first = self.first;
        let entries = entries.into_iter().map(|(position, entry)| ((position - first) as usize, entry));
        self.account_for(store, |page| page.slots.load(entries));
        bookmarks.extend_from_slice(&self.bookmarks);
        bookmarks.truncate(BOOKMARKS_MAX);
        self.bookmarks = bookmarks.into();
    }

    pub(super) fn written(&mut self, size: Option<SegmentSize>, store: &mut Store) {
        let evicts = self.is_being_evicted();
        self.account_for(store, |page| page.task = Task::None);
        let Some(size) = size else { return };
        self.segment = Some(Segment::new(size));
        store.has_sparse_segments |= self.slots.live() < size.messages;
        if evicts {
            self.account_for(store, |page| page.slots.evict());
        }
    }

    /// Rewrites the segment if it is mostly settled and already was at the last call, provided that a rewrite `may_begin`.
    pub(super) fn shrink_if_sparse(&mut self, may_begin: bool, queue: QueueAddress, store: &mut Store) {
        if self.task == Task::Persist {
            return;
        }
        let id = self.segment_id(queue);
        let Some(Segment { size, sparseness }) = &mut self.segment else { return };
        let is_worth_it = !size.is_packed && size.bytes >= store.limits.segment_min as u64;
        if !is_worth_it || self.slots.live() > size.messages / 2 || *sparseness == Sparseness::Rewriting {
            return;
        }
        if *sparseness == Sparseness::Seen && may_begin {
            *sparseness = Sparseness::Rewriting;
            store.rewrites += 1;
            store.submit(Job::Shrink { queue, id, holes: self.slots.holes() });
        } else {
            *sparseness = Sparseness::Seen;
            store.has_sparse_segments = true;
        }
    }

    /// After a failure, the segment is tried again when a settlement next makes the shard look for sparse ones.
    pub(super) fn shrunk(&mut self, size: Option<SegmentSize>, store: &mut Store) {
        if let Some(size) = size {
            self.segment = Some(Segment::new(size));
            store.has_sparse_segments |= self.slots.live() < size.messages;
        } else if let Some(segment) = &mut self.segment {
            segment.sparseness = Sparseness::Dense;
        }
    }

    /// From now on settlements and deliveries are recorded, as they must be before [`persist`](Self::persist).
    pub(super) fn mark_durable(&mut self) {
        self.is_durable = true;
    }

    /// Stores the transient messages as persistent ones. Returns false until the segment has them. Without a segment,
    /// they go to the journal.
    pub(super) fn persist(&mut self, queue: QueueAddress, store: &mut Store) -> bool {
        if self.segment.is_none() && self.task == Task::None {
            self.persist_in_journal(queue, store);
            return true;
        }
        if !self.has_transient_in_segment {
            return true;
        }
        let is_rewriting = self.segment.as_ref().is_some_and(|segment| segment.sparseness == Sparseness::Rewriting);
        if self.task == Task::None && !is_rewriting {
            self.task = Task::Persist;
            if self.folder == Folder::Spill {
                self.folder = Folder::LeavingSpill;
            }
            store.submit(Job::Persist { queue, id: self.segment_id(queue), holes: self.slots.holes() });
        }
        false
    }

    fn persist_in_journal(&mut self, queue: QueueAddress, store: &mut Store) {
        let transient = self.entries().filter(|(_, entry)| !entry.message.is_persistent());
        let transient: Vec<_> = transient.map(|(position, _)| position).collect();
        if transient.is_empty() {
            return;
        }
        // The copies belong to this page alone, so it gives up its part in a shared body.
        let mut slots = Slots::default();
        self.account_for(store, |page| slots = mem::take(&mut page.slots));
        self.shared_body = None;
        slots.make_persistent();
        self.account_for(store, |page| page.slots = slots);
        for (position, entry) in self.entries().filter(|(position, _)| transient.binary_search(position).is_ok()) {
            store.record_enqueued(queue, position, entry.enqueued_at, entry.message);
        }
    }

    pub(super) fn persisted(&mut self, size: Option<SegmentSize>, queue: QueueAddress, store: &mut Store) {
        self.task = Task::None;
        self.bookmarks = Box::default();
        let Some(size) = size else { return };
        if self.folder != Folder::Durable {
            store.submit(Job::Remove(self.segment_id(queue)));
        }
        self.folder = Folder::Durable;
        self.has_transient_in_segment = false;
        self.segment = Some(Segment::new(size));
        // The copies in memory are still transient.
        self.account_for(store, |page| page.slots.evict());
        self.shared_body = None;
    }

    /// Records even the holes that the segment shows, because the segment may be removed before an old journal is.
    pub(super) fn record_holes(&self, queue: QueueAddress, store: &mut Store) {
        if self.is_durable && self.slots.live() < self.slots.span() {
            store.record_holes(queue, self.first, &self.slots.holes());
        }
    }

    pub(super) fn size_only_in_journal(&self, queue: QueueAddress, store: &Store) -> u64 {
        if !self.is_durable || self.segment.is_some() || self.task != Task::None {
            return 0;
        }
        let stored = self
            .entries()
            .filter(|(position, entry)| entry.message.is_persistent() && !store.is_waiting(queue, *position));
        stored.map(|(_, entry)| (entry.message.size() + ENQUEUED_OVERHEAD) as u64).sum()
    }

    /// Stores the persistent messages before `end` again, unless a segment has them: few in the journal, many in a segment.
    pub(super) fn copy_forward(&mut self, end: u64, unsynced: &Range<u64>, queue: QueueAddress, store: &mut Store) {
        if self.segment.is_some() || self.task != Task::None {
            return;
        }
        let old = || {
            let old = self.entries().take_while(|(position, _)| *position < end);
            old.filter(|(_, entry)| entry.message.is_persistent())
        };
        let size: usize = old().map(|(_, entry)| memory_of(entry.message)).sum();
        // Only the journal can use the reserve of a full disk.
        if size >= COPIED_SEGMENTS_MAX * store.limits.segment_min
            && self.slots.memory() as u64 <= store.space.room
            && !self.overlaps(unsynced)
            && !self.entries().any(|(position, _)| store.is_waiting(queue, position))
        {
            return self.write(queue, store);
        }
        for (position, entry) in old() {
            if !store.is_waiting(queue, position) {
                store.record_enqueued(queue, position, entry.enqueued_at, entry.message);
            }
        }
    }

    fn write(&mut self, queue: QueueAddress, store: &mut Store) {
        if self.task == Task::None {
            self.task = Task::Write { evicts: false };
            self.folder = if self.is_durable { Folder::Durable } else { Folder::Spill };
            let has_transient = self.entries().any(|(_, entry)| !entry.message.is_persistent());
            self.has_transient_in_segment = has_transient;
            // The job must share the messages, because a copy for it would take memory that nothing accounts for.
            self.account_for(store, |page| page.slots.unpack());
            let entries = self.entries().map(|(position, entry)| (position, entry.to_entry())).collect();
            let segment = NewSegment { id: self.segment_id(queue), span: self.slots.span(), entries };
            store.write_segment(queue, segment, self.shared_body);
        }
    }

    /// Keeps the shard's account of memory right through a change.
    #[inline]
    fn account_for(&mut self, store: &mut Store, change: impl FnOnce(&mut Self)) {
        let before = self.footprint();
        change(self);
        let (before, after) = match self.shared_body {
            None => (before, self.footprint()),
            Some(id) => store.shared_bodies.account(id, self.slots.sole_entry(), before, self.footprint()),
        };
        store.resident = store.resident + after.resident - before.resident;
        store.evicting = store.evicting + after.evicting - before.evicting;
    }

    #[inline]
    fn footprint(&self) -> Footprint {
        let memory = self.slots.memory();
        Footprint { resident: memory, evicting: if self.is_being_evicted() { memory } else { 0 } }
    }

    /// Gives the page's message if another queue has it in memory.
    fn shared_entry<'a>(&self, store: &'a Store) -> Option<&'a Entry> {
        store.shared_bodies.entry(self.shared_body?)
    }

    fn segment_id(&self, queue: QueueAddress) -> SegmentId {
        SegmentId { queue: queue.id(), first: self.first, durable: self.folder == Folder::Durable }
    }
}

impl Segment {
    fn new(size: SegmentSize) -> Self {
        Self { size, sparseness: Sparseness::Dense }
    }
}
