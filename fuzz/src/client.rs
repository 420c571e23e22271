//! The client's reader: a broker that answers, delivers, refuses and talks nonsense to a program that uses every call.
//!
//! Once the broker has hung up, every call must end at once.

use std::collections::VecDeque;

use shardmq::{
    client::{Channel, Connection, ConnectionFactory, Consume, Delivery, Message, Queue, Result},
    internals::amqp::{Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ShortStr, method::*, write_frame},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    task::{JoinSet, yield_now},
};

use super::{
    content::{self, frame},
    input::Input,
};

const TAGS: &[&str] = &["t", "u"];
/// More than either end ever writes, so that no write waits.
const BUFFER_SIZE: usize = 1 << 30;

struct Peer {
    stream: DuplexStream,
    unread: Vec<u8>,
    /// The channel and payload of each request that has no answer yet.
    requests: VecDeque<(u16, Vec<u8>)>,
}

/// Gives the number of messages that the program was handed.
pub fn run(bytes: &[u8]) -> usize {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(converse(&mut Input(bytes)))
}

async fn converse(input: &mut Input<'_>) -> usize {
    let (own, stream) = duplex(BUFFER_SIZE);
    let mut peer = Peer { stream, unread: Vec::new(), requests: VecDeque::new() };
    let Ok((connection, channels)) = open(own, &mut peer, input).await else { return 0 };
    let (mut channels, mut events, mut calls) = (Vec::from(channels), connection.events(), JoinSet::new());
    let mut returns = channels[0].returns();
    let mut last_call = None;
    while !input.is_empty() {
        match input.below(32) {
            0..9 if !channels.is_empty() => {
                let channel = channels[input.below(channels.len())].clone();
                last_call = Some(calls.spawn(call(channel, connection.clone(), [input.byte(), input.byte()])));
            }
            9 => last_call.iter().for_each(|call| call.abort()),
            10 if input.one_in(8) => drop(channels.pop()),
            11..22 => peer.answer(input).await,
            _ => peer.say(notice(input), input).await,
        }
        if !input.one_in(4) {
            let_tasks_run().await;
        }
    }
    drop(peer);
    let_tasks_run().await;

    let mut handed = 0;
    while let Some(ended) = calls.try_join_next() {
        handed += ended.unwrap_or_else(|error| if error.is_cancelled() { 0 } else { panic!("{error}") });
    }
    assert!(calls.is_empty(), "a call outlives its connection");
    while let Some(returned) = returns.try_next() {
        drop((returned.headers(), returned.routing_key(), returned.text()));
    }
    while let Some(event) = events.try_next() {
        assert!(!format!("{event:?}").contains("tokio runtime has shut down"), "the background task has panicked");
    }
    handed
}

async fn open(own: DuplexStream, peer: &mut Peer, input: &mut Input<'_>) -> Result<(Connection, [Channel; 2])> {
    let mut greeting = [
        frame(0, &ConnectionStart::default()),
        frame(0, &ConnectionTune { channel_max: 3, frame_max: input.pick(&[0, 0, 4096]), heartbeat: 0 }),
        frame(0, &ConnectionOpenOk {}),
    ]
    .concat();
    if input.one_in(16) {
        input.harm(&mut greeting);
    }
    peer.stream.write_all(&greeting).await.unwrap();
    let opening = tokio::spawn(async {
        let connection = ConnectionFactory::new().connect_over(own).await?;
        let channels = [connection.channel().await?, connection.channel().await?];
        Ok((connection, channels))
    });
    for _ in 0..2 {
        let_tasks_run().await;
        peer.answer(&mut Input(&[])).await;
    }
    let_tasks_run().await;
    if !opening.is_finished() {
        peer.stream.shutdown().await.unwrap();
    }
    opening.await.unwrap()
}

async fn let_tasks_run() {
    for _ in 0..8 {
        yield_now().await;
    }
}

async fn call(channel: Channel, connection: Connection, [what, how]: [u8; 2]) -> usize {
    let (message, mut handed) = (Message::to_queue("a", "m"), 0);
    let mut take = |delivery: Delivery| {
        handed += 1;
        drop((delivery.headers(), delivery.exchange(), delivery.expiration(), delivery.reply_to(), delivery.text()));
        [Delivery::ack, Delivery::ack_multiple, Delivery::requeue, Delivery::reject][usize::from(how % 4)](delivery)
    };
    let calling = async {
        match what % 16 {
            0..4 => {
                let options = Consume::queue("a").tag(TAGS[usize::from(what % 2)]);
                let mut consumer = channel.consume(if how & 4 == 0 { options } else { options.auto_ack() }).await?;
                for _ in 0..how >> 5 {
                    consumer.next().await.transpose()?.map(&mut take).transpose()?;
                }
                if how & 8 == 0 { consumer.cancel().await } else { Ok(()) }
            }
            4..7 => channel.get("a").await?.map(take).transpose().map(drop),
            7 | 8 => channel.publish_confirmed(if how & 1 == 0 { message } else { message.mandatory() }).await,
            9 => channel.wait_for_confirms().await,
            10 => channel.declare_queue(Queue::durable("a")).await.map(drop),
            11 => channel.purge_queue("a").await.map(drop),
            12 if how & 1 == 0 => channel.enable_transactions().await,
            12 => channel.commit().await,
            13 => connection.channel().await?.set_prefetch(1).await,
            14 if how < 64 => channel.close().await,
            15 if how < 32 => connection.close().await,
            _ => channel.recover().await,
        }
    };
    let _ = calling.await;
    handed
}

