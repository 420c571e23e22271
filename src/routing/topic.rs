//! Topic matching: a trie over dot-separated words, where `*` is one word and `#` is any number.

use std::{hash::Hash, ptr, sync::Arc};

use smallvec::SmallVec;

use super::Targets;
use crate::{
    amqp::ShortStr,
    model::{IdMap, SharedMap},
};

#[derive(Clone)]
pub struct TopicTrie<Target> {
    root: Node<Target>,
}

#[derive(Clone)]
struct Node<Target> {
    targets: Targets<Target>,
    words: SharedMap<Word, Arc<Node<Target>>, 4>,
    star: Option<Arc<Node<Target>>>,
    hash: Option<Arc<Node<Target>>>,
}

/// A short word is kept inline, which saves a cache miss at each level.
type Word = SmallVec<[u8; 16]>;
pub(super) type Words<'a> = SmallVec<[&'a [u8]; 8]>;

/// The empty key has no words, while `.` has two empty ones.
#[inline(always)]
pub(super) fn split(key: ShortStr<'_>) -> Words<'_> {
    let (key, mut words, mut start) = (key.as_bytes(), Words::new(), 0);
    if !key.is_empty() {
        for dot in memchr::memchr_iter(b'.', key) {
            words.push(&key[start..dot]);
            start = dot + 1;
        }
        words.push(&key[start..]);
    }
    words
}

impl<Target> Default for TopicTrie<Target> {
    fn default() -> Self {
        Self { root: Node::default() }
    }
}

impl<Target> Default for Node<Target> {
    fn default() -> Self {
        Self { targets: Targets::default(), words: SharedMap::default(), star: None, hash: None }
    }
}

impl<Target: Clone + Eq + Hash> TopicTrie<Target> {
    pub fn bind(&mut self, pattern: ShortStr<'_>, target: &Target) {
        let mut node = &mut self.root;
        for word in split(pattern) {
            node = Arc::make_mut(match word {
                b"*" => node.star.get_or_insert_default(),
                b"#" => node.hash.get_or_insert_default(),
                _ => node.words.get_or_default(&word.into()),
            });
        }
        node.targets.add(target);
    }

    pub fn unbind(&mut self, pattern: ShortStr<'_>, target: &Target) {
        self.root.remove(&split(pattern), target);
    }

    /// Calls `matched` once for each pattern that matches `key`.
    ///
    /// No node is visited twice at one position in the key, so the work is at most nodes times words.
    #[inline]
    pub fn route<'a>(&'a self, key: ShortStr<'_>, matched: &mut impl FnMut(&'a Targets<Target>)) {
        self.root.walk(&split(key), false, &mut IdMap::default(), matched);
    }
}

impl<Target: Clone + Eq + Hash> Node<Target> {
    /// Returns whether this node is still needed.
    fn remove(&mut self, pattern: &[&[u8]], target: &Target) -> bool {
        match pattern {
            [] => {
                self.targets.remove(target);
            }
            [b"*", rest @ ..] => Self::remove_below(&mut self.star, rest, target),
            [b"#", rest @ ..] => Self::remove_below(&mut self.hash, rest, target),
            [word, rest @ ..] => self.words.update(*word, |child| Arc::make_mut(child).remove(rest, target)),
        }
        !self.targets.is_empty() || self.has_children()
    }

    fn remove_below(wildcard: &mut Option<Arc<Self>>, pattern: &[&[u8]], target: &Target) {
        let Some(child) = wildcard else { return };
        let is_needed = Arc::make_mut(child).remove(pattern, target);
        if !is_needed {
            *wildcard = None;
        }
    }

    fn has_children(&self) -> bool {
        !self.words.is_empty() || self.star.is_some() || self.hash.is_some()
    }

    fn walk<'a>(
        mut self: &'a Self,
        mut words: &[&[u8]],
        below_hash: bool,
        entered: &mut IdMap<*const Self, ()>,
        matched: &mut impl FnMut(&'a Targets<Target>),
    ) {
        loop {
            // A `#` below another can be reached at many positions. The earliest comes first and covers the
            // rest, and skipping those is what keeps `#.a.#.a.#` from taking exponential time.
            if let Some(hash) = &self.hash
                && (!below_hash || entered.insert(ptr::from_ref(hash), ()).is_none())
            {
                let fewest = if hash.has_children() { 0 } else { words.len() };
                for skipped in fewest..=words.len() {
                    hash.walk(&words[skipped..], true, entered, matched);
                }
            }
            let [word, rest @ ..] = words else {
                if !self.targets.is_empty() {
                    matched(&self.targets);
                }
                return;
            };
            // Most nodes have one way on, which needs no recursion.
            self = match (self.words.get(*word), &self.star) {
                (None, None) => return,
                (Some(child), None) | (None, Some(child)) => child,
                (Some(child), Some(star)) => {
                    child.walk(rest, below_hash, entered, matched);
                    star
                }
            };
            words = rest;
        }
    }
}
