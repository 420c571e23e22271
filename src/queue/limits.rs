//! Expiry and length limits. As in RabbitMQ, both act only at the front of a queue, and only on ready messages.

use super::{Context, DeathReason, Queue};
use crate::{catalog::Overflow, model::Timestamp};

impl Queue {
    /// Drops the messages at the front that expire before `cutoff`. Returns false if it is not done, for want of
    /// a page or of budget.
    #[inline(always)]
    pub(super) fn expire(&mut self, cutoff: Timestamp, context: &mut Context<'_>) -> bool {
        !self.may_expire || self.drop_expired(cutoff, context)
    }

    fn drop_expired(&mut self, cutoff: Timestamp, context: &mut Context<'_>) -> bool {
        let mut is_done = true;
        for lane in self.lanes.iter_mut() {
            while lane.ready > 0 && lane.front_expiry().is_none_or(|expiry| expiry < cutoff) {
                lane.known_expiry = None;
                let Some(front) = lane.front(context.store) else {
                    is_done = false;
                    break;
                };
                let mut expiries = front.entries().map(|entry| front.lifetime.expiry_of(entry)).peekable();
                if let Some(&expiry) = expiries.peek().filter(|expiry| **expiry >= cutoff) {
                    drop(expiries);
                    lane.known_expiry = Some((front.first, expiry));
                } else if context.budget == 0 {
                    self.resume_at = context.now;
                    return false;
                } else {
                    let count = expiries.take(context.budget).take_while(|expiry| *expiry < cutoff).count();
                    context.budget -= count;
                    let positions = lane.take(count as u32);
                    self.dead_letters.add(lane, positions, DeathReason::Expired, &self.settings, context);
                }
            }
        }
        is_done
    }

    pub(super) fn next_expiry(&self) -> Timestamp {
        let waiting = self.lanes.iter().filter(|lane| lane.ready > 0);
        waiting.filter_map(|lane| lane.front_expiry()).min().unwrap_or(Timestamp::NEVER)
    }

    /// Whether one more message with a body of this size would be over a limit.
    pub(super) fn is_full(&self, body_size: u64) -> bool {
        let (count, bytes) = self.proposed.as_ref().map_or((0, 0), |proposed| (proposed.count, proposed.body_size));
        self.settings.max_length.is_some_and(|limit| self.lanes.ready() + count >= limit)
            || self.settings.max_length_bytes.is_some_and(|limit| self.lanes.ready_bytes() + bytes + body_size > limit)
    }

    /// Messages that a consumer is waiting for a loan to take do not count. Returns false if it is not done, for want
    /// of a page or of budget.
    #[inline]
    pub(super) fn drop_overflow(&mut self, context: &mut Context<'_>) -> bool {
        while self.settings.overflow == Overflow::DropHead && self.settings.has_length_limit() {
            let unclaimed = self.lanes.ready().saturating_sub(self.consumers.asked());
            let excess = |amount: u64, limit: Option<u64>| amount.saturating_sub(limit.unwrap_or(u64::MAX));
            let mut messages = excess(unclaimed, self.settings.max_length);
            let mut bytes = excess(self.lanes.ready_bytes(), self.settings.max_length_bytes);
            let Some(lane) = self.lanes.first_ready().filter(|_| unclaimed > 0 && (messages > 0 || bytes > 0)) else {
                break;
            };
            if context.budget == 0 {
                // A policy can put a long backlog far over its limit at once.
                self.resume_at = context.now;
                return false;
            }
            let Some(front) = lane.front(context.store) else { return false };
            let dropped = front.entries().take_while(|entry| {
                let is_needed = messages > 0 || bytes > 0;
                (messages, bytes) =
                    (messages.saturating_sub(1), bytes.saturating_sub(entry.message.view().body_size()));
                is_needed
            });
            let count = dropped.count();
            context.budget = context.budget.saturating_sub(count);
            let positions = lane.take(count as u32);
            self.dead_letters.add(lane, positions, DeathReason::Overflow, &self.settings, context);
        }
        true
    }

    /// When `x-expires` deletes the queue, unless somebody uses it before.
    pub fn unused_at(&self) -> Timestamp {
        match self.settings.expires.filter(|_| self.consumers.count() == 0 && !self.is_expiring && !self.is_following())
        {
            Some(idle) => self.last_used + idle,
            None => Timestamp::NEVER,
        }
    }
}
