//! Messages that a queue has given up, on their way to its dead-letter exchange.
//!
//! Each keeps its place, like an unacknowledged delivery, until every target has confirmed its copy. So a crash
//! may duplicate a dead letter, but never loses one.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::{Context, Queue, lane::Lane, obituary::DeadLetter};
use crate::{
    catalog::{QueueSettings, QueueSpec},
    mail::Origin,
    model::{Message, Timestamp},
};

/// What one dead letter takes of the budget, where an expiry takes one.
pub(super) const DEAD_LETTER_COST: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Rejected,
    Expired,
    Overflow,
    DeliveryLimit,
}

#[derive(Default)]
pub(super) struct DeadLetters {
    unsent: VecDeque<(Range<u64>, Reason)>,
    /// The first had nowhere to go and must not be lost, so all wait until then.
    retry_at: Timestamp,
    /// Sent, but not confirmed yet.
    in_flight: u64,
}

impl DeadLetters {
    pub(super) fn count(&self) -> u64 {
        self.in_flight + self.unsent.iter().map(|(positions, _)| positions.end - positions.start).sum::<u64>()
    }

    pub(super) fn retry_now(&mut self) {
        self.retry_at = Timestamp::default();
    }

    /// Takes messages that are no longer ready. Without a dead-letter exchange they are simply dropped.
    pub(super) fn add(
        &mut self,
        lane: &mut Lane,
        positions: Range<u64>,
        reason: Reason,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) {
        match self.unsent.back_mut() {
            _ if settings.dead_letter_exchange.is_none() => lane.remove(positions, context.store),
            Some((last, same)) if last.end == positions.start && *same == reason => last.end = positions.end,
            _ => self.unsent.push_back((positions, reason)),
        }
    }
}

impl Queue {
    /// Goes on until it lacks a page, credit or budget. Each of those brings another dispatch.
    #[inline]
    pub(super) fn send_dead_letters(&mut self, context: &mut Context<'_>) {
        while let Some((positions, reason)) = self.dead_letters.unsent.front_mut() {
            if context.budget < DEAD_LETTER_COST || self.dead_letters.retry_at > context.now {
                self.resume_at = self.resume_at.min(context.now.max(self.dead_letters.retry_at));
                return;
            }
            if !context.post.has_credit(self.address) {
                return;
            }
            let Some(entry) = self.lanes.holding(positions.start).entry(positions.start, context.store) else { return };
            context.budget -= DEAD_LETTER_COST;
            if !post(&entry.message, *reason, &self.spec, &self.settings, context) {
                self.dead_letters.retry_at = context.now + RETRY_DELAY;
                continue;
            }
            context.post.release_when_confirmed(self.address, positions.start);
            positions.start += 1;
            self.dead_letters.in_flight += 1;
            self.dead_letters.unsent.pop_front_if(|(positions, _)| positions.is_empty());
        }
    }

    /// Takes the place of `dispatch` for a deleted queue. Returns whether it has no dead letter left to see to.
    pub fn wind_up(&mut self, context: &mut Context<'_>) -> bool {
        // Nothing waits for a target any more.
        self.settings.dead_letters_at_least_once = false;
        self.dead_letters.retry_now();
        self.resume_at = Timestamp::NEVER;
        self.send_dead_letters(context);
        self.dead_letters.unsent.is_empty() && self.dead_letters.in_flight == 0
    }

    pub fn resume_at(&self) -> Option<Timestamp> {
        Some(self.resume_at).filter(|time| *time != Timestamp::NEVER)
    }

    /// The targets have confirmed these.
    pub fn release_dead_letters(&mut self, positions: Range<u64>, context: &mut Context<'_>) {
        self.dead_letters.in_flight -= positions.end - positions.start;
        self.lanes.holding(positions.start).remove(positions, context.store);
    }
}

/// Returns false if the message has no target and must be kept until it has one.
pub(super) fn post(
    message: &Message,
    reason: Reason,
    spec: &QueueSpec,
    settings: &QueueSettings,
    context: &mut Context<'_>,
) -> bool {
    let Some(exchange) = &settings.dead_letter_exchange else { return true };
    let letter =
        DeadLetter::new(message.view(), reason, spec, exchange, settings.dead_letter_routing_key.as_ref(), context.now);
    let mut queues = letter.route(&spec.vhost, context.catalog, context.outbox.publishes());
    let must_arrive = settings.dead_letters_at_least_once;
    if queues.is_empty() && must_arrive {
        return false;
    }
    queues
        .retain(|queue| context.catalog.queue(*queue).is_some_and(|target| !letter.would_circle_to(&target.spec.name)));
    let origin = if must_arrive { Origin::Irrefusable } else { Origin::Unconfirmed };
    context.post.send(&letter.draft(), &queues, origin, context.outbox);
    true
}
