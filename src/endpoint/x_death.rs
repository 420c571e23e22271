//! Rewrites a message as a dead letter, with its history in the headers as RabbitMQ writes it.

use super::publish::route_again;
use crate::{
    amqp::{Array, ArrayBuf, Properties, ShortStr, Table, TableBuf, Value},
    catalog::{Catalog, QueueSpec},
    model::{Body, EnvelopeBuf, Flags, MessageParts, MessageView, Name, QueueAddress, Timestamp},
};

const FIRST_DEATH: [&str; 3] = ["x-first-death-exchange", "x-first-death-queue", "x-first-death-reason"];
const LAST_DEATH: [&str; 3] = ["x-last-death-exchange", "x-last-death-queue", "x-last-death-reason"];
/// Marks the deaths that came before an operator's move.
const MOVED: &str = "moved";
/// The reason for a death that a client has asked for.
const REJECTED: &str = "rejected";

/// The copy of a message that goes to its queue's dead-letter exchange.
pub struct DeadLetter<'a> {
    exchange: ShortStr<'a>,
    routing_key: ShortStr<'a>,
    envelope: EnvelopeBuf,
    properties: Vec<u8>,
    body: Body<'a>,
    flags: Flags,
    /// There is one table for each queue and reason, and the latest comes first.
    deaths: ArrayBuf,
}

impl<'a> DeadLetter<'a> {
    /// `reason` is the name that `x-death` shows, such as `expired`.
    pub fn new(
        message: MessageView<'a>,
        reason: &str,
        source: &QueueSpec,
        exchange: &'a Name,
        routing_key: Option<&'a Name>,
        now: Timestamp,
    ) -> Self {
        let (parts, properties) = (message.parts(), message.properties());
        let old_headers = properties.headers.unwrap_or_default();
        // A history that a client sent is not continued.
        let has_history = parts.flags.contains(Flags::DEAD_LETTERED);
        let history = match old_headers.get("x-death") {
            Some(Value::Array(history)) if has_history => history,
            _ => Array::default(),
        };
        let this = [parts.exchange.as_bytes(), source.name.as_bytes(), reason.as_bytes()].map(Value::Text);
        let history: ArrayBuf = if parts.flags.contains(Flags::MOVED) {
            let marked = tables(history).map(|death| unmarked(death).with(MOVED, Value::Bool(true)));
            marked.collect::<Vec<_>>().iter().map(|death| Value::Table(death.as_table())).collect()
        } else {
            history.iter().collect()
        };
        let deaths = add_death(history.as_array(), this, parts.routing_key, &properties, now);

        let mut headers = old_headers.without(|name| match name {
            b"x-death" => true,
            b"BCC" => routing_key.is_some(),
            _ => name.starts_with(b"x-last-death-") || (name.starts_with(b"x-first-death-") && !has_history),
        });
        headers = headers.with("x-death", Value::Array(deaths.as_array()));
        if !has_history {
            for (name, value) in FIRST_DEATH.into_iter().zip(this) {
                headers = headers.with(name, value);
            }
        }
        for (name, value) in LAST_DEATH.into_iter().zip(this) {
            headers = headers.with(name, value);
        }

        // A dead-letter routing key replaces the `CC` keys too, though their header stays.
        let ignores_copies = routing_key.is_some() && old_headers.get("CC").is_some();
        let mut flags = Flags::DEAD_LETTERED;
        flags.set(Flags::PERSISTENT, properties.is_persistent());
        flags.set(Flags::BLIND_COPIES, parts.flags.contains(Flags::BLIND_COPIES) && routing_key.is_none());
        Self {
            exchange: exchange.as_short(),
            routing_key: routing_key.map_or(parts.routing_key, Name::as_short),
            envelope: parts.envelope.of_dead_letter(ignores_copies),
            properties: Properties { headers: Some(headers.as_table()), expiration: None, ..properties }.to_bytes(),
            body: parts.body,
            flags,
            deaths,
        }
    }

