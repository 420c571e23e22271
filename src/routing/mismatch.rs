//! Says why a binding does not match a message.

use std::collections::HashMap;

use super::{ExchangeKind, Routing, headers::HeadersPattern, topic};
use crate::amqp::{ShortStr, Table, Value};

/// A reason names this many headers at most.
const HEADERS_NAMED_MAX: usize = 5;
/// A reason shows this many characters of a header's value at most.
const VALUE_LENGTH_MAX: usize = 100;

/// Compares one message with bindings that do not match it.
pub struct Mismatches<'a> {
    message: Routing<'a>,
    /// An exchange may have very many bindings, and a message very many headers.
    headers: HashMap<&'a [u8], Value<'a>>,
}

impl<'a> Mismatches<'a> {
    pub fn new(message: Routing<'a>) -> Self {
        let mut headers = HashMap::new();
        for (name, value) in message.headers.iter() {
            headers.entry(name.as_bytes()).or_insert(value);
        }
        Self { message, headers }
    }

    /// Gives a number that is lower for a binding that is closer to matching. It is cheap enough for every binding.
    pub fn distance(&self, kind: ExchangeKind, key: ShortStr<'_>, arguments: Table<'_>) -> usize {
        match kind {
            ExchangeKind::Headers => HeadersPattern::new(arguments).map_or(0, |it| self.unmet(&it).count()),
            ExchangeKind::Direct | ExchangeKind::Topic => {
                let (wanted, got) = (key.as_bytes(), self.message.key.as_bytes());
                let is_alike = |(a, b): &(&u8, &u8)| a.eq_ignore_ascii_case(b);
                let start = wanted.iter().zip(got).take_while(is_alike).count();
                let end = wanted[start..].iter().rev().zip(got[start..].iter().rev()).take_while(is_alike).count();
                wanted.len().max(got.len()) - start - end
            }
            _ => 0,
        }
    }

    /// Gives a sentence. `kind` is the kind of matching, so it is never that of a delayed exchange.
    pub fn reason(&self, kind: ExchangeKind, key: ShortStr<'_>, arguments: Table<'_>) -> String {
        let copies = if self.message.copies.is_empty() { "" } else { " No CC or BCC key matches either." };
        match kind {
            ExchangeKind::Direct => direct_reason(key, self.message.key) + copies,
            ExchangeKind::Topic => topic_reason(key, self.message.key) + copies,
            ExchangeKind::Headers => {
                HeadersPattern::new(arguments).map_or_else(|error| error.to_string(), |it| self.headers_reason(&it))
            }
            _ => "The exchange picks one binding for each message, and this message's hash picks another.".into(),
        }
    }

    fn unmet<'b>(&self, pattern: &'b HeadersPattern) -> impl Iterator<Item = (ShortStr<'b>, Value<'b>)> {
        pattern.unmet(|name| self.headers.get(name).copied())
    }

    fn headers_reason(&self, pattern: &HeadersPattern) -> String {
        let sentences = self.unmet(pattern).take(HEADERS_NAMED_MAX).map(|(name, wanted)| {
            let header = quoted(name.as_bytes());
            match self.headers.get(name.as_bytes()) {
                Some(value) => format!("The header {header} is {}, not {}.", typed(*value), typed(wanted)),
                None => format!("The header {header} is missing."),
            }
        });
        let mut sentences: Vec<_> = sentences.collect();
        match self.unmet(pattern).count() {
            0 => sentences.push("It needs any one of its headers, but has none that counts.".into()),
            count if count > HEADERS_NAMED_MAX => sentences.push(format!("In all, {count} headers do not match.")),
            _ => {}
        }
        sentences.join(" ")
    }
}

fn direct_reason(wanted: ShortStr<'_>, key: ShortStr<'_>) -> String {
    let has_wildcard = topic::split(wanted).iter().any(|word| matches!(*word, b"*" | b"#"));
    let hint = if has_wildcard { " Only a topic exchange takes * and # as wildcards." } else { "" };
    format!("The routing key is {}, not {}.{hint}", quoted(key.as_bytes()), quoted(wanted.as_bytes()))
}

fn topic_reason(pattern: ShortStr<'_>, key: ShortStr<'_>) -> String {
    let (wanted, words) = (topic::split(pattern), topic::split(key));
    let parts: Vec<_> = wanted.split(|word| *word == b"#").collect();
    let (start, end) = (parts[0], parts[parts.len() - 1]);
    let needed = wanted.len() + 1 - parts.len();

    // The first word that differs at a fixed position. `offset` is where `part` begins in the key.
    let difference = |part: &[&[u8]], offset: usize| {
        let mut pairs = part.iter().zip(&words[offset..]).enumerate();
        let (index, (wanted, word)) = pairs.find(|(_, (wanted, word))| **wanted != b"*" && wanted != word)?;
        let is_partial_wildcard = wanted.contains(&b'*') || wanted.contains(&b'#');
        let hint = if is_partial_wildcard { " A wildcard must be a whole word." } else { "" };
        Some(format!(
            "Word {} of the routing key is {}, not {}.{hint}",
            offset + index + 1,
            quoted(word),
            quoted(wanted)
        ))
    };
    if let Some(reason) = difference(start, 0) {
        return reason;
    }
    if parts.len() == 1 || words.len() < needed {
        let (plural, bound) =
            (if words.len() == 1 { "" } else { "s" }, if parts.len() == 1 { "exactly" } else { "at least" });
        return format!("The routing key has {} word{plural}, but the pattern needs {bound} {needed}.", words.len());
    }
    difference(end, words.len() - end.len()).unwrap_or_else(|| {
        let middle = wanted[start.len()..wanted.len() - end.len()].join(&b'.');
        let rest = words[start.len()..words.len() - end.len()].join(&b'.');
        format!("The words {} of the routing key do not fit {}.", quoted(&rest), quoted(&middle))
    })
}

fn typed(value: Value<'_>) -> String {
    let shown = match value {
        Value::Text(text) | Value::Bytes(text) => format!("the text {}", quoted(text)),
        Value::F32(number) => format!("the floating-point number {number:?}"),
        Value::F64(number) => format!("the floating-point number {number:?}"),
        Value::Array(items) => format!("the list {items:?}"),
        Value::Table(table) => format!("the table {table:?}"),
        Value::Timestamp(seconds) => format!("the timestamp {seconds}"),
        Value::Void => "null".into(),
        _ if value.as_integer().is_some() => format!("the number {value}"),
        _ => value.to_string(),
    };
    match shown.char_indices().nth(VALUE_LENGTH_MAX) {
        Some((end, _)) => format!("{}…", &shown[..end]),
        None => shown,
    }
}

fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(text))
}
