//! Headers and arguments.

use std::{
    collections::BTreeMap,
    ops::{Deref, DerefMut},
};

use super::{Error, Result, error::short_str};
use crate::amqp::{self, ArrayBuf, TableBuf};

/// A message's headers, or a declaration's arguments. It is a map from names to values.
///
/// ```
/// use shardmq::client::{Table, Value};
///
/// let headers = Table::new().with("format", "pdf").with("pages", 12);
/// assert_eq!(headers["pages"], Value::Integer(12));
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Table(BTreeMap<String, Value>);

/// A value in a [`Table`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    Void,
    /// True or false.
    Bool(bool),
    /// An integer, of whichever width it was sent.
    Integer(i64),
    /// A floating-point number, of whichever width it was sent.
    Float(f64),
    /// The number `value / 10^scale`.
    Decimal {
        /// The number of decimal places.
        scale: u8,
        /// The digits.
        value: u32,
    },
    /// A string.
    Text(String),
    /// A byte array, or a string that is not UTF-8.
    Bytes(Vec<u8>),
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    /// A list of values.
    Array(Vec<Value>),
    /// A nested table.
    Table(Table),
}

impl Table {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an entry.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    pub(super) fn decode(table: amqp::Table<'_>) -> Self {
        Self(table.iter().map(|(name, value)| (name.to_string(), Value::decode(value))).collect())
    }

    pub(crate) fn encode(&self) -> Result<TableBuf> {
        let table = self.encode_unchecked()?;
        table.as_table().checked().map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(table)
    }

    fn encode_unchecked(&self) -> Result<TableBuf> {
        let mut table = TableBuf::default();
        for (name, value) in &self.0 {
            let name = short_str("name of a header or argument", name)?;
            value.encode(&mut |value| table.push(name, value))?;
        }
        Ok(table)
    }
}

impl Value {
    fn decode(value: amqp::Value<'_>) -> Self {
        match value {
            amqp::Value::Bool(value) => Self::Bool(value),
            amqp::Value::F32(value) => Self::Float(value.into()),
            amqp::Value::F64(value) => Self::Float(value),
            amqp::Value::Decimal { scale, value } => Self::Decimal { scale, value },
            amqp::Value::Text(bytes) if let Ok(text) = str::from_utf8(bytes) => Self::Text(text.into()),
            amqp::Value::Text(bytes) | amqp::Value::Bytes(bytes) => Self::Bytes(bytes.into()),
            amqp::Value::Timestamp(seconds) => Self::Timestamp(seconds),
            amqp::Value::Array(array) => Self::Array(array.iter().map(Self::decode).collect()),
            amqp::Value::Table(table) => Self::Table(Table::decode(table)),
            integer_or_void => integer_or_void.as_integer().map_or(Self::Void, Self::Integer),
        }
    }

    fn encode(&self, take: &mut dyn FnMut(amqp::Value<'_>)) -> Result<()> {
        match self {
            Self::Void => take(amqp::Value::Void),
            &Self::Bool(value) => take(amqp::Value::Bool(value)),
            &Self::Integer(value) => take(amqp::Value::I64(value)),
            &Self::Float(value) => take(amqp::Value::F64(value)),
            &Self::Decimal { scale, value } => take(amqp::Value::Decimal { scale, value }),
            Self::Text(text) => take(amqp::Value::text(text)),
            Self::Bytes(bytes) => take(amqp::Value::Bytes(bytes)),
            &Self::Timestamp(seconds) => take(amqp::Value::Timestamp(seconds)),
            Self::Table(table) => take(amqp::Value::Table(table.encode_unchecked()?.as_table())),
            Self::Array(values) => {
                let mut array = ArrayBuf::default();
                for value in values {
                    value.encode(&mut |value| array.push(value))?;
                }
                take(amqp::Value::Array(array.as_array()));
            }
        }
        Ok(())
    }
}

impl Deref for Table {
    type Target = BTreeMap<String, Value>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Table {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

macro_rules! values_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

values_from!(
    bool => Bool, i32 => Integer, u32 => Integer, i64 => Integer, f64 => Float, &str => Text, String => Text,
    Vec<Value> => Array, Table => Table
);
