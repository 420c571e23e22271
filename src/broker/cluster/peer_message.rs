//! The messages between the shards of different nodes.
//!
//! They are encoded by position, so a change to the variants or fields needs a new protocol version.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{HealthReport, LimitKey, shard_for},
    mail::{Outcome, Peers, Port, QueueCall, Reply, Span},
    model::{ConnectionId, ConsumerId, FeatureLevel, Message, NodeId, ReplicaId, Timestamp},
    replication,
    store::LastSequence,
};

/// `queue` is a queue's id, and `session` is the number that the proxy gave its session.
#[derive(Serialize, Deserialize)]
pub(super) enum PeerMessage {
    /// Opens a proxy session, and ends any earlier one of the same node and queue.
    Open {
        queue: u64,
        shard_key: u64,
        session: u64,
        incarnation: u64,
    },
    ToHost {
        queue: u64,
        session: u64,
        items: Vec<ToHost>,
    },
    ToProxy {
        queue: u64,
        session: u64,
        items: Vec<ToProxy>,
    },
    Raft {
        queue: u64,
        message: Box<replication::Message>,
    },
    /// Carries part of a snapshot as encoded operations. The first chunk of a transfer is empty.
    Chunk {
        queue: u64,
        to: ReplicaId,
        number: u64,
        data: Bytes,
    },
    /// The chunk is on the disk, and the replica's logs now have these ends.
    ChunkStored {
        queue: u64,
        number: u64,
        ends: Vec<u64>,
    },
    Status(NodeStatus),
    /// The node holds this many permits under each limit, or has used this much more of a rate. This needs
    /// [`FeatureLevel::SAFE_DEFAULTS`].
    Usage(Vec<(LimitKey, u64)>),
    /// This and all after it need [`FeatureLevel::SAFE_DEFAULTS`] too.
    Health(HealthReport),
    /// Tells a follower that is left behind which messages it can drop.
    Settled {
        queue: u64,
        to: ReplicaId,
        positions: Vec<Range<u64>>,
    },
    /// The sender has given up its replica, and has sent that replica's last message.
    Discarding {
        queue: u64,
        shard_key: u64,
    },
    /// This answers [`Self::Discarding`], and follows the last message for that replica.
    DiscardNoted {
        queue: u64,
    },
}

impl PeerMessage {
    /// Strips the envelopes for a peer of format 4, which would take an envelope for part of the properties.
    #[cold]
    fn drop_envelopes(&mut self) {
        let mut all: Vec<&mut Message> = Vec::new();
        match self {
            Self::ToHost { items, .. } => {
                for item in items {
                    if let ToHost::Publish { messages, .. } = item {
                        all.extend(messages);
                    }
                }
            }
            Self::ToProxy { items, .. } => {
                for item in items {
                    match item {
                        ToProxy::Deliver { messages, .. } => all.extend(messages),
                        ToProxy::Answer { reply: Reply::Got { message, .. }, .. } => all.push(message),
                        ToProxy::Answer { reply: Reply::Found { messages, .. }, .. } => {
                            all.extend(messages.iter_mut().map(|found| &mut found.message));
                        }
                        _ => {}
                    }
                }
            }
            // A queue leaves envelopes out of its operations for as long as any member needs that.
            Self::Raft { .. } | Self::Chunk { .. } => {}
            Self::Open { .. } | Self::ChunkStored { .. } | Self::Status(_) | Self::Usage(_) => {}
            Self::Health(_) | Self::Settled { .. } | Self::Discarding { .. } | Self::DiscardNoted { .. } => {}
        }
        for message in all {
            *message = message.view().without_envelope().into_owned();
        }
    }
}

