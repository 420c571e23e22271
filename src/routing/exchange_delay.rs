//! The `x-delay` header, by which a message asks a delayed exchange to hold it.

use std::time::Duration;

use crate::{
    amqp::{Table, TableBuf, Value},
    model::{DELAY_MAX, milliseconds_of},
};

pub const EXCHANGE_DELAY: &[u8] = b"x-delay";

/// Gives how long a delayed exchange holds a message with these headers. `None` means that it routes it at once.
#[inline]
pub fn exchange_delay(headers: Table<'_>) -> Option<Duration> {
    delay_of(headers.get(EXCHANGE_DELAY)?)
}

/// Gives the headers of a message that has been held, which no delayed exchange holds again.
pub fn with_negated_delay(headers: Table<'_>) -> TableBuf {
    let entries = headers.iter().map(|(name, value)| match name.as_bytes() {
        EXCHANGE_DELAY => (name, negated(value)),
        _ => (name, value),
    });
    entries.collect()
}

#[inline]
fn delay_of(value: Value<'_>) -> Option<Duration> {
    let milliseconds = match value {
        Value::F32(milliseconds) => milliseconds.ceil() as u64,
        Value::F64(milliseconds) => milliseconds.ceil() as u64,
        _ => milliseconds_of(value)?,
    };
    Some(Duration::from_millis(milliseconds)).filter(|delay| !delay.is_zero() && *delay <= DELAY_MAX)
}

/// A signed number keeps its type. Any other delay becomes an integer, as in RabbitMQ's plugin.
fn negated(value: Value<'_>) -> Value<'_> {
    let Some(delay) = delay_of(value) else { return value };
    let milliseconds = -(delay.as_millis() as i64);
    match value {
        Value::I8(own) => Value::I8(-own),
        Value::I16(own) => Value::I16(-own),
        Value::I64(own) => Value::I64(-own),
        _ => milliseconds.try_into().map_or(Value::I64(milliseconds), Value::I32),
    }
}
