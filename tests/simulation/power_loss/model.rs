//! What each queue must hold, and what it may hold after a restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use shardmq::internals::{
    mail::MessageId,
    model::{Delay, Timestamp},
};

use super::{
    keys::{Key, Keys},
    message::Number,
};

/// What `--sync interval` promises.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);
pub const RETRY_WAIT: Duration = Duration::from_secs(4);

/// By queue id: the messages in the order they come out, and whether each is marked redelivered.
pub type Contents = BTreeMap<u64, Vec<(Number, bool)>>;
/// By queue id.
pub type KnownKeys = BTreeMap<u64, BTreeSet<Key>>;

#[derive(Default)]
pub struct Model {
    pub queues: BTreeMap<u64, Queue>,
}

pub struct Queue {
    pub retries: bool,
    /// `None` means that it does not de-duplicate.
    pub keys: Option<Keys>,
    /// The operator has seen these. Their messages may have left since.
    pub known_ids: Vec<KnownId>,
    entries: BTreeMap<Number, Entry>,
}

#[derive(Clone, Copy)]
pub struct KnownId {
    pub number: Number,
    pub id: MessageId,
    pub has_outlived_a_run: bool,
}

#[derive(Debug)]
struct Entry {
    state: State,
    /// How safely the broker has said that it is there or, once removed, that it is not.
    promise: Promise,
    /// It is persistent, and its queue durable.
    is_stored: bool,
    /// It is transient, and a conversion is storing it. Any end of the run may lose it until then.
    is_converting: bool,
    redelivered: bool,
    /// It has been handed to a client, so a crash must leave it marked. A move that fails may mark it too.
    was_seen: bool,
    turn: Turn,
    /// The queue must not deliver it earlier.
    due: Timestamp,
}

/// Among which messages it keeps its order.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Turn {
    /// It comes after the earlier ones that were not delayed either.
    Undelayed,
    /// It comes after the delayed ones that are due earlier, or at the same time and were published earlier.
    Delayed,
    /// Its time had come when it was published, so it comes after those too. None has to wait for it.
    Overdue,
    Retried,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    /// This includes the delayed ones.
    Ready,
    Unacked,
    /// An operator has taken it by its id.
    Moving,
    Removed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Promise {
    None,
    InPageCache { since: Timestamp },
    OnDisk,
}

/// What a receipt or a purge's answer speaks for.
pub enum Claim {
    Published { queue: u64, number: Number },
    Purged { queue: u64, number: Number },
}

impl Queue {
    pub fn new(retries: bool, deduplicates: bool) -> Self {
        Self { retries, keys: deduplicates.then(Keys::default), known_ids: Vec::new(), entries: BTreeMap::new() }
    }

    pub fn publish(&mut self, number: Number, is_stored: bool, delay: Option<Delay>, now: Timestamp) {
        let (turn, due) = match delay {
            // The clock is rounded down, so the whole time has passed only a millisecond later.
            Some(Delay::For(time)) => (Turn::Delayed, now + time + Duration::from_millis(1)),
            Some(Delay::Until(due)) => (if due > now { Turn::Delayed } else { Turn::Overdue }, due),
            Some(Delay::Invalid) | None => (Turn::Undelayed, Timestamp::default()),
        };
        trace!("message {number} is {turn:?} until {due:?}, and is stored: {is_stored}");
        let (state, promise) = (State::Ready, Promise::None);
        let entry =
            Entry { state, promise, is_stored, is_converting: false, redelivered: false, was_seen: false, turn, due };
        self.entries.insert(number, entry);
    }

    pub fn begin_conversion(&mut self) {
        self.keys.iter_mut().for_each(Keys::begin_conversion);
        for entry in self.entries.values_mut().filter(|entry| !entry.is_stored && entry.state != State::Removed) {
            entry.is_stored = true;
            entry.is_converting = true;
        }
    }

    pub fn end_conversion(&mut self) {
        self.keys.iter_mut().for_each(Keys::end_conversion);
        for entry in self.entries.values_mut().filter(|entry| entry.is_converting) {
            entry.is_converting = false;
            if entry.state != State::Removed {
                entry.promise = Promise::OnDisk;
            }
        }
    }

