//! A queue in which no sender can keep the others waiting for long.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    hash::Hash,
};

/// Serves its subqueues in round-robin order. A subqueue may be a `FairQueue` itself.
pub(super) struct FairQueue<Key, Subqueue> {
    subqueues: HashMap<Key, Subqueue>,
    turns: VecDeque<Key>,
}

pub(super) trait Queue: Default {
    type Item;

    fn is_empty(&self) -> bool;
    fn pop(&mut self) -> Option<Self::Item>;
    fn take_where(&mut self, is_taken: &impl Fn(&Self::Item) -> bool, taken: &mut Vec<Self::Item>);
}

impl<Key: Clone + Eq + Hash, Subqueue: Queue> FairQueue<Key, Subqueue> {
    /// Returns the key's subqueue. The caller must add an item to it.
    pub(super) fn subqueue(&mut self, key: Key) -> &mut Subqueue {
        match self.subqueues.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.turns.push_back(entry.key().clone());
                entry.insert(Subqueue::default())
            }
        }
    }
}

impl<Key, Subqueue> Default for FairQueue<Key, Subqueue> {
    fn default() -> Self {
        Self { subqueues: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<Key: Eq + Hash, Subqueue: Queue> Queue for FairQueue<Key, Subqueue> {
    type Item = Subqueue::Item;

    fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    fn pop(&mut self) -> Option<Self::Item> {
        let key = self.turns.pop_front()?;
        let subqueue = self.subqueues.get_mut(&key)?;
        let item = subqueue.pop();
        if subqueue.is_empty() {
            self.subqueues.remove(&key);
        } else {
            self.turns.push_back(key);
        }
        item
    }

    fn take_where(&mut self, is_taken: &impl Fn(&Self::Item) -> bool, taken: &mut Vec<Self::Item>) {
        for subqueue in self.subqueues.values_mut() {
            subqueue.take_where(is_taken, taken);
        }
        self.subqueues.retain(|_, subqueue| !subqueue.is_empty());
        self.turns.retain(|key| self.subqueues.contains_key(key));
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
    fn subqueues_take_turns_at_each_level() {
        let mut queue = FairQueue::<char, FairQueue<char, VecDeque<&str>>>::default();
        for item in ["ax1", "ax2", "ax3", "ay1", "bx1", "cx1", "bx2"] {
            let key = |index: usize| char::from(item.as_bytes()[index]);
            queue.subqueue(key(0)).subqueue(key(1)).push_back(item);
        }
        let mut taken = Vec::new();
        queue.take_where(&|item| *item == "cx1", &mut taken);
        assert_eq!(taken, ["cx1"]);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), ["ax1", "bx1", "ay1", "bx2", "ax2", "ax3"]);
    }
}
