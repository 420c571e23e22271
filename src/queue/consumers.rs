//! A queue's consumers, and whose turn it is.

use std::{cmp::Reverse, collections::BTreeMap};

use super::round_robin::RoundRobin;
use crate::{
    mail::ConsumerOptions,
    model::{ConsumerAddress, ConsumerId, IdMap},
};

/// One consumer asks its channel for at most this much credit at a time.
const ASKED_MAX: u32 = 256;

/// Whether a consumer has timed-out deliveries, its priority, and its arrival.
type Rank = (bool, Reverse<i64>, u64);

pub(super) struct Consumers {
    all: ConsumerMap,
    /// It has the consumers that can take a message. A busy consumer is not here, so it costs dispatch nothing.
    round_robin: RoundRobin,
    active_mode: ActiveMode,
    /// The key is [`Consumer::rank`]. It is empty if all consumers are active.
    candidates: BTreeMap<Rank, ConsumerId>,
    /// This consumer gets the messages, unless it is handing over to another.
    active: Option<ConsumerId>,
    is_handing_over: bool,
    /// The queue is paused, so it is nobody's turn.
    pub(super) are_paused: bool,
    arrivals: u64,
    has_exclusive: bool,
    /// The sum of every consumer's `asked`.
    asked: u64,
}

/// Most queues have one consumer. It is kept inline, which saves each message the cache misses of a hash table.
#[derive(Default)]
struct ConsumerMap {
    inline: Option<Consumer>,
    others: IdMap<ConsumerId, Consumer>,
}

/// Which consumers are active. A single active consumer with timed-out deliveries makes way for one without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ActiveMode {
    All,
    One,
    /// The active consumer also makes way for one of higher priority, once it has settled its deliveries.
    Highest,
}

pub(super) struct Consumer {
    pub(super) address: ConsumerAddress,
    pub(super) options: ConsumerOptions,
    pub(super) unacked: u64,
    /// These deliveries are back in the queue, but fill its prefetch until it settles them.
    pub(super) timed_out: u64,
    /// It waits for flow control.
    pub(super) is_blocked: bool,
    pub(super) is_paused: bool,
    stands_by: bool,
    arrival: u64,
    /// The credit that it has asked its channel for. As many messages are kept for it.
    pub(super) asked: u32,
    /// Its channel had no credit free, and will offer some when it has.
    pub(super) was_refused_credit: bool,
}

impl Consumer {
    /// The lowest is the first to be made active.
    fn rank(&self) -> Rank {
        (self.timed_out > 0, Reverse(self.options.priority), self.arrival)
    }

    /// How many more messages its own limits allow.
    pub(super) fn room(&self) -> u32 {
        let limit = match self.options.prefetch {
            _ if self.is_blocked || self.was_refused_credit || self.is_paused || self.stands_by => return 0,
            0 => u32::MAX,
            prefetch => u64::from(prefetch).saturating_sub(self.unacked + self.timed_out) as u32,
        };
        if self.options.needs_credit { limit.min(ASKED_MAX).saturating_sub(self.asked) } else { limit }
    }
}

impl ConsumerMap {
    #[inline]
    fn len(&self) -> usize {
        usize::from(self.inline.is_some()) + self.others.len()
    }

    fn get(&self, id: ConsumerId) -> Option<&Consumer> {
        self.inline.as_ref().filter(|consumer| consumer.address.id == id).or_else(|| self.others.get(&id))
    }

    #[inline]
    fn get_mut(&mut self, id: ConsumerId) -> Option<&mut Consumer> {
        self.inline.as_mut().filter(|consumer| consumer.address.id == id).or_else(|| self.others.get_mut(&id))
    }

    fn insert(&mut self, consumer: Consumer) {
        self.remove(consumer.address.id);
        if self.inline.is_none() {
            self.inline = Some(consumer);
        } else {
            self.others.insert(consumer.address.id, consumer);
        }
    }

    fn remove(&mut self, id: ConsumerId) -> Option<Consumer> {
        self.inline.take_if(|consumer| consumer.address.id == id).or_else(|| self.others.remove(&id))
    }

    fn values(&self) -> impl Iterator<Item = &Consumer> {
        self.inline.iter().chain(self.others.values())
    }
}

impl Consumers {
    pub(super) fn new(active_mode: ActiveMode) -> Self {
        Self {
            all: ConsumerMap::default(),
            round_robin: RoundRobin::default(),
            active_mode,
            candidates: BTreeMap::new(),
            active: None,
            is_handing_over: false,
            are_paused: false,
            arrivals: 0,
            has_exclusive: false,
            asked: 0,
        }
    }

    pub(super) fn active_mode(&self) -> ActiveMode {
        self.active_mode
    }

    pub(super) fn count(&self) -> u32 {
        self.all.len() as u32
    }

    pub(super) fn active(&self) -> Option<ConsumerId> {
        self.active.filter(|id| self.all.get(*id).is_some())
    }

