//! A client with one channel in confirm mode. It speaks real frames.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use shardmq::internals::{
    amqp::{Frame, FrameKind, Method, Outgoing, PROTOCOL_HEADER, Table, TableBuf, Value, method::*},
    model::NodeId,
};

use super::{
    ledger::Ledger,
    queues::{DELAYED_EXCHANGE, Queue},
    work::{Answer, Delivery, Features, Job, Subscription, WorkFlaw, milliseconds},
};
use crate::{
    clients::write_handshake,
    machine::{End, Socket, SocketId},
    message::{Content, FRAME_MAX, Message, Number, Route},
    topology::{DEAD, short},
};

/// An idle consumer with an ack time-out and no prefetch would get the same messages for ever.
const TIMED_PREFETCH: u16 = 8;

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
    /// These are the delivery tags of the unconfirmed extensions, by their number on the channel.
    pub extensions: BTreeMap<u64, u64>,
    pub awaited: VecDeque<Awaited>,
    features: Features,
    /// This is the last one that the broker has confirmed.
    subscription: Option<Subscription>,
    subscriptions: usize,
    has_global_prefetch: bool,
    published: u64,
    unsent: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub enum Awaited {
    Anything,
    Get(Queue),
    Consume(Subscription),
    Bind(usize),
}

/// What the rest of the simulation must know about.
pub enum News {
    Confirmed(Number),
    Delivered(Delivery),
    Bound(usize),
}

