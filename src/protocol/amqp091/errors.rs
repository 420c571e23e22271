//! Gives the core's errors their AMQP reply codes.

use crate::{
    amqp::{Exception, ReplyCode},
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