    pub(super) fn has_exclusive(&self) -> bool {
        self.has_exclusive
    }

    /// Gives the consumer whose turn it is, if any has room.
    #[inline]
    pub(super) fn next(&self) -> Option<ConsumerId> {
        self.round_robin.next().filter(|_| !self.are_paused)
    }

    pub(super) fn asked(&self) -> u64 {
        self.asked
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = ConsumerAddress> {
        self.all.values().map(|consumer| consumer.address)
    }

    /// Gives the count of each consumer that has unacknowledged deliveries.
    pub(super) fn unacked(&self) -> impl Iterator<Item = (ConsumerId, u64)> {
        let holders = self.all.values().filter(|consumer| consumer.unacked > 0 && !consumer.options.no_ack);
        holders.map(|consumer| (consumer.address.id, consumer.unacked))
    }

    pub(super) fn in_order_of_arrival(&self) -> Vec<&Consumer> {
        let mut all: Vec<_> = self.all.values().collect();
        all.sort_unstable_by_key(|consumer| consumer.arrival);
        all
    }

    pub(super) fn add(&mut self, address: ConsumerAddress, options: ConsumerOptions) {
        self.arrivals += 1;
        let consumer = Consumer {
            address,
            options,
            unacked: 0,
            timed_out: 0,
            is_blocked: false,
            is_paused: false,
            stands_by: true,
            arrival: self.arrivals,
            asked: 0,
            was_refused_credit: false,
        };
        if self.active_mode != ActiveMode::All {
            self.candidates.insert(consumer.rank(), address.id);
        }
        self.all.insert(consumer);
        match self.active_mode {
            ActiveMode::All => self.update(address.id, |consumer| consumer.stands_by = false),
            _ => self.elect(),
        }
        self.has_exclusive = options.exclusive;
    }

    pub(super) fn remove(&mut self, id: ConsumerId) -> bool {
        self.update(id, |consumer| {
            consumer.is_paused = true;
            consumer.asked = 0;
        });
        let Some(consumer) = self.all.remove(id) else { return false };
        self.has_exclusive = false;
        if self.candidates.remove(&consumer.rank()).is_some() {
            self.elect();
        }
        true
    }

    #[inline]
    pub(super) fn settled(&mut self, id: ConsumerId, count: u32) {
        self.update(id, |consumer| consumer.unacked -= u64::from(count));
        if self.is_handing_over {
            self.elect();
        }
    }

    pub(super) fn set_timed_out(&mut self, id: ConsumerId, count: u64) {
        let Some(consumer) = self.all.get(id) else { return };
        if count > consumer.timed_out && consumer.room() > 0 {
            // It goes to the back, so that the others get the returned message first.
            self.round_robin.leave(id, consumer.options.priority);
            self.round_robin.join(id, consumer.options.priority);
        }
        let is_candidate = self.candidates.remove(&consumer.rank()).is_some();
        self.update(id, |consumer| consumer.timed_out = count);
        if is_candidate && let Some(consumer) = self.all.get(id) {
            self.candidates.insert(consumer.rank(), id);
            self.elect();
        }
    }

    fn elect(&mut self) {
        let Some(best) = self.candidates.values().next().and_then(|id| self.all.get(*id)) else { return };
        let current = self.active.and_then(|id| self.all.get(id));
        let must_yield = current.is_some_and(|current| {
            let is_outranked =
                self.active_mode == ActiveMode::Highest && current.options.priority < best.options.priority;
            is_outranked || (current.timed_out > 0 && best.timed_out == 0)
        });
        let elected = current.filter(|current| !must_yield || current.unacked > 0).unwrap_or(best).address.id;
        let previous = self.active.replace(elected);
        self.is_handing_over = must_yield && previous == Some(elected);
        if let Some(previous) = previous.filter(|_| must_yield) {
            self.update(previous, |consumer| consumer.stands_by = true);
        }
        if !self.is_handing_over {
            self.update(elected, |consumer| consumer.stands_by = false);
        }
    }

    /// Changes a consumer, which then joins or leaves the round robin according to its room.
    #[inline]
    pub(super) fn update(&mut self, id: ConsumerId, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(id) else { return };
        let (had_room, had_asked) = (consumer.room() > 0, consumer.asked);
        change(consumer);
        self.asked = self.asked + u64::from(consumer.asked) - u64::from(had_asked);
        match (had_room, consumer.room() > 0) {
            (false, true) => self.round_robin.join(id, consumer.options.priority),
            (true, false) => self.round_robin.leave(id, consumer.options.priority),
            _ => {}
        }
    }

    /// Moves the next consumer to the back. Gives it, and whether it is the only one at its priority with room.
    #[inline]
    pub(super) fn take_turn(&mut self) -> Option<(ConsumerId, bool)> {
        self.round_robin.take()
    }
}
