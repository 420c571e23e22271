//! What a page has at one position, and ways to read several.

use super::chunks::{Chunks, Place};
use crate::{
    model::{Flags, MessageView, Timestamp},
    store::Entry,
};

#[derive(Clone, Default)]
pub(super) enum Slot {
    #[default]
    Empty,
    Packed(Place, Timestamp),
    /// The message is large, other queues have it too, or it has come from a file or a peer.
    Whole(Entry),
}

/// A message that is in memory.
#[derive(Clone, Copy)]
pub struct EntryView<'a> {
    pub message: MessageView<'a>,
    pub enqueued_at: Timestamp,
}

/// Some neighbouring slots.
#[derive(Clone, Copy)]
pub(super) struct SlotRange<'a> {
    pub(super) slots: &'a [Slot],
    pub(super) chunks: &'a Chunks,
}

impl Slot {
    #[inline]
    pub(super) fn is_filled(&self) -> bool {
        !matches!(self, Self::Empty)
    }

    #[inline(always)]
    fn place(&self) -> Option<Place> {
        if let Self::Packed(place, _) = self { Some(*place) } else { None }
    }
}

impl EntryView<'_> {
    pub fn to_entry(self) -> Entry {
        Entry { message: self.message.to_message(), enqueued_at: self.enqueued_at }
    }
}

impl<'a> SlotRange<'a> {
    /// Gives `None` for each empty slot.
    #[inline(always)]
    pub(super) fn iter(self) -> impl Iterator<Item = Option<EntryView<'a>>> {
        self.slots.iter().map(|slot| match *slot {
            Slot::Empty => None,
            Slot::Packed(place, enqueued_at) => {
                Some(EntryView { message: MessageView::of_packed(self.chunks.bytes(place, place)), enqueued_at })
            }
            Slot::Whole(Entry { ref message, enqueued_at }) => Some(EntryView { message: message.view(), enqueued_at }),
        })
    }

    #[inline(always)]
    pub(super) fn packed_sizes(self, without: Flags) -> impl Iterator<Item = usize> {
        let places = self.slots.iter().map_while(Slot::place);
        places.take_while(move |place| !place.flags.intersects(without)).map(|place| place.size.into())
    }

    /// The first `count` slots must be packed.
    #[inline(always)]
    pub(super) fn packed_pieces(self, count: usize) -> impl Iterator<Item = (&'a [u8], impl Iterator<Item = u32>)> {
        let place = |slot: &Slot| slot.place().expect("the slot is packed");
        self.slots[..count].chunk_by(move |one, next| place(one).shares_chunk_with(place(next))).map(move |slots| {
            let bytes = self.chunks.bytes(place(&slots[0]), place(&slots[slots.len() - 1]));
            (bytes, slots.iter().map(move |slot| place(slot).size.into()))
        })
    }
}
