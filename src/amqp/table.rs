//! Field tables and arrays, kept as their encoded bytes and read on demand.

use std::fmt;

use super::wire::{DecodeError, Field, LongStr, Reader, ShortStr, Writer};

/// Validation is recursive, so the nesting depth must be bounded.
pub(super) const NESTING_MAX: usize = 64;

/// A well-formed field table.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

/// A well-formed field array.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Array<'a>(&'a [u8]);

/// An owned [`Table`].
#[derive(Clone, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize), serde(try_from = "Vec<u8>"))]
pub struct TableBuf(Vec<u8>);

/// An owned [`Array`].
#[derive(Clone, Default)]
pub struct ArrayBuf(Vec<u8>);

/// A value in a table or array. The type letters are RabbitMQ's, which differ from the specification's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    Decimal { scale: u8, value: u32 },
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Timestamp(u64),
    Array(Array<'a>),
    Table(Table<'a>),
    Void,
}

impl<'a> Table<'a> {
    /// Validates `entries`, which is a table's encoding without the length prefix.
    pub fn parse(entries: &'a [u8]) -> Result<Self, DecodeError> {
        check(entries, true, 0, ignore_name).map(|()| Self(entries))
    }

    pub fn iter(self) -> impl Iterator<Item = (ShortStr<'a>, Value<'a>)> {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Some((reader.read().ok()?, Value::read_unchecked(&mut reader).ok()?)))
    }

    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find_map(|(key, value)| (key.as_bytes() == name.as_ref()).then_some(value))
    }

    /// Returns the encoded size in bytes.
    pub fn size(self) -> usize {
        self.0.len()
    }

    /// Validates a table that was built rather than parsed, and so may be nested too deeply.
    pub fn checked(self) -> Result<Self, DecodeError> {
        Self::parse(self.0)
    }

    /// Returns a copy without the entries whose names match `is_dropped`.
    pub fn without(self, is_dropped: impl Fn(&[u8]) -> bool) -> TableBuf {
        self.iter().filter(|(name, _)| !is_dropped(name.as_bytes())).collect()
    }

    /// Returns a copy sorted by name, so that tables with the same entries compare equal.
    pub fn sorted(self) -> TableBuf {
        let mut entries: Vec<_> = self.iter().collect();
        entries.sort_by_key(|(name, _)| *name);
        entries.into_iter().collect()
    }
}

impl<'a> Array<'a> {
    pub fn iter(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Value::read_unchecked(&mut reader).ok())
    }
}

impl TableBuf {
    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0)
    }

    /// Returns the encoded size in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, name: ShortStr<'_>, value: Value<'_>) {
        let writer = &mut Writer::new(&mut self.0);
        name.write(writer);
        value.write(writer);
    }

    #[must_use]
    pub fn with(mut self, name: &'static str, value: Value<'_>) -> Self {
        self.push(ShortStr::truncated(name), value);
        self
    }
}

impl<'a> FromIterator<(ShortStr<'a>, Value<'a>)> for TableBuf {
    fn from_iter<Entries: IntoIterator<Item = (ShortStr<'a>, Value<'a>)>>(entries: Entries) -> Self {
        let mut table = Self::default();
        for (name, value) in entries {
            table.push(name, value);
        }
        table
    }
}

impl TryFrom<Vec<u8>> for TableBuf {
    type Error = DecodeError;

    fn try_from(entries: Vec<u8>) -> Result<Self, DecodeError> {
        Table::parse(&entries)?;
        Ok(Self(entries))
    }
}

impl ArrayBuf {
    pub fn push(&mut self, value: Value<'_>) {
        value.write(&mut Writer::new(&mut self.0));
    }

    pub fn as_array(&self) -> Array<'_> {
        Array(&self.0)
    }
}

impl<'a> FromIterator<Value<'a>> for ArrayBuf {
    fn from_iter<Values: IntoIterator<Item = Value<'a>>>(values: Values) -> Self {
        let mut array = Self::default();
        for value in values {
            array.push(value);
        }
        array
    }
}

impl<'a> Value<'a> {
    pub fn text(text: &'a str) -> Self {
        Self::Text(text.as_bytes())
    }

