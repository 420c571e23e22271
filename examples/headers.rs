//! A headers exchange routes by a message's headers, of which a binding wants all or any.
//!
//! Run it with `cargo run --example headers`. `AMQP_URL` names the broker, if that is not the local one.

use shardmq::client::{Binding, Connection, Exchange, Message, Queue, Result, Table};

const EXCHANGE: &str = "example.documents";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    channel.declare_exchange(Exchange::headers(EXCHANGE).transient().auto_delete()).await?;

    let mut queues = Vec::new();
    for (name, all_or_any) in [("pdf and urgent", "all"), ("pdf or urgent", "any")] {
        let queue = channel.declare_queue(Queue::temporary()).await?.name;
        let binding = Binding::queue(&queue, EXCHANGE, "").argument("x-match", all_or_any);
        channel.bind(binding.argument("format", "pdf").argument("urgent", true)).await?;
        queues.push((name, queue));
    }

    for (title, format, urgent) in [("invoice", "pdf", true), ("manual", "pdf", false), ("notes", "text", false)] {
        let headers = Table::new().with("format", format).with("urgent", urgent);
        channel.publish_confirmed(Message::new(EXCHANGE, "", title).headers(&headers)).await?;
        println!("published {title}: format={format} urgent={urgent}");
    }

    // Every message is confirmed, and so is in its queues by now.
    for (name, queue) in queues {
        while let Some(delivery) = channel.get(&queue).await? {
            println!("'{name}' got {}", delivery.text());
            delivery.ack()?;
        }
    }

    channel.delete_exchange(EXCHANGE).await?;
    connection.close().await
}
