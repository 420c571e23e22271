//! Which publishes a queue must drop as duplicates, and which it may.
//!
//! Each publish has a number of its own, even if it repeats another. So a delivery shows which of them was stored.

use std::collections::BTreeMap;

use crate::{
    cluster::{ledger::Ledger, queues::Queue},
    message::Number,
};

/// This has the messages that were sent with each key.
#[derive(Default)]
pub struct Duplicates(BTreeMap<Number, Vec<Number>>);

impl Duplicates {
    pub fn add(&mut self, key: Number, number: Number) {
        self.0.entry(key).or_default().push(number);
    }

    /// Gives the last message that was sent with each key.
    pub fn latest(&self) -> impl Iterator<Item = Number> {
        self.0.values().filter_map(|numbers| numbers.last().copied())
    }

    /// Call it at the first delivery of message `number`. Returns whether the queue has stored its key before.
    pub fn check_first_delivery(&self, queue: Queue, number: Number, ledger: &Ledger) -> bool {
        let Some(window) = ledger.features.of(queue).dedup_window else { return false };
        let mut is_stored_again = false;
        for other in self.others(number, ledger).filter(|other| ledger.is_delivered(queue, *other)) {
            let [one, two] = [number, other].map(|it| ledger.time_of_intake(queue, it));
            let distance_max = one.end.max(two.end).since(one.start.min(two.start)) + ledger.features.skew_max;
            let is_key_lost = ledger.may_lose_key(queue, number.min(other));
            require!(distance_max >= window || is_key_lost, Duplicated, "{queue:?} has stored {other} as {number} too");
            is_stored_again = true;
        }
        is_stored_again
    }

    /// Gives the messages that the queue may have dropped message `number` for, if it stored them.
    pub fn originals(&self, queue: Queue, number: Number, ledger: &Ledger) -> Vec<Number> {
        let Some(window) = ledger.features.of(queue).dedup_window else { return Vec::new() };
        let duplicate = ledger.time_of_intake(queue, number);
        let is_in_time = |other: &Number| {
            let original = ledger.time_of_intake(queue, *other);
            original.start <= duplicate.end && duplicate.start <= original.end + 2 * window + ledger.features.skew_max
        };
        self.others(number, ledger).filter(is_in_time).collect()
    }

    fn others(&self, number: Number, ledger: &Ledger) -> impl Iterator<Item = Number> {
        let with_key = ledger.entry(number).job.key.map(|key| &self.0[&key]);
        with_key.into_iter().flatten().copied().filter(move |other| *other != number)
    }
}
