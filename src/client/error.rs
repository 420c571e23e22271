//! The client's errors.

use std::{io, sync::Arc};

use crate::amqp::{DecodeError, FrameError, ShortStr};

/// The result of a client's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No connection could be made.
    #[error("{}", describe_connect(.address, .cause))]
    #[non_exhaustive]
    Connect {
        /// The host and port.
        address: String,
        /// The network or TLS error.
        cause: Arc<io::Error>,
    },
    /// The connection broke. Whatever was not yet answered or confirmed may or may not have happened.
    #[error("the connection was lost: {0}")]
    ConnectionLost(Arc<io::Error>),
    /// The broker closed the connection, or refused the login.
    #[error("the broker closed the connection: {code} {text}")]
    #[non_exhaustive]
    ConnectionClosed {
        /// The AMQP reply code.
        code: u16,
        /// The broker's reply text.
        text: String,
    },
    /// The broker closed the channel. The connection can open another.
    #[error("the broker closed the channel: {code} {text}")]
    #[non_exhaustive]
    ChannelClosed {
        /// The AMQP reply code.
        code: u16,
        /// The broker's reply text.
        text: String,
    },
    /// This program closed the channel or the connection.
    #[error("the channel or connection has been closed")]
    Closed,
    /// The broker did not answer in time. The call may still take effect.
    #[error("timed out waiting for {0}")]
    Timeout(&'static str),
    /// The broker did not take a message, for example because its queue is full.
    #[error("the broker refused the message")]
    Nacked,
    /// A [mandatory](super::Message::mandatory) message reached no queue.
    #[error("the message reached no queue")]
    Unroutable,
    /// The broker ended a consumer, usually because its queue was deleted.
    #[error("the broker cancelled the consumer")]
    Cancelled,
    /// An argument, or the order of calls, is wrong. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The peer does not speak AMQP 0-9-1 properly.
    #[error("the broker broke the protocol: {0}")]
    Protocol(String),
}

impl Error {
    /// The reply code, if the broker closed the channel or the connection. 404 is "not found".
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::ConnectionClosed { code, .. } | Self::ChannelClosed { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub(super) fn lost(cause: impl Into<io::Error>) -> Self {
        Self::ConnectionLost(Arc::new(cause.into()))
    }

    pub(super) fn oversized_properties(frame_max: usize) -> Self {
        Self::Invalid(format!("the headers and properties must fit one frame of {frame_max} bytes"))
    }

    pub(super) fn decoding(error: DecodeError) -> Self {
        Self::Protocol(error.to_string())
    }

    pub(super) fn framing(error: FrameError) -> Self {
        Self::Protocol(error.to_string())
    }
}

fn describe_connect(address: &str, cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused => format!("connection refused at {address}: is the broker running?"),
        _ => format!("cannot connect to {address}: {cause}"),
    }
}

/// Converts `text` to a short string. `what` names it in the error if it is too long.
#[inline]
pub(super) fn short_str<'a>(what: &str, text: &'a str) -> Result<ShortStr<'a>> {
    let too_long = || Error::Invalid(format!("the {what} is {} bytes long, and AMQP allows 255", text.len()));
    ShortStr::new(text.as_bytes()).ok_or_else(too_long)
}
