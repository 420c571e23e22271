//! Refuses JSON that would change on its way into a field table.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use serde_json::value::RawValue;

use super::repeated_keys;

/// The fields of a request that become field tables, or hold one.
const TABLES: [&str; 4] = ["arguments", "definition", "headers", "properties"];
/// Each level of nesting is read once more, so the size must be bounded.
const TABLE_SIZE_MAX: usize = 1 << 20;

/// Checks a request's body, which must be a JSON object. One without a table always passes.
pub(super) fn check_request(body: &str) -> anyhow::Result<()> {
    let mut tables: BTreeMap<String, &RawValue> = serde_json::from_str(body)?;
    tables.retain(|name, _| TABLES.contains(&name.as_str()));
    if tables.is_empty() {
        return Ok(());
    }
    for (name, table) in tables {
        let size = table.get().len();
        ensure!(size <= TABLE_SIZE_MAX, "{name} of {size} bytes as JSON: the most is {TABLE_SIZE_MAX}");
        check_integers(&name, table.get())?;
    }
    check_names(body)
}

/// Checks the valid JSON of one argument or header.
pub fn check_field(name: &str, json: &str) -> anyhow::Result<()> {
    check_integers(name, json.trim())?;
    check_names(json)
}

fn check_names(json: &str) -> anyhow::Result<()> {
    match repeated_keys(json)?.first() {
        Some(lost) => bail!("each name can have one value, so this would lose {lost}"),
        None => Ok(()),
    }
}

/// A JSON parser rounds an integer that is too large, so only its text shows that it was one.
fn check_integers(name: &str, json: &str) -> anyhow::Result<()> {
    if json.starts_with('{') {
        for (name, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(json)? {
            check_integers(&name, value.get())?;
        }
    } else if json.starts_with('[') {
        for item in serde_json::from_str::<Vec<&RawValue>>(json)? {
            check_integers(name, item.get())?;
        }
    } else if json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) {
        ensure!(
            json.parse::<i64>().is_ok(),
            "the value of \"{name}\", {json}, does not fit AMQP's signed 64-bit integer; send it as text"
        );
    }
    Ok(())
}
