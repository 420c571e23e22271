//! What the parts of a channel share: its endpoint, its open operation and its transaction.

use std::sync::Arc;

use super::{
    consumers::{ConsumerDetails, NewConsumer},
    counters::Counters,
    direct_reply::ReplyConsumer,
    transaction::Transaction,
};
use crate::{
    amqp::{Method, MethodId, Outgoing},
    catalog::{QueueEntry, QueueSpec},
    endpoint::{Endpoint, Run},
    model::{ChannelAddress, Name},
    protocol::amqp091::{ConnectionState, usage::Usage},
};

pub(super) struct ChannelState {
    pub(super) endpoint: Endpoint<ConsumerDetails>,
    pub(super) pending: Option<Pending>,
    /// There is one from `tx.select` on.
    pub(super) transaction: Option<Box<Transaction>>,
    pub(super) reply_consumer: Option<ReplyConsumer>,
    pub(super) counters: Counters,
    /// The usage that was last added to the connection's total.
    pub(super) usage: Usage,
}

/// The method that the channel has yet to answer.
pub(super) struct Pending {
    pub(super) method: MethodId,
    pub(super) nowait: bool,
    pub(super) operation: Operation,
}

/// What the channel needs to know when the endpoint's reply comes.
pub(super) enum Operation {
    /// Any reply but a refusal leads to this answer.
    Answer(Method<'static>),
    DeclareQueue(Arc<QueueSpec>),
    InspectQueue(QueueEntry),
    Purge(QueueEntry),
    DeleteQueue {
        spec: Arc<QueueSpec>,
        /// The consumers that are cancelled meanwhile hear of it after the answer. Some clients fail on a notice that
        /// comes while they wait for one.
        cancelled: Vec<Name>,
    },
    CreateReplyQueue(Name, NewConsumer),
    /// A commit ends with the last receipt, and gets no reply.
    Commit,
    Consume {
        tag: Name,
        queue: QueueEntry,
    },
    Cancel {
        tag: Name,
    },
    Get {
        queue: QueueEntry,
        no_ack: bool,
    },
}

impl ChannelState {
    pub(super) fn new(address: ChannelAddress, vhost_id: u64) -> Self {
        Self {
            endpoint: Endpoint::new(address),
            pending: None,
            transaction: None,
            reply_consumer: None,
            counters: Counters::new(vhost_id),
            usage: Usage::default(),
        }
    }

    #[inline]
    pub(super) fn number(&self) -> u16 {
        self.endpoint.address().number
    }

    /// Holds the channel's further frames until the operation ends.
    pub(super) fn wait(&mut self, method: MethodId, nowait: bool, operation: Operation) {
        self.pending = Some(Pending { method, nowait, operation });
    }

    pub(super) fn send(&self, method: &impl Outgoing, connection: &mut ConnectionState) {
        connection.send(self.number(), method);
    }

    pub(super) fn answer(&self, nowait: bool, method: &impl Outgoing, connection: &mut ConnectionState) {
        if !nowait {
            self.send(method, connection);
        }
    }

    /// Has the channel flushed at the end of the turn. Call it before anything that needs a receipt.
    #[inline(always)]
    pub(super) fn schedule_flush(&self, connection: &mut ConnectionState) {
        if !self.endpoint.needs_flush() {
            connection.unflushed.push(self.number());
        }
    }

    /// The deliveries that the open transaction settles.
    #[inline]
    pub(super) fn uncommitted_runs(&self) -> impl ExactSizeIterator<Item = &Run> {
        let settlements = self.transaction.as_deref().map_or(&[][..], Transaction::settlements);
        settlements.iter().map(|(run, _)| run)
    }
}

/// A count of messages has only 32 bits on the wire.
pub(super) fn wire_count(messages: u64) -> u32 {
    messages.try_into().unwrap_or(u32::MAX)
}
