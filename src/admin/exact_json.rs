//! Refuses JSON that would change on its way into a field table.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use serde_json::value::RawValue;

use super::repeated_keys;

/// The fields of a request that become field tables.
const TABLES: [&str; 3] = ["arguments", "definition", "headers"];
/// Each level of nesting is read once more, so the size must be bounded.
const TABLE_SIZE_MAX: usize = 1 << 20;

/// Checks a request's body, which must be a JSON object. One without a table always passes.
pub(super) fn check_request(body: &str) -> anyhow::Result<()> {
    let tables = tables_of(body);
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

/// Names the first field in a JSON object's tables whose integer would be rounded.
pub(super) fn first_rounded(object: &str) -> Option<String> {
    tables_of(object).into_iter().find_map(|(name, table)| Some(find_oversized(&name, table.get())?.0))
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

fn check_integers(name: &str, json: &str) -> anyhow::Result<()> {
    let Some((name, value)) = find_oversized(name, json) else { return Ok(()) };
    bail!("the value of \"{name}\", {value}, does not fit AMQP's signed 64-bit integer; send it as text")
}

fn tables_of(object: &str) -> Vec<(String, &RawValue)> {
    let mut fields = fields_of(object);
    // Of the properties, only the headers are a table. The timestamp is unsigned.
    let properties = fields.remove("properties").map(|properties| fields_of(properties.get()));
    fields.into_iter().chain(properties.unwrap_or_default()).filter(|(name, _)| TABLES.contains(&&**name)).collect()
}

/// Anything but an object has none.
fn fields_of(json: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_default()
}

/// Gives its field's name and its text. A JSON parser rounds such an integer, so only the text shows that it was one.
fn find_oversized<'a>(name: &str, json: &'a str) -> Option<(String, &'a str)> {
    if json.starts_with('{') {
        fields_of(json).into_iter().find_map(|(name, value)| find_oversized(&name, value.get()))
    } else if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        items.into_iter().find_map(|item| find_oversized(name, item.get()))
    } else {
        let is_integer = json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        (is_integer && json.parse::<i64>().is_err()).then(|| (name.into(), json))
    }
}
