//! Messages that a queue has given up, on their way to its dead-letter exchange.
//!
//! Each keeps its place, like an unacknowledged delivery, until every target has confirmed its copy. So a crash
//! may duplicate a dead letter, but never loses one.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::{Context, DropReason, Queue, lane::Lane};
use crate::{
    catalog::{QueueSettings, QueueSpec},
    endpoint::DeadLetter,
    mail::ConfirmTo,
    model::{Message, Timestamp},
};

/// What one dead letter takes of the budget, where an expiry takes one.
pub(super) const DEAD_LETTER_COST: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Trying a parked message again may read it from the disk, so many are tried less often.
const RETRY_DELAY_PER_PARKED: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeathReason {
    Rejected,
    Expired,
    Overflow,
    DeliveryLimit,
}

#[derive(Default)]
pub(super) struct DeadLetters {
    unsent: VecDeque<(Range<u64>, DeathReason)>,
    /// The first had nowhere to go and must not be lost, so all wait until then.
    retry_at: Timestamp,
    /// Sent, but not confirmed yet.
    in_flight: u64,
    /// Parked messages to try. Each stays parked unless it has a target.
    parked_to_try: VecDeque<Range<u64>>,
    /// When to try all parked messages again. `None` means that there are none, or no exchange is named.
    parked_retry_at: Option<Timestamp>,
}

impl DeathReason {
    pub const ALL: [Self; 4] = [Self::Rejected, Self::Expired, Self::Overflow, Self::DeliveryLimit];

    pub fn name(self) -> &'static str {
        DropReason::from(self).name()
    }
}

impl DeadLetters {
    pub(super) fn count(&self) -> u64 {
        self.in_flight + self.unsent.iter().map(|(positions, _)| positions.end - positions.start).sum::<u64>()
    }

    pub(super) fn retry_now(&mut self) {
        self.retry_at = Timestamp::default();
    }

    /// The queue may have parked messages, and an exchange for them.
    pub(super) fn review_parked(&mut self) {
        self.parked_retry_at = Some(Timestamp::default());
    }

    pub(super) fn add_parked(&mut self, positions: Range<u64>, now: Timestamp) {
        self.parked_to_try.push_back(positions);
        self.parked_retry_at.get_or_insert(now + RETRY_DELAY);
    }

    /// Takes messages that are no longer ready. Without a dead-letter exchange they are simply dropped, but not
    /// while the node has no lease: a policy may have named one since.
    pub(super) fn add(
        &mut self,
        lane: &mut Lane,
        positions: Range<u64>,
        reason: DeathReason,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) {
        let count = positions.end - positions.start;
        context.drops.add_deaths(settings, reason, count);
        if settings.dead_letter_exchange.is_none() && context.dead_letter_publisher.has_lease() {
            context.count_drops(lane.queue, reason.into(), count);
            return lane.remove(positions, context.store);
        }
        match self.unsent.back_mut() {
            Some((last, same)) if last.end == positions.start && *same == reason => last.end = positions.end,
            _ => self.unsent.push_back((positions, reason)),
        }
    }
}

impl Queue {
    /// Goes on until it lacks a page, credit or budget. Each of those brings another dispatch.
    #[inline]
    pub(super) fn send_dead_letters(&mut self, context: &mut Context<'_>) {
        if self.dead_letters.parked_retry_at.is_some() {
            self.send_parked(context);
        }
        while let Some((positions, reason)) = self.dead_letters.unsent.front_mut() {
            if context.budget < DEAD_LETTER_COST || self.dead_letters.retry_at > context.now {
                self.resume_at = self.resume_at.min(context.now.max(self.dead_letters.retry_at));
                return;
            }
            if !context.dead_letter_publisher.has_credit(self.address) {
                return;
            }
            let Some(entry) = self.lanes.holding(positions.start).entry(positions.start, context.store) else { return };
            context.budget -= DEAD_LETTER_COST;
            let must_arrive = self.settings.dead_letters_at_least_once;
            match post(&entry.message, *reason, must_arrive, (&self.spec, &self.settings), context) {
                Ok(()) => {}
                Err(DropReason::DeadLetterUnroutable) if must_arrive => {
                    self.dead_letters.retry_at = context.now + RETRY_DELAY;
                    continue;
                }
                Err(reason) => context.count_drops(self.address, reason, 1),
            }
            context.dead_letter_publisher.release_when_confirmed(self.address, positions.start);
            positions.start += 1;
            self.dead_letters.in_flight += 1;
            self.dead_letters.unsent.pop_front_if(|(positions, _)| positions.is_empty());
        }
    }

