//! Reads the publishes to `amq.shardmq.extend`, which are no messages: each moves the deadline of a delivery.

use std::time::Duration;

use super::state::ChannelState;
use crate::{
    amqp::{ContentHeader, Exception, Frame, FrameKind, Properties, ReplyCode, ShortStr, Table, method::BasicPublish},
    catalog::TTL_MAX,
    model::Timestamp,
    protocol::amqp091::ConnectionState,
};

const ROUTING_KEY: &str = "amq.shardmq.extend";

pub(super) struct Extension {
    tag: u64,
    deadline: Timestamp,
}

#[inline(always)]
pub(super) fn is_addressed(exchange: ShortStr<'_>, routing_key: ShortStr<'_>) -> bool {
    exchange.is_empty() && routing_key == ROUTING_KEY
}

/// Whether this is the method frame of an extension.
pub(super) fn begins_with(frame: Frame<'_>) -> bool {
    frame.kind == FrameKind::Method
        && matches!(BasicPublish::decode(frame.payload), Some(Ok(it)) if is_addressed(it.exchange, it.routing_key))
}

impl Extension {
    pub(super) fn read(properties: &Properties<'_>, now: Timestamp) -> Result<Self, Exception> {
        let headers = properties.headers.unwrap_or_default();
        let tag = number(headers, "delivery-tag", i64::MAX as u64)?;
        let timeout = Duration::from_millis(number(headers, "timeout", TTL_MAX)?);
        Ok(Self { tag, deadline: now + timeout })
    }

    /// Gives `None` for a bad frame. That gets its error when its turn comes.
    pub(super) fn in_content_header(frame: Frame<'_>, now: Timestamp) -> Option<Self> {
        let header = ContentHeader::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Header)?;
        Self::read(&Properties::decode(header.properties).ok()?, now).ok()
    }

    /// Returns whether the channel still held the delivery. It does so until its settlement is committed.
    pub(super) fn apply(&self, channel: &mut ChannelState, connection: &mut ConnectionState) -> bool {
        let is_held = channel.endpoint.unacked_mut().extend(self.tag, self.deadline)
            || channel.transaction.as_mut().is_some_and(|transaction| transaction.extend(self.tag, self.deadline));
        if is_held {
            connection.check_acks_by(self.deadline);
        }
        is_held
    }

    /// Keeps the delivery from timing out while the extension waits behind other frames. It never shortens the time,
    /// because one of those frames may settle the delivery.
    pub(super) fn apply_early(&self, channel: &mut ChannelState, connection: &mut ConnectionState) {
        let run = channel.endpoint.unacked().get(self.tag);
        let run = run.or_else(|| channel.uncommitted_runs().find(|run| run.tags().contains(&self.tag)));
        if run.and_then(|run| run.deadline()).is_some_and(|deadline| deadline < self.deadline) {
            self.apply(channel, connection);
        }
    }
}

/// Digits count as a number, because some clients send every header as text.
fn number(headers: Table<'_>, name: &str, max: u64) -> Result<u64, Exception> {
    let Some(value) = headers.get(name) else {
        return Err(ReplyCode::PreconditionFailed.because(format_args!("{ROUTING_KEY} needs the header '{name}'")));
    };
    let number = match value.as_text() {
        Some(text) => str::from_utf8(text).ok().and_then(|text| text.parse().ok()),
        None => value.as_integer().and_then(|integer| u64::try_from(integer).ok()),
    };
    number.filter(|number| *number <= max).ok_or_else(|| {
        ReplyCode::PreconditionFailed.because(format_args!(
            "invalid header '{name}' for {ROUTING_KEY}: expected an integer from 0 to {max}, got '{value}'"
        ))
    })
}
