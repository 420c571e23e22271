//! The regular expressions of permissions and policies.

use fancy_regex::{Regex, RegexBuilder};

use crate::amqp::{Exception, ReplyCode, ShortStr};

/// Patterns may look ahead, as RabbitMQ's do, and so may backtrack. One that needs more steps does not match.
const BACKTRACK_LIMIT: usize = 100_000;

#[derive(Clone)]
pub enum Pattern {
    Everything,
    Nothing,
    Regex(Regex),
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, Exception> {
        match text {
            ".*" | "" => Ok(Self::Everything),
            _ => RegexBuilder::new(text).backtrack_limit(BACKTRACK_LIMIT).build().map(Self::Regex).map_err(|error| {
                ReplyCode::PreconditionFailed.because(format_args!("invalid pattern '{text}': {error}"))
            }),
        }
    }

    /// In a permission, the empty pattern allows nothing.
    pub(super) fn of_permission(text: &str) -> Result<Self, Exception> {
        if text.is_empty() { Ok(Self::Nothing) } else { Self::new(text) }
    }

    /// A match anywhere in the name counts.
    #[inline]
    pub fn matches(&self, name: ShortStr<'_>) -> bool {
        match self {
            Self::Everything => true,
            Self::Nothing => name.is_empty(),
            Self::Regex(regex) => regex.is_match(&*String::from_utf8_lossy(name.as_bytes())).unwrap_or(false),
        }
    }
}
