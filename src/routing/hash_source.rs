//! Which part of a message an `x-consistent-hash` exchange hashes.

use std::borrow::Cow;

use super::Routing;
use crate::{
    amqp::{Properties, ShortStr, Table, Value},
    model::{Error, ErrorKind, Name},
};

#[derive(Clone)]
pub enum HashSource {
    RoutingKey,
    Header(Name),
    MessageId,
    CorrelationId,
    Timestamp,
}

impl HashSource {
    pub(super) fn new(arguments: Table<'_>) -> Result<Self, Error> {
        let refusal = match (arguments.get("hash-header"), arguments.get("hash-property")) {
            (None, None) => return Ok(Self::RoutingKey),
            (Some(header), None) => match header.as_text().and_then(ShortStr::new) {
                Some(name) => return Ok(Self::Header(name.into())),
                None => "hash-header must be the name of a header",
            },
            (None, Some(Value::Text(b"message_id"))) => return Ok(Self::MessageId),
            (None, Some(Value::Text(b"correlation_id"))) => return Ok(Self::CorrelationId),
            (None, Some(Value::Text(b"timestamp"))) => return Ok(Self::Timestamp),
            (None, Some(other)) => {
                &format!("hash-property must be message_id, correlation_id or timestamp, got '{other}'")
            }
            (Some(_), Some(_)) => "hash-header and hash-property are mutually exclusive",
        };
        Err(ErrorKind::PreconditionFailed.because(refusal))
    }

    /// Messages that lack the hashed part all get the same key.
    pub(super) fn key<'a>(&self, message: &Routing<'a>) -> Cow<'a, [u8]> {
        let properties = || Properties::decode(message.properties).unwrap_or_default();
        let text = |text: Option<ShortStr<'a>>| text.unwrap_or_default().as_bytes().into();
        match self {
            Self::RoutingKey => text(Some(message.key)),
            Self::MessageId => text(properties().message_id),
            Self::CorrelationId => text(properties().correlation_id),
            Self::Timestamp => properties().timestamp.unwrap_or(0).to_le_bytes().to_vec().into(),
            Self::Header(name) => match message.headers.get(name.as_bytes()) {
                Some(Value::Text(bytes) | Value::Bytes(bytes)) => bytes.into(),
                Some(other) => other.to_string().into_bytes().into(),
                None => text(None),
            },
        }
    }
}