    pub fn ready(&self) -> impl Iterator<Item = Number> {
        self.entries.iter().filter(|(_, entry)| entry.state == State::Ready).map(|(number, _)| *number)
    }

    pub fn first_undelayed(&self) -> Option<Number> {
        self.ready_in(Turn::Undelayed).next().map(|(_, number)| number)
    }

    pub fn undelayed_count(&self) -> usize {
        self.ready_in(Turn::Undelayed).count()
    }

    fn ready_in(&self, turn: Turn) -> impl Iterator<Item = (Timestamp, Number)> {
        let ready = self.entries.iter().filter(move |(_, entry)| entry.state == State::Ready && entry.turn == turn);
        ready.map(|(number, entry)| (entry.due, *number))
    }

    /// Returns whether it had been delayed.
    pub fn deliver(&mut self, number: Number, redelivered: bool, now: Timestamp) -> bool {
        let Entry { state, turn, due, .. } = *self.entry(number);
        assert_eq!(state, State::Ready, "message {number} is there twice");
        assert!(due <= now, "message {number} has come at {now:?}, and is due at {due:?}");
        match turn {
            Turn::Undelayed => assert_eq!(Some(number), self.first_undelayed(), "the oldest ready message comes first"),
            Turn::Delayed | Turn::Overdue => {
                let earlier = self.ready_in(Turn::Delayed).find(|other| *other < (due, number));
                assert_eq!(earlier, None, "message {number}, due at {due:?}, has passed another");
            }
            Turn::Retried => {}
        }
        let entry = self.entry(number);
        assert_eq!(redelivered, entry.redelivered, "the redelivered mark of message {number}");
        entry.state = State::Unacked;
        turn == Turn::Delayed
    }

    /// Hands the message to an operator, wherever it is. Returns whether it is marked redelivered.
    pub fn take(&mut self, number: Number, now: Timestamp) -> bool {
        let entry = self.entry(number);
        assert!(entry.state == State::Ready && entry.due <= now, "message {number} is not ready: {entry:?}");
        entry.state = State::Moving;
        entry.redelivered
    }

    /// A delayed or retried message may change its position, and with it its id.
    pub fn keeps_id(&self, number: Number) -> bool {
        self.entries.get(&number).is_some_and(|entry| entry.state != State::Removed && entry.turn == Turn::Undelayed)
    }

    pub fn requeue(&mut self, number: Number, was_seen: bool, now: Timestamp) {
        let (retries, entry) = (self.retries, self.entry(number));
        entry.was_seen |= was_seen && entry.state == State::Unacked;
        if retries && was_seen {
            (entry.turn, entry.due) = (Turn::Retried, now + RETRY_WAIT);
        }
        (entry.state, entry.redelivered) = (State::Ready, entry.redelivered || was_seen);
    }

    pub fn remove(&mut self, number: Number) {
        let entry = self.entry(number);
        entry.was_seen |= entry.state == State::Unacked;
        entry.redelivered |= entry.was_seen;
        (entry.state, entry.promise) = (State::Removed, Promise::None);
    }

    fn entry(&mut self, number: Number) -> &mut Entry {
        self.entries.get_mut(&number).expect("the message was published")
    }

