//! A published message.
//!
//! One layout serves in memory, between shards and on disk, so that moving a message is one copy:
//!
//! ```text
//! flags: u8, exchange size: u8, routing key size: u8, size of the envelope and the properties: u32 (little-endian),
//! exchange, routing key, [envelope size: u8, envelope], properties as the publisher sent them, body
//! ```

use std::mem::MaybeUninit;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use triomphe::{Arc, HeaderWithLength, ThinArc, UniqueArc};

use super::{Envelope, amqp_properties::envelope_of_older_format};
use crate::amqp::{ShortStr, append};

/// From this size on, sharing a body is cheaper than copying it.
pub const LARGE_BODY_MIN: usize = 8 << 10;
/// Up to this size, copying a message into its queue and out again is cheaper than an allocation of its own.
pub const PACKED_SIZE_MAX: usize = 2 << 10;

const PREFIX_SIZE: usize = 7;
/// The bit of the first byte which says that the message has an envelope. It is not among the [`Flags`].
const HAS_ENVELOPE: u8 = 32;

/// A message in an allocation of its own, so that it pins no read buffer. Clones share it.
#[derive(Clone)]
pub struct Message(ThinArc<Option<Box<Bytes>>, u8>);

/// A borrowed message.
#[derive(Clone, Copy)]
pub struct MessageView<'a> {
    packed: &'a [u8],
    /// `None` means that the message lies packed among others.
    owner: Option<&'a Message>,
}

/// A message that is borrowed or owned, for a taker that may not need an allocation.
pub enum MessageCow<'a> {
    Borrowed(MessageView<'a>),
    Owned(Message),
}

/// A message's parts, borrowed from wherever they are.
#[derive(Clone, Copy)]
pub struct MessageParts<'a> {
    pub exchange: ShortStr<'a>,
    pub routing_key: ShortStr<'a>,
    pub envelope: Envelope<'a>,
    pub properties: &'a [u8],
    pub body: Body<'a>,
    pub flags: Flags,
}

bitflags::bitflags! {
    /// What is known about a message without decoding its properties. These bits are stored.
    #[derive(Clone, Copy, Default)]
    pub struct Flags: u8 {
        const PERSISTENT = 1;
        const EXPIRES = 2;
        /// Its `x-death` header is the broker's own, and not a client's.
        const DEAD_LETTERED = 4;
        /// It has a `BCC` header, which dead-lettering needs and no consumer may see.
        const BLIND_COPIES = 8;
        /// An operator has moved it since its last death, so its earlier deaths are no part of a cycle.
        const MOVED = 16;
        /// Its envelope has a [`Delay`](super::Delay). The first queue that takes it clears both.
        const ASKS_FOR_DELAY = 64;
        /// A queue or an exchange has held it until it was due, or holds it now.
        const DELAYED = 128;
    }
}

#[derive(Clone, Copy)]
pub enum Body<'a> {
    Copied(&'a [u8]),
    Shared(&'a Bytes),
}

impl Message {
    #[inline]
    pub fn new(parts: &MessageParts<'_>) -> Self {
        let (small_body, large_body) = match parts.body {
            Body::Copied(body) => (body, None),
            Body::Shared(body) => (&[][..], Some(body)),
        };
        let (exchange, routing_key) = (parts.exchange.as_bytes(), parts.routing_key.as_bytes());
        let (prefix, properties) = (&parts.prefix(), parts.properties);
        if parts.envelope.is_empty() {
            return Self::from_pieces([prefix, exchange, routing_key, properties, small_body], large_body);
        }
        let (envelope, size) = (parts.envelope.0, &[parts.envelope.0.len() as u8]);
        Self::from_pieces([prefix, exchange, routing_key, size, envelope, properties, small_body], large_body)
    }

    #[inline]
    pub fn view(&self) -> MessageView<'_> {
        MessageView { packed: &self.0.slice, owner: Some(self) }
    }

    /// Whether both are clones of one message.
    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.ptr() == other.0.ptr()
    }

    /// Clones have the same address, and no other message has it while one of them lives.
    pub fn address(&self) -> usize {
        self.0.ptr().addr()
    }

    /// The number of clones besides this one.
    pub fn clones(&self) -> usize {
        ThinArc::strong_count(&self.0) - 1
    }

    #[inline]
    #[allow(unsafe_code, reason = "zeroing the memory first would touch every message twice")]
    fn from_pieces<const COUNT: usize>(pieces: [&[u8]; COUNT], large_body: Option<&Bytes>) -> Self {
        let size = pieces.iter().map(|piece| piece.len()).sum();
        let header = HeaderWithLength::new(large_body.cloned().map(Box::new), size);
        let mut memory = UniqueArc::from_header_and_uninit_slice(header, size);
        let mut unwritten: &mut [MaybeUninit<u8>] = &mut memory.slice;
        for piece in pieces {
            let (place, rest) = unwritten.split_at_mut(piece.len());
            place.write_copy_of_slice(piece);
            unwritten = rest;
        }
        // SAFETY: the slice is as long as the pieces together, and they were written to it end to end.
        Self(Arc::into_thin(unsafe { memory.assume_init_slice_with_header() }.shareable()))
    }
}

