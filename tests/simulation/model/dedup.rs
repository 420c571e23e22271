//! De-duplication: a queue stores no key twice within its window, and drops a publish only for an original.
//!
//! A confirm does not say which of the two happened, so both checks look at what the queue has delivered.

use std::time::Duration;

use super::{Delivery, Model, Published, is_stored};
use crate::{
    message::Number,
    topology::{DEDUP_WINDOW, Slot},
};

impl Model {
    pub(super) fn check_key_is_stored_once(&mut self, delivery: &Delivery) {
        let (slot, queue) = (delivery.source, self.queue_in(delivery.source));
        if !slot.deduplicates() || queue.is_none() || delivery.reader.queue != queue {
            return;
        }
        self.copy_of(delivery).delivered_by = queue;
        let this = &self.messages[delivery.number];
        for other in self.with_same_key(delivery.number) {
            let Some(copy) = self.copies.get(&(other.message.number, slot)) else { continue };
            // A crash may have undone a message that was delivered and not confirmed, and its key with it.
            let is_certain = copy.first_seen_in_run_at.is_some() || copy.owed.is_some();
            let span = this.taken_by.max(other.taken_by).since(this.sent_at.min(other.sent_at));
            let is_allowed = span >= DEDUP_WINDOW || may_outlast(this, other, slot) || may_outlast(other, this, slot);
            require!(
                copy.delivered_by != queue || !is_certain || is_allowed,
                Duplicated,
                "{slot:?} has stored both {:?} and {:?} within {span:?}",
                other.message,
                this.message
            );
        }
    }

    /// Whether an original explains why `slot` has never delivered this message.
    pub(super) fn is_duplicate(&self, number: Number, slot: Slot) -> bool {
        let this = &self.messages[number];
        // A key's time stands still while the clock makes up for having gone back.
        let key_life_max = 2 * DEDUP_WINDOW + Duration::from_millis(self.clock.set_back);
        let is_original = |other: &Published| {
            let (message, queue) = (&other.message, &self.queues[slot.0]);
            let was_consumed = self.copies.get(&(message.number, slot)).is_some_and(|copy| copy.is_waived);
            let may_vanish = message.number < queue.waived_before || message.expiration.is_some();
            let is_as_safe = is_stored(message, slot) || (other.run == this.run && !is_stored(&this.message, slot));
            (was_consumed || (may_vanish && message.route.may_reach(slot) && !other.is_in_no_queue))
                && (is_as_safe || queue.was_conversion_asked)
                && other.sent_at <= this.taken_by
                && this.sent_at.since(other.taken_by) <= key_life_max
        };
        slot.deduplicates()
            && self.copies[&(number, slot)].first_seen_at.is_none()
            && self.with_same_key(number).any(is_original)
    }

    fn with_same_key(&self, number: Number) -> impl Iterator<Item = &Published> {
        let numbers = self.messages[number].message.key.into_iter().flat_map(|key| &self.numbers_by_key[&key]);
        numbers.filter(move |other| **other != number).map(|other| &self.messages[*other])
    }
}

/// A message that a restart would keep is no duplicate of an earlier one that it would lose.
fn may_outlast(stored: &Published, transient: &Published, slot: Slot) -> bool {
    let is_known_to_be_first = stored.message.number < transient.message.number
        && (stored.publisher == transient.publisher || stored.taken_by < transient.sent_at);
    is_stored(&stored.message, slot) && !is_stored(&transient.message, slot) && !is_known_to_be_first
}
