//! Splits a connection's bytes into frames, and passes each to the connection or to its channel.

use std::mem;

use bytes::Buf;

use super::{
    Channel, Connection, Context, Fault, Phase,
    handshake::{HandshakeStep, OFFER},
};
use crate::{
    amqp::{
        Exception, Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode, method::ConnectionUpdateSecretOk,
    },
    model::{ChannelAddress, Flow},
};

const CONNECTION_CLASS: u16 = 10;

impl Connection {
    /// Parses frames in place, and copies only the bytes that cannot be acted on yet.
    pub fn receive(&mut self, mut input: &[u8], context: &mut Context) {
        self.heartbeat.received(context.now);
        self.state.set_credit(context.credit());
        self.count_bytes(Flow::BytesIn, input.len(), context);
        while !self.unread.is_empty()
            && let size @ 1.. = self.missing().min(input.len())
            && let Some(completion) = input.split_off(..size)
        {
            self.unread.extend_from_slice(completion);
            self.read_unread(context);
        }
        if self.unread.is_empty() {
            self.read(&mut input, context);
        }
        if !self.ignores_input() {
            self.unread.extend_from_slice(input);
        }
    }

    pub(super) fn read_unread(&mut self, context: &mut Context) {
        if self.unread.is_empty() {
            return;
        }
        let mut unread = mem::take(&mut self.unread);
        let mut rest = &unread[..];
        self.read(&mut rest, context);
        if !rest.is_empty() && !self.ignores_input() {
            unread.advance(unread.len() - rest.len());
            self.unread = unread;
        }
    }

    pub(super) fn takes_frames(&self) -> bool {
        match &self.phase {
            Phase::Ending(ending) => ending.awaits_close_ok(),
            _ => self.login.is_none() && self.state.takes_input(),
        }
    }

    /// How many more bytes it takes before the unread ones can be acted on.
    pub(super) fn missing(&self) -> usize {
        match self.phase {
            Phase::Handshake { step: HandshakeStep::Header, .. } => {
                PROTOCOL_HEADER.len().saturating_sub(self.unread.len())
            }
            _ => Frame::missing(&self.unread),
        }
    }

    fn ignores_input(&self) -> bool {
        matches!(&self.phase, Phase::Ending(ending) if !ending.awaits_close_ok())
    }

    /// Acts on whole frames for as long as the connection wants input, and leaves the rest in `input`.
    fn read(&mut self, input: &mut &[u8], context: &mut Context) {
        if let Phase::Handshake { step: HandshakeStep::Header, .. } = self.phase {
            let Some(header) = input.split_off(..PROTOCOL_HEADER.len()) else { return };
            self.greet(header, context);
        }
        while self.takes_frames() {
            let frame_max = match self.phase {
                Phase::Handshake { .. } => OFFER.frame_max as usize,
                _ => self.state.output.frame_max(),
            };
            match Frame::take(input, frame_max) {
                Ok(None) => return,
                Ok(Some(frame)) if frame.channel != 0 && matches!(self.phase, Phase::Running) => {
                    self.read_channel(frame, input, context);
                }
                Ok(Some(frame)) => {
                    if let Err(exception) = self.handle_own_frame(frame, context) {
                        self.fail(Fault::in_frame(exception, frame), context.now);
                    }
                }
                Err(error) => return self.lose_framing(error, context.now),
            }
        }
        self.state.was_congested |= self.state.is_congested();
    }

    /// Gives a channel `frame`, and as many of the next frames as are its own.
    fn read_channel<'a>(&mut self, frame: Frame<'a>, input: &mut &'a [u8], context: &mut Context) {
        let (number, channel_max) = (frame.channel, self.state.channel_max);
        if number > channel_max {
            let refusal = format_args!("channel {number} is above the negotiated channel_max ({channel_max})");
            return self.fail(Fault::in_frame(ReplyCode::NotAllowed.because(refusal), frame), context.now);
        }
        let address = ChannelAddress { connection: self.state.id, number };
        let channel =
            self.channels.entry(number).or_insert_with(|| Box::new(Channel::new(address, self.state.vhost_id)));
        let result = channel.read(frame, input, &mut self.state, context);
        self.finish_step(number, result, context);
    }

    fn handle_own_frame(&mut self, frame: Frame<'_>, context: &mut Context) -> Result<(), Exception> {
        if let Phase::Ending(_) = self.phase {
            self.await_close_ok(frame, context.now);
            return Ok(());
        }
        let method = match (frame.kind, frame.channel) {
            (FrameKind::Heartbeat, 0) => return Ok(()),
            (FrameKind::Method, 0) => Method::decode(frame.payload)?,
            (_, 0) => return Err(ReplyCode::UnexpectedFrame.because("content on channel 0")),
            _ => return Err(ReplyCode::UnexpectedFrame.because("a channel's frame before connection.open")),
        };
        match (method, &self.phase) {
            (Method::ConnectionClose(_), _) => self.close_for_client(context.now),
            (_, &Phase::Handshake { step, .. }) => self.continue_handshake(step, method, context)?,
            (Method::ConnectionUpdateSecret(_), _) => self.state.send(0, &ConnectionUpdateSecretOk {}),
            (Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_), _) => {}
            _ => {
                let class = if MethodId::of(frame.payload).class == CONNECTION_CLASS {
                    "an open connection"
                } else {
                    "channel 0"
                };
                return Err(ReplyCode::ChannelError.because(format_args!("unexpected {} on {class}", method.label())));
            }
        }
        Ok(())
    }
}

impl Fault {
    #[cold]
    pub(super) fn in_frame(exception: Exception, frame: Frame<'_>) -> Self {
        let names_method = frame.kind == FrameKind::Method && exception.code() != ReplyCode::FrameError;
        Self { exception, method: if names_method { MethodId::of(frame.payload) } else { MethodId::default() } }
    }
}
