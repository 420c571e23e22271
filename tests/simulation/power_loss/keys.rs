//! The de-duplication keys that a queue must know, and those that it may know.

use std::{collections::BTreeSet, time::Duration};

use shardmq::internals::model::Timestamp;

use super::{message::Number, model::Promise};

pub const WINDOW: Duration = Duration::from_secs(3);

/// This is the number of the first message that had it.
pub type Key = Number;

/// The oldest comes first.
#[derive(Default)]
pub struct Keys(Vec<Original>);

/// A message that a queue has taken with its key.
#[derive(Debug)]
struct Original {
    key: Key,
    number: Number,
    at: Timestamp,
    is_stored: bool,
    /// It is transient, and a conversion is storing it. Until then a persistent message is no duplicate of it.
    is_converting: bool,
    promise: Promise,
}

impl Original {
    fn must_be_known(&self, now: Timestamp) -> bool {
        now < self.at + WINDOW
    }

    fn may_be_known(&self, now: Timestamp) -> bool {
        now <= self.at + 2 * WINDOW
    }
}

impl Keys {
    pub fn all(&self) -> BTreeSet<Key> {
        self.0.iter().map(|original| original.key).collect()
    }

    pub fn take(&mut self, key: Key, number: Number, is_stored: bool, now: Timestamp) {
        let earlier = self.original_of(key, is_stored).filter(|it| it.must_be_known(now) && !it.is_converting);
        assert!(earlier.is_none(), "message {number} is stored at {now:?}, and so was {earlier:?}");
        self.0.push(Original { key, number, at: now, is_stored, is_converting: false, promise: Promise::None });
    }

    /// Gives the message that the duplicate's confirm speaks for, if that is stored.
    pub fn drop_duplicate(&self, key: Key, is_stored: bool, now: Timestamp) -> Option<Number> {
        let original = self.original_of(key, is_stored).filter(|original| original.may_be_known(now));
        let original = original.unwrap_or_else(|| panic!("key {key} is a duplicate at {now:?} without an original"));
        original.is_stored.then_some(original.number)
    }

    /// A message that would be stored is no duplicate of one that is not.
    fn original_of(&self, key: Key, is_stored: bool) -> Option<&Original> {
        self.0.iter().rfind(|original| original.key == key && (original.is_stored || !is_stored))
    }

    pub fn begin_conversion(&mut self) {
        for original in self.0.iter_mut().filter(|original| !original.is_stored) {
            original.is_stored = true;
            original.is_converting = true;
        }
    }

    pub fn end_conversion(&mut self) {
        for original in self.0.iter_mut().filter(|original| original.is_converting) {
            original.is_converting = false;
            original.promise = Promise::OnDisk;
        }
    }

    pub fn promise(&mut self, number: Number, promise: Promise) {
        if let Some(original) = self.0.iter_mut().rfind(|it| it.number == number && it.promise != Promise::OnDisk) {
            original.promise = promise;
        }
    }

    pub fn promises(&mut self) -> impl Iterator<Item = &mut Promise> {
        self.0.iter_mut().map(|original| &mut original.promise)
    }

    /// Panics unless a restart may find the `known` keys. A message that `was_found` needs its key, and a key needs its
    /// message unless that `was_removed`.
    pub fn restart(
        &mut self,
        known: &BTreeSet<Key>,
        was_found: impl Fn(Number) -> bool,
        was_removed: impl Fn(Number) -> bool,
        now: Timestamp,
    ) {
        self.0.retain_mut(|original| {
            let is_owed = was_found(original.number) || original.promise != Promise::None;
            let is_needed = original.is_stored && !original.is_converting && is_owed && original.must_be_known(now);
            assert!(known.contains(&original.key) || !is_needed, "the key of {original:?} is lost at {now:?}");
            original.promise = Promise::OnDisk;
            original.is_converting = false;
            let has_message = was_found(original.number) || was_removed(original.number);
            known.contains(&original.key) && original.is_stored && original.may_be_known(now) && has_message
        });
        assert_eq!(*known, self.all(), "a key has outlived its time, or has survived without its message");
    }
}
