//! Bodies and properties arrive as they were sent.

use lapin::{
    BasicProperties,
    types::{AMQPValue, DecimalValue, FieldTable},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use shardmq::internals::{amqp::FRAME_OVERHEAD, model::LARGE_BODY_MIN};

use super::at_each_shard_count;
use crate::support::client::{Client, next};

#[test]
fn bodies_from_empty_to_many_frames_arrive_intact() {
    at_each_shard_count(async |broker| {
        let (publisher, worker) = (Client::connect(broker.address()).await?, Client::connect(broker.address()).await?);
        publisher.declare("bodies").await?;
        let mut consumer = worker.consume("bodies").await?;

        let full_frame = publisher.connection.configuration().frame_max() as usize - FRAME_OVERHEAD;
        let mut rng = StdRng::seed_from_u64(1);
        for size in [0, 1, LARGE_BODY_MIN - 1, LARGE_BODY_MIN, full_frame, full_frame + 1, 3 << 20, 0] {
            let mut body = vec![0; size];
            rng.fill(&mut body[..]);
            publisher.publish("", "bodies", &body, Default::default()).await?;
            assert!(next(&mut consumer).await?.data == body, "the body of {size} bytes changed");
        }
        Ok(())
    });
}

#[test]
fn every_property_and_field_type_arrives_intact() {
    at_each_shard_count(async |broker| {
        let properties = BasicProperties::default()
            .with_content_type("text/plain".into())
            .with_content_encoding("utf-8".into())
            .with_headers(one_field_of_each_type())
            .with_delivery_mode(2)
            .with_priority(7)
            .with_correlation_id("request-1".into())
            .with_reply_to("replies".into())
            .with_expiration("600000".into())
            .with_message_id("message-1".into())
            .with_timestamp(1_700_000_000)
            .with_type("greeting".into())
            .with_user_id("guest".into())
            .with_app_id("tests".into())
            .with_cluster_id("cluster".into());
        let client = Client::connect(broker.address()).await?;
        client.declare("properties").await?;
        client.publish("", "properties", b"hello", properties.clone()).await?;

        assert_eq!(next(&mut client.consume("properties").await?).await?.properties, properties);
        Ok(())
    });
}

fn one_field_of_each_type() -> FieldTable {
    let mut table = FieldTable::default();
    for value in [
        AMQPValue::Boolean(true),
        AMQPValue::ShortShortInt(i8::MIN),
        AMQPValue::ShortShortUInt(u8::MAX),
        AMQPValue::ShortInt(i16::MIN),
        AMQPValue::ShortUInt(u16::MAX),
        AMQPValue::LongInt(i32::MIN),
        AMQPValue::LongUInt(u32::MAX),
        AMQPValue::LongLongInt(i64::MIN),
        AMQPValue::Float(1.5),
        AMQPValue::Double(-2.25),
        AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 314 }),
        AMQPValue::LongString("grüße".into()),
        AMQPValue::ByteArray(vec![0, 0xCE, 0xFF].into()),
        AMQPValue::Timestamp(1_700_000_000),
        AMQPValue::FieldArray(vec![AMQPValue::LongInt(1), AMQPValue::Void].into()),
        AMQPValue::Void,
    ] {
        table.insert(value.get_type().to_string().into(), value);
    }
    let nested = AMQPValue::FieldTable(table.clone());
    table.insert("nested".into(), nested);
    table
}
