//! What a replicated queue's log says besides its messages, and how both come back at start-up.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    mail::{decode_all, encode_to},
    model::NodeId,
    replication::Replay,
    store::{LastSequence, Operation, RecoveredQueue},
};

pub(super) type Senders = BTreeMap<NodeId, LastSequence>;

/// As of the last entry applied. Stored by position.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ProducerState {
    pub(super) senders: Senders,
    pub(super) is_deleted: bool,
}

impl ProducerState {
    pub(super) fn decode(state: &[u8]) -> postcard::Result<Self> {
        Ok(decode_all(state)?.pop().unwrap_or_default())
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut bytes = Vec::new();
        encode_to(&mut bytes, self);
        bytes.into()
    }

    pub(super) fn apply(&mut self, operation: &Operation) {
        match *operation {
            Operation::LastSequence(node, taken) => drop(self.senders.insert(node, taken)),
            Operation::Delete => self.is_deleted = true,
            Operation::Enqueue { .. } | Operation::Settle(_) | Operation::DeliveryCount(..) => {}
            Operation::Metadata(_) | Operation::Park(_) => {}
        }
    }
}

/// Adds the messages that only the queue's log has. Give it the steps in the order of their serials.
pub fn replay_wal(stored: &mut RecoveredQueue, replay: &mut Replay, serial: u64, step: &[u8]) -> postcard::Result<()> {
    for data in replay.take(serial, step)? {
        for operation in decode_all(&data)? {
            stored.replay(operation);
        }
    }
    replay.advance_snapshot(|state, data| {
        let mut summary = ProducerState::decode(state)?;
        for operation in decode_all(data)? {
            summary.apply(&operation);
        }
        Ok(summary.encode())
    })
}

/// For after the last step. It also checks that the replica will be able to decode its summary.
pub fn replay_uncommitted(stored: &mut RecoveredQueue, replay: &Replay) -> postcard::Result<()> {
    if let Some(state) = replay.data() {
        ProducerState::decode(state)?;
    }
    for data in replay.uncommitted() {
        for operation in decode_all(data)? {
            stored.replay_if_proven(operation);
        }
    }
    Ok(())
}
