//! What the broker says about itself in `connection.start`.

use crate::amqp::{ShortStr, TableBuf, Value};

/// The RabbitMQ release whose behaviour shardmq follows.
pub const COMPATIBILITY_LEVEL: &str = "4.2.5";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const CAPABILITIES: [&str; 10] = [
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "connection.blocked",
    "publisher_confirms",
    "basic.nack",
    "consumer_cancel_notify",
    "authentication_failure_close",
    "per_consumer_qos",
    "shardmq.extend",
];

/// The product that the broker announces. Clients choose their behaviour from it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Identity {
    #[default]
    RabbitMq,
    Shardmq,
}

impl Identity {
    pub(super) fn properties(self) -> TableBuf {
        let (product, version) = match self {
            Self::RabbitMq => ("RabbitMQ", COMPATIBILITY_LEVEL),
            Self::Shardmq => ("shardmq", VERSION),
        };
        let capabilities: TableBuf =
            CAPABILITIES.into_iter().map(|name| (ShortStr::truncated(name), Value::Bool(true))).collect();
        TableBuf::default()
            .with("capabilities", Value::Table(capabilities.as_table()))
            .with(
                "information",
                Value::text(&format!("shardmq {VERSION}, compatible with RabbitMQ {COMPATIBILITY_LEVEL}")),
            )
            .with("platform", Value::text("Rust"))
            .with("product", Value::text(product))
            .with("shardmq_version", Value::text(VERSION))
            .with("version", Value::text(version))
    }
}
