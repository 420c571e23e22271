//! A queue in which no sender can keep the others waiting for long.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    hash::Hash,
};

/// The groups take turns. Each is a queue itself, and perhaps a fair one.
pub(super) struct FairQueue<Key, Group> {
    groups: HashMap<Key, Group>,
    turns: VecDeque<Key>,
}

pub(super) trait Queue: Default {
    type Item;

    fn is_empty(&self) -> bool;
    fn pop(&mut self) -> Option<Self::Item>;
    fn take_where(&mut self, is_taken: &impl Fn(&Self::Item) -> bool, taken: &mut Vec<Self::Item>);
}

impl<Key: Clone + Eq + Hash, Group: Queue> FairQueue<Key, Group> {
    /// The caller must add an item to it.
    pub(super) fn group(&mut self, key: Key) -> &mut Group {
        match self.groups.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.turns.push_back(entry.key().clone());
                entry.insert(Group::default())
            }
        }
    }
}

impl<Key, Group> Default for FairQueue<Key, Group> {
    fn default() -> Self {
        Self { groups: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<Key: Eq + Hash, Group: Queue> Queue for FairQueue<Key, Group> {
    type Item = Group::Item;

    fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    fn pop(&mut self) -> Option<Self::Item> {
        let key = self.turns.pop_front()?;
        let group = self.groups.get_mut(&key)?;
        let item = group.pop();
        if group.is_empty() {
            self.groups.remove(&key);
        } else {
            self.turns.push_back(key);
        }
        item
    }

    fn take_where(&mut self, is_taken: &impl Fn(&Self::Item) -> bool, taken: &mut Vec<Self::Item>) {
        for group in self.groups.values_mut() {
            group.take_where(is_taken, taken);
        }
        self.groups.retain(|_, group| !group.is_empty());
        self.turns.retain(|key| self.groups.contains_key(key));
    }
}

impl<Item> Queue for VecDeque<Item> {
    type Item = Item;

    fn is_empty(&self) -> bool {
        self.is_empty()
    }

    fn pop(&mut self) -> Option<Item> {
        self.pop_front()
    }

    fn take_where(&mut self, is_taken: &impl Fn(&Item) -> bool, taken: &mut Vec<Item>) {
        for item in std::mem::take(self) {
            if is_taken(&item) {
                taken.push(item);
            } else {
                self.push_back(item);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_take_turns_at_each_level() {
        let mut queue = FairQueue::<char, FairQueue<char, VecDeque<&str>>>::default();
        for item in ["ax1", "ax2", "ax3", "ay1", "bx1", "cx1", "bx2"] {
            let key = |index: usize| char::from(item.as_bytes()[index]);
            queue.group(key(0)).group(key(1)).push_back(item);
        }
        let mut taken = Vec::new();
        queue.take_where(&|item| *item == "cx1", &mut taken);
        assert_eq!(taken, ["cx1"]);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), ["ax1", "bx1", "ay1", "bx2", "ax2", "ax3"]);
    }
}
