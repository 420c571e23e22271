//! Frames and the session: two clients send sound methods, harmed ones and garbage to a whole broker.
//!
//! The broker must answer only with sound frames, let go of every session, and leave a folder without damage.

use std::time::Duration;

use shardmq::internals::{
    amqp::{LongStr, Method, PROTOCOL_HEADER, method::*},
    model::ConnectionId,
    store,
};

use super::{
    broker::{self, Broker, SHARDS},
    content::{self, EXCHANGES, KEYS, QUEUES, frame},
    disk::MemoryDisk,
    input::Input,
    socket::Socket,
};

const KINDS: &[&str] =
    &["direct", "fanout", "topic", "headers", "x-consistent-hash", "x-local-random", "x-delayed-message"];
const TAGS: &[&str] = &["", "", "t", "u"];

/// Gives the number of messages that were delivered.
pub fn run(bytes: &[u8]) -> usize {
    let (input, disk) = (&mut Input(bytes), MemoryDisk::default());
    let (mut broker, mut clients) = (Broker::start(&disk, broker::catalog()).unwrap(), [None::<ConnectionId>; 2]);
    while !input.is_empty() {
        let client = &mut clients[input.below(2)];
        let id = match client.map(|id| (id, broker.sockets.get_mut(&id).unwrap())) {
            Some((id, socket)) if !socket.is_closed && !socket.has_ended => id,
            last => {
                last.into_iter().for_each(|(_, socket)| socket.has_ended = true);
                *client.insert(broker.connect(input.below(SHARDS), opening(input)))
            }
        };
        let socket = broker.sockets.get_mut(&id).unwrap();
        match input.below(64) {
            0 => socket.has_ended = true,
            1 => socket.is_stalled = input.flag(),
            2 => broker.set_alarm(input.one_in(3)),
            3..8 => broker.wait(Duration::from_millis(input.pick(&[1, 3, 250, 250, 1100, 11_000, 2_000_000]))),
            8..14 => drop(broker.turn(input.below(SHARDS), input.pick(&[usize::MAX, 1, 7, 40]))),
            14..26 => broker.settle(),
            _ => send(socket, input),
        }
    }
    broker.settle();
    let (deliveries, catalog) = (broker.sockets.values().map(|socket| socket.deliveries).sum(), broker.catalog.clone());
    broker.stop();
    assert!(store::check(&disk).unwrap().damaged.is_empty());
    store::recover(&disk, catalog.next_queue_id(), |_| true).unwrap();
    deliveries
}

fn opening(input: &mut Input<'_>) -> Vec<u8> {
    let mut bytes = Socket::handshake(input.pick(&[131_072, 131_072, 4096]), input.pick(&[0, 0, 1]));
    match input.below(16) {
        13 => input.harm(&mut bytes),
        14 => bytes = input.bytes(256).into(),
        15 => {
            let (properties, mechanism) = (content::table(input), input.name(&["PLAIN", "AMQPLAIN", "EXTERNAL"]));
            let (response, client_properties) = (LongStr(input.bytes(64)), properties.as_table());
            let start = ConnectionStartOk { client_properties, mechanism, response, ..Default::default() };
            bytes = [&PROTOCOL_HEADER[..], &frame(0, &start)].concat();
        }
        _ => {}
    }
    bytes
}

fn send(socket: &mut Socket, input: &mut Input<'_>) {
    let channel = if input.one_in(128) { input.number(10) as u16 } else { input.pick(&[1, 1, 2]) };
    if socket.closed_channels.remove(&channel) {
        socket.unsent.extend([frame(channel, &ChannelCloseOk {}), frame(channel, &ChannelOpen {})].concat());
    }
    let mut bytes = match input.below(64) {
        0..20 => {
            let exchange = if input.one_in(3) { input.name(EXCHANGES) } else { Default::default() };
            let publish =
                BasicPublish { exchange, routing_key: input.name(KEYS), mandatory: input.flag(), immediate: false };
            content::message(channel, &publish, input)
        }
        20 => [frame(channel, &ChannelClose::default()), frame(channel, &ChannelOpen {})].concat(),
        21 if input.one_in(3) => frame(0, &ConnectionClose::default()),
        22 => content::garbage(channel, input),
        23..38 => declaration(channel, input),
        _ => consumption(channel, input),
    };
    if input.one_in(64) {
        input.harm(&mut bytes);
    }
    socket.unsent.extend(bytes);
}

