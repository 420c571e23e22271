//! A fanout exchange gives every subscriber its own copy of each message.
//!
//! Run it with `cargo run --example publish_subscribe`. `AMQP_URL` names the broker, if that is not the local one.

use shardmq::client::{Binding, Connection, Exchange, Message, Queue, Result};

const EXCHANGE: &str = "example.news";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    channel.declare_exchange(Exchange::fanout(EXCHANGE).transient().auto_delete()).await?;

    // Subscribers that shared a queue would share its messages, so each has its own.
    let mut subscribers = Vec::new();
    for name in ["alice", "bob"] {
        let queue = channel.declare_queue(Queue::temporary()).await?.name;
        channel.bind(Binding::queue(&queue, EXCHANGE, "")).await?;
        subscribers.push((name, channel.consume(&queue).await?));
    }

    for headline in ["rain at noon", "sun by evening"] {
        // A fanout exchange ignores the routing key.
        channel.publish(Message::new(EXCHANGE, "", headline)).await?;
        println!("published: {headline}");

        for (name, subscriber) in &mut subscribers {
            if let Some(delivery) = subscriber.next().await.transpose()? {
                println!("  {name} got: {}", delivery.text());
                delivery.ack()?;
            }
        }
    }

    channel.delete_exchange(EXCHANGE).await?;
    connection.close().await
}
