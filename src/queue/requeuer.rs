//! Decides what becomes of the messages that a client gives back: they are ready, retried later, parked or dead-lettered.

use std::{hash::BuildHasher, ops::Range, time::Duration};

use super::{Context, DeathReason, dead_letters::DeadLetters, messages::Messages};
use crate::{
    catalog::{QueueSettings, QueueSpec},
    mail::Outcome,
    model::SecretKeys,
    store::Operation,
};

pub(super) struct Requeuer<'a> {
    pub(super) spec: &'a QueueSpec,
    pub(super) settings: &'a QueueSettings,
    pub(super) messages: &'a mut Messages,
    pub(super) dead_letters: &'a mut DeadLetters,
}

impl Requeuer<'_> {
    /// An operator gives parked messages back in the same way as ready ones.
    pub(super) fn take_back(&mut self, positions: Range<u64>, outcome: Outcome, context: &mut Context<'_>) {
        let parked = &mut self.messages.levels.holding(positions.start).parked;
        if parked.is_empty() {
            return self.requeue(positions, outcome, context);
        }
        let (were_parked, were_ready) = parked.partition(positions);
        for positions in were_parked {
            parked.add(positions.clone());
            self.dead_letters.add_parked(positions, context.now);
        }
        for positions in were_ready {
            self.requeue(positions, outcome, context);
        }
    }

    fn requeue(&mut self, positions: Range<u64>, outcome: Outcome, context: &mut Context<'_>) {
        let QueueSettings { has_quorum_behaviour, delivery_limit, retry, .. } = *self.settings;
        let counts_deliveries = has_quorum_behaviour || delivery_limit.is_some() || retry.is_enabled();
        let level = self.messages.levels.holding(positions.start);
        if outcome == Outcome::Unsent {
            return level.requeue(positions);
        }
        if !counts_deliveries {
            level.mark_redelivered(positions.clone());
            return level.requeue(positions);
        }
        for (positions, count) in level.counts_after_return(positions) {
            self.messages.commit(Operation::DeliveryCount(positions.clone(), count), context);
            let is_over_limit = delivery_limit.is_some_and(|limit| u64::from(count) > limit);
            if is_over_limit && self.settings.is_delivery_limit_default {
                self.park(positions, context);
            } else if is_over_limit {
                self.dead_letters.add(positions, DeathReason::DeliveryLimit, self.messages, self.settings, context);
            } else if let Some(wait) = self.retry_wait(&positions, count, outcome, context) {
                self.retry(positions, wait, context);
            } else if self.goes_to_back(outcome) {
                self.messages.levels.requeue_at_back(positions);
            } else {
                self.messages.levels.holding(positions.start).requeue(positions);
            }
        }
    }

    /// With no limit, a message that always fails would block the others for ever.
    fn goes_to_back(&self, outcome: Outcome) -> bool {
        let is_unlimited = self.settings.has_quorum_behaviour && self.settings.delivery_limit.is_none();
        is_unlimited && matches!(outcome, Outcome::Nacked | Outcome::Failed) && !self.messages.levels.has_groups()
    }

    fn retry_wait(
        &self,
        positions: &Range<u64>,
        count: u32,
        outcome: Outcome,
        context: &Context<'_>,
    ) -> Option<Duration> {
        let retry = Some(self.settings.retry).filter(|retry| retry.is_enabled())?;
        let random = SecretKeys::default().hash_one((positions.start, context.now.0));
        retry.wait(outcome != Outcome::Nacked, count, random)
    }

    fn retry(&mut self, positions: Range<u64>, wait: Duration, context: &mut Context<'_>) {
        let due = context.wall_clock_after(wait);
        self.messages.commit(Operation::Retry(positions.clone(), due), context);
        self.messages.levels.holding(positions.start).retries.get_or_insert_default().add(positions, due);
    }

    fn park(&mut self, positions: Range<u64>, context: &mut Context<'_>) {
        if self.settings.dead_letter_exchange.is_none() {
            let (vhost, queue, count) = (&self.spec.vhost, &self.spec.name, positions.end - positions.start);
            tracing::warn!(?vhost, ?queue, count, "parking messages that have passed the default delivery limit");
        }
        self.messages.commit(Operation::Park(positions.clone()), context);
        self.messages.levels.holding(positions.start).parked.add(positions.clone());
        self.dead_letters.add_parked(positions, context.now);
    }
}
