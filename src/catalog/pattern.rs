//! The regular expressions of permissions and policies.

use fancy_regex::{Regex, RegexBuilder};

use crate::amqp::{Exception, ReplyCode, ShortStr};

/// Patterns may look ahead, as RabbitMQ's do, and so may backtrack. One that needs more steps does not match.
const BACKTRACK_LIMIT: usize = 100_000;
const SIZE_MAX: usize = 64 << 10;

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

    /// For new patterns only: one that an earlier release has stored must still open.
    pub(super) fn check_sizes<const COUNT: usize>(texts: [&str; COUNT]) -> Result<(), Exception> {
        let Some(size) = texts.into_iter().map(str::len).find(|size| *size > SIZE_MAX) else { return Ok(()) };
        let refusal = format_args!("a pattern of {size} bytes is over the limit on pattern size ({SIZE_MAX})");
        Err(ReplyCode::PreconditionFailed.because(refusal))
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
