//! Unconfirmed messages are published again after a reconnect.

use std::{net::SocketAddr, pin::pin, time::Duration};

use anyhow::Result;
use shardmq::{
    client::{Channel, Connection, ConnectionFactory, Error, Message, Queue},
    internals::amqp::{ContentHeader, Properties, method::*},
};
use tokio::{
    io::copy,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::block_in_place,
    time::timeout,
};

use super::{
    mock::{Mock, Peer},
    scene::{MOMENT, assert_fails, drain, numbers, soon, until},
};
use crate::support::Broker;

const JOB: &str = "job";

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    /// The broker's confirms do not arrive.
    OnlyToBroker,
    Down,
}

/// Relays one connection after another, as far as `link` allows.
async fn relay(listener: TcpListener, broker: SocketAddr, link: watch::Receiver<Link>) -> Result<()> {
    loop {
        let (mut client, _) = listener.accept().await?;
        let Ok(mut broker) = TcpStream::connect(broker).await else { continue };
        let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) = (client.split(), broker.split());
        let reaches = async |states: &[Link]| drop(link.clone().wait_for(|state| states.contains(state)).await);
        let answering = async {
            tokio::select! {
                biased;
                () = reaches(&[Link::OnlyToBroker, Link::Down]) => reaches(&[Link::Down]).await,
                _ = copy(&mut from_broker, &mut to_client) => {}
            }
        };
        tokio::select! {
            () = answering => {}
            _ = copy(&mut from_client, &mut to_broker) => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_message_arrives_once_and_in_order_through_a_cut_and_a_restart() -> Result<()> {
    let mut broker = Broker::start(2, &[]);
    broker.keep_port();
    let (listener, (link, watched)) = (TcpListener::bind("127.0.0.1:0").await?, watch::channel(Link::Up));
    let open = async |address: SocketAddr| {
        ConnectionFactory::from_url(&format!("amqp://{address}"))?.reconnect().connect().await?.channel().await
    };
    let relayed = listener.local_addr()?;
    let relaying = relay(listener, broker.address(), watched);

    let testing = async {
        let (publisher, observer) = (open(relayed).await?, open(broker.address()).await?);
        publisher.enable_republishing().await?;
        let queues = ["classic", "quorum"];
        for kind in queues {
            let queue = Queue::durable(kind).argument("x-queue-type", kind).dedup_window(Duration::from_secs(3600));
            observer.declare_queue(queue).await?;
        }
        let publish = async |bodies: &[String]| {
            for body in bodies {
                for queue in queues {
                    publisher.publish(Message::to_queue(queue, body).persistent()).await?;
                }
            }
            anyhow::Ok(())
        };
        let bodies = numbers(120);
        for (round, is_restarted) in [false, true].into_iter().enumerate() {
            let bodies = &bodies[round * 60..][..60];
            link.send(Link::OnlyToBroker)?;
            publish(&bodies[..20]).await?;
            let stored = round as u32 * 60 + 20;
            for queue in queues {
                until(async || Ok(observer.inspect_queue(queue).await?.messages == stored)).await?;
            }
            // The relay runs in this task, so the broker never gets these on the old connection.
            publish(&bodies[20..40]).await?;
            link.send(Link::Down)?;
            if is_restarted {
                block_in_place(|| broker.restart(2));
            }
            assert_fails!(publisher.inspect_queue("classic").await, Error::ConnectionLost(_));
            link.send(Link::Up)?;
            publish(&bodies[40..]).await?;
            publisher.wait_for_confirms().await?;
        }
        for queue in queues {
            assert_eq!(drain(&publisher, queue).await?, bodies, "{queue}");
        }
        Ok(())
    };
    tokio::select! {
        ended = relaying => ended,
        ended = testing => ended,
    }
}

async fn republishing(mock: &Mock, factory: ConnectionFactory) -> Result<(Peer, Connection, Channel)> {
    let (mut peer, connection, channel) = mock.connect(factory.reconnect()).await?;
    channel.enable_republishing().await?;
    peer.expect(ConfirmSelect::ID).await?;
    Ok((peer, connection, channel))
}

async fn welcome_back(mock: &Mock) -> Result<Peer> {
    let mut peer = mock.welcome_back().await?;
    peer.expect(ConfirmSelect::ID).await?;
    Ok(peer)
}

/// Gives the id of the next publish.
async fn next_id(peer: &mut Peer) -> Result<String> {
    peer.expect(BasicPublish::ID).await?;
    let (_, header) = peer.next_frame().await?;
    Ok(Properties::decode(ContentHeader::decode(&header)?.properties)?.message_id.unwrap().to_string())
}

fn ack(delivery_tag: u64) -> BasicAck {
    BasicAck { delivery_tag, multiple: false }
}

#[tokio::test]
async fn only_unconfirmed_messages_are_sent_again_and_keep_their_ids() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = republishing(&mock, factory).await?;
    let message = Message::to_queue("jobs", JOB);
    let first = channel.publish(message).await?;
    let mut waiting_for_first = pin!(channel.wait_for_confirms());
    assert!(timeout(MOMENT, &mut waiting_for_first).await.is_err());
    let (second, third) = (channel.publish(message).await?, channel.publish(message.message_id("own")).await?);
    let ids = [next_id(&mut peer).await?, next_id(&mut peer).await?, next_id(&mut peer).await?];
    assert!(ids[0] != ids[1] && ids[2] == "own", "{ids:?}");
    peer.send(1, &ack(2)).await?;
    second.await?;

    for _ in 0..2 {
        drop(peer);
        peer = welcome_back(&mock).await?;
        assert_eq!([next_id(&mut peer).await?, next_id(&mut peer).await?], [&*ids[0], "own"]);
    }
    assert!(timeout(MOMENT, &mut waiting_for_first).await.is_err());
    peer.send(1, &ack(1)).await?;
    first.await?;
    waiting_for_first.await?;
    peer.send(1, &BasicNack { delivery_tag: 2, multiple: false, requeue: false }).await?;
    assert_fails!(third.await, Error::Nacked);
    Ok(())
}

#[tokio::test]
async fn publisher_waits_while_the_copies_take_16_mib() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = republishing(&mock, factory).await?;
    let body = vec![0; 4 << 20];
    for _ in 0..4 {
        channel.publish(Message::to_queue("jobs", &body)).await?;
        next_id(&mut peer).await?;
        let mut received = 0;
        while received < body.len() {
            received += peer.next_frame().await?.1.len();
        }
    }
    let mut publishing = pin!(channel.publish(Message::to_queue("jobs", JOB)));
    assert!(timeout(MOMENT, &mut publishing).await.is_err());
    peer.send(1, &ack(1)).await?;
    soon(publishing).await?;
    Ok(())
}

#[tokio::test]
async fn message_that_may_have_ended_the_connection_is_not_sent_again() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = republishing(&mock, factory).await?;
    let confirmation = channel.publish(Message::to_queue("jobs", JOB).message_id("suspect")).await?;
    peer.answer(BasicPublish::ID, 0, &ConnectionClose { reply_code: 320, ..Default::default() }).await?;
    drop(peer);
    let mut peer = welcome_back(&mock).await?;
    peer.answer(BasicPublish::ID, 0, &ConnectionClose { reply_code: 501, ..Default::default() }).await?;
    assert_fails!(confirmation.await, Error::ConnectionClosed { code: 501, .. });
    drop(peer);

    let mut peer = welcome_back(&mock).await?;
    channel.publish(Message::to_queue("jobs", JOB).message_id("next")).await?;
    assert_eq!(next_id(&mut peer).await?, "next");
    Ok(())
}

#[tokio::test]
async fn republishing_needs_a_connection_that_reconnects() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (_peer, _connection, channel) = mock.connect(factory).await?;
    assert_fails!(channel.enable_republishing().await, Error::Invalid(text) if text.contains("reconnect"));
    Ok(())
}
