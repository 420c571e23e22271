//! Refusals carry RabbitMQ's codes, and close no more than they must.

use lapin::options::QueueDeclareOptions;

use super::at_each_shard_count;
use crate::support::client::{Client, reply_code};

#[test]
fn channel_errors_close_only_their_channel() {
    at_each_shard_count(async |broker| {
        let (client, owner) = (Client::connect(broker.address()).await?, Client::connect(broker.address()).await?);
        let plain = QueueDeclareOptions::default();
        owner
            .channel
            .queue_declare("private".into(), QueueDeclareOptions { exclusive: true, ..plain }, Default::default())
            .await?;
        client.declare("jobs").await?;

        for (queue, options, code) in [
            ("amq.reserved", plain, 403),
            ("missing", QueueDeclareOptions { passive: true, ..plain }, 404),
            ("private", QueueDeclareOptions { passive: true, ..plain }, 405),
            ("jobs", QueueDeclareOptions { auto_delete: true, ..plain }, 406),
        ] {
            let channel = client.connection.create_channel().await?;
            let declared = channel.queue_declare(queue.into(), options, Default::default()).await;
            assert_eq!(reply_code(declared), Some(code), "{queue}");
            assert!(!channel.status().connected(), "{queue}");
        }

        client.fill("jobs", ["still open"]).await?;
        assert_eq!(client.drain("jobs").await?, ["still open"]);
        Ok(())
    });
}

#[test]
fn transient_queue_is_not_found_after_a_crash() {
    at_each_shard_count(async |broker| {
        let before = Client::connect(broker.address()).await?;
        before.declare("jobs").await?;

        broker.restart(4);

        let after = Client::connect(broker.address()).await?;
        assert_eq!(reply_code(after.ready_count("jobs").await), Some(404));
        Ok(())
    });
}
