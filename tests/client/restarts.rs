//! The real broker is killed, and started again, under reconnecting clients.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use anyhow::{Result, bail};
use shardmq::client::{
    Binding, Channel, Connection, ConnectionFactory, Error, Event, Exchange, Message, Queue, RpcClient,
};
use tokio::task::block_in_place;

use super::scene::{assert_fails, drain, next, soon, until};
use crate::support::{Broker, PATIENCE};

type Numbers = Arc<Mutex<BTreeSet<u32>>>;

fn start() -> Broker {
    let mut broker = Broker::start(2, &[]);
    broker.keep_port();
    broker
}

async fn connect(broker: &Broker) -> Result<(Connection, Channel)> {
    let factory = ConnectionFactory::from_url(&format!("amqp://{}", broker.address()))?;
    let connection = factory.reconnect().connect().await?;
    Ok((connection.clone(), connection.channel().await?))
}

async fn restart(broker: &mut Broker, connection: &Connection) -> Result<()> {
    let mut events = connection.events();
    block_in_place(|| broker.restart(2));
    loop {
        match soon(events.next()).await {
            Some(Event::Reconnected) => return Ok(()),
            Some(Event::Disconnected(_) | Event::ReconnectFailed(_)) => {}
            other => bail!("unexpected {other:?}"),
        }
    }
}

/// Publishes in batches, so that a kill finds some unconfirmed.
async fn publish(channel: Channel, confirmed: Numbers) -> Result<()> {
    channel.enable_confirms().await?;
    for batch in 0..50_000 {
        let mut confirmations = Vec::new();
        for number in batch * 20..(batch + 1) * 20 {
            let body = number.to_string();
            confirmations.push((number, channel.publish(Message::to_queue("jobs", &body).persistent()).await?));
        }
        for (number, confirmation) in confirmations {
            match confirmation.await {
                Ok(()) => drop(confirmed.lock().unwrap().insert(number)),
                failed => assert_fails!(failed, Error::ConnectionLost(_)),
            }
        }
    }
    bail!("the test should have ended by now")
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_confirmed_message_is_lost() -> Result<()> {
    let mut broker = start();
    let ((connection, publishing), (_, working)) = (connect(&broker).await?, connect(&broker).await?);
    let (confirmed, handled) = (Numbers::default(), Numbers::default());
    publishing.declare_queue(Queue::durable("jobs")).await?;
    working.set_prefetch(10).await?;
    let record = handled.clone();
    let worker = working.consume("jobs").await?.spawn(4, move |job| {
        record.lock().unwrap().insert(job.text().parse().unwrap());
        async { job.ack().map(drop) }
    });
    let publisher = tokio::spawn(publish(publishing, confirmed.clone()));

    let progress = async || {
        let goal = confirmed.lock().unwrap().len() + 200;
        until(async || Ok(confirmed.lock().unwrap().len() >= goal)).await
    };
    for _ in 0..4 {
        progress().await?;
        restart(&mut broker, &connection).await?;
    }
    progress().await?;
    publisher.abort();
    assert!(publisher.await.is_err_and(|error| error.is_cancelled()));
    until(async || Ok(confirmed.lock().unwrap().is_subset(&handled.lock().unwrap()))).await?;
    Ok(worker.stop().await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn topology_prefetch_and_consumers_come_back() -> Result<()> {
    let mut broker = start();
    let (connection, channel) = connect(&broker).await?;
    let queue = channel.declare_queue(Queue::temporary()).await?.name;
    channel.declare_exchange(Exchange::direct("news").transient()).await?;
    channel.bind(Binding::queue(&queue, "news", "kept")).await?;
    channel.bind(Binding::queue(&queue, "news", "unbound")).await?;
    channel.unbind(Binding::queue(&queue, "news", "unbound")).await?;
    channel.declare_queue(Queue::durable("deleted")).await?;
    channel.delete_queue("deleted").await?;
    channel.set_prefetch(2).await?;
    let mut consumer = channel.consume(&queue).await?;
    channel.consume(&queue).await?.cancel().await?;
    channel.set_prefetch(100).await?;
    let rpc = RpcClient::new(&connection).await?;

    restart(&mut broker, &connection).await?;
    let serving = async { anyhow::Ok(next(&mut consumer).await?.reply("pong").await?) };
    let (reply, served) = tokio::join!(rpc.call(Message::new("news", "kept", "ping"), PATIENCE), serving);
    served?;
    assert_eq!(reply?.text(), "pong");
    for key in ["kept", "unbound", "kept", "kept"] {
        channel.publish_confirmed(Message::new("news", key, "")).await?;
    }
    let info = channel.inspect_queue(&queue).await?;
    assert_eq!((info.messages, info.consumers), (2, 1));
    assert_eq!(channel.inspect_queue("deleted").await.unwrap_err().code(), Some(404));
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transaction_that_was_cut_short_is_not_half_committed() -> Result<()> {
    let mut broker = start();
    let (connection, channel) = connect(&broker).await?;
    channel.declare_queue(Queue::durable("jobs")).await?;
    channel.enable_transactions().await?;
    channel.publish(Message::to_queue("jobs", "first half")).await?;
    restart(&mut broker, &connection).await?;
    channel.publish(Message::to_queue("jobs", "second half")).await?;
    assert_fails!(channel.commit().await, Error::ConnectionLost(_));
    channel.publish(Message::to_queue("jobs", "whole")).await?;
    channel.commit().await?;
    assert_eq!(drain(&channel, "jobs").await?, ["whole"]);
    Ok(())
}
