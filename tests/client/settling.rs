//! Acknowledging, requeueing and rejecting.

use anyhow::Result;
use shardmq::client::{Message, Queue};

use super::scene::{Scene, drain};

#[tokio::test]
async fn requeued_message_comes_again_and_says_so() -> Result<()> {
    let scene = Scene::with_messages(1).await?;
    let first = scene.get().await?;
    assert!(!first.is_redelivered());
    assert!(first.requeue()?);
    scene.reaches(1, 0).await?;
    assert!(scene.get().await?.is_redelivered());
    Ok(())
}

#[tokio::test]
async fn rejected_message_is_dead_lettered() -> Result<()> {
    let scene = Scene::new().await?;
    let source = Queue::temporary().argument("x-dead-letter-exchange", "");
    let source = scene.channel.declare_queue(source.argument("x-dead-letter-routing-key", &*scene.queue)).await?.name;
    scene.channel.publish_confirmed(Message::to_queue(&source, "")).await?;
    scene.channel.get(&source).await?.unwrap().reject()?;
    scene.reaches(1, 0).await?;
    assert_eq!(scene.get().await?.headers()["x-first-death-reason"], "rejected".into());
    Ok(())
}

#[tokio::test]
async fn multiple_covers_earlier_deliveries_and_recover_covers_the_rest() -> Result<()> {
    let scene = Scene::with_messages(6).await?;
    scene.get().await?;
    scene.get().await?.ack_multiple()?;
    scene.get().await?;
    scene.get().await?.nack_multiple(false)?;
    scene.get().await?;
    scene.channel.recover().await?;
    scene.reaches(2, 0).await?;
    assert_eq!(drain(&scene.channel, &scene.queue).await?, ["4", "5"]);
    Ok(())
}
