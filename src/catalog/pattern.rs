//! The regular expressions of permissions and policies.

use fancy_regex::{Expr, Regex, RegexBuilder};

use crate::{
    amqp::ShortStr,
    model::{Error, ErrorKind},
};

/// Patterns may look ahead, as RabbitMQ's do, and so may backtrack. One that needs more steps does not match.
const BACKTRACK_LIMIT: usize = 100_000;
const SIZE_MAX: usize = 64 << 10;
/// Mandatory repeats do not count as backtracking, so only this limit stops `((?=a)){4000000000}`.
const REPEATS_MAX: usize = 1024;

#[derive(Clone)]
pub enum Pattern {
    Everything,
    Nothing,
    Regex(Regex),
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, Error> {
        match text {
            ".*" | "" => Ok(Self::Everything),
            _ => RegexBuilder::new(text).backtrack_limit(BACKTRACK_LIMIT).build().map(Self::Regex).map_err(|error| {
                ErrorKind::PreconditionFailed.because(format_args!("invalid pattern '{text}': {error}"))
            }),
        }
    }

    /// Only new patterns are checked, because one that an earlier release stored must still load.
    pub fn check_limits(text: &str) -> Result<(), Error> {
        let refusal = match text.len() {
            size if size > SIZE_MAX => {
                format!("a pattern of {size} bytes is over the limit on pattern size ({SIZE_MAX})")
            }
            _ if Expr::parse_tree(text).is_ok_and(|tree| repeats(&tree.expr) > REPEATS_MAX) => {
                format!("a pattern may not call its own groups, or need more than {REPEATS_MAX} repeats: '{text}'")
            }
            _ => return Ok(()),
        };
        Err(ErrorKind::PreconditionFailed.because(refusal))
    }

    /// In a permission, the empty pattern allows nothing.
    pub(super) fn of_permission(text: &str) -> Result<Self, Error> {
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

/// Returns the highest number of times that any subexpression must match.
fn repeats(expression: &Expr) -> usize {
    let inner = expression.children_iter().map(repeats).max().unwrap_or(1);
    match expression {
        Expr::Repeat { lo, .. } => inner.saturating_mul(*lo.max(&1)),
        Expr::SubroutineCall(_) => usize::MAX,
        _ => inner,
    }
}
