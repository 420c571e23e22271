//! Confirms one by one, in batches and as futures, with nacks and returns.

use anyhow::Result;
use shardmq::client::{Error, Message, Queue};

use super::scene::{Scene, assert_fails, soon};

async fn queue_with_room_for_one(scene: &Scene) -> Result<String> {
    let queue = Queue::temporary().argument("x-max-length", 1).argument("x-overflow", "reject-publish");
    Ok(scene.channel.declare_queue(queue).await?.name)
}

#[tokio::test]
async fn single_publish_reports_a_nack_or_a_return() -> Result<()> {
    let scene = Scene::new().await?;
    let (channel, small, nowhere) = (&scene.channel, queue_with_room_for_one(&scene).await?, scene.site.name());
    channel.publish_confirmed(Message::to_queue(&small, "")).await?;
    assert_fails!(channel.publish_confirmed(Message::to_queue(&small, "")).await, Error::Nacked);
    channel.publish_confirmed(Message::to_queue(&nowhere, "")).await?;
    assert_fails!(channel.publish_confirmed(Message::to_queue(&nowhere, "").mandatory()).await, Error::Unroutable);
    Ok(())
}

#[tokio::test]
async fn batch_reports_a_failure_once() -> Result<()> {
    let scene = Scene::new().await?;
    let small = queue_with_room_for_one(&scene).await?;
    scene.channel.enable_confirms().await?;
    for queue in [&small, &small, &scene.queue] {
        scene.channel.publish(Message::to_queue(queue, "")).await?;
    }
    assert_fails!(scene.channel.wait_for_confirms().await, Error::Nacked);
    scene.channel.publish(scene.message("")).await?;
    scene.channel.wait_for_confirms().await?;
    assert_eq!(scene.channel.inspect_queue(&scene.queue).await?.messages, 2);
    Ok(())
}

#[tokio::test]
async fn each_future_gets_its_own_outcome() -> Result<()> {
    let scene = Scene::new().await?;
    let (full, nowhere) = (queue_with_room_for_one(&scene).await?, scene.site.name());
    scene.channel.publish_confirmed(Message::to_queue(&full, "")).await?;
    let mut confirmations = Vec::new();
    for queue in [&scene.queue, &full, &nowhere].repeat(100) {
        let message = Message::to_queue(queue, "same").persistent().mandatory();
        confirmations.push((queue, scene.channel.publish(message).await?));
    }
    for (queue, confirmation) in confirmations {
        match confirmation.await {
            outcome if *queue == full => assert_fails!(outcome, Error::Nacked),
            outcome if *queue == nowhere => assert_fails!(outcome, Error::Unroutable),
            outcome => outcome?,
        }
    }
    Ok(())
}

#[tokio::test]
async fn returns_reach_a_listener_without_confirms() -> Result<()> {
    let scene = Scene::new().await?;
    let (mut returns, nowhere) = (scene.channel.returns(), scene.site.name());
    let confirmation = scene.channel.publish(Message::to_queue(&nowhere, "back").mandatory()).await?;
    assert_fails!(confirmation.await, Error::Invalid(_));
    assert_fails!(scene.channel.wait_for_confirms().await, Error::Invalid(_));
    let returned = soon(returns.next()).await.unwrap();
    assert_eq!([returned.routing_key(), returned.text()], [&nowhere, "back"]);
    scene.channel.close().await?;
    assert!(soon(returns.next()).await.is_none());
    Ok(())
}
