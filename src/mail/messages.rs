//! What an operator asks of a queue to list its messages or to work on one, and the answers. Both are sent between nodes
//! by position: add new variants at the end.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Found;
use crate::model::{Message, MessageView, QueueAddress, Timestamp, for_consumer};

/// An id covers this much of a body, so that checking one is quick whatever the message's size.
const HASHED_BODY_MAX: usize = 4 << 10;

/// A proxy may repeat any of these at the next leader.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum MessageCall {
    Browse {
        subset: Subset,
        skip: u64,
        count: u32,
    },
    /// Asks where the subset's messages are.
    Survey(Subset),
    /// Asks for the first messages in an extent that still belong to the subset.
    Read {
        subset: Subset,
        extent: Extent,
        with_bodies: bool,
    },
    Show(MessageId),
    /// Hands out a ready or parked message as it is stored. The caller must settle it.
    Take(MessageId),
    Delete(MessageId),
    /// Asks for the `timestamp` property of the first message.
    ReadHead,
}

#[derive(Serialize, Deserialize)]
pub enum MessageReply {
    /// `total` is the number of messages in the subset.
    Browsed {
        messages: Vec<Listed>,
        total: u64,
    },
    /// The extents are in the order of delivery, and do not overlap.
    Surveyed(Vec<Extent>),
    /// `next` is the first position that the read has not covered.
    Read {
        messages: Vec<Listed>,
        next: u64,
    },
    Shown(Message),
    Taken(Found, Subset),
    /// The deletion is stored.
    Deleted,
    Unavailable(Unavailable),
    HeadTimestamp(Option<u64>),
}

/// The messages of a queue that an operator can work on.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Subset {
    Ready,
    Parked,
}

/// Why a message is in neither subset.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unavailable {
    Gone,
    /// A client has it, or it is on its way to another queue.
    Unacked,
    /// It waits for a retry.
    Delayed,
}

/// Some positions of one log.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub from: u64,
    pub end: u64,
}

/// A message as it is stored, with what its queue knows about it.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub message: Message,
    pub position: u64,
    /// `None` means that it has never been delivered.
    pub returns: Option<u32>,
    /// This is `None` in a replicated queue, whose replicas do not agree on the time.
    pub enqueued_at: Option<Timestamp>,
}

/// Names one message of one queue.
///
/// The position alone is not enough. A new queue of the same name begins at the same positions, and a restart uses those
/// of lost transient messages again. So the hash covers the queue's id, which is never reused, and the time of arrival.
/// A replicated queue shows only committed messages, and needs no time. The hash covers the content too, because a
/// restore or the recovery of a lost majority can take even such a queue back to earlier positions.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MessageId {
    pub position: u64,
    hash: u64,
}

impl Listed {
    pub fn id(&self, queue: QueueAddress) -> MessageId {
        MessageId::new(queue, self.position, self.enqueued_at, self.message.view())
    }

    /// Gives the message as a consumer would see it.
    pub fn to_found(&self) -> Found {
        let message = for_consumer(self.message.view(), self.returns.unwrap_or(0)).into_owned();
        Found { message, position: self.position, redelivered: self.returns.is_some() }
    }
}

impl MessageId {
    fn new(queue: QueueAddress, position: u64, enqueued_at: Option<Timestamp>, message: MessageView<'_>) -> Self {
        let (parts, time) = (message.parts(), enqueued_at.unwrap_or(Timestamp::NEVER));
        let body = parts.body.as_bytes();
        // The flags are left out, because a conversion changes them.
        let pieces = [
            &position.to_le_bytes(),
            &time.0.to_le_bytes(),
            &message.body_size().to_le_bytes(),
            parts.exchange.as_bytes(),
            parts.routing_key.as_bytes(),
            parts.properties,
            &body[..body.len().min(HASHED_BODY_MAX)],
        ];
        Self { position, hash: pieces.into_iter().fold(queue.id(), |hash, piece| xxh3_64_with_seed(piece, hash)) }
    }

    /// Checks the message that is at the id's position. An id from before a conversion has the time in it.
    pub fn names(self, queue: QueueAddress, enqueued_at: Timestamp, message: MessageView<'_>) -> bool {
        [Some(enqueued_at), None].into_iter().any(|time| self == Self::new(queue, self.position, time, message))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{:016x}", self.position, self.hash)
    }
}

impl FromStr for MessageId {
    type Err = ();

    /// An id that was cut short when it was copied is refused, so that it does not pass for a message that is gone.
    fn from_str(text: &str) -> Result<Self, ()> {
        let (position, hash) = text.split_once('-').filter(|(_, hash)| hash.len() == 16).ok_or(())?;
        let number = |digits| u64::from_str_radix(digits, 16).map_err(drop);
        Ok(Self { position: number(position)?, hash: number(hash)? })
    }
}
