//! Receipts and replies that wait for the disk.

use std::collections::VecDeque;

use crate::{
    mail::{Event, Outbox},
    model::ChannelAddress,
    store::Store,
};

#[derive(Default)]
pub(super) struct Waiting {
    /// By the serial of the append that each waits for.
    for_journal: VecDeque<(u64, ChannelAddress, Event)>,
    /// A receipt returns its publisher's credit, so withholding it is what slows the publisher down.
    for_memory: Vec<(ChannelAddress, Event)>,
}

impl Waiting {
    pub(super) fn add(&mut self, to: ChannelAddress, event: Event, is_stored: bool, store: &mut Store) {
        match is_stored {
            true => self.for_journal.push_back((store.await_confirm(), to, event)),
            false => self.for_memory.push((to, event)),
        }
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        while let Some((_, to, event)) = self.for_journal.pop_front_if(|(awaited, ..)| *awaited <= serial) {
            self.for_memory.push((to, event));
        }
    }

    pub(super) fn release(&mut self, outbox: &mut Outbox) {
        self.for_memory.drain(..).for_each(|(to, event)| outbox.event(to, event));
    }
}