    pub fn as_text(self) -> Option<&'a [u8]> {
        if let Self::Text(bytes) = self { Some(bytes) } else { None }
    }

    /// Returns the value if it is an integer of any width.
    pub fn as_integer(self) -> Option<i64> {
        Some(match self {
            Self::I8(value) => value.into(),
            Self::U8(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::I64(value) => value,
            _ => return None,
        })
    }

    /// Compares values regardless of numeric width, because each client library picks its own widths.
    pub fn is_equivalent(self, other: Value<'_>) -> bool {
        match (self, other) {
            (Self::F32(narrow), Value::F64(wide)) | (Self::F64(wide), Value::F32(narrow)) => f64::from(narrow) == wide,
            _ => self == other || self.as_integer().is_some_and(|value| other.as_integer() == Some(value)),
        }
    }

    /// Reads a value without validating the contents of a nested table or array.
    #[inline(always)]
    fn read_unchecked(reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        Ok(match reader.read()? {
            b't' => Self::Bool(reader.read::<u8>()? != 0),
            b'b' => Self::I8(reader.read()?),
            b'B' => Self::U8(reader.read()?),
            b's' => Self::I16(reader.read()?),
            b'u' => Self::U16(reader.read()?),
            b'I' => Self::I32(reader.read()?),
            b'i' => Self::U32(reader.read()?),
            b'l' | b'L' => Self::I64(reader.read()?),
            b'f' => Self::F32(reader.read()?),
            b'd' => Self::F64(reader.read()?),
            b'D' => Self::Decimal { scale: reader.read()?, value: reader.read()? },
            b'S' => Self::Text(reader.read::<LongStr>()?.0),
            b'x' => Self::Bytes(reader.read::<LongStr>()?.0),
            b'T' => Self::Timestamp(reader.read()?),
            b'A' => Self::Array(Array(reader.read::<LongStr>()?.0)),
            b'F' => Self::Table(Table(reader.read::<LongStr>()?.0)),
            b'V' => Self::Void,
            letter => return Err(DecodeError::UnknownFieldType(letter)),
        })
    }

    fn write(self, writer: &mut Writer<'_>) {
        fn typed<'a>(letter: u8, value: impl Field<'a>, writer: &mut Writer<'_>) {
            letter.write(writer);
            value.write(writer);
        }
        match self {
            Self::Bool(value) => typed(b't', u8::from(value), writer),
            Self::I8(value) => typed(b'b', value, writer),
            Self::U8(value) => typed(b'B', value, writer),
            Self::I16(value) => typed(b's', value, writer),
            Self::U16(value) => typed(b'u', value, writer),
            Self::I32(value) => typed(b'I', value, writer),
            Self::U32(value) => typed(b'i', value, writer),
            Self::I64(value) => typed(b'l', value, writer),
            Self::F32(value) => typed(b'f', value, writer),
            Self::F64(value) => typed(b'd', value, writer),
            Self::Decimal { scale, value } => {
                typed(b'D', scale, writer);
                value.write(writer);
            }
            Self::Text(bytes) => typed(b'S', LongStr(bytes), writer),
            Self::Bytes(bytes) => typed(b'x', LongStr(bytes), writer),
            Self::Timestamp(seconds) => typed(b'T', seconds, writer),
            Self::Array(array) => typed(b'A', LongStr(array.0), writer),
            Self::Table(table) => typed(b'F', table, writer),
            Self::Void => b'V'.write(writer),
        }
    }
}

/// Validates the contents of a table, or of an array if its values are not `named`.
/// It shows `visit` the names, but not those in nested tables.
fn check(contents: &[u8], named: bool, depth: usize, mut visit: impl FnMut(&[u8])) -> Result<(), DecodeError> {
    if depth == NESTING_MAX {
        return Err(DecodeError::NestedTooDeep);
    }
    let mut reader = Reader::new(contents);
    while !reader.rest().is_empty() {
        if named {
            visit(reader.read::<ShortStr>()?.as_bytes());
        }
        // Most headers are text, and a branch for that is quicker than a jump by the type.
        if let [b'S', rest @ ..] = reader.rest() {
            reader = Reader::new(rest);
            reader.read::<LongStr>()?;
            continue;
        }
        match Value::read_unchecked(&mut reader)? {
            Value::Table(table) => check(table.0, true, depth + 1, ignore_name)?,
            Value::Array(array) => check(array.0, false, depth + 1, ignore_name)?,
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn ignore_name(_: &[u8]) {}

impl<'a> Field<'a> for Table<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        Self::parse(reader.read::<LongStr>()?.0)
    }

    fn write(&self, writer: &mut Writer<'_>) {
        LongStr(self.0).write(writer);
    }

    #[inline(always)]
    fn read_visiting(reader: &mut Reader<'a>, visit: impl FnMut(&[u8])) -> Result<Self, DecodeError> {
        let entries = reader.read::<LongStr>()?.0;
        check(entries, true, 0, visit).map(|()| Self(entries))
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.as_integer()) {
            (_, Some(integer)) => integer.fmt(formatter),
            (Self::Bool(value), _) => value.fmt(formatter),
            // This keeps the point in a whole number, which may be why it is refused.
            (Self::F32(value), _) => write!(formatter, "{value:?}"),
            (Self::F64(value), _) => write!(formatter, "{value:?}"),
            (Self::Text(bytes), _) => String::from_utf8_lossy(bytes).fmt(formatter),
            _ => write!(formatter, "{self:?}"),
        }
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.iter()).finish()
    }
}

impl fmt::Debug for TableBuf {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_table().fmt(formatter)
    }
}
