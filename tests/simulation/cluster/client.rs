//! A client with one channel in confirm mode. It speaks real frames.

use std::collections::{BTreeMap, VecDeque};

use shardmq::internals::{
    amqp::{Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER, Table, method::*},
    model::NodeId,
};

use super::{ledger::Ledger, queues::Queue};
use crate::{
    clients::write_handshake,
    machine::{End, Socket, SocketId},
    message::{Content, FRAME_MAX, Number},
    topology::short,
};

pub struct Client {
    pub id: usize,
    pub node: NodeId,
    pub socket: SocketId,
    /// It sends nothing more.
    pub is_ending: bool,
    /// Its node has, since it connected.
    pub has_lost_a_link: bool,
    pub consuming: Option<Queue>,
    /// By tag.
    pub held: BTreeMap<u64, (Queue, Number)>,
    /// By their number on the channel.
    pub unconfirmed: BTreeMap<u64, Number>,
    pub awaited: VecDeque<Awaited>,
    published: u64,
    unsent: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub enum Awaited {
    Anything,
    Get(Queue),
    Bind(usize),
}

/// What the rest of the simulation must know about.
pub enum News {
    Confirmed(Number),
    Delivered(Queue),
    Bound(usize),
}

impl Client {
    pub fn new(id: usize, node: NodeId, socket: SocketId) -> Self {
        let mut unsent = PROTOCOL_HEADER.to_vec();
        write_handshake(false, &mut unsent);
        let (held, unconfirmed, awaited) = Default::default();
        let mut client = Self {
            id,
            node,
            socket,
            is_ending: false,
            has_lost_a_link: false,
            consuming: None,
            held,
            unconfirmed,
            awaited,
            published: 0,
            unsent,
        };
        client.ask(&ChannelOpen {}, Awaited::Anything);
        client.ask(&ConfirmSelect { nowait: false }, Awaited::Anything);
        client
    }

    pub fn ask(&mut self, method: &(impl Outgoing + std::fmt::Debug), awaited: Awaited) {
        trace!("  client {} > {method:?}", self.id);
        method.encode(1, &mut self.unsent);
        self.awaited.push_back(awaited);
    }

    /// Without a queue, it goes to `amq.fanout`.
    pub fn publish(&mut self, queue: Option<Queue>, size: usize, is_urgent: bool, ledger: &mut Ledger) {
        let queues = queue.as_ref().map_or(&Queue::FANNED[..], std::slice::from_ref);
        let route = queue.map_or(("amq.fanout", ""), |queue| ("", queue.name()));
        self.publish_to(route, queues, size, is_urgent, ledger);
    }

    /// Only the binding with this number takes it to its queue.
    pub fn publish_by_binding(&mut self, number: usize, ledger: &mut Ledger) {
        self.publish_to(("amq.direct", &number.to_string()), &[Queue::Work], 20, false, ledger);
    }

    pub fn bind(&mut self, number: usize) {
        let (queue, exchange, key) = (short(Queue::Work.name()), short("amq.direct"), number.to_string());
        let bind = QueueBind { queue, exchange, routing_key: short(&key), nowait: false, arguments: Table::default() };
        self.ask(&bind, Awaited::Bind(number));
    }

    fn publish_to(
        &mut self,
        (exchange, key): (&str, &str),
        queues: &[Queue],
        size: usize,
        is_urgent: bool,
        ledger: &mut Ledger,
    ) {
        // The backlog's order is checked, so its messages have one priority.
        let priority = (is_urgent && !queues.contains(&Queue::Backlog)).then_some(9);
        let message = ledger.publish(self.id, queues, size, priority);
        trace!("  client {} > message {} to {queues:?}", self.id, message.number);
        message.encode_for(exchange, key, None, 1, &mut self.unsent);
        self.published += 1;
        self.unconfirmed.insert(self.published, message.number);
    }

    pub fn consume(&mut self, queue: Queue, prefetch_count: u16, global: bool) {
        self.ask(&BasicQos { prefetch_size: 0, prefetch_count, global }, Awaited::Anything);
        let (name, arguments) = (short(queue.name()), Table::default());
        self.ask(&BasicConsume { queue: name, consumer_tag: name, arguments, ..Default::default() }, Awaited::Anything);
        self.consuming = Some(queue);
    }

    pub fn cancel(&mut self) {
        if let Some(queue) = self.consuming.take() {
            self.ask(&BasicCancel { consumer_tag: short(queue.name()), nowait: false }, Awaited::Anything);
        }
    }

