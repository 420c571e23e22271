//! Cuts a byte stream into frames.

use super::wire::{DecodeError, Reader};

/// A client sends this first. If it sends anything else, the server replies with this header.
pub const PROTOCOL_HEADER: [u8; 8] = *b"AMQP\x00\x00\x09\x01";
pub const FRAME_END: u8 = 0xCE;
/// The bytes of a frame that are not payload.
pub const FRAME_OVERHEAD: usize = START_SIZE + 1;
const START_SIZE: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: FrameKind,
    pub channel: u16,
    pub payload: &'a [u8],
}

/// A framing error. It is fatal, because the start of the next frame is then unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("unknown frame type {0}")]
    UnknownKind(u8),
    #[error("frame too large: {size} bytes, with a frame_max of {frame_max}")]
    TooLarge { size: u64, frame_max: usize },
    #[error("invalid frame end marker {0:#04x}")]
    BadEnd(u8),
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`, or leaves `input` alone if the frame is not all there yet.
    #[inline(always)]
    pub fn take(input: &mut &'a [u8], frame_max: usize) -> Result<Option<Self>, FrameError> {
        let Some((start, rest)) = input.split_first_chunk::<START_SIZE>() else { return Ok(None) };
        let kind = match start[0] {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            other => return Err(FrameError::UnknownKind(other)),
        };
        // Some clients count only the payload against frame_max, and RabbitMQ lets them.
        let size = payload_size(start);
        if size > frame_max {
            return Err(FrameError::TooLarge { size: size as u64 + FRAME_OVERHEAD as u64, frame_max });
        }
        match rest.split_at_checked(size) {
            Some((payload, [FRAME_END, rest @ ..])) => {
                *input = rest;
                Ok(Some(Self { kind, channel: u16::from_be_bytes([start[1], start[2]]), payload }))
            }
            Some((_, [end, ..])) => Err(FrameError::BadEnd(*end)),
            _ => Ok(None),
        }
    }

    /// Returns how many more bytes are needed to learn the size of the frame that `partial` begins, or to finish it.
    pub fn missing(partial: &[u8]) -> usize {
        let size = partial.first_chunk().map_or(START_SIZE, |start| payload_size(start).saturating_add(FRAME_OVERHEAD));
        size.saturating_sub(partial.len())
    }

    /// Whether the frame at the start of `input` has the same payload. It may still differ in other ways.
    #[inline]
    pub fn is_repeated_in(&self, input: &[u8]) -> bool {
        input.get(START_SIZE..).is_some_and(|payload| payload.starts_with(self.payload))
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&frame_start(self.kind, self.channel, self.payload.len()));
        out.extend_from_slice(self.payload);
        out.push(FRAME_END);
    }
}

#[inline]
fn payload_size(start: &[u8; START_SIZE]) -> usize {
    u32::from_be_bytes([start[3], start[4], start[5], start[6]]) as usize
}

/// Returns the bytes that come before a frame's payload.
#[inline]
pub fn frame_start(kind: FrameKind, channel: u16, payload_size: usize) -> [u8; START_SIZE] {
    let (channel, size) = (channel.to_be_bytes(), (payload_size as u32).to_be_bytes());
    [kind as u8, channel[0], channel[1], size[0], size[1], size[2], size[3]]
}

/// Appends a frame around whatever `write_payload` appends.
#[inline(always)]
pub fn write_frame(out: &mut Vec<u8>, kind: FrameKind, channel: u16, write_payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; START_SIZE]);
    write_payload(out);
    let size = out.len() - start - START_SIZE;
    out[start..start + START_SIZE].copy_from_slice(&frame_start(kind, channel, size));
    out.push(FRAME_END);
}

/// The payload of the frame between a message's method and its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    pub class: u16,
    pub body_size: u64,
    /// Encoded [`Properties`](super::Properties), not yet checked.
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    /// The only class whose methods carry content.
    pub const BASIC: u16 = 60;
    pub const FIXED_SIZE: usize = 12;

    #[inline]
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(payload);
        let (class, _weight, body_size) = (reader.read()?, reader.read::<u16>()?, reader.read()?);
        Ok(Self { class, body_size, properties: reader.rest() })
    }

    /// Takes the properties and body off `input` if the next frames are a header and the whole body, in at most one
    /// frame, on `channel`. Otherwise, even on an error, it leaves `input` for the caller to read frame by frame.
    #[inline(always)]
    pub fn take_with_body(input: &mut &'a [u8], channel: u16, frame_max: usize) -> Option<(&'a [u8], &'a [u8])> {
        let mut rest = *input;
        let mut take = |kind| {
            let frame = Frame::take(&mut rest, frame_max).ok()??;
            (frame.kind == kind && frame.channel == channel).then_some(frame.payload)
        };
        let header = Self::decode(take(FrameKind::Header)?).ok()?;
        let body = if header.body_size == 0 { &[] } else { take(FrameKind::Body)? };
        if header.class != Self::BASIC || header.body_size != body.len() as u64 {
            return None;
        }
        *input = rest;
        Some((header.properties, body))
    }

    /// Returns the part of the payload that comes before the properties.
    #[inline]
    pub fn fixed_part(class: u16, body_size: u64) -> [u8; ContentHeader::FIXED_SIZE] {
        let mut fixed = [0; _];
        fixed[..2].copy_from_slice(&class.to_be_bytes());
        fixed[4..].copy_from_slice(&body_size.to_be_bytes());
        fixed
    }

    /// Appends the whole frame.
    #[inline(always)]
    pub fn encode(&self, channel: u16, out: &mut Vec<u8>) {
        out.extend_from_slice(&frame_start(FrameKind::Header, channel, Self::FIXED_SIZE + self.properties.len()));
        out.extend_from_slice(&Self::fixed_part(self.class, self.body_size));
        out.extend_from_slice(self.properties);
        out.push(FRAME_END);
    }
}
