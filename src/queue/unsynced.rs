//! A local queue's messages whose records have an [`Extra`], from their append until their sync.
//!
//! Such a message is neither paged out nor delivered meanwhile. A crash could otherwise keep the message, or its
//! delivery, and lose the fact that it was moved or that its key is taken.

use std::collections::VecDeque;

use super::levels::Levels;
use crate::store::{Extra, LogId, Store};

#[derive(Default)]
pub(super) struct UnsyncedMessages {
    /// Each has the serial of an append, and the last such position of one log in it.
    last_positions: VecDeque<(u64, u64)>,
    moves: VecDeque<Move>,
}

struct Move {
    serial: u64,
    from: u64,
    to: u64,
}

impl UnsyncedMessages {
    /// `position` is the last of its log.
    pub(super) fn add(&mut self, position: u64, extra: Extra, levels: &mut Levels, store: &mut Store) {
        levels.log_mut(LogId::of(position)).note_last_unsynced();
        let serial = store.await_messages(levels.queue());
        let mut of_append = self.last_positions.iter_mut().rev().take_while(|(awaited, _)| *awaited == serial);
        match of_append.find(|(_, last)| LogId::of(*last) == LogId::of(position)) {
            Some((_, last)) => *last = position,
            None => self.last_positions.push_back((serial, position)),
        }
        if let Extra::Origin(from) = extra {
            self.moves.push_back(Move { serial, from, to: position });
        }
    }

    pub(super) fn take_report(&mut self, levels: &mut Levels, store: &Store) {
        while let Some((_, last)) = self.last_positions.pop_front_if(|(serial, _)| *serial <= store.unsynced.synced()) {
            levels.log_mut(LogId::of(last)).note_synced(last + 1);
        }
        self.moves.drain(..self.moves.partition_point(|it| it.serial <= store.unsynced.synced()));
    }

    /// Call it before a checkpoint copies the logs. On a full disk, the old journal may have moves that are not known to
    /// be synced. Their originals are still there, so a plain copy would leave each message in two places.
    pub(super) fn checkpoint(&self, levels: &mut Levels, store: &mut Store) {
        let queue = levels.queue();
        for &Move { serial, from, to } in &self.moves {
            let log = levels.log_mut(LogId::of(to));
            if store.precedes_rotation(serial)
                && !store.is_waiting(queue, to)
                && log.next_message(to) == Some(to)
                && let Some(entry) = log.peek(to..to + 1).map(|run| run.first_entry())
            {
                store.record_enqueued_with(queue, to, entry.enqueued_at, entry.message, Extra::Origin(from));
            }
        }
    }
}
