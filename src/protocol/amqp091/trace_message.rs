//! The routing key and the headers of a trace message, as RabbitMQ writes them.

use super::{Client, PROPERTIES_SIZE_MAX};
use crate::{
    amqp::{ArrayBuf, Properties, ShortStr, TableBuf, Value},
    catalog::Catalog,
    model::{Flags, MessageParts, Name, QueueAddress},
    routing::Copies,
};

/// The exchanges with this prefix carry the broker's own messages.
const BROKER_PREFIX: &[u8] = b"amq.rabbitmq.";
/// A truncated trace lists this many routing keys and queues.
const TRUNCATED_LIST_MAX: usize = 100;

/// Something that a client has done with a message.
pub struct Trace<'a> {
    pub event: TraceEvent<'a>,
    pub message: MessageParts<'a>,
    pub vhost: &'a Name,
    pub client: &'a Client,
    pub channel: u16,
}

#[derive(Clone, Copy)]
pub enum TraceEvent<'a> {
    Publish { queues: &'a [QueueAddress] },
    Delivery { queue: QueueAddress, redelivered: bool },
}

impl Trace<'_> {
    /// Whether the message is a trace or an event, or a dead letter of one. A trace of a trace would never end, and
    /// events are for fewer users than traces are.
    pub(super) fn is_of_broker_message(&self) -> bool {
        let mut exchange = self.message.exchange.as_bytes();
        if self.message.flags.contains(Flags::DEAD_LETTERED) && !exchange.starts_with(BROKER_PREFIX) {
            let headers = self.properties().headers.unwrap_or_default();
            exchange = headers.get("x-first-death-exchange").and_then(Value::as_text).unwrap_or_default();
        }
        exchange.starts_with(BROKER_PREFIX)
    }

    /// Gives `None` for a delivery from a queue that has been deleted since.
    pub(super) fn routing_key(&self, catalog: &Catalog) -> Option<Name> {
        let key = match self.event {
            TraceEvent::Publish { .. } => format!("publish.{}", self.message.exchange),
            TraceEvent::Delivery { queue, .. } => format!("deliver.{}", catalog.queue(queue)?.spec.name),
        };
        Some(key.as_str().into())
    }

    /// A client fails on headers that do not fit a frame or are nested too deeply, so such headers are truncated.
    pub(super) fn encode_properties(&self, node: &str, catalog: &Catalog) -> Vec<u8> {
        let encode =
            |headers: &TableBuf| Properties { headers: Some(headers.as_table()), ..Default::default() }.to_bytes();
        let headers = self.headers(node, catalog, false);
        let encoded = encode(&headers);
        if encoded.len() <= PROPERTIES_SIZE_MAX && headers.as_table().checked().is_ok() {
            return encoded;
        }
        encode(&self.headers(node, catalog, true).with("truncated", Value::Bool(true)))
    }

    fn headers(&self, node: &str, catalog: &Catalog, is_truncated: bool) -> TableBuf {
        let list_max = if is_truncated { TRUNCATED_LIST_MAX } else { usize::MAX };
        let mut properties = self.properties();
        let copies = properties.headers.filter(|_| !self.message.envelope.ignores_copies()).map(Copies::of);
        let copies = copies.and_then(Result::ok).unwrap_or_default();
        let keys = [self.message.routing_key].into_iter().chain(copies.keys);
        let keys: ArrayBuf = keys.take(list_max).map(text).collect();
        if is_truncated {
            properties.headers = None;
        }

        let headers = TableBuf::default()
            .with("exchange_name", text(self.message.exchange))
            .with("routing_keys", Value::Array(keys.as_array()))
            .with("properties", Value::Table(as_table(&properties).as_table()))
            .with("node", Value::text(node))
            .with("vhost", text(self.vhost.as_short()))
            .with("connection", Value::text(&self.client.connection))
            .with("channel", Value::I32(self.channel.into()))
            .with("user", text(self.client.user.as_short()));
        match self.event {
            TraceEvent::Publish { queues } => {
                let specs = queues.iter().filter_map(|queue| Some(&catalog.queue(*queue)?.spec));
                let shown = specs.filter(|spec| spec.delayed_exchange().is_none());
                let names: ArrayBuf = shown.take(list_max).map(|spec| text(spec.name.as_short())).collect();
                headers.with("routed_queues", Value::Array(names.as_array()))
            }
            TraceEvent::Delivery { redelivered, .. } => headers.with("redelivered", Value::I32(redelivered.into())),
        }
    }

    fn properties(&self) -> Properties<'_> {
        Properties::decode(self.message.properties).unwrap_or_default()
    }
}

fn as_table(properties: &Properties<'_>) -> TableBuf {
    let headers = properties.headers.map(|headers| headers.without(|name| name == b"BCC"));
    let fields = [
        ("content_type", properties.content_type.map(text)),
        ("content_encoding", properties.content_encoding.map(text)),
        ("headers", headers.as_ref().map(|headers| Value::Table(headers.as_table()))),
        ("delivery_mode", properties.delivery_mode.map(|mode| Value::I32(mode.into()))),
        ("priority", properties.priority.map(|priority| Value::I32(priority.into()))),
        ("correlation_id", properties.correlation_id.map(text)),
        ("reply_to", properties.reply_to.map(text)),
        ("expiration", properties.expiration.map(text)),
        ("message_id", properties.message_id.map(text)),
        ("timestamp", properties.timestamp.map(|seconds| Value::I64(seconds.cast_signed()))),
        ("type", properties.kind.map(text)),
        ("user_id", properties.user_id.map(text)),
        ("app_id", properties.app_id.map(text)),
        ("cluster_id", properties.cluster_id.map(text)),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((ShortStr::truncated(name), value?))).collect()
}

fn text(text: ShortStr<'_>) -> Value<'_> {
    Value::Text(text.as_bytes())
}
