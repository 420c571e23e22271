//! When to look at each of many things again.

use std::collections::BTreeSet;

use crate::model::Timestamp;

/// Each owner keeps the time of its own entry, and passes it in as `scheduled`.
pub(super) struct Deadlines<Key>(BTreeSet<(Timestamp, Key)>);

impl<Key> Default for Deadlines<Key> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<Key: Copy + Ord> Deadlines<Key> {
    /// Moves an entry only to an earlier time. Most deadlines slip later with every message, and one early look is
    /// cheaper than following them.
    #[inline]
    pub(super) fn schedule(&mut self, key: Key, scheduled: &mut Option<Timestamp>, wanted: Option<Timestamp>) {
        if let Some(wanted) = wanted
            && scheduled.is_none_or(|scheduled| wanted < scheduled)
        {
            self.cancel(key, scheduled.replace(wanted));
            self.0.insert((wanted, key));
        }
    }

    pub(super) fn cancel(&mut self, key: Key, scheduled: Option<Timestamp>) {
        if let Some(scheduled) = scheduled {
            self.0.remove(&(scheduled, key));
        }
    }

    pub(super) fn earliest(&self) -> Option<Timestamp> {
        self.0.first().map(|(time, _)| *time)
    }

    pub(super) fn take_due(&mut self, now: Timestamp) -> Option<Key> {
        self.earliest().filter(|time| *time <= now)?;
        self.0.pop_first().map(|(_, key)| key)
    }
}
