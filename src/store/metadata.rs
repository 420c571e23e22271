//! What a queue stores besides its messages: how far it may have delivered, and how long they have to live.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The metadata is always written whole. It is encoded by position, so never reorder or change a field.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueMetadata {
    /// The highest serial wins, so the order of replay does not matter. An upgrade writes 0, and the queue counts from
    /// 1.
    pub serial: u64,
    /// This has one position for each priority that has delivered anything. No message from there on has been
    /// delivered. `None` means that any may have been.
    pub window_ends: Option<Vec<u64>>,
    /// This holds for the messages that `earlier` does not cover.
    pub current: StoredLifetime,
    /// Each applies up to its position, from the previous one of the same priority.
    pub earlier: Vec<(u64, StoredLifetime)>,
    /// Delayed messages with a lower arrival number may have been delivered, since the broker crashed while the queue had
    /// no delivery window.
    pub marked_arrivals_end: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredLifetime {
    pub ttl: Option<Duration>,
    /// Adding this many milliseconds to a message's stored time gives the wall clock's. It is 0 unless that clock was
    /// set while the broker ran.
    pub clock_offset: i64,
}

impl QueueMetadata {
    /// Returns the metadata for messages that a release without metadata has stored, or whose metadata is lost.
    pub fn at_upgrade(ttl: Option<Duration>) -> Self {
        Self { current: StoredLifetime { ttl, clock_offset: 0 }, ..Self::default() }
    }

    /// A replica that could not trust its window has stored the same serial without it, so that copy wins a tie.
    pub fn replaces(&self, known: Option<&Self>) -> bool {
        let rank = |metadata: &Self| (metadata.serial, metadata.window_ends.is_none());
        known.is_none_or(|known| rank(self) > rank(known))
    }
}
