//! Messages in order of arrival, each at a position that never changes.

use std::{collections::VecDeque, ops::Range};

use rangemap::{RangeMap, RangeSet};

use super::page::{Page, memory_of};
use crate::{
    model::{QueueAddress, Timestamp},
    store::{Entry, Operation, Store, first_position},
};

pub(super) struct Lane {
    pub(super) queue: QueueAddress,
    pub(super) number: u8,
    /// How long the last page that emptied was. A busy, short lane starts a new one for every batch.
    span_hint: u8,
    pub(super) pages: VecDeque<Page>,
    /// The position of the next message to arrive.
    pub(super) end: u64,
    /// From here on, nothing has been handed out.
    pub(super) cursor: u64,
    /// Before the cursor, but ready again.
    pub(super) requeued: RangeSet<u64>,
    /// What a client may have seen, and how often it came back if the queue counts that.
    pub(super) redelivered: RangeMap<u64, u32>,
    pub(super) ready: u64,
    pub(super) ready_bytes: Option<u64>,
    /// When the message at a position expires, so that its page can stay on disk until then.
    pub(super) known_expiry: Option<(u64, Timestamp)>,
    /// What `end` was when the journal was last replaced. Only earlier messages are in the old one.
    pub(super) end_at_rotation: u64,
    /// The journal or a segment has spoken of it, so a checkpoint must too.
    pub(super) is_recorded: bool,
}

/// The oldest ready messages, as far as they are neighbours and alike. There is at least one.
pub(super) struct Front<'a> {
    pub(super) first: u64,
    /// None for a first delivery.
    pub(super) returns: Option<u32>,
    slots: &'a [Option<Entry>],
}

impl<'a> Front<'a> {
    #[inline]
    pub(super) fn entries(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        self.slots.iter().map_while(Option::as_ref)
    }

    #[inline]
    pub(super) fn first_size(&self) -> usize {
        self.entries().next().map_or(0, |entry| entry.message.view().size())
    }
}

impl Lane {
    pub(super) fn new(queue: QueueAddress, number: u8, counts_bytes: bool) -> Self {
        Self {
            queue,
            number,
            span_hint: 0,
            pages: VecDeque::new(),
            end: first_position(number),
            cursor: first_position(number),
            requeued: RangeSet::new(),
            redelivered: RangeMap::new(),
            ready: 0,
            ready_bytes: counts_bytes.then_some(0),
            known_expiry: None,
            end_at_rotation: 0,
            is_recorded: false,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry, store: &mut Store) {
        let is_durable = self.queue.is_durable() && entry.message.view().is_persistent();
        if is_durable {
            store.record_enqueued(self.queue, self.end, &entry);
            self.is_recorded = true;
        }
        self.put(self.end, entry, is_durable, store);
    }

    /// `position` is at or after the end.
    #[inline(always)]
    pub(super) fn put(&mut self, position: u64, entry: Entry, is_durable: bool, store: &mut Store) {
        let memory = memory_of(&entry.message);
        if memory >= store.twins.size_min
            && let Some(twin) = store.twin_for(&entry)
        {
            let page = self.pages.push_back_mut(Page::new(position, 1));
            (page.twin, page.is_durable) = (Some(twin), is_durable);
            page.change_size(store, |page| _ = page.put(position, entry));
        } else {
            self.add_to_last_page(position, entry, memory, is_durable, store);
        }
        self.end = position + 1;
        self.ready += 1;
        self.count_bytes(&(position..self.end), true);
    }

    #[inline(always)]
    fn add_to_last_page(&mut self, position: u64, entry: Entry, memory: usize, is_durable: bool, store: &mut Store) {
        let page = match self.pages.back_mut() {
            // A page must not grow over the positions of one that is gone, whose segment may still exist.
            Some(page) if page.end() == self.end && page.takes(position, memory, store.limits.page) => page,
            _ => self.pages.push_back_mut(Page::new(position, self.span_hint.into())),
        };
        store.resident += page.put(position, entry);
        page.is_durable |= is_durable;
    }

    /// None if nothing is ready, or if it is on disk; it is then on its way.
    #[inline]
    pub(super) fn front(&mut self, store: &mut Store) -> Option<Front<'_>> {
        let (index, mut positions) = loop {
            match self.find_front()? {
                Ok(found) => break found,
                Err(missing) => self.load(missing, store).then_some(())?,
            }
        };
        let mut returns = None;
        if !self.redelivered.is_empty()
            && let Some((marked, count)) = self.redelivered.overlapping(&positions).next()
        {
            returns = Some(*count).filter(|_| marked.start <= positions.start);
            positions.end = positions.end.min(if returns.is_some() { marked.end } else { marked.start });
        }
        let page = &self.pages[index];
        Some(Front { first: positions.start, returns, slots: &page.slots()?[page.indices_of(&positions)] })
    }

    /// About that of the next message, if it is not in memory.
    #[inline]
    pub(super) fn size_of_front_on_disk(&mut self) -> Option<usize> {
        let index = self.find_front()?.err()?;
        Some((self.pages[index].body_size / u64::from(self.pages[index].live.max(1))) as usize)
    }

    #[inline]
    pub(super) fn front_position(&self) -> u64 {
        self.requeued.first().map_or(self.cursor, |positions| positions.start)
    }

    /// None until somebody has looked at the message that is now at the front.
    pub(super) fn front_expiry(&self) -> Option<Timestamp> {
        self.known_expiry.filter(|(position, _)| *position == self.front_position()).map(|(_, expiry)| expiry)
    }

