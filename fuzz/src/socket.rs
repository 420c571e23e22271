//! A client's end of a connection. It checks that all that the broker writes is well-formed.

use std::collections::BTreeSet;

use shardmq::internals::amqp::{
    ContentHeader, Frame, FrameKind, LongStr, Method, PROTOCOL_HEADER, ShortStr, method::*,
};

use super::content::frame;

#[derive(Default)]
pub struct Socket {
    /// What the broker has yet to read.
    pub unsent: Vec<u8>,
    /// The client takes no output.
    pub is_stalled: bool,
    /// The client has hung up, which the broker finds once it has read the rest.
    pub has_ended: bool,
    /// Channels whose close the client has yet to answer.
    pub closed_channels: BTreeSet<u16>,
    pub is_closed: bool,
    pub deliveries: usize,
    partial: Vec<u8>,
}

impl Socket {
    /// Logs in, and opens the channels 1 and 2.
    pub fn handshake(frame_max: u32, heartbeat: u16) -> Vec<u8> {
        let (mechanism, response) = (ShortStr::truncated("PLAIN"), LongStr(b"\0guest\0guest"));
        let frames = [
            PROTOCOL_HEADER.into(),
            frame(0, &ConnectionStartOk { mechanism, response, ..Default::default() }),
            frame(0, &ConnectionTuneOk { channel_max: 8, frame_max, heartbeat }),
            frame(0, &ConnectionOpen { vhost: ShortStr::truncated("/") }),
            frame(1, &ChannelOpen {}),
            frame(2, &ChannelOpen {}),
        ];
        frames.concat()
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes.strip_prefix(&PROTOCOL_HEADER).unwrap_or(bytes));
        let mut rest = &self.partial[..];
        while let Some(Frame { kind, channel, payload }) = Frame::take(&mut rest, usize::MAX).expect("a sound frame") {
            match kind {
                FrameKind::Method => match Method::decode(payload).expect("a sound method") {
                    Method::BasicDeliver(_) | Method::BasicGetOk(_) => self.deliveries += 1,
                    Method::ChannelClose(_) => drop(self.closed_channels.insert(channel)),
                    Method::ConnectionClose(_) => self.is_closed = true,
                    _ => {}
                },
                FrameKind::Header => drop(ContentHeader::decode(payload).expect("a sound header")),
                FrameKind::Body | FrameKind::Heartbeat => {}
            }
        }
        self.partial.drain(..self.partial.len() - rest.len());
    }
}
