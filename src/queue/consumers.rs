//! A queue's consumers, and whose turn it is.

use std::collections::VecDeque;

use crate::{
    mail::ConsumerOptions,
    model::{ConsumerAddress, ConsumerId, IdMap},
};

/// The most loan slots that one consumer asks for at a time.
const ASKED_MAX: u32 = 256;

#[derive(Default)]
pub(super) struct Consumers {
    all: IdMap<ConsumerId, Consumer>,
    /// Those that can take a message, next first. A busy consumer is not here, so it costs dispatch nothing.
    turns: VecDeque<ConsumerId>,
    has_exclusive: bool,
    /// The sum of every consumer's `asked`.
    asked: u64,
}

pub(super) struct Consumer {
    pub(super) address: ConsumerAddress,
    pub(super) options: ConsumerOptions,
    pub(super) unacked: u64,
    pub(super) outlet_full: bool,
    /// Loan slots that it has asked its channel for. As many messages are kept for it.
    pub(super) asked: u32,
    /// Its channel had no slot free, and will offer one when it has.
    pub(super) refused_loan: bool,
}

impl Consumer {
    /// How many more messages its own limits allow.
    pub(super) fn room(&self) -> u32 {
        let limit = match self.options.prefetch {
            _ if self.outlet_full || self.refused_loan => return 0,
            0 => u32::MAX,
            prefetch => u64::from(prefetch).saturating_sub(self.unacked) as u32,
        };
        if self.options.needs_loans { limit.min(ASKED_MAX).saturating_sub(self.asked) } else { limit }
    }
}

impl Consumers {
    pub(super) fn count(&self) -> u32 {
        self.all.len() as u32
    }

    pub(super) fn has_exclusive(&self) -> bool {
        self.has_exclusive
    }

    pub(super) fn any_has_room(&self) -> bool {
        !self.turns.is_empty()
    }

    pub(super) fn asked(&self) -> u64 {
        self.asked
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = ConsumerAddress> {
        self.all.values().map(|consumer| consumer.address)
    }

    pub(super) fn add(&mut self, address: ConsumerAddress, options: ConsumerOptions) {
        let consumer = Consumer { address, options, unacked: 0, outlet_full: false, asked: 0, refused_loan: false };
        self.all.insert(address.id, consumer);
        self.turns.push_back(address.id);
        self.has_exclusive = options.exclusive;
    }

    pub(super) fn remove(&mut self, id: ConsumerId) -> bool {
        let Some(consumer) = self.all.remove(&id) else { return false };
        self.turns.retain(|other| *other != id);
        self.asked -= u64::from(consumer.asked);
        self.has_exclusive = false;
        true
    }

    /// Changes a consumer, which joins or leaves the turns as its room says.
    #[inline]
    pub(super) fn update(&mut self, id: ConsumerId, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(&id) else { return };
        let (had_room, had_asked) = (consumer.room() > 0, consumer.asked);
        change(consumer);
        self.asked = self.asked + u64::from(consumer.asked) - u64::from(had_asked);
        match (had_room, consumer.room() > 0) {
            (false, true) => self.turns.push_back(id),
            (true, false) if self.turns.back() == Some(&id) => drop(self.turns.pop_back()),
            (true, false) => self.turns.retain(|other| *other != id),
            _ => {}
        }
    }

    /// Moves the next consumer to the back. Gives it, and whether it is the only one with room.
    #[inline]
    pub(super) fn take_turn(&mut self) -> Option<(ConsumerId, bool)> {
        let id = self.turns.pop_front()?;
        self.turns.push_back(id);
        Some((id, self.turns.len() == 1))
    }
}
