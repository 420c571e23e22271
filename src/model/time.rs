//! Time as the core sees it: a value that is passed in.

use std::{ops::Add, time::Duration};

use serde::{Deserialize, Serialize};

use crate::amqp::Value;

/// A delay of more than ten years is ignored.
pub const DELAY_MAX: Duration = Duration::from_hours(10 * 365 * 24);

/// Milliseconds since the Unix epoch, by a clock that is set at start-up and never jumps while the broker runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    #[must_use]
    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The same moment by a clock that is this many milliseconds ahead.
    #[inline]
    #[must_use]
    pub fn shifted(self, milliseconds: i64) -> Self {
        Self(self.0.saturating_add_signed(milliseconds))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// Reads an integer or digits. A negative number gives 0, and one that is too large gives the largest.
#[inline]
pub fn milliseconds_of(value: Value<'_>) -> Option<u64> {
    if let Some(integer) = value.as_integer() {
        return Some(integer.try_into().unwrap_or(0));
    }
    let digits = value.as_text().filter(|text| !text.is_empty() && text.iter().all(u8::is_ascii_digit))?;
    Some(str::from_utf8(digits).ok()?.parse().unwrap_or(u64::MAX))
}

/// Reads a duration such as `1h 30m`. humantime panics on terms that add up to exactly 2^64 seconds, which takes more
/// digits than this allows.
pub fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    const DIGITS_MAX: usize = 14;
    match text.bytes().filter(u8::is_ascii_digit).count() {
        ..=DIGITS_MAX => humantime::parse_duration(text),
        _ => Err(humantime::DurationError::NumberOverflow),
    }
}
