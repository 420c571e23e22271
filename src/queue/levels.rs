//! A queue's priority levels, one for each priority that it has seen. Most queues have only one.

use std::{ops::Range, time::Duration};

use super::level::PriorityLevel;
use crate::{
    model::QueueAddress,
    store::{Store, priority_of},
};

pub(super) struct Levels {
    queue: QueueAddress,
    counts_bytes: bool,
    ttl: Option<Duration>,
    /// The highest priority comes first.
    all: Vec<PriorityLevel>,
    /// The message at this position goes next whatever its priority, as long as it is at the front of its level.
    promoted: Option<u64>,
}

impl Levels {
    pub(super) fn new(queue: QueueAddress) -> Self {
        Self { queue, counts_bytes: false, ttl: None, all: Vec::new(), promoted: None }
    }

    #[inline]
    pub(super) fn queue(&self) -> QueueAddress {
        self.queue
    }

    /// Takes the address of a queue that now stores every message.
    pub(super) fn convert(&mut self, queue: QueueAddress, store: &mut Store) {
        self.queue = queue;
        for level in &mut self.all {
            level.convert(queue, store);
        }
    }

    /// Works like [`Log::persist`](crate::log::Log::persist) on each level, lowest priority first.
    pub(super) fn persist(&mut self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        self.all.iter_mut().rev().find_map(|level| level.log_mut().persist(from, journaled_max, store))
    }

    pub(super) fn count_bytes(&mut self, counts_bytes: bool) {
        if self.counts_bytes != counts_bytes {
            self.counts_bytes = counts_bytes;
            for level in &mut self.all {
                level.count_bytes(counts_bytes);
            }
        }
    }

    pub(super) fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// `proposed` gives the number of messages of a priority that are accepted, and not in the log yet.
    pub(super) fn set_ttl(&mut self, ttl: Option<Duration>, proposed: impl Fn(u8) -> u64) {
        self.ttl = ttl;
        for level in &mut self.all {
            let present = level.log().positions();
            level.ttl.change(ttl, present.start..present.end + proposed(level.log().priority()));
        }
    }

    #[inline(always)]
    pub(super) fn with_priority(&mut self, priority: u8) -> &mut PriorityLevel {
        if self.all.first().is_some_and(|level| level.log().priority() == priority) {
            &mut self.all[0]
        } else {
            self.find_or_add(priority)
        }
    }

    fn find_or_add(&mut self, priority: u8) -> &mut PriorityLevel {
        let index = self.all.partition_point(|level| level.log().priority() > priority);
        if self.all.get(index).is_none_or(|level| level.log().priority() != priority) {
            self.all.reserve_exact(1);
            self.all.insert(index, PriorityLevel::new(self.queue, priority, self.counts_bytes, self.ttl));
        }
        &mut self.all[index]
    }

    #[inline(always)]
    pub(super) fn holding(&mut self, position: u64) -> &mut PriorityLevel {
        self.with_priority(priority_of(position))
    }

    /// Gives the level with the queue's next message.
    #[inline]
    pub(super) fn first_ready(&mut self) -> Option<&mut PriorityLevel> {
        if let Some(position) = self.promoted {
            return self.promoted_or_first_ready(position);
        }
        self.all.iter_mut().find(|level| level.ready() > 0)
    }

    #[cold]
    fn promoted_or_first_ready(&mut self, position: u64) -> Option<&mut PriorityLevel> {
        let index = self.all.iter().position(|level| level.ready() > 0 && level.front_position() == position);
        if index.is_none() {
            self.promoted = None;
        }
        self.all.iter_mut().skip(index.unwrap_or(0)).find(|level| level.ready() > 0)
    }

    /// If their level has no new message, a lower one gets a turn. A failing message would otherwise block all below it.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) {
        let priority = priority_of(positions.start);
        let is_behind_others = self.with_priority(priority).requeue_at_back(positions);
        if !is_behind_others
            && let Some(lower) = self.all.iter().find(|level| level.log().priority() < priority && level.ready() > 0)
        {
            self.promoted = Some(lower.front_position());
        }
    }

    pub(super) fn parked(&self) -> u64 {
        self.all.iter().map(|level| level.parked.count()).sum()
    }

    #[inline]
    pub(super) fn ready(&self) -> u64 {
        self.all.iter().map(PriorityLevel::ready).sum()
    }

    pub(super) fn ready_bytes(&self) -> u64 {
        self.all.iter().map(PriorityLevel::ready_bytes).sum()
    }

    /// The highest priority comes first.
    #[inline]
    pub(super) fn all(&self) -> &[PriorityLevel] {
        &self.all
    }

    #[inline]
    pub(super) fn all_mut(&mut self) -> &mut [PriorityLevel] {
        &mut self.all
    }

    pub(super) fn discard(self, store: &mut Store) {
        for level in self.all {
            level.discard(store);
        }
    }
}
