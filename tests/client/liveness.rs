//! Heartbeats, blocked notices and time-outs.

use std::time::Duration;

use anyhow::Result;
use shardmq::{
    client::{Error, Event, Message},
    internals::amqp::{FrameKind, ShortStr, method::*},
};

use super::{
    mock::Mock,
    scene::{assert_fails, soon},
};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test]
async fn idle_client_sends_heartbeats_and_gives_up_on_a_silent_broker() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, connection, channel) = mock.connect(factory.heartbeat(SECOND)).await?;
    let mut events = connection.events();
    assert_eq!(peer.next_frame().await?.0, FrameKind::Heartbeat as u8);
    assert!(matches!(soon(events.next()).await, Some(Event::Disconnected(_))));
    assert!(channel.get("jobs").await.unwrap_err().to_string().contains("heartbeats"));
    Ok(())
}

#[tokio::test]
async fn blocked_notices_reach_a_listener() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, connection, _channel) = mock.connect(factory).await?;
    let mut events = connection.events();
    peer.send(0, &ConnectionBlocked { reason: ShortStr::truncated("low on disk") }).await?;
    peer.send(0, &ConnectionUnblocked {}).await?;
    assert!(matches!(soon(events.next()).await, Some(Event::Blocked(reason)) if reason == "low on disk"));
    assert!(matches!(soon(events.next()).await, Some(Event::Unblocked)));
    Ok(())
}

#[tokio::test]
async fn answer_after_its_time_out_is_not_taken_for_the_next() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = mock.connect(factory.timeout(SECOND)).await?;
    assert_fails!(channel.purge_queue("slow").await, Error::Timeout(_));
    let answering = async {
        peer.answer(QueuePurge::ID, 1, &QueuePurgeOk { message_count: 1 }).await?;
        peer.answer(QueuePurge::ID, 1, &QueuePurgeOk { message_count: 2 }).await
    };
    let (count, answered) = tokio::join!(channel.purge_queue("prompt"), answering);
    assert_eq!(count?, 2);
    answered
}

#[tokio::test]
async fn publishing_to_a_broker_that_does_not_read_times_out() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (_peer, _connection, channel) = mock.connect(factory.timeout(SECOND)).await?;
    let body = vec![0; 1 << 20];
    let flooding = async {
        for _ in 0..200 {
            channel.publish(Message::to_queue("jobs", &body)).await?;
        }
        Ok(())
    };
    assert_fails!(flooding.await, Error::Timeout(_));
    Ok(())
}
