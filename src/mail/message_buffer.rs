//! The messages that travel with a batch.
//!
//! Between shards, small messages are packed into one buffer, so that cores share no reference counts and
//! free none of each other's memory. Within a shard, and when large, they are handed over as they are.

use std::slice;

use crate::model::{Body, Message, MessageParts, MessageView};

#[derive(Default)]
pub struct MessageBuffer {
    items: Vec<Item>,
    packed: Vec<u8>,
}

enum Item {
    Whole(Message),
    Packed { size: usize },
}

/// Iterates over the messages in the order they were added.
pub struct MessageReader<'a> {
    items: slice::Iter<'a, Item>,
    packed: &'a [u8],
}

impl MessageBuffer {
    #[inline]
    pub(super) fn add_parts(&mut self, parts: &MessageParts<'_>, crosses_shards: bool) {
        if crosses_shards && matches!(parts.body, Body::Copied(_)) {
            parts.pack(&mut self.packed);
            self.items.push(Item::Packed { size: parts.size() });
        } else {
            self.items.push(Item::Whole(Message::new(parts)));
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

    pub fn push(&mut self, message: Message) {
        self.items.push(Item::Whole(message));
    }

    /// Borrows the messages, which are dropped later, all together. Changing a reference count is a memory barrier, and
    /// one between any two copies would keep the processor from overlapping their cache misses.
    pub fn read(&self) -> MessageReader<'_> {
        MessageReader { items: self.items.iter(), packed: &self.packed }
    }

    /// Hands the messages over in the order they were added.
    pub fn take(&mut self) -> impl Iterator<Item = Message> {
        let mut packed = &self.packed[..];
        self.items.drain(..).map(move |item| match item {
            Item::Whole(message) => message,
            Item::Packed { size } => next_packed(&mut packed, size).to_message(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    /// Gives the capacity in bytes.
    pub(super) fn capacity(&self) -> usize {
        self.items.capacity() * size_of::<Item>() + self.packed.capacity()
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.packed.clear();
    }
}

impl<'a> Iterator for MessageReader<'a> {
    type Item = MessageView<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<MessageView<'a>> {
        Some(match self.items.next()? {
            Item::Whole(message) => message.view(),
            Item::Packed { size } => next_packed(&mut self.packed, *size),
        })
    }
}

#[inline(always)]
fn next_packed<'a>(packed: &mut &'a [u8], size: usize) -> MessageView<'a> {
    let (message, rest) = packed.split_at(size);
    *packed = rest;
    MessageView::of_packed(message)
}
