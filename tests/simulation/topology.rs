//! The queues and exchanges that clients use. A name always stands for the same kind of queue.

use std::{fmt, ops::Deref, time::Duration};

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
const NO_DELIVERY_LIMIT: (&str, Value) = ("x-delivery-limit", Value::I32(-1));
/// No message comes back this often. It keeps a conversion from bringing the default limit.
const HIGH_DELIVERY_LIMIT: (&str, Value) = ("x-delivery-limit", Value::I32(100_000));
const RETRY_ALL: (&str, Value) = ("x-delayed-retry-type", Value::Text(b"all"));
const RETRY_MIN: (&str, Value) = ("x-delayed-retry-min", Value::I32(100));
const RETRY_MAX: (&str, Value) = ("x-delayed-retry-max", Value::I32(1500));
const EXPONENTIAL: (&str, Value) = ("x-delayed-retry-backoff", Value::Text(b"exponential"));
const ACK_TIMEOUT: (&str, Value) = ("x-ack-timeout", Value::I32(1200));
const GROUPED: (&str, Value) = ("x-group-by", Value::Text(b"header:order"));
const DEDUP: (&str, Value) = ("x-dedup-window", Value::I32(DEDUP_WINDOW.as_millis() as i32));

pub const DEDUP_WINDOW: Duration = Duration::from_millis(1000);
/// An operator may give this to the queues that dead-letter.
pub const POLICY_TTL: Duration = Duration::from_millis(50);

pub static KINDS: [Kind; 28] = [
    durable("dead", &[]),
    durable("plain", &[]),
    durable("other", &[]),
    durable("priority", &[("x-max-priority", Value::I32(3))]),
    durable("single", &[SINGLE_CONSUMER]),
    durable("quorum", &[QUORUM, NO_DELIVERY_LIMIT]),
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
    durable("retry", &[RETRY_ALL, RETRY_MIN, RETRY_MAX, ("x-max-priority", Value::I32(2))]),
    durable(
        "retry.failed",
        &[
            QUORUM,
            NO_DELIVERY_LIMIT,
            ("x-delayed-retry-type", Value::Text(b"failed")),
            RETRY_MIN,
            RETRY_MAX,
            EXPONENTIAL,
        ],
    ),
    durable(
        "dlx.retry.returned",
        &[("x-delayed-retry-type", Value::Text(b"returned")), RETRY_MIN, ("x-delivery-limit", Value::I32(3))],
    ),
    durable("timeout", &[ACK_TIMEOUT, HIGH_DELIVERY_LIMIT]),
    durable("timeout.single", &[ACK_TIMEOUT, HIGH_DELIVERY_LIMIT, SINGLE_CONSUMER]),
    durable("groups", &[GROUPED]),
    durable("dlx.groups", &[GROUPED, ("x-max-length", Value::I32(30))]),
    durable("groups.retry", &[GROUPED, QUORUM, NO_DELIVERY_LIMIT, RETRY_ALL, RETRY_MIN, ACK_TIMEOUT]),
    durable("dedup", &[DEDUP]),
    durable(
        "dedup.full",
        &[DEDUP, QUORUM, ("x-max-length", Value::I32(8)), ("x-overflow", Value::Text(b"reject-publish"))],
    ),
];

pub struct Retry {
    pub kind: RetryType,
    min: Duration,
    max: Duration,
    is_exponential: bool,
}

pub enum RetryType {
    All,
    Failed,
    Returned,
}

impl Retry {
    /// Gives the shortest wait after this many attempts.
    pub fn wait(&self, attempts: u32) -> Duration {
        let factor = if self.is_exponential { 2u32.saturating_pow(attempts - 1) } else { attempts };
        self.max.min(self.min * factor)
    }
}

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
        (self.is_quorum() && !self.has_groups()) || self.has("x-max-priority")
    }

    pub fn has_groups(&self) -> bool {
        self.arguments.contains(&GROUPED)
    }

    pub fn deduplicates(&self) -> bool {
        self.arguments.contains(&DEDUP)
    }

    pub fn ack_timeout(&self) -> Option<Duration> {
        self.duration(ACK_TIMEOUT.0)
    }

    pub fn retry(&self) -> Option<Retry> {
        let kind = match self.get(RETRY_ALL.0)?.as_text()? {
            b"failed" => RetryType::Failed,
            b"returned" => RetryType::Returned,
            _ => RetryType::All,
        };
        let (min, is_exponential) = (self.duration(RETRY_MIN.0)?, self.arguments.contains(&EXPONENTIAL));
        Some(Retry { kind, min, max: self.duration(RETRY_MAX.0).unwrap_or(min), is_exponential })
    }

    pub fn duration(&self, argument: &str) -> Option<Duration> {
        Some(Duration::from_millis(self.get(argument)?.as_integer()? as u64))
    }

    pub fn may_refuse(&self) -> bool {
        self.has("x-overflow")
    }

    pub fn may_drop(&self) -> bool {
        self.has("x-max-length") && !self.dead_letters() && !self.may_refuse()
    }

    /// It may go without any `queue.delete`.
    pub fn is_temporary(&self) -> bool {
        self.is_exclusive || self.is_auto_delete || self.has("x-expires")
    }

    fn has(&self, argument: &str) -> bool {
        self.get(argument).is_some()
    }

    fn get(&self, argument: &str) -> Option<Value<'static>> {
        self.arguments.iter().find(|(name, _)| *name == argument).map(|(_, value)| *value)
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
    /// A fanout that holds each message for its `x-delay`. Clients declare it.
    Delayed,
}

impl Exchange {
    pub const ALL: [Self; 6] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::Relay, Self::Delayed];

    pub fn name(self) -> &'static str {
        ["amq.direct", "amq.fanout", "amq.topic", "amq.headers", "relay", "delayed"][self as usize]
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
        matches!(self, Self::Fanout | Self::Relay | Self::Delayed) || slot.group() == group
    }
}

pub fn short(text: &str) -> ShortStr<'_> {
    ShortStr::truncated(text)
}
