//! A compact set of de-duplication keys.

use std::collections::HashSet;

use crate::{model::SecretKeys, store::DedupKey};

/// Each part grows by itself, so that no rehash stalls the shard or needs much more memory.
const PARTS: usize = 16;

#[derive(Default)]
pub(super) struct KeySet {
    /// This stays empty until the first key.
    parts: Vec<HashSet<DedupKey, SecretKeys>>,
}

impl KeySet {
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(HashSet::len).sum()
    }

    #[inline]
    pub(super) fn contains(&self, key: &DedupKey) -> bool {
        self.parts.get(part_of(key)).is_some_and(|part| part.contains(key))
    }

    /// Returns whether the key is new.
    #[inline]
    pub(super) fn insert(&mut self, key: DedupKey) -> bool {
        self.parts.resize_with(PARTS, HashSet::default);
        self.parts[part_of(&key)].insert(key)
    }
}

#[inline]
fn part_of(key: &DedupKey) -> usize {
    usize::from(key[0]) % PARTS
}
