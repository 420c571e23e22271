//! A log: messages in order of arrival, each at a position that never changes.
//!
//! It knows no consumer. A reader keeps its own position, and a removed message leaves a hole. The log keeps its
//! messages in pages, moves those between memory and segments, and records what a restart needs.

mod chunks;
mod export;
mod page;
mod prefetch;
mod slot;
mod slots;

use std::{collections::VecDeque, mem, ops::Range, time::Duration};

pub use self::{
    export::LogExport,
    prefetch::{prefetch, prefetch_start},
    slot::EntryView,
};
use self::{
    page::{Extent, Page},
    slot::SlotRange,
    slots::{Measure, SizeHint, memory_of},
};
use crate::{
    model::{Flags, MessageCow, MessageView, PackedRun, QueueAddress, Timestamp},
    store::{Entry, LOAD_SIZE_MIN, LogId, SegmentResult, SegmentSummary, Store},
};

/// A message that has been read and is younger than this will probably be removed before a write would pay off.
const REMOVAL_TIME_USUAL: Duration = Duration::from_secs(2);
/// A shard has at most this many rewrites of sparse segments under way. Each waits with a copy of its holes.
const REWRITES_MAX: usize = 256;
const NO_POSITIONS: Range<u64> = u64::MAX..u64::MAX;

/// No call waits for the disk. One that needs a paged-out message asks for it, and can be made again after
/// [`take_report`](Self::take_report).
pub struct Log {
    queue: QueueAddress,
    id: LogId,
    /// This is from the last page that emptied. A busy, short log starts a new page for every batch.
    size_hint: SizeHint,
    /// It has records on disk, so checkpoints must include it.
    is_recorded: bool,
    pages: VecDeque<Page>,
    /// The position of the next message to arrive.
    end: u64,
    /// A discarded page's segment may still exist, so a page that ends before this position must not grow.
    discarded_end: u64,
    /// This was the end when the journal was last replaced. Only earlier messages are in the old journal.
    end_at_rotation: u64,
    /// A load reads about this many bytes at most.
    load_size_max: u32,
    /// The pages with these positions must not reach a segment before the journal has their records, because those say
    /// more than the messages.
    unsynced: Range<u64>,
}

/// Neighbouring messages that are in memory. There is at least one.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub first: u64,
    /// Some of them may be stored.
    pub is_durable: bool,
    slots: SlotRange<'a>,
}

/// Where a log is being read, which decides the pages that stay in memory.
#[derive(Clone, Copy)]
pub struct Demand {
    pub position: u64,
    /// A reader will soon need the messages from there on.
    pub is_active: bool,
    /// The page at that position must not leave memory.
    pub is_pinned: bool,
}

/// A page that could leave memory.
pub struct Evictable {
    pub queue: QueueAddress,
    pub first: u64,
    pub size: usize,
    /// It is not needed soon, and is worth a file.
    pub is_cold: bool,
    /// It is cold, and should go even while there is no shortage of memory.
    pub is_unneeded: bool,
    /// It can go without a write.
    pub is_on_disk: bool,
}

#[derive(Default)]
pub struct Usage {
    pub messages: u64,
    pub body_size: u64,
    pub paged_out: u64,
    pub memory: usize,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn entries(self) -> impl Iterator<Item = EntryView<'a>> {
        self.slots.iter().map_while(|entry| entry)
    }

    /// Gives the sizes of the first messages, as far as they are packed and have none of these flags. It reads none.
    #[inline]
    pub fn packed_sizes(self, without: Flags) -> impl Iterator<Item = usize> {
        self.slots.packed_sizes(without)
    }

    /// Gives the first `count` of those messages in a few pieces, each with the sizes of its messages.
    #[inline]
    pub fn packed_pieces(self, count: usize) -> impl Iterator<Item = (&'a [u8], impl Iterator<Item = u32>)> {
        self.slots.packed_pieces(count)
    }

    #[inline]
    pub fn first_entry(self) -> EntryView<'a> {
        self.entries().next().expect("a run has a message")
    }
}

impl Log {
    pub fn new(queue: QueueAddress, id: LogId) -> Self {
        let end = id.first_position();
        Self {
            queue,
            id,
            size_hint: SizeHint::default(),
            is_recorded: false,
            pages: VecDeque::new(),
            end,
            discarded_end: 0,
            end_at_rotation: 0,
            load_size_max: u32::MAX,
            unsynced: NO_POSITIONS,
        }
    }

