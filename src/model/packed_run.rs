//! Small messages that lie end to end, and can be copied as one.

use super::{Flags, MessageView, PACKED_SIZE_MAX};

/// The messages have the same flags, and at most [`PACKED_SIZE_MAX`] bytes each.
#[derive(Clone, Copy)]
pub struct PackedRun<'a> {
    bytes: &'a [u8],
    sizes: &'a [u32],
}

impl<'a> PackedRun<'a> {
    /// Gives the longest run at the start of the packed messages with these `sizes`. A size of 0 ends it.
    #[inline]
    pub fn starting(bytes: &'a [u8], sizes: &'a [u32]) -> Option<Self> {
        let (mut count, mut end) = (0, 0);
        for size in sizes.iter().map(|size| *size as usize) {
            if !(1..=PACKED_SIZE_MAX).contains(&size) || bytes[end] != bytes[0] {
                break;
            }
            count += 1;
            end += size;
        }
        (count > 0).then(|| Self { bytes: &bytes[..end], sizes: &sizes[..count] })
    }

    #[inline]
    pub fn count(self) -> usize {
        self.sizes.len()
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Gives `None` once every message has been taken.
    #[inline]
    pub fn first(self) -> Option<MessageView<'a>> {
        self.messages().next()
    }

    #[inline]
    pub fn flags(self) -> Flags {
        self.first().map(MessageView::flags).unwrap_or_default()
    }

    #[inline]
    pub fn messages(self) -> impl Iterator<Item = MessageView<'a>> {
        let mut unread = self.bytes;
        self.sizes.iter().map(move |size| {
            let message;
            (message, unread) = unread.split_at(*size as usize);
            MessageView::of_packed(message)
        })
    }

    /// Takes off the first `count` messages, and gives them.
    pub fn split_off_front(&mut self, count: usize) -> Self {
        let sizes = &self.sizes[..count];
        let front = Self { bytes: &self.bytes[..sizes.iter().sum::<u32>() as usize], sizes };
        self.advance(count, front.bytes.len());
        front
    }

    /// Takes off the first `count` messages, which have `size` bytes together.
    #[inline]
    pub fn advance(&mut self, count: usize, size: usize) {
        *self = Self { bytes: &self.bytes[size..], sizes: &self.sizes[count..] };
    }
}