impl MessageCow<'_> {
    #[inline(always)]
    pub fn view(&self) -> MessageView<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Owned(message) => message.view(),
        }
    }

    #[inline(always)]
    pub fn into_owned(self) -> Message {
        match self {
            Self::Borrowed(view) => view.to_message(),
            Self::Owned(message) => message,
        }
    }
}

impl Serialize for MessageView<'_> {
    fn serialize<Sink: Serializer>(&self, sink: Sink) -> Result<Sink::Ok, Sink::Error> {
        match self.large_body() {
            None => sink.serialize_bytes(self.packed),
            Some(body) => sink.serialize_bytes(&[self.packed, body].concat()),
        }
    }
}

impl Serialize for MessageCow<'_> {
    fn serialize<Sink: Serializer>(&self, sink: Sink) -> Result<Sink::Ok, Sink::Error> {
        self.view().serialize(sink)
    }
}

impl Serialize for Message {
    fn serialize<Sink: Serializer>(&self, sink: Sink) -> Result<Sink::Ok, Sink::Error> {
        self.view().serialize(sink)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<Source: Deserializer<'de>>(source: Source) -> Result<Self, Source::Error> {
        let view = MessageView::checked(<&[u8]>::deserialize(source)?);
        view.map(MessageView::to_stored).ok_or_else(|| Error::custom("a message is cut short"))
    }
}

impl<'a> MessageView<'a> {
    /// `packed` is what [`MessageParts::pack`] or [`MessageView::pack`] wrote.
    #[inline]
    pub fn of_packed(packed: &'a [u8]) -> Self {
        Self { packed, owner: None }
    }

    /// This lacks the body if that is large.
    #[inline(always)]
    pub fn as_packed(self) -> &'a [u8] {
        self.packed
    }

    /// Gives the message that this is a view of, if that has an allocation of its own.
    #[inline(always)]
    pub fn owner(self) -> Option<&'a Message> {
        self.owner
    }

    #[inline]
    pub fn to_message(self) -> Message {
        self.owner.cloned().unwrap_or_else(|| Message::from_pieces([self.packed], None))
    }

    /// Gives the form that a node of format 4 can read. A newer node that gets it makes the envelope again.
    pub fn without_envelope(self) -> MessageCow<'a> {
        if self.envelope().is_empty() {
            return MessageCow::Borrowed(self);
        }
        MessageCow::Owned(Message::new(&MessageParts { envelope: Envelope::default(), ..self.parts() }))
    }

    /// Checks bytes that come from a file or a peer. Gives `None` if the sizes in them do not fit.
    pub fn checked(packed: &'a [u8]) -> Option<Self> {
        let (&[flags, exchange_size, key_size, properties_size @ ..], rest) =
            packed.split_first_chunk::<PREFIX_SIZE>()?;
        let after_names = rest.get(usize::from(exchange_size) + usize::from(key_size)..)?;
        let properties = after_names.get(..u32::from_le_bytes(properties_size) as usize)?;
        if flags & HAS_ENVELOPE != 0 && usize::from(*properties.first()?) >= properties.len() {
            return None;
        }
        Some(Self::of_packed(packed))
    }

    /// Like `to_message`, for bytes from a file or a peer. Their body may be large, and their format may be older.
    pub fn to_stored(self) -> Message {
        let mut parts = self.parts();
        let (envelope, large_body);
        if parts.envelope.is_empty() {
            envelope = envelope_of_older_format(parts.properties);
            parts.envelope = envelope.as_envelope();
        }
        if let Body::Copied(body) = parts.body
            && body.len() >= LARGE_BODY_MIN
        {
            large_body = Bytes::copy_from_slice(body);
            parts.body = Body::Shared(&large_body);
        } else if parts.envelope.is_empty() {
            return self.to_message();
        }
        Message::new(&parts)
    }

    #[inline]
    pub fn flags(self) -> Flags {
        Flags::from_bits_retain(self.packed[0] & !HAS_ENVELOPE)
    }

    #[inline]
    pub fn envelope(self) -> Envelope<'a> {
        if self.packed[0] & HAS_ENVELOPE == 0 { Envelope::default() } else { self.parts().envelope }
    }

    #[inline]
    pub fn is_persistent(self) -> bool {
        self.flags().contains(Flags::PERSISTENT)
    }

    /// Gives a copy that is stored like a persistent message. Its properties stay the publisher's own.
    pub fn to_persistent(self) -> Message {
        let parts = self.parts();
        Message::new(&MessageParts { flags: parts.flags | Flags::PERSISTENT, ..parts })
    }

    #[inline]
    pub fn body_size(self) -> u64 {
        let &[_, exchange_size, key_size, properties_size @ ..] =
            self.packed.first_chunk::<PREFIX_SIZE>().expect("a message starts with its prefix");
        (self.size() - PREFIX_SIZE) as u64
            - u64::from(exchange_size)
            - u64::from(key_size)
            - u64::from(u32::from_le_bytes(properties_size))
    }

    /// The size when packed.
    #[inline]
    pub fn size(self) -> usize {
        self.packed.len() + self.large_body().map_or(0, Bytes::len)
    }

    #[inline]
    pub fn has_large_body(self) -> bool {
        self.large_body().is_some()
    }

    #[inline(always)]
    fn large_body(self) -> Option<&'a Bytes> {
        self.owner?.0.header.header.as_deref()
    }

    #[inline]
    pub fn pack(self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.packed);
        if let Some(body) = self.large_body() {
            out.extend_from_slice(body);
        }
    }

    #[inline(always)]
    pub fn parts(self) -> MessageParts<'a> {
        let (&[flags, exchange_size, key_size, properties_size @ ..], rest) =
            self.packed.split_first_chunk::<PREFIX_SIZE>().expect("a message starts with its prefix");
        let (exchange, rest) = rest.split_at(exchange_size.into());
        let (routing_key, rest) = rest.split_at(key_size.into());
        let (mut properties, body) = rest.split_at(u32::from_le_bytes(properties_size) as usize);
        let mut envelope = &[][..];
        if flags & HAS_ENVELOPE != 0 {
            (envelope, properties) = properties[1..].split_at(properties[0].into());
        }
        MessageParts {
            exchange: ShortStr::new(exchange).unwrap_or_default(),
            routing_key: ShortStr::new(routing_key).unwrap_or_default(),
            envelope: Envelope(envelope),
            properties,
            body: self.large_body().map_or(Body::Copied(body), Body::Shared),
            flags: Flags::from_bits_retain(flags & !HAS_ENVELOPE),
        }
    }
}

