//! What the shards of different nodes say to each other. A change here needs a new protocol version.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    catalog::shard_for,
    mail::{Outcome, Peers, Port, QueueCall, Reply, Span},
    model::{ConsumerId, FeatureLevel, Message, NodeId, ReplicaId, Timestamp},
    replication,
    store::LastSequence,
};

/// Queues are given by id.
#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// Begins a tie, and ends any earlier one of the same node and queue.
    Open {
        queue: u64,
        key: u64,
        tie: u64,
        run: u64,
    },
    ToHost {
        queue: u64,
        tie: u64,
        items: Vec<ToHost>,
    },
    ToRelay {
        queue: u64,
        tie: u64,
        items: Vec<ToRelay>,
    },
    Raft {
        queue: u64,
        message: Box<replication::Message>,
    },
    /// Operations for a replica that the log cannot bring up to date. The first chunk is empty.
    Chunk {
        queue: u64,
        to: ReplicaId,
        number: u64,
        facts: Bytes,
    },
    /// The chunk is on the disk, and the replica's lanes now have these ends.
    ChunkTaken {
        queue: u64,
        number: u64,
        ends: Vec<u64>,
    },
    Condition(Condition),
}

impl Note {
    /// For a peer of format 4, which would take an envelope for part of the properties.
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
            Self::ToRelay { items, .. } => {
                for item in items {
                    match item {
                        ToRelay::Deliver { messages, .. } => all.extend(messages),
                        ToRelay::Answer { reply: Reply::Got { message, .. }, .. } => all.push(message),
                        ToRelay::Answer { reply: Reply::Found { messages, .. }, .. } => {
                            all.extend(messages.iter_mut().map(|found| &mut found.message));
                        }
                        _ => {}
                    }
                }
            }
            // A queue leaves envelopes out of its operations for as long as any member needs that.
            Self::Open { .. }
            | Self::Raft { .. }
            | Self::Chunk { .. }
            | Self::ChunkTaken { .. }
            | Self::Condition(_) => {}
        }
        for message in all {
            *message = message.without_envelope();
        }
    }
}

/// What a node says of itself.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Condition {
    /// Its disk wants publishers to wait.
    pub(super) has_alarm: bool,
    /// Otherwise it leads no queue.
    pub(super) is_in_touch: bool,
}

pub(super) type Conditions = BTreeMap<NodeId, Condition>;

#[derive(Serialize, Deserialize)]
pub(super) enum ToHost {
    /// They are numbered from `first`.
    Publish {
        first: u64,
        pressure: Pressure,
        messages: Vec<Message>,
    },
    /// Gets [`ToRelay::Marked`] once all before it is safe.
    Mark {
        is_stored: bool,
    },
    Settle {
        positions: Range<u64>,
        outcome: Outcome,
    },
    Ask {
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
}

impl ToHost {
    pub(super) fn is_paced(&self) -> bool {
        matches!(self, Self::Publish { .. } | Self::Mark { .. })
    }
}

/// What a full queue does with a message; see [`ConfirmTo`](crate::mail::Origin).
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Pressure {
    Usual,
    Forced,
    Moved,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToRelay {
    Opened(LastSequence),
    Closed {
        leader: Option<NodeId>,
        is_gone: bool,
    },
    Refused(u64),
    Marked,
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
    /// Its deliveries take up the room that others wait for.
    InTheWay(ConsumerId),
}

/// Carries notes to a queue's shard on any node, this one too.
pub(super) struct Courier {
    pub(super) own: ReplicaId,
    pub(super) started_at: Timestamp,
    pub(super) peers: Peers,
    pub(super) to_self: Vec<Note>,
}

impl Courier {
    pub(super) fn reaches(&self, node: NodeId) -> bool {
        node == self.own.node() || self.peers.link(node).is_some()
    }

    /// `key` is that of the queue's home.
    pub(super) fn send(&mut self, node: NodeId, key: u64, mut note: Note) {
        if node == self.own.node() {
            self.to_self.push(note);
        } else if let Some(link) = self.peers.link(node) {
            if link.feature_level < FeatureLevel::SAFE_DEFAULTS {
                note.drop_envelopes();
            }
            let port = Port::Shard(shard_for(key, link.shard_count));
            self.peers.send(node, port, matches!(note, Note::Raft { .. }), &note);
        }
    }
}
