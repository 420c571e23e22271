//! The connections that have not logged in, and which of them must go when memory is short.
//!
//! Each reserves a fixed amount before it is served, which covers a usual login. A new connection that finds no room
//! waits until slow ones are dropped. Input beyond the usual is counted separately, and when that memory runs out, the
//! connection with the most input is dropped at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::Timestamp;

/// The fixed amount covers this much input.
const INPUT_ALLOWANCE: usize = 2 << 10;
/// A buffer may be twice as large as its contents.
const COST_PER_BYTE: usize = 2;
/// This is enough for one client with the largest frame and the largest chain of certificates.
const INPUT_MEMORY_MIN: usize = 512 << 10;
/// Slow connections are dropped a few at a time. When many real clients keep the thread busy, all of them are slow, but
/// the thread's turns are long too. So few are dropped, and the rest finish.
const DROPS_PER_ROUND: usize = 8;
const ROUND_TIME: Duration = Duration::from_millis(4);
/// The oldest quarter is never dropped for being slow. Otherwise a crowd of slow clients that try again would keep
/// displacing each other, and none would ever finish.
const SPARED_DIVISOR: usize = 4;

/// The bytes that one protocol's connections may hold before they log in.
#[derive(Clone, Copy)]
pub struct LoginBudget {
    /// This part covers the fixed amount of each connection.
    pub fixed: usize,
    /// This part covers their input beyond the allowance.
    pub input: usize,
}

/// A lower id is an older connection.
pub struct Unauthenticated<Id> {
    all: BTreeMap<Id, Progress>,
    by_cost: BTreeSet<(usize, Id)>,
    total_cost: usize,
    next_round_at: Timestamp,
}

struct Progress {
    /// The time when the current step of the login began.
    since: Timestamp,
    input_size: usize,
}

impl LoginBudget {
    /// How long one step of a login may take, while a newcomer waits for room.
    pub const SLOW_AFTER: Duration = Duration::from_secs(1);
    pub const SLOW: &str =
        "it has not logged in within 1 s, and the limits on memory or open files leave no room for a newcomer";
    pub const LARGE: &str = "the memory for connections that have not logged in is used up, and this has sent the most";
    /// Reads are limited to this size, so that all connections together cannot overshoot by much before one is dropped.
    pub const READ_SIZE: usize = 4 << 10;

    /// `memory_limit` is the limit of the whole process.
    pub fn new(memory_limit: u64) -> Self {
        let total = usize::try_from(memory_limit / 16).unwrap_or(usize::MAX).max(16 << 20);
        Self { fixed: total / 4 * 3, input: total / 4 }
    }
}

impl<Id> Default for Unauthenticated<Id> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), by_cost: BTreeSet::new(), total_cost: 0, next_round_at: Timestamp::default() }
    }
}

impl<Id: Copy + Ord> Unauthenticated<Id> {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, id: Id, now: Timestamp) {
        self.all.insert(id, Progress { since: now, input_size: 0 });
    }

    /// Restarts the timer after the broker has answered a step, so that a distant client is not slow merely because a
    /// login has several.
    pub fn begin_step(&mut self, id: Id, now: Timestamp) {
        if let Some(progress) = self.all.get_mut(&id) {
            progress.since = now;
        }
    }

    pub fn remove(&mut self, id: Id) {
        if let Some(progress) = self.all.remove(&id) {
            self.by_cost.remove(&(progress.cost(), id));
            self.total_cost -= progress.cost();
        }
    }

    pub fn count_input(&mut self, id: Id, size: usize) {
        let Some(progress) = self.all.get_mut(&id) else { return };
        let before = progress.cost();
        progress.input_size += size;
        if progress.cost() > before {
            self.by_cost.remove(&(before, id));
            self.by_cost.insert((progress.cost(), id));
            self.total_cost += progress.cost() - before;
        }
    }

    /// Removes the connection that has sent the most, if all together hold more than `memory_max`.
    pub fn take_largest(&mut self, memory_max: usize) -> Option<Id> {
        let &(_, id) = self.by_cost.last().filter(|_| self.total_cost > memory_max.max(INPUT_MEMORY_MIN))?;
        self.remove(id);
        Some(id)
    }

    pub fn take_oldest(&mut self) -> Option<Id> {
        let id = *self.all.keys().next()?;
        self.remove(id);
        Some(id)
    }

    /// Removes some of the connections that are too slow. Call it every few milliseconds while a new connection waits.
    pub fn take_slow(&mut self, now: Timestamp) -> Vec<Id> {
        if now < self.next_round_at {
            return Vec::new();
        }
        self.next_round_at = now + ROUND_TIME;
        let not_spared = self.all.iter().skip(self.all.len() / SPARED_DIVISOR);
        let slow = not_spared.filter(|(_, progress)| now.since(progress.since) >= LoginBudget::SLOW_AFTER);
        let slow: Vec<_> = slow.take(DROPS_PER_ROUND).map(|(id, _)| *id).collect();
        for id in &slow {
            self.remove(*id);
        }
        slow
    }
}

impl Progress {
    fn cost(&self) -> usize {
        self.input_size.saturating_sub(INPUT_ALLOWANCE) * COST_PER_BYTE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOW_AFTER: Duration = LoginBudget::SLOW_AFTER;

    #[test]
    fn requests_for_room_that_piled_up_during_a_long_turn_drop_one_round() {
        let (mut waiting, start) = (Unauthenticated::default(), Timestamp::default());
        for id in 0..100 {
            waiting.add(id, start);
        }
        assert!(waiting.take_slow(start + SLOW_AFTER / 2).is_empty());
        let dropped: Vec<_> = (0..200).flat_map(|_| waiting.take_slow(start + SLOW_AFTER)).collect();
        assert_eq!(dropped, Vec::from_iter(25..25 + DROPS_PER_ROUND));
        assert_eq!(waiting.take_slow(start + SLOW_AFTER + ROUND_TIME).len(), DROPS_PER_ROUND);
    }
}
