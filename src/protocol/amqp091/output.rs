//! The bytes on their way to a socket.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes};

use super::oversized::fit_properties;
use crate::{
    amqp::{
        ContentHeader, Exception, FRAME_END, FRAME_OVERHEAD, FrameKind, Outgoing, ReplyCode, frame_start,
        method::BasicDeliver,
    },
    model::{Body, MessageParts},
};

const CAPACITY_MIN: usize = 256;
const CAPACITY_HINT_MAX: usize = 1 << 20;

/// Encoded frames, with large bodies spliced in by reference. Once it is all written it holds no memory.
pub struct Output {
    frames: Vec<u8>,
    sent: usize,
    /// Each body is sent once `frames` has been sent up to its offset.
    bodies: VecDeque<(usize, Bytes)>,
    bodies_size: usize,
    /// This is the capacity that the last write needed, so that the buffer need not grow step by step each time.
    capacity_hint: usize,
    frame_max: usize,
    closed: bool,
}

impl Output {
    pub(super) fn new(frame_max: usize) -> Self {
        Self {
            frames: Vec::new(),
            sent: 0,
            bodies: VecDeque::new(),
            bodies_size: 0,
            capacity_hint: CAPACITY_MIN,
            frame_max,
            closed: false,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.frames.len() - self.sent + self.bodies_size
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The unsent bytes, in order.
    pub fn slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        let mut start = self.sent;
        let spliced = self.bodies.iter().map(|(offset, body)| (*offset, &body[..]));
        spliced
            .chain([(self.frames.len(), &[][..])])
            .flat_map(move |(offset, body)| [&self.frames[std::mem::replace(&mut start, offset)..offset], body])
            .filter(|slice| !slice.is_empty())
            .map(IoSlice::new)
    }

    /// Drops the first `size` bytes, which the socket has taken.
    pub fn consume(&mut self, mut size: usize) {
        while let Some((offset, body)) = self.bodies.front_mut()
            && size > *offset - self.sent
        {
            size -= *offset - self.sent;
            self.sent = *offset;
            let taken = size.min(body.len());
            body.advance(taken);
            size -= taken;
            self.bodies_size -= taken;
            if body.is_empty() {
                self.bodies.pop_front();
            }
        }
        self.sent += size;
        if self.is_empty() {
            self.capacity_hint = self.frames.len().next_power_of_two().clamp(CAPACITY_MIN, CAPACITY_HINT_MAX);
            self.discard();
        } else if self.sent > self.frames.len() / 2 {
            self.frames.drain(..self.sent);
            for (offset, _) in &mut self.bodies {
                *offset -= self.sent;
            }
            self.sent = 0;
        }
    }

    pub(super) fn frame_max(&self) -> usize {
        self.frame_max
    }

    pub(super) fn set_frame_max(&mut self, frame_max: usize) {
        self.frame_max = frame_max;
    }

    #[inline]
    fn properties_size_max(&self) -> usize {
        self.frame_max - FRAME_OVERHEAD - ContentHeader::FIXED_SIZE
    }

    /// Refuses properties that fitted a frame until they got their reply address. No consumer could take them.
    pub(super) fn check_grown(&self, size: usize) -> Result<(), Exception> {
        if size > self.properties_size_max() {
            let cause =
                format_args!("with its reply address, the content header is over frame_max ({})", self.frame_max);
            return Err(ReplyCode::PreconditionFailed.because(cause));
        }
        Ok(())
    }

    /// Keeps the unsent bytes, and ignores any that are added later.
    pub(super) fn close(&mut self) {
        self.closed = true;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(super) fn discard(&mut self) {
        self.frames = Vec::new();
        self.sent = 0;
        self.bodies = VecDeque::new();
        self.bodies_size = 0;
    }

    #[inline(always)]
    pub(super) fn raw(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.closed {
            return;
        }
        if self.frames.capacity() == 0 {
            self.frames.reserve_exact(self.capacity_hint);
        }
        write(&mut self.frames);
    }

    #[inline]
    pub(super) fn method(&mut self, channel: u16, method: &impl Outgoing) {
        self.raw(|frames| method.encode(channel, frames));
    }

    #[inline(always)]
    pub(super) fn delivery(&mut self, channel: u16, method: &BasicDeliver<'_>, message: &MessageParts<'_>) {
        match message.body {
            Body::Copied(body @ [_, ..]) if message.properties.len().max(body.len()) <= self.properties_size_max() => {
                self.raw(|frames| method.encode_with_content(channel, message.properties, body, frames));
            }
            _ => self.message(channel, method, message),
        }
    }

    /// Adds a method with its content header and body, split at this connection's frame size.
    pub(super) fn message(&mut self, channel: u16, method: &impl Outgoing, message: &MessageParts<'_>) {
        if self.closed {
            return;
        }
        self.method(channel, method);
        let body = message.body.as_bytes();
        let header =
            ContentHeader { class: ContentHeader::BASIC, body_size: body.len() as u64, properties: message.properties };
        let size_max = self.properties_size_max();
        if message.properties.len() > size_max
            && let Some(properties) = &fit_properties(message, size_max)
        {
            ContentHeader { properties, ..header }.encode(channel, &mut self.frames);
        } else {
            header.encode(channel, &mut self.frames);
        }
        for piece in body.chunks(self.frame_max - FRAME_OVERHEAD) {
            self.frames.extend_from_slice(&frame_start(FrameKind::Body, channel, piece.len()));
            match message.body {
                Body::Copied(_) => self.frames.extend_from_slice(piece),
                Body::Shared(body) => {
                    self.bodies.push_back((self.frames.len(), body.slice_ref(piece)));
                    self.bodies_size += piece.len();
                }
            }
            self.frames.push(FRAME_END);
        }
    }
}
