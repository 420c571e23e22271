//! While a backup holds a queue, the queue sends no dead letter and gives an operator nothing to move.
//!
//! A hold is only in memory. A restart or a change of leader ends it, and the backup learns that at the release.

use crate::{
    mail::{Outbox, Reply},
    model::{ChannelAddress, Timestamp},
    queue::{Wanted, getters::Getters},
};

/// Several nodes may be making backups at once.
#[derive(Default)]
pub(super) struct Holds {
    all: Vec<Hold>,
    deferred_moves: Vec<(ChannelAddress, Wanted)>,
}

struct Hold {
    backup: u64,
    until: Timestamp,
    is_intact: bool,
}

impl Holds {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn begin(&mut self, backup: u64, until: Timestamp, is_intact: bool) {
        self.end(backup);
        self.all.push(Hold { backup, until, is_intact });
    }

    /// Returns whether the hold was still there, and intact.
    pub(super) fn end(&mut self, backup: u64) -> bool {
        let index = self.all.iter().position(|hold| hold.backup == backup);
        index.is_some_and(|index| self.all.swap_remove(index).is_intact)
    }

    pub(super) fn break_all(&mut self) {
        for hold in &mut self.all {
            hold.is_intact = false;
        }
    }

    /// Lets the moves go on if no hold is left. Gives when the next hold ends.
    pub(super) fn expire(&mut self, now: Timestamp, getters: &mut Getters) -> Timestamp {
        self.all.retain(|hold| hold.until > now);
        if self.all.is_empty() {
            getters.waiting.extend(self.deferred_moves.drain(..));
        }
        self.all.iter().map(|hold| hold.until).min().unwrap_or(Timestamp::NEVER)
    }

    pub(super) fn defer_move(&mut self, from: ChannelAddress, wanted: Wanted) {
        self.deferred_moves.push((from, wanted));
    }

    pub(super) fn dismiss_moves(&mut self, outbox: &mut Outbox) {
        for (from, _) in self.deferred_moves.drain(..) {
            outbox.reply(from, Reply::Gone);
        }
    }
}
