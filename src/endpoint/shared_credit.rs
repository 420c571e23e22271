//! A limit on the unacknowledged deliveries of all of an endpoint's subscriptions together.
//!
//! A consumer's own prefetch is kept by its queue. A shared limit spans queues on many shards, so the endpoint keeps
//! it. A queue that has messages asks for slots, and returns those that it does not use.

use std::collections::VecDeque;

use crate::model::{ConsumerId, IdMap};

#[derive(Default)]
pub(super) struct SharedCredit {
    /// 0 is no limit.
    limit: u16,
    /// Consumers' unacknowledged deliveries, and the slots that queues have been granted.
    used: u64,
    /// Consumers that got less than they asked for. The first has waited longest.
    waiting: VecDeque<ConsumerId>,
    is_waiting: IdMap<ConsumerId, ()>,
}

impl SharedCredit {
    pub(super) fn limit(&self) -> u16 {
        self.limit
    }

    pub(super) fn is_limited(&self) -> bool {
        self.limit > 0
    }

    /// Returns whether the queues must be told. That is so for a lower limit too, because the slots that were granted
    /// under the higher one must first be used or returned.
    pub(super) fn set_limit(&mut self, limit: u16) -> bool {
        let must_tell_queues = (limit > 0) != self.is_limited() || limit < self.limit;
        self.limit = limit;
        if must_tell_queues {
            self.waiting = VecDeque::new();
            self.is_waiting = IdMap::default();
        }
        must_tell_queues
    }

    #[inline]
    pub(super) fn occupy(&mut self, slots: u32) {
        self.used += u64::from(slots);
    }

    #[inline]
    pub(super) fn release(&mut self, slots: u32) {
        self.used -= u64::from(slots);
    }

    /// The slots that a new request may have. It gets none ahead of the consumers that wait.
    pub(super) fn available(&self) -> u32 {
        if self.waiting.is_empty() { self.free() } else { 0 }
    }

    /// `consumers` are those that still exist. The others are forgotten when they outnumber them.
    pub(super) fn add_waiting<Value>(&mut self, consumer: ConsumerId, consumers: &IdMap<ConsumerId, Value>) {
        if !self.is_limited() || self.is_waiting.contains_key(&consumer) {
            return;
        }
        self.is_waiting.insert(consumer, ());
        self.waiting.push_back(consumer);
        if self.waiting.len() > 2 * consumers.len() {
            self.is_waiting.retain(|id, ()| consumers.contains_key(id));
            self.waiting.retain(|id| consumers.contains_key(id));
        }
    }

    /// Gives the consumer that has waited longest, with its fair share of the free slots.
    #[inline]
    pub(super) fn next_offer(&mut self) -> Option<(ConsumerId, u32)> {
        let free = self.free();
        if free == 0 {
            return None;
        }
        let consumer = self.waiting.pop_front()?;
        self.is_waiting.remove(&consumer);
        Some((consumer, free.div_ceil(self.waiting.len() as u32 + 1)))
    }

    #[inline]
    fn free(&self) -> u32 {
        u64::from(self.limit).saturating_sub(self.used) as u32
    }
}
