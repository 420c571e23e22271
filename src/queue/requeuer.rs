//! Decides what becomes of the messages that a client gives back: they are ready again, parked or dead-lettered.

use std::ops::Range;

use super::{Context, DeathReason, dead_letters::DeadLetters, messages::Messages};
use crate::{
    catalog::{QueueSettings, QueueSpec},
    mail::Outcome,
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
        let counts_deliveries = self.settings.has_quorum_behaviour || self.settings.delivery_limit.is_some();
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
            match self.settings.delivery_limit {
                // With no limit, a message that always fails would block the others for ever.
                None if matches!(outcome, Outcome::Nacked | Outcome::Failed) => {
                    self.messages.levels.requeue_at_back(positions)
                }
                Some(limit) if u64::from(count) > limit && self.settings.is_delivery_limit_default => {
                    self.park(positions, context);
                }
                Some(limit) if u64::from(count) > limit => {
                    self.dead_letters.add(positions, DeathReason::DeliveryLimit, self.messages, self.settings, context);
                }
                _ => self.messages.levels.holding(positions.start).requeue(positions),
            }
        }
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
