//! Which consumer gets which message.

use futures_lite::StreamExt;

use super::at_each_shard_count;
use crate::support::{
    Cable,
    client::{Client, next, text},
};

#[test]
fn six_messages_and_three_idle_consumers_give_two_each() {
    at_each_shard_count(async |broker| {
        let publisher = Client::connect(broker.address()).await?;
        publisher.declare("jobs").await?;
        let mut workers = Vec::new();
        for _ in 0..3 {
            let worker = Client::connect(broker.address()).await?;
            workers.push((worker.consume("jobs").await?, worker));
        }
        publisher.fill("jobs", 1..=6).await?;

        for ((consumer, _), share) in workers.iter_mut().zip([["1", "4"], ["2", "5"], ["3", "6"]]) {
            assert_eq!([text(&next(consumer).await?), text(&next(consumer).await?)], share);
        }
        Ok(())
    });
}

#[test]
fn busy_consumer_is_skipped_when_prefetch_is_one() {
    at_each_shard_count(async |broker| {
        let (busy, idle) = (Client::connect(broker.address()).await?, Client::connect(broker.address()).await?);
        busy.declare("jobs").await?;
        busy.set_prefetch(1).await?;
        idle.set_prefetch(1).await?;
        let (mut holding, mut working) = (busy.consume("jobs").await?, idle.consume("jobs").await?);
        busy.fill("jobs", 1..=20).await?;

        assert_eq!(text(&next(&mut holding).await?), "1");
        for number in 2..=20 {
            let delivery = next(&mut working).await?;
            assert_eq!(text(&delivery), number.to_string());
            delivery.ack(Default::default()).await?;
        }
        Ok(())
    });
}

#[test]
fn dead_connections_messages_are_redelivered_in_order() {
    at_each_shard_count(async |broker| {
        let cable = Cable::to(broker.address())?;
        let (doomed, heir) = (Client::connect(cable.address()).await?, Client::connect(broker.address()).await?);
        heir.declare("jobs").await?;
        heir.fill("jobs", 1..=5).await?;
        doomed.set_prefetch(3).await?;
        let mut holding = doomed.consume("jobs").await?;
        for _ in 0..3 {
            next(&mut holding).await?;
        }

        cable.cut()?;
        // Nothing tells one client of another's death, so ask until it shows.
        while heir.ready_count("jobs").await? < 5 {}

        let mut consumer = heir.consume("jobs").await?;
        for number in 1..=5 {
            let delivery = next(&mut consumer).await?;
            assert_eq!((text(&delivery), delivery.redelivered), (number.to_string(), number <= 3));
        }
        Ok(())
    });
}

#[test]
fn deleting_a_queue_cancels_its_consumer_and_spares_the_channel() {
    at_each_shard_count(async |broker| {
        let (worker, admin) = (Client::connect(broker.address()).await?, Client::connect(broker.address()).await?);
        worker.declare("jobs").await?;
        let mut consumer = worker.consume("jobs").await?;

        admin.channel.queue_delete("jobs".into(), Default::default()).await?;

        assert!(consumer.next().await.is_none(), "the stream must end without an error");
        worker.declare("jobs").await
    });
}
