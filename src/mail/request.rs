//! The mail that endpoints send to queues.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BackupCall, MessageCall};
use crate::model::{ChannelAddress, ConnectionId, ConsumerAddress, ConsumerId, QueueAddress, ShardId, Timestamp};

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
        barrier: u64,
        is_stored: bool,
    },
    /// This is `Receipt` for a shard's dead letters. The answer is `DeadLettersTaken`.
    DeadLetterReceipt {
        from: ShardId,
        barrier: u64,
        is_stored: bool,
    },
    DeadLettersTaken {
        barrier: u64,
    },
    /// This is [`Event::ExtraReceipt`](super::Event::ExtraReceipt) for a shard's dead letters.
    ExtraDeadLetterReceipt {
        barrier: u64,
    },
    /// This is `Receipt` for one relayed queue. A shard's own receipt does not cover relayed queues, since one that is
    /// unreachable must not hold up the rest.
    RelayReceipt {
        queue: QueueAddress,
        to: Recipient,
        is_stored: bool,
    },
    Settle(Settlement),
    /// The consumer now has this many deliveries that have timed out, and that still fill its prefetch. It needs
    /// [`FeatureLevel::SAFE_DEFAULTS`](crate::model::FeatureLevel::SAFE_DEFAULTS).
    TimedOut {
        queue: QueueAddress,
        consumer: ConsumerId,
        count: u64,
    },
    /// The catalog has other rules for the queue, or no longer has it.
    Reconfigure(QueueAddress),
    /// Always gets exactly one [`Reply`](super::Reply).
    Call {
        from: ChannelAddress,
        queue: QueueAddress,
        call: QueueCall,
    },
    /// Grants slots of an endpoint's shared credit. `asked` is how many the queue wanted, or 0 if it has not asked. The
    /// queue always answers with [`Event::CreditReturn`](super::Event::CreditReturn).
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

/// Who waits for a receipt, and the id of the barrier that it answers.
#[derive(Clone, Copy)]
pub enum Recipient {
    Channel(ChannelAddress, u64),
    DeadLetters(ShardId, u64),
}

/// Whom a full queue tells when it refuses a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfirmTo {
    Unconfirmed,
    /// These are the endpoint's address and the publish's number.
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
    /// Stops deliveries but keeps the consumer's place, so that no other consumer overtakes the messages that it
    /// returns.
    Pause(ConsumerId),
    Cancel(ConsumerId),
    /// Says whether the consumer needs a credit grant for each delivery from now on.
    SetNeedsCredit(ConsumerId, bool),
    /// These three are for parked messages, and need
    /// [`FeatureLevel::SAFE_DEFAULTS`](crate::model::FeatureLevel::SAFE_DEFAULTS).
    TakeParked(u32),
    BrowseParked {
        skip: u64,
        count: u32,
    },
    PurgeParked,
    /// This needs the same level.
    Backup(BackupCall),
    /// This needs the same level.
    Delayed(DelayedCall),
    /// This needs the same level.
    Message(MessageCall),
}

/// An operator's call about delayed messages. A message's position changes when its queue sorts it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum DelayedCall {
    /// Shows them in the order in which they are due, each with that time in its envelope.
    Browse {
        skip: u64,
        count: u32,
    },
    /// This and the next are answered with `Done` once they are stored, or with `Empty` if no such message is delayed.
    Deliver(DelayedHandle),
    Cancel(DelayedHandle),
}

/// Names a delayed message. The position alone could name another one, after a restart has dropped transient messages
/// or in a new queue of the same name.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct DelayedHandle {
    pub position: u64,
    pub due: Timestamp,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ConsumerOptions {
    /// 0 means that there is no limit.
    pub prefetch: u16,
    pub priority: i64,
    pub exclusive: bool,
    pub no_ack: bool,
    pub needs_credit: bool,
}

/// Messages at consecutive positions of a queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: u64,
    pub count: u32,
}

/// The outcome of some deliveries. An endpoint reports one for every delivery, whatever happens to it.
#[derive(Debug, Clone, Copy)]
pub struct Settlement {
    pub queue: QueueAddress,
    /// `None` means that a call has fetched the message.
    pub consumer: Option<ConsumerId>,
    pub span: Span,
    pub outcome: Outcome,
}

/// Sent between nodes by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Acked,
    /// The client has them, and does not acknowledge.
    Taken,
    Rejected,
    /// Their channel has closed or recovered, so they go back to their places.
    Requeued,
    /// The client never saw them, so they do not count as redelivered.
    Unsent,
    /// The client has asked to requeue them. A quorum queue with no delivery limit puts them at the back.
    Nacked,
    /// This is `Nacked` for a delivery that the client has rejected, or has not settled in time. It needs
    /// [`FeatureLevel::SAFE_DEFAULTS`](crate::model::FeatureLevel::SAFE_DEFAULTS).
    Failed,
}

impl ConfirmTo {
    /// Gives the value for the same publisher's message `count` publishes later.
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
        match self.count.checked_add(next.count) {
            Some(count) if self.positions().end == next.first => {
                self.count = count;
                true
            }
            _ => false,
        }
    }
}
