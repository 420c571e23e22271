//! Opens a data folder of each format version, as its release left it. Never make one of these folders again:
//! a change that needs that has broken existing users' data.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use lapin::{
    BasicProperties, ExchangeKind,
    message::Delivery,
    options::{BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use tempfile::TempDir;

use crate::support::{
    Broker, PATIENCE,
    client::{Client, reply_code, text},
};

/// `1/make.py` says what the folder holds.
#[test]
fn version_1_opens_whole() -> Result<()> {
    let folder = unpack("1")?;
    let check = Command::new(env!("CARGO_BIN_EXE_shardmq")).arg("check").arg(folder.path()).output()?;
    ensure!(check.status.success(), "{check:?}");

    let broker = Broker::start_in(folder, 3, &[]);
    let case = async {
        let client = Client::connect(broker.address()).await?;
        check_segment_messages(&client).await?;
        check_journal_messages(&client).await?;
        check_bindings(&client).await?;
        check_definitions(&client).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, case).await? })
}

async fn check_segment_messages(client: &Client) -> Result<()> {
    for number in (0..48).filter(|number| ![0, 1, 5].contains(number)) {
        let message = get(client, "backlog").await?;
        assert!(text(&message) == format!("{number:04}").repeat(16 << 10), "message {number} has another body");
        assert_eq!(message.redelivered, number < 5);
    }
    assert_eq!(client.ready_count("backlog").await?, 0);
    Ok(())
}

async fn check_journal_messages(client: &Client) -> Result<()> {
    let properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_content_type("text/plain".into())
        .with_timestamp(1_700_000_000)
        .with_headers(table("region", AMQPValue::LongString("north".into())));
    for (body, redelivered) in [("delivered", true), ("fresh", false)] {
        let message = get(client, "orders").await?;
        assert_eq!((text(&message).as_str(), message.redelivered), (body, redelivered));
        assert_eq!((message.exchange.as_str(), message.routing_key.as_str()), ("events", "order.created"));
        assert_eq!(message.properties, properties);
    }
    assert_eq!(client.ready_count("orders").await?, 0);
    assert_eq!(client.drain("audit").await?, ["acked", "delivered", "fresh"]);
    Ok(())
}

async fn check_bindings(client: &Client) -> Result<()> {
    for key in ["order.paid", "user.created"] {
        client.publish("events", key, key.as_bytes(), Default::default()).await?;
    }
    for region in ["north", "south"] {
        let headers = table("region", AMQPValue::LongString(region.into()));
        client.publish("regions", "", region.as_bytes(), BasicProperties::default().with_headers(headers)).await?;
    }
    assert_eq!(client.drain("orders").await?, ["order.paid"]);
    assert_eq!(client.drain("audit").await?, ["user.created", "north"]);
    Ok(())
}

/// A declaration is refused unless it matches what is stored.
async fn check_definitions(client: &Client) -> Result<()> {
    let internal = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
    client.channel.exchange_declare("inner".into(), ExchangeKind::Direct, internal, Default::default()).await?;
    let (durable, arguments) = (QueueDeclareOptions::durable(), table("x-max-length", AMQPValue::LongInt(1000)));
    client.channel.queue_declare("orders".into(), durable, arguments).await?;

    let channel = client.connection.create_channel().await?;
    assert_eq!(reply_code(channel.queue_declare("orders".into(), durable, Default::default()).await), Some(406));
    assert_eq!(reply_code(client.ready_count("deleted").await), Some(404));
    Ok(())
}

fn unpack(version: &str) -> Result<TempDir> {
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(version).join("data.tar.gz");
    let folder = TempDir::new()?;
    let status = Command::new("tar").arg("-xzf").arg(&archive).arg("-C").arg(folder.path()).status()?;
    ensure!(status.success(), "cannot unpack {}", archive.display());
    Ok(folder)
}

async fn get(client: &Client, queue: &str) -> Result<Delivery> {
    let message = client.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await?;
    Ok(message.with_context(|| format!("{queue} is short of a message"))?.delivery)
}

fn table(name: &str, value: AMQPValue) -> FieldTable {
    let mut table = FieldTable::default();
    table.insert(name.into(), value);
    table
}
