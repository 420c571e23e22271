//! Parses `--at` and `--after`.

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{client::check_delay, model::parse_duration};

/// This is a time in 2001. A smaller number is far more likely to be seconds, or a date without hyphens.
const UNIX_MILLIS_MIN: u64 = 1_000_000_000_000;
const FORMS: &str = "write a time such as 2030-01-31T09:00:00+01:00 or '2030-01-31 08:00Z', or Unix milliseconds";

pub(super) fn parse_at(text: &str) -> anyhow::Result<SystemTime> {
    let text = text.trim();
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let time = if is_number { parse_unix_millis(text)? } else { parse_date_and_time(text)? };
    check_delay(time.duration_since(SystemTime::now()).unwrap_or_default())?;
    Ok(time)
}

pub(super) fn parse_after(text: &str) -> anyhow::Result<Duration> {
    let delay = parse_duration(text)?;
    check_delay(delay)?;
    Ok(delay)
}

fn parse_unix_millis(digits: &str) -> anyhow::Result<SystemTime> {
    let millis: u64 = digits.parse()?;
    ensure!(millis >= UNIX_MILLIS_MIN, "a number is Unix milliseconds, which have 13 digits; multiply seconds by 1000");
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis)).context("the number is too large")
}

/// Beyond RFC 3339, this allows a time without seconds, a space before the offset, `UTC`, `+01` and `+0100`.
fn parse_date_and_time(text: &str) -> anyhow::Result<SystemTime> {
    let text = text.to_ascii_uppercase();
    let (date, rest) = text.split_once(['T', ' ']).context(FORMS)?;
    let (clock, offset) = rest.split_at(rest.find(['Z', 'U', '+', '-']).unwrap_or(rest.len()));
    let clock = clock.trim();
    let seconds = if clock.matches(':').count() == 1 { ":00" } else { "" };
    let full_offset = match offset.len() {
        _ if ["", "UTC"].contains(&offset) => "Z".into(),
        3 => format!("{offset}:00"),
        5 if let Some((hours, minutes)) = offset.split_at_checked(3) => format!("{hours}:{minutes}"),
        _ => offset.into(),
    };
    let time = OffsetDateTime::parse(&format!("{date}T{clock}{seconds}{full_offset}"), &Rfc3339);
    let time = time.map_err(|error| anyhow!("{error}; {FORMS}"))?;
    if offset.is_empty() {
        bail!("the time has no offset, so it is ambiguous; add Z for UTC, or an offset such as +01:00");
    }
    Ok(time.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_can_be_written_in_many_ways() {
        let moment = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_040);
        for text in [
            "1700000040000",
            "2023-11-14T22:14:00Z",
            "2023-11-14t22:14:00.000z",
            "2023-11-14 22:14 UTC",
            "2023-11-14 23:14:00+01:00",
            "2023-11-14 23:14:00 +0100",
            "2023-11-14T14:14-08",
            "2023-11-15T03:44+05:30",
        ] {
            assert_eq!(parse_at(text).unwrap(), moment, "{text}");
        }
    }

    #[test]
    fn ambiguous_and_bad_times_are_explained() {
        for (text, cause) in [
            ("2023-11-14T22:14:00", "no offset"),
            ("2023-11-14 22:14", "no offset"),
            ("1700000040", "multiply seconds"),
            ("1700000040000000", "ten years"),
            ("9999-01-01T00:00Z", "ten years"),
            ("99999999999999999999", "too large"),
            ("2023-02-30T00:00Z", "day"),
            ("2023-11-14", "write a time"),
            ("2023-11-14 22:14 CET", "write a time"),
            ("2023-11-14 22:14 UTC+1", "write a time"),
            ("2023-11-14 22:14+1\u{e9}0", "write a time"),
            ("", "write a time"),
        ] {
            let error = parse_at(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