    pub fn parts(&self) -> MessageParts<'_> {
        let Self { exchange, routing_key, body, flags, .. } = *self;
        MessageParts {
            exchange,
            routing_key,
            envelope: self.envelope.as_envelope(),
            properties: &self.properties,
            body,
            flags,
        }
    }

    pub fn route(&self, vhost: &Name, catalog: &Catalog, serial: u64) -> Vec<QueueAddress> {
        route_again(&self.parts(), vhost, catalog, serial)
    }

    /// Whether it has died in `queue` before, with no client's rejection or operator's move since. Such a message
    /// would cycle for ever.
    pub fn would_circle_to(&self, queue: &Name) -> bool {
        let is_automatic =
            |death: &Table<'_>| death.get("reason") != Some(Value::text(REJECTED)) && death.get(MOVED).is_none();
        let mut since_rejection = tables(self.deaths.as_array()).take_while(is_automatic);
        since_rejection.any(|death| death.get("queue") == Some(Value::Text(queue.as_bytes())))
    }
}

/// Gives the queue that a message last died in, and the message as it was addressed then.
///
/// A history that a client sent does not count. With one, any publisher could have an operator put messages into any
/// queue.
pub fn before_last_death(message: MessageView<'_>) -> Option<(ShortStr<'_>, MessageParts<'_>)> {
    if !message.flags().contains(Flags::DEAD_LETTERED) {
        return None;
    }
    let Value::Array(deaths) = message.properties().headers?.get("x-death")? else { return None };
    let Value::Table(death) = deaths.iter().next()? else { return None };
    let Value::Array(keys) = death.get("routing-keys")? else { return None };
    let queue = ShortStr::new(death.get("queue")?.as_text()?)?;
    let exchange = ShortStr::new(death.get("exchange")?.as_text()?)?;
    let routing_key = ShortStr::new(keys.iter().next()?.as_text()?)?;
    Some((queue, MessageParts { exchange, routing_key, ..message.parts() }))
}

/// A repeated death keeps its first details, and only counts up and moves to the front.
fn add_death(
    history: Array<'_>,
    [exchange, queue, reason]: [Value<'_>; 3],
    routing_key: ShortStr<'_>,
    properties: &Properties<'_>,
    now: Timestamp,
) -> ArrayBuf {
    let is_same = |death: &Table<'_>| death.get("queue") == Some(queue) && death.get("reason") == Some(reason);
    let death: TableBuf = match tables(history).find(is_same) {
        Some(earlier) => unmarked(earlier)
            .as_table()
            .iter()
            .map(|(name, value)| match value {
                Value::I64(count) if name == "count" => (name, Value::I64(count.saturating_add(1))),
                _ => (name, value),
            })
            .collect(),
        None => {
            let copies = match properties.headers.and_then(|headers| headers.get("CC")) {
                Some(Value::Array(copies)) => copies,
                _ => Array::default(),
            };
            let keys: ArrayBuf = [Value::Text(routing_key.as_bytes())]
                .into_iter()
                .chain(copies.iter().filter(|key| key.as_text().is_some()))
                .collect();
            let death = TableBuf::default()
                .with("count", Value::I64(1))
                .with("reason", reason)
                .with("queue", queue)
                .with("time", Value::Timestamp(now.0 / 1000))
                .with("exchange", exchange)
                .with("routing-keys", Value::Array(keys.as_array()));
            match properties.expiration {
                Some(ttl) => death.with("original-expiration", Value::Text(ttl.as_bytes())),
                None => death,
            }
        }
    };
    [death.as_table()].into_iter().chain(tables(history).filter(|death| !is_same(death))).map(Value::Table).collect()
}

fn unmarked(death: Table<'_>) -> TableBuf {
    death.without(|name| name == MOVED.as_bytes())
}

fn tables(array: Array<'_>) -> impl Iterator<Item = Table<'_>> {
    array.iter().filter_map(|value| if let Value::Table(table) = value { Some(table) } else { None })
}
