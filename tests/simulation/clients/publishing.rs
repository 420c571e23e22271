//! A channel's publishes, each of which must be confirmed exactly once.

use std::{collections::BTreeMap, time::Duration};

use shardmq::internals::amqp::{TableBuf, Value};

use super::{Channel, Mode, Wire};
use crate::{
    message::{Message, Number, Route},
    model::{Extension, Model},
    topology::DEAD,
};

#[derive(Default)]
pub(super) struct Publishing {
    count: u64,
    /// By the tag that will confirm it.
    unconfirmed: BTreeMap<u64, Number>,
    /// These await their confirms too.
    extensions: BTreeMap<u64, Extension>,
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

    /// Does nothing unless the delivery has an ack time-out, and no other extension of it awaits a confirm.
    pub fn extend(&mut self, tag: u64, timeout: Duration, wire: &mut Wire<'_>) {
        let is_free = |serial| self.publishing.extensions.values().all(|extension| extension.serial != serial);
        let Some(delivery) = self.extendable(tag).filter(|delivery| is_free(delivery.serial)) else { return };
        trace!("  channel {} > extend {tag} by {timeout:?}", self.id);
        let headers = TableBuf::default().with("delivery-tag", Value::I64(tag as i64));
        let headers = headers.with("timeout", Value::I64(timeout.as_millis() as i64));
        let empty = Message::persistent(0, Route::To(DEAD), 0);
        empty.encode_for("", "amq.shardmq.extend", Some(headers), self.number, wire.bytes);
        let extension = wire.model.begin_extension(&delivery, timeout);
        self.publishing.count += 1;
        if self.mode == Mode::Confirms {
            self.publishing.extensions.insert(self.publishing.count, extension);
        }
    }

    pub(super) fn take_confirm(&mut self, tag: u64, multiple: bool, is_ack: bool, model: &mut Model) {
        let Publishing { unconfirmed, extensions, .. } = &mut self.publishing;
        let is_awaited = unconfirmed.contains_key(&tag) || extensions.contains_key(&tag);
        require!(is_awaited, Confirm, "channel {} awaits no confirm of tag {tag}", self.id);
        let tags = if multiple { 0 } else { tag }..=tag;
        for (_, extension) in extensions.extract_if(tags.clone(), |_, _| true) {
            model.end_extension(extension, is_ack);
        }
        for (_, number) in unconfirmed.extract_if(tags, |_, _| true) {
            if is_ack { model.confirmed(number) } else { model.refused(number) }
        }
    }

    pub(super) fn check_all_is_confirmed(&self) {
        let unconfirmed = &self.publishing.unconfirmed;
        require!(unconfirmed.is_empty(), Stuck, "channel {} gets no confirm of {unconfirmed:?}", self.id);
        require!(self.publishing.extensions.is_empty(), Stuck, "channel {} gets no confirm of an extension", self.id);
    }

    pub(super) fn note_orderly_close(&self, model: &mut Model) {
        self.check_all_is_confirmed();
        if self.mode == Mode::Plain {
            self.publishing.unassured.iter().for_each(|number| model.taken_in(*number));
        }
    }
}
