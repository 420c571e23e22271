//! Queues, exchanges and bindings.

use anyhow::Result;
use shardmq::client::{Binding, Exchange, Message, Queue, Table};

use super::scene::{Scene, drain};

#[tokio::test]
async fn queue_is_counted_purged_and_deleted() -> Result<()> {
    let scene = Scene::with_messages(3).await?;
    let (channel, queue) = (&scene.channel, &scene.queue);
    assert_eq!(channel.declare_queue(Queue::durable(queue)).await?.messages, 3);
    assert_eq!(channel.purge_queue(queue).await?, 3);
    channel.publish_confirmed(scene.message("last")).await?;
    assert_eq!(channel.delete_queue(queue).await?, 1);
    assert_eq!(channel.inspect_queue(queue).await.unwrap_err().code(), Some(404));
    Ok(())
}

#[tokio::test]
async fn conditional_deletes_spare_what_is_in_use() -> Result<()> {
    let scene = Scene::with_messages(1).await?;
    let (exchange, channel) = (scene.site.name(), async || scene.connection.channel().await);
    scene.channel.declare_exchange(Exchange::fanout(&exchange)).await?;
    scene.channel.bind(Binding::queue(&scene.queue, &exchange, "")).await?;
    assert_eq!(channel().await?.delete_queue_if(&scene.queue, false, true).await.unwrap_err().code(), Some(406));
    let _consumer = scene.channel.consume(&scene.queue).await?;
    assert_eq!(channel().await?.delete_queue_if(&scene.queue, true, false).await.unwrap_err().code(), Some(406));
    assert_eq!(channel().await?.delete_exchange_if(&exchange, true).await.unwrap_err().code(), Some(406));

    scene.channel.inspect_exchange(&exchange).await?;
    scene.channel.delete_exchange(&exchange).await?;
    assert_eq!(scene.channel.inspect_exchange(&exchange).await.unwrap_err().code(), Some(404));
    Ok(())
}

#[tokio::test]
async fn temporary_queue_gets_a_name_and_is_exclusive() -> Result<()> {
    let (owner, other) = (Scene::new().await?, Scene::new().await?);
    let name = owner.channel.declare_queue(Queue::temporary()).await?.name;
    assert_eq!(other.channel.inspect_queue(&name).await.unwrap_err().code(), Some(405));
    Ok(())
}

#[tokio::test]
async fn each_exchange_type_routes_until_unbound() -> Result<()> {
    let scene = Scene::new().await?;
    let (channel, name) = (&scene.channel, || scene.site.name());
    let pdf = Table::new().with("format", "pdf");
    for (make, key, expected) in [
        (Exchange::direct as fn(String) -> Exchange, "a.b", &["match"][..]),
        (Exchange::topic, "a.*", &["match"]),
        (Exchange::headers, "", &["match"]),
        (Exchange::fanout, "", &["match", "other"]),
    ] {
        let exchange = name();
        let binding = Binding::queue(&scene.queue, &exchange, key).argument("format", "pdf");
        let matching = Message::new(&exchange, "a.b", "match").headers(&pdf);
        channel.declare_exchange(make(exchange.clone()).transient()).await?;
        channel.bind(binding.clone()).await?;
        channel.publish_confirmed(matching).await?;
        channel.publish_confirmed(Message::new(&exchange, "b.b", "other")).await?;
        channel.unbind(binding).await?;
        channel.publish_confirmed(matching).await?;
        assert_eq!(drain(channel, &scene.queue).await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn internal_exchange_takes_messages_only_from_another_exchange() -> Result<()> {
    let scene = Scene::new().await?;
    let (channel, outer, inner) = (&scene.channel, scene.site.name(), scene.site.name());
    channel.declare_exchange(Exchange::fanout(&outer)).await?;
    channel.declare_exchange(Exchange::fanout(&inner).internal()).await?;
    channel.bind(Binding::queue(&scene.queue, &inner, "")).await?;
    channel.bind(Binding::exchange(&inner, &outer, "")).await?;
    channel.publish_confirmed(Message::new(&outer, "", "bound")).await?;
    channel.unbind(Binding::exchange(&inner, &outer, "")).await?;
    channel.publish_confirmed(Message::new(&outer, "", "unbound")).await?;
    assert_eq!(drain(channel, &scene.queue).await?, ["bound"]);
    assert_eq!(channel.publish_confirmed(Message::new(&inner, "", "")).await.unwrap_err().code(), Some(403));
    Ok(())
}
