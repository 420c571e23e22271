//! What a queue's arguments ask for.

use std::{ops::RangeInclusive, time::Duration};

use super::{Backoff, QueueSpec, Resource, RetryKind, RetrySettings, conversion::CONVERTED_FROM};
use crate::{
    amqp::{ShortStr, Table, Value},
    model::{Error, ErrorKind, Name},
};

/// RabbitMQ's limit on any time to live, in milliseconds: ten years.
pub const TTL_MAX: u64 = 315_360_000_000;
const QUORUM_DELIVERY_LIMIT: u64 = 20;

/// A redeclaration must repeat these. A difference in any other argument is ignored, as in RabbitMQ.
pub(super) const SIGNIFICANT: [&str; 19] = [
    "x-ack-timeout",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-dedup-header",
    "x-dedup-window",
    "x-delayed-retry-backoff",
    "x-delayed-retry-max",
    "x-delayed-retry-min",
    "x-delayed-retry-type",
    "x-delivery-limit",
    "x-expires",
    "x-group-by",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-message-ttl",
    "x-overflow",
    "x-single-active-consumer",
];
const OTHER_KNOWN: [&str; 11] = [
    "x-consumer-timeout",
    CONVERTED_FROM,
    "x-max-in-memory-bytes",
    "x-max-in-memory-length",
    "x-queue-leader-locator",
    "x-queue-master-locator",
    "x-queue-mode",
    "x-queue-type",
    "x-queue-version",
    "x-quorum-initial-group-size",
    "x-quorum-target-group-size",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct QueueSettings {
    pub message_ttl: Option<Duration>,
    pub expires: Option<Duration>,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter_exchange: Option<Name>,
    pub dead_letter_routing_key: Option<Name>,
    pub dead_letters_at_least_once: bool,
    pub delivery_limit: Option<u64>,
    /// Nobody has set the delivery limit, so the queue parks a message that exceeds it and cannot be dead-lettered.
    pub is_delivery_limit_default: bool,
    /// The queue was declared as a quorum queue, and not converted. It then has two priorities by default, counts every
    /// delivery, and prefers the single active consumer of the highest priority.
    pub has_quorum_behaviour: bool,
    pub max_priority: u8,
    pub single_active_consumer: bool,
    pub consumer_timeout: Option<Duration>,
    pub ack_timeout: Option<Duration>,
    pub retry: RetrySettings,
    /// A queue with `max_priority` ignores this. See [`groups`](Self::groups).
    pub group_by: Option<GroupBy>,
    pub dedup_window: Option<Duration>,
    /// `None` means that the key is the message id.
    pub dedup_header: Option<Name>,
    /// The queue holds each message for its `x-delay`, and its delayed exchange then routes it.
    pub is_of_delayed_exchange: bool,
    /// An operator has stopped the queue's deliveries. No argument or policy sets this.
    pub is_paused: bool,
}

/// What the messages of one ordered group have in common.
#[derive(Debug, Clone, PartialEq)]
pub enum GroupBy {
    RoutingKey,
    Header(Name),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishAndDeadLetter,
}

/// One argument, read as the type that it must have.
pub struct Argument<'a> {
    pub of: Resource<'a>,
    pub name: ShortStr<'a>,
    pub value: Value<'a>,
}

impl QueueSettings {
    #[inline]
    pub fn has_length_limit(&self) -> bool {
        self.max_length.is_some() || self.max_length_bytes.is_some()
    }

    /// Gives the grouping that is in effect.
    #[inline]
    pub fn groups(&self) -> Option<&GroupBy> {
        self.group_by.as_ref().filter(|_| self.max_priority == 0)
    }

