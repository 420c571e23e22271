//! Descriptions of queues, exchanges, bindings and consumers, and the AMQP methods that declare them.

use std::time::Duration;

use super::{Result, Retry, Table, Value, error::short_str, millis::millis};
use crate::amqp::{MethodId, Outgoing, method::*};

const DELAYED_EXCHANGE: &str = "x-delayed-message";

/// A queue to declare.
///
/// ```
/// # use shardmq::client::Queue;
/// let retries = Queue::durable("retries").argument("x-message-ttl", 30_000).argument("x-dead-letter-exchange", "work");
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Queue {
    pub(super) name: String,
    durable: bool,
    exclusive: bool,
    pub(super) auto_delete: bool,
    arguments: Table,
}

/// An exchange to declare. It is durable unless it is made [`transient`](Self::transient).
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Exchange {
    pub(super) name: String,
    kind: String,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Table,
}

/// A route from an exchange to a queue or to another exchange.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Binding {
    pub(super) source: String,
    pub(super) destination: String,
    pub(super) is_to_queue: bool,
    pub(super) routing_key: String,
    arguments: Table,
}

/// A consumer to start. A queue's name converts to a consumer with manual acknowledgements.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Consume {
    pub(super) queue: String,
    pub(super) tag: String,
    pub(super) auto_ack: bool,
    pub(super) auto_extend: Option<Duration>,
    exclusive: bool,
    arguments: Table,
}

macro_rules! switches {
    ($type:ty: $($(#[$doc:meta])* $method:ident => $field:ident = $value:literal,)*) => {
        impl $type {
            $(
                $(#[$doc])*
                pub fn $method(self) -> Self {
                    Self { $field: $value, ..self }
                }
            )*

            /// Adds an argument.
            pub fn argument(self, name: impl Into<String>, value: impl Into<Value>) -> Self {
                Self { arguments: self.arguments.with(name, value), ..self }
            }
        }
    };
}

impl Queue {
    /// A queue that survives a restart of the broker, with its persistent messages.
    pub fn durable(name: impl Into<String>) -> Self {
        Self { durable: true, ..Self::transient(name) }
    }

    /// A queue that a restart of the broker removes.
    pub fn transient(name: impl Into<String>) -> Self {
        Self { name: name.into(), durable: false, exclusive: false, auto_delete: false, arguments: Table::new() }
    }

    /// An exclusive queue with a generated name, which [`QueueInfo`](super::QueueInfo) gives.
    pub fn temporary() -> Self {
        Self::transient("").exclusive()
    }

    /// A message that goes back to the queue waits before it is delivered again. Other messages pass it.
    pub fn retry(self, retry: Retry) -> Self {
        retry.add_to(self)
    }

    /// A delivery that is not settled within `timeout` goes back to the queue, and its channel stays open.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        self.argument("x-ack-timeout", millis(timeout))
    }

    /// Messages with the same routing key are delivered in order, and one at a time over all consumers.
    pub fn group_by_routing_key(self) -> Self {
        self.argument("x-group-by", "routing-key")
    }

    /// Messages with the same value in this header are delivered in order, and one at a time over all consumers.
    pub fn group_by_header(self, name: &str) -> Self {
        self.argument("x-group-by", format!("header:{name}"))
    }

    /// A message whose [id](super::Message::message_id) the queue has taken within `window` is confirmed, but is not
    /// stored again.
    pub fn dedup_window(self, window: Duration) -> Self {
        self.argument("x-dedup-window", millis(window))
    }

    /// The [`dedup_window`](Self::dedup_window) compares this header, in place of the message id.
    pub fn dedup_header(self, name: &str) -> Self {
        self.argument("x-dedup-header", name)
    }

    pub(super) fn encode(&self, passive: bool, channel: u16, out: &mut Vec<u8>) -> Result<MethodId> {
        let (&Self { durable, exclusive, auto_delete, .. }, arguments) = (self, self.arguments.encode()?);
        let (queue, arguments) = (short_str("queue name", &self.name)?, arguments.as_table());
        QueueDeclare { queue, passive, durable, exclusive, auto_delete, nowait: false, arguments }.encode(channel, out);
        Ok(QueueDeclareOk::ID)
    }
}

switches! { Queue:
    /// Only this connection may use the queue, and it is deleted when the connection ends.
    exclusive => exclusive = true,
    /// The queue is deleted when its last consumer has gone.
    auto_delete => auto_delete = true,
}

impl Exchange {
    /// An exchange of any type, such as `x-consistent-hash`.
    pub fn new(name: impl Into<String>, kind: impl Into<String>) -> Self {
        let (name, kind) = (name.into(), kind.into());
        Self { name, kind, durable: true, auto_delete: false, internal: false, arguments: Table::new() }
    }

    /// Routes by the whole routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::new(name, "direct")
    }

    /// Routes to everything that is bound.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::new(name, "fanout")
    }

    /// Routes by patterns over the key's dot-separated words, where `*` is one word and `#` any number.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(name, "topic")
    }

    /// Routes by comparing a message's headers with each binding's arguments.
    pub fn headers(name: impl Into<String>) -> Self {
        Self::new(name, "headers")
    }

    /// Makes this an `x-delayed-message` exchange. It holds a message that has
    /// [`route_after`](super::Message::route_after), and then routes it as its former type would.
    ///
    /// ```
    /// # use shardmq::client::Exchange;
    /// let reminders = Exchange::topic("reminders").delayed();
    /// ```
    pub fn delayed(self) -> Self {
        if self.kind == DELAYED_EXCHANGE {
            return self;
        }
        Self { kind: DELAYED_EXCHANGE.into(), arguments: self.arguments.with("x-delayed-type", self.kind), ..self }
    }

    pub(super) fn encode(&self, passive: bool, channel: u16, out: &mut Vec<u8>) -> Result<MethodId> {
        let (&Self { durable, auto_delete, internal, .. }, arguments) = (self, self.arguments.encode()?);
        let (exchange, kind) = (short_str("exchange name", &self.name)?, short_str("exchange type", &self.kind)?);
        let arguments = arguments.as_table();
        ExchangeDeclare { exchange, kind, passive, durable, auto_delete, internal, nowait: false, arguments }
            .encode(channel, out);
        Ok(ExchangeDeclareOk::ID)
    }
}

