//! A topic exchange matches a routing key's words with patterns: `*` is one word, and `#` is any number.
//!
//! Run it with `cargo run --example topics`. `AMQP_URL` names the broker, if that is not the local one.

use shardmq::client::{Binding, Connection, Exchange, Message, Queue, Result};

const EXCHANGE: &str = "example.events";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    channel.declare_exchange(Exchange::topic(EXCHANGE).transient().auto_delete()).await?;

    let mut queues = Vec::new();
    for pattern in ["orders.*.paid", "*.eu.*", "orders.#"] {
        let queue = channel.declare_queue(Queue::temporary()).await?.name;
        channel.bind(Binding::queue(&queue, EXCHANGE, pattern)).await?;
        queues.push((pattern, queue));
    }

    for key in ["orders.eu.paid", "orders.us.paid.late", "users.eu.joined", "users.us.joined"] {
        channel.publish_confirmed(Message::new(EXCHANGE, key, "{}")).await?;
        println!("published {key}");
    }

    // Every message is confirmed, and so is in its queues by now.
    for (pattern, queue) in queues {
        while let Some(delivery) = channel.get(&queue).await? {
            println!("{pattern} matched {}", delivery.routing_key());
            delivery.ack()?;
        }
    }

    channel.delete_exchange(EXCHANGE).await?;
    connection.close().await
}
