//! Direct reply-to. A reply goes to no slot, but to the one channel that published the request.

use std::collections::{BTreeMap, BTreeSet};

use super::{ChannelId, Model};
use crate::message::{Content, Number, Route};

#[derive(Default)]
pub struct Replies {
    /// As the receivers of their requests have seen them.
    addresses: BTreeMap<ChannelId, String>,
    confirmed: BTreeMap<Number, ChannelId>,
    delivered: BTreeSet<Number>,
}

impl Model {
    /// The channels that can be replied to, or once could.
    pub fn requesters(&self) -> impl DoubleEndedIterator<Item = ChannelId> {
        self.replies.addresses.keys().copied()
    }

    pub fn reply_address(&self, route: Route) -> &str {
        if let Route::ReplyTo(channel) = route { &self.replies.addresses[&channel] } else { "" }
    }

    pub(super) fn note_reply_address(&mut self, content: &Content<'_>) {
        if let Some(address) = content.properties.reply_to {
            self.replies.addresses.insert(self.messages[content.number()].publisher, address.to_string());
        }
    }

    pub(super) fn owe_reply(&mut self, number: Number) {
        if let Route::ReplyTo(channel) = self.messages[number].message.route {
            self.replies.confirmed.insert(number, channel);
        }
    }

    pub fn deliver_reply(&mut self, to: ChannelId, content: &Content<'_>) {
        let message = self.identify(content);
        require!(matches!(message.route, Route::ReplyTo(it) if it == to), Invented, "channel {to} got {message:?}");
        require!(self.replies.delivered.insert(message.number), Duplicated, "{message:?} came twice");
        self.coverage.count("direct reply");
    }

    /// For a channel that is still open when the broker is at rest.
    pub fn check_replies_came(&self, to: ChannelId) {
        for (number, _) in self.replies.confirmed.iter().filter(|(_, channel)| **channel == to) {
            require!(self.replies.delivered.contains(number), Lost, "reply {number} never reached channel {to}");
        }
    }
}