switches! { Exchange:
    /// A restart of the broker removes the exchange.
    transient => durable = false,
    /// The exchange is deleted when its last binding has gone.
    auto_delete => auto_delete = true,
    /// Only other exchanges may route to the exchange; no client may publish to it.
    internal => internal = true,
}

impl Binding {
    /// Routes to `queue` what `exchange` matches with `routing_key`.
    pub fn queue(queue: impl Into<String>, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        let (destination, source, routing_key) = (queue.into(), exchange.into(), routing_key.into());
        Self { source, destination, is_to_queue: true, routing_key, arguments: Table::new() }
    }

    /// Routes to the exchange `destination` what the exchange `source` matches with `routing_key`.
    pub fn exchange(destination: impl Into<String>, source: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self { is_to_queue: false, ..Self::queue(destination, source, routing_key) }
    }

    pub(super) fn encode(&self, binds: bool, channel: u16, out: &mut Vec<u8>) -> Result<MethodId> {
        let (source, destination) =
            (short_str("exchange name", &self.source)?, short_str("destination", &self.destination)?);
        let (routing_key, arguments) = (short_str("binding key", &self.routing_key)?, self.arguments.encode()?);
        let (queue, exchange, arguments, nowait) = (destination, source, arguments.as_table(), false);
        let (method, answer): (&dyn Outgoing, _) = match (self.is_to_queue, binds) {
            (true, true) => (&QueueBind { queue, exchange, routing_key, nowait, arguments }, QueueBindOk::ID),
            (true, false) => (&QueueUnbind { queue, exchange, routing_key, arguments }, QueueUnbindOk::ID),
            (false, true) => {
                (&ExchangeBind { destination, source, routing_key, nowait, arguments }, ExchangeBindOk::ID)
            }
            (false, false) => {
                (&ExchangeUnbind { destination, source, routing_key, nowait, arguments }, ExchangeUnbindOk::ID)
            }
        };
        method.encode(channel, out);
        Ok(answer)
    }
}

switches! { Binding: }

impl Consume {
    /// A consumer of this queue.
    pub fn queue(name: impl Into<String>) -> Self {
        Self {
            queue: name.into(),
            tag: String::new(),
            auto_ack: false,
            auto_extend: None,
            exclusive: false,
            arguments: Table::new(),
        }
    }

    /// Names the consumer, in place of a generated tag.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    /// A delivery to this consumer that is not settled within `timeout` goes back to its queue, and the channel stays
    /// open.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        self.argument("x-ack-timeout", millis(timeout))
    }

    /// Keeps [extending](super::Delivery::extend) each delivery to `timeout` from now, until it is settled or dropped.
    /// That includes the prefetched deliveries that the program has not yet seen.
    ///
    /// AMQP does not tell a client the ack time-out. So pass the one that the consumer, its queue or a policy has, or
    /// a shorter one. A handler that hangs keeps its delivery, so give it a time limit of its own.
    ///
    /// Nothing is sent to a broker that cannot extend, such as RabbitMQ.
    pub fn auto_extend(self, timeout: Duration) -> Self {
        Self { auto_extend: Some(timeout), ..self }
    }

    pub(super) fn encode(&self, channel: u16, out: &mut Vec<u8>) -> Result<MethodId> {
        let (queue, consumer_tag) = (short_str("queue name", &self.queue)?, short_str("consumer tag", &self.tag)?);
        let (no_ack, exclusive, arguments) = (self.auto_ack, self.exclusive, self.arguments.encode()?);
        let arguments = arguments.as_table();
        BasicConsume { queue, consumer_tag, no_local: false, no_ack, exclusive, nowait: false, arguments }
            .encode(channel, out);
        Ok(BasicConsumeOk::ID)
    }
}

switches! { Consume:
    /// The broker removes each message as it sends it. Prefetch does not apply, so a slow program accumulates messages
    /// in memory, and loses them if it exits.
    auto_ack => auto_ack = true,
    /// The queue may have no other consumer.
    exclusive => exclusive = true,
}

impl From<&str> for Consume {
    fn from(queue: &str) -> Self {
        Self::queue(queue)
    }
}

impl From<&String> for Consume {
    fn from(queue: &String) -> Self {
        Self::queue(queue)
    }
}
