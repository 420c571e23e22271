//! The integers, bits and strings that everything else is made of.

use std::fmt;

use super::{MethodId, table::NESTING_MAX};

/// Why a frame's payload could not be decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a field runs past the end of its frame or table")]
    Truncated,
    #[error("there are bytes after the last field")]
    TrailingBytes,
    #[error("unknown method {}.{}", .0.class, .0.method)]
    UnknownMethod(MethodId),
    #[error("unknown field type {0:#04x} in a table")]
    UnknownFieldType(u8),
    #[error("tables and arrays nest more than {NESTING_MAX} deep")]
    NestedTooDeep,
    #[error("unknown property flags {0:#06x}")]
    UnknownProperties(u16),
}

/// At most 255 bytes, usually but not always UTF-8.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShortStr<'a>(&'a [u8]);

/// Bytes with a 32-bit length.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LongStr<'a>(pub &'a [u8]);

impl<'a> ShortStr<'a> {
    pub const SIZE_MAX: usize = 255;

    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        (bytes.len() <= Self::SIZE_MAX).then_some(Self(bytes))
    }

    /// Keeps as much of `text` as fits, cutting at a character boundary.
    pub fn truncated(text: &'a str) -> Self {
        Self(&text.as_bytes()[..text.floor_char_boundary(Self::SIZE_MAX)])
    }

    #[inline(always)]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }
}

impl PartialEq<&str> for ShortStr<'_> {
    #[inline]
    fn eq(&self, text: &&str) -> bool {
        self.0 == text.as_bytes()
    }
}

impl fmt::Display for ShortStr<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.0).fmt(formatter)
    }
}

impl fmt::Debug for ShortStr<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.0).fmt(formatter)
    }
}

pub(super) trait Field<'a>: Sized {
    fn read(reader: &mut Reader<'a>) -> Result<Self, DecodeError>;
    fn write(&self, writer: &mut Writer<'_>);

    /// Like `read`. A table also shows `visit` the name of each of its entries.
    #[inline(always)]
    fn read_visiting(reader: &mut Reader<'a>, _visit: impl FnMut(&[u8])) -> Result<Self, DecodeError> {
        Self::read(reader)
    }
}

/// The octet that the last bit field used. Adjacent bit fields share an octet, and `end` tells whether another field
/// has come in between.
#[derive(Clone, Copy)]
struct BitOctet {
    end: usize,
    value: u8,
    used: u8,
}

const NO_BITS: BitOctet = BitOctet { end: usize::MAX, value: 0, used: 0 };

pub(super) struct Reader<'a> {
    rest: &'a [u8],
    bits: BitOctet,
}

pub(super) struct Writer<'out> {
    pub(super) out: &'out mut Vec<u8>,
    bits: BitOctet,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, bits: NO_BITS }
    }

    #[inline(always)]
    pub(super) fn read<T: Field<'a>>(&mut self) -> Result<T, DecodeError> {
        T::read(self)
    }

    #[inline(always)]
    fn take(&mut self, size: usize) -> Result<&'a [u8], DecodeError> {
        self.rest.split_off(..size).ok_or(DecodeError::Truncated)
    }

    #[inline(always)]
    pub(super) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline(always)]
    pub(super) fn finish(self) -> Result<(), DecodeError> {
        if self.rest.is_empty() { Ok(()) } else { Err(DecodeError::TrailingBytes) }
    }
}

impl<'out> Writer<'out> {
    #[inline(always)]
    pub(super) fn new(out: &'out mut Vec<u8>) -> Self {
        Self { out, bits: NO_BITS }
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Field<'_> for $number {
            #[inline(always)]
            fn read(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                let (bytes, rest) = reader.rest.split_first_chunk().ok_or(DecodeError::Truncated)?;
                reader.rest = rest;
                Ok(Self::from_be_bytes(*bytes))
            }

            #[inline(always)]
            fn write(&self, writer: &mut Writer<'_>) {
                writer.out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Field<'_> for bool {
    #[inline(always)]
    fn read(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        if reader.bits.end != reader.rest.len() {
            let value = reader.read()?;
            reader.bits = BitOctet { end: reader.rest.len(), value, used: 0 };
        }
        reader.bits.used += 1;
        Ok(reader.bits.value >> (reader.bits.used - 1) & 1 == 1)
    }

    #[inline(always)]
    fn write(&self, writer: &mut Writer<'_>) {
        if writer.bits.end != writer.out.len() {
            writer.out.push(0);
            writer.bits = BitOctet { end: writer.out.len(), value: 0, used: 0 };
        }
        writer.out[writer.bits.end - 1] |= u8::from(*self) << writer.bits.used;
        writer.bits.used += 1;
    }
}

impl<'a> Field<'a> for ShortStr<'a> {
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let size: u8 = reader.read()?;
        reader.take(size.into()).map(Self)
    }

    #[inline(always)]
    fn write(&self, writer: &mut Writer<'_>) {
        writer.out.push(self.0.len() as u8);
        writer.out.extend_from_slice(self.0);
    }
}

impl<'a> Field<'a> for LongStr<'a> {
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let size: u32 = reader.read()?;
        reader.take(size as usize).map(Self)
    }

    fn write(&self, writer: &mut Writer<'_>) {
        (self.0.len() as u32).write(writer);
        writer.out.extend_from_slice(self.0);
    }
}
