//! Commits and rollbacks.

use anyhow::Result;
use shardmq::client::Error;

use super::scene::{Scene, assert_fails, drain};

#[tokio::test]
async fn only_committed_publishes_and_acks_count() -> Result<()> {
    let scene = Scene::with_messages(2).await?;
    scene.channel.enable_transactions().await?;
    scene.get().await?.ack()?;
    scene.channel.publish(scene.message("rolled back")).await?;
    scene.channel.rollback().await?;
    scene.get().await?.ack()?;
    scene.channel.publish(scene.message("committed")).await?;
    scene.channel.commit().await?;
    scene.channel.close().await?;
    scene.reaches(2, 0).await?;
    assert_eq!(drain(&scene.connection.channel().await?, &scene.queue).await?, ["0", "committed"]);
    Ok(())
}

#[tokio::test]
async fn wrong_mode_is_refused_without_closing_the_channel() -> Result<()> {
    let scene = Scene::new().await?;
    assert_fails!(scene.channel.commit().await, Error::Invalid(_));
    scene.channel.enable_transactions().await?;
    assert_fails!(scene.channel.enable_confirms().await, Error::Invalid(_));
    scene.channel.commit().await?;

    let confirming = scene.connection.channel().await?;
    confirming.enable_confirms().await?;
    assert_fails!(confirming.enable_transactions().await, Error::Invalid(_));
    Ok(confirming.close().await?)
}
