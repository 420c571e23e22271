//! A local queue's messages whose records have an [`Extra`], from their append until their sync.
//!
//! Such a message is neither paged out nor delivered meanwhile. A crash could otherwise keep the message, or its
//! delivery, and lose the fact that it was moved or that its key is taken.

use std::{collections::VecDeque, ops::Range};

use rangemap::RangeSet;

use super::levels::Levels;
use crate::store::{Extra, LogId, Store};

#[derive(Default)]
pub(super) struct UnsyncedMessages {
    /// Each has the serial of an append, and the positions of one log from its first such message to its last.
    positions: VecDeque<(u64, Range<u64>)>,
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
        let mut of_append = self.positions.iter_mut().rev().take_while(|(awaited, _)| *awaited == serial);
        match of_append.find(|(_, positions)| LogId::of(positions.start) == LogId::of(position)) {
            Some((_, positions)) => positions.end = position + 1,
            None => self.positions.push_back((serial, position..position + 1)),
        }
        if let Extra::Origin(from) = extra {
            self.moves.push_back(Move { serial, from, to: position });
        }
    }

    pub(super) fn take_report(&mut self, levels: &mut Levels, store: &Store) {
        while let Some((_, positions)) = self.positions.pop_front_if(|(serial, _)| *serial <= store.unsynced.synced()) {
            levels.log_mut(LogId::of(positions.start)).note_synced(positions.end);
        }
        self.moves.drain(..self.moves.partition_point(|it| it.serial <= store.unsynced.synced()));
    }

    /// Call it after the logs have noted a rotation. The messages of the next append go to the new journal, and copies
    /// of them would lack their extras.
    pub(super) fn note_rotation(&self, levels: &mut Levels, store: &Store) {
        for (_, positions) in self.positions.iter().filter(|(serial, _)| !store.precedes_rotation(*serial)) {
            levels.log_mut(LogId::of(positions.start)).note_rotation_before(positions.start);
        }
    }

    /// Gives the originals that a crash would need, as the log of a priority has their messages only in unsynced copies.
    pub(super) fn needed_originals(&self, levels: &mut Levels) -> RangeSet<u64> {
        let (mut needed, mut originals) = (RangeSet::new(), RangeSet::new());
        for &Move { from, to, .. } in self.moves.iter().rev() {
            let log = levels.log_mut(LogId::of(to));
            // A copy that has been moved again counts only through its own copy.
            let is_live = !log.id().is_internal() && log.next_message(to) == Some(to) && !originals.contains(&to);
            if is_live || needed.contains(&to) {
                needed.insert(from..from + 1);
            }
            originals.insert(from..from + 1);
        }
        needed
    }

    /// Call it before a checkpoint copies the logs. On a full disk, the old journal may have moves that are not known to
    /// be synced. Their originals are still there, so a plain copy would leave each message in two places.
    pub(super) fn checkpoint(&self, levels: &mut Levels, store: &mut Store) {
        let queue = levels.queue();
        for &Move { serial, from, to } in &self.moves {
            let log = levels.log_mut(LogId::of(to));
            if !store.precedes_rotation(serial) || store.is_waiting(queue, to) {
                continue;
            }
            if log.next_message(to) != Some(to) {
                // The copy has been settled, so the original must not outlast the old journal.
                store.record_settled(queue, from..from + 1);
            } else if let Some(entry) = log.peek(to..to + 1).map(|run| run.first_entry()) {
                store.record_enqueued_with(queue, to, entry.enqueued_at, entry.message, Extra::Origin(from));
            }
        }
    }
}
