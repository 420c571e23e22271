//! Settles the messages that a purge drops. Unacknowledged ones stay.

use std::ops::Range;

use super::{Context, dead_letters::DeadLetters, delays::Delays, messages::Messages};
use crate::store::Operation;

pub(super) struct Purge<'a> {
    pub(super) messages: &'a mut Messages,
    pub(super) delays: Option<&'a mut Delays>,
    /// This is `None` unless the unsent dead letters go too.
    pub(super) dead_letters: Option<&'a mut DeadLetters>,
}

impl Purge<'_> {
    /// Drops the ready messages, the retries and the delayed messages.
    pub(super) fn run(self, context: &mut Context<'_>) {
        let Self { messages, delays, dead_letters } = self;
        let is_releasing = delays.as_ref().is_some_and(|delays| delays.has_moves_in_flight());
        let mut dropped = Vec::new();
        for index in 0..messages.levels.all().len() {
            let id = messages.levels.all()[index].log().id();
            let proposed = if is_releasing { messages.proposed_in(id) } else { 0 };
            let level = &mut messages.levels.all_mut()[index];
            dropped.extend(level.take_all(proposed));
            dropped.extend(level.retries.iter_mut().flat_map(|retries| retries.take_all()));
        }
        if let Some(dead_letters) = dead_letters {
            dropped.extend(dead_letters.take_unsent());
        }
        settle(dropped, messages, context);
        if let Some(delays) = delays {
            delays.purge(messages, context);
        }
    }
}

pub(super) fn drop_parked(messages: &mut Messages, context: &mut Context<'_>) {
    let mut originals = messages.needed_originals();
    let parked: Vec<_> = messages.levels.all_mut().iter_mut().flat_map(|level| level.parked.take_all()).collect();
    settle(parked, messages, context);
    // A crash would bring back the delayed originals of the purged messages that are not synced yet.
    for positions in messages.needed_originals() {
        originals.remove(positions);
    }
    settle(originals, messages, context);
}

fn settle(ranges: impl IntoIterator<Item = Range<u64>>, messages: &mut Messages, context: &mut Context<'_>) {
    for positions in ranges {
        messages.commit(Operation::Settle(positions), context);
    }
}
