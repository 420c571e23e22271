//! A local queue's messages whose records have an [`Extra`](crate::store::Extra), from their append until their sync.
//!
//! Such a message is neither paged out nor delivered meanwhile. A crash could otherwise keep the message, or its
//! delivery, and lose the fact that it was moved or that its key is taken.

use std::collections::VecDeque;

use super::levels::Levels;
use crate::store::{LogId, Store};

/// Each entry has the serial of an append, and the last such position of one log in it.
#[derive(Default)]
pub(super) struct UnsyncedMessages(VecDeque<(u64, u64)>);

impl UnsyncedMessages {
    /// `position` is the last of its log.
    pub(super) fn add(&mut self, position: u64, levels: &mut Levels, store: &mut Store) {
        levels.log_mut(LogId::of(position)).note_last_unsynced();
        let serial = store.await_messages(levels.queue());
        let mut of_append = self.0.iter_mut().rev().take_while(|(awaited, _)| *awaited == serial);
        match of_append.find(|(_, last)| LogId::of(*last) == LogId::of(position)) {
            Some((_, last)) => *last = position,
            None => self.0.push_back((serial, position)),
        }
    }

    pub(super) fn take_report(&mut self, levels: &mut Levels, store: &Store) {
        while let Some((_, last)) = self.0.pop_front_if(|(serial, _)| *serial <= store.unsynced.synced()) {
            levels.log_mut(LogId::of(last)).note_synced(last + 1);
        }
    }
}
