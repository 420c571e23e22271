//! Each kind of exchange. Publishes are confirmed, so a queue that lacks a message will never get it.

use lapin::{
    BasicProperties, ExchangeKind,
    types::{AMQPValue, FieldTable},
};

use super::at_each_shard_count;
use crate::support::client::Client;

#[test]
fn direct_exchange_matches_the_whole_key() {
    at_each_shard_count(async |broker| {
        let client = Client::connect(broker.address()).await?;
        for (queue, key) in [("errors", "error"), ("all", "error"), ("all", "info")] {
            client.bind(queue, "amq.direct", key, Default::default()).await?;
        }
        for key in ["error", "info", "error.disk"] {
            client.publish("amq.direct", key, key.as_bytes(), Default::default()).await?;
        }
        assert_eq!(client.drain("errors").await?, ["error"]);
        assert_eq!(client.drain("all").await?, ["error", "info"]);
        Ok(())
    });
}

#[test]
fn fanout_exchange_copies_to_every_queue() {
    at_each_shard_count(async |broker| {
        let client = Client::connect(broker.address()).await?;
        let kind = ExchangeKind::Fanout;
        client.channel.exchange_declare("news".into(), kind, Default::default(), Default::default()).await?;
        let queues: Vec<_> = (0..16).map(|number| format!("reader-{number}")).collect();
        for queue in &queues {
            client.bind(queue, "news", queue, Default::default()).await?;
        }
        for body in ["first", "second"] {
            client.publish("news", "ignored", body.as_bytes(), Default::default()).await?;
        }
        for queue in &queues {
            assert_eq!(client.drain(queue).await?, ["first", "second"], "{queue}");
        }
        Ok(())
    });
}

#[test]
fn topic_exchange_gives_one_copy_however_many_patterns_match() {
    at_each_shard_count(async |broker| {
        let client = Client::connect(broker.address()).await?;
        for (queue, pattern) in [("star", "eu.*"), ("hash", "eu.#"), ("overlap", "eu.*"), ("overlap", "#.paris")] {
            client.bind(queue, "amq.topic", pattern, Default::default()).await?;
        }
        for key in ["eu", "eu.paris", "eu.paris.north", "us.paris"] {
            client.publish("amq.topic", key, key.as_bytes(), Default::default()).await?;
        }
        assert_eq!(client.drain("star").await?, ["eu.paris"]);
        assert_eq!(client.drain("hash").await?, ["eu", "eu.paris", "eu.paris.north"]);
        assert_eq!(client.drain("overlap").await?, ["eu.paris", "us.paris"]);
        Ok(())
    });
}

#[test]
fn headers_exchange_matches_all_or_any() {
    at_each_shard_count(async |broker| {
        let client = Client::connect(broker.address()).await?;
        for mode in ["all", "any"] {
            let wanted = table(&[("x-match", mode), ("colour", "red"), ("shape", "round")]);
            client.bind(mode, "amq.headers", "", wanted).await?;
        }
        for (body, colour, shape) in [("cherry", "red", "round"), ("brick", "red", "square"), ("sky", "blue", "none")] {
            let properties = BasicProperties::default().with_headers(table(&[("colour", colour), ("shape", shape)]));
            client.publish("amq.headers", "", body.as_bytes(), properties).await?;
        }
        assert_eq!(client.drain("all").await?, ["cherry"]);
        assert_eq!(client.drain("any").await?, ["cherry", "brick"]);
        Ok(())
    });
}

fn table(entries: &[(&str, &str)]) -> FieldTable {
    let mut table = FieldTable::default();
    for &(name, value) in entries {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    table
}
