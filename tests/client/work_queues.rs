//! Due times, retries, groups and de-duplication. Only shardmq has them, so `AMQP_URL` does not apply.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use shardmq::client::{Binding, Error, Exchange, Message, Queue, Retry, Table, Value};

use super::scene::{Scene, assert_fails, drain, next};

const WAIT: Duration = Duration::from_millis(200);
const HOUR: Duration = Duration::from_secs(3600);
/// The broker's clock counts whole milliseconds.
const TICK: Duration = Duration::from_millis(1);

#[tokio::test]
async fn message_is_not_delivered_before_it_is_due() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    // The header of an earlier delay must not override the new one.
    let headers = Table::new().with("x-deliver-at", 1).with("kept", true);
    scene.channel.publish(scene.message("next hour").headers(&headers).deliver_after(HOUR)).await?;
    let due = SystemTime::now() + WAIT;
    scene.channel.publish(scene.message("at").deliver_at(due)).await?;
    assert_eq!(next(&mut consumer).await?.text(), "at");
    assert!(SystemTime::now() + TICK >= due);

    let start = Instant::now();
    scene.channel.publish(scene.message("after").headers(&headers).deliver_after(WAIT)).await?;
    assert_eq!(next(&mut consumer).await?.headers(), Table::new().with("x-deliver-after", 200).with("kept", true));
    assert!(start.elapsed() + TICK >= WAIT);
    Ok(())
}

#[tokio::test]
async fn delay_that_the_broker_would_ignore_is_refused() -> Result<()> {
    let scene = Scene::new().await?;
    let (message, years) = (scene.message(""), HOUR * 24 * 365 * 11);
    for message in [message.deliver_at(SystemTime::now() + years), message.deliver_after(Duration::MAX)] {
        assert_fails!(scene.channel.publish(message).await, Error::Invalid(text) if text.contains("ten years"));
    }
    Ok(())
}

#[tokio::test]
async fn delayed_exchange_holds_and_then_routes_by_its_type() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue).await?;
    let exchange = scene.site.name();
    scene.channel.declare_exchange(Exchange::topic(&exchange).delayed().delayed()).await?;
    scene.channel.bind(Binding::queue(&scene.queue, &exchange, "eu.*")).await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    let start = Instant::now();
    scene.channel.publish_confirmed(Message::new(&exchange, "eu.paid", "").route_after(WAIT)).await?;
    assert_eq!(next(&mut consumer).await?.headers()["x-delay"], Value::Integer(-200));
    assert!(start.elapsed() + TICK >= WAIT);
    Ok(())
}

#[tokio::test]
async fn retry_types_tell_a_failure_from_a_return() -> Result<()> {
    let retry = Retry::exponential(HOUR, 2 * HOUR);
    for (retry, ready) in
        [(Retry::fixed(HOUR), &[][..]), (retry.only_failed(), &["returned"]), (retry.only_returned(), &["failed"])]
    {
        let scene = Scene::on_shardmq(|queue| queue.retry(retry)).await?;
        scene.channel.publish_confirmed(scene.message("failed")).await?;
        scene.channel.publish_confirmed(scene.message("returned")).await?;
        let (failed, returned) = (scene.get().await?, scene.get().await?);
        failed.retry()?;
        returned.requeue()?;
        assert_eq!(drain(&scene.channel, &scene.queue).await?, ready, "{retry:?}");
    }
    Ok(())
}

#[tokio::test]
async fn delivery_that_the_program_never_saw_has_not_failed() -> Result<()> {
    let scene = Scene::on_shardmq(|queue| queue.retry(Retry::fixed(HOUR).only_failed())).await?;
    scene.channel.publish_confirmed(scene.message("unseen")).await?;
    let consumer = scene.channel.consume(&scene.queue).await?;
    scene.reaches(0, 1).await?;
    drop(consumer);
    scene.reaches(1, 0).await
}

#[tokio::test]
async fn group_has_one_unsettled_message_at_a_time() -> Result<()> {
    let by_header: fn(Queue) -> Queue = |queue| queue.group_by_header("customer");
    for group_by in [by_header, Queue::group_by_routing_key] {
        let scene = Scene::on_shardmq(group_by).await?;
        let exchange = scene.site.name();
        scene.channel.declare_exchange(Exchange::fanout(&exchange)).await?;
        scene.channel.bind(Binding::queue(&scene.queue, &exchange, "")).await?;
        for (customer, body) in [("a", "a1"), ("a", "a2"), ("b", "b1")] {
            let headers = Table::new().with("customer", customer);
            scene.channel.publish_confirmed(Message::new(&exchange, customer, body).headers(&headers)).await?;
        }
        let mut consumer = scene.channel.consume(&scene.queue).await?;
        let (first, second) = (next(&mut consumer).await?, next(&mut consumer).await?);
        assert_eq!([first.text(), second.text()], ["a1", "b1"]);
        first.ack()?;
        assert_eq!(next(&mut consumer).await?.text(), "a2");
    }
    Ok(())
}

#[tokio::test]
async fn duplicates_are_found_by_id_or_by_header() -> Result<()> {
    let by_id: fn(Queue) -> Queue = |queue| queue.dedup_window(HOUR);
    let by_header: fn(Queue) -> Queue = |queue| queue.dedup_window(HOUR).dedup_header("order");
    for (dedup, kept) in [(by_id, ["first", "same order"]), (by_header, ["first", "same id"])] {
        let scene = Scene::on_shardmq(dedup).await?;
        for (id, order, body) in [("1", "a", "first"), ("1", "b", "same id"), ("2", "a", "same order")] {
            let headers = Table::new().with("order", order);
            scene.channel.publish_confirmed(scene.message(body).message_id(id).headers(&headers)).await?;
        }
        assert_eq!(drain(&scene.channel, &scene.queue).await?, kept);
    }
    Ok(())
}
