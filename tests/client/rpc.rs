//! Requests and replies.

use std::sync::Arc;

use anyhow::Result;
use shardmq::client::{Error, Message, RpcClient};
use tokio::task::JoinSet;

use super::scene::{MOMENT, Scene, assert_fails, next, numbers};
use crate::support::PATIENCE;

#[tokio::test]
async fn replies_in_reverse_order_find_their_calls() -> Result<()> {
    let scene = Scene::new().await?;
    let (rpc, mut calls) = (Arc::new(RpcClient::new(&scene.connection).await?), JoinSet::new());
    let (mut server, mut requests) = (scene.channel.consume(&scene.queue).await?, Vec::new());
    for body in numbers(20) {
        let (rpc, queue) = (rpc.clone(), scene.queue.clone());
        calls.spawn(async move {
            assert_eq!(rpc.call(Message::to_queue(&queue, &body), PATIENCE).await.unwrap().text(), body);
        });
        requests.push(next(&mut server).await?);
    }
    for request in requests.iter().rev() {
        request.reply(request.body()).await?;
    }
    calls.join_all().await;
    Ok(())
}

#[tokio::test]
async fn late_reply_is_not_taken_for_the_next() -> Result<()> {
    let scene = Scene::new().await?;
    let rpc = RpcClient::new(&scene.connection).await?;
    assert_fails!(rpc.call(scene.message("late"), MOMENT).await, Error::Timeout(_));
    let server = scene.channel.consume(&scene.queue).await?;
    let _server = server.spawn(1, async |request| request.reply(request.body()).await.map(drop));
    assert_eq!(rpc.call(scene.message("prompt"), PATIENCE).await?.text(), "prompt");
    Ok(())
}

#[tokio::test]
async fn request_to_no_queue_fails() -> Result<()> {
    let scene = Scene::new().await?;
    let rpc = RpcClient::new(&scene.connection).await?;
    assert_fails!(rpc.call(Message::to_queue(&scene.site.name(), ""), PATIENCE).await, Error::Unroutable);
    Ok(())
}

#[tokio::test]
async fn only_a_request_can_be_answered() -> Result<()> {
    let scene = Scene::with_messages(1).await?;
    assert_fails!(scene.get().await?.reply("").await, Error::Invalid(_));
    Ok(())
}
