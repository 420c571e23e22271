//! What each queue must hold, and what it may hold after a restart.

use std::{collections::BTreeMap, time::Duration};

use shardmq::internals::model::Timestamp;

use super::message::Number;

/// What `--sync interval` promises.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);

/// By queue id: the messages in the order they come out, and whether each is marked redelivered.
pub type Contents = BTreeMap<u64, Vec<(Number, bool)>>;

#[derive(Default)]
pub struct Model {
    pub queues: BTreeMap<u64, Queue>,
}

#[derive(Default)]
pub struct Queue(BTreeMap<Number, Entry>);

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
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Ready,
    Unacked,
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
    pub fn publish(&mut self, number: Number, is_stored: bool) {
        self.0.insert(
            number,
            Entry { state: State::Ready, promise: Promise::None, is_stored, is_converting: false, redelivered: false },
        );
    }

    pub fn begin_conversion(&mut self) {
        for entry in self.0.values_mut().filter(|entry| !entry.is_stored && entry.state != State::Removed) {
            entry.is_stored = true;
            entry.is_converting = true;
        }
    }

    pub fn end_conversion(&mut self) {
        for entry in self.0.values_mut().filter(|entry| entry.is_converting) {
            entry.is_converting = false;
            if entry.state != State::Removed {
                entry.promise = Promise::OnDisk;
            }
        }
    }

    pub fn ready(&self) -> impl Iterator<Item = Number> {
        self.0.iter().filter(|(_, entry)| entry.state == State::Ready).map(|(number, _)| *number)
    }

    pub fn deliver(&mut self, number: Number, redelivered: bool) {
        assert_eq!(Some(number), self.ready().next(), "the oldest ready message comes first");
        let entry = self.entry(number);
        assert_eq!(redelivered, entry.redelivered, "the redelivered mark of message {number}");
        entry.state = State::Unacked;
    }

    pub fn requeue(&mut self, number: Number, was_seen: bool) {
        let entry = self.entry(number);
        (entry.state, entry.redelivered) = (State::Ready, entry.redelivered || was_seen);
    }

    pub fn remove(&mut self, number: Number) {
        let entry = self.entry(number);
        entry.redelivered |= entry.state == State::Unacked;
        (entry.state, entry.promise) = (State::Removed, Promise::None);
    }

    fn entry(&mut self, number: Number) -> &mut Entry {
        self.0.get_mut(&number).expect("the message was published")
    }

    fn restart(&mut self, id: u64, found: &[(Number, bool)], was_clean: bool) {
        assert!(found.is_sorted_by(|a, b| a.0 < b.0), "queue {id} is out of order: {found:?}");
        let found: BTreeMap<_, _> = found.iter().copied().collect();
        for number in found.keys() {
            assert!(self.0.get(number).is_some_and(|entry| entry.is_stored), "queue {id} has invented {number}");
        }
        self.0.retain(|number, entry| {
            let (is_promised, is_removed) = (entry.promise != Promise::None, entry.state == State::Removed);
            let Some(&redelivered) = found.get(number) else {
                let is_owed = entry.is_stored && is_promised && !entry.is_converting;
                assert!(!is_owed || is_removed, "queue {id} has lost {number}: {entry:?}");
                // Until its removal is promised, a later crash may still bring it back.
                return entry.is_stored && is_removed && !is_promised;
            };
            assert!(!(is_removed && is_promised), "queue {id} has resurrected {number}: {entry:?}");
            let was_delivered = entry.redelivered || entry.state == State::Unacked;
            assert!(redelivered || !was_delivered, "queue {id} has not marked {number} redelivered: {entry:?}");
            assert!(!redelivered || was_delivered || !was_clean, "queue {id} has marked {number} for no reason");
            *entry = Entry {
                state: State::Ready,
                promise: Promise::OnDisk,
                is_stored: true,
                is_converting: false,
                redelivered,
            };
            true
        });
    }
}

impl Model {
    pub fn queue(&mut self, id: u64) -> &mut Queue {
        self.queues.get_mut(&id).expect("the queue was declared")
    }

    pub fn promise(&mut self, claim: &Claim, promise: Promise) {
        let (Claim::Published { queue, number } | Claim::Purged { queue, number }) = claim;
        if let Some(entry) = self.queues.get_mut(queue).map(|queue| queue.entry(*number))
            && (entry.state == State::Removed) == matches!(claim, Claim::Purged { .. })
        {
            entry.promise = promise;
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

    /// Panics unless a restart may find this, and goes on from it.
    pub fn restart(&mut self, found: &Contents, was_clean: bool) {
        self.queues.retain(|id, _| found.contains_key(id));
        found.iter().for_each(|(&id, messages)| self.queue(id).restart(id, messages, was_clean));
    }

    fn change_promises(&mut self, change: impl Fn(Promise) -> Promise) {
        for entry in self.queues.values_mut().flat_map(|queue| queue.0.values_mut()) {
            entry.promise = change(entry.promise);
        }
    }
}
