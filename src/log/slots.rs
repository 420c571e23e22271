//! Which of a page's positions have a message, and which of those messages are in memory.

use std::{mem, ops::Range};

use super::{
    chunks::Chunks,
    slot::{EntryView, Slot, SlotRange},
};
use crate::{
    model::{MessageView, PackedRun, Timestamp},
    store::{Entry, Holes, SPAN_MAX},
};

/// Roughly what the allocator and the reference count add to a message.
const MESSAGE_OVERHEAD: usize = 40;
const SLOT_SIZE: usize = size_of::<Slot>();

/// Positions are given as indices from the page's first.
#[derive(Default)]
pub(super) struct Slots {
    span: u32,
    /// The messages that are not settled.
    live: u32,
    /// The index of the first of `in_memory`.
    start: u32,
    /// The live messages that are only on disk.
    paged_out: u32,
    in_memory: Vec<Slot>,
    chunks: Chunks,
    /// This is kept only while some message is paged out. Otherwise every empty slot is a hole.
    holes: Holes,
    memory: usize,
    body_size_in_memory: u64,
    /// A message that is settled while it is paged out counts as the average.
    body_size_paged_out: u64,
    /// Some message has been counted in that way.
    is_size_estimated: bool,
}

/// The size that a log expects its next page to reach.
#[derive(Clone, Copy, Default)]
pub(super) struct SizeHint {
    span: u8,
    chunk_size: u16,
}

/// The messages among some positions.
pub struct Measure {
    pub messages: u64,
    pub body_size: u64,
    /// Some paged-out messages have been counted as their page's average.
    pub is_estimate: bool,
}

#[inline]
pub(super) fn memory_of(message: MessageView<'_>) -> usize {
    message.size() + MESSAGE_OVERHEAD
}

impl Slots {
    pub(super) fn new(hint: SizeHint) -> Self {
        let (in_memory, chunks) = (Vec::with_capacity(hint.span.into()), Chunks::new(hint.chunk_size));
        Self { in_memory, chunks, ..Self::default() }
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        SizeHint { span: self.span.try_into().unwrap_or(u8::MAX), chunk_size: self.chunks.wanted_size() }
    }