/// A node reports this about itself to its peers.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct NodeStatus {
    /// The node's disk is full or failing. A peer that gets [`PeerMessage::Health`] goes by that instead.
    pub(super) has_alarm: bool,
    /// A node that is not in the catalog's quorum leads no queue.
    pub(super) is_in_quorum: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToHost {
    /// The messages are numbered from `first`.
    Publish {
        first: u64,
        overflow: OverflowMode,
        messages: Vec<Message>,
    },
    /// The host answers with [`ToProxy::BarrierPassed`] once every publish before the barrier is safe.
    Barrier {
        is_stored: bool,
    },
    Settle {
        positions: Range<u64>,
        outcome: Outcome,
    },
    Call {
        ticket: u64,
        call: QueueCall,
    },
    CreditGrant {
        consumer: ConsumerId,
        asked: u32,
        granted: u32,
    },
    Drained {
        consumer: ConsumerId,
        cost: usize,
    },
    /// Subscribes a consumer or gets a message, within the delivery window of a connection of the proxy's node. This and
    /// all after it need [`FeatureLevel::SAFE_DEFAULTS`].
    CallFrom {
        ticket: u64,
        call: QueueCall,
        connection: ConnectionId,
    },
    /// Returns the credit for the message that answered this ticket.
    DrainedGet {
        ticket: u64,
        cost: usize,
    },
    /// See [`Request::TimedOut`](crate::mail::Request::TimedOut). It may come before its consumer has subscribed.
    TimedOut {
        consumer: ConsumerId,
        count: u64,
        /// The consumer will not subscribe again, so a host that no longer has it drops the count.
        is_leaving: bool,
    },
}

impl ToHost {
    pub(super) fn is_paced(&self) -> bool {
        matches!(self, Self::Publish { .. } | Self::Barrier { .. })
    }

    pub(super) fn call(&self) -> Option<QueueCall> {
        let (Self::Call { call, .. } | Self::CallFrom { call, .. }) = self else { return None };
        Some(*call)
    }
}

/// This decides what a full queue does with a message. See [`ConfirmTo`](crate::mail::ConfirmTo).
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum OverflowMode {
    Usual,
    Forced,
    Moved,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToProxy {
    Opened(LastSequence),
    Closed {
        leader: Option<NodeId>,
        is_gone: bool,
    },
    Refused(u64),
    BarrierPassed,
    Answer {
        ticket: u64,
        reply: Reply,
    },
    Deliver {
        consumer: ConsumerId,
        span: Span,
        redelivered: bool,
        cost: usize,
        messages: Vec<Message>,
    },
    Cancelled(ConsumerId),
    CreditRequest {
        consumer: ConsumerId,
        slots: u32,
    },
    CreditReturn,
    /// This consumer's unsent deliveries use up the window that other consumers wait for.
    SlowConsumer(ConsumerId),
    /// A converted queue's log now records the session's publishes, so they may be resent to its next leader.
    Replicated,
    /// This works like [`Self::SlowConsumer`], for a connection that [`ToHost::CallFrom`] has named.
    SlowConnection(ConnectionId),
}

/// The host gets delivery credit back under this name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Receiver {
    Consumer(ConsumerId),
    /// This is the ticket of a `basic.get`.
    Get(u64),
}

/// Sends messages to a queue's shard on any node, including this one.
pub(super) struct PeerSender {
    pub(super) own: ReplicaId,
    pub(super) started_at: Timestamp,
    pub(super) peers: Peers,
    pub(super) to_self: Vec<PeerMessage>,
}

impl PeerSender {
    pub(super) fn reaches(&self, node: NodeId) -> bool {
        node == self.own.node() || self.peers.link(node).is_some()
    }

    /// `shard_key` comes from the queue's placement, and selects its shard on the other node.
    pub(super) fn send(&mut self, node: NodeId, shard_key: u64, mut message: PeerMessage) {
        if node == self.own.node() {
            self.to_self.push(message);
        } else if let Some(link) = self.peers.link(node) {
            if link.feature_level < FeatureLevel::SAFE_DEFAULTS {
                message.drop_envelopes();
            }
            let port = Port::Shard(shard_for(shard_key, link.shard_count));
            self.peers.send(node, port, matches!(message, PeerMessage::Raft { .. }), &message);
        }
    }
}
