//! The fields of a message that queues decide by, in a form that belongs to no protocol.
//!
//! The protocol fills them in when a message is published. They are then part of the message's bytes, so they reach
//! mail, records, segments and Raft operations without any further code. Most messages have none, and pay nothing.
//!
//! Each field is a tag (u8), a size (u8) and a value. A reader keeps the fields that it does not know. A new field
//! needs only a new tag, and a feature level if older nodes must not ignore it.

use std::{iter, time::Duration};

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use super::Timestamp;

/// The value is a u8. A message without this field has priority 0.
const PRIORITY: u8 = 1;
/// The value is a little-endian u64, in milliseconds.
const TIME_TO_LIVE: u8 = 2;
/// The value is a kind (u8) and a little-endian u64. See [`Delay`].
const DELAY: u8 = 3;
/// The value is two little-endian u64s and a u32. See [`Due`].
const DUE: u8 = 4;
/// It has no value. See [`Envelope::ignores_copies`].
const IGNORES_COPIES: u8 = 5;

/// When a publisher wants a message to be delivered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delay {
    /// This is a time of the wall clock.
    Until(Timestamp),
    /// This counts from when a queue takes the message.
    For(Duration),
    /// The header has a value that is no time. The queue ignores it, and shows a warning.
    Invalid,
}

/// A queue writes this into each message that it holds back. Those leave in this order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    /// This is a time of the wall clock.
    pub at: Timestamp,
    /// This grows with each message that the queue holds back, so that equal times keep their order.
    pub arrival: u64,
    /// Clients have returned the message this often.
    pub returns: u32,
}

impl Due {
    /// Whoever takes a queue over goes on at this many times the positions that its delay logs have used. That leaves room
    /// for the arrivals whose positions a restart has forgotten, because they were transient or not synced.
    pub const ARRIVALS_PER_POSITION: u64 = 1 << 16;
}

/// The encoded fields, borrowed. They take at most 255 bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Envelope<'a>(pub(super) &'a [u8]);

/// An envelope that is being filled in.
#[derive(Default)]
pub struct EnvelopeBuf(SmallVec<[u8; 24]>);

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

    /// Whether the message has extra routing keys that no longer count. A delayed exchange routes it long after that
    /// was decided.
    pub fn ignores_copies(self) -> bool {
        self.field::<0>(IGNORES_COPIES).is_some()
    }

    /// A dead letter loses its time to live, or it would expire again in its next queue.
    pub fn of_dead_letter(self, ignores_copies: bool) -> EnvelopeBuf {
        let mut envelope = self.without(&[TIME_TO_LIVE, IGNORES_COPIES]);
        if ignores_copies {
            envelope.add(IGNORES_COPIES, &[]);
        }
        envelope
    }

    pub fn delay(self) -> Option<Delay> {
        let [kind, value @ ..] = self.field::<9>(DELAY)?;
        let milliseconds = u64::from_le_bytes(value);
        Some(match kind {
            0 => Delay::Until(Timestamp(milliseconds)),
            1 => Delay::For(Duration::from_millis(milliseconds)),
            _ => Delay::Invalid,
        })
    }

    #[inline]
    pub fn due(self) -> Option<Due> {
        let value = self.field::<20>(DUE)?;
        let mut value = &value[..];
        Some(Due { at: Timestamp(value.get_u64_le()), arrival: value.get_u64_le(), returns: value.get_u32_le() })
    }

    /// Replaces the delay that was asked for, and any earlier due time.
    pub fn with_due(self, due: Option<Due>) -> EnvelopeBuf {
        let mut envelope = self.without(&[DELAY, DUE]);
        if let Some(Due { at, arrival, returns }) = due {
            let mut value = [0; 20];
            let mut unwritten = &mut value[..];
            unwritten.put_u64_le(at.0);
            unwritten.put_u64_le(arrival);
            unwritten.put_u32_le(returns);
            envelope.add(DUE, &value);
        }
        envelope
    }

    fn without(self, tags: &[u8]) -> EnvelopeBuf {
        let mut kept = EnvelopeBuf::default();
        for (tag, value) in self.fields().filter(|(tag, _)| !tags.contains(tag)) {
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

    /// The message also needs [`Flags::ASKS_FOR_DELAY`](super::Flags::ASKS_FOR_DELAY).
    pub fn add_delay(&mut self, delay: Delay) {
        let (kind, milliseconds) = match delay {
            Delay::Until(time) => (0, time.0),
            Delay::For(duration) => (1, duration.as_millis().try_into().unwrap_or(u64::MAX)),
            Delay::Invalid => (2, 0),
        };
        let mut value = [kind; 9];
        value[1..].copy_from_slice(&milliseconds.to_le_bytes());
        self.add(DELAY, &value);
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
        assert_eq!(parts.envelope.of_dead_letter(false).as_envelope(), envelope);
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
