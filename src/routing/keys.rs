//! What routing looks at in a message.

use crate::{
    amqp::{ShortStr, Table, Value},
    model::{Error, ErrorKind},
};

#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub key: ShortStr<'a>,
    /// These are the extra routing keys from [`Copies`].
    pub copies: &'a [ShortStr<'a>],
    pub headers: Table<'a>,
    /// The properties stay encoded, because few exchanges look at them.
    pub properties: &'a [u8],
    /// This differs from message to message, and seeds the exchanges that pick at random.
    pub serial: u64,
}

/// The routing keys in the `CC` and `BCC` headers.
#[derive(Default)]
pub struct Copies<'a> {
    pub keys: Vec<ShortStr<'a>>,
    pub has_blind: bool,
}

impl<'a> Routing<'a> {
    #[inline(always)]
    pub fn for_each_key(&self, mut visit: impl FnMut(ShortStr<'a>)) {
        visit(self.key);
        for &key in self.copies {
            visit(key);
        }
    }
}

impl<'a> Copies<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && !self.has_blind
    }

    pub fn of(headers: Table<'a>) -> Result<Self, Error> {
        let mut copies = Self::default();
        for (name, value) in headers.iter() {
            copies.add(name, value)?;
        }
        Ok(copies)
    }

    /// Takes the keys of a `CC` or `BCC` header, and ignores any other header.
    #[inline]
    pub fn add(&mut self, name: ShortStr<'_>, value: Value<'a>) -> Result<(), Error> {
        if name != "CC" && name != "BCC" {
            return Ok(());
        }
        let Value::Array(keys) = value else {
            let refusal = format_args!("invalid message: the {name} header must be an array of routing keys");
            return Err(ErrorKind::PreconditionFailed.because(refusal));
        };
        self.has_blind |= name == "BCC";
        self.keys.extend(keys.iter().filter_map(|key| ShortStr::new(key.as_text()?)));
        Ok(())
    }
}
