//! Reads the publishes that are like the one before, which need none of its checks or its routing again.
//!
//! Most publishers send message after message to the same place, with the same few properties that the broker acts on.

use super::direct_reply::PSEUDO_QUEUE;
use crate::{
    amqp::{ContentHeader, Frame, Properties, ShortStr, Table},
    endpoint::{BrokerHeaders, DelayHeaders},
    model::{Body, MessageParts, PACKED_SIZE_MAX},
};

/// A publish that has passed its checks, and that its exchange and routing key alone have routed.
pub(super) struct Template<'a> {
    pub(super) method: Frame<'a>,
    pub(super) message: MessageParts<'a>,
    pub(super) properties: ActedOn<'a>,
    /// `None` means that it asks for no delay, which is quicker to compare.
    pub(super) delays: Option<DelayHeaders>,
    pub(super) frame_max: usize,
}

/// The properties that the checks, the flags and the envelope of a publish depend on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ActedOn<'a> {
    delivery_mode: Option<u8>,
    priority: Option<u8>,
    expiration: Option<ShortStr<'a>>,
    user_id: Option<ShortStr<'a>>,
}

impl<'a> ActedOn<'a> {
    /// Gives `None` for a message that is rewritten by its own properties.
    #[inline(always)]
    pub(super) fn of(properties: &Properties<'a>) -> Option<Self> {
        let Properties { delivery_mode, priority, expiration, user_id, reply_to, .. } = *properties;
        if reply_to.is_some_and(|queue| queue == PSEUDO_QUEUE) {
            return None;
        }
        Some(Self { delivery_mode, priority, expiration, user_id })
    }
}

impl<'a> Template<'a> {
    /// Takes the next publish off `input`, if it is whole, small and like this one.
    #[inline(always)]
    pub(super) fn take_repeat<'input: 'a>(&self, input: &mut &'input [u8]) -> Option<MessageParts<'a>> {
        let mut rest = *input;
        Frame::take(&mut rest, self.frame_max).ok()?.filter(|frame| *frame == self.method)?;
        let (properties, body) = ContentHeader::take_with_body(&mut rest, self.method.channel, self.frame_max)?;
        let message = MessageParts { properties, body: Body::Copied(body), ..self.message };
        if message.size() > PACKED_SIZE_MAX {
            return None;
        }
        let (properties, headers) = BrokerHeaders::find(properties).ok()?;
        let has_plain_headers = headers.is_none() && self.delays.is_none();
        if ActedOn::of(&properties)? != self.properties || !(has_plain_headers || self.has_equivalent_headers(headers))
        {
            return None;
        }
        *input = rest;
        Some(message)
    }

    /// Whether the headers have no extra routing keys, and ask for the same delays as the template.
    #[inline(never)]
    fn has_equivalent_headers(&self, headers: Option<Table<'_>>) -> bool {
        BrokerHeaders::of(headers).is_ok_and(|it| it.copies.is_empty() && it.delays == self.delays.unwrap_or_default())
    }
}
