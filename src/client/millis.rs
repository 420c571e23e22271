//! Durations as the broker's arguments and headers take them.

use std::time::Duration;

use super::{Error, Result};

/// The broker takes no longer delay or time-out than ten years.
const DURATION_MAX: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// Rounds up, so that nothing happens earlier than the program asked.
pub(super) fn millis(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

/// The broker would ignore a longer delay, and deliver the message at once.
pub(crate) fn check_delay(delay: Duration) -> Result<()> {
    if delay > DURATION_MAX {
        return Err(Error::Invalid("a message cannot be due more than ten years from now".into()));
    }
    Ok(())
}

pub(super) fn check_extension(timeout: Duration) -> Result<()> {
    if timeout.is_zero() || timeout > DURATION_MAX {
        return Err(Error::Invalid("the time-out of an extension must be from 1 ms to ten years".into()));
    }
    Ok(())
}
