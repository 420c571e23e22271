//! A direct exchange sends each message to the queues that are bound with exactly its routing key.
//!
//! Run it with `cargo run --example routing`. `AMQP_URL` names the broker, if that is not the local one.

use shardmq::client::{Binding, Connection, Exchange, Message, Queue, Result};

const EXCHANGE: &str = "example.logs";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    channel.declare_exchange(Exchange::direct(EXCHANGE).transient().auto_delete()).await?;

    let mut queues = Vec::new();
    for (name, levels) in [("pager", &["error"][..]), ("archive", &["info", "warning", "error"])] {
        let queue = channel.declare_queue(Queue::temporary()).await?.name;
        for &level in levels {
            channel.bind(Binding::queue(&queue, EXCHANGE, level)).await?;
        }
        println!("{name} wants {}", levels.join(", "));
        queues.push((name, queue));
    }

    // Nothing is bound with `debug`, so the broker drops that one. `Message::mandatory` would make it an error.
    for (level, text) in [("debug", "tick"), ("info", "started"), ("warning", "disk 90% full"), ("error", "disk full")]
    {
        channel.publish_confirmed(Message::new(EXCHANGE, level, text)).await?;
    }

    // Every message is confirmed, and so is in its queues by now.
    for (name, queue) in queues {
        while let Some(delivery) = channel.get(&queue).await? {
            println!("{name} got {}: {}", delivery.routing_key(), delivery.text());
            delivery.ack()?;
        }
    }

    channel.delete_exchange(EXCHANGE).await?;
    connection.close().await
}
