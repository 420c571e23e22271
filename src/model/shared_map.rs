//! The map that catalog snapshots are made of.

use std::{borrow::Borrow, hash::Hash, slice, sync::Arc};

use either::Either;

use super::SecretKeys;

type Tree<Key, Value> = imbl::GenericHashMap<Key, Value, SecretKeys, imbl::shared_ptr::DefaultSharedPtr>;

/// A map whose clones share their structure: a clone costs O(1), and a change to it O(log n).
///
/// Up to `FEW` entries it is a plain slice, because a tree's smallest node is hundreds of bytes. Most maps in a catalog
/// hold one entry. That is kept inline, which saves routing a cache miss.
#[derive(Clone)]
pub struct SharedMap<Key, Value, const FEW: usize = 8>(Entries<Key, Value>);

#[derive(Clone)]
enum Entries<Key, Value> {
    One((Key, Value)),
    Few(Arc<[(Key, Value)]>),
    Many(Arc<Tree<Key, Value>>),
}

impl<Key, Value, const FEW: usize> Default for SharedMap<Key, Value, FEW> {
    fn default() -> Self {
        Self(Entries::Few(Arc::default()))
    }
}

impl<Key: Clone + Eq + Hash, Value: Clone, const FEW: usize> SharedMap<Key, Value, FEW> {
    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::One(_) => 1,
            Entries::Few(entries) => entries.len(),
            Entries::Many(tree) => tree.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn get<Query: Eq + Hash + ?Sized>(&self, key: &Query) -> Option<&Value>
    where
        Key: Borrow<Query>,
    {
        match &self.0 {
            Entries::One((own, value)) => (own.borrow() == key).then_some(value),
            Entries::Few(entries) => entries.iter().find(|entry| entry.0.borrow() == key).map(|entry| &entry.1),
            Entries::Many(tree) => tree.get(key),
        }
    }

    pub fn get_mut<Query: Eq + Hash + ?Sized>(&mut self, key: &Query) -> Option<&mut Value>
    where
        Key: Borrow<Query>,
    {
        match &mut self.0 {
            Entries::One((own, value)) => ((*own).borrow() == key).then_some(value),
            Entries::Few(entries) => {
                let index = entries.iter().position(|entry| entry.0.borrow() == key)?;
                Some(&mut Arc::make_mut(entries)[index].1)
            }
            Entries::Many(tree) => Arc::make_mut(tree).get_mut(key),
        }
    }

    pub fn insert(&mut self, key: Key, value: Value) {
        if let Entries::Many(tree) = &mut self.0 {
            Arc::make_mut(tree).insert(key, value);
        } else {
            let mut entries = self.entries_without(&key);
            entries.push((key, value));
            *self = Self::with_entries(entries);
        }
    }

    pub fn get_or_default(&mut self, key: &Key) -> &mut Value
    where
        Value: Default,
    {
        if self.get(key).is_none() {
            self.insert(key.clone(), Value::default());
        }
        self.get_mut(key).expect("it is there now")
    }

    pub fn remove<Query: Eq + Hash + ?Sized>(&mut self, key: &Query) -> Option<Value>
    where
        Key: Borrow<Query>,
    {
        let value = self.get(key)?.clone();
        if let Entries::Many(tree) = &mut self.0 {
            Arc::make_mut(tree).remove(key);
        } else {
            *self = Self::with_entries(self.entries_without(key));
        }
        Some(value)
    }

    /// Changes the value of `key`, if there is one, and removes it unless `keep` returns true.
    pub fn update<Query: Eq + Hash + ?Sized>(&mut self, key: &Query, keep: impl FnOnce(&mut Value) -> bool)
    where
        Key: Borrow<Query>,
    {
        if self.get_mut(key).is_some_and(|value| !keep(value)) {
            self.remove(key);
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Value)> {
        let entries = match &self.0 {
            Entries::One(entry) => slice::from_ref(entry),
            Entries::Few(entries) => entries,
            Entries::Many(tree) => return Either::Right(tree.iter()),
        };
        Either::Left(entries.iter().map(|(key, value)| (key, value)))
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.iter().map(|(_, value)| value)
    }

    #[inline]
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.iter().map(|(key, _)| key)
    }

    fn entries_without<Query: Eq + ?Sized>(&self, key: &Query) -> Vec<(Key, Value)>
    where
        Key: Borrow<Query>,
    {
        let others = self.iter().filter(|(own, _)| (*own).borrow() != key);
        others.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    fn with_entries(entries: Vec<(Key, Value)>) -> Self {
        Self(match <[_; 1]>::try_from(entries) {
            Ok([entry]) => Entries::One(entry),
            Err(entries) if entries.len() <= FEW => Entries::Few(entries.into()),
            Err(entries) => Entries::Many(Arc::new(entries.into_iter().collect())),
        })
    }
}