    #[inline]
    pub fn id(&self) -> LogId {
        self.id
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Every message is among these.
    pub fn positions(&self) -> Range<u64> {
        self.pages.front().map_or(self.end, Page::first)..self.end
    }

    pub fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    /// `position` is at or after the end. If the queue stores such a message, the caller has recorded it.
    #[inline(always)]
    pub fn append(&mut self, position: u64, message: MessageCow<'_>, at: Timestamp, store: &mut Store) {
        match message {
            MessageCow::Borrowed(view) if view.owner().is_none() => self.append_unowned(position, view, at, store),
            message => self.append_whole(position, Entry { message: message.into_owned(), enqueued_at: at }, store),
        }
    }

    /// Like [`append`](Self::append), for messages at consecutive positions.
    #[inline(always)]
    pub fn append_run(&mut self, mut position: u64, mut run: PackedRun<'_>, at: Timestamp, store: &mut Store) {
        let is_durable = self.queue.stores(run.flags().contains(Flags::PERSISTENT));
        while let Some(first) = run.first() {
            // A message that fits in the last chunk takes no more memory.
            let fits_chunk = self.pages.back().is_some_and(|page| first.size() <= page.slots().spare_memory());
            let page = self.page_for(position, if fits_chunk { 0 } else { first.size() }, store);
            page.push_packed(position, &mut run, at, is_durable, store);
            position = page.end();
        }
        self.end = position;
        self.is_recorded |= is_durable;
    }

    fn append_unowned(&mut self, position: u64, message: MessageView<'_>, at: Timestamp, store: &mut Store) {
        match PackedRun::starting(message.as_packed(), &[message.size() as u32]) {
            Some(run) => self.append_run(position, run, at, store),
            None => self.append_whole(position, Entry { message: message.to_message(), enqueued_at: at }, store),
        }
    }

    #[inline(always)]
    fn append_whole(&mut self, position: u64, entry: Entry, store: &mut Store) {
        let is_durable = self.queue.stores(entry.message.view().is_persistent());
        let memory = memory_of(entry.message.view());
        if memory >= store.shared_bodies.size_min
            && let Some(id) = store.shared_body_for(&entry)
        {
            self.pages.push_back(Page::with_shared_body(id, position, entry, is_durable, store));
        } else {
            self.page_for(position, memory, store).push(position, entry, is_durable, store);
        }
        self.end = position + 1;
        self.is_recorded |= is_durable;
    }

    /// Gives the last page, which is a new one unless that has room for a message of this much `memory`.
    #[inline(always)]
    fn page_for(&mut self, position: u64, memory: usize, store: &Store) -> &mut Page {
        let takes_it =
            |page: &Page| page.end() >= self.discarded_end && page.has_room_for(position, memory, store.limits.page);
        if !self.pages.back().is_some_and(takes_it) {
            self.add_page(position);
        }
        self.pages.back_mut().expect("there is a page now")
    }

    fn add_page(&mut self, first: u64) {
        if self.pages.capacity() == 0 {
            // Most logs never have a second page.
            self.pages.reserve_exact(1);
        }
        self.pages.push_back(Page::new(first, mem::take(&mut self.size_hint)));
    }

    /// Keeps the last message out of segments until [`note_synced`](Self::note_synced).
    pub fn note_last_unsynced(&mut self) {
        self.unsynced = self.unsynced.start.min(self.end - 1)..self.end;
    }

    /// The journal has synced the messages before `end`.
    pub fn note_synced(&mut self, end: u64) {
        self.unsynced = if end < self.unsynced.end { end..self.unsynced.end } else { NO_POSITIONS };
    }

    /// This is `u64::MAX` if no message awaits a sync.
    #[inline]
    pub fn first_unsynced(&self) -> u64 {
        self.unsynced.start
    }

    /// Appends a segment that recovery has found.
    pub fn append_segment(&mut self, summary: SegmentSummary, store: &mut Store) {
        let page = Page::recovered(summary, store);
        self.end = page.end();
        if page.slots().live() > 0 {
            self.pages.push_back(page);
        } else {
            self.discarded_end = page.end();
            page.discard(self.queue, store);
        }
    }

    /// Call it once recovery has appended everything.
    pub fn end_recovery(&mut self) {
        self.is_recorded = true;
        self.note_rotation();
    }

    /// Drops messages for good, and records that if any may be stored. Positions beyond the end move it.
    #[inline]
    pub fn remove(&mut self, positions: Range<u64>, store: &mut Store) {
        if positions.end > self.end {
            self.end = positions.end;
            self.is_recorded = true;
        }
        let start = self.page_index(positions.start);
        let (mut emptied, mut were_durable) = (start..start, false);
        for (index, page) in (start..).zip(self.pages.range_mut(start..)) {
            if page.first() >= positions.end {
                break;
            }
            were_durable |= page.is_durable();
            page.remove(&positions, store);
            // Only the first page and the last can keep anything.
            if page.slots().live() == 0 {
                emptied.end = index + 1;
            } else if index == start {
                emptied = index + 1..index + 1;
            }
        }
        if !emptied.is_empty() {
            self.size_hint = self.pages[emptied.start].slots().size_hint();
            for page in self.pages.drain(emptied) {
                self.discarded_end = self.discarded_end.max(page.end());
                page.discard(self.queue, store);
            }
        }
        if were_durable {
            store.record_settled(self.queue, positions);
        }
    }

    /// Gives back the memory and the files of a deleted queue's log.
    pub fn discard(self, store: &mut Store) {
        for page in self.pages {
            page.discard(self.queue, store);
        }
    }

    /// Gives the first position from `from` on that has a message.
    #[inline]
    pub fn next_message(&self, from: u64) -> Option<u64> {
        let mut page_index = self.page_index(from);
        loop {
            let page = self.pages.get(page_index)?;
            if let Some(index) = page.indices_of(&(from..u64::MAX)).find(|index| page.slots().is_live(*index)) {
                return Some(page.first() + index as u64);
            }
            page_index += 1;
        }
    }

    /// Like [`next_message`](Self::next_message), but passes over the pages that have no stored message.
    pub fn next_in_durable_page(&self, from: u64) -> Option<u64> {
        self.pages.range(self.page_index(from)..).filter(|page| page.is_durable()).find_map(|page| {
            let index = page.indices_of(&(from..u64::MAX)).find(|index| page.slots().is_live(*index))?;
            Some(page.first() + index as u64)
        })
    }

    /// Gives the messages from the start of `positions` on, as far as they are neighbours in one page and in memory.
    #[inline]
    pub fn peek(&self, positions: Range<u64>) -> Option<Run<'_>> {
        let page = self.page_with(positions.start)?;
        let indices = page.indices_of(&positions);
        if !page.slots().is_in_memory(indices.start) {
            return None;
        }
        Some(Run { first: positions.start, is_durable: page.is_durable(), slots: page.slots().slice(indices) })
    }

