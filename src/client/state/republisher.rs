//! Copies of a channel's unconfirmed messages, to publish again after a reconnect.

use super::random;
use crate::{
    amqp::{FRAME_OVERHEAD, Frame, FrameKind},
    client::Error,
};

/// Publishers wait while the copies take this many bytes.
const SIZE_MAX: usize = 16 << 20;
/// Each copy also counts for its place in the list of unconfirmed publishes, and for its confirmation.
const COPY_OVERHEAD: usize = 192;
/// This code means that the broker is shutting down, or that an operator has closed the connection.
const CONNECTION_FORCED: u16 = 320;

/// Makes the copies, bounds their total size, and gives out message ids.
pub(in crate::client) struct Republisher {
    id_prefix: String,
    ids_made: u64,
    size: usize,
}

/// The frames of one publish.
pub(in crate::client) struct MessageCopy(Box<[u8]>);

impl Republisher {
    pub(in crate::client) fn new() -> Self {
        Self { id_prefix: format!("{:016x}{:016x}", random(), random()), ids_made: 0, size: 0 }
    }

    pub(in crate::client) fn has_room(&self) -> bool {
        self.size < SIZE_MAX
    }

    pub(in crate::client) fn next_id(&mut self) -> String {
        self.ids_made += 1;
        format!("{}-{}", self.id_prefix, self.ids_made)
    }

    pub(super) fn copy(&mut self, frames: &[u8]) -> MessageCopy {
        self.size += frames.len() + COPY_OVERHEAD;
        MessageCopy(frames.into())
    }

    pub(super) fn release(&mut self, copy: MessageCopy) {
        self.size -= copy.0.len() + COPY_OVERHEAD;
    }
}

impl MessageCopy {
    /// Appends the frames for a new socket, whose `frame_max` may be smaller. Returns false, having appended nothing,
    /// if the properties no longer fit a frame.
    pub(super) fn encode(&self, frame_max: usize, out: &mut Vec<u8>) -> bool {
        let (start, payload_max, mut rest) = (out.len(), frame_max - FRAME_OVERHEAD, &self.0[..]);
        while let Ok(Some(frame)) = Frame::take(&mut rest, self.0.len()) {
            if frame.kind != FrameKind::Body && frame.payload.len() > payload_max {
                out.truncate(start);
                return false;
            }
            for payload in frame.payload.chunks(payload_max) {
                Frame { payload, ..frame }.encode(out);
            }
        }
        true
    }
}

/// If the broker closed the connection for a fault of the client, a message may be the cause. Publishing it again
/// would then end every new connection.
pub(super) fn may_republish_after(error: &Error) -> bool {
    matches!(error, Error::ConnectionLost(_) | Error::ConnectionClosed { code: CONNECTION_FORCED, .. })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::{Message, Table};

    fn frames(message: Message<'_>, frame_max: usize) -> Vec<u8> {
        let mut out = Vec::new();
        message.encode(1, frame_max, &mut out).unwrap();
        out
    }

    #[test]
    fn copy_is_split_for_a_smaller_frame_max_or_refused() {
        let (body, headers) = (vec![7; 10_000], Table::new().with("large", "x".repeat(5_000)));
        let (message, mut republisher, mut out) = (Message::to_queue("jobs", &body), Republisher::new(), Vec::new());
        assert!(republisher.copy(&frames(message, 131_072)).encode(4096, &mut out));
        assert!(!republisher.copy(&frames(message.headers(&headers), 131_072)).encode(4096, &mut out));
        assert!(out == frames(message, 4096));
    }
}