    #[cold]
    fn send_parked(&mut self, context: &mut Context<'_>) {
        let (letters, parked) = (&mut self.dead_letters, self.lanes.parked());
        let Some(exchange) = self.settings.dead_letter_exchange.as_ref().filter(|_| parked > 0) else {
            letters.parked_to_try.clear();
            letters.parked_retry_at = None;
            return;
        };
        if letters.parked_to_try.is_empty() && letters.parked_retry_at.is_some_and(|due| due <= context.now) {
            let mut delay = RETRY_DELAY;
            if context.catalog.vhost(&self.spec.vhost).is_ok_and(|vhost| vhost.has_exchange(exchange)) {
                letters.parked_to_try.extend(self.lanes.iter().flat_map(|lane| lane.parked.waiting().iter().cloned()));
                delay += RETRY_DELAY_PER_PARKED * parked.try_into().unwrap_or(u32::MAX);
            }
            letters.parked_retry_at = Some(context.now + delay);
        }
        while let Some(positions) = letters.parked_to_try.front_mut() {
            let lane = self.lanes.holding(positions.start);
            let Some(position) = lane.parked.first_waiting_among(positions) else {
                letters.parked_to_try.pop_front();
                continue;
            };
            if context.budget < DEAD_LETTER_COST {
                self.resume_at = context.now;
                return;
            }
            if !context.dead_letter_publisher.has_credit(self.address) {
                return;
            }
            let Some(entry) = lane.entry(position, context.store) else { return };
            context.budget -= DEAD_LETTER_COST;
            positions.start = position + 1;
            if post(&entry.message, DeathReason::DeliveryLimit, true, (&self.spec, &self.settings), context).is_ok() {
                lane.parked.take(position..position + 1);
                context.drops.add_deaths(&self.settings, DeathReason::DeliveryLimit, 1);
                context.dead_letter_publisher.release_when_confirmed(self.address, position);
                letters.in_flight += 1;
            }
        }
        if self.lanes.parked() == 0 {
            letters.parked_retry_at = None;
        }
        self.resume_at = self.resume_at.min(letters.parked_retry_at.unwrap_or(Timestamp::NEVER));
    }

    /// Takes the place of `dispatch` for a deleted queue. Returns whether it has no dead letter left to see to.
    pub fn drain_dead_letters(&mut self, context: &mut Context<'_>) -> bool {
        // Nothing waits for a target any more.
        self.settings.dead_letters_at_least_once = false;
        self.dead_letters.retry_now();
        self.resume_at = Timestamp::NEVER;
        self.send_dead_letters(context);
        let DeadLetters { unsent, parked_to_try, in_flight, .. } = &self.dead_letters;
        unsent.is_empty() && parked_to_try.is_empty() && *in_flight == 0
    }

    pub fn resume_at(&self) -> Option<Timestamp> {
        Some(self.resume_at).filter(|time| *time != Timestamp::NEVER)
    }

    /// The targets have confirmed these.
    pub fn release_dead_letters(&mut self, positions: Range<u64>, context: &mut Context<'_>) {
        let count = positions.end - positions.start;
        self.dead_letters.in_flight -= count;
        if self.settings.is_quorum && self.settings.dead_letters_at_least_once {
            context.drops.totals.confirmed += count;
        }
        self.lanes.holding(positions.start).remove(positions, context.store);
    }
}

/// The error says why the message has no target. If it `must_arrive`, even a full target takes it.
pub(super) fn post(
    message: &Message,
    reason: DeathReason,
    must_arrive: bool,
    (spec, settings): (&QueueSpec, &QueueSettings),
    context: &mut Context<'_>,
) -> Result<(), DropReason> {
    let exchange = settings.dead_letter_exchange.as_ref().ok_or(reason)?;
    let (routing_key, time) =
        (settings.dead_letter_routing_key.as_ref(), context.now.shifted(context.store.clock_offset));
    let letter = DeadLetter::new(message.view(), reason.name(), spec, exchange, routing_key, time);
    let mut queues = letter.route(&spec.vhost, context.catalog, context.outbox.publishes());
    if queues.is_empty() {
        return Err(DropReason::DeadLetterUnroutable);
    }
    queues
        .retain(|queue| context.catalog.queue(*queue).is_some_and(|target| !letter.would_circle_to(&target.spec.name)));
    if queues.is_empty() {
        return Err(DropReason::DeadLetterCycle);
    }
    let confirm_to = if must_arrive { ConfirmTo::Forced } else { ConfirmTo::Unconfirmed };
    context.dead_letter_publisher.send(&letter.parts(), &queues, confirm_to, context.outbox);
    Ok(())
}
