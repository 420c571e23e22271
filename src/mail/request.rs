//! From channels to queues.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, QueueAddress, ShardId};

pub enum Request {
    /// Enqueues the batch's next `count` published messages. `confirm_to` is the first one's.
    Publish {
        queue: QueueAddress,
        confirm_to: ConfirmTo,
        count: u32,
    },
    /// Enqueues the one message of the request before, so that a message crosses to a shard only once.
    PublishAgain(QueueAddress),
    /// Asks for [`Event::Receipt`](super::Event::Receipt) once the shard has taken in all earlier requests and,
    /// if `is_stored`, has them in its journal.
    Receipt {
        from: ChannelAddress,
        group: u64,
        is_stored: bool,
    },
    /// The same for a group of dead letters. The answer is `DeadLettersTaken`.
    DeadLetterReceipt {
        from: ShardId,
        group: u64,
        is_stored: bool,
    },
    DeadLettersTaken {
        group: u64,
    },
    /// Like `Receipt`, for one relayed queue. A shard's own receipt says nothing of those, since one that is out of
    /// reach must not hold up the rest.
    RelayReceipt {
        queue: QueueAddress,
        to: Recipient,
        is_stored: bool,
    },
    Settle(Settlement),
    /// The catalog has other rules for the queue, or no longer has it.
    Reconfigure(QueueAddress),
    /// Always gets exactly one [`Reply`](super::Reply).
    Call {
        from: ChannelAddress,
        queue: QueueAddress,
        call: QueueCall,
    },
    /// Lends slots of a channel's global prefetch window. `asked` is how many the queue wanted, or 0 if the
    /// channel offers them unasked. Always gets [`Event::CreditReturn`](super::Event::LoanEnded).
    CreditGrant {
        queue: QueueAddress,
        consumer: ConsumerAddress,
        asked: u32,
        granted: u32,
    },
    /// The connection's socket has taken deliveries of this cost from this shard.
    Drained {
        connection: ConnectionId,
        cost: usize,
    },
}

/// Who waits for a receipt, and for which of its groups.
#[derive(Clone, Copy)]
pub enum Recipient {
    Channel(ChannelAddress, u64),
    DeadLetters(ShardId, u64),
}

/// Whom a full queue tells when it refuses a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfirmTo {
    Unconfirmed,
    /// The channel, and the publish's number on it.
    Confirmed(ChannelAddress, u64),
    /// A dead letter that must not be lost. It is taken even over the limit.
    Forced,
    /// Like `Confirmed`, for a message that an operator moves. A full queue refuses it and drops nothing.
    Moved(ChannelAddress, u64),
}

/// Sent between nodes by position: add new ones at the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum QueueCall {
    Count,
    Purge,
    Delete {
        if_unused: bool,
        if_empty: bool,
    },
    Get {
        no_ack: bool,
    },
    /// Hands out up to this many messages at once, as they are stored.
    Take(u32),
    /// Shows ready messages, and changes nothing.
    Browse {
        skip: u64,
        count: u32,
    },
    Consume(ConsumerId, ConsumerOptions),
    /// Ends deliveries but keeps the consumer's place, so that no successor gets ahead of what it hands back.
    Pause(ConsumerId),
    Cancel(ConsumerId),
    /// Says whether the consumer needs a loan for each delivery from now on.
    SetNeedsCredit(ConsumerId, bool),
    /// These three are for parked messages, and need
    /// [`FeatureLevel::SAFE_DEFAULTS`](crate::model::FeatureLevel::SAFE_DEFAULTS).
    TakeParked(u32),
    BrowseParked {
        skip: u64,
        count: u32,
    },
    PurgeParked,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ConsumerOptions {
    /// 0 is no limit.
    pub prefetch: u16,
    pub priority: i64,
    pub exclusive: bool,
    pub no_ack: bool,
    pub needs_credit: bool,
}

/// Messages that stand next to each other in a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: u64,
    pub count: u32,
}

/// The end of some deliveries. The channel sends one for everything it is sent, whatever happens to it.
#[derive(Debug, Clone, Copy)]
pub struct Settlement {
    pub queue: QueueAddress,
    /// None for `basic.get`.
    pub consumer: Option<ConsumerId>,
    pub span: Span,
    pub outcome: Outcome,
}

/// Sent between nodes by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Acked,
    /// Gone without an acknowledgement.
    Taken,
    Rejected,
    /// Their channel has closed or recovered, so they go back to their places.
    Requeued,
    /// The client never saw them, so they do not count as redelivered.
    Unsent,
    /// The client has asked to requeue them. A quorum queue with no delivery limit puts them at the back.
    Nacked,
}

impl ConfirmTo {
    /// That of the same publisher's message which comes `count` later.
    #[inline]
    pub fn later(self, count: u32) -> Self {
        match self {
            Self::Confirmed(channel, number) => Self::Confirmed(channel, number + u64::from(count)),
            Self::Moved(channel, number) => Self::Moved(channel, number + u64::from(count)),
            other => other,
        }
    }
}

impl Span {
    pub fn positions(self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    /// Grows to cover `next` if that follows directly.
    #[inline]
    pub(super) fn absorb(&mut self, next: Self) -> bool {
        let joined = self.count.checked_add(next.count).filter(|_| self.positions().end == next.first);
        self.count = joined.unwrap_or(self.count);
        joined.is_some()
    }
}
