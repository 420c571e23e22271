//! The mail that queues and the catalog's writer send to endpoints.

use serde::{Deserialize, Serialize};

use super::{BackupReply, MessageReply, Span};
use crate::{
    audit::{Actor, AuditEvent},
    catalog::QueueSpec,
    model::{ConsumerId, Error, Message, QueueAddress},
};

pub enum Event {
    /// The messages are the next ones in the batch's `delivered`.
    Deliver(Delivery),
    Reply(Reply),
    Receipt {
        barrier: u64,
    },
    /// The barrier will get one more receipt than its sender has asked for. This comes before its last receipt.
    ExtraReceipt {
        barrier: u64,
    },
    /// The consumer's queue has been converted, and has this address now.
    Converted {
        consumer: ConsumerId,
        queue: QueueAddress,
    },
    /// A full or unreachable queue did not take the publish with this number. It comes before that publish's receipt.
    Refused {
        number: u64,
    },
    /// The consumer's queue was deleted.
    Cancelled(ConsumerId),
    /// The queue has messages for a consumer that needs shared credit. While that consumer exists, the endpoint always
    /// answers with [`Request::CreditGrant`](super::Request::CreditGrant).
    CreditRequest {
        consumer: ConsumerId,
        slots: u32,
    },
    /// The queue did not need these slots of a grant. The deliveries that used the other slots come before this.
    CreditReturn {
        slots: u32,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Delivery {
    pub queue: QueueAddress,
    pub consumer: ConsumerId,
    pub span: Span,
    pub redelivered: bool,
    /// These deliveries took this much of the connection's window on the queue's shard.
    pub cost: usize,
}

/// A message above this size counts against its shard's limit on deliveries in flight.
pub const SMALL_DELIVERY_MAX: usize = 32 << 10;

/// Gives what a `basic.get` of a message of this size takes of the connection's window.
pub fn cost_of_get(size: usize) -> usize {
    if size > SMALL_DELIVERY_MAX { size } else { 0 }
}

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub message: Message,
    pub position: u64,
    pub redelivered: bool,
}

/// The answer to the one queue call or catalog command that an endpoint has open.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Counts {
        messages: u64,
        consumers: u32,
    },
    Got {
        message: Message,
        position: u64,
        redelivered: bool,
        remaining: u64,
    },
    /// This answers `Take` and `Browse`. `ready` is the number of messages that the queue has afterwards.
    Found {
        messages: Vec<Found>,
        ready: u64,
    },
    Empty,
    /// The queue no longer exists.
    Gone,
    Refused(Error),
    Backup(Box<BackupReply>),
    Message(Box<MessageReply>),
}

impl Reply {
    pub fn purge_event(&self, queue: &QueueSpec, by: &Actor) -> Option<AuditEvent> {
        let Self::Counts { messages, .. } = self else { return None };
        Some(AuditEvent::queue_purged(queue, by).number("messages", *messages))
    }

    /// Describes the deletion that this reply answers, unless the queue was gone already.
    pub fn deletion_event(&self, queue: &QueueSpec, by: &Actor) -> Option<AuditEvent> {
        match self {
            Self::Counts { messages, .. } => Some(AuditEvent::queue_deleted(queue, by)?.number("messages", *messages)),
            // The queue's nodes are out of reach, so its messages could not be counted.
            Self::Done => AuditEvent::queue_deleted(queue, by),
            _ => None,
        }
    }
}