impl Client {
    pub fn new(id: usize, node: NodeId, socket: SocketId, features: Features) -> Self {
        let mut unsent = PROTOCOL_HEADER.to_vec();
        write_handshake(false, &mut unsent);
        let (held, unconfirmed, extensions, awaited) = Default::default();
        let mut client = Self {
            id,
            node,
            socket,
            is_ending: false,
            has_lost_a_link: false,
            consuming: None,
            held,
            unconfirmed,
            extensions,
            awaited,
            features,
            subscription: None,
            subscriptions: 0,
            has_global_prefetch: false,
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
        self.publish_job(queue, size, is_urgent, Job::default(), ledger);
    }

    pub fn publish_job(&mut self, queue: Option<Queue>, size: usize, is_urgent: bool, job: Job, ledger: &mut Ledger) {
        let exchange = if job.is_for_exchange() { DELAYED_EXCHANGE } else { "" };
        let route = queue.map_or(("amq.fanout", ""), |queue| (exchange, queue.name()));
        self.publish_to(route, queue, size, is_urgent, job, ledger);
    }

    /// Only the binding with this number takes it to its queue.
    pub fn publish_by_binding(&mut self, number: usize, ledger: &mut Ledger) {
        self.publish_to(("amq.direct", &number.to_string()), Some(Queue::Work), 20, false, Job::default(), ledger);
    }

    pub fn bind(&mut self, number: usize) {
        let (queue, exchange, key) = (short(Queue::Work.name()), short("amq.direct"), number.to_string());
        let bind = QueueBind { queue, exchange, routing_key: short(&key), nowait: false, arguments: Table::default() };
        self.ask(&bind, Awaited::Bind(number));
    }

    fn publish_to(
        &mut self,
        (exchange, key): (&str, &str),
        queue: Option<Queue>,
        size: usize,
        is_urgent: bool,
        job: Job,
        ledger: &mut Ledger,
    ) {
        // The backlog's order is checked, so its messages have one priority.
        let priority = (is_urgent && queue.is_some_and(|queue| queue != Queue::Backlog)).then_some(9);
        let message = ledger.publish(self.id, queue, size, priority, job);
        trace!("  client {} > message {} to {queue:?}, {job:?}", self.id, message.number);
        message.encode_for(exchange, key, job.headers(message.number, ledger), 1, &mut self.unsent);
        self.published += 1;
        self.unconfirmed.insert(self.published, message.number);
    }

    pub fn consume(&mut self, queue: Queue, prefetch_count: u16, global: bool) {
        self.consume_with(queue, prefetch_count, global, None);
    }

    /// The consumer's `own_timeout` overrides its queue's ack time-out.
    pub fn consume_with(&mut self, queue: Queue, prefetch: u16, global: bool, own_timeout: Option<Duration>) {
        let ack_timeout = own_timeout.or(self.features.of(queue).ack_timeout);
        let prefetch_count = if ack_timeout.is_some() && prefetch == 0 { TIMED_PREFETCH } else { prefetch };
        self.ask(&BasicQos { prefetch_size: 0, prefetch_count, global }, Awaited::Anything);
        self.has_global_prefetch |= global;
        self.subscriptions += 1;
        let prefetch = (!self.has_global_prefetch).then_some(prefetch_count);
        let awaited = Awaited::Consume(Subscription { serial: self.subscriptions, prefetch, ack_timeout });
        let arguments = TableBuf::from_iter(own_timeout.map(|it| (short("x-ack-timeout"), milliseconds(it))));
        let (name, arguments) = (short(queue.name()), arguments.as_table());
        self.ask(&BasicConsume { queue: name, consumer_tag: name, arguments, ..Default::default() }, awaited);
        self.consuming = Some(queue);
    }

    pub fn cancel(&mut self) {
        if let Some(queue) = self.consuming.take() {
            self.ask(&BasicCancel { consumer_tag: short(queue.name()), nowait: false }, Awaited::Anything);
        }
    }

    /// `requeue` is None for an acknowledgement.
    pub fn settle(&mut self, delivery_tag: u64, requeue: Option<bool>, ledger: &mut Ledger) {
        let answer = match requeue {
            None => Answer::Ack,
            // Only this queue keeps what is rejected.
            Some(false) if self.held[&delivery_tag].0 == Queue::Work => Answer::DeadLetter,
            Some(_) => Answer::Fail,
        };
        self.answer(delivery_tag, answer, ledger);
    }

    pub fn answer(&mut self, delivery_tag: u64, answer: Answer, ledger: &mut Ledger) {
        let (queue, number) = self.held.remove(&delivery_tag).expect("it is held");
        trace!("  client {} > settles {number} of {queue:?}: {answer:?}", self.id);
        let out = &mut self.unsent;
        match answer {
            Answer::Ack => BasicAck { delivery_tag, multiple: false }.encode(1, out),
            Answer::DeadLetter => BasicReject { delivery_tag, requeue: false }.encode(1, out),
            Answer::Fail => BasicReject { delivery_tag, requeue: true }.encode(1, out),
            Answer::Return => BasicNack { delivery_tag, multiple: false, requeue: true }.encode(1, out),
        }
        ledger.settle((self.id, delivery_tag), queue, number, answer);
    }

    pub fn extend(&mut self, delivery_tag: u64, timeout: Duration, ledger: &mut Ledger) {
        trace!("  client {} > extends {:?} by {timeout:?}", self.id, self.held[&delivery_tag]);
        ledger.attempts.extend((self.id, delivery_tag), ledger.now + timeout);
        let timeout = if self.features.flaw == Some(WorkFlaw::ShortExtension) { timeout / 10 } else { timeout };
        let headers = TableBuf::default()
            .with("delivery-tag", Value::I64(delivery_tag as i64))
            .with("timeout", milliseconds(timeout));
        let message = Message::persistent(0, Route::To(DEAD), 0);
        message.encode_for("", "amq.shardmq.extend", Some(headers), 1, &mut self.unsent);
        self.published += 1;
        self.extensions.insert(self.published, delivery_tag);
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

    fn receive(
        &mut self,
        queue: Queue,
        tag: u64,
        redelivered: bool,
        content: &Content<'_>,
        ledger: &mut Ledger,
    ) -> Delivery {
        let number = ledger.deliver(queue, content, redelivered, self.may_be_late());
        self.held.insert(tag, (queue, number));
        let count = content.properties.headers.and_then(|headers| headers.get("x-delivery-count")?.as_integer());
        Delivery {
            id: (self.id, tag),
            queue,
            number,
            redelivered,
            returns: count.unwrap_or(0) as u32,
            subscription: None,
        }
    }

    fn hear(&mut self, method: Method<'_>, content: Option<Content<'_>>, ledger: &mut Ledger, news: &mut Vec<News>) {
        match (method, content) {
            (Method::BasicAck(BasicAck { delivery_tag, multiple }), _) => {
                let is_open =
                    self.unconfirmed.contains_key(&delivery_tag) || self.extensions.contains_key(&delivery_tag);
                require!(is_open, Confirm, "{delivery_tag} is answered twice");
                let first = if multiple { 0 } else { delivery_tag };
                for (_, tag) in self.extensions.extract_if(first..=delivery_tag, |_, _| true) {
                    ledger.attempts.confirm_extension((self.id, tag), true, ledger.now, &mut ledger.coverage);
                }
                for (_, number) in self.unconfirmed.extract_if(first..=delivery_tag, |_, _| true) {
                    ledger.confirm(number);
                    news.push(News::Confirmed(number));
                }
            }
            (Method::BasicNack(nack), _) if let Some(tag) = self.extensions.remove(&nack.delivery_tag) => {
                ledger.attempts.confirm_extension((self.id, tag), false, ledger.now, &mut ledger.coverage);
            }
            (Method::BasicNack(BasicNack { delivery_tag, .. }), _) => {
                require!(self.unconfirmed.remove(&delivery_tag).is_some(), Confirm, "{delivery_tag} is answered twice");
                ledger.coverage.count("publish refused");
            }
            (Method::BasicDeliver(delivery), Some(content)) => {
                let queue = Queue::named(delivery.consumer_tag.as_bytes());
                let delivery = self.receive(queue, delivery.delivery_tag, delivery.redelivered, &content, ledger);
                news.push(News::Delivered(Delivery { subscription: self.subscription, ..delivery }));
            }
            (Method::BasicCancel(cancel), _) => {
                let queue = Queue::named(cancel.consumer_tag.as_bytes());
                require!(
                    matches!(queue, Queue::Classic | Queue::Passing),
                    Protocol,
                    "{queue:?} has cancelled a consumer"
                );
                // A consumer that is not confirmed yet has the tag of the one that has been cancelled.
                if !self.awaited.iter().any(|awaited| matches!(awaited, Awaited::Consume(_))) {
                    self.consuming.take_if(|consumed| *consumed == queue);
                }
            }
            (Method::ChannelClose(close), _) => {
                // A queue is out of reach, or deleted.
                require!(close.reply_code == 404, Protocol, "{close:?}");
                self.close();
            }
            (answer, content) => match (self.awaited.pop_front(), answer, content) {
                (Some(Awaited::Get(queue)), Method::BasicGetOk(got), Some(content)) => {
                    news.push(News::Delivered(self.receive(
                        queue,
                        got.delivery_tag,
                        got.redelivered,
                        &content,
                        ledger,
                    )));
                }
                (Some(Awaited::Consume(subscription)), Method::BasicConsumeOk(_), _) => {
                    self.subscription = Some(subscription)
                }
                (Some(Awaited::Bind(binding)), Method::QueueBindOk(_), _) => news.push(News::Bound(binding)),
                (Some(Awaited::Get(_)), Method::BasicGetEmpty(_), _) | (Some(Awaited::Anything), _, None) => {}
                (awaited, answer, _) => broken!(Protocol, "{answer:?} in place of {awaited:?}"),
            },
        }
    }
}
