//! An event as the log and the HTTP API show it.

use std::{fmt::Write, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    admin::json::of_table,
    audit::AuditEvent,
    model::{Name, Timestamp},
};

/// `RUST_LOG` selects the audit lines by this name.
pub const LOG_TARGET: &str = "shardmq::audit";
/// Only these headers of a failed login are recorded. Its `name` may be a password in the wrong field.
const OF_FAILED_LOGIN: [&[u8]; 2] = [b"auth_mechanism", b"error"];

/// Fields are sent to other nodes by position.
#[derive(Serialize, Deserialize)]
pub struct AuditRecord {
    pub time: Timestamp,
    pub event: String,
    pub user: Option<String>,
    pub peer: Option<SocketAddr>,
    pub vhost: Option<String>,
    pub name: Option<String>,
    /// The other headers, as a JSON object in which every character is printable.
    pub details: String,
}

impl AuditRecord {
    pub(super) fn of(event: &AuditEvent, time: Timestamp) -> Self {
        let is_login = event.key == "user.authentication.failure";
        let headers = event.headers.as_table().without(|name| is_login && !OF_FAILED_LOGIN.contains(&name));
        let text = |name| Some(String::from_utf8_lossy(headers.as_table().get(name)?.as_text()?).into_owned());
        let mut details = of_table(headers.as_table().without(|name| name == b"vhost" || name == b"name").as_table());
        if event.is_truncated {
            details["truncated"] = true.into();
        }
        Self {
            time,
            event: event.key.into(),
            user: Some(&event.by.user).filter(|user| !user.as_bytes().is_empty()).map(Name::to_string),
            peer: event.by.peer,
            vhost: text("vhost"),
            name: text("name"),
            details: printable(&details.to_string()),
        }
    }

    /// Names are logged as strings, which the log's format escapes.
    pub(super) fn log(&self) {
        tracing::info!(
            target: LOG_TARGET,
            event = self.event,
            user = self.user,
            peer = self.peer.map(tracing::field::display),
            vhost = self.vhost,
            name = self.name,
            details = %self.details,
            "audit"
        );
    }
}

/// JSON escapes only ASCII's control characters, but others too can move a terminal's cursor or reorder a line.
fn printable(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character.is_ascii_graphic() || character.escape_debug().len() == 1 {
            escaped.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            write!(escaped, "\\u{unit:04x}").expect("a string takes any text");
        }
    }
    escaped
}