    /// `key` is the argument's name without its `x-`.
    pub(super) fn set(&mut self, key: &[u8], argument: &Argument<'_>) -> Result<(), Error> {
        match key {
            b"message-ttl" => self.message_ttl = Some(argument.duration(0)?),
            b"expires" => self.expires = Some(argument.duration(1)?),
            b"consumer-timeout" => self.consumer_timeout = Some(argument.duration(1)?),
            b"ack-timeout" => self.ack_timeout = Some(argument.duration(1)?),
            b"delayed-retry-type" => {
                self.retry.kind = argument.choice(&[
                    ("disabled", RetryKind::Disabled),
                    ("all", RetryKind::All),
                    ("failed", RetryKind::Failed),
                    ("returned", RetryKind::Returned),
                ])?;
            }
            b"delayed-retry-min" => self.retry.min = Some(argument.duration(1)?),
            b"delayed-retry-max" => self.retry.max = Some(argument.duration(1)?),
            b"delayed-retry-backoff" => {
                self.retry.backoff =
                    argument.choice(&[("linear", Backoff::Linear), ("exponential", Backoff::Exponential)])?;
            }
            b"group-by" => self.group_by = Some(argument.group_by()?),
            b"dedup-window" => self.dedup_window = Some(argument.duration(1)?),
            b"dedup-header" => self.dedup_header = Some(argument.header_name()?),
            b"max-length" => self.max_length = Some(argument.integer(0..=i64::MAX)? as u64),
            b"max-length-bytes" => self.max_length_bytes = Some(argument.integer(0..=i64::MAX)? as u64),
            b"max-priority" => self.max_priority = argument.integer(0..=255)? as u8,
            b"delivery-limit" => {
                // A negative value means no limit.
                self.delivery_limit = argument.integer(i64::MIN..=i64::MAX)?.try_into().ok();
                self.is_delivery_limit_default = false;
            }
            b"dead-letter-exchange" => self.dead_letter_exchange = Some(argument.name_value()?),
            b"dead-letter-routing-key" => self.dead_letter_routing_key = Some(argument.name_value()?),
            b"dead-letter-strategy" => {
                self.dead_letters_at_least_once =
                    argument.choice(&[("at-most-once", false), ("at-least-once", true)])?;
            }
            b"overflow" => {
                self.overflow = argument.choice(&[
                    ("drop-head", Overflow::DropHead),
                    ("reject-publish", Overflow::RejectPublish),
                    ("reject-publish-dlx", Overflow::RejectPublishAndDeadLetter),
                ])?;
            }
            b"single-active-consumer" => match argument.value {
                Value::Bool(value) => self.single_active_consumer = value,
                _ => return Err(argument.invalid("expected a boolean")),
            },
            b"queue-type" if argument.value == Value::text("stream") => {
                return Err(argument.invalid("shardmq has no streams; use classic or quorum"));
            }
            b"queue-type" => argument.choice(&[("classic", ()), ("quorum", ())])?,
            b"quorum-initial-group-size" => {
                argument.integer(1..=i64::MAX)?;
            }
            // These tune RabbitMQ's storage, and mean nothing here.
            b"queue-mode" => argument.choice(&[("default", ()), ("lazy", ())])?,
            b"queue-version" => {
                argument.integer(1..=2)?;
            }
            _ => {}
        }
        Ok(())
    }
}

impl QueueSpec {
    pub fn is_quorum(&self) -> bool {
        self.arguments.as_table().get("x-queue-type") == Some(Value::text("quorum"))
    }

    /// See [`QueueSettings::has_quorum_behaviour`].
    pub(super) fn has_quorum_behaviour(&self) -> bool {
        self.is_quorum() && !self.is_converted()
    }

    /// Returns the settings from the arguments alone, ignoring policies. An invalid argument has no effect; only a
    /// queue from a release that did not check it can have one.
    pub fn settings(&self) -> QueueSettings {
        self.settings_from(self.arguments.as_table()).0
    }

    /// Refuses a declaration with a bad argument, or with arguments that do not go together.
    pub(super) fn check_arguments(&self) -> Result<(), Error> {
        let (settings, checked) = self.settings_from(self.arguments.as_table());
        checked?;
        if let Some((key, why)) = settings.retry.conflict() {
            let cause = format_args!("invalid arg 'x-{key}' for {}: {why}", self.resource());
            return Err(ErrorKind::PreconditionFailed.because(cause));
        }
        let (what, why) = if settings.dead_letter_routing_key.is_some() && settings.dead_letter_exchange.is_none() {
            ("arg 'x-dead-letter-routing-key'", "it needs x-dead-letter-exchange")
        } else if settings.group_by.is_some() && settings.groups().is_none() {
            ("arg 'x-group-by'", "a queue with x-max-priority cannot have ordered groups")
        } else if self.is_quorum() && self.owner.is_some() {
            ("property 'exclusive-owner'", "a quorum queue cannot be exclusive")
        } else if self.is_quorum() && self.auto_delete {
            ("property 'auto-delete'", "a quorum queue cannot delete itself")
        } else if self.is_quorum() && !self.durable {
            ("property 'non-durable'", "a quorum queue is always durable")
        } else {
            return Ok(());
        };
        Err(ErrorKind::PreconditionFailed.because(format_args!("invalid {what} for {}: {why}", self.resource())))
    }

