//! Finds the parts of a definitions file that an import would silently ignore.

use std::{collections::HashSet, fmt};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;

use crate::admin::json::Object;

/// Whether the value means the same as omitting it.
pub(super) fn is_empty(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => true,
        Json::Bool(true) | Json::Number(_) => false,
        Json::String(text) => text.is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(fields) => fields.is_empty(),
    }
}

/// Returns the names of the non-empty fields that are not `known`.
pub(super) fn unknown_fields<'a>(fields: &'a Object, known: &[&str]) -> impl Iterator<Item = &'a String> {
    fields.iter().filter(|(name, value)| !known.contains(&name.as_str()) && !is_empty(value)).map(|(name, _)| name)
}

/// Names each key that is repeated within an object, because a JSON parser keeps only the last value.
pub fn repeated_keys(text: &str) -> serde_json::Result<Vec<String>> {
    let mut search = RepeatedKeySearch::default();
    search.deserialize(&mut serde_json::Deserializer::from_str(text))?;
    Ok(search.found)
}

#[derive(Default)]
struct RepeatedKeySearch {
    /// The keys and entry numbers that lead to the current value.
    path: Vec<String>,
    found: Vec<String>,
}

impl<'de> DeserializeSeed<'de> for &mut RepeatedKeySearch {
    type Value = ();

    fn deserialize<Source: Deserializer<'de>>(self, source: Source) -> Result<(), Source::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut RepeatedKeySearch {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_map<Fields: MapAccess<'de>>(self, mut fields: Fields) -> Result<(), Fields::Error> {
        let mut seen = HashSet::new();
        while let Some(key) = fields.next_key::<String>()? {
            self.path.push(format!("\"{key}\""));
            let is_repeated = !seen.insert(key);
            if is_repeated {
                let path: Vec<_> = self.path.iter().rev().map(String::as_str).collect();
                self.found.push(format!("an earlier value of {}, which is given again", path.join(" of ")));
            }
            fields.next_value_seed(&mut *self)?;
            self.path.pop();
        }
        Ok(())
    }

    fn visit_seq<Items: SeqAccess<'de>>(self, mut items: Items) -> Result<(), Items::Error> {
        for number in 1_u64.. {
            self.path.push(format!("entry {number}"));
            let item = items.next_element_seed(&mut *self)?;
            self.path.pop();
            if item.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_unit<Error>(self) -> Result<(), Error> {
        Ok(())
    }

    fn visit_bool<Error>(self, _: bool) -> Result<(), Error> {
        Ok(())
    }

    fn visit_i64<Error>(self, _: i64) -> Result<(), Error> {
        Ok(())
    }

    fn visit_u64<Error>(self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    fn visit_f64<Error>(self, _: f64) -> Result<(), Error> {
        Ok(())
    }

    fn visit_str<Error>(self, _: &str) -> Result<(), Error> {
        Ok(())
    }
}
