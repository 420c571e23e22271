//! Consumers as streams, and pulls with a time-out.

use anyhow::Result;
use futures_lite::StreamExt;
use shardmq::client::{Consume, Error};

use super::scene::{MOMENT, Scene, assert_fails, next, numbers, soon};

#[tokio::test]
async fn stream_keeps_the_order() -> Result<()> {
    let scene = Scene::with_messages(2000).await?;
    let consumer = scene.channel.consume(Consume::queue(&scene.queue).auto_ack()).await?;
    let bodies: Vec<_> = soon(consumer.take(2000).map(|it| it.unwrap().text().into_owned()).collect()).await;
    assert_eq!(bodies, numbers(2000));
    Ok(())
}

#[tokio::test]
async fn pull_times_out_and_then_still_works() -> Result<()> {
    let scene = Scene::new().await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    assert!(consumer.next_within(MOMENT).await?.is_none());
    scene.channel.publish(scene.message("late")).await?;
    assert_eq!(next(&mut consumer).await?.text(), "late");
    Ok(())
}

#[tokio::test]
async fn prefetch_limits_a_consumer() -> Result<()> {
    let scene = Scene::with_messages(5).await?;
    scene.channel.set_prefetch(2).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    scene.reaches(3, 1).await?;
    next(&mut consumer).await?.ack()?;
    scene.reaches(2, 1).await
}

#[tokio::test]
async fn global_prefetch_limits_consumers_together() -> Result<()> {
    let scene = Scene::with_messages(5).await?;
    scene.channel.set_global_prefetch(3).await?;
    let _consumers = [scene.channel.consume(&scene.queue).await?, scene.channel.consume(&scene.queue).await?];
    scene.reaches(2, 2).await
}

#[tokio::test]
async fn cancelled_consumer_hands_out_what_it_has_and_ends() -> Result<()> {
    let scene = Scene::with_messages(3).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    scene.reaches(0, 1).await?;
    consumer.cancel().await?;
    assert_eq!(soon(consumer.map(Result::unwrap).count()).await, 3);
    Ok(())
}

#[tokio::test]
async fn deleting_the_queue_ends_the_consumer_with_an_error() -> Result<()> {
    let scene = Scene::new().await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    scene.channel.delete_queue(&scene.queue).await?;
    assert_fails!(soon(consumer.next()).await.unwrap(), Error::Cancelled);
    assert!(consumer.next().await.is_none());
    Ok(())
}

#[tokio::test]
async fn closing_the_channel_ends_the_consumer_without_what_was_requeued() -> Result<()> {
    let scene = Scene::with_messages(3).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    scene.reaches(0, 1).await?;
    next(&mut consumer).await?.ack()?;
    scene.channel.close().await?;
    assert!(soon(consumer.next()).await.is_none());
    scene.reaches(2, 0).await
}

#[tokio::test]
async fn exclusive_consumer_keeps_others_out() -> Result<()> {
    let scene = Scene::new().await?;
    let _only = scene.channel.consume(Consume::queue(&scene.queue).exclusive()).await?;
    assert_eq!(scene.connection.channel().await?.consume(&scene.queue).await.unwrap_err().code(), Some(403));
    Ok(())
}

#[tokio::test]
async fn tag_is_taken_until_its_consumer_is_dropped() -> Result<()> {
    let scene = Scene::new().await?;
    let options = Consume::queue(&scene.queue).tag("mine");
    let first = scene.channel.consume(options.clone()).await?;
    assert_fails!(scene.channel.consume(options.clone()).await, Error::Invalid(_));
    drop(first);
    let mut second = scene.channel.consume(options).await?;
    scene.channel.publish(scene.message("for the second")).await?;
    assert_eq!(next(&mut second).await?.text(), "for the second");
    Ok(())
}
