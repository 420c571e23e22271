//! The fields of a message that queues decide by, in a form that belongs to no protocol.
//!
//! The protocol fills them in when a message is published. They are then part of the message's bytes, so they reach
//! mail, records, segments and Raft operations without any further code. Most messages have none, and pay nothing.
//!
//! Each field is a tag (u8), a size (u8) and a value. A reader keeps the fields that it does not know. A new field
//! needs only a new tag, and a feature level if older nodes must not ignore it.

use std::{iter, time::Duration};

use smallvec::SmallVec;

/// The value is a u8. A message without this field has priority 0.
const PRIORITY: u8 = 1;
/// The value is a little-endian u64, in milliseconds.
const TIME_TO_LIVE: u8 = 2;

/// The encoded fields, borrowed. They take at most 255 bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Envelope<'a>(pub(super) &'a [u8]);

/// An envelope that is being filled in.
#[derive(Default)]
pub struct EnvelopeBuf(SmallVec<[u8; 16]>);

impl<'a> Envelope<'a> {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn priority(self) -> u8 {
        self.field(PRIORITY).map_or(0, u8::from_le_bytes)
    }

    pub fn time_to_live(self) -> Option<Duration> {
        self.field(TIME_TO_LIVE).map(u64::from_le_bytes).map(Duration::from_millis)
    }

    /// A dead letter keeps every field but this one, or it would expire again in its next queue.
    pub fn without_time_to_live(self) -> EnvelopeBuf {
        let mut kept = EnvelopeBuf::default();
        for (tag, value) in self.fields().filter(|(tag, _)| *tag != TIME_TO_LIVE) {
            kept.add(tag, value);
        }
        kept
    }

    #[inline]
    fn field<const SIZE: usize>(self, wanted: u8) -> Option<[u8; SIZE]> {
        let (_, value) = self.fields().find(|(tag, _)| *tag == wanted)?;
        value.try_into().ok()
    }

    #[inline]
    fn fields(self) -> impl Iterator<Item = (u8, &'a [u8])> {
        let mut unread = self.0;
        iter::from_fn(move || {
            let (&[tag, size], rest) = unread.split_first_chunk()?;
            let (value, rest) = rest.split_at_checked(size.into())?;
            unread = rest;
            Some((tag, value))
        })
    }
}

impl EnvelopeBuf {
    #[inline(always)]
    pub fn new(priority: Option<u8>, time_to_live_ms: Option<u64>) -> Self {
        let mut envelope = Self::default();
        // Even 0 is written, or the message would pass for one of an older format each time that it is read.
        if let Some(priority) = priority {
            envelope.add(PRIORITY, &[priority]);
        }
        if let Some(milliseconds) = time_to_live_ms {
            envelope.add(TIME_TO_LIVE, &milliseconds.to_le_bytes());
        }
        envelope
    }

    #[inline(always)]
    pub fn as_envelope(&self) -> Envelope<'_> {
        Envelope(&self.0)
    }

    fn add(&mut self, tag: u8, value: &[u8]) {
        self.0.extend_from_slice(&[tag, value.len() as u8]);
        self.0.extend_from_slice(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        amqp::{Properties, ShortStr},
        model::{Body, Flags, Message, MessageParts},
    };

    fn message(envelope: Envelope<'_>, properties: Properties<'_>) -> Message {
        Message::new(&MessageParts {
            exchange: ShortStr::truncated("exchange"),
            routing_key: ShortStr::truncated("key"),
            envelope,
            properties: &properties.to_bytes(),
            body: Body::Copied(b"body"),
            flags: Flags::empty(),
        })
    }

    fn sent_to_a_peer(message: &Message) -> Message {
        postcard::from_bytes(&postcard::to_stdvec(message).unwrap()).unwrap()
    }

    #[test]
    fn field_of_a_later_release_is_kept_and_hides_no_other() {
        let envelope = Envelope(&[200, 3, 1, 1, 1, PRIORITY, 1, 7]);
        let received = sent_to_a_peer(&message(envelope, Properties::default()));
        let parts = received.view().parts();
        assert_eq!((parts.envelope, parts.envelope.priority()), (envelope, 7));
        assert_eq!(parts.envelope.without_time_to_live().as_envelope(), envelope);
        assert_eq!((parts.properties, parts.body.as_bytes()), (&[0, 0][..], &b"body"[..]));
        assert_eq!(received.view().body_size(), 4);
    }

    #[test]
    fn message_of_format_4_gets_its_envelope_from_its_properties() {
        let properties =
            Properties { priority: Some(3), expiration: Some(ShortStr::truncated("1500")), ..Properties::default() };
        let published = message(EnvelopeBuf::of_amqp(&properties).as_envelope(), properties);
        let old = published.view().without_envelope().into_owned();
        assert!(old.view().parts().is_same(&message(Envelope::default(), properties).view().parts()));

        let received = sent_to_a_peer(&old);
        assert_eq!(received.view().envelope().priority(), 3);
        assert_eq!(received.view().envelope().time_to_live(), Some(Duration::from_millis(1500)));
        assert!(received.view().parts().is_same(&published.view().parts()));
    }
}
