//! What an endpoint tells its protocol.

use std::ops::Range;

use crate::{
    mail::{MessageReader, Reply},
    model::{MessageView, QueueAddress, Timestamp},
};

/// `Data` is what the protocol keeps for each subscription.
pub enum EndpointEvent<'a, 'batch, Data> {
    /// Every queue has taken the publish with this number, and has stored it if it must.
    Confirmed {
        number: u64,
        /// The same holds for each earlier publish that has had no answer yet.
        covers_earlier: bool,
        /// How many publishes this confirms.
        count: u64,
    },
    /// A full or unreachable queue did not take the publish with this number.
    Refused {
        number: u64,
    },
    /// The queues have taken in publishes of this total [`cost`](super::Published::cost), with or without confirms.
    CreditReturned {
        cost: usize,
    },
    Deliver(Deliveries<'a, 'batch, Data>),
    /// Deliveries came that the client can no longer take. Their `cost` is still owed to the queue's shard.
    Withheld {
        queue: QueueAddress,
        cost: usize,
    },
    /// The subscription has ended, because its queue was deleted.
    Cancelled(Data),
    /// The open call has ended.
    Replied(Reply),
}

/// The endpoint has given back all that it held, and its queues have taken that in.
pub struct Closed;

/// Neighbouring messages of one queue, for one subscription.
pub struct Deliveries<'a, 'batch, Data> {
    pub subscription: &'a Data,
    pub queue: QueueAddress,
    pub redelivered: bool,
    /// When they must be settled. `None` means that the subscription does not acknowledge.
    pub ack_deadline: Option<Timestamp>,
    /// What they take of the connection's window on the queue's shard, until the protocol reports them
    /// [`Drained`](crate::mail::Request::Drained).
    pub cost: usize,
    pub messages: TaggedMessages<'a, 'batch>,
}

/// Gives each message with its delivery tag. The messages stay in the batch that brought them.
pub struct TaggedMessages<'a, 'batch> {
    tags: Range<u64>,
    reader: &'a mut MessageReader<'batch>,
}

impl<'a, 'batch> TaggedMessages<'a, 'batch> {
    #[inline]
    pub(super) fn new(tags: Range<u64>, reader: &'a mut MessageReader<'batch>) -> Self {
        Self { tags, reader }
    }

    #[inline]
    pub fn remaining(&self) -> u32 {
        (self.tags.end - self.tags.start) as u32
    }

    /// Gives the remaining messages without taking them.
    pub fn peek(&self) -> impl Iterator<Item = MessageView<'batch>> {
        self.reader.clone().take(self.remaining() as usize)
    }
}

impl<'batch> Iterator for TaggedMessages<'_, 'batch> {
    type Item = (u64, MessageView<'batch>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.tags.next()?, self.reader.next()?))
    }
}

impl Drop for TaggedMessages<'_, '_> {
    /// Skips what is unread, so that the batch's next delivery starts at its own messages.
    #[inline]
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
