//! Ack time-outs, and extending them.

use std::{thread, time::Duration};

use anyhow::{Context, Result};
use shardmq::{
    client::{Consume, Error, blocking},
    internals::amqp::method::*,
};
use tokio::{sync::mpsc, task::spawn_blocking, time::sleep};

use super::{
    mock::{Mock, TAG, delivery},
    scene::{MOMENT, Scene, assert_fails, next, soon},
};

/// A busy machine must get an extension through in half of this.
const TIMEOUT: Duration = Duration::from_secs(2);
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn extend_tells_whether_the_delivery_was_still_held() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue.ack_timeout(HOUR)).await?;
    scene.channel.publish(scene.message("job")).await?;
    scene.reaches(1, 0).await?;
    let job = scene.get().await?;
    assert_fails!(job.extend(Duration::ZERO).await, Error::Invalid(_));
    assert!(job.extend(HOUR).await?);
    assert!(job.extend(MOMENT).await?);
    scene.reaches(1, 0).await?;
    assert!(!job.extend(HOUR).await?);

    // The extensions have taken sequence numbers, but the refused one is no failed publish.
    scene.channel.publish(scene.message("next")).await?;
    Ok(scene.channel.wait_for_confirms().await?)
}

#[tokio::test]
async fn consumer_has_a_time_out_of_its_own() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue).await?;
    scene.channel.publish_confirmed(scene.message("job")).await?;
    let mut consumer = scene.channel.consume(Consume::queue(&scene.queue).ack_timeout(MOMENT)).await?;
    let _late = next(&mut consumer).await?;
    assert!(next(&mut consumer).await?.is_redelivered());
    Ok(())
}

#[tokio::test]
async fn slow_worker_keeps_its_running_and_prefetched_jobs() -> Result<()> {
    let work = async |has_confirms| {
        let scene = Scene::on_shardmq(|queue| queue.ack_timeout(TIMEOUT)).await?;
        if has_confirms {
            scene.channel.enable_confirms().await?;
        }
        for body in ["slow", "prefetched"] {
            scene.channel.publish(scene.message(body)).await?;
        }
        let (report, mut reports) = mpsc::unbounded_channel();
        let consumer = scene.channel.consume(Consume::queue(&scene.queue).auto_extend(TIMEOUT)).await?;
        let worker = consumer.spawn(1, move |job| {
            let report = report.clone();
            async move {
                if job.text() == "slow" {
                    sleep(TIMEOUT * 3 / 2).await;
                }
                report.send((job.text().into_owned(), job.extend(HOUR).await?))?;
                anyhow::Ok(job.ack().map(drop)?)
            }
        });
        for body in ["slow", "prefetched"] {
            assert_eq!(soon(reports.recv()).await, Some((body.into(), true)));
        }
        worker.stop().await
    };
    tokio::try_join!(work(false), work(true)).map(drop)
}

#[tokio::test]
async fn blocking_worker_keeps_its_job() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue.ack_timeout(TIMEOUT)).await?;
    scene.channel.publish_confirmed(scene.message("job")).await?;
    let (url, options) = (scene.site.url.clone(), Consume::queue(&scene.queue).auto_extend(TIMEOUT));
    let working = spawn_blocking(move || {
        let connection = blocking::Connection::open(&url)?;
        let mut consumer = connection.channel()?.consume(options)?;
        let job = consumer.next().context("no delivery came")??;
        thread::sleep(TIMEOUT * 3 / 2);
        anyhow::Ok(connection.block_on(job.extend(HOUR))?)
    });
    assert!(working.await??);
    Ok(())
}

#[tokio::test]
async fn dropped_delivery_is_no_longer_extended() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue.ack_timeout(4 * MOMENT)).await?;
    scene.channel.publish_confirmed(scene.message("job")).await?;
    let mut consumer = scene.channel.consume(Consume::queue(&scene.queue).auto_extend(4 * MOMENT)).await?;
    drop(next(&mut consumer).await?);
    assert!(next(&mut consumer).await?.is_redelivered());
    Ok(())
}

#[tokio::test]
async fn broker_without_the_capability_is_sent_no_extension() -> Result<()> {
    let (mock, factory) = Mock::listen().await?;
    let (mut peer, _connection, channel) = mock.connect(factory).await?;
    let consuming = channel.consume(Consume::queue("jobs").tag(TAG).auto_extend(MOMENT));
    let started = BasicConsumeOk::default();
    let mut consumer = tokio::join!(consuming, peer.answer(BasicConsume::ID, 1, &started)).0?;
    peer.write(&delivery(1, "job")).await?;
    let job = next(&mut consumer).await?;
    sleep(2 * MOMENT).await;
    assert!(job.extend(HOUR).await?);
    job.ack()?;
    peer.expect(BasicAck::ID).await.map(drop)
}
