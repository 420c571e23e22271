//! Calls fail with the broker's code and text.

use anyhow::Result;
use shardmq::{
    client::{ConnectionFactory, Error, Event, Message},
    internals::amqp::{ShortStr, method::*},
};

use super::{
    mock::Mock,
    scene::{Scene, Site, assert_fails, soon},
};

#[tokio::test]
async fn refusal_reaches_everything_on_the_channel_and_no_other() -> Result<()> {
    let scene = Scene::new().await?;
    let (channel, missing) = (scene.connection.channel().await?, scene.site.name());
    let mut consumer = channel.consume(&scene.queue).await?;
    channel.enable_confirms().await?;
    let confirmation = channel.publish(Message::new(&missing, "", "")).await?;
    for outcome in [
        channel.inspect_queue(&scene.queue).await.map(drop),
        confirmation.await,
        soon(consumer.next()).await.unwrap().map(drop),
        channel.wait_for_confirms().await,
        channel.publish(scene.message("")).await.map(drop),
        channel.close().await,
    ] {
        assert_fails!(outcome, Error::ChannelClosed { code: 404, text, .. } if text.contains(&missing));
    }
    Ok(scene.channel.publish_confirmed(scene.message("")).await?)
}

#[tokio::test]
async fn close_that_crosses_the_brokers_leaves_the_connection_working() -> Result<()> {
    let scene = Scene::new().await?;
    let missing = scene.site.name();
    for _ in 0..20 {
        let channel = scene.connection.channel().await?;
        channel.publish(Message::new(&missing, "", "")).await?;
    }
    Ok(scene.connection.close().await?)
}

#[tokio::test]
async fn brokers_close_fails_waiting_calls_and_is_answered() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, connection, channel) = mock.connect(factory).await?;
    let mut events = connection.events();
    let close = ConnectionClose { reply_code: 320, reply_text: ShortStr::truncated("bye"), ..Default::default() };
    let (call, closing) = tokio::join!(channel.get("jobs"), peer.answer(BasicGet::ID, 0, &close));
    closing?;
    assert_fails!(call, Error::ConnectionClosed { code: 320, text, .. } if text == "bye");
    assert!(matches!(events.try_next(), Some(Event::Disconnected(_))));
    peer.expect(ConnectionCloseOk::ID).await?;
    assert_eq!(connection.close().await.unwrap_err().code(), Some(320));
    Ok(())
}

#[tokio::test]
async fn wrong_password_or_vhost_is_named() -> Result<()> {
    let site = Site::new()?;
    let factory = ConnectionFactory::from_url(&site.url)?;
    assert_fails!(factory.clone().login("guest", "wrong").connect().await, Error::ConnectionClosed { code: 403, .. });
    assert_fails!(factory.vhost(site.name()).connect().await, Error::ConnectionClosed { code: 530, .. });
    Ok(())
}

#[tokio::test]
async fn refused_connection_says_what_to_check() -> Result<()> {
    // Bound but not listening, so that nothing else can take the port.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let address = socket.local_addr()?;
    let error = ConnectionFactory::from_url(&format!("amqp://{address}"))?.connect().await.unwrap_err();
    assert_eq!(error.to_string(), format!("connection refused at {address}: is the broker running?"));
    Ok(())
}
