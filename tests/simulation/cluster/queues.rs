//! The queues that a cluster starts with.

use std::sync::Arc;

use shardmq::internals::{
    amqp::{TableBuf, Value},
    catalog::{
        Binding, Command, DEFAULT_VHOST, Destination, ExchangeSpec, PasswordHash, Permission, QueueSpec, Record, User,
    },
    routing::ExchangeKind,
};

use super::work::Features;
use crate::process::{PASSWORD, USER};

/// It is bound to [`Queue::Dead`].
pub const DELAYED_EXCHANGE: &str = "later";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// Its rejected messages go to `Dead`.
    Work,
    /// Nobody reads it until the end, so it shows exactly what was enqueued.
    Backlog,
    /// It refuses publishes while it is full.
    Short,
    Dead,
    Classic,
    /// Clients declare, purge and delete it, so it promises only an answer.
    Passing,
}

impl Queue {
    pub const LASTING: [Self; 5] = [Self::Work, Self::Backlog, Self::Short, Self::Classic, Self::Dead];
    /// Bound to `amq.fanout`.
    pub const FANNED: [Self; 3] = [Self::Work, Self::Backlog, Self::Classic];
    /// These may have retries, ack time-outs and ordered groups.
    pub const WORKED: [Self; 2] = [Self::Work, Self::Classic];

    pub fn name(self) -> &'static str {
        ["work", "backlog", "short", "dead", "classic", "passing"][self as usize]
    }

    pub fn named(name: &[u8]) -> Self {
        Self::LASTING.into_iter().find(|queue| queue.name().as_bytes() == name).unwrap_or(Self::Passing)
    }

    pub fn is_replicated(self) -> bool {
        self != Self::Classic
    }

    pub fn arguments(self, group_size: usize) -> TableBuf {
        let quorum = TableBuf::default()
            .with("x-queue-type", Value::text("quorum"))
            .with("x-delivery-limit", Value::I32(-1))
            .with("x-quorum-initial-group-size", Value::I32(group_size as i32));
        let arguments = match self {
            Self::Work => quorum
                .with("x-dead-letter-exchange", Value::text(""))
                .with("x-dead-letter-routing-key", Value::text(Self::Dead.name())),
            Self::Short => quorum.with("x-max-length", Value::I32(6)).with("x-overflow", Value::text("reject-publish")),
            Self::Classic => TableBuf::default(),
            Self::Backlog | Self::Dead | Self::Passing => quorum,
        };
        arguments.as_table().sorted()
    }
}

pub fn first_commands(group_size: usize, features: &Features) -> Vec<Command> {
    let user = User::new(USER.into(), PasswordHash::of_public(PASSWORD.as_bytes()), Vec::new());
    let access =
        [Record::User(Arc::new(user)), Record::Permission(Permission::full(DEFAULT_VHOST.into(), USER.into()))];
    let declare = |queue: Queue| {
        let (vhost, name) = (DEFAULT_VHOST.into(), queue.name().into());
        let arguments = features.arguments(queue, queue.arguments(group_size));
        Command::DeclareQueue(Arc::new(QueueSpec {
            vhost,
            name,
            durable: true,
            auto_delete: false,
            owner: None,
            arguments,
        }))
    };
    let bind =
        |queue| Command::Bind { vhost: DEFAULT_VHOST.into(), binding: Arc::new(binding("amq.fanout", queue, "")) };
    let commands = access.map(Command::Put).into_iter().chain(Queue::LASTING.map(declare));
    let exchange = features.has_delayed_exchange.then(delayed_exchange);
    commands.chain(Queue::FANNED.map(bind)).chain(exchange.into_iter().flatten()).collect()
}

fn delayed_exchange() -> [Command; 2] {
    let spec = ExchangeSpec {
        vhost: DEFAULT_VHOST.into(),
        name: DELAYED_EXCHANGE.into(),
        kind: ExchangeKind::Delayed,
        durable: true,
        auto_delete: false,
        internal: false,
        arguments: TableBuf::default().with("x-delayed-type", Value::text("direct")),
    };
    let binding = Arc::new(binding(DELAYED_EXCHANGE, Queue::Dead, Queue::Dead.name()));
    [Command::DeclareExchange(spec), Command::Bind { vhost: DEFAULT_VHOST.into(), binding }]
}

pub fn binding(exchange: &str, queue: Queue, key: &str) -> Binding {
    let destination = Destination::Queue(queue.name().into());
    Binding { source: exchange.into(), destination, routing_key: key.into(), arguments: TableBuf::default() }
}