    /// A message that is not settled. None if it is on disk; it is then on its way.
    pub(super) fn entry(&mut self, position: u64, store: &mut Store) -> Option<&Entry> {
        let index = self.page_index(position);
        self.load(index, store);
        let page = &self.pages[index];
        page.slots()?[(position - page.first) as usize].as_ref()
    }

    /// Moves the cursor past positions that a restart left empty. An error is the index of a page that is on disk.
    #[inline]
    fn find_front(&mut self) -> Option<Result<(usize, Range<u64>), usize>> {
        while self.ready > 0 {
            let positions = self.requeued.first().cloned().unwrap_or(self.cursor..self.end);
            let index = self.page_index(positions.start);
            let page = &self.pages[index];
            let Some(slots) = page.slots() else { return Some(Err(index)) };
            let start = page.indices_of(&positions).start;
            match slots[start..].iter().position(Option::is_some) {
                Some(0) if positions.start >= page.first => return Some(Ok((index, positions))),
                Some(empty) => self.cursor = page.first + (start + empty) as u64,
                None => self.cursor = page.end(),
            }
        }
        None
    }

    /// Hands out the first `count` messages of the [`front`](Self::front).
    #[inline]
    pub(super) fn take(&mut self, count: u32) -> Range<u64> {
        let positions = self.front_position()..self.front_position() + u64::from(count);
        match self.requeued.is_empty() {
            true => self.cursor = positions.end,
            false => self.requeued.remove(positions.clone()),
        }
        self.ready -= u64::from(count);
        self.count_bytes(&positions, false);
        positions
    }

    /// Returns handed-out messages to their old places, so that order survives a consumer's death.
    pub(super) fn requeue(&mut self, positions: Range<u64>) {
        self.ready += positions.end - positions.start;
        self.count_bytes(&positions, true);
        self.requeued.insert(positions);
    }

    /// Notes that a client has returned these. Gives how often each now has been, in order.
    pub(super) fn count_return(&mut self, positions: Range<u64>, store: &mut Store) -> Vec<(Range<u64>, u32)> {
        let again = self.redelivered.overlapping(&positions).map(|(marked, returns)| {
            (marked.start.max(positions.start)..marked.end.min(positions.end), returns.saturating_add(1))
        });
        let mut counted: Vec<_> = again.chain(self.redelivered.gaps(&positions).map(|first| (first, 1))).collect();
        counted.sort_unstable_by_key(|(positions, _)| positions.start);
        for (positions, returns) in counted.iter().filter(|_| self.is_recorded) {
            match self.queue.is_replicated() {
                true => store.proposals.add(self.queue, &Operation::Return(positions.clone(), *returns)),
                false => store.record_delivered(self.queue, positions.clone(), *returns),
            }
        }
        self.redelivered.extend(counted.iter().cloned());
        counted
    }

    /// Drops messages for good, or has all replicas do so. They must not count as ready.
    #[inline]
    pub(super) fn remove(&mut self, positions: Range<u64>, store: &mut Store) {
        match self.queue.is_replicated() {
            true => store.proposals.add(self.queue, &Operation::Settle(positions)),
            false => self.drop_messages(positions, store),
        }
    }

    #[inline]
    pub(super) fn drop_messages(&mut self, positions: Range<u64>, store: &mut Store) {
        let (start, mut were_durable) = (self.page_index(positions.start), false);
        let mut emptied = start..start;
        for (index, page) in (start..).zip(self.pages.range_mut(start..)).take_while(|it| it.1.first < positions.end) {
            were_durable |= page.is_durable;
            store.has_sparse_segments |= page.segment.is_some();
            page.change_size(store, |page| page.remove(&positions));
            // Only the first and the last can keep anything.
            match page.live {
                0 => emptied.end = index + 1,
                _ if index == start => emptied = index + 1..index + 1,
                _ => {}
            }
        }
        if !emptied.is_empty() {
            self.span_hint = self.pages[emptied.start].span.try_into().unwrap_or(u8::MAX);
            self.pages.drain(emptied).for_each(|page| page.discard(self.queue, store));
        }
        if !self.redelivered.is_empty() {
            self.redelivered.remove(positions.clone());
        }
        if were_durable {
            store.record_settled(self.queue, positions);
        }
    }

    pub(super) fn purge(&mut self, store: &mut Store) {
        for positions in std::mem::take(&mut self.requeued).into_iter().chain(Some(self.cursor..self.end)) {
            if !positions.is_empty() {
                self.remove(positions, store);
            }
        }
        (self.cursor, self.ready, self.ready_bytes) = (self.end, 0, self.ready_bytes.and(Some(0)));
        self.pages.iter_mut().for_each(|page| page.ready_bytes = 0);
    }

    /// In order of delivery. Some of these positions may be empty.
    pub(super) fn ready_positions(&self) -> impl Iterator<Item = Range<u64>> {
        self.requeued.iter().cloned().chain(Some(self.cursor..self.end).filter(|positions| !positions.is_empty()))
    }

    pub(super) fn pages_among(&self, positions: &Range<u64>) -> impl Iterator<Item = &Page> {
        self.pages.range(self.page_index(positions.start)..).take_while(|page| page.first < positions.end)
    }

    /// The first page that ends after `position`.
    #[inline]
    pub(super) fn page_index(&self, position: u64) -> usize {
        match self.pages.front() {
            Some(page) if position < page.end() => 0,
            _ => self.pages.partition_point(|page| page.end() <= position),
        }
    }
}
