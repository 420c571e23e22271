//! Matches a message's headers against a binding's arguments.

use crate::{
    amqp::{ShortStr, Table, TableBuf, Value},
    model::{Error, ErrorKind},
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HeadersPattern {
    needs_all: bool,
    wanted: TableBuf,
}

impl HeadersPattern {
    pub(super) fn new(arguments: Table<'_>) -> Result<Self, Error> {
        let (needs_all, with_x) = match arguments.get("x-match") {
            None | Some(Value::Text(b"all")) => (true, false),
            Some(Value::Text(b"any")) => (false, false),
            Some(Value::Text(b"all-with-x")) => (true, true),
            Some(Value::Text(b"any-with-x")) => (false, true),
            Some(other) => {
                return Err(ErrorKind::PreconditionFailed.because(format_args!(
                    "Invalid x-match field value '{other}'; expected all, any, all-with-x, or any-with-x"
                )));
            }
        };
        let counts = |name: &[u8]| name != b"x-match" && (with_x || !name.starts_with(b"x-"));
        Ok(Self { needs_all, wanted: arguments.iter().filter(|(name, _)| counts(name.as_bytes())).collect() })
    }

    pub(super) fn matches<'a>(&self, header_named: impl Fn(&[u8]) -> Option<Value<'a>>) -> bool {
        let mut results =
            self.wanted.as_table().iter().map(|(name, wanted)| is_met(wanted, header_named(name.as_bytes())));
        if self.needs_all { results.all(|found| found) } else { results.any(|found| found) }
    }

    /// Lists the wanted headers that a message lacks, or has with another value.
    pub(super) fn unmet<'a>(
        &self,
        header_named: impl Fn(&[u8]) -> Option<Value<'a>>,
    ) -> impl Iterator<Item = (ShortStr<'_>, Value<'_>)> {
        self.wanted.as_table().iter().filter(move |(name, wanted)| !is_met(*wanted, header_named(name.as_bytes())))
    }
}

#[inline(always)]
fn is_met(wanted: Value<'_>, header: Option<Value<'_>>) -> bool {
    header.is_some_and(|value| wanted == Value::Void || is_same(wanted, value))
}

/// Text and bytes count as one type here, as they do in RabbitMQ.
fn is_same(wanted: Value<'_>, value: Value<'_>) -> bool {
    match (wanted, value) {
        (Value::Text(wanted) | Value::Bytes(wanted), Value::Text(value) | Value::Bytes(value)) => wanted == value,
        _ => wanted.is_equivalent(value),
    }
}
