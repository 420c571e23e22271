//! An owned short string.

use std::{
    borrow::Borrow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::amqp::ShortStr;

/// A name, routing key or tag: at most 255 bytes, and cheap to clone.
#[derive(Clone, Default, Eq, PartialOrd, Ord, Serialize)]
pub struct Name(Arc<[u8]>);

impl Name {
    #[inline]
    pub fn as_short(&self) -> ShortStr<'_> {
        ShortStr::new(&self.0).unwrap_or_default()
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl PartialEq for Name {
    /// Each publish looks up its vhost by a clone of the catalog's own key, which needs no comparison of bytes.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for Name {
    #[inline]
    fn hash<State: Hasher>(&self, state: &mut State) {
        self.0.hash(state);
    }
}

impl From<ShortStr<'_>> for Name {
    fn from(text: ShortStr<'_>) -> Self {
        Self(text.as_bytes().into())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        ShortStr::truncated(text).into()
    }
}

impl Borrow<[u8]> for Name {
    #[inline]
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<Source: Deserializer<'de>>(source: Source) -> Result<Self, Source::Error> {
        let bytes = Vec::deserialize(source)?;
        ShortStr::new(&bytes).map(Self::from).ok_or_else(|| Error::custom("a name is longer than 255 bytes"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.as_short(), formatter)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.as_short(), formatter)
    }
}
