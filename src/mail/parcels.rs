//! The messages that travel with a batch.
//!
//! Between shards, small messages are packed into one buffer, so that cores share no reference counts and
//! free none of each other's memory. Within a shard, and when large, they are handed over as they are.

use std::vec::Drain;

use crate::model::{Body, Draft, Message, MessageView};

#[derive(Default)]
pub struct Parcels {
    items: Vec<Item>,
    packed: Vec<u8>,
}

enum Item {
    Whole(Message),
    Packed { size: usize },
}

/// Gives the messages in the order they were added.
pub struct ParcelReader<'a> {
    items: Drain<'a, Item>,
    packed: &'a [u8],
}

pub enum Parcel<'a> {
    Whole(Message),
    Packed(MessageView<'a>),
}

impl Parcels {
    #[inline]
    pub(super) fn add_draft(&mut self, draft: &Draft<'_>, crosses_shards: bool) {
        if crosses_shards && matches!(draft.body, Body::Copied(_)) {
            draft.pack(&mut self.packed);
            self.items.push(Item::Packed { size: draft.size() });
        } else {
            self.items.push(Item::Whole(Message::new(draft)));
        }
    }

    #[inline]
    pub(super) fn add(&mut self, message: &Message, crosses_shards: bool) {
        let view = message.view();
        if crosses_shards && !view.has_large_body() {
            view.pack(&mut self.packed);
            self.items.push(Item::Packed { size: view.size() });
        } else {
            self.items.push(Item::Whole(message.clone()));
        }
    }

    pub fn read(&mut self) -> ParcelReader<'_> {
        ParcelReader { items: self.items.drain(..), packed: &self.packed }
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.packed.clear();
    }
}

impl<'a> Iterator for ParcelReader<'a> {
    type Item = Parcel<'a>;

    #[inline]
    fn next(&mut self) -> Option<Parcel<'a>> {
        Some(match self.items.next()? {
            Item::Whole(message) => Parcel::Whole(message),
            Item::Packed { size } => Parcel::Packed(MessageView::of_packed(self.packed.split_off(..size)?)),
        })
    }
}

impl Parcel<'_> {
    #[inline]
    pub fn view(&self) -> MessageView<'_> {
        match self {
            Self::Whole(message) => message.view(),
            Self::Packed(view) => *view,
        }
    }

    #[inline]
    pub fn into_message(self) -> Message {
        match self {
            Self::Whole(message) => message,
            Self::Packed(view) => view.to_message(),
        }
    }
}
