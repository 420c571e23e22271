//! Why the broker refuses a request. Each protocol has its own codes for these.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The numbers are sent between nodes, so none may change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub enum ErrorKind {
    AccessRefused = 2,
    NotFound = 3,
    /// Another connection has exclusive use of the object.
    Locked = 4,
    PreconditionFailed = 5,
    Malformed = 6,
    NotAllowed = 10,
    /// The disk or the cluster cannot serve the request now.
    Unavailable = 12,
}

/// It is boxed so that a `Result` with it fits a register, which matters on the message path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}", self.detail())]
pub struct Error(Box<(ErrorKind, String)>);

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub fn detail(&self) -> &str {
        &self.0.1
    }
}

impl ErrorKind {
    const ALL: [Self; 7] = [
        Self::AccessRefused,
        Self::NotFound,
        Self::Locked,
        Self::PreconditionFailed,
        Self::Malformed,
        Self::NotAllowed,
        Self::Unavailable,
    ];

    #[cold]
    pub fn because(self, detail: impl fmt::Display) -> Error {
        Error(Box::new((self, detail.to_string())))
    }
}

impl From<ErrorKind> for u32 {
    fn from(kind: ErrorKind) -> Self {
        kind as Self
    }
}

impl TryFrom<u32> for ErrorKind {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        Self::ALL.into_iter().find(|kind| u32::from(*kind) == number).ok_or("unknown kind of error")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_has_the_encoding_that_nodes_of_format_4_send() {
        let encoded = [12, 2, b'n', b'o'];
        assert_eq!(postcard::to_stdvec(&ErrorKind::Unavailable.because("no")).unwrap(), encoded);
        assert_eq!(postcard::from_bytes::<Error>(&encoded).unwrap(), ErrorKind::Unavailable.because("no"));
    }
}
