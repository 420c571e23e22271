//! What routing looks at in a message.

use std::sync::LazyLock;

use memchr::memmem::Finder;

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
    /// If this is false, there is no `CC` or `BCC` header. The search is much quicker than a pass over the headers.
    #[inline]
    pub fn may_be_in(headers: Table<'_>) -> bool {
        static LETTERS: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b"CC"));
        LETTERS.find(headers.as_bytes()).is_some()
    }

    pub fn of(headers: Table<'a>) -> Result<Self, Error> {
        let mut copies = Self::default();
        for (name, value) in headers.iter().filter(|(name, _)| *name == "CC" || *name == "BCC") {
            let Value::Array(keys) = value else {
                let refusal = format_args!("invalid message: the {name} header must be an array of routing keys");
                return Err(ErrorKind::PreconditionFailed.because(refusal));
            };
            copies.has_blind |= name == "BCC";
            copies.keys.extend(keys.iter().filter_map(|key| ShortStr::new(key.as_text()?)));
        }
        Ok(copies)
    }
}
