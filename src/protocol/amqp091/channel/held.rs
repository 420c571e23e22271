//! The frames that a channel has read but cannot act on yet.

use bytes::{Buf, BytesMut};

use crate::{
    amqp::{FRAME_END, Frame, frame_start},
    protocol::amqp091::ConnectionState,
};

/// Whole frames, as they came. Their size is counted in the connection's `held_size`.
#[derive(Default)]
pub(super) struct HeldFrames(BytesMut);

impl HeldFrames {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, frame: Frame<'_>, connection: &mut ConnectionState) {
        let size_before = self.0.len();
        self.0.extend_from_slice(&frame_start(frame.kind, frame.channel, frame.payload.len()));
        self.0.extend_from_slice(frame.payload);
        self.0.extend_from_slice(&[FRAME_END]);
        connection.held_size += self.0.len() - size_before;
    }

    /// Gives the first frame, which there must be, and the second if there is one.
    pub(super) fn first_two(&self) -> (Frame<'_>, Option<Frame<'_>>) {
        let mut rest = &self.0[..];
        let first = take_frame(&mut rest);
        let second = if rest.is_empty() { None } else { Some(take_frame(&mut rest)) };
        (first, second)
    }

    pub(super) fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || (!rest.is_empty()).then(|| take_frame(&mut rest)))
    }

    /// Removes the first frame, and any others that `handle` takes from the bytes after it.
    pub(super) fn replay_first<Output>(
        &mut self,
        connection: &mut ConnectionState,
        handle: impl for<'a> FnOnce(Frame<'a>, &mut &'a [u8], &mut ConnectionState) -> Output,
    ) -> Output {
        let mut rest = &self.0[..];
        let frame = take_frame(&mut rest);
        let output = handle(frame, &mut rest, connection);
        self.remove_front(self.0.len() - rest.len(), connection);
        output
    }

    pub(super) fn drop_first(&mut self, connection: &mut ConnectionState) {
        self.replay_first(connection, |_, _, _| ());
    }

    pub(super) fn clear(&mut self, connection: &mut ConnectionState) {
        self.remove_front(self.0.len(), connection);
    }

    fn remove_front(&mut self, size: usize, connection: &mut ConnectionState) {
        connection.held_size -= size;
        self.0.advance(size);
        if self.0.is_empty() {
            // An idle channel keeps no buffer.
            self.0 = BytesMut::new();
        }
    }
}

fn take_frame<'a>(held: &mut &'a [u8]) -> Frame<'a> {
    Frame::take(held, usize::MAX).ok().flatten().expect("only whole frames are held")
}
