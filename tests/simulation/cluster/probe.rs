//! A client that makes one request of one queue, and notes what comes of it. It reads only when it is asked to.

use std::collections::BTreeSet;

use rand::RngExt;
use shardmq::internals::{
    amqp::{Frame, Method, Outgoing, PROTOCOL_HEADER, method::*},
    catalog::DEFAULT_VHOST,
    model::NodeId,
};

use super::world::World;
use crate::{
    clients::write_handshake,
    machine::{End, Socket, SocketId},
    message::{Content, FRAME_MAX, Message, Number, Route},
    process::Envelope,
    topology::{DEAD, short},
};

#[derive(Default, Clone)]
pub struct Probe {
    pub node: NodeId,
    /// The last request has had its `-ok`.
    pub is_answered: bool,
    /// The channel was closed with this code.
    pub refusal: Option<u16>,
    pub confirmed: Option<Number>,
    pub received: BTreeSet<Number>,
    pub is_nacked: bool,
    pub is_cancelled: bool,
    pub has_ended: bool,
    socket: SocketId,
    incarnation: u64,
    answers_awaited: usize,
    published: Option<Number>,
}

impl Probe {
    /// Returns `None` unless the node takes clients.
    pub fn connect(id: NodeId, world: &mut World) -> Option<Self> {
        let host = world.hosts.get_mut(&id)?;
        let node = host.node.as_mut().filter(|node| node.catalog.takes_clients())?;
        let (socket, shard) = (host.machine.sockets.len(), world.random.random_range(0..node.shards.len()));
        let mut bytes = PROTOCOL_HEADER.to_vec();
        write_handshake(false, &mut bytes);
        ChannelOpen {}.encode(1, &mut bytes);
        ConfirmSelect { nowait: false }.encode(1, &mut bytes);
        host.machine.sockets.push(Socket { sent: bytes.into(), ..Socket::default() });
        node.shards[shard].inbox.push_back(Envelope::Connection(socket));
        Some(Self { node: id, socket, incarnation: node.cluster().incarnation, ..Self::default() })
    }

    /// Moves the connection to a new probe.
    pub fn take_over(&mut self) -> Self {
        let successor = self.clone();
        self.has_ended = true;
        successor
    }

    pub fn ask(&mut self, method: &(impl Outgoing + std::fmt::Debug), world: &mut World) {
        trace!("{} probe {}/{} > {method:?}", world.now.0, self.node, self.socket);
        let mut bytes = Vec::new();
        method.encode(1, &mut bytes);
        self.answers_awaited += 1;
        self.socket(world).sent.extend(bytes);
    }

    pub fn publish(&mut self, queue: &str, number: Number, world: &mut World) {
        trace!("{} probe {}/{} > message {number} to {queue}", world.now.0, self.node, self.socket);
        let mut bytes = Vec::new();
        Message::persistent(number, Route::To(DEAD), 20).encode_for("", queue, None, 1, &mut bytes);
        self.published = Some(number);
        self.socket(world).sent.extend(bytes);
    }

    pub fn close(&mut self, world: &mut World) {
        if !self.has_ended {
            self.has_ended = true;
            self.socket(world).client_end = End::Reset;
        }
    }

    /// Whether the queue is on the probe's own node, as far as that node knew last.
    pub fn is_on_host_of(&self, queue: &str, world: &World) -> bool {
        let Some(node) = &world.hosts[&self.node].node else { return false };
        let queue = node.catalog.vhost(&DEFAULT_VHOST.into()).unwrap().find_queue(short(queue));
        queue.is_some_and(|queue| !queue.address.is_relayed())
    }

    pub fn listen(&mut self, world: &mut World) {
        if self.has_ended {
            return;
        }
        let overheard = std::mem::take(&mut self.socket(world).overheard);
        let mut input = &overheard[..];
        let mut is_over = world.node(self.node).is_none_or(|node| node.cluster().incarnation != self.incarnation);
        while let Some(frame) = Frame::take(&mut input, FRAME_MAX).expect("the frames are whole") {
            let method = Method::decode(frame.payload).unwrap();
            trace!("  probe {}/{} < {method:?}", self.node, self.socket);
            match method {
                Method::QueueDeclareOk(_) | Method::QueueDeleteOk(_) | Method::BasicConsumeOk(_) => {
                    self.answers_awaited -= 1;
                    self.is_answered = self.answers_awaited == 0;
                }
                Method::BasicAck(_) => self.confirmed = self.published,
                Method::BasicNack(_) => self.is_nacked = true,
                Method::BasicDeliver(_) => {
                    self.received.insert(Content::take(&mut input).number());
                }
                Method::BasicCancel(_) => self.is_cancelled = true,
                Method::ChannelClose(close) => {
                    self.refusal = Some(close.reply_code);
                    is_over = true;
                }
                Method::ConnectionClose(_) => is_over = true,
                _ => {}
            }
        }
        if is_over || self.socket(world).is_hung_up {
            self.close(world);
        }
    }

    fn socket<'a>(&self, world: &'a mut World) -> &'a mut Socket {
        &mut world.hosts.get_mut(&self.node).expect("no node is replaced in such a story").machine.sockets[self.socket]
    }
}
