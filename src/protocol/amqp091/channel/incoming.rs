//! Assembles a message whose frames did not arrive together.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    amqp::{ContentHeader, Exception, Frame, FrameKind, ReplyCode, method::BasicPublish},
    model::{Name, Timestamp},
};

/// [`add`](Self::add) frames until it [`is_complete`](Self::is_complete), and then [`finish`](Self::finish) it.
pub(super) struct Incoming {
    /// `None` means that the publish is refused. Its frames are still read, and then it is nacked.
    method: Option<OwnedPublish>,
    /// The properties, and the body's announced size.
    header: Option<(Vec<u8>, usize)>,
    body: Vec<u8>,
    /// The announced size is reserved at once, so that the message can wait for room. Only one message of a connection
    /// may do that, since a size costs nothing to announce.
    reserves_all: bool,
    last_frame_at: Timestamp,
}

struct OwnedPublish {
    exchange: Name,
    routing_key: Name,
    mandatory: bool,
}

pub(super) struct Assembled {
    method: OwnedPublish,
    pub(super) properties: Vec<u8>,
    pub(super) body: Bytes,
}

impl Incoming {
    pub(super) fn new(method: BasicPublish<'_>, reserves_all: bool, now: Timestamp) -> Self {
        let BasicPublish { exchange, routing_key, mandatory, .. } = method;
        let method = OwnedPublish { exchange: exchange.into(), routing_key: routing_key.into(), mandatory };
        Self { method: Some(method), header: None, body: Vec::new(), reserves_all, last_frame_at: now }
    }

    pub(super) fn refused(now: Timestamp) -> Self {
        Self { method: None, header: None, body: Vec::new(), reserves_all: false, last_frame_at: now }
    }

    /// The bytes that it counts for against the connection's limits.
    pub(super) fn size(&self) -> usize {
        let Some((properties, size)) = &self.header else { return 0 };
        properties.len() + if self.reserves_all { *size } else { self.body.len() }
    }

    pub(super) fn stalled_for(&self, now: Timestamp) -> Duration {
        now.since(self.last_frame_at)
    }

    pub(super) fn reset_stall_timer(&mut self, now: Timestamp) {
        self.last_frame_at = now;
    }

    pub(super) fn add(&mut self, frame: Frame<'_>, body_size_max: usize, now: Timestamp) -> Result<(), Exception> {
        self.last_frame_at = now;
        match (&self.header, frame.kind) {
            (None, FrameKind::Header) => self.add_header(frame.payload, body_size_max),
            (&Some((_, size)), FrameKind::Body) => self.add_body(frame.payload, size),
            (None, _) => Err(ReplyCode::UnexpectedFrame.because("expected a content header")),
            (Some(_), _) => Err(ReplyCode::UnexpectedFrame.because("expected a content body")),
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.header.as_ref().is_some_and(|(_, size)| self.body.len() == *size)
    }

    /// Gives `None` for a refused publish.
    pub(super) fn finish(self) -> Option<Assembled> {
        let (properties, _) = self.header.expect("a complete message has its header");
        Some(Assembled { method: self.method?, properties, body: self.body.into() })
    }

    fn add_header(&mut self, payload: &[u8], body_size_max: usize) -> Result<(), Exception> {
        let ContentHeader { class, body_size, properties } = ContentHeader::decode(payload)?;
        if class != ContentHeader::BASIC {
            let refusal = format_args!("expected a content header for class 60, got one for class {class}");
            return Err(ReplyCode::UnexpectedFrame.because(refusal));
        }
        if body_size > body_size_max as u64 {
            return Err(too_large(body_size, body_size_max));
        }
        self.header = Some((properties.to_vec(), body_size as usize));
        Ok(())
    }

    fn add_body(&mut self, payload: &[u8], size: usize) -> Result<(), Exception> {
        let received = self.body.len() + payload.len();
        if received > size {
            return Err(ReplyCode::FrameError.because(format_args!("body longer than the announced {size} bytes")));
        }
        // Unless the announced size is reserved, it only caps the buffer's growth.
        if received > self.body.capacity() {
            let capacity = if self.reserves_all { size } else { (received * 4).min(size) };
            self.body.reserve_exact(capacity - self.body.len());
        }
        self.body.extend_from_slice(payload);
        Ok(())
    }
}

#[cold]
pub(super) fn too_large(body_size: u64, max: usize) -> Exception {
    ReplyCode::PreconditionFailed
        .because(format_args!("message size {body_size} is larger than configured max size {max}"))
}

impl Assembled {
    pub(super) fn method(&self) -> BasicPublish<'_> {
        let OwnedPublish { exchange, routing_key, mandatory } = &self.method;
        BasicPublish {
            exchange: exchange.as_short(),
            routing_key: routing_key.as_short(),
            mandatory: *mandatory,
            immediate: false,
        }
    }
}
