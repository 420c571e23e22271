//! What a replicated queue's log says besides its messages, and how both come back at start-up.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    mail::{decode_all, encode_to},
    model::NodeId,
    replication::Replay,
    store::{LastSequence, Operation, RecoveredQueue, StoreError, WalPlace},
};

pub(super) type Senders = BTreeMap<NodeId, LastSequence>;

/// This is the state as of the last applied entry. Its fields are encoded by position.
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
            Operation::LastSequence(node, sequence) => {
                self.senders.insert(node, sequence);
            }
            Operation::Delete => self.is_deleted = true,
            Operation::Enqueue { .. } | Operation::Settle(_) | Operation::DeliveryCount(..) => {}
            Operation::Metadata(_) | Operation::Park(_) | Operation::Reject(_) | Operation::Retry(..) => {}
        }
    }
}

/// Adds what only the queue's Raft log has, and gives the state of its group. `read` gives a record of the log.
///
/// The records are read twice: first for the settlements, and then for the messages that remain. With one pass, a
/// message would stay in memory until its settlement came.
pub fn replay_wal(
    queue: &mut RecoveredQueue,
    id: u64,
    mut read: impl FnMut(&WalPlace) -> Result<Vec<u8>, StoreError>,
) -> Result<Replay, StoreError> {
    let undecodable = |error| StoreError::undecodable(format!("the log of queue {id}"), error);
    let records = std::mem::take(&mut queue.wal);
    let mut replay = Replay::default();
    for takes_messages in [false, true] {
        replay = Replay::default();
        for (serial, place) in &records {
            replay_record(queue, &mut replay, *serial, &read(place)?, takes_messages).map_err(undecodable)?;
        }
    }
    replay_uncommitted(queue, &replay).map_err(undecodable)?;
    Ok(replay)
}

fn replay_record(
    queue: &mut RecoveredQueue,
    replay: &mut Replay,
    serial: u64,
    record: &[u8],
    takes_messages: bool,
) -> postcard::Result<()> {
    for data in replay.take(serial, record)? {
        for operation in decode_all(&data)? {
            if matches!(operation, Operation::Enqueue { .. }) == takes_messages {
                queue.add(operation);
            }
        }
    }
    replay.advance_snapshot(|state, data| {
        let mut producers = ProducerState::decode(state)?;
        for operation in decode_all(data)? {
            producers.apply(&operation);
        }
        Ok(producers.encode())
    })
}

/// Call it after the last record. It also checks that the replica will be able to decode its state.
fn replay_uncommitted(queue: &mut RecoveredQueue, replay: &Replay) -> postcard::Result<()> {
    if let Some(state) = replay.data() {
        ProducerState::decode(state)?;
    }
    for data in replay.uncommitted() {
        for operation in decode_all(data)? {
            queue.add_if_proven(operation);
        }
    }
    Ok(())
}