impl MessageParts<'_> {
    /// Copies the message. A small one goes to the `buffer`, so that it needs no allocation.
    pub fn copy_with<'a>(&self, buffer: &'a mut Vec<u8>) -> MessageCow<'a> {
        if self.size() > PACKED_SIZE_MAX {
            return MessageCow::Owned(Message::new(self));
        }
        buffer.clear();
        self.pack(buffer);
        MessageCow::Borrowed(MessageView::of_packed(buffer))
    }

    /// Whether both are the same message. Large bodies are compared by address, not by content.
    pub fn is_same(&self, other: &MessageParts<'_>) -> bool {
        let has_same_body = match (self.body, other.body) {
            (Body::Copied(own), Body::Copied(other)) => own == other,
            (own, other) => std::ptr::eq(own.as_bytes(), other.as_bytes()),
        };
        has_same_body
            && (self.prefix(), self.exchange, self.routing_key, self.envelope, self.properties)
                == (other.prefix(), other.exchange, other.routing_key, other.envelope, other.properties)
    }

    /// The size when packed.
    #[inline]
    pub fn size(&self) -> usize {
        let names = self.exchange.as_bytes().len() + self.routing_key.as_bytes().len();
        PREFIX_SIZE + names + self.envelope_size() + self.properties.len() + self.body.as_bytes().len()
    }

    #[inline(always)]
    pub fn pack(&self, out: &mut Vec<u8>) {
        append(
            out,
            self.size(),
            #[inline(always)]
            |out| {
                // In one piece, the prefix would be read back from the stack before its bytes have got there.
                let [flags, exchange_size, key_size, properties_size @ ..] = self.prefix();
                out.put(&[flags]);
                out.put(&[exchange_size]);
                out.put(&[key_size]);
                out.put(&properties_size);
                out.put(self.exchange.as_bytes());
                out.put(self.routing_key.as_bytes());
                if !self.envelope.is_empty() {
                    out.put(&[self.envelope.0.len() as u8]);
                    out.put(self.envelope.0);
                }
                out.put(self.properties);
                out.put(self.body.as_bytes());
            },
        );
    }

    #[inline]
    fn envelope_size(&self) -> usize {
        if self.envelope.is_empty() { 0 } else { 1 + self.envelope.0.len() }
    }

    #[inline]
    fn prefix(&self) -> [u8; PREFIX_SIZE] {
        let (exchange, key) = (self.exchange.as_bytes().len() as u8, self.routing_key.as_bytes().len() as u8);
        let properties = ((self.envelope_size() + self.properties.len()) as u32).to_le_bytes();
        let flags = self.flags.bits() | if self.envelope.is_empty() { 0 } else { HAS_ENVELOPE };
        [flags, exchange, key, properties[0], properties[1], properties[2], properties[3]]
    }
}

impl<'a> Body<'a> {
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}
