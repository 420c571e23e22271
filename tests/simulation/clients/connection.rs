//! One client's connection.

use std::collections::{BTreeMap, BTreeSet};

use shardmq::internals::amqp::{
    Frame, FrameKind, LongStr, Method, Outgoing, PROTOCOL_HEADER, ReplyCode, TableBuf, Value, method::*,
};

use super::{Channel, Mode, Wire};
use crate::{
    machine::{End, Socket, SocketId},
    message::{Content, FRAME_MAX},
    model::Model,
    process::{PASSWORD, USER},
    topology::short,
};

pub struct Connection {
    pub state: State,
    pub channels: BTreeMap<u16, Channel>,
    /// The codes with which the broker has been given cause to close it.
    pub causes: Vec<ReplyCode>,
    /// It has heartbeats to miss, or has left its deliveries unread.
    pub may_time_out: bool,
    socket: SocketId,
    channels_opened: u64,
    /// Channels that both sides closed at once, and whose `close-ok` is still to come.
    crossed: BTreeSet<u16>,
    unsent: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Opening,
    Open,
    /// The client sends nothing more.
    Ending,
}

impl Connection {
    /// Sends the whole handshake without waiting for any answer.
    pub fn open(socket: SocketId, has_heartbeat: bool) -> Self {
        let mut unsent = PROTOCOL_HEADER.to_vec();
        write_handshake(has_heartbeat, &mut unsent);
        let (channels, causes, crossed) = Default::default();
        Self {
            state: State::Opening,
            channels,
            causes,
            may_time_out: has_heartbeat,
            socket,
            channels_opened: 0,
            crossed,
            unsent,
        }
    }

    /// Takes the lowest free number, so that late mail for an earlier channel would hit this one.
    pub fn open_channel(&mut self, mode: Mode, model: &mut Model) -> u16 {
        let number = (1..).find(|it| !self.channels.contains_key(it) && !self.crossed.contains(it)).unwrap();
        self.channels_opened += 1;
        let id = self.socket as u64 * 1000 + self.channels_opened;
        self.channels.insert(number, Channel::open(id, number, mode, &mut Wire { bytes: &mut self.unsent, model }));
        number
    }

    pub fn channel<'a>(&'a mut self, number: u16, model: &'a mut Model) -> (&'a mut Channel, Wire<'a>) {
        (self.channels.get_mut(&number).expect("the channel is there"), Wire { bytes: &mut self.unsent, model })
    }

    pub fn close(&mut self) {
        self.send_last(&ConnectionClose::default());
    }

    pub fn break_protocol(&mut self) {
        self.causes.push(ReplyCode::ChannelError);
        self.send_last(&TxSelect {});
    }

    pub fn drop_socket(&mut self, socket: &mut Socket, end: End) {
        trace!("socket {} is {end:?}", self.socket);
        (self.state, socket.client_end) = (State::Ending, end);
    }

    pub fn flush(&mut self, socket: &mut Socket) {
        if socket.client_end == End::Open {
            socket.sent.extend(&self.unsent);
        }
        self.unsent.clear();
    }

    pub(super) fn listen(&mut self, socket: &mut Socket, model: &mut Model) {
        let overheard = std::mem::take(&mut socket.overheard);
        let mut input = &overheard[..];
        while !input.is_empty() {
            match Frame::take(&mut input, FRAME_MAX) {
                Ok(Some(frame @ Frame { kind: FrameKind::Heartbeat, .. })) => frame.encode(&mut self.unsent),
                Ok(Some(Frame { kind: FrameKind::Method, channel, payload })) => {
                    let method = Method::decode(payload).unwrap();
                    let has_content =
                        matches!(method, Method::BasicDeliver(_) | Method::BasicGetOk(_) | Method::BasicReturn(_));
                    let content = has_content.then(|| Content::take(&mut input));
                    trace!("  {}/{channel} < {method:?} {:?}", self.socket, content.as_ref().map(Content::number));
                    match channel {
                        0 => self.hear(method, socket, model),
                        _ => self.pass_on(channel, method, content, model),
                    }
                }
                other => broken!(Protocol, "{other:?} in place of a method"),
            }
        }
        self.flush(socket);
        if socket.is_hung_up {
            require!(self.may_time_out || self.state != State::Open, Protocol, "socket {} was hung up", self.socket);
            self.state = State::Ending;
        }
        if socket.is_forgotten {
            self.end(model);
        }
    }

    pub(super) fn end(&mut self, model: &mut Model) {
        std::mem::take(&mut self.channels).into_values().for_each(|channel| channel.end(model));
    }

    fn hear(&mut self, method: Method<'_>, socket: &mut Socket, model: &mut Model) {
        match method {
            Method::ConnectionStart(_) | Method::ConnectionTune(_) | Method::ConnectionUnblocked(_) => {}
            Method::ConnectionBlocked(_) => model.coverage.count("publisher blocked"),
            Method::ConnectionOpenOk(_) if self.state == State::Opening => self.state = State::Open,
            Method::ConnectionOpenOk(_) => {}
            Method::ConnectionClose(close) => {
                require!(self.causes.iter().any(|code| *code as u16 == close.reply_code), Protocol, "{close:?}");
                self.send_last(&ConnectionCloseOk {});
            }
            Method::ConnectionCloseOk(_) => self.drop_socket(socket, End::Closed),
            _ => broken!(Protocol, "{method:?} on channel 0"),
        }
    }

    fn pass_on(&mut self, number: u16, method: Method<'_>, content: Option<Content<'_>>, model: &mut Model) {
        if matches!(method, Method::ChannelCloseOk(_)) && self.crossed.remove(&number) {
            return;
        }
        let Some(channel) = self.channels.get_mut(&number) else { broken!(Protocol, "{method:?} on a closed channel") };
        channel.hear(method, content, model);
        if let Method::ChannelClose(_) = method {
            self.crossed.extend(channel.has_asked_to_close().then_some(number));
            if self.state != State::Ending {
                ChannelCloseOk {}.encode(number, &mut self.unsent);
            }
        }
        if let Method::ChannelClose(_) | Method::ChannelCloseOk(_) = method {
            self.channels.remove(&number).into_iter().for_each(|channel| channel.end(model));
        }
    }

    fn send_last(&mut self, method: &(impl Outgoing + std::fmt::Debug)) {
        trace!("  {}/0 > {method:?}", self.socket);
        method.encode(0, &mut self.unsent);
        self.state = State::Ending;
    }
}

pub fn write_handshake(has_heartbeat: bool, unsent: &mut Vec<u8>) {
    let wanted = ["consumer_cancel_notify", "connection.blocked"];
    let wanted: TableBuf = wanted.into_iter().map(|name| (short(name), Value::Bool(true))).collect();
    ConnectionStartOk {
        client_properties: TableBuf::default().with("capabilities", Value::Table(wanted.as_table())).as_table(),
        mechanism: short("PLAIN"),
        response: LongStr(format!("\0{USER}\0{PASSWORD}").as_bytes()),
        locale: short("en_US"),
    }
    .encode(0, unsent);
    ConnectionTuneOk { channel_max: 64, frame_max: FRAME_MAX as u32, heartbeat: has_heartbeat.into() }
        .encode(0, unsent);
    ConnectionOpen { vhost: short("/") }.encode(0, unsent);
}
