//! The client without async.

use std::thread;

use anyhow::Result;
use shardmq::client::{Message, Queue, RpcClient, blocking::Connection};

use super::scene::{MOMENT, Site, numbers};
use crate::support::PATIENCE;

#[test]
fn publishes_and_iterates() -> Result<()> {
    let site = Site::new()?;
    let channel = Connection::open(&site.url)?.channel()?;
    let queue = channel.declare_queue(Queue::temporary())?.name;
    channel.enable_confirms()?;
    numbers(10).iter().try_for_each(|body| channel.publish(Message::to_queue(&queue, body)))?;
    channel.wait_for_confirms()?;

    let mut consumer = channel.consume(&queue)?;
    for (body, delivery) in numbers(10).into_iter().zip(&mut consumer) {
        assert_eq!(delivery?.text(), body);
    }
    assert!(consumer.next_within(MOMENT)?.is_none());
    consumer.cancel()?;
    assert!(consumer.next().is_none());
    assert_eq!(channel.get(&site.name()).unwrap_err().code(), Some(404));
    Ok(())
}

#[test]
fn threads_share_a_connection_for_rpc() -> Result<()> {
    let site = Site::new()?;
    let connection = Connection::open(&site.url)?;
    let channel = connection.channel()?;
    let queue = channel.declare_queue(Queue::temporary())?.name;
    let (mut requests, servers_connection) = (channel.consume(&queue)?, connection.clone());
    let server = thread::spawn(move || {
        let request = requests.next_within(PATIENCE)?.unwrap();
        servers_connection.block_on(request.reply("pong")).map(drop)
    });
    let rpc = connection.block_on(RpcClient::new(connection.as_async()))?;
    assert_eq!(connection.block_on(rpc.call(Message::to_queue(&queue, "ping"), PATIENCE))?.text(), "pong");
    server.join().unwrap()?;
    Ok(connection.close()?)
}
