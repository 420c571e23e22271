//! What a replicated queue's log says besides its messages, and how both come back at start-up.

use std::{collections::BTreeMap, mem};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    mail::{decode_all, encode_to},
    model::NodeId,
    replication::Replay,
    store::{Operation, RecoveredQueue, StepReader, StoreError, Taken},
};

pub(super) type Senders = BTreeMap<NodeId, Taken>;

/// As of the last entry applied. Stored by position.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) senders: Senders,
    pub(super) is_deleted: bool,
}

impl Summary {
    pub(super) fn decode(state: &[u8]) -> Self {
        decode_all(state).next().unwrap_or_default()
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut bytes = Vec::new();
        encode_to(&mut bytes, self);
        bytes.into()
    }

    pub(super) fn apply(&mut self, operation: &Operation) {
        match *operation {
            Operation::Take(node, taken) => drop(self.senders.insert(node, taken)),
            Operation::Delete => self.is_deleted = true,
            Operation::Enqueue { .. } | Operation::Settle(_) | Operation::Return(..) => {}
        }
    }
}

/// Adds the messages that only the queue's log has. One step is in memory at a time, as all would outgrow the limit.
pub fn replay_steps(stored: &mut RecoveredQueue, reader: &mut StepReader<'_>) -> Result<Replay, StoreError> {
    let mut replay = Replay::default();
    for (serial, place) in mem::take(&mut stored.steps) {
        let committed = replay.take(serial, &reader.read(place)?);
        committed.iter().flat_map(|data| decode_all(data)).for_each(|operation| stored.replay(operation));
        replay.advance_base(|state, data| {
            let mut summary = Summary::decode(state);
            decode_all(data).for_each(|operation| summary.apply(&operation));
            summary.encode()
        });
    }
    replay.unproven().flat_map(|data| decode_all(data)).for_each(|operation| stored.replay_if_proven(operation));
    Ok(replay)
}
