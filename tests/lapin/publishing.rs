//! Confirms, order and returns.

use lapin::{Confirmation, options::BasicPublishOptions};

use super::at_each_shard_count;
use crate::support::client::{Client, next, send, text};

#[test]
fn confirmed_messages_are_queued_and_then_delivered_in_order() {
    at_each_shard_count(async |broker| {
        let (publisher, worker) = (Client::connect(broker.address()).await?, Client::connect(broker.address()).await?);
        publisher.declare("jobs").await?;
        publisher.fill("jobs", 1..=1000).await?;
        assert_eq!(worker.ready_count("jobs").await?, 1000);

        let mut consumer = worker.consume("jobs").await?;
        for number in 1..=1000 {
            let delivery = next(&mut consumer).await?;
            assert_eq!((text(&delivery), delivery.delivery_tag), (number.to_string(), number));
            assert!(!delivery.redelivered);
            delivery.ack(Default::default()).await?;
        }
        // Closing would put back whatever the acks had missed.
        worker.channel.close(200, "done".into()).await?;
        assert_eq!(publisher.ready_count("jobs").await?, 0);
        Ok(())
    });
}

#[test]
fn each_channel_keeps_its_order_while_others_publish() {
    const CHANNELS: usize = 8;
    const MESSAGES_EACH: usize = 200;
    at_each_shard_count(async |broker| {
        let mut clients = Vec::new();
        for _ in 0..4 {
            clients.push(Client::connect(broker.address()).await?);
        }
        clients[0].declare("merged").await?;
        let mut consumer = clients[0].consume("merged").await?;
        for (publisher, client) in (0..CHANNELS).zip(clients.iter().cycle()) {
            let channel = client.connection.create_channel().await?;
            tokio::spawn(async move {
                for number in 0..MESSAGES_EACH {
                    send(&channel, "merged", &format!("{publisher} {number}")).await.unwrap();
                }
            });
        }

        let mut received = vec![Vec::<usize>::new(); CHANNELS];
        for _ in 0..CHANNELS * MESSAGES_EACH {
            let body = text(&next(&mut consumer).await?);
            let (publisher, number) = body.split_once(' ').unwrap();
            received[publisher.parse::<usize>()?].push(number.parse()?);
        }
        assert_eq!(received, vec![Vec::from_iter(0..MESSAGES_EACH); CHANNELS]);
        Ok(())
    });
}

#[test]
fn only_an_unroutable_mandatory_message_is_returned() {
    at_each_shard_count(async |broker| {
        let client = Client::connect(broker.address()).await?;
        client.declare("somewhere").await?;
        let publish = async |key: &str, mandatory| {
            let options = BasicPublishOptions { mandatory, immediate: false };
            client.channel.basic_publish("".into(), key.into(), options, b"letter", Default::default()).await?.await
        };

        assert_eq!(publish("somewhere", true).await?, Confirmation::Ack(None));
        assert_eq!(publish("nowhere", false).await?, Confirmation::Ack(None));
        let Confirmation::Ack(Some(returned)) = publish("nowhere", true).await? else {
            panic!("the return must come before the ack");
        };
        assert_eq!((returned.reply_code, returned.reply_text.as_str()), (312, "NO_ROUTE"));
        assert_eq!((returned.delivery.routing_key.as_str(), text(&returned.delivery).as_str()), ("nowhere", "letter"));
        Ok(())
    });
}
