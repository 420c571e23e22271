//! Gives the core's errors their AMQP reply codes.

use crate::{
    amqp::{Exception, Frame, FrameKind, MethodId, ReplyCode},
    model::{Error, ErrorKind},
};

impl From<Error> for Exception {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::AccessRefused => ReplyCode::AccessRefused,
            ErrorKind::NotFound => ReplyCode::NotFound,
            ErrorKind::Locked => ReplyCode::ResourceLocked,
            ErrorKind::PreconditionFailed => ReplyCode::PreconditionFailed,
            ErrorKind::Malformed => ReplyCode::FrameError,
            ErrorKind::NotAllowed => ReplyCode::NotAllowed,
            ErrorKind::Unavailable => ReplyCode::InternalError,
        };
        code.because(error.detail())
    }
}

/// An exception, and the method that caused it.
pub(super) struct Fault {
    pub(super) exception: Exception,
    pub(super) method: MethodId,
}

impl<Cause: Into<Exception>> From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self { exception: cause.into(), method: MethodId::default() }
    }
}

impl Fault {
    #[cold]
    pub(super) fn in_frame(exception: Exception, frame: Frame<'_>) -> Self {
        let names_method = frame.kind == FrameKind::Method && exception.code() != ReplyCode::FrameError;
        Self { exception, method: if names_method { MethodId::of(frame.payload) } else { MethodId::default() } }
    }
}