    pub(super) fn on_disk(span: u32, live: u32, holes: Holes, body_size: u64, is_size_estimated: bool) -> Self {
        Self {
            span,
            live,
            paged_out: live,
            holes,
            body_size_paged_out: body_size,
            is_size_estimated,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn span(&self) -> u32 {
        self.span
    }

    #[inline]
    pub(super) fn live(&self) -> u32 {
        self.live
    }

    #[inline]
    pub(super) fn paged_out(&self) -> u32 {
        self.paged_out
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    /// This much of the [`memory`](Self::memory) waits for more messages.
    #[inline]
    pub(super) fn spare_memory(&self) -> usize {
        self.chunks.spare_size()
    }

    pub(super) fn body_size(&self) -> u64 {
        self.body_size_in_memory + self.body_size_paged_out
    }

    /// The average body size of the messages that are paged out.
    pub(super) fn average_paged_out(&self) -> u64 {
        self.body_size_paged_out / u64::from(self.paged_out.max(1))
    }

    /// Every message that is in memory is among these.
    #[inline]
    pub(super) fn loaded(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.in_memory.len()
    }

    #[inline]
    pub(super) fn is_in_memory(&self, index: usize) -> bool {
        self.in_memory.get(index.wrapping_sub(self.start as usize)).is_some_and(Slot::is_filled)
    }

    #[inline]
    pub(super) fn is_live(&self, index: usize) -> bool {
        if self.paged_out == 0 { self.is_in_memory(index) } else { !self.holes.contains(index) }
    }

    pub(super) fn first_paged_out(&self) -> Option<usize> {
        if self.paged_out == 0 {
            return None;
        }
        (0..self.span as usize).find(|index| self.is_live(*index) && !self.is_in_memory(*index))
    }

    /// The slots of those `indices` that are among the [`loaded`](Self::loaded) ones.
    #[inline]
    pub(super) fn slice(&self, indices: Range<usize>) -> SlotRange<'_> {
        SlotRange { slots: &self.in_memory[self.clip(indices)], chunks: &self.chunks }
    }

    /// The messages that are in memory, with their indices.
    pub(super) fn entries(&self) -> impl Iterator<Item = (usize, EntryView<'_>)> {
        self.loaded().zip(self.slice(self.loaded()).iter()).filter_map(|(index, entry)| Some((index, entry?)))
    }

    /// Gives the message of a page that has only one, with an allocation of its own.
    pub(super) fn sole_entry(&self) -> Option<&Entry> {
        if let [Slot::Whole(entry)] = &self.in_memory[..] { Some(entry) } else { None }
    }

    pub(super) fn holes(&self) -> Holes {
        if self.paged_out > 0 || self.live == self.span {
            self.holes.clone()
        } else {
            Holes::from_fn(self.span, |index| !self.is_in_memory(index))
        }
    }

    pub(super) fn measure(&self, indices: Range<usize>) -> Measure {
        if indices.len() == self.span as usize {
            return Measure {
                messages: self.live.into(),
                body_size: self.body_size(),
                is_estimate: self.is_size_estimated,
            };
        }
        let (mut count, mut body_size) = (0, 0);
        for entry in self.slice(indices.clone()).iter().flatten() {
            count += 1;
            body_size += entry.message.body_size();
        }
        if self.paged_out == 0 {
            return Measure { messages: count, body_size, is_estimate: false };
        }
        let live = indices.filter(|index| !self.holes.contains(*index)).count() as u64;
        let (paged_out, all_paged_out) = (live - count, u64::from(self.paged_out));
        Measure {
            messages: live,
            body_size: body_size + self.body_size_paged_out * paged_out / all_paged_out,
            is_estimate: paged_out > 0 && (paged_out < all_paged_out || self.is_size_estimated),
        }
    }

    /// Adds a message after all others, to a page that has never been evicted. Gives the memory that this took.
    #[inline(always)]
    pub(super) fn push(&mut self, index: usize, entry: Entry) -> usize {
        let added = memory_of(entry.message.view()) + (index + 1 - self.in_memory.len()) * SLOT_SIZE;
        if index > self.in_memory.len() {
            self.in_memory.resize(index, Slot::Empty);
        }
        self.body_size_in_memory += entry.message.view().body_size();
        self.in_memory.push(Slot::Whole(entry));
        self.span = self.in_memory.len() as u32;
        self.live += 1;
        self.memory += added;
        added
    }

    /// Like [`push`](Self::push), for as many of the `run`'s messages as fit in a chunk of at most `size_max` bytes, and
    /// at least one. It takes them off the run.
    #[inline(always)]
    pub(super) fn push_packed(
        &mut self,
        index: usize,
        run: &mut PackedRun<'_>,
        at: Timestamp,
        size_max: usize,
    ) -> usize {
        let span_before = self.in_memory.len();
        if index > span_before {
            self.in_memory.resize(index, Slot::Empty);
        }
        let mut body_size = 0;
        let mut added = self.chunks.add(
            run,
            SPAN_MAX as usize - index,
            size_max,
            #[inline(always)]
            |place| {
                body_size += u64::from(place.body_size);
                self.in_memory.push(Slot::Packed(place, at));
            },
        );
        added += (self.in_memory.len() - span_before) * SLOT_SIZE;
        self.body_size_in_memory += body_size;
        self.span = self.in_memory.len() as u32;
        self.live += self.span - index as u32;
        self.memory += added;
        added
    }

    #[inline]
    pub(super) fn remove(&mut self, indices: Range<usize>) {
        if self.paged_out > 0 {
            self.remove_paged_out(indices.clone());
        }
        let clipped = self.clip(indices);
        let slots = &mut self.in_memory[clipped];
        let (mut count, mut memory, mut body_size, mut has_whole) = (0, 0, 0, false);
        for slot in &mut *slots {
            match *slot {
                Slot::Empty => continue,
                Slot::Packed(place, _) => {
                    memory += self.chunks.remove(place);
                    body_size += u64::from(place.body_size);
                    *slot = Slot::Empty;
                }
                Slot::Whole(Entry { ref message, .. }) => {
                    memory += memory_of(message.view());
                    body_size += message.view().body_size();
                    has_whole = true;
                }
            }
            count += 1;
        }
        // This is a second pass, so that no reference count keeps the processor from overlapping the cache misses.
        if has_whole {
            slots.fill_with(Slot::default);
        }
        self.live -= count;
        self.memory -= memory;
        self.body_size_in_memory -= body_size;
        if self.live == self.paged_out {
            self.in_memory = Vec::new();
            self.memory = 0;
        }
    }

    /// Gives each packed message an allocation of its own, which can be shared.
    pub(super) fn unpack(&mut self) {
        for slot in &mut self.in_memory {
            if let Slot::Packed(place, enqueued_at) = *slot {
                let message = MessageView::of_packed(self.chunks.bytes(place, place)).to_message();
                self.memory = self.memory + memory_of(message.view()) - self.chunks.remove(place);
                *slot = Slot::Whole(Entry { message, enqueued_at });
            }
        }
    }

    /// Replaces each transient message that is in memory with a persistent copy.
    pub(super) fn make_persistent(&mut self) {
        self.unpack();
        for slot in &mut self.in_memory {
            if let Slot::Whole(Entry { message, .. }) = slot
                && !message.view().is_persistent()
            {
                *message = message.view().to_persistent();
            }
        }
    }

    /// Call it only once a segment has the messages.
    pub(super) fn evict(&mut self) {
        *self = Self::on_disk(self.span, self.live, self.holes(), self.body_size(), self.is_size_estimated);
    }

    /// Takes those of a segment's messages that are paged out. They must be in order.
    pub(super) fn load(&mut self, entries: impl Iterator<Item = (usize, Entry)>) {
        let is_paged_out =
            |index: usize| index < self.span as usize && self.is_live(index) && !self.is_in_memory(index);
        let entries: Vec<_> = entries.filter(|(index, _)| is_paged_out(*index)).collect();
        for (_, entry) in &entries {
            let body_size = entry.message.view().body_size();
            self.paged_out -= 1;
            self.body_size_paged_out = self.body_size_paged_out.saturating_sub(body_size);
            self.body_size_in_memory += body_size;
            self.memory += memory_of(entry.message.view());
        }
        self.forget_disk_if_unneeded();

        // The slots cover only the messages in memory, so that a reader's settled ones cost nothing.
        self.memory -= self.in_memory.len() * SLOT_SIZE;
        let earlier = self.loaded().zip(mem::take(&mut self.in_memory));
        let loaded = entries.into_iter().map(|(index, entry)| (index, Slot::Whole(entry)));
        let entries: Vec<_> = loaded.chain(earlier.filter(|(_, slot)| slot.is_filled())).collect();
        let start = entries.iter().map(|(index, _)| *index).min().unwrap_or(0);
        let end = entries.iter().map(|(index, _)| index + 1).max().unwrap_or(0);
        self.start = start as u32;
        self.in_memory = vec![Slot::Empty; end - start];
        self.memory += self.in_memory.len() * SLOT_SIZE;
        for (index, slot) in entries {
            self.in_memory[index - start] = slot;
        }
    }

    fn remove_paged_out(&mut self, indices: Range<usize>) {
        let mut removed = 0;
        if indices.len() == self.span as usize {
            removed = self.paged_out;
        } else {
            for index in indices {
                removed += u32::from(self.holes.insert(index, self.span) && !self.is_in_memory(index));
            }
        }
        self.body_size_paged_out -= self.body_size_paged_out * u64::from(removed) / u64::from(self.paged_out);
        self.is_size_estimated |= removed > 0;
        self.paged_out -= removed;
        self.live -= removed;
        self.forget_disk_if_unneeded();
    }

    fn forget_disk_if_unneeded(&mut self) {
        if self.paged_out == 0 {
            self.holes = Holes::default();
            self.body_size_paged_out = 0;
            self.is_size_estimated = false;
        }
    }

    /// Turns indices of the page into indices of `in_memory`.
    #[inline]
    fn clip(&self, indices: Range<usize>) -> Range<usize> {
        let clip = |index: usize| index.saturating_sub(self.start as usize).min(self.in_memory.len());
        clip(indices.start)..clip(indices.end)
    }
}
