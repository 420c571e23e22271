//! The properties that a content header carries.

use super::{
    Table,
    table::ignore_name,
    wire::{DecodeError, Field, Reader, ShortStr, Writer},
};

macro_rules! properties {
    ($($bit:literal $name:ident: $kind:ty,)*) => {
        /// A message's properties. The broker forwards the publisher's own bytes, and decodes them only to validate
        /// them and to read the fields that it acts on.
        #[derive(Debug, Clone, Copy, Default, PartialEq)]
        pub struct Properties<'a> {
            $(pub $name: Option<$kind>,)*
        }

        impl<'a> Properties<'a> {
            /// This is always inlined, so that a caller pays only for the fields that it reads.
            #[inline(always)]
            pub fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
                Self::decode_visiting(bytes, ignore_name)
            }

            /// Like `decode`, and shows `visit` the name of each header.
            #[inline(always)]
            pub(crate) fn decode_visiting(bytes: &'a [u8], mut visit: impl FnMut(&[u8])) -> Result<Self, DecodeError> {
                let mut reader = Reader::new(bytes);
                let flags: u16 = reader.read()?;
                if flags & !($(1 << $bit)|*) != 0 {
                    return Err(DecodeError::UnknownProperties(flags));
                }
                let properties = Self {
                    $($name: match flags & 1 << $bit {
                        0 => None,
                        _ => Some(Field::read_visiting(&mut reader, &mut visit)?),
                    },)*
                };
                reader.finish().map(|()| properties)
            }

            #[inline]
            pub fn encode(&self, out: &mut Vec<u8>) {
                let writer = &mut Writer::new(out);
                ($(u16::from(self.$name.is_some()) << $bit)|*).write(writer);
                $(if let Some(value) = &self.$name {
                    value.write(writer);
                })*
            }
        }
    };
}

properties! {
    15 content_type: ShortStr<'a>,
    14 content_encoding: ShortStr<'a>,
    13 headers: Table<'a>,
    12 delivery_mode: u8,
    11 priority: u8,
    10 correlation_id: ShortStr<'a>,
    9 reply_to: ShortStr<'a>,
    8 expiration: ShortStr<'a>,
    7 message_id: ShortStr<'a>,
    6 timestamp: u64,
    5 kind: ShortStr<'a>,
    4 user_id: ShortStr<'a>,
    3 app_id: ShortStr<'a>,
    2 cluster_id: ShortStr<'a>,
}

impl Properties<'_> {
    /// The `delivery_mode` of a persistent message.
    pub const PERSISTENT: u8 = 2;

    /// Returns the `expiration` in milliseconds, or `None` if it is absent or not a whole number.
    #[inline(always)]
    pub fn time_to_live(&self) -> Option<u64> {
        str::from_utf8(self.expiration?.as_bytes()).ok()?.parse().ok()
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        bytes
    }

    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.delivery_mode == Some(Self::PERSISTENT)
    }
}
