//! A channel's publishes, each of which must be confirmed exactly once.

use std::collections::BTreeMap;

use super::{Channel, Mode, Wire};
use crate::{
    message::{Message, Number},
    model::Model,
};

#[derive(Default)]
pub(super) struct Publishing {
    count: u64,
    /// By the tag that will confirm it.
    unconfirmed: BTreeMap<u64, Number>,
    /// Those that only a commit, or else the channel's close, will answer for.
    pub(super) unassured: Vec<Number>,
}

impl Channel {
    pub fn publish(&mut self, message: Message, wire: &mut Wire<'_>) {
        trace!("  channel {} > {message:?}", self.id);
        message.encode(self.number, wire.model.reply_address(message.route), wire.bytes);
        wire.model.publish(message, self.id, self.mode == Mode::Transactions);
        self.publishing.count += 1;
        match self.mode {
            Mode::Confirms => drop(self.publishing.unconfirmed.insert(self.publishing.count, message.number)),
            Mode::Plain | Mode::Transactions => self.publishing.unassured.push(message.number),
        }
    }

    pub(super) fn take_confirm(&mut self, tag: u64, multiple: bool, is_ack: bool, model: &mut Model) {
        let unconfirmed = &mut self.publishing.unconfirmed;
        require!(unconfirmed.contains_key(&tag), Confirm, "channel {} awaits no confirm of tag {tag}", self.id);
        for (_, number) in unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            if is_ack { model.confirmed(number) } else { model.refused(number) }
        }
    }

    pub(super) fn check_all_is_confirmed(&self) {
        let unconfirmed = &self.publishing.unconfirmed;
        require!(unconfirmed.is_empty(), Stuck, "channel {} gets no confirm of {unconfirmed:?}", self.id);
    }

    pub(super) fn note_orderly_close(&self, model: &mut Model) {
        self.check_all_is_confirmed();
        if self.mode == Mode::Plain {
            self.publishing.unassured.iter().for_each(|number| model.taken_in(*number));
        }
    }
}
