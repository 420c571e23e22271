//! Bodies, properties and headers arrive as they were sent.

use std::time::Duration;

use anyhow::Result;
use shardmq::client::{Error, Message, Table, Value};

use super::scene::{Scene, assert_fails, drain, next};

#[tokio::test]
async fn bodies_of_any_size_arrive_whole() -> Result<()> {
    const FULL_FRAME: usize = 131_072 - 8;
    let scene = Scene::new().await?;
    let mut consumer = scene.channel.consume(&scene.queue).await?;
    for size in [0, 1, FULL_FRAME - 1, FULL_FRAME, FULL_FRAME + 1, 2 * FULL_FRAME, 5_000_000] {
        let body: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        scene.channel.publish(scene.message(&body).message_id("id")).await?;
        let delivery = next(&mut consumer).await?;
        assert!(delivery.body() == body, "a body of {size} bytes");
        assert_eq!(delivery.message_id().as_deref(), Some("id"));
    }
    Ok(())
}

#[tokio::test]
async fn every_property_arrives() -> Result<()> {
    let scene = Scene::new().await?;
    let hour = Duration::from_secs(3600);
    let message = scene.message("").persistent().priority(3).expiration(hour).timestamp(1_700_000_000);
    let message = message.content_type("a").content_encoding("b").correlation_id("c").reply_to("d");
    scene.channel.publish_confirmed(message.message_id("e").kind("f").app_id("g").user_id("guest")).await?;

    let got = scene.get().await?;
    assert!(got.is_persistent());
    assert_eq!((got.priority(), got.expiration(), got.timestamp()), (Some(3), Some(hour), Some(1_700_000_000)));
    let texts = [got.content_type(), got.content_encoding(), got.correlation_id(), got.reply_to()];
    assert_eq!(texts.map(Option::unwrap), ["a", "b", "c", "d"]);
    assert_eq!(
        [got.message_id(), got.kind(), got.app_id(), got.user_id()].map(Option::unwrap),
        ["e", "f", "g", "guest"]
    );
    assert_eq!([got.exchange(), got.routing_key()], ["", &scene.queue]);
    Ok(())
}

#[tokio::test]
async fn headers_of_every_type_arrive() -> Result<()> {
    let scene = Scene::new().await?;
    let values = vec![
        Value::Void,
        true.into(),
        i64::MIN.into(),
        1.5.into(),
        "žluť".into(),
        Value::Decimal { scale: 2, value: 314 },
        Value::Bytes(vec![0, 255]),
        Value::Timestamp(7),
    ];
    let headers = Table::new().with("all", values).with("nested", Table::new().with("depth", 2));
    scene.channel.publish_confirmed(scene.message("").headers(&headers)).await?;
    assert_eq!(scene.get().await?.headers(), headers);
    Ok(())
}

#[tokio::test]
async fn what_does_not_fit_is_refused_and_harms_nothing() -> Result<()> {
    let scene = Scene::new().await?;
    let long = "x".repeat(256);
    let (long_name, huge) = (Table::new().with(&long, 1), Table::new().with("huge", "x".repeat(200_000)));
    let plain = scene.message("");
    for message in [Message::to_queue(&long, ""), plain.app_id(&long), plain.headers(&long_name), plain.headers(&huge)]
    {
        assert_fails!(scene.channel.publish_confirmed(message).await, Error::Invalid(_));
    }
    assert_fails!(scene.channel.inspect_queue(&long).await, Error::Invalid(_));
    scene.channel.publish_confirmed(scene.message("fits")).await?;
    assert_eq!(drain(&scene.channel, &scene.queue).await?, ["fits"]);
    Ok(())
}