fn declaration(channel: u16, input: &mut Input<'_>) -> Vec<u8> {
    let (table, queue, exchange) = (content::table(input), input.name(QUEUES), input.name(EXCHANGES));
    let (arguments, routing_key, bits) = (table.as_table(), input.name(KEYS), input.byte());
    let [durable, nowait] = [bits & 1 == 1, bits & 2 == 2];
    let [passive, auto_delete, exclusive, internal] = [0, 1, 2, 3].map(|rare| bits >> 5 == rare + 4);
    let (source, destination) = (exchange, input.name(EXCHANGES));
    let method = match input.below(16) {
        0..5 => {
            Method::QueueDeclare(QueueDeclare { queue, passive, durable, exclusive, auto_delete, nowait, arguments })
        }
        5 | 6 => {
            let kind = input.name(KINDS);
            let declare =
                ExchangeDeclare { exchange, kind, passive, durable, auto_delete, internal, nowait, arguments };
            Method::ExchangeDeclare(declare)
        }
        7..10 => Method::QueueBind(QueueBind { queue, exchange, routing_key, nowait, arguments }),
        10 => Method::QueueUnbind(QueueUnbind { queue, exchange, routing_key, arguments }),
        11 => Method::ExchangeBind(ExchangeBind { destination, source, routing_key, nowait, arguments }),
        12 => Method::ExchangeUnbind(ExchangeUnbind { destination, source, routing_key, nowait, arguments }),
        13 => Method::ExchangeDelete(ExchangeDelete { exchange, if_unused: durable, nowait }),
        14 => Method::QueueDelete(QueueDelete { queue, if_unused: passive, if_empty: durable, nowait }),
        _ => Method::QueuePurge(QueuePurge { queue, nowait }),
    };
    frame(channel, &method)
}

fn consumption(channel: u16, input: &mut Input<'_>) -> Vec<u8> {
    let (queue, consumer_tag, delivery_tag) = (input.name(QUEUES), input.name(TAGS), input.number(5));
    let (bits, table) = (input.byte(), content::table(input));
    let [no_ack, nowait, multiple, requeue] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
    let (exclusive, arguments) = (bits >> 4 == 15, table.as_table());
    let method = match input.below(24) {
        0..5 => {
            let consume = BasicConsume { queue, consumer_tag, no_local: false, no_ack, exclusive, nowait, arguments };
            Method::BasicConsume(consume)
        }
        5 | 6 => Method::BasicCancel(BasicCancel { consumer_tag, nowait }),
        7..10 => Method::BasicGet(BasicGet { queue, no_ack }),
        10 | 11 => Method::BasicAck(BasicAck { delivery_tag, multiple }),
        12..15 => Method::BasicNack(BasicNack { delivery_tag, multiple, requeue }),
        15 => Method::BasicReject(BasicReject { delivery_tag, requeue }),
        16 => Method::BasicRecover(BasicRecover { requeue: !exclusive }),
        17 | 18 => {
            Method::BasicQos(BasicQos { prefetch_size: 0, prefetch_count: delivery_tag as u16, global: multiple })
        }
        19 => Method::ConfirmSelect(ConfirmSelect { nowait }),
        20 => Method::TxSelect(TxSelect {}),
        21 | 22 => Method::TxCommit(TxCommit {}),
        _ => Method::TxRollback(TxRollback {}),
    };
    frame(channel, &method)
}
