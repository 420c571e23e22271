//! The changes to a queue's stored state. A local queue journals them, and a replicated one has them in its Raft log.
//!
//! Like a journal's record, an operation states a fact that stays true. So a replica can take one twice, and can take
//! the present state of another as a series of them.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::QueueMetadata;
use crate::{
    mail::encode_to,
    model::{Message, MessageCow, NodeId, QueueAddress, Timestamp},
};

/// Operations are encoded by position, so add new ones at the end.
#[derive(Clone, Serialize, Deserialize)]
pub enum Operation<AnyMessage = Message> {
    Enqueue {
        position: u64,
        at: Timestamp,
        message: AnyMessage,
    },
    Settle(Range<u64>),
    /// Clients have had each of these messages, and have returned it this often.
    DeliveryCount(Range<u64>, u32),
    LastSequence(NodeId, LastSequence),
    /// No leader serves the queue after this, so the catalog can forget it.
    Delete,
    /// This and the following need [`FeatureLevel::SAFE_DEFAULTS`](crate::model::FeatureLevel::SAFE_DEFAULTS).
    Metadata(QueueMetadata),
    Park(Range<u64>),
    /// Clients have rejected these messages, so the next leader sends their dead letters instead of delivering them.
    /// Replicas keep this in memory only.
    Reject(Range<u64>),
    /// Clients have returned these messages, and they wait until this time of the wall clock. The latest time wins.
    Retry(Range<u64>, Timestamp),
}

/// A queue takes its operations in this form, so that a small message needs no allocation on its way there.
pub type OperationCow<'a> = Operation<MessageCow<'a>>;

impl From<Operation> for OperationCow<'_> {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Enqueue { position, at, message } => {
                Self::Enqueue { position, at, message: MessageCow::Owned(message) }
            }
            Operation::Settle(positions) => Self::Settle(positions),
            Operation::DeliveryCount(positions, count) => Self::DeliveryCount(positions, count),
            Operation::LastSequence(node, sequence) => Self::LastSequence(node, sequence),
            Operation::Delete => Self::Delete,
            Operation::Metadata(metadata) => Self::Metadata(metadata),
            Operation::Park(positions) => Self::Park(positions),
            Operation::Reject(positions) => Self::Reject(positions),
            Operation::Retry(positions, due) => Self::Retry(positions, due),
        }
    }
}

impl OperationCow<'_> {
    /// `None` means that the operation is not about particular messages.
    #[inline(always)]
    pub fn first_position(&self) -> Option<u64> {
        match self {
            Self::Enqueue { position, .. } => Some(*position),
            Self::Settle(positions)
            | Self::DeliveryCount(positions, _)
            | Self::Park(positions)
            | Self::Retry(positions, _)
            | Self::Reject(positions) => Some(positions.start),
            Self::LastSequence(..) | Self::Delete | Self::Metadata(_) => None,
        }
    }

    /// Returns what a node of the release with data format 4 can read of it, during a rolling upgrade.
    pub fn for_format_4(&self) -> Option<OperationCow<'_>> {
        Some(match *self {
            Self::Enqueue { position, at, ref message } => {
                Operation::Enqueue { position, at, message: message.view().without_envelope() }
            }
            Self::Settle(ref positions) => Operation::Settle(positions.clone()),
            Self::DeliveryCount(ref positions, count) => Operation::DeliveryCount(positions.clone(), count),
            Self::LastSequence(node, sequence) => Operation::LastSequence(node, sequence),
            Self::Delete => Operation::Delete,
            Self::Metadata(_) | Self::Park(_) | Self::Reject(_) | Self::Retry(..) => return None,
        })
    }
}

/// This records the last of a node's publishes that a queue has taken, so that a new leader takes none twice.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LastSequence {
    /// Each incarnation of the node numbers its publishes from 1.
    pub incarnation: u64,
    pub last: u64,
    pub last_refused: u64,
}

/// The operations that a shard's leaders have decided on, and that are in no log yet.
#[derive(Default)]
pub struct Proposals(BTreeMap<u64, Vec<u8>>);

impl Proposals {
    #[cold]
    pub fn add(&mut self, queue: QueueAddress, operation: &OperationCow<'_>) {
        encode_to(self.0.entry(queue.id()).or_default(), operation);
    }

    pub fn size(&self, queue: u64) -> usize {
        self.0.get(&queue).map_or(0, Vec::len)
    }

    pub fn take(&mut self, queue: u64) -> Option<Vec<u8>> {
        self.0.remove(&queue)
    }

    /// Returns the ids of the queues that have proposals.
    pub fn queues(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
