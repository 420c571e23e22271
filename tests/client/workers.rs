//! Consuming with a callback.

use std::sync::Arc;

use anyhow::{Result, bail};
use shardmq::client::{Error, Message, Queue};
use tokio::sync::{Semaphore, mpsc};

use super::scene::{Scene, next, numbers, soon};

#[tokio::test]
async fn stuck_handlers_fill_the_concurrency_and_stall_nothing_else() -> Result<()> {
    let scene = Scene::with_messages(10).await?;
    let (gate, (report, mut started)) = (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let handlers_gate = gate.clone();
    let worker = scene.channel.consume(&scene.queue).await?.spawn(3, move |job| {
        report.send(()).unwrap();
        let gate = handlers_gate.clone();
        async move {
            gate.acquire().await.unwrap().forget();
            job.ack().map(drop)
        }
    });
    scene.reaches(0, 1).await?;

    let other = scene.channel.declare_queue(Queue::temporary()).await?.name;
    let mut consumer = scene.channel.consume(&other).await?;
    scene.channel.publish_confirmed(Message::to_queue(&other, "")).await?;
    next(&mut consumer).await?.ack()?;
    assert_eq!(started.len(), 3);

    gate.add_permits(10);
    for _ in 0..10 {
        soon(started.recv()).await;
    }
    soon(worker.stop()).await?;
    scene.channel.close().await?;
    scene.reaches(0, 0).await
}

#[tokio::test]
async fn one_at_a_time_keeps_the_order() -> Result<()> {
    let scene = Scene::with_messages(100).await?;
    let (report, mut handled) = mpsc::unbounded_channel();
    let _worker = scene.channel.consume(&scene.queue).await?.spawn(1, move |job| {
        let report = report.clone();
        async move { anyhow::Ok(report.send(job.text().into_owned())?) }
    });
    for body in numbers(100) {
        assert_eq!(soon(handled.recv()).await, Some(body));
    }
    Ok(())
}

#[tokio::test]
async fn error_stops_the_worker_and_loses_nothing() -> Result<()> {
    let scene = Scene::with_messages(5).await?;
    let worker = scene.connection.channel().await?.consume(&scene.queue).await?.spawn(1, async |job| {
        if job.text() == "2" {
            bail!("cannot do 2");
        }
        Ok(job.ack().map(drop)?)
    });
    assert_eq!(soon(worker).await.unwrap_err().to_string(), "cannot do 2");
    scene.reaches(3, 0).await
}

#[tokio::test]
async fn panic_reaches_whoever_awaits_the_worker() -> Result<()> {
    let scene = Scene::with_messages(1).await?;
    let worker = scene.channel.consume(&scene.queue).await?.spawn::<_, Error>(1, async |_| panic!("on purpose"));
    assert!(soon(tokio::spawn(worker)).await.unwrap_err().is_panic());
    Ok(())
}

#[tokio::test]
async fn dropping_a_worker_cancels_its_consumer() -> Result<()> {
    let scene = Scene::new().await?;
    drop(scene.channel.consume(&scene.queue).await?.spawn(1, async |job| job.ack().map(drop)));
    scene.reaches(0, 0).await
}
