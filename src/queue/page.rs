//! A stretch of a lane. It is in memory, in a segment file, or both.

use std::ops::Range;

use crate::{
    model::Message,
    store::{Entry, SPAN_MAX, SegmentSize, SegmentSummary, SharedBodyId},
};

/// What the allocator and the reference count add to a message, roughly.
const MESSAGE_OVERHEAD: usize = 40;
const SLOT_SIZE: usize = size_of::<Option<Entry>>();

pub(super) struct Page {
    pub(super) first: u64,
    pub(super) span: u32,
    /// Messages that are not settled, ready or not.
    pub(super) live: u32,
    /// The memory that it holds.
    pub(super) size: usize,
    /// The bodies of its live messages. One that is settled while the page is on disk counts as the average.
    pub(super) body_size: u64,
    /// Some of its messages must survive a restart.
    pub(super) is_durable: bool,
    pub(super) segment: Option<SegmentSize>,
    pub(super) task: Task,
    /// It has just one message, which other queues have too.
    pub(super) shared_body: Option<SharedBodyId>,
    /// Its share of the lane's `ready_bytes`.
    pub(super) ready_bytes: u64,
    /// It was mostly settled when last looked at.
    pub(super) was_sparse: bool,
    contents: Contents,
}

/// What the page waits for from the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Task {
    None,
    /// If `evicts`, it leaves memory once it is written.
    Write {
        evicts: bool,
    },
    Load,
}

enum Contents {
    Resident(Vec<Option<Entry>>),
    /// `dead` is empty while every position has its message, so a backlog takes no memory per message.
    Evicted {
        dead: Vec<bool>,
    },
}

#[inline]
pub(super) fn memory_of(message: &Message) -> usize {
    message.view().size() + MESSAGE_OVERHEAD
}

impl Page {
    pub(super) fn new(first: u64, capacity: usize) -> Self {
        Self {
            first,
            span: 0,
            live: 0,
            size: 0,
            body_size: 0,
            is_durable: false,
            segment: None,
            task: Task::None,
            shared_body: None,
            ready_bytes: 0,
            was_sparse: false,
            contents: Contents::Resident(Vec::with_capacity(capacity)),
        }
    }

    /// A segment's persistent messages.
    pub(super) fn recovered(summary: &SegmentSummary) -> Self {
        let dead: Vec<_> = summary.persistent().map(|is_persistent| !is_persistent).collect();
        let live = dead.iter().filter(|is_dead| !**is_dead).count() as u32;
        let contents = Contents::Evicted { dead: if live == summary.span { Vec::new() } else { dead } };
        let (span, segment) = (summary.span, Some(summary.size));
        Self {
            span,
            live,
            body_size: summary.body_size,
            is_durable: true,
            segment,
            contents,
            ..Self::new(summary.id.first, 0)
        }
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.span)
    }

    #[inline]
    pub(super) fn slots(&self) -> Option<&[Option<Entry>]> {
        match &self.contents {
            Contents::Resident(slots) => Some(slots),
            Contents::Evicted { .. } => None,
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (u64, &Entry)> {
        let slots = (self.first..).zip(self.slots().unwrap_or_default());
        slots.filter_map(|(position, slot)| Some((position, slot.as_ref()?)))
    }

    /// Whether each position is without a message.
    pub(super) fn dead(&self) -> impl Iterator<Item = bool> {
        (0..self.span as usize).map(|index| match &self.contents {
            Contents::Resident(slots) => slots[index].is_none(),
            Contents::Evicted { dead } => dead.get(index) == Some(&true),
        })
    }

    #[inline]
    pub(super) fn indices_of(&self, positions: &Range<u64>) -> Range<usize> {
        (positions.start.max(self.first) - self.first) as usize..(positions.end.min(self.end()) - self.first) as usize
    }

    pub(super) fn live_among(&self, positions: &Range<u64>) -> u64 {
        let indices = self.indices_of(positions);
        let live = match &self.contents {
            _ if indices.len() == self.span as usize => self.live as usize,
            _ if self.live == self.span => indices.len(),
            Contents::Resident(slots) => slots[indices].iter().flatten().count(),
            Contents::Evicted { dead } => dead[indices].iter().filter(|is_dead| !**is_dead).count(),
        };
        live as u64
    }

    pub(super) fn body_size_among(&self, positions: &Range<u64>) -> u64 {
        let indices = self.indices_of(positions);
        match self.slots() {
            _ if indices.len() == self.span as usize => self.body_size,
            Some(slots) => slots[indices].iter().flatten().map(|entry| entry.message.view().body_size()).sum(),
            None => self.body_size * self.live_among(positions) / u64::from(self.live.max(1)),
        }
    }

    /// What is in a segment, or on its way there, never grows.
    #[inline]
    pub(super) fn takes(&self, position: u64, memory: usize, size_max: usize) -> bool {
        let is_open = self.segment.is_none() && self.task == Task::None && self.shared_body.is_none();
        is_open && position - self.first < SPAN_MAX.into() && self.size + memory <= size_max
    }

    /// Gives the memory that this added.
    #[inline(always)]
    pub(super) fn put(&mut self, position: u64, entry: Entry) -> usize {
        let Contents::Resident(slots) = &mut self.contents else {
            unreachable!("only a page in memory takes messages")
        };
        let index = (position - self.first) as usize;
        let added = memory_of(&entry.message) + (index + 1 - slots.len()) * SLOT_SIZE;
        if index > slots.len() {
            slots.resize_with(index, || None);
        }
        self.body_size += entry.message.view().body_size();
        slots.push(Some(entry));
        (self.span, self.live, self.size) = (slots.len() as u32, self.live + 1, self.size + added);
        added
    }

    #[inline]
    pub(super) fn remove(&mut self, positions: &Range<u64>) {
        let indices = self.indices_of(positions);
        match &mut self.contents {
            Contents::Resident(slots) => {
                // Two passes, so that no reference count keeps the processor from overlapping the cache misses.
                for entry in slots[indices.clone()].iter().flatten() {
                    self.live -= 1;
                    self.size -= memory_of(&entry.message);
                    self.body_size -= entry.message.view().body_size();
                }
                slots[indices].fill_with(|| None);
            }
            Contents::Evicted { .. } if indices.len() == self.span as usize => self.live = 0,
            Contents::Evicted { dead } => {
                dead.resize(self.span as usize, false);
                let removed = dead[indices].iter_mut().filter(|is_dead| !**is_dead).map(|it| *it = true).count() as u32;
                self.body_size -= self.body_size * u64::from(removed) / u64::from(self.live.max(1));
                self.live -= removed;
            }
        }
        if self.live == 0 {
            (self.size, self.body_size) = (0, 0);
        }
    }

    pub(super) fn evict(&mut self) {
        let dead = if self.live == self.span { Vec::new() } else { self.dead().collect() };
        (self.contents, self.size) = (Contents::Evicted { dead }, 0);
    }

    /// Takes back its messages from those of its segment.
    pub(super) fn load(&mut self, entries: Vec<(u64, Entry)>) {
        let (dead, span): (Vec<_>, _) = (self.dead().collect(), self.span);
        (self.contents, self.live, self.body_size) = (Contents::Resident(Vec::with_capacity(dead.len())), 0, 0);
        for (position, entry) in entries {
            if dead.get((position - self.first) as usize) == Some(&false) {
                self.put(position, entry);
            }
        }
        if let Contents::Resident(slots) = &mut self.contents {
            slots.resize_with(dead.len(), || None);
        }
        self.span = span;
    }
}
