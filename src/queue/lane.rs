//! Messages in order of arrival, each at a position that never changes.

use std::{collections::VecDeque, ops::Range, time::Duration};

use rangemap::{RangeMap, RangeSet};

use super::{
    delivery_window::LaneWindow,
    page::{Page, memory_of},
    parked::Parked,
    ttl_history::{Lifetime, TtlHistory},
};
use crate::{
    model::{QueueAddress, Timestamp},
    store::{Entry, Operation, Store, first_position},
};

/// Beyond this many runs of messages at the back, the oldest goes to the front. That bounds their memory.
const RUNS_AT_BACK_MAX: usize = 65_536;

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
    /// Ready again too, but each only once the cursor has reached its position. This order is not stored.
    pub(super) at_back: VecDeque<(u64, Range<u64>)>,
    /// These are before the cursor too.
    pub(super) parked: Parked,
    pub(super) window: LaneWindow,
    pub(super) ttl: TtlHistory,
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
    /// Some of them may be stored.
    pub(super) is_durable: bool,
    pub(super) lifetime: Lifetime,
    slots: &'a [Option<Entry>],
}

impl<'a> Front<'a> {
    #[inline]
    pub(super) fn entries(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        self.slots.iter().map_while(Option::as_ref)
    }

    /// Stops at the first that expires before `cutoff`.
    #[inline]
    pub(super) fn unexpired(&self, cutoff: Timestamp) -> impl Iterator<Item = &'a Entry> {
        self.entries().take_while(move |entry| self.lifetime.expiry_of(entry) >= cutoff)
    }

    #[inline]
    pub(super) fn first_size(&self) -> usize {
        self.entries().next().map_or(0, |entry| entry.message.view().size())
    }
}

impl Lane {
    pub(super) fn new(queue: QueueAddress, number: u8, counts_bytes: bool, ttl: Option<Duration>) -> Self {
        Self {
            queue,
            number,
            span_hint: 0,
            pages: VecDeque::new(),
            end: first_position(number),
            cursor: first_position(number),
            requeued: RangeSet::new(),
            at_back: VecDeque::new(),
            parked: Parked::default(),
            window: LaneWindow::default(),
            ttl: TtlHistory::new(ttl),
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
        if memory >= store.shared_bodies.size_min
            && let Some(shared_body) = store.shared_body_for(&entry)
        {
            let page = self.pages.push_back_mut(Page::new(position, 1));
            (page.shared_body, page.is_durable) = (Some(shared_body), is_durable);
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
        if let Some((behind, _)) = self.at_back.front().filter(|_| self.requeued.is_empty()) {
            positions.end = positions.end.min(*behind);
        }
        let (lifetime, page) = (self.ttl.lifetime_of(&mut positions), &self.pages[index]);
        let slots = &page.slots()?[page.indices_of(&positions)];
        Some(Front { first: positions.start, returns, is_durable: page.is_durable, lifetime, slots })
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
            self.advance_back();
            let positions = self.requeued.first().cloned().unwrap_or(self.cursor..self.end);
            let index = self.page_index(positions.start);
            let Some(page) = self.pages.get(index) else {
                assert!(self.cursor < self.end, "a ready message has a page");
                self.cursor = self.end;
                continue;
            };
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
        self.advance_back();
        positions
    }

    /// Brings the next run at the back to the front, if all that was ahead of it is handed out.
    #[inline(always)]
    fn advance_back(&mut self) {
        let is_next = |(behind, _): &mut (u64, _)| *behind <= self.cursor && self.requeued.is_empty();
        if let Some((_, positions)) = self.at_back.pop_front_if(is_next) {
            self.requeued.insert(positions);
        }
    }

    /// Returns handed-out messages to their old places, so that order survives a consumer's death.
    pub(super) fn requeue(&mut self, positions: Range<u64>) {
        self.ready += positions.end - positions.start;
        self.count_bytes(&positions, true);
        self.requeued.insert(positions);
    }

    /// Puts handed-out messages behind all that are ready now.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) {
        self.ready += positions.end - positions.start;
        self.count_bytes(&positions, true);
        match self.at_back.back_mut() {
            Some((behind, last)) if *behind == self.end && last.end == positions.start => last.end = positions.end,
            _ => self.at_back.push_back((self.end, positions)),
        }
        if self.at_back.len() > RUNS_AT_BACK_MAX {
            self.requeued.extend(self.at_back.pop_front().map(|(_, oldest)| oldest));
        }
        self.advance_back();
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
                true => store.proposals.add(self.queue, &Operation::DeliveryCount(positions.clone(), *returns)),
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
        if !self.parked.is_empty() {
            self.parked.settled(positions.clone());
        }
        if were_durable {
            store.record_settled(self.queue, positions);
        }
    }

    pub(super) fn purge(&mut self, store: &mut Store) {
        for positions in self.ready_positions().collect::<Vec<_>>() {
            self.remove(positions, store);
        }
        self.requeued.clear();
        self.at_back.clear();
        (self.cursor, self.ready, self.ready_bytes) = (self.end, 0, self.ready_bytes.and(Some(0)));
        self.pages.iter_mut().for_each(|page| page.ready_bytes = 0);
    }

    /// In order of delivery. Some of these positions may be empty.
    pub(super) fn ready_positions(&self) -> impl Iterator<Item = Range<u64>> {
        let mut next = self.cursor;
        let others = self.at_back.iter().cloned().chain([(self.end, 0..0)]).flat_map(move |(behind, positions)| {
            let ahead = next..behind;
            next = next.max(behind);
            [ahead, positions]
        });
        self.requeued.iter().cloned().chain(others).filter(|positions| !positions.is_empty())
    }

    /// Every message is among these.
    pub(super) fn positions(&self) -> Range<u64> {
        self.pages.front().map_or(self.end, |page| page.first)..self.end
    }

    /// The runs of positions that have a message.
    pub(super) fn live_among(&self, positions: &Range<u64>) -> RangeSet<u64> {
        let mut live = RangeSet::new();
        for page in self.pages_among(positions) {
            let within = positions.start.max(page.first)..positions.end.min(page.end());
            if page.live == page.span {
                live.insert(within);
            } else {
                let slots = (page.first..).zip(page.dead()).filter(|(at, is_dead)| !is_dead && within.contains(at));
                live.extend(slots.map(|(at, _)| at..at + 1));
            }
        }
        live
    }

    /// No client has seen a message from here on. Those that came back unsent do not count.
    pub(super) fn seen_end(&self) -> u64 {
        let returned = self.requeued.last().filter(|positions| positions.end == self.cursor);
        let marked_end = self.redelivered.last_range_value().map_or(0, |(positions, _)| positions.end);
        returned.map_or(self.cursor, |positions| positions.start).max(marked_end)
    }

    /// What clients have had or have now, with how often each came back.
    pub(super) fn delivered(&self) -> Vec<(Range<u64>, u32)> {
        let mut delivered = RangeMap::new();
        let handed_out = self.positions().start..self.cursor.min(self.window.delivered_end);
        if !handed_out.is_empty() {
            delivered.extend(self.requeued.gaps(&handed_out).map(|positions| (positions, 0)));
        }
        delivered.extend(self.marks());
        delivered.into_iter().collect()
    }

    /// Those that are marked redelivered, with how often each came back.
    pub(super) fn marks(&self) -> impl Iterator<Item = (Range<u64>, u32)> {
        let present = self.positions();
        let clipped = self
            .redelivered
            .iter()
            .map(move |(marked, returns)| (marked.start.max(present.start)..marked.end.min(present.end), *returns));
        clipped.filter(|(positions, _)| !positions.is_empty())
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
