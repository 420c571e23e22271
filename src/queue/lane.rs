//! Messages in order of arrival, each at a position that never changes.

use std::{collections::VecDeque, ops::Range};

use rangemap::RangeSet;

use crate::model::Message;

/// Pages let the middle of a lane go while one old message stays unacknowledged.
const PAGE_SLOTS_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Lane {
    pages: VecDeque<Page>,
    /// The position of the next message to arrive.
    end: u64,
    /// From here on, nothing has been handed out.
    cursor: u64,
    /// Before the cursor, but ready again.
    requeued: RangeSet<u64>,
    redelivered: RangeSet<u64>,
    ready: u64,
}

struct Page {
    first: u64,
    slots: Vec<Option<Message>>,
    live: usize,
}

/// The oldest ready messages, as far as they are neighbours and alike.
pub(super) struct Front<'a> {
    pub(super) first: u64,
    pub(super) redelivered: bool,
    slots: &'a [Option<Message>],
}

impl<'a> Front<'a> {
    #[inline]
    pub(super) fn messages(&self) -> impl Iterator<Item = &'a Message> + use<'a> {
        self.slots.iter().map_while(Option::as_ref)
    }
}

impl Page {
    fn end(&self) -> u64 {
        self.first + self.slots.len() as u64
    }

    fn slots_of(&self, positions: &Range<u64>) -> Range<usize> {
        (positions.start.max(self.first) - self.first) as usize..(positions.end.min(self.end()) - self.first) as usize
    }
}

impl Lane {
    pub(super) fn ready(&self) -> u64 {
        self.ready
    }

    #[inline]
    pub(super) fn push(&mut self, message: Message) {
        match self.pages.back_mut() {
            Some(page) if page.slots.len() < PAGE_SLOTS_MAX && page.end() == self.end => {
                page.slots.push(Some(message));
                page.live += 1;
            }
            _ => self.pages.push_back(Page { first: self.end, slots: vec![Some(message)], live: 1 }),
        }
        self.end += 1;
        self.ready += 1;
    }

    #[inline]
    pub(super) fn front(&self) -> Option<Front<'_>> {
        let mut positions = self.requeued.first().cloned().unwrap_or(self.cursor..self.end);
        let page = self.pages.get(self.page_index(positions.start)).filter(|_| !positions.is_empty())?;
        let mut redelivered = false;
        if let Some(marked) = self.redelivered.overlapping(&positions).next() {
            redelivered = marked.start <= positions.start;
            positions.end = positions.end.min(if redelivered { marked.end } else { marked.start });
        }
        Some(Front { first: positions.start, redelivered, slots: &page.slots[page.slots_of(&positions)] })
    }

    /// Hands out the first `count` messages of the [`front`](Self::front).
    #[inline]
    pub(super) fn take(&mut self, count: u32) {
        let count = u64::from(count);
        match self.requeued.first() {
            Some(requeued) => self.requeued.remove(requeued.start..requeued.start + count),
            None => self.cursor += count,
        }
        self.ready -= count;
    }

    /// Returns handed-out messages to their old places, so that order survives a consumer's death.
    pub(super) fn requeue(&mut self, positions: Range<u64>, seen_by_client: bool) {
        self.ready += positions.end - positions.start;
        if seen_by_client {
            self.redelivered.insert(positions.clone());
        }
        self.requeued.insert(positions);
    }

    /// Drops handed-out messages for good.
    pub(super) fn remove(&mut self, positions: Range<u64>) {
        let mut index = self.page_index(positions.start);
        while let Some(page) = self.pages.get_mut(index).filter(|page| page.first < positions.end) {
            let slots = page.slots_of(&positions);
            page.live -= page.slots[slots].iter_mut().filter_map(Option::take).count();
            if page.live == 0 {
                self.pages.remove(index);
            } else {
                index += 1;
            }
        }
        if !self.redelivered.is_empty() {
            self.redelivered.remove(positions);
        }
    }

    pub(super) fn purge(&mut self) {
        for positions in std::mem::take(&mut self.requeued).into_iter().chain(Some(self.cursor..self.end)) {
            if !positions.is_empty() {
                self.remove(positions);
            }
        }
        (self.cursor, self.ready) = (self.end, 0);
    }

    /// The first page that ends after `position`.
    #[inline]
    fn page_index(&self, position: u64) -> usize {
        self.pages.partition_point(|page| page.end() <= position)
    }
}
