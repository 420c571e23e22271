//! One event, and who caused it.

use std::net::SocketAddr;

use crate::{
    amqp::{ArrayBuf, ShortStr, Table, TableBuf, Value},
    catalog::QueueSpec,
    model::Name,
};

/// Longer values are cut, so that a client cannot make an event too large for a subscriber's frames or for the log.
const VALUE_SIZE_MAX: usize = 1024;

/// The default is the broker itself.
#[derive(Clone, Default)]
pub struct Actor {
    /// This is empty for the broker, and for a login that names no existing user.
    pub user: Name,
    pub peer: Option<SocketAddr>,
}

/// The class decides whether an event is logged, and at what rate.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    /// A change of users, vhosts, permissions, policies, limits, parameters or the cluster.
    Administration,
    /// A change of queues, exchanges or bindings, or a purge.
    Topology,
    /// A change of an exclusive or auto-delete queue. Many clients make these all the time.
    Temporary,
    /// A failed login, or a refused request.
    Refusal,
    /// The event is only published.
    Activity,
}

pub struct AuditEvent {
    /// The routing key, such as `queue.created`.
    pub key: &'static str,
    pub class: Class,
    pub by: Actor,
    pub headers: TableBuf,
    /// Only the events that RabbitMQ has go to the exchange.
    pub is_published: bool,
    /// Some value did not fit, and is incomplete.
    pub is_truncated: bool,
}

impl AuditEvent {
    pub fn new(key: &'static str, class: Class, by: &Actor) -> Self {
        Self { key, class, by: by.clone(), headers: TableBuf::default(), is_published: true, is_truncated: false }
    }

    pub fn of_queue(key: &'static str, queue: &QueueSpec, by: &Actor) -> Self {
        let class = if queue.owner.is_some() || queue.auto_delete { Class::Temporary } else { Class::Topology };
        let kind = if queue.is_quorum() { "rabbit_quorum_queue" } else { "rabbit_classic_queue" };
        Self::new(key, class, by).name("vhost", &queue.vhost).name("name", &queue.name).text("type", kind)
    }

    /// Returns `None` for a queue that is hidden from clients. Whoever decides a deletion reports it, because the
    /// catalog hears of it from each replica and does not know who asked.
    pub fn queue_deleted(queue: &QueueSpec, by: &Actor) -> Option<Self> {
        (!queue.is_reply_queue() && queue.delayed_exchange().is_none())
            .then(|| Self::of_queue("queue.deleted", queue, by))
    }

    pub fn queue_purged(queue: &QueueSpec, by: &Actor) -> Self {
        Self::of_queue("queue.purged", queue, by).unpublished()
    }

    #[must_use]
    pub fn unpublished(self) -> Self {
        Self { is_published: false, ..self }
    }

    #[must_use]
    pub fn name(self, header: &'static str, name: &Name) -> Self {
        self.with(header, Value::Text(name.as_bytes()))
    }

    #[must_use]
    pub fn text(mut self, header: &'static str, text: &str) -> Self {
        self.is_truncated |= text.len() > VALUE_SIZE_MAX;
        self.with(header, Value::text(&text[..text.floor_char_boundary(VALUE_SIZE_MAX)]))
    }

    #[must_use]
    pub fn flag(self, header: &'static str, flag: bool) -> Self {
        self.with(header, Value::Bool(flag))
    }

    #[must_use]
    pub fn number(self, header: &'static str, number: impl TryInto<i64>) -> Self {
        self.with(header, Value::I64(number.try_into().unwrap_or(i64::MAX)))
    }

    #[must_use]
    pub fn list(mut self, header: &'static str, texts: &[String]) -> Self {
        let (mut kept, mut size) = (ArrayBuf::default(), 0);
        for text in texts {
            // Each element also has a type and a length.
            size += text.len() + 5;
            if size > VALUE_SIZE_MAX {
                self.is_truncated = true;
                break;
            }
            kept.push(Value::text(text));
        }
        self.with(header, Value::Array(kept.as_array()))
    }

    #[must_use]
    pub fn table(mut self, header: &'static str, table: Table<'_>) -> Self {
        let mut kept = TableBuf::default();
        for (name, value) in table.iter() {
            if kept.size() + TableBuf::from_iter([(name, value)]).size() > VALUE_SIZE_MAX {
                self.is_truncated = true;
                break;
            }
            kept.push(name, value);
        }
        self.with(header, Value::Table(kept.as_table()))
    }

    fn with(mut self, header: &'static str, value: Value<'_>) -> Self {
        self.headers.push(ShortStr::truncated(header), value);
        self
    }
}
