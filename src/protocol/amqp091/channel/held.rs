//! The frames that a channel has read but cannot act on yet.

use std::iter;

use bytes::{Buf, BytesMut};

use super::extension;
use crate::{
    amqp::{
        FRAME_END, Frame, FrameKind, MethodId, frame_start,
        method::{BasicAck, BasicNack, BasicReject},
    },
    protocol::amqp091::ConnectionState,
};

/// Whole frames, as they came. Their size is counted in the connection's `held_size`.
#[derive(Default)]
pub(super) struct HeldFrames {
    bytes: BytesMut,
    /// The last acknowledgement or rejection ends at this offset, which is 0 if there is none.
    settlements_end: usize,
    ends_with_extension: bool,
    /// The publishes before this offset have been charged to the quotas.
    pub(super) paid_end: usize,
    /// The publishes before this offset go on although the vhost is full, because a settlement waits for them.
    pub(super) exempt_end: usize,
}

impl HeldFrames {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Gives each frame with its offset.
    pub(super) fn frames(&self) -> impl Iterator<Item = (usize, Frame<'_>)> {
        let mut rest = &self.bytes[..];
        iter::from_fn(move || (!rest.is_empty()).then(|| (self.len() - rest.len(), take_frame(&mut rest))))
    }

    pub(super) fn push(&mut self, frame: Frame<'_>, connection: &mut ConnectionState) {
        let size_before = self.bytes.len();
        self.bytes.extend_from_slice(&frame_start(frame.kind, frame.channel, frame.payload.len()));
        self.bytes.extend_from_slice(frame.payload);
        self.bytes.extend_from_slice(&[FRAME_END]);
        connection.held_size += self.bytes.len() - size_before;
        self.ends_with_extension = extension::begins_with(frame);
        if is_settlement(frame) {
            self.settlements_end = self.bytes.len();
        }
    }

    /// Gives the first frame, which there must be, and the second if there is one.
    pub(super) fn first_two(&self) -> (Frame<'_>, Option<Frame<'_>>) {
        let mut rest = &self.bytes[..];
        let first = take_frame(&mut rest);
        let second = if rest.is_empty() { None } else { Some(take_frame(&mut rest)) };
        (first, second)
    }

    /// Whether the last frame is the method of an extension, so that its content header comes next.
    pub(super) fn ends_with_extension(&self) -> bool {
        self.ends_with_extension && !self.is_empty()
    }

    pub(super) fn has_settlement(&self) -> bool {
        self.settlements_end > 0
    }

    pub(super) fn settlements_end(&self) -> usize {
        self.settlements_end
    }

    /// Removes the first frame, and any others that `handle` takes from the bytes after it. After a publish that has
    /// been charged to the quotas, it can take none that has not.
    pub(super) fn replay_first<Output>(
        &mut self,
        connection: &mut ConnectionState,
        handle: impl for<'a> FnOnce(Frame<'a>, &mut &'a [u8], &mut ConnectionState) -> Output,
    ) -> Output {
        let end = if self.paid_end > 0 { self.paid_end } else { self.len() };
        let mut rest = &self.bytes[..end];
        let frame = take_frame(&mut rest);
        let output = handle(frame, &mut rest, connection);
        self.remove_front(end - rest.len(), connection);
        output
    }

    pub(super) fn drop_first(&mut self, connection: &mut ConnectionState) {
        self.replay_first(connection, |_, _, _| ());
    }

    pub(super) fn clear(&mut self, connection: &mut ConnectionState) {
        self.remove_front(self.bytes.len(), connection);
    }

    fn remove_front(&mut self, size: usize, connection: &mut ConnectionState) {
        connection.held_size -= size;
        self.bytes.advance(size);
        for offset in [&mut self.settlements_end, &mut self.paid_end, &mut self.exempt_end] {
            *offset = offset.saturating_sub(size);
        }
        if self.bytes.is_empty() {
            // An idle channel keeps no buffer.
            self.bytes = BytesMut::new();
        }
    }
}

pub(super) fn is_settlement(frame: Frame<'_>) -> bool {
    frame.kind == FrameKind::Method
        && matches!(MethodId::of(frame.payload), BasicAck::ID | BasicNack::ID | BasicReject::ID)
}

fn take_frame<'a>(held: &mut &'a [u8]) -> Frame<'a> {
    Frame::take(held, usize::MAX).ok().flatten().expect("only whole frames are held")
}
