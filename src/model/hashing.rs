//! How the core's maps hash, and so in which order they iterate.

use std::{collections::HashMap, hash::BuildHasher, sync::OnceLock};

use ahash::{AHasher, RandomState};

const FIXED_KEYS: RandomState = RandomState::with_seeds(1, 2, 3, 4);
static SECRET_KEYS: OnceLock<RandomState> = OnceLock::new();

/// A map keyed by ids. It needs no secret hash keys, so it iterates alike in every run.
pub type IdMap<Key, Value> = HashMap<Key, Value, FixedKeys>;

/// This has fixed keys, whereas those of `AHasher::default` differ from one process to the next.
#[derive(Clone, Copy, Default)]
pub struct FixedKeys;

/// Secret hash keys for maps of names, which a client could otherwise choose so that they collide.
#[derive(Clone)]
pub struct SecretKeys(RandomState);

impl BuildHasher for FixedKeys {
    type Hasher = AHasher;

    #[inline]
    fn build_hasher(&self) -> AHasher {
        FIXED_KEYS.build_hasher()
    }
}

impl SecretKeys {
    /// Makes the keys fixed, so that a simulation repeats exactly. Call it before the first catalog is made.
    #[cfg(feature = "internals")]
    pub fn fix() {
        SECRET_KEYS.get_or_init(|| FIXED_KEYS);
    }
}

impl Default for SecretKeys {
    fn default() -> Self {
        Self(SECRET_KEYS.get_or_init(RandomState::new).clone())
    }
}

impl BuildHasher for SecretKeys {
    type Hasher = AHasher;

    #[inline]
    fn build_hasher(&self) -> AHasher {
        self.0.build_hasher()
    }
}
