//! Keeps the messages about queues that this node's catalog does not show yet.

use std::mem;

use super::peer_message::PeerMessage;
use crate::{model::NodeId, store::Limits};

const COUNT_MAX: usize = 16_384;

#[derive(Default)]
pub(super) struct EarlyMessages {
    messages: Vec<(NodeId, PeerMessage)>,
    /// This is the size of their entries and snapshot chunks.
    size: usize,
}

impl EarlyMessages {
    /// Drops the message if there is no room for it. Its sender then retries.
    pub(super) fn push(&mut self, from: NodeId, message: PeerMessage, limits: &Limits) {
        let size = data_size(&message);
        if self.messages.len() < COUNT_MAX && (size == 0 || self.size < limits.memory_hard / 4) {
            self.size += size;
            self.messages.push((from, message));
        }
    }

    pub(super) fn forget(&mut self, node: NodeId) {
        self.messages.retain(|(from, _)| *from != node);
        self.size = self.messages.iter().map(|(_, message)| data_size(message)).sum();
    }

    pub(super) fn take(&mut self) -> Vec<(NodeId, PeerMessage)> {
        mem::take(self).messages
    }
}

fn data_size(message: &PeerMessage) -> usize {
    match message {
        PeerMessage::Raft { message, .. } => message.entries_size(),
        PeerMessage::Chunk { data, .. } => data.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ReplicaId;

    #[test]
    fn data_is_bounded_in_bytes_and_leaves_room_for_other_messages() {
        let limits = Limits::new(64 << 20, 1);
        let chunk = |queue| PeerMessage::Chunk { queue, to: ReplicaId(1), number: 1, data: vec![0; 1 << 20].into() };
        let mut early = EarlyMessages::default();
        for queue in 0..100 {
            early.push(2, chunk(queue), &limits);
        }
        early.push(3, PeerMessage::Open { queue: 1, shard_key: 0, session: 1, incarnation: 1 }, &limits);
        assert_eq!((early.messages.len(), early.size), (5, 4 << 20));
        early.forget(2);
        early.push(3, chunk(1), &limits);
        assert_eq!(early.take().len(), 2);
    }
}
