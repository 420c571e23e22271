//! Formats JSON as tables and records. All text from the broker is escaped here, so that it cannot control a terminal.

use std::{
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Context;
use serde_json::Value as Json;
use unicode_width::UnicodeWidthStr;

/// A heading, and the path of its field, with dots for nesting.
pub(super) type Column = (&'static str, &'static str);

const GAP: &str = "  ";
const ABSENT: &str = "-";

/// A broken pipe, as when `head` exits, is not an error.
pub(super) fn write(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Numbers are right-aligned, and empty columns are omitted.
pub(super) fn table(columns: &[Column], rows: &[Json], if_empty: &str) -> String {
    if rows.is_empty() {
        return format!("{if_empty}\n");
    }
    let mut lines = vec![String::new(); 1 + rows.len()];
    for (heading, path) in columns {
        let values = rows.iter().map(|row| field(row, path));
        if values.clone().all(is_absent) {
            continue;
        }
        let is_numeric = values.clone().any(Json::is_number);
        let cells: Vec<_> = [heading.to_uppercase()].into_iter().chain(values.map(text)).collect();
        let width = cells.iter().map(|cell| cell.width()).max().unwrap_or_default();
        for (line, cell) in lines.iter_mut().zip(&cells) {
            let padding = " ".repeat(width - cell.width());
            line.extend(if is_numeric { [&padding, cell, GAP] } else { [cell, &padding, GAP] });
        }
    }
    lines.iter().flat_map(|line| [line.trim_end_matches(' '), "\n"]).collect()
}

/// Formats one line for each field that the object has.
pub(super) fn record(fields: &[Column], object: &Json) -> String {
    let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
    let present = fields.iter().map(|(label, path)| (label, field(object, path))).filter(|(_, it)| !is_absent(it));
    present.map(|(label, value)| format!("{label:width$}{GAP}{}\n", text(value))).collect()
}

/// Puts each item on a new line, to follow a sentence.
pub(super) fn bullets(list: &Json) -> String {
    items(list).iter().map(|item| format!("\n  - {}", text(item))).collect()
}

pub(super) fn json(value: &Json) -> String {
    // serde_json escapes only what JSON forbids. Other unsafe characters occur only inside strings, where a `\u` escape
    // is equivalent.
    let escaped = |line| replace_unsafe(line, |character| format!("\\u{:04x}", u32::from(character))) + "\n";
    format!("{value:#}").lines().map(escaped).collect()
}

pub(super) fn text(value: &Json) -> String {
    let nested = |value: &Json| if value.is_string() { text(value) } else { escape(&value.to_string()) };
    match value {
        _ if is_absent(value) => ABSENT.into(),
        Json::String(text) if text.is_empty() => "\"\"".into(),
        Json::String(text) => escape(text),
        Json::Array(items) => items.iter().map(nested).collect::<Vec<_>>().join(", "),
        Json::Object(fields) => {
            let pairs = fields.iter().map(|(name, value)| format!("{}={}", escape(name), field_value(value)));
            pairs.collect::<Vec<_>>().join(" ")
        }
        // Rates have more digits than are meaningful.
        Json::Number(number) if number.is_f64() => format!("{:.1}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// Writes a value as `NAME=VALUE` takes it. So text has quotes if it would read as JSON, or has a space at either end.
fn field_value(value: &Json) -> String {
    match value.as_str() {
        Some(text) if !text.is_empty() && text.trim() == text && serde_json::from_str::<Json>(text).is_err() => {
            escape(text)
        }
        _ => escape(&value.to_string()),
    }
}

/// Turns Unix milliseconds into RFC 3339 text in UTC. Any other value stays as it is.
pub(super) fn time(value: &Json) -> Json {
    // humantime cannot format the year 10000.
    const END: u64 = 253_402_300_800_000;
    match value.as_u64() {
        Some(millis @ ..END) => {
            humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis)).to_string().into()
        }
        _ => value.clone(),
    }
}

pub(super) fn escape(text: &str) -> String {
    replace_unsafe(text, |character| character.escape_default().to_string())
}

pub(super) fn field<'a>(object: &'a Json, path: &str) -> &'a Json {
    path.split('.').fold(object, |object, name| &object[name])
}

pub(super) fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A count that is absent gives 0.
pub(super) fn number(json: &Json) -> u64 {
    json.as_u64().unwrap_or_default()
}

/// Formats a count, such as "1 message" or "2 messages".
pub(in crate::cli) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn is_absent(value: &Json) -> bool {
    match value {
        Json::Array(items) => items.is_empty(),
        Json::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    }
}

/// Replaces control characters, line separators and the characters that change the text's direction.
fn replace_unsafe(text: &str, replacement: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                safe += &replacement(character);
            }
            _ => safe.push(character),
        }
    }
    safe
}
