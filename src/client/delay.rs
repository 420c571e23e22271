//! The headers that make a message wait.

use std::time::{Duration, SystemTime};

use super::{
    Result,
    millis::{check_delay, millis},
};
use crate::amqp::{Table, TableBuf, Value};

const AT: &str = "x-deliver-at";
const AFTER: &str = "x-deliver-after";
const IN_EXCHANGE: &str = "x-delay";

#[derive(Debug, Clone, Copy)]
pub(super) enum Delay {
    At(SystemTime),
    After(Duration),
    InExchange(Duration),
}

impl Delay {
    /// Drops any other delay from `headers`. Those of a received message may have one that would take precedence.
    pub(super) fn add_to(self, headers: Table<'_>) -> Result<TableBuf> {
        let since = |time: SystemTime, earlier| time.duration_since(earlier).unwrap_or_default();
        let (name, value, wait) = match self {
            Self::At(time) => (AT, since(time, SystemTime::UNIX_EPOCH), since(time, SystemTime::now())),
            Self::After(wait) => (AFTER, wait, wait),
            Self::InExchange(wait) => (IN_EXCHANGE, wait, wait),
        };
        check_delay(wait)?;
        let others = headers.without(|name| [AT, AFTER, IN_EXCHANGE].map(str::as_bytes).contains(&name));
        Ok(others.with(name, Value::I64(millis(value))))
    }
}