/// What a broker says unasked.
fn notice(input: &mut Input<'_>) -> Vec<u8> {
    let channel = if input.one_in(64) { input.number(5) as u16 } else { input.pick(&[1, 2]) };
    let (consumer_tag, delivery_tag, multiple) = (input.name(TAGS), input.number(3), input.flag());
    let routing_key = ShortStr::truncated("a");
    match input.below(32) {
        0..18 => content::message(channel, &BasicDeliver { consumer_tag, delivery_tag, ..Default::default() }, input),
        18..21 => content::message(channel, &BasicReturn { routing_key, ..Default::default() }, input),
        21 => frame(channel, &BasicAck { delivery_tag, multiple }),
        22 => frame(channel, &BasicNack { delivery_tag, multiple, requeue: false }),
        23 | 24 => frame(channel, &BasicCancel { consumer_tag, nowait: true }),
        25 => frame(channel, &ChannelFlow { active: multiple }),
        26 => frame(channel, &ChannelClose { reply_code: 404, ..Default::default() }),
        27 if multiple => frame(0, &ConnectionClose { reply_code: 320, ..Default::default() }),
        28 => content::garbage(channel, input),
        _ if multiple => frame(0, &ConnectionBlocked::default()),
        _ => frame(0, &ConnectionUnblocked {}),
    }
}

impl Peer {
    /// Answers the oldest request, nearly always as a broker would.
    async fn answer(&mut self, input: &mut Input<'_>) {
        self.read().await;
        let Some((channel, payload)) = self.requests.pop_front() else { return };
        let answer = match Method::decode(&payload).expect("a sound method") {
            Method::ChannelOpen(_) => frame(channel, &ChannelOpenOk {}),
            Method::QueueDeclare(_) => frame(channel, &QueueDeclareOk::default()),
            Method::QueuePurge(_) => frame(channel, &QueuePurgeOk::default()),
            Method::BasicConsume(BasicConsume { consumer_tag, .. }) => frame(channel, &BasicConsumeOk { consumer_tag }),
            Method::BasicCancel(BasicCancel { consumer_tag, .. }) => frame(channel, &BasicCancelOk { consumer_tag }),
            Method::BasicGet(_) if input.one_in(4) => frame(channel, &BasicGetEmpty {}),
            Method::BasicGet(_) => content::message(channel, &BasicGetOk::default(), input),
            Method::BasicPublish(_) => frame(channel, &BasicAck { delivery_tag: input.number(2), multiple: true }),
            // The other answers have no fields, and the next number.
            _ => {
                let (MethodId { class, method }, mut answer) = (MethodId::of(&payload), Vec::new());
                let id = [class, method + 1].map(u16::to_be_bytes);
                write_frame(&mut answer, FrameKind::Method, channel, |out| out.extend(id.as_flattened()));
                answer
            }
        };
        self.say(answer, input).await;
    }

    async fn say(&mut self, mut bytes: Vec<u8>, input: &mut Input<'_>) {
        if input.one_in(64) {
            input.harm(&mut bytes);
        }
        let (first, rest) = bytes.split_at(if input.one_in(4) { input.below(bytes.len() + 1) } else { 0 });
        // A write fails once the client has hung up.
        if !first.is_empty() && self.stream.write_all(first).await.is_ok() {
            let_tasks_run().await;
        }
        let _ = self.stream.write_all(rest).await;
    }

    async fn read(&mut self) {
        loop {
            tokio::select! {
                biased;
                Ok(1..) = self.stream.read_buf(&mut self.unread) => {}
                () = async {} => break,
            }
        }
        let mut rest = self.unread.strip_prefix(&PROTOCOL_HEADER).unwrap_or(&self.unread);
        while let Some(Frame { kind, channel, payload }) = Frame::take(&mut rest, usize::MAX).expect("a sound frame") {
            if kind == FrameKind::Method && !UNANSWERED.contains(&MethodId::of(payload)) {
                self.requests.push_back((channel, payload.into()));
            }
        }
        self.unread = rest.into();
    }
}

const UNANSWERED: [MethodId; 10] = [
    ConnectionStartOk::ID,
    ConnectionTuneOk::ID,
    ConnectionOpen::ID,
    ConnectionCloseOk::ID,
    ChannelCloseOk::ID,
    ChannelFlowOk::ID,
    ConfirmSelect::ID,
    BasicAck::ID,
    BasicNack::ID,
    BasicReject::ID,
];
