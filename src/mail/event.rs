//! From queues, and from the catalog's writer, to channels.

use serde::{Deserialize, Serialize};

use super::Span;
use crate::model::{ConsumerId, Error, Message, QueueAddress};

pub enum Event {
    /// Carries the batch's next delivered messages.
    Deliver(Delivery),
    Reply(Reply),
    Receipt {
        group: u64,
    },
    /// A full or unreachable queue did not take the publish with this number. It comes before that publish's receipt.
    Refused {
        number: u64,
    },
    /// The consumer's queue was deleted.
    Cancelled(ConsumerId),
    /// The queue has messages for a consumer that needs loans. Always gets a
    /// [`Request::CreditGrant`](super::Request::Lend) while the consumer exists.
    CreditRequest {
        consumer: ConsumerId,
        slots: u32,
    },
    /// The deliveries made on a loan come before this; the rest of its slots were not needed.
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
    /// What these took of the connection's window on the queue's shard.
    pub cost: usize,
}

/// A message above this size needs room among all that its shard has on the way to clients.
pub const SMALL_DELIVERY_MAX: usize = 32 << 10;

/// What the answer to a client's `basic.get` takes of the connection's window, with a message of this size.
pub fn cost_of_get(size: usize) -> usize {
    if size > SMALL_DELIVERY_MAX { size } else { 0 }
}

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub message: Message,
    pub position: u64,
    pub redelivered: bool,
}

/// The answer to the one question or catalog command that a channel has open.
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
    /// For `Take` and `Browse`. `ready` is what the queue then has.
    Found {
        messages: Vec<Found>,
        ready: u64,
    },
    Empty,
    /// The queue no longer exists.
    Gone,
    Refused(Error),
}
