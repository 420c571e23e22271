//! The mail that one shard sends to another in one turn.

use super::{ConfirmTo, Event, MessageBuffer, MessageReader, Request};
use crate::model::{ChannelAddress, ConnectionId, QueueAddress, ShardId};

/// A shard keeps this many spare batches, and one more for each shard that it may send to in a turn.
const SPARES_MIN: usize = 4;
/// All of a shard's spare batches together have at most this capacity, or a burst would keep its memory for good.
const SPARES_SIZE_MAX: usize = 8 << 20;

#[derive(Default)]
pub struct Batch {
    pub requests: Vec<Request>,
    pub published: MessageBuffer,
    pub events: Vec<(ChannelAddress, Event)>,
    pub delivered: MessageBuffer,
    pub moves: Vec<Move>,
    /// These connections hold delivery memory that others wait for. They may have ended or moved since.
    pub slow_consumers: Vec<ConnectionId>,
    pub(super) last_publish: u64,
}

/// What shards tell each other about a connection that moves. `broker/migration.rs` has the steps.
#[derive(Clone, Copy)]
pub enum Move {
    Leaving { connection: ConnectionId, from: ShardId, to: ShardId },
    Redirected(ConnectionId),
    Ended(ConnectionId),
}

/// Emptied batches are kept for their buffers, which would otherwise grow from nothing in every turn.
#[derive(Default)]
pub(super) struct SpareBatches {
    #[allow(clippy::vec_box, reason = "batches travel boxed")]
    batches: Vec<Box<Batch>>,
    size: usize,
}

impl Batch {
    /// Adds an event from another batch, together with its messages.
    pub fn keep(&mut self, to: ChannelAddress, event: Event, messages: &mut MessageReader<'_>) {
        if let Event::Deliver(delivery) = &event {
            for message in messages.take(delivery.span.count as usize) {
                self.delivered.add(message, false);
            }
        }
        self.events.push((to, event));
    }

    pub fn messages(&self) -> u64 {
        (self.published.len() + self.delivered.len()) as u64
    }

    /// Adds the request for the last `more` published messages, which go to no other queue.
    #[inline(always)]
    pub(super) fn add_publishes(&mut self, queue: QueueAddress, confirm_to: ConfirmTo, more: u32) {
        match self.requests.last_mut() {
            Some(Request::Publish { queue: last, confirm_to: first, count })
                if *last == queue && first.later(*count) == confirm_to =>
            {
                *count += more
            }
            _ => self.requests.push(Request::Publish { queue, confirm_to, count: more }),
        }
    }

    /// Gives the capacity in bytes.
    fn capacity(&self) -> usize {
        self.requests.capacity() * size_of::<Request>()
            + self.events.capacity() * size_of::<(ChannelAddress, Event)>()
            + self.published.capacity()
            + self.delivered.capacity()
    }

    fn clear(&mut self) {
        self.requests.clear();
        self.published.clear();
        self.events.clear();
        self.delivered.clear();
        self.moves.clear();
        self.slow_consumers.clear();
        self.last_publish = 0;
    }
}

impl SpareBatches {
    pub(super) fn keep(&mut self, mut batch: Box<Batch>, shard_count: usize) {
        let size = self.size + batch.capacity();
        if self.batches.len() < SPARES_MIN + shard_count && size <= SPARES_SIZE_MAX {
            batch.clear();
            self.batches.push(batch);
            self.size = size;
        }
    }

    pub(super) fn take(&mut self) -> Box<Batch> {
        let batch = self.batches.pop().unwrap_or_default();
        self.size -= batch.capacity();
        batch
    }
}
