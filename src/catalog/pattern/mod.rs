//! The regular expressions of permissions, policies and filters. They are PCRE, as RabbitMQ's are.

mod first_release;
mod pcre;

use crate::{
    amqp::ShortStr,
    model::{Error, ErrorKind, FeatureLevel},
};

const SIZE_MAX: usize = 64 << 10;

#[derive(Clone)]
pub enum Pattern {
    Everything,
    Nothing,
    /// The second decides if a name needs too many steps. PCRE backtracks even where the first release did not, as in
    /// `.*.*.*a`.
    Pcre(pcre2::bytes::Regex, Option<Box<fancy_regex::Regex>>),
    /// PCRE cannot read this pattern, or would change the meaning that the first release gave it.
    OfFirstRelease(fancy_regex::Regex),
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, Error> {
        if matches!(text, ".*" | "") {
            return Ok(Self::Everything);
        }
        let compiled = pcre::compile(text);
        if (compiled.is_err() || first_release::may_differ_from_pcre(text))
            && let Some(regex) = first_release::compile(text)
        {
            return Ok(Self::OfFirstRelease(regex));
        }
        let regex = compiled
            .map_err(|why| ErrorKind::PreconditionFailed.because(format_args!("invalid pattern '{text}': {why}")))?;
        Ok(Self::Pcre(regex, first_release::compile_within_limits(text).map(Box::new)))
    }

    /// Returns a pattern that matches this text and nothing else.
    pub fn escape(text: &str) -> String {
        pcre2::escape(text)
    }

    /// Only new patterns are checked, because one that an earlier release stored must still load.
    pub fn check_limits(text: &str) -> Result<(), Error> {
        let refusal = if text.len() > SIZE_MAX {
            format!("a pattern of {} bytes is over the limit on pattern size ({SIZE_MAX})", text.len())
        } else if first_release::has_too_many_repeats(text) && !matches!(Self::new(text), Ok(Self::Pcre(..))) {
            format!("the pattern '{text}' needs too many repeats")
        } else {
            return Ok(());
        };
        Err(ErrorKind::PreconditionFailed.because(refusal))
    }

    /// Returns the lowest level at which every node of a cluster can read the pattern. An invalid pattern needs no
    /// level, as every node refuses it.
    pub(super) fn feature_level(text: &str) -> FeatureLevel {
        if text.len() > SIZE_MAX || first_release::compile_within_limits(text).is_some() || pcre::compile(text).is_err()
        {
            return FeatureLevel::INITIAL;
        }
        FeatureLevel::SAFE_DEFAULTS
    }

    /// In a permission, the empty pattern allows nothing.
    pub(super) fn of_permission(text: &str) -> Result<Self, Error> {
        if text.is_empty() { Ok(Self::Nothing) } else { Self::new(text) }
    }

    /// A match anywhere in the name counts. A name that needs too many steps does not match.
    #[inline]
    pub fn matches(&self, name: ShortStr<'_>) -> bool {
        let text = || String::from_utf8_lossy(name.as_bytes());
        match self {
            Self::Everything => true,
            Self::Nothing => name.is_empty(),
            Self::Pcre(regex, of_first_release) => regex.is_match(text().as_bytes()).unwrap_or_else(|_| {
                of_first_release.as_ref().is_some_and(|regex| regex.is_match(&*text()).unwrap_or(false))
            }),
            Self::OfFirstRelease(regex) => regex.is_match(&*text()).unwrap_or(false),
        }
    }
}