    fn restart(
        &mut self,
        id: u64,
        in_order: &[(Number, bool)],
        known: &BTreeSet<Key>,
        was_clean: bool,
        now: Timestamp,
    ) {
        let mut found = BTreeMap::new();
        for &(number, redelivered) in in_order {
            assert!(self.entries.get(&number).is_some_and(|entry| entry.is_stored), "queue {id} has invented {number}");
            assert!(found.insert(number, redelivered).is_none(), "queue {id} has message {number} twice");
        }
        for turn in [Turn::Undelayed, Turn::Delayed] {
            let numbers = in_order.iter().map(|(number, _)| *number).filter(|it| self.entries[it].turn == turn);
            let places = Vec::from_iter(numbers.map(|number| (self.entries[&number].due, number)));
            let swapped = places.windows(2).find(|pair| pair[0] > pair[1]);
            assert_eq!(swapped, None, "queue {id} is out of order");
        }
        if let Some(keys) = &mut self.keys {
            let was_removed = |number| self.entries.get(&number).is_none_or(|entry| entry.state == State::Removed);
            keys.restart(known, |number| found.contains_key(&number), was_removed, now);
        }
        self.entries.retain(|number, entry| {
            let (is_promised, is_removed) = (entry.promise != Promise::None, entry.state == State::Removed);
            let Some(&redelivered) = found.get(number) else {
                let is_owed = entry.is_stored && is_promised && !entry.is_converting;
                assert!(!is_owed || is_removed, "queue {id} has lost {number}: {entry:?}");
                // Until its removal is promised, a later crash may still bring it back.
                return entry.is_stored && is_removed && !is_promised;
            };
            assert!(!(is_removed && is_promised), "queue {id} has resurrected {number}: {entry:?}");
            let was_delivered = entry.was_seen || entry.state == State::Unacked;
            let may_be_marked = was_delivered || entry.redelivered || entry.state == State::Moving;
            assert!(redelivered || !was_delivered, "queue {id} has not marked {number} redelivered: {entry:?}");
            assert!(!redelivered || may_be_marked || !was_clean, "queue {id} has marked {number} for no reason");
            // Nothing confirms a requeue, so a crash may undo its wait.
            let due = if entry.turn == Turn::Retried && !was_clean { Timestamp::default() } else { entry.due };
            let (state, promise) = (State::Ready, Promise::OnDisk);
            let (was_seen, turn) = (redelivered, entry.turn);
            *entry = Entry { state, promise, is_stored: true, is_converting: false, redelivered, was_seen, turn, due };
            true
        });
        self.known_ids.iter_mut().for_each(|known| known.has_outlived_a_run = true);
    }
}

impl Model {
    pub fn queue(&mut self, id: u64) -> &mut Queue {
        self.queues.get_mut(&id).expect("the queue was declared")
    }

    pub fn promise(&mut self, claim: &Claim, promise: Promise) {
        let (Claim::Published { queue, number } | Claim::Purged { queue, number }) = claim;
        let (Some(queue), is_purge) = (self.queues.get_mut(queue), matches!(claim, Claim::Purged { .. })) else {
            return;
        };
        // A duplicate's confirm may speak for a message that is long gone, or that is safe already.
        if let Some(entry) = queue.entries.get_mut(number)
            && (entry.state == State::Removed) == is_purge
            && entry.promise != Promise::OnDisk
        {
            entry.promise = promise;
        }
        if let Some(keys) = queue.keys.as_mut().filter(|_| !is_purge) {
            keys.promise(*number, promise);
        }
    }

    /// The journals have done all that was due by `now`.
    pub fn pass_time(&mut self, now: Timestamp) {
        self.change_promises(|promise| match promise {
            Promise::InPageCache { since } if since + SYNC_INTERVAL <= now => Promise::OnDisk,
            other => other,
        });
    }

    pub fn lose_page_cache(&mut self) {
        self.change_promises(|promise| if promise == Promise::OnDisk { promise } else { Promise::None });
    }

    pub fn stop_cleanly(&mut self) {
        self.change_promises(|_| Promise::OnDisk);
    }

    /// Gives the keys that the queues have taken, and may still know.
    pub fn keys(&self) -> KnownKeys {
        self.queues.iter().filter_map(|(id, queue)| Some((*id, queue.keys.as_ref()?.all()))).collect()
    }

    /// Panics unless a restart may find this, and goes on from it.
    pub fn restart(&mut self, found: &Contents, known: &KnownKeys, was_clean: bool, now: Timestamp) {
        self.queues.retain(|id, _| found.contains_key(id));
        for (&id, messages) in found {
            self.queue(id).restart(id, messages, known.get(&id).unwrap_or(&BTreeSet::new()), was_clean, now);
        }
    }

    fn change_promises(&mut self, change: impl Fn(Promise) -> Promise) {
        for Queue { entries, keys, .. } in self.queues.values_mut() {
            let of_messages = entries.values_mut().map(|entry| &mut entry.promise);
            for promise in of_messages.chain(keys.iter_mut().flat_map(Keys::promises)) {
                *promise = change(*promise);
            }
        }
    }
}
