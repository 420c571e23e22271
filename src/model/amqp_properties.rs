//! Reads and rewrites the AMQP 0-9-1 properties of a message, so that queues need not know their format.

use std::borrow::Cow;

use super::{EnvelopeBuf, Flags, Message, MessageCow, MessageParts, MessageView, Name};
use crate::amqp::{Properties, Value};

impl EnvelopeBuf {
    #[inline(always)]
    pub fn of_amqp(properties: &Properties<'_>) -> Self {
        Self::new(properties.priority, properties.time_to_live())
    }
}

impl<'a> MessageView<'a> {
    /// Decodes the properties, which were checked when the message was published.
    pub fn properties(self) -> Properties<'a> {
        Properties::decode(self.parts().properties).unwrap_or_default()
    }

    /// An empty id counts as none.
    pub fn id(self) -> Option<&'a [u8]> {
        let id = Properties::decode(self.parts().properties).ok()?.message_id?;
        (!id.is_empty()).then(|| id.as_bytes())
    }

    /// Gives a header's value as a key, which is the same for the number 7 of any width and the text `7`. A void or
    /// empty value counts as none.
    pub fn header_as_key(self, name: &Name) -> Option<Cow<'a, [u8]>> {
        match Properties::decode(self.parts().properties).ok()?.headers?.get(name.as_bytes())? {
            Value::Void | Value::Text([]) | Value::Bytes([]) => None,
            Value::Text(bytes) | Value::Bytes(bytes) => Some(Cow::Borrowed(bytes)),
            other => Some(Cow::Owned(other.to_string().into_bytes())),
        }
    }
}

/// Formats 1 to 4 have no envelope, so one is made from the properties when such a message is read.
#[inline]
pub(super) fn envelope_of_older_format(properties: &[u8]) -> EnvelopeBuf {
    // The properties start with a bit for each that is present.
    const PRIORITY_OR_EXPIRATION: u16 = 1 << 11 | 1 << 8;
    if properties.first_chunk().is_none_or(|bits| u16::from_be_bytes(*bits) & PRIORITY_OR_EXPIRATION == 0) {
        return EnvelopeBuf::default();
    }
    EnvelopeBuf::of_amqp(&Properties::decode(properties).unwrap_or_default())
}

/// Gives the message as a consumer sees it after `returns` failed deliveries. Nearly always it is unchanged.
#[inline]
pub fn for_consumer(message: MessageView<'_>, returns: u32) -> MessageCow<'_> {
    if returns == 0 && !message.flags().contains(Flags::BLIND_COPIES) {
        MessageCow::Borrowed(message)
    } else {
        MessageCow::Owned(rewrite_headers(message, returns))
    }
}

#[cold]
fn rewrite_headers(message: MessageView<'_>, returns: u32) -> Message {
    let properties = message.properties();
    let is_dropped = |name: &[u8]| name == b"BCC" || (returns > 0 && name == b"x-delivery-count");
    let mut headers = properties.headers.unwrap_or_default().without(is_dropped);
    if returns > 0 {
        headers = headers.with("x-delivery-count", Value::I64(returns.into()));
    }
    let properties = &Properties { headers: Some(headers.as_table()), ..properties }.to_bytes();
    Message::new(&MessageParts { properties, ..message.parts() })
}
