//! A client calls a server through a queue, and each reply finds the call that it answers.
//!
//! Run it with `cargo run --example rpc`. `AMQP_URL` names the broker, if that is not the local one.

use std::time::Duration;

use shardmq::client::{Connection, Error, Message, Queue, Result, RpcClient};

const TIME_LIMIT: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let connection = Connection::open(&url).await?;
    let channel = connection.channel().await?;
    let queue = channel.declare_queue(Queue::temporary()).await?.name;

    // The server works on up to four requests at a time.
    channel.set_prefetch(4).await?;
    let server = channel.consume(&queue).await?.spawn(4, |request| async move {
        request.reply(&request.text().to_uppercase()).await?;
        request.ack()?;
        Ok::<_, Error>(())
    });

    // The client sets `reply_to` and `correlation_id`, so that calls may overlap.
    let client = RpcClient::new(&connection).await?;
    let shout = async |word: &str| {
        let reply = client.call(Message::to_queue(&queue, word), TIME_LIMIT).await?;
        Ok::<_, Error>(format!("{word} -> {}", reply.text()))
    };
    let (first, second) = tokio::try_join!(shout("hello"), shout("world"))?;
    println!("{first}\n{second}");

    // A request that no queue takes fails at once, and does not wait out its time limit.
    if let Err(error) = client.call(Message::to_queue("example.nobody", "hello"), TIME_LIMIT).await {
        println!("calling nobody: {error}");
    }

    server.stop().await?;
    connection.close().await
}
