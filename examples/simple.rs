//! One producer, one queue, one consumer.
//!
//! Run it with `cargo run --example simple`. `AMQP_URL` names the broker, if that is not the local one.

use shardmq::client::{Connection, Message, Queue, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;

    // The broker names a temporary queue, and deletes it with the connection. `Queue::durable("hello")` would stay.
    let queue = channel.declare_queue(Queue::temporary()).await?.name;

    channel.publish_confirmed(Message::to_queue(&queue, "Hello, world")).await?;
    println!("sent: Hello, world");

    let mut consumer = channel.consume(&queue).await?;
    if let Some(delivery) = consumer.next().await.transpose()? {
        println!("received: {}", delivery.text());
        // Until this ack, the broker keeps the message, and would redeliver it if this consumer died.
        delivery.ack()?;
    }

    connection.close().await
}
