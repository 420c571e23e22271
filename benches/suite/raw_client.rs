//! A blocking client that does as little as it can, so that the time measured is mostly the broker's.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    ops::Range,
    time::Duration,
};

use shardmq::internals::amqp::{
    Frame, FrameKind, LongStr, Method, Outgoing, PROTOCOL_HEADER, ShortStr,
    method::{ChannelOpen, ConnectionOpen, ConnectionStartOk, ConnectionTuneOk},
};

use crate::sample::{CHANNEL, FRAME_MAX};

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// A connection with one open channel. Any error or refusal panics.
pub struct Client {
    stream: TcpStream,
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        let mut client = Self { stream, buffer: vec![0; 2 * FRAME_MAX], unread: 0..0 };

        client.write(&PROTOCOL_HEADER);
        client.read_answer();
        let (mechanism, response) = (ShortStr::truncated("PLAIN"), LongStr(b"\0guest\0guest"));
        client.send(0, ConnectionStartOk { mechanism, response, ..Default::default() });
        client.read_answer();
        client.send(0, ConnectionTuneOk { channel_max: CHANNEL, frame_max: FRAME_MAX as u32, heartbeat: 0 });
        client.send(0, ConnectionOpen { vhost: ShortStr::truncated("/") });
        client.read_answer();
        client.call(ChannelOpen {});
        client
    }

    /// Sends a method on the channel and waits for its answer.
    pub fn call(&mut self, method: impl Outgoing) {
        self.send(CHANNEL, method);
        self.read_answer();
    }

    pub fn send(&mut self, channel: u16, method: impl Outgoing) {
        let mut bytes = Vec::new();
        method.encode(channel, &mut bytes);
        self.write(&bytes);
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    /// Reads frames up to and including the one that `is_last` picks.
    pub fn read_until(&mut self, mut is_last: impl FnMut(Frame<'_>) -> bool) {
        loop {
            let mut input = &self.buffer[self.unread.clone()];
            while let Some(frame) = Frame::take(&mut input, FRAME_MAX).unwrap() {
                self.unread.start = self.unread.end - input.len();
                if is_last(frame) {
                    return;
                }
            }
            self.read_more();
        }
    }

    fn read_more(&mut self) {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        match self.stream.read(&mut self.buffer[self.unread.end..]) {
            Ok(0) => panic!("the broker hung up"),
            // The kernel does not restart a read that has a timeout.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            size => self.unread.end += size.unwrap(),
        }
    }

    fn read_answer(&mut self) {
        self.read_until(|frame| {
            assert_eq!(frame.kind, FrameKind::Method);
            let answer = Method::decode(frame.payload).unwrap();
            assert!(!matches!(answer, Method::ChannelClose(_) | Method::ConnectionClose(_)), "{answer:?}");
            true
        });
    }
}
