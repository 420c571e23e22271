//! The steps that most cases take, without lapin's option structs.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures_lite::StreamExt;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Consumer, ErrorKind, PublisherConfirm,
    message::Delivery,
    options::{BasicGetOptions, BasicQosOptions, QueueDeclareOptions},
    types::FieldTable,
};

/// A connection with one channel, in confirm mode.
pub struct Client {
    pub connection: Connection,
    pub channel: Channel,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let connection = Connection::connect(&format!("amqp://guest:guest@{address}/%2f"), Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { connection, channel })
    }

    pub async fn declare(&self, queue: &str) -> Result<()> {
        self.channel.queue_declare(queue.into(), Default::default(), Default::default()).await?;
        Ok(())
    }

    /// Declares `queue` and binds it.
    pub async fn bind(&self, queue: &str, exchange: &str, key: &str, arguments: FieldTable) -> Result<()> {
        self.declare(queue).await?;
        Ok(self.channel.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), arguments).await?)
    }

    /// Returns once the message is confirmed, and so is in all its queues.
    pub async fn publish(&self, exchange: &str, key: &str, body: &[u8], properties: BasicProperties) -> Result<()> {
        let confirm = self.channel.basic_publish(exchange.into(), key.into(), Default::default(), body, properties);
        expect_acks([confirm.await?]).await
    }

    /// Publishes all of `bodies` before it waits for their confirms.
    pub async fn fill(&self, queue: &str, bodies: impl IntoIterator<Item: ToString>) -> Result<()> {
        let mut confirms = Vec::new();
        for body in bodies {
            confirms.push(send(&self.channel, queue, &body.to_string()).await?);
        }
        expect_acks(confirms).await
    }

    pub async fn set_prefetch(&self, count: u16) -> Result<()> {
        Ok(self.channel.basic_qos(count, BasicQosOptions { global: false }).await?)
    }

    /// Starts a consumer that must acknowledge.
    pub async fn consume(&self, queue: &str) -> Result<Consumer> {
        Ok(self.channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?)
    }

    /// Empties `queue`, and gives the bodies in order.
    pub async fn drain(&self, queue: &str) -> Result<Vec<String>> {
        let mut bodies = Vec::new();
        while let Some(message) = self.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await? {
            bodies.push(text(&message.delivery));
        }
        Ok(bodies)
    }

    pub async fn ready_count(&self, queue: &str) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(self.channel.queue_declare(queue.into(), passive, Default::default()).await?.message_count())
    }
}

/// Publishes through the default exchange, without waiting for the confirm.
pub async fn send(channel: &Channel, queue: &str, body: &str) -> lapin::Result<PublisherConfirm> {
    channel.basic_publish("".into(), queue.into(), Default::default(), body.as_bytes(), Default::default()).await
}

pub async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    Ok(consumer.next().await.context("the consumer was cancelled")??)
}

pub fn text(delivery: &Delivery) -> String {
    String::from_utf8_lossy(&delivery.data).into()
}

/// The code with which the broker refused, if it did.
pub fn reply_code<T>(result: lapin::Result<T>) -> Option<u16> {
    match result.err()?.kind() {
        ErrorKind::ProtocolError(error) => Some(error.get_id()),
        _ => None,
    }
}

async fn expect_acks(confirms: impl IntoIterator<Item = PublisherConfirm>) -> Result<()> {
    for confirm in confirms {
        let confirmation = confirm.await?;
        ensure!(confirmation == Confirmation::Ack(None), "a publish got {confirmation:?}");
    }
    Ok(())
}
