//! The order in which consumers with room are served: by priority, and in turn within one.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use crate::model::{ConsumerId, IdMap};

#[derive(Default)]
pub(super) struct RoundRobin {
    /// This is empty only if there is no lower one.
    highest: Ring,
    priority: i64,
    /// None of these is empty.
    lower: BTreeMap<i64, Ring>,
}

/// A consumer that leaves from the middle is only noted, and skipped when it gets to the front. Looking for it would make
/// the end of many consumers cost their number squared.
#[derive(Default)]
struct Ring {
    /// The first place is never a tombstone.
    places: VecDeque<ConsumerId>,
    left: Option<Box<Tombstones>>,
}

/// How many places each consumer has given up. They come before any that it still has.
#[derive(Default)]
struct Tombstones {
    by_consumer: IdMap<ConsumerId, usize>,
    total: usize,
}

impl RoundRobin {
    #[inline]
    pub(super) fn next(&self) -> Option<ConsumerId> {
        self.highest.places.front().copied()
    }

    /// Moves the next consumer to the back. Gives it, and whether it is the only one at its priority.
    #[inline]
    pub(super) fn take(&mut self) -> Option<(ConsumerId, bool)> {
        let ring = &mut self.highest;
        let id = ring.places.pop_front()?;
        ring.places.push_back(id);
        let given_up = if ring.left.is_some() { ring.skip_those_that_left() } else { 0 };
        Some((id, ring.places.len() == given_up + 1))
    }

    #[inline]
    pub(super) fn join(&mut self, id: ConsumerId, priority: i64) {
        if priority == self.priority { &mut self.highest } else { self.other_line(priority) }.places.push_back(id);
    }

    /// For a consumer that has joined with this priority.
    #[inline]
    pub(super) fn leave(&mut self, id: ConsumerId, priority: i64) {
        if priority == self.priority {
            self.highest.remove(id);
            if !self.lower.is_empty()
                && self.highest.places.is_empty()
                && let Some(next) = self.lower.pop_last()
            {
                (self.priority, self.highest) = next;
            }
        } else if let Some(ring) = self.lower.get_mut(&priority) {
            ring.remove(id);
            if ring.places.is_empty() {
                self.lower.remove(&priority);
            }
        }
    }

    fn other_line(&mut self, priority: i64) -> &mut Ring {
        if !self.highest.places.is_empty() {
            if priority < self.priority {
                return self.lower.entry(priority).or_default();
            }
            self.lower.insert(self.priority, mem::take(&mut self.highest));
        }
        self.priority = priority;
        &mut self.highest
    }
}

impl Ring {
    #[inline]
    fn remove(&mut self, id: ConsumerId) {
        if self.places.pop_back_if(|last| *last == id).is_none() {
            self.give_up_place(id);
        }
    }

    #[cold]
    fn give_up_place(&mut self, id: ConsumerId) {
        let left = self.left.get_or_insert_default();
        *left.by_consumer.entry(id).or_default() += 1;
        left.total += 1;
        if 2 * left.total > self.places.len() {
            self.places.retain(|id| !left.forget(*id));
        }
        self.skip_those_that_left();
    }

    /// Gives the number of given-up places that remain further back.
    #[cold]
    fn skip_those_that_left(&mut self) -> usize {
        let Some(left) = &mut self.left else { return 0 };
        while self.places.pop_front_if(|id| left.forget(*id)).is_some() {}
        let remaining = left.total;
        self.left.take_if(|_| remaining == 0);
        remaining
    }
}

impl Tombstones {
    /// Returns whether the consumer had a place to forget.
    fn forget(&mut self, id: ConsumerId) -> bool {
        let Some(places) = self.by_consumer.remove(&id) else { return false };
        self.by_consumer.extend((places > 1).then_some((id, places - 1)));
        self.total -= 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn turns_are_those_of_a_plain_list() {
        for seed in 0..200 {
            let mut random = StdRng::seed_from_u64(seed);
            let (mut round_robin, mut list) = (RoundRobin::default(), Vec::<(ConsumerId, i64)>::new());
            for _ in 0..500 {
                let serial = random.random_range(0..12);
                let consumer @ (id, priority) = (ConsumerId::new(0, serial), (serial % (1 + seed % 4)) as i64 - 1);
                if random.random_bool(0.3) {
                    let highest = list.iter().map(|it| it.1).max();
                    let next = list.iter().position(|it| Some(it.1) == highest).map(|index| list.remove(index));
                    let is_alone = list.iter().all(|it| Some(it.1) != highest);
                    list.extend(next);
                    assert_eq!(round_robin.take(), next.map(|(id, _)| (id, is_alone)), "seed {seed}");
                } else if list.contains(&consumer) {
                    list.retain(|other| *other != consumer);
                    round_robin.leave(id, priority);
                } else {
                    list.push(consumer);
                    round_robin.join(id, priority);
                }
            }
        }
    }
}