    /// `requeue` is None for an acknowledgement.
    pub fn settle(&mut self, delivery_tag: u64, requeue: Option<bool>, ledger: &mut Ledger) {
        let (queue, number) = self.held.remove(&delivery_tag).expect("it is held");
        trace!("  client {} > settles {number} of {queue:?}, requeue {requeue:?}", self.id);
        // Only this queue keeps what is rejected.
        match requeue.map(|requeue| requeue || queue != Queue::Work) {
            None => BasicAck { delivery_tag, multiple: false }.encode(1, &mut self.unsent),
            Some(requeue) => BasicReject { delivery_tag, requeue }.encode(1, &mut self.unsent),
        }
        if requeue.is_none() || (requeue == Some(false) && queue == Queue::Work) {
            ledger.settle(queue, number, requeue.is_some());
        }
    }

    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_ending, true) {
            ConnectionClose::default().encode(0, &mut self.unsent);
        }
    }

    /// Whether a queue may have taken back a delivery that the client has yet to read.
    fn may_be_late(&self) -> bool {
        self.is_ending || self.has_lost_a_link
    }

    pub fn flush(&mut self, socket: &mut Socket) {
        socket.sent.extend(self.unsent.drain(..).filter(|_| socket.client_end == End::Open));
    }

    pub fn listen(&mut self, socket: &mut Socket, ledger: &mut Ledger, news: &mut Vec<News>) {
        let overheard = std::mem::take(&mut socket.overheard);
        let mut input = &overheard[..];
        while let Some(frame) = Frame::take(&mut input, FRAME_MAX).expect("the frames are whole") {
            require!(frame.kind == FrameKind::Method, Protocol, "{frame:?} in place of a method");
            let method = Method::decode(frame.payload).unwrap();
            let content =
                matches!(method, Method::BasicDeliver(_) | Method::BasicGetOk(_)).then(|| Content::take(&mut input));
            trace!("  client {} < {method:?} {:?}", self.id, content.as_ref().map(Content::number));
            match method {
                Method::ConnectionClose(close) => {
                    // The node is drained, or a change has found no majority.
                    require!(matches!(close.reply_code, 320 | 541), Protocol, "{close:?}");
                    ledger.coverage.count_if(close.reply_code == 541, "refused for want of a majority");
                    (self.is_ending, socket.client_end) = (true, End::Closed);
                }
                Method::ConnectionCloseOk(_) => socket.client_end = End::Closed,
                _ if frame.channel == 0 => {}
                method => self.hear(method, content, ledger, news),
            }
        }
        self.is_ending |= socket.is_hung_up;
        self.flush(socket);
    }

    fn hear(&mut self, method: Method<'_>, content: Option<Content<'_>>, ledger: &mut Ledger, news: &mut Vec<News>) {
        match (method, content) {
            (Method::BasicAck(BasicAck { delivery_tag, multiple }), _) => {
                require!(self.unconfirmed.contains_key(&delivery_tag), Confirm, "{delivery_tag} is answered twice");
                let first = if multiple { 0 } else { delivery_tag };
                for (_, number) in self.unconfirmed.extract_if(first..=delivery_tag, |_, _| true) {
                    ledger.confirm(number);
                    news.push(News::Confirmed(number));
                }
            }
            (Method::BasicNack(BasicNack { delivery_tag, .. }), _) => {
                require!(self.unconfirmed.remove(&delivery_tag).is_some(), Confirm, "{delivery_tag} is answered twice");
                ledger.coverage.count("publish refused");
            }
            (Method::BasicDeliver(delivery), Some(content)) => {
                let queue = Queue::named(delivery.consumer_tag.as_bytes());
                let number = ledger.deliver(queue, &content, delivery.redelivered, self.may_be_late());
                self.held.insert(delivery.delivery_tag, (queue, number));
                news.push(News::Delivered(queue));
            }
            (Method::BasicCancel(cancel), _) => {
                let queue = Queue::named(cancel.consumer_tag.as_bytes());
                require!(
                    matches!(queue, Queue::Classic | Queue::Passing),
                    Protocol,
                    "{queue:?} has cancelled a consumer"
                );
                self.consuming.take_if(|consumed| *consumed == queue);
            }
            (Method::ChannelClose(close), _) => {
                // A queue is out of reach, or deleted.
                require!(close.reply_code == 404, Protocol, "{close:?}");
                self.close();
            }
            (answer, content) => match (self.awaited.pop_front(), answer, content) {
                (Some(Awaited::Get(queue)), Method::BasicGetOk(got), Some(content)) => {
                    let number = ledger.deliver(queue, &content, got.redelivered, self.may_be_late());
                    self.held.insert(got.delivery_tag, (queue, number));
                }
                (Some(Awaited::Bind(binding)), Method::QueueBindOk(_), _) => news.push(News::Bound(binding)),
                (Some(Awaited::Get(_)), Method::BasicGetEmpty(_), _) | (Some(Awaited::Anything), _, None) => {}
                (awaited, answer, _) => broken!(Protocol, "{answer:?} in place of {awaited:?}"),
            },
        }
    }
}