    /// Like [`peek`](Self::peek), but has the first message loaded if it is paged out.
    #[inline]
    pub fn read(&mut self, positions: Range<u64>, store: &mut Store) -> Option<Run<'_>> {
        self.load(positions.start, store);
        self.peek(positions)
    }

    /// Smaller loads suit a log that is one of many which are read side by side.
    pub fn limit_loads(&mut self, size_max: usize) {
        self.load_size_max = size_max.max(LOAD_SIZE_MIN).try_into().unwrap_or(u32::MAX);
    }

    /// Asks for the message at `position`, and some after it, if it is paged out.
    #[inline]
    fn load(&mut self, position: u64, store: &mut Store) {
        if self.paged_out_page(position).is_some() {
            let index = self.page_index(position);
            self.pages[index].load(
                position,
                Extent::Share { size_max: self.load_size_max as usize },
                self.queue,
                store,
            );
        }
    }

    /// Asks for the message at `position` and few others, if it is paged out.
    pub fn load_little(&mut self, position: u64, store: &mut Store) {
        if self.paged_out_page(position).is_some() {
            let index = self.page_index(position);
            self.pages[index].load(position, Extent::Share { size_max: LOAD_SIZE_MIN }, self.queue, store);
        }
    }

    /// Asks for every paged-out message of the page with `position`.
    pub fn load_page(&mut self, position: u64, store: &mut Store) {
        let index = self.page_index(position);
        if let Some(page) = self.pages.get_mut(index)
            && let Some(first) = page.slots().first_paged_out()
        {
            page.load(page.first() + first as u64, Extent::Page, self.queue, store);
        }
    }

    /// Estimates the body size of the message at `position`, if it is paged out.
    #[inline]
    pub fn paged_out_size(&self, position: u64) -> Option<usize> {
        self.paged_out_page(position).map(|page| page.slots().average_paged_out() as usize)
    }

    /// Loads the next messages once a reader at `position` has passed half of those that its page has in memory.
    #[inline]
    pub fn read_ahead(&mut self, position: u64, store: &mut Store) {
        let Some(page) = self.page_with(position) else { return };
        let loaded = page.slots().loaded();
        let loaded_end = page.first() + loaded.end as u64;
        if loaded_end < self.end
            && (loaded.start.midpoint(loaded.end)..=loaded.end).contains(&((position - page.first()) as usize))
            && !loaded.is_empty()
            && store.loads.has_room_to_read_ahead(store.resident, &store.limits)
            && let Some(next) = self.next_message(loaded_end)
        {
            self.load(next, store);
        }
    }

    /// Gives the first position after the message at `position` that is a hole, or the end of its page.
    pub fn end_of_run(&self, position: u64) -> u64 {
        let Some(page) = self.page_with(position) else { return position };
        if page.slots().live() == page.slots().span() {
            return page.end();
        }
        let hole = page.indices_of(&(position..u64::MAX)).find(|index| !page.slots().is_live(*index));
        hole.map_or(page.end(), |index| page.first() + index as u64)
    }

    /// Gives the runs of positions that have a message. A run ends with its page.
    pub fn runs_among(&self, positions: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut next = positions.start;
        std::iter::from_fn(move || {
            let start = self.next_message(next).filter(|start| *start < positions.end)?;
            next = self.end_of_run(start).min(positions.end);
            Some(start..next)
        })
    }

    /// Measures the messages among `positions` page by page. Each result comes with all the positions of its page.
    pub fn measure(&self, positions: Range<u64>) -> impl Iterator<Item = (Range<u64>, Measure)> {
        let (start, end) = (positions.start, positions.end);
        let pages = self.pages.range(self.page_index(start)..).take_while(move |page| page.first() < end);
        pages.map(move |page| (page.first()..page.end(), page.slots().measure(page.indices_of(&(start..end)))))
    }

    /// Gives the positions of the page with `position`, if all its messages are in memory.
    pub fn page_in_memory(&self, position: u64) -> Option<Range<u64>> {
        self.page_with(position).filter(|page| page.slots().paged_out() == 0).map(|page| page.first()..page.end())
    }

    /// Paged-out messages count as their page's average.
    pub fn body_size(&self, positions: Range<u64>) -> u64 {
        self.measure(positions).map(|(_, measure)| measure.body_size).sum()
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for slots in self.pages.iter().map(Page::slots) {
            usage.messages += u64::from(slots.live());
            usage.body_size += slots.body_size();
            usage.paged_out += u64::from(slots.paged_out());
            usage.memory += slots.memory();
        }
        usage
    }

    pub fn evictable(&self, demand: Demand, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let reading = self.page_index(demand.position);
        let in_demand = if demand.is_active { reading..reading + 2 } else { 0..0 };
        let is_candidate = move |(index, page): &(usize, &Page)| {
            let must_stay = page.overlaps(&self.unsynced) || (demand.is_pinned && *index == reading);
            page.slots().memory() > 0 && !page.is_being_evicted() && !must_stay
        };
        self.pages.iter().enumerate().filter(is_candidate).map(move |(index, page)| {
            let (size, is_on_disk) = (page.slots().memory(), page.is_on_disk());
            let is_young = |(_, entry): (u64, EntryView<'_>)| now.since(entry.enqueued_at) < REMOVAL_TIME_USUAL;
            let will_be_removed = index < reading && page.entries().next().is_some_and(is_young);
            let is_worth_writing = size >= store.limits.segment_min && !will_be_removed;
            let is_cold = !in_demand.contains(&index) && (is_on_disk || is_worth_writing);
            Evictable { queue: self.queue, first: page.first(), size, is_cold, is_unneeded: false, is_on_disk }
        })
    }

    /// `first` is that of an [`Evictable`].
    pub fn evict(&mut self, first: u64, store: &mut Store) {
        let queue = self.queue;
        if let Some(page) = self.page_beginning_at(first) {
            page.evict(queue, store);
        }
    }

    /// Takes the result of a job on the segment that begins at `first`.
    pub fn take_report(&mut self, first: u64, result: SegmentResult, store: &mut Store) {
        let queue = self.queue;
        let Some(page) = self.page_beginning_at(first) else { return };
        match result {
            SegmentResult::Written(size) => page.written(size, store),
            SegmentResult::Shrunk(size) => page.shrunk(size, store),
            SegmentResult::Persisted(size) => page.persisted(size, queue, store),
            SegmentResult::Loaded(loaded) => page.loaded(loaded, store),
        }
    }

    /// Rewrites the segments that are mostly settled, and already were at the last call.
    pub fn shrink_sparse_segments(&mut self, store: &mut Store) {
        for page in &mut self.pages {
            page.shrink_if_sparse(store.rewrites < REWRITES_MAX, self.queue, store);
        }
    }

    /// Takes the address of a queue that now stores every message. [`persist`](Self::persist) stores the earlier ones.
    pub fn convert(&mut self, queue: QueueAddress, store: &mut Store) {
        self.queue = queue;
        self.is_recorded = true;
        for page in &mut self.pages {
            page.mark_durable();
        }
        // A replica will be told the end, so a restart must not use these positions again.
        if self.end > self.id.first_position() && self.next_message(self.end - 1).is_none() {
            store.record_settled(queue, self.end - 1..self.end);
        }
    }

    /// Stores the transient messages from `from` on as persistent ones. Gives where to go on if it has to wait for a
    /// segment, or if the store reaches `journaled_max`.
    pub fn persist(&mut self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        let start = self.page_index(from);
        for page in self.pages.range_mut(start..) {
            if store.journaled() >= journaled_max || !page.persist(self.queue, store) {
                return Some(page.first());
            }
        }
        None
    }

    /// The journal has been replaced, and the old one may have any message so far.
    pub fn note_rotation(&mut self) {
        self.end_at_rotation = self.end;
    }

    /// The old journal has no message from `position` on.
    pub fn note_rotation_before(&mut self, position: u64) {
        self.end_at_rotation = self.end_at_rotation.min(position);
    }

    /// Returns the size of the records of the stored messages that no segment has.
    pub fn size_only_in_journal(&self, store: &Store) -> u64 {
        self.pages.iter().map(|page| page.size_only_in_journal(self.queue, store)).sum()
    }

    /// Begins a checkpoint, and may take several calls. It records the holes of the pages from `from` on,
    /// until the store has journaled `journaled_max`. Gives where to go on, or `None` at the end.
    pub fn checkpoint_holes(&self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        for page in self.pages.range(self.page_index(from)..) {
            if store.journaled() >= journaled_max {
                return Some(page.first());
            }
            page.record_holes(self.queue, store);
        }
        None
    }

    /// Ends a checkpoint of a log that [`is_recorded`](Self::is_recorded). It records all else that the old journals say
    /// about the messages, so that those journals can be removed in any order.
    pub fn checkpoint(&mut self, store: &mut Store) {
        let mut gap_start = self.id.first_position();
        // Transient messages must not be recorded as settled, because a conversion may store them later.
        for page in &mut self.pages {
            if page.first() > gap_start {
                store.record_settled(self.queue, gap_start..page.first());
            }
            gap_start = page.end();
            if page.is_durable() {
                page.copy_forward(self.end_at_rotation, &self.unsynced, self.queue, store);
            }
        }
        if self.end > gap_start {
            store.record_settled(self.queue, gap_start..self.end);
        }
    }

    #[inline]
    fn paged_out_page(&self, position: u64) -> Option<&Page> {
        let page = self.page_with(position).filter(|page| page.slots().paged_out() > 0)?;
        let index = (position - page.first()) as usize;
        (page.slots().is_live(index) && !page.slots().is_in_memory(index)).then_some(page)
    }

    #[inline]
    fn page_with(&self, position: u64) -> Option<&Page> {
        self.pages.get(self.page_index(position)).filter(|page| page.first() <= position)
    }

    fn page_beginning_at(&mut self, first: u64) -> Option<&mut Page> {
        let index = self.page_index(first);
        self.pages.get_mut(index).filter(|page| page.first() == first)
    }

    /// Gives the index of the first page that ends after `position`.
    #[inline]
    fn page_index(&self, position: u64) -> usize {
        match self.pages.front() {
            Some(page) if position < page.end() => 0,
            _ => self.pages.partition_point(|page| page.end() <= position),
        }
    }
}
