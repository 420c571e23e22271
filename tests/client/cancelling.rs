//! A future that is dropped loses nothing, and its answer goes to no other call.

use anyhow::Result;
use futures_lite::future::poll_once;
use shardmq::client::{Message, Queue};

use super::scene::{Scene, drain, numbers, until};

/// On a runtime with one thread, the request is queued and no answer can have come.
async fn abandon(call: impl Future) {
    assert!(poll_once(call).await.is_none());
}

#[tokio::test]
async fn dropped_calls_do_not_shift_answers() -> Result<()> {
    let scene = Scene::with_messages(2).await?;
    for _ in 0..20 {
        abandon(scene.channel.declare_queue(Queue::temporary())).await;
        abandon(scene.connection.channel()).await;
        let info = scene.channel.inspect_queue(&scene.queue).await?;
        assert_eq!((&info.name, info.messages), (&scene.queue, 2));
    }
    Ok(())
}

#[tokio::test]
async fn get_dropped_before_or_after_its_answer_loses_nothing() -> Result<()> {
    let scene = Scene::with_messages(2).await?;
    let mut answered = Box::pin(scene.channel.get(&scene.queue));
    abandon(&mut answered).await;
    assert_eq!(scene.channel.inspect_queue(&scene.queue).await?.messages, 1);
    drop(answered);
    abandon(scene.channel.get(&scene.queue)).await;
    // The first round trip brings the get's answer, and the second follows the requeue.
    for _ in 0..2 {
        scene.channel.inspect_queue(&scene.queue).await?;
    }
    scene.reaches(2, 0).await
}

#[tokio::test]
async fn dropped_consume_loses_nothing() -> Result<()> {
    let scene = Scene::with_messages(50).await?;
    for _ in 0..5 {
        abandon(scene.channel.consume(&scene.queue)).await;
    }
    let mut bodies = Vec::new();
    until(async || {
        bodies.extend(drain(&scene.channel, &scene.queue).await?);
        Ok(bodies.len() >= 50)
    })
    .await?;
    bodies.sort_by_key(|body| body.parse::<u32>().unwrap());
    assert_eq!(bodies, numbers(50));
    scene.reaches(0, 0).await
}

#[tokio::test]
async fn dropped_wait_for_a_confirm_does_not_shift_confirms() -> Result<()> {
    let scene = Scene::new().await?;
    let nowhere = scene.site.name();
    abandon(scene.channel.publish_confirmed(Message::to_queue(&nowhere, "").mandatory())).await;
    Ok(scene.channel.publish_confirmed(scene.message("").mandatory()).await?)
}
