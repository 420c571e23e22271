//! A compact set of de-duplication keys.
//!
//! Nearly every lookup misses the cache. Unlike a `HashSet`, this has a key's place in one cache line, and can fetch
//! that ahead of time.

use std::{hash::BuildHasher, mem};

use crate::{log::prefetch, model::SecretKeys, store::DedupKey};

/// Each part grows by itself, so that no rehash stalls the shard or needs much more memory.
const PARTS: usize = 16;
const BUCKET_SIZE: usize = 5;

#[derive(Default)]
pub(super) struct KeySet {
    /// This stays empty until the first key.
    parts: Vec<Part>,
}

/// A key with a secret hash, since a client could otherwise choose keys that all fall into one bucket.
#[derive(Clone, Copy)]
pub(in crate::queue) struct HashedKey {
    pub(in crate::queue) key: DedupKey,
    hash: u64,
}

/// A key whose bucket is full is in the next one. The buckets are between half and three quarters full.
#[derive(Default)]
struct Part {
    buckets: Vec<Bucket>,
    len: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket {
    keys: [DedupKey; BUCKET_SIZE],
    len: u8,
}

impl HashedKey {
    #[inline]
    pub(super) fn new(key: DedupKey, hasher: &SecretKeys) -> Self {
        let mut padded = [0; 16];
        padded[..key.len()].copy_from_slice(&key);
        Self { key, hash: hasher.hash_one(u128::from_le_bytes(padded)) }
    }

    #[inline]
    fn part(self) -> usize {
        self.hash as usize % PARTS
    }
}

impl KeySet {
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.len).sum()
    }

    #[inline]
    pub(super) fn prefetch(&self, key: HashedKey) {
        if let Some(bucket) = self.parts.get(key.part()).and_then(|part| part.buckets.get(part.first_index(key))) {
            prefetch(bucket);
        }
    }

    #[inline]
    pub(super) fn contains(&self, key: HashedKey) -> bool {
        self.parts.get(key.part()).is_some_and(|part| part.len > 0 && part.free_place(key).is_none())
    }

    /// Returns whether the key is new. `hasher` is the one that has hashed it.
    #[inline]
    pub(super) fn insert(&mut self, key: HashedKey, hasher: &SecretKeys) -> bool {
        self.parts.resize_with(PARTS, Part::default);
        let part = &mut self.parts[key.part()];
        if part.len >= part.buckets.len() * BUCKET_SIZE * 3 / 4 {
            part.grow(hasher);
        }
        part.insert(key)
    }
}

impl Part {
    /// The order of the hashes is kept, so a rehash writes its buckets one after another.
    #[inline]
    fn first_index(&self, key: HashedKey) -> usize {
        ((u128::from(key.hash) * self.buckets.len() as u128) >> u64::BITS) as usize
    }

    /// Gives the bucket that would take the key, or `None` if the key is there. Some bucket must have room.
    #[inline]
    fn free_place(&self, key: HashedKey) -> Option<usize> {
        let mut index = self.first_index(key);
        loop {
            let keys = self.buckets[index].keys();
            if keys.contains(&key.key) {
                return None;
            }
            if keys.len() < BUCKET_SIZE {
                return Some(index);
            }
            index = if index + 1 < self.buckets.len() { index + 1 } else { 0 };
        }
    }

    #[inline]
    fn insert(&mut self, key: HashedKey) -> bool {
        let Some(index) = self.free_place(key) else { return false };
        let bucket = &mut self.buckets[index];
        bucket.keys[usize::from(bucket.len)] = key.key;
        bucket.len += 1;
        self.len += 1;
        true
    }

    #[cold]
    fn grow(&mut self, hasher: &SecretKeys) {
        let buckets = vec![Bucket::default(); self.buckets.len() * 3 / 2 + 1];
        let earlier = mem::replace(self, Self { buckets, len: 0 });
        for key in earlier.buckets.iter().flat_map(Bucket::keys) {
            self.insert(HashedKey::new(*key, hasher));
        }
    }
}

impl Bucket {
    #[inline]
    fn keys(&self) -> &[DedupKey] {
        &self.keys[..usize::from(self.len)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_exactly_the_keys_that_were_inserted_and_stays_small() {
        let (mut set, hasher) = (KeySet::default(), SecretKeys::default());
        let key = |number: u32| HashedKey::new([number.to_le_bytes(); 3].concat().try_into().unwrap(), &hasher);
        for number in 0..20_000 {
            assert!(!set.contains(key(number)) && set.insert(key(number), &hasher));
            assert!(set.contains(key(number / 2)) && !set.insert(key(number / 3), &hasher));
        }
        assert_eq!(set.len(), 20_000);
        let size: usize = set.parts.iter().map(|part| size_of_val(&part.buckets[..])).sum();
        assert!(size < 20_000 * 26, "{size}");
    }
}
