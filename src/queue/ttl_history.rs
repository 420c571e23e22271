//! How long each of a level's messages has to live.
//!
//! A new or shorter time to live applies only to later messages, and a longer one to all. So a message has the longest
//! that has been in force since it was enqueued.

use std::{ops::Range, time::Duration};

use crate::{
    log::EntryView,
    model::{Flags, Timestamp},
    store::{LogId, QueueMetadata, StoredLifetime},
};

pub(super) struct TtlHistory {
    current: Option<Duration>,
    /// Each lifetime holds from the position of the one before it up to its own.
    earlier: Vec<(u64, Lifetime)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lifetime {
    ttl: Option<Duration>,
    /// The milliseconds to add to a message's time to get this process's. It never changes, so no deadline jumps.
    shift: i64,
    /// The stored offset of the process that took the times. `None` means this one.
    clock_offset: Option<i64>,
}

impl Lifetime {
    #[inline(always)]
    fn own(ttl: Option<Duration>) -> Self {
        Self { ttl, shift: 0, clock_offset: None }
    }

    #[inline(always)]
    pub(super) fn has_ttl(&self) -> bool {
        self.ttl.is_some()
    }

    /// The earlier of the queue's time to live and the message's own.
    #[inline(always)]
    pub(super) fn expiry_of(&self, entry: EntryView<'_>) -> Timestamp {
        let by_queue = self.ttl.map_or(Timestamp::NEVER, |ttl| entry.enqueued_at.shifted(self.shift) + ttl);
        if entry.message.flags().contains(Flags::EXPIRES) {
            by_queue.min(own_expiry(entry, self.shift))
        } else {
            by_queue
        }
    }
}

#[inline(never)]
fn own_expiry(entry: EntryView<'_>, shift: i64) -> Timestamp {
    let ttl = entry.message.envelope().time_to_live();
    ttl.map_or(Timestamp::NEVER, |ttl| entry.enqueued_at.shifted(shift) + ttl)
}

impl TtlHistory {
    pub(super) fn new(current: Option<Duration>) -> Self {
        Self { current, earlier: Vec::new() }
    }

    /// Takes the history of the messages at `positions` from an earlier run or leader. `clock_offset` is this process's.
    pub(super) fn restore(&mut self, stored: &QueueMetadata, positions: Range<u64>, clock_offset: i64) {
        *self = Self::new(stored.current.ttl);
        let of_level = stored.earlier.iter().filter(|(end, _)| LogId::of(*end) == LogId::of(positions.end));
        for &(end, StoredLifetime { ttl, clock_offset: theirs }) in of_level.chain([&(positions.end, stored.current)]) {
            let lifetime = Lifetime { ttl, shift: theirs.saturating_sub(clock_offset), clock_offset: Some(theirs) };
            self.add(positions.start..end.min(positions.end), lifetime);
        }
    }

    /// Gives the lifetime of the first of `positions`, and cuts them off where another begins.
    #[inline(always)]
    pub(super) fn lifetime_of(&self, positions: &mut Range<u64>) -> Lifetime {
        match self.earlier.iter().find(|(end, _)| positions.start < *end) {
            Some(&(end, lifetime)) => {
                positions.end = positions.end.min(end);
                lifetime
            }
            None => Lifetime::own(self.current),
        }
    }

    /// `positions` are those of all the messages that the level has accepted so far.
    pub(super) fn change(&mut self, ttl: Option<Duration>, positions: Range<u64>) {
        let present = (positions.end, Lifetime::own(self.current));
        for (end, lifetime) in std::mem::take(&mut self.earlier).into_iter().chain([present]) {
            let longer = lifetime.ttl.zip(ttl).map(|(old, new)| old.max(new));
            self.add(positions.start..end, Lifetime { ttl: longer, ..lifetime });
        }
        self.earlier.pop_if(|(_, lifetime)| *lifetime == Lifetime::own(ttl));
        self.current = ttl;
    }

    /// Leaves out what lies before `first`. `clock_offset` is this process's.
    pub(super) fn stored(&self, first: u64, clock_offset: i64) -> impl Iterator<Item = (u64, StoredLifetime)> {
        self.earlier.iter().filter(move |(end, _)| *end > first).map(move |(end, lifetime)| {
            (*end, StoredLifetime { ttl: lifetime.ttl, clock_offset: lifetime.clock_offset.unwrap_or(clock_offset) })
        })
    }

    /// Covers those of `positions` that are not covered yet.
    fn add(&mut self, positions: Range<u64>, lifetime: Lifetime) {
        match self.earlier.last_mut() {
            _ if positions.is_empty() => {}
            Some((end, _)) if *end >= positions.end => {}
            Some((end, last)) if *last == lifetime => *end = positions.end,
            _ => self.earlier.push((positions.end, lifetime)),
        }
    }
}