    /// Lists the unknown arguments that resemble a known one, each with the name that was probably meant.
    pub fn likely_typos(&self) -> impl Iterator<Item = (String, &'static str)> {
        let is_known = |name: ShortStr<'_>| SIGNIFICANT.into_iter().chain(OTHER_KNOWN).any(|known| name == known);
        self.arguments.as_table().iter().filter(move |(name, _)| !is_known(*name)).filter_map(|(name, _)| {
            let typed = name.to_string();
            let plain = typed.to_lowercase().replace('_', "-");
            let distance = |known: &&str| strsim::osa_distance(plain.trim_start_matches("x-"), &known[2..]);
            let likely = SIGNIFICANT.into_iter().chain(OTHER_KNOWN).min_by_key(distance)?;
            (distance(&likely) <= 2).then_some((typed, likely))
        })
    }

    pub(super) fn settings_from(&self, arguments: Table<'_>) -> (QueueSettings, Result<(), Error>) {
        let has_quorum_behaviour = self.has_quorum_behaviour();
        let mut settings = QueueSettings {
            delivery_limit: has_quorum_behaviour.then_some(QUORUM_DELIVERY_LIMIT),
            is_delivery_limit_default: has_quorum_behaviour,
            has_quorum_behaviour,
            is_of_delayed_exchange: self.delayed_exchange().is_some(),
            ..Default::default()
        };
        let mut checked = Ok(());
        for (name, value) in arguments.iter() {
            let key = name.as_bytes().strip_prefix(b"x-").unwrap_or_default();
            checked = checked.and(settings.set(key, &Argument { of: self.resource(), name, value }));
        }
        (settings, checked)
    }
}

impl Argument<'_> {
    pub fn integer(&self, allowed: RangeInclusive<i64>) -> Result<i64, Error> {
        match self.value.as_integer() {
            Some(value) if value < *allowed.start() => Err(self.invalid(&format!("the least is {}", allowed.start()))),
            Some(value) if value > *allowed.end() => Err(self.invalid(&format!("the most is {}", allowed.end()))),
            Some(value) => Ok(value),
            None => Err(self.invalid("expected an integer")),
        }
    }

    pub fn duration(&self, milliseconds_min: i64) -> Result<Duration, Error> {
        Ok(Duration::from_millis(self.integer(milliseconds_min..=TTL_MAX as i64)? as u64))
    }

    pub(super) fn name_value(&self) -> Result<Name, Error> {
        let name = self.value.as_text().and_then(ShortStr::new);
        name.map(Name::from).ok_or_else(|| self.invalid("expected a string of at most 255 bytes"))
    }

    fn header_name(&self) -> Result<Name, Error> {
        let name = self.value.as_text().and_then(header_name);
        name.ok_or_else(|| self.invalid("expected a header's name of 1 to 255 bytes"))
    }

    fn group_by(&self) -> Result<GroupBy, Error> {
        let group_by = match self.value.as_text() {
            Some(b"routing-key") => Some(GroupBy::RoutingKey),
            text => text.and_then(|text| header_name(text.strip_prefix(b"header:")?)).map(GroupBy::Header),
        };
        group_by.ok_or_else(|| self.invalid("expected routing-key or header:NAME"))
    }

    fn choice<Choice: Copy>(&self, choices: &[(&str, Choice)]) -> Result<Choice, Error> {
        let chosen = choices.iter().find(|(name, _)| self.value == Value::text(name));
        chosen.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.invalid(&format!("expected one of {}", names.join(", ")))
        })
    }

    fn invalid(&self, why: &str) -> Error {
        let Self { of, name, value } = self;
        ErrorKind::PreconditionFailed.because(format_args!("invalid arg '{name}' for {of}: {why}, got '{value}'"))
    }
}

fn header_name(text: &[u8]) -> Option<Name> {
    ShortStr::new(text).filter(|name| !name.is_empty()).map(Name::from)
}
