//! One queue drops a duplicate, holds a job until it is due, retries a failed one, and keeps each customer's in order.
//!
//! Run it with `cargo run --example scheduled_jobs`. `AMQP_URL` names the broker, if that is not the local one. It needs
//! shardmq, because RabbitMQ does not have these features.

use std::time::Duration;

use shardmq::client::{Connection, Consume, Message, Queue, Result, Retry, Table};

const ACK_TIMEOUT: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;

    let queue = Queue::temporary()
        .dedup_window(Duration::from_secs(60))
        .group_by_header("customer")
        .retry(Retry::exponential(Duration::from_millis(100), Duration::from_secs(10)).only_failed())
        .ack_timeout(ACK_TIMEOUT);
    let queue = channel.declare_queue(queue).await?.name;

    let (alice, bob) = (Table::new().with("customer", "alice"), Table::new().with("customer", "bob"));
    let job = |name, customer| Message::to_queue(&queue, name).message_id(name).headers(customer);
    channel.publish_confirmed(job("charge alice", &alice)).await?;
    // This has the same id, so the queue confirms it and drops it.
    channel.publish_confirmed(job("charge alice", &alice)).await?;
    channel.publish_confirmed(job("ship to alice", &alice)).await?;
    channel.publish_confirmed(job("charge bob", &bob)).await?;
    channel.publish_confirmed(job("remind bob", &bob).deliver_after(Duration::from_millis(500))).await?;

    // A job may take longer than the ack time-out, as long as this program is alive.
    channel.set_prefetch(10).await?;
    let mut jobs = channel.consume(Consume::queue(&queue).auto_extend(ACK_TIMEOUT)).await?;
    let mut jobs_left = 4;
    while jobs_left > 0 {
        let Some(job) = jobs.next().await.transpose()? else { break };
        if job.text() == "charge alice" && !job.is_redelivered() {
            // Alice's next job waits for this one. Bob's jobs go on.
            println!("failed: {}", job.text());
            job.retry()?;
        } else {
            println!("done: {}", job.text());
            job.ack()?;
            jobs_left -= 1;
        }
    }

    connection.close().await
}
