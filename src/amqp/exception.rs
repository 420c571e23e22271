//! Reply codes, and the error that closes a channel or a connection.

use std::fmt;

use super::{DecodeError, FrameError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplyCode {
    NoRoute = 312,
    ConnectionForced = 320,
    AccessRefused = 403,
    NotFound = 404,
    ResourceLocked = 405,
    PreconditionFailed = 406,
    FrameError = 501,
    CommandInvalid = 503,
    ChannelError = 504,
    UnexpectedFrame = 505,
    NotAllowed = 530,
    NotImplemented = 540,
    InternalError = 541,
}

/// An AMQP exception. It displays as the reply text, which starts with the code's name because clients match on it.
///
/// It is boxed so that a `Result` with it fits in a register, which matters on the message path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{} - {}", self.code().name(), self.0.1)]
pub struct Exception(Box<(ReplyCode, String)>);

impl Exception {
    pub fn code(&self) -> ReplyCode {
        self.0.0
    }
}

impl ReplyCode {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoRoute => "NO_ROUTE",
            Self::ConnectionForced => "CONNECTION_FORCED",
            Self::AccessRefused => "ACCESS_REFUSED",
            Self::NotFound => "NOT_FOUND",
            Self::ResourceLocked => "RESOURCE_LOCKED",
            Self::PreconditionFailed => "PRECONDITION_FAILED",
            Self::FrameError => "FRAME_ERROR",
            Self::CommandInvalid => "COMMAND_INVALID",
            Self::ChannelError => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::NotImplemented => "NOT_IMPLEMENTED",
            Self::InternalError => "INTERNAL_ERROR",
        }
    }

    /// Whether the connection survives this code when it is raised on a channel.
    pub fn closes_only_channel(self) -> bool {
        (400..500).contains(&(self as u16))
    }

    #[cold]
    pub fn because(self, detail: impl fmt::Display) -> Exception {
        Exception(Box::new((self, detail.to_string())))
    }
}

impl From<DecodeError> for Exception {
    #[cold]
    fn from(error: DecodeError) -> Self {
        ReplyCode::FrameError.because(error)
    }
}

impl From<FrameError> for Exception {
    fn from(error: FrameError) -> Self {
        ReplyCode::FrameError.because(error)
    }
}
