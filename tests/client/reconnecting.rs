//! What a reconnecting client puts on its new socket, seen by a mock.

use anyhow::Result;
use shardmq::{
    client::{Consume, Error, Event, Message, RpcClient},
    internals::amqp::{Method, method::*},
};

use super::{
    mock::{Mock, TAG, delivery},
    scene::{assert_fails, next, soon},
};

#[tokio::test]
async fn deliveries_from_before_the_break_are_neither_acked_nor_handed_out() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = mock.connect(factory.reconnect()).await?;
    tokio::join!(channel.set_prefetch(2), peer.answer(BasicQos::ID, 1, &BasicQosOk {})).0?;
    let (consuming, started) = (channel.consume(Consume::queue("jobs").tag(TAG)), BasicConsumeOk::default());
    let mut consumer = tokio::join!(consuming, peer.answer(BasicConsume::ID, 1, &started)).0?;
    peer.write(&[delivery(1, "held"), delivery(2, "unseen")].concat()).await?;
    let held = next(&mut consumer).await?;

    drop(peer);
    let mut peer = mock.welcome_back().await?;
    peer.answer(BasicQos::ID, 1, &BasicQosOk {}).await?;
    peer.answer(BasicConsume::ID, 1, &started).await?;
    peer.write(&delivery(7, "new")).await?;
    assert!(!held.ack()?);
    let new = next(&mut consumer).await?;
    assert_eq!(new.text(), "new");
    assert!(new.ack()?);
    let first_sent = peer.next_method().await?;
    assert!(matches!(Method::decode(&first_sent), Ok(Method::BasicAck(ack)) if ack.delivery_tag == 7));
    Ok(())
}

#[tokio::test]
async fn unconfirmed_publish_fails_and_numbering_starts_again() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (peer, _connection, channel) = mock.connect(factory.reconnect()).await?;
    let message = Message::to_queue("jobs", "");
    channel.enable_confirms().await?;
    let unconfirmed = channel.publish(message).await?;
    drop(peer);
    assert_fails!(unconfirmed.await, Error::ConnectionLost(_));

    let confirming = async {
        let mut peer = mock.welcome_back().await?;
        peer.expect(ConfirmSelect::ID).await?;
        peer.answer(BasicPublish::ID, 1, &BasicAck { delivery_tag: 1, multiple: false }).await.map(|()| peer)
    };
    let (confirmed, peer) = tokio::join!(channel.publish_confirmed(message), confirming);
    let _peer = peer?;
    confirmed?;
    assert_fails!(channel.wait_for_confirms().await, Error::ConnectionLost(_));
    Ok(())
}

#[tokio::test]
async fn attempts_go_on_until_the_connection_is_closed() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (peer, connection, channel) = mock.connect(factory.reconnect()).await?;
    let mut events = connection.events();
    drop(peer);
    assert!(matches!(soon(events.next()).await, Some(Event::Disconnected(_))));
    for _ in 0..2 {
        drop(mock.accept().await?);
        assert!(matches!(soon(events.next()).await, Some(Event::ReconnectFailed(_))));
    }
    let (waiting, closed) = tokio::join!(biased; channel.get("jobs"), connection.close());
    assert_fails!(waiting, Error::Closed);
    assert_fails!(closed, Error::ConnectionLost(_));
    Ok(())
}

#[tokio::test]
async fn confirmed_request_fails_at_the_break_and_not_at_its_time_out() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, connection, _channel) = mock.connect(factory.reconnect()).await?;
    let calling = async {
        RpcClient::new(&connection).await?.call(Message::to_queue("jobs", ""), std::time::Duration::MAX).await
    };
    let confirming = async move {
        peer.answer(ChannelOpen::ID, 2, &ChannelOpenOk::default()).await?;
        peer.expect(ConfirmSelect::ID).await?;
        peer.answer(BasicConsume::ID, 2, &BasicConsumeOk::default()).await?;
        peer.answer(BasicPublish::ID, 2, &BasicAck { delivery_tag: 1, multiple: false }).await
    };
    let (reply, confirmed) = tokio::join!(soon(calling), confirming);
    assert_fails!(reply, Error::ConnectionLost(_));
    confirmed
}
