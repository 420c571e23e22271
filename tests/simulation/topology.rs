//! The queues and exchanges that clients use. A name always stands for the same kind of queue.

use std::{fmt, ops::Deref};

use shardmq::internals::amqp::{ShortStr, TableBuf, Value};

/// A queue's name. Many queues may have it, one after the other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub usize);

pub struct Kind {
    pub name: &'static str,
    pub is_durable: bool,
    pub is_exclusive: bool,
    pub is_auto_delete: bool,
    arguments: &'static [(&'static str, Value<'static>)],
}

/// Takes the dead letters of all slots whose names start with [`DEAD_LETTERING`]. It always exists.
pub const DEAD: Slot = Slot(0);
pub const DEAD_LETTERING: &str = "dlx";

const QUORUM: (&str, Value) = ("x-queue-type", Value::Text(b"quorum"));
const SINGLE_CONSUMER: (&str, Value) = ("x-single-active-consumer", Value::Bool(true));

pub static KINDS: [Kind; 18] = [
    durable("dead", &[]),
    durable("plain", &[]),
    durable("other", &[]),
    durable("priority", &[("x-max-priority", Value::I32(3))]),
    durable("single", &[SINGLE_CONSUMER]),
    durable("quorum", &[QUORUM, ("x-delivery-limit", Value::I32(-1))]),
    durable("ring", &[("x-max-length", Value::I32(5))]),
    durable("full", &[("x-max-length-bytes", Value::I32(3000)), ("x-overflow", Value::Text(b"reject-publish"))]),
    durable("expiring", &[("x-expires", Value::I32(2000))]),
    durable("dlx", &[]),
    durable("dlx.ttl", &[("x-message-ttl", Value::I32(300)), ("x-max-priority", Value::I32(2))]),
    durable("dlx.instant", &[("x-message-ttl", Value::I32(0))]),
    durable("dlx.ring", &[("x-max-length", Value::I32(8))]),
    durable("dlx.full", &[("x-max-length", Value::I32(8)), ("x-overflow", Value::Text(b"reject-publish-dlx"))]),
    durable(
        "dlx.quorum",
        &[
            QUORUM,
            SINGLE_CONSUMER,
            ("x-delivery-limit", Value::I32(1)),
            ("x-dead-letter-strategy", Value::Text(b"at-least-once")),
        ],
    ),
    Kind { is_durable: false, ..durable("transient", &[]) },
    Kind { is_durable: false, is_exclusive: true, ..durable("dlx.exclusive", &[]) },
    Kind { is_auto_delete: true, ..durable("dlx.auto-delete", &[]) },
];

const fn durable(name: &'static str, arguments: &'static [(&'static str, Value<'static>)]) -> Kind {
    Kind { name, is_durable: true, is_exclusive: false, is_auto_delete: false, arguments }
}

impl Kind {
    pub fn arguments(&self) -> TableBuf {
        let to_dead = [("x-dead-letter-exchange", ""), ("x-dead-letter-routing-key", DEAD.name)];
        let to_dead = to_dead.into_iter().filter(|_| self.dead_letters()).map(|(name, it)| (name, Value::text(it)));
        self.arguments.iter().copied().chain(to_dead).map(|(name, value)| (short(name), value)).collect()
    }

    pub fn dead_letters(&self) -> bool {
        self.name.starts_with(DEAD_LETTERING)
    }

    pub fn is_quorum(&self) -> bool {
        self.arguments.contains(&QUORUM)
    }

    pub fn has_single_consumer(&self) -> bool {
        self.arguments.contains(&SINGLE_CONSUMER)
    }

    pub fn has_priorities(&self) -> bool {
        self.is_quorum() || self.has("x-max-priority")
    }

    pub fn may_refuse(&self) -> bool {
        self.has("x-overflow")
    }

    pub fn may_drop(&self) -> bool {
        self.has("x-max-length") && !self.dead_letters()
    }

    /// It may go without any `queue.delete`.
    pub fn is_temporary(&self) -> bool {
        self.is_exclusive || self.is_auto_delete || self.has("x-expires")
    }

    fn has(&self, argument: &str) -> bool {
        self.arguments.iter().any(|(name, _)| *name == argument)
    }
}

impl Slot {
    pub fn named(name: &[u8]) -> Option<Self> {
        KINDS.iter().position(|kind| kind.name.as_bytes() == name).map(Self)
    }

    /// What its bindings match.
    pub fn group(self) -> &'static str {
        GROUPS[self.0 % GROUPS.len()]
    }
}

impl Deref for Slot {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &KINDS[self.0]
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

pub const GROUPS: [&str; 2] = ["even", "odd"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exchange {
    Direct,
    Fanout,
    Topic,
    Headers,
    /// A fanout that clients declare and delete. Messages reach it from `amq.direct`, with its name as their key.
    Relay,
}

impl Exchange {
    pub const ALL: [Self; 5] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::Relay];

    pub fn name(self) -> &'static str {
        ["amq.direct", "amq.fanout", "amq.topic", "amq.headers", "relay"][self as usize]
    }

    /// The key and the arguments that bind `slot`.
    pub fn binding(self, slot: Slot) -> (String, TableBuf) {
        match self {
            Self::Topic => (format!("{}.#", slot.group()), TableBuf::default()),
            Self::Headers => (String::new(), TableBuf::default().with("group", Value::text(slot.group()))),
            _ => (slot.group().into(), TableBuf::default()),
        }
    }

    pub fn matches(self, group: &str, slot: Slot) -> bool {
        matches!(self, Self::Fanout | Self::Relay) || slot.group() == group
    }
}

pub fn short(text: &str) -> ShortStr<'_> {
    ShortStr::truncated(text)
}
