//! Reads JSON into Rust types, with errors that are sentences about the JSON. serde's own errors name the Rust types.

use std::fmt::Display;

use anyhow::anyhow;
use serde::{
    Deserializer,
    de::{
        self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::Value as Json;

use crate::amqp::ShortStr;

struct Reader(Json);

/// Each text completes a sentence about the value at fault.
#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error("must be {wanted}, not {found}")]
    Wrong { wanted: String, found: String },
    #[error("is missing")]
    Missing(&'static str),
    #[error("is not known; the known ones are {0}")]
    Unknown(String),
    #[error("is not valid: {0}")]
    Other(String),
}

/// An error names the field at fault.
pub(super) fn read<Parsed: DeserializeOwned>(json: Json) -> anyhow::Result<Parsed> {
    serde_path_to_error::deserialize(Reader(json)).map_err(|error| {
        let (path, mismatch) = (error.path(), error.inner());
        match (path.iter().len(), mismatch) {
            (0, Mismatch::Missing(field)) => anyhow!("the field '{field}' {mismatch}"),
            (_, Mismatch::Missing(field)) => anyhow!("the field '{path}.{field}' {mismatch}"),
            (0, _) => anyhow!("the value {mismatch}"),
            _ => anyhow!("the field '{path}' {mismatch}"),
        }
    })
}

/// Describes the values of a type, given the name that Rust or serde has for it.
pub(super) fn values_of(type_name: &str) -> Option<&'static str> {
    Some(match type_name {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number from 0 to 18446744073709551615",
        "i64" => "a whole number from -9223372036854775808 to 9223372036854775807",
        "f32" | "f64" => "a number",
        "bool" | "a boolean" => "true or false",
        "a string" => "text",
        "a sequence" => "a list",
        "a map" => "an object",
        _ => return None,
    })
}

impl<'de> Deserializer<'de> for Reader {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Json::Null => visitor.visit_unit(),
            Json::Bool(value) => visitor.visit_bool(value),
            Json::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(value), _) => visitor.visit_u64(value),
                (_, Some(value)) => visitor.visit_i64(value),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Json::String(text) => visitor.visit_string(text),
            Json::Array(items) => SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor),
            Json::Object(fields) => {
                visitor.visit_map(MapDeserializer::new(fields.into_iter().map(|(name, value)| (name, Self(value)))))
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    /// serde would also fill the fields from a list, by position.
    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Mismatch> {
        match &self.0 {
            Json::Object(_) => self.deserialize_any(visitor),
            // Erlang and PHP write an empty object this way.
            Json::Array(items) if items.is_empty() => Self(Json::Object(Default::default())).deserialize_any(visitor),
            other => Err(Mismatch::Wrong { wanted: "an object".into(), found: describe(other) }),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Json::String(name) => visitor.visit_enum(name.into_deserializer()),
            other => Err(Mismatch::Wrong { wanted: format!("one of {}", quoted(names)), found: describe(&other) }),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_, Mismatch> for Reader {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl de::Error for Mismatch {
    fn custom<Cause: Display>(cause: Cause) -> Self {
        Self::Other(cause.to_string())
    }

    fn invalid_type(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(value) => value.into(),
            Unexpected::Unsigned(value) => value.into(),
            Unexpected::Signed(value) => value.into(),
            Unexpected::Float(value) => value.into(),
            Unexpected::Str(_) => Json::String(String::new()),
            Unexpected::Seq => Json::Array(Vec::new()),
            Unexpected::Map => Json::Object(Default::default()),
            _ => Json::Null,
        };
        let wanted = wanted.to_string();
        Self::Wrong { wanted: values_of(&wanted).map_or(wanted, Into::into), found: describe(&found) }
    }

    fn invalid_value(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        Self::invalid_type(found, wanted)
    }

    fn unknown_variant(name: &str, names: &[&str]) -> Self {
        Self::Wrong { wanted: format!("one of {}", quoted(names)), found: format!("'{}'", ShortStr::truncated(name)) }
    }

    fn unknown_field(_: &str, names: &[&str]) -> Self {
        Self::Unknown(quoted(names))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Missing(name)
    }

    fn duplicate_field(name: &str) -> Self {
        Self::Other(format!("it has '{name}' under two names"))
    }
}

/// Text is not quoted, since it may be long or a secret.
fn describe(json: &Json) -> String {
    match json {
        Json::String(_) => "text".into(),
        Json::Array(_) => "a list".into(),
        Json::Object(_) => "an object".into(),
        scalar => scalar.to_string(),
    }
}

fn quoted(names: &[&str]) -> String {
    names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(", ")
}
