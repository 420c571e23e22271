//! Publishers and consumers that enter all they do in the queues' ledgers. They run until the broker dies.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use anyhow::Result;
use lapin::{
    BasicProperties, Channel, Confirmation, ExchangeKind,
    message::Delivery,
    options::{BasicConsumeOptions, ExchangeDeclareOptions, QueueDeclareOptions},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::ledger::Ledger;
use crate::support::client::{Client, next};

const UNCONFIRMED_MAX: usize = 16;
const PREFETCH: u16 = 100;
const PERSISTENT: u8 = 2;

/// A fanout exchange and its queues, which all get the same numbered messages.
pub struct Stream {
    exchange: String,
    pub queues: Vec<Rc<Queue>>,
    published: Cell<usize>,
}

pub struct Queue {
    name: String,
    exchange: String,
    pub ledger: RefCell<Ledger>,
}

impl Stream {
    /// Some streams have several queues, since a journal stores their message only once.
    pub fn new(number: usize) -> Self {
        let exchange = format!("stream-{number}");
        let queues = (0..if number.is_multiple_of(3) { 3 } else { 1 }).map(|copy| {
            let name = format!("{exchange}-{copy}");
            Rc::new(Queue { ledger: Ledger::new(&name).into(), name, exchange: exchange.clone() })
        });
        Self { queues: queues.collect(), exchange, published: Cell::new(0) }
    }

    pub async fn declare(&self, channel: &Channel) -> Result<()> {
        let exchange = || self.exchange.as_str().into();
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel.exchange_declare(exchange(), ExchangeKind::Fanout, durable, Default::default()).await?;
        for queue in &self.queues {
            let queue = || queue.name.as_str().into();
            channel.queue_declare(queue(), QueueDeclareOptions::durable(), Default::default()).await?;
            channel.queue_bind(queue(), exchange(), "".into(), Default::default(), Default::default()).await?;
        }
        Ok(())
    }

    pub async fn publish(self: Rc<Self>, channel: Channel) -> Result<()> {
        channel.confirm_select(Default::default()).await?;
        let mut unconfirmed = VecDeque::new();
        loop {
            let number = self.published.replace(self.published.get() + 1);
            self.queues.iter().for_each(|queue| queue.ledger.borrow_mut().publishing());
            let (exchange, body) = (self.exchange.as_str().into(), body(&self.exchange, number));
            let properties =
                BasicProperties::default().with_delivery_mode(PERSISTENT).with_message_id(number.to_string().into());
            let confirm = channel.basic_publish(exchange, "".into(), Default::default(), &body, properties).await?;

            // A task of its own notes the confirm at once, so that the last before a kill count too.
            let stream = self.clone();
            unconfirmed.push_back(tokio::task::spawn_local(async move {
                if matches!(confirm.await, Ok(Confirmation::Ack(None))) {
                    stream.queues.iter().for_each(|queue| queue.ledger.borrow_mut().confirmed(number));
                }
            }));
            if unconfirmed.len() == UNCONFIRMED_MAX {
                unconfirmed.pop_front().expect("it is not empty").await?;
            }
        }
    }
}

impl Queue {
    /// Leaves a few messages unacknowledged, so that the settled ones have gaps between them.
    pub async fn consume(self: Rc<Self>, channel: Channel, seed: u64) -> Result<()> {
        let mut random = StdRng::seed_from_u64(seed);
        channel.basic_qos(PREFETCH, Default::default()).await?;
        let queue = self.name.as_str().into();
        let mut consumer = channel.basic_consume(queue, "".into(), Default::default(), Default::default()).await?;
        self.ledger.borrow_mut().consuming();
        loop {
            let delivery = next(&mut consumer).await?;
            let number = self.check(&delivery);
            if random.random_ratio(19, 20) {
                self.ledger.borrow_mut().acking(number);
                delivery.ack(Default::default()).await?;
            }
        }
    }

    /// Takes all that is left, while nobody publishes.
    pub async fn drain(&self, client: &Client) -> Result<()> {
        let count = client.ready_count(&self.name).await?;
        let (queue, options) = (self.name.as_str().into(), BasicConsumeOptions { no_ack: true, ..Default::default() });
        let mut consumer = client.channel.basic_consume(queue, "".into(), options, Default::default()).await?;
        self.ledger.borrow_mut().consuming();
        for _ in 0..count {
            self.check(&next(&mut consumer).await?);
        }
        assert_eq!(client.ready_count(&self.name).await?, 0);
        self.ledger.borrow_mut().found_empty();
        Ok(())
    }

    /// Gives the message's number.
    fn check(&self, delivery: &Delivery) -> usize {
        let id = delivery.properties.message_id().as_ref().and_then(|id| id.as_str().parse().ok());
        let number = id.expect("each message has its number as its id");
        assert!(delivery.data == body(&self.exchange, number), "{}: message {number} has another body", self.name);
        self.ledger.borrow_mut().delivered(number, delivery.redelivered);
        number
    }
}

/// Mostly up to a few kilobytes, and now and then more than a frame.
fn body(exchange: &str, number: usize) -> Vec<u8> {
    let repeats = if number % 211 == 210 { 10_000 } else { number * 37 % 300 };
    format!("{exchange}/{number};").repeat(repeats).into()
}
