//! Sharing, dropping and closing connections, channels and consumers.

use anyhow::Result;
use shardmq::client::{Connection, Error, Message, Queue};
use tokio::{runtime::Builder, task::JoinSet};

use super::scene::{Scene, Site, assert_fails, next, numbers, soon};

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn many_channels_work_at_once() -> Result<()> {
    let scene = Scene::new().await?;
    let mut tasks = JoinSet::new();
    for _ in 0..40 {
        let (connection, shared) = (scene.connection.clone(), scene.channel.clone());
        tasks.spawn(async move {
            let channel = connection.channel().await?;
            let queue = channel.declare_queue(Queue::temporary()).await?.name;
            let mut consumer = channel.consume(&queue).await?;
            for body in numbers(20) {
                channel.publish_confirmed(Message::to_queue(&queue, &body)).await?;
                assert_eq!(shared.inspect_queue(&queue).await?.name, queue);
                assert_eq!(next(&mut consumer).await?.text(), body);
            }
            anyhow::Ok(channel.close().await?)
        });
    }
    soon(tasks.join_all()).await.into_iter().collect()
}

#[tokio::test]
async fn dropped_consumer_requeues_what_it_had_not_handed_out() -> Result<()> {
    let scene = Scene::with_messages(5).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    let held = next(&mut consumer).await?;
    drop(consumer);
    scene.reaches(4, 0).await?;
    assert!(held.ack()?);
    Ok(())
}

#[tokio::test]
async fn delivery_keeps_its_channel_and_connection_open() -> Result<()> {
    let scene = Scene::with_messages(2).await?;
    let channel = Connection::open(&scene.site.url).await?.channel().await?;
    let (acked, dropped) = (channel.get(&scene.queue).await?.unwrap(), channel.get(&scene.queue).await?);
    drop((channel, dropped));
    scene.reaches(0, 0).await?;
    assert!(acked.ack()?);
    scene.reaches(1, 0).await
}

#[tokio::test]
async fn closing_sends_what_is_unsent_and_refuses_more() -> Result<()> {
    let scene = Scene::new().await?;
    let connection = Connection::open(&scene.site.url).await?;
    let channel = connection.channel().await?;
    for _ in 0..500 {
        channel.publish(scene.message(&[0; 1000])).await?;
    }
    connection.close().await?;
    connection.close().await?;
    assert_fails!(channel.publish(scene.message("")).await, Error::Closed);
    assert_fails!(connection.channel().await, Error::Closed);
    scene.reaches(500, 0).await
}

#[test]
fn connection_fails_once_its_runtime_is_gone() -> Result<()> {
    let (site, runtime) = (Site::new()?, || Builder::new_current_thread().enable_all().build());
    let connection = runtime()?.block_on(Connection::open(&site.url))?;
    assert_fails!(runtime()?.block_on(connection.channel()), Error::ConnectionLost(_));
    Ok(())
}
