//! The messages that travel with a batch.
//!
//! Small messages are packed into one buffer, so that they need no allocation, and so that cores share no reference
//! counts. A large one is handed over as it is, and so is one that several queues of the sender's shard share.

use std::{slice, vec::Drain};

use crate::model::{Message, MessageCow, MessageParts, MessageView, PackedRun};

/// In place of a size, this stands for the next of the whole messages.
const WHOLE: u32 = 0;

#[derive(Default)]
pub struct MessageBuffer {
    /// There is one for each message.
    sizes: Vec<u32>,
    packed: Vec<u8>,
    whole: Vec<Message>,
}

/// Iterates over the messages in the order they were added.
#[derive(Clone)]
pub struct MessageReader<'a> {
    sizes: slice::Iter<'a, u32>,
    packed: &'a [u8],
    whole: slice::Iter<'a, Message>,
}

/// Hands the messages over in the order they were added.
pub struct MessageDrain<'a> {
    sizes: &'a [u32],
    packed: &'a [u8],
    whole: Drain<'a, Message>,
}

impl MessageBuffer {
    #[inline(always)]
    pub(super) fn pack_parts(&mut self, parts: &MessageParts<'_>) {
        self.sizes.push(parts.size() as u32);
        parts.pack(&mut self.packed);
    }

    #[inline(always)]
    pub(super) fn add(&mut self, message: MessageView<'_>, crosses_shards: bool) {
        match message.owner() {
            Some(owner) if !crosses_shards || message.has_large_body() => self.push(owner.clone()),
            _ => {
                self.sizes.push(message.size() as u32);
                message.pack(&mut self.packed);
            }
        }
    }

    /// `bytes` are packed messages with these `sizes`.
    #[inline]
    pub(super) fn add_packed(&mut self, bytes: &[u8], sizes: impl Iterator<Item = u32>) {
        self.sizes.extend(sizes);
        self.packed.extend_from_slice(bytes);
    }

    #[inline]
    pub fn push(&mut self, message: Message) {
        self.sizes.push(WHOLE);
        self.whole.push(message);
    }

    /// Borrows the messages, which are dropped later, all together. Changing a reference count is a memory barrier, and
    /// one between any two copies would keep the processor from overlapping their cache misses.
    pub fn read(&self) -> MessageReader<'_> {
        MessageReader { sizes: self.sizes.iter(), packed: &self.packed, whole: self.whole.iter() }
    }

    /// The buffer must be cleared or dropped afterwards.
    pub fn take(&mut self) -> MessageDrain<'_> {
        MessageDrain { sizes: &self.sizes, packed: &self.packed, whole: self.whole.drain(..) }
    }

    pub(super) fn len(&self) -> usize {
        self.sizes.len()
    }

    /// Gives the capacity in bytes.
    pub(super) fn capacity(&self) -> usize {
        self.sizes.capacity() * size_of::<u32>() + self.whole.capacity() * size_of::<Message>() + self.packed.capacity()
    }

    pub(super) fn clear(&mut self) {
        self.sizes.clear();
        self.packed.clear();
        self.whole.clear();
    }
}

impl<'a> Iterator for MessageReader<'a> {
    type Item = MessageView<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<MessageView<'a>> {
        match *self.sizes.next()? {
            WHOLE => self.whole.next().map(Message::view),
            size => self.packed.split_off(..size as usize).map(MessageView::of_packed),
        }
    }
}

impl<'a> MessageDrain<'a> {
    /// Takes up to `count_max` messages at once. Gives `None` unless the next one is packed and small.
    #[inline]
    pub fn next_run(&mut self, count_max: usize) -> Option<PackedRun<'a>> {
        let run = PackedRun::starting(self.packed, &self.sizes[..count_max])?;
        self.sizes = &self.sizes[run.count()..];
        self.packed = &self.packed[run.as_bytes().len()..];
        Some(run)
    }
}

impl<'a> Iterator for MessageDrain<'a> {
    type Item = MessageCow<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<MessageCow<'a>> {
        match *self.sizes.split_off_first()? {
            WHOLE => self.whole.next().map(MessageCow::Owned),
            size => self.packed.split_off(..size as usize).map(MessageView::of_packed).map(MessageCow::Borrowed),
        }
    }
}
