//! Three ways to learn that the broker has taken a message, and the time that each needs.
//!
//! Run it with `cargo run --example confirms`. `AMQP_URL` names the broker, if that is not the local one.

use std::{collections::VecDeque, time::Instant};

use shardmq::client::{Channel, Connection, Message, Queue, Result};

const MESSAGES: usize = 2_000;
const UNCONFIRMED_MAX: usize = 100;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    let queue = channel.declare_queue(Queue::temporary()).await?.name;
    channel.enable_confirms().await?;

    // With a durable queue and a persistent message, each wait also takes a sync of the disk, and the gap widens.
    let message = Message::to_queue(&queue, "important");
    timed("one by one", one_by_one(&channel, message)).await?;
    timed("in batches", in_batches(&channel, message)).await?;
    timed("pipelined", pipelined(&channel, message)).await?;

    println!("the queue has {} messages", channel.inspect_queue(&queue).await?.messages);
    connection.close().await
}

/// This is the simplest way, but each message costs a round trip.
async fn one_by_one(channel: &Channel, message: Message<'_>) -> Result<()> {
    for _ in 0..MESSAGES {
        channel.publish_confirmed(message).await?;
    }
    Ok(())
}

/// Each batch costs one round trip. An error does not say which of its messages failed.
async fn in_batches(channel: &Channel, message: Message<'_>) -> Result<()> {
    for _ in 0..MESSAGES / UNCONFIRMED_MAX {
        for _ in 0..UNCONFIRMED_MAX {
            channel.publish(message).await?;
        }
        channel.wait_for_confirms().await?;
    }
    Ok(())
}

/// Each message gets its own confirm, and publishing continues while the oldest confirm is awaited.
async fn pipelined(channel: &Channel, message: Message<'_>) -> Result<()> {
    let mut unconfirmed = VecDeque::new();
    for _ in 0..MESSAGES {
        unconfirmed.push_back(channel.publish(message).await?);
        if unconfirmed.len() == UNCONFIRMED_MAX
            && let Some(oldest) = unconfirmed.pop_front()
        {
            oldest.await?;
        }
    }
    for confirmation in unconfirmed {
        confirmation.await?;
    }
    Ok(())
}

async fn timed(way: &str, publishing: impl Future<Output = Result<()>>) -> Result<()> {
    let start = Instant::now();
    publishing.await?;
    println!("{way}: {MESSAGES} messages confirmed in {:.1?}", start.elapsed());
    Ok(())
}
