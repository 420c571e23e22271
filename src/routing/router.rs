//! One exchange's bindings, arranged for its kind of matching.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    ptr,
};

use serde::{Deserialize, Serialize};

use super::{Routing, Targets, TopicTrie, hash_source::HashSource, headers::HeadersPattern, weighted::Weighted};
use crate::{
    amqp::{ShortStr, Table, Value},
    model::{Error, ErrorKind, Name, SharedMap},
};

/// Larger headers get an index. Searching them for each name that a binding wants could take seconds.
const SEARCHED_SIZE_MAX: usize = 1 << 10;

pub const DELAYED_TYPE: &str = "x-delayed-type";

type Patterns<Target> = SharedMap<HeadersPattern, Targets<Target>, 128>;

/// Variants are stored by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
    LocalRandom,
    /// It holds the messages that have an `x-delay`, and matches as another kind does.
    Delayed,
}

#[derive(Clone)]
pub enum Router<Target> {
    Direct(SharedMap<Name, Targets<Target>>),
    Fanout(Targets<Target>),
    Topic(TopicTrie<Target>),
    Headers(Patterns<Target>),
    ConsistentHash(HashSource, Weighted<Target>),
    Random(Weighted<Target>),
}

impl ExchangeKind {
    pub const ALL: [Self; 7] = [
        Self::Direct,
        Self::Fanout,
        Self::Topic,
        Self::Headers,
        Self::ConsistentHash,
        Self::LocalRandom,
        Self::Delayed,
    ];

    pub fn named(name: ShortStr<'_>) -> Result<Self, Error> {
        let kind = Self::ALL.into_iter().find(|kind| name == kind.name());
        kind.ok_or_else(|| ErrorKind::PreconditionFailed.because(format_args!("unknown exchange type '{name}'")))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
            Self::LocalRandom => "x-local-random",
            Self::Delayed => "x-delayed-message",
        }
    }

    /// Gives the kind of matching that an exchange of this kind has with these arguments.
    pub fn matching(self, arguments: Table<'_>) -> Result<Self, Error> {
        if self != Self::Delayed {
            return Ok(self);
        }
        let value = arguments.get(DELAYED_TYPE);
        let others = Self::ALL.into_iter().filter(|kind| *kind != Self::Delayed);
        others.clone().find(|kind| value == Some(Value::text(kind.name()))).ok_or_else(|| {
            let expected = others.map(Self::name).collect::<Vec<_>>().join(", ");
            let got = value.map_or("none".into(), |value| format!("'{value}'"));
            ErrorKind::PreconditionFailed.because(format_args!(
                "invalid arg '{DELAYED_TYPE}' for an {} exchange: expected one of {expected}, got {got}",
                self.name()
            ))
        })
    }
}

impl<Target: Clone + Eq + Hash> Router<Target> {
    pub fn new(kind: ExchangeKind, arguments: Table<'_>) -> Result<Self, Error> {
        Ok(match kind {
            ExchangeKind::Direct => Self::Direct(SharedMap::default()),
            ExchangeKind::Fanout => Self::Fanout(Targets::default()),
            ExchangeKind::Topic => Self::Topic(TopicTrie::default()),
            ExchangeKind::Headers => Self::Headers(SharedMap::default()),
            ExchangeKind::ConsistentHash => Self::ConsistentHash(HashSource::new(arguments)?, Weighted::default()),
            ExchangeKind::LocalRandom => Self::Random(Weighted::default()),
            ExchangeKind::Delayed => Self::new(kind.matching(arguments)?, arguments)?,
        })
    }

    /// `name` is the target's name. Unlike the target itself, it stays the same across a restart.
    pub fn bind(&mut self, key: &Name, arguments: Table<'_>, name: &Name, target: &Target) -> Result<(), Error> {
        match self {
            Self::Direct(keys) => keys.get_or_default(key).add(target),
            Self::Fanout(targets) => targets.add(target),
            Self::Topic(trie) => trie.bind(key.as_short(), target),
            Self::Headers(patterns) => patterns.get_or_default(&HeadersPattern::new(arguments)?).add(target),
            Self::ConsistentHash(_, targets) => targets.add(name, weight(key)?, target),
            Self::Random(targets) if key.as_bytes().is_empty() => targets.add(name, 1, target),
            Self::Random(_) => {
                return Err(ErrorKind::PreconditionFailed.because("an x-local-random exchange takes no binding key"));
            }
        }
        Ok(())
    }

    /// Undoes one `bind` with the same arguments.
    pub fn unbind(&mut self, key: &Name, arguments: Table<'_>, name: &Name, target: &Target) {
        match self {
            Self::Direct(keys) => keys.update(key, |targets| targets.remove(target)),
            Self::Fanout(targets) => {
                targets.remove(target);
            }
            Self::Topic(trie) => trie.unbind(key.as_short(), target),
            Self::ConsistentHash(_, targets) => targets.remove(name, weight(key).unwrap_or(0), target),
            Self::Random(targets) => targets.remove(name, 1, target),
            Self::Headers(patterns) => {
                if let Ok(pattern) = HeadersPattern::new(arguments) {
                    patterns.update(&pattern, |targets| targets.remove(target));
                }
            }
        }
    }

    /// Whether a message's routing keys alone decide what it matches.
    #[inline]
    pub fn reads_only_keys(&self) -> bool {
        matches!(self, Self::Direct(_) | Self::Fanout(_) | Self::Topic(_))
    }

    /// Calls `matched` for each group of bindings that matches. A target may be in several groups.
    #[inline]
    pub fn route<'a>(&'a self, message: &Routing<'_>, matched: &mut impl FnMut(&'a Targets<Target>)) {
        match self {
            Self::Direct(_) | Self::Topic(_) if !message.copies.is_empty() => {
                for targets in self.matches_of_all_keys(message) {
                    matched(targets);
                }
            }
            Self::Direct(keys) => {
                if let Some(targets) = keys.get(message.key.as_bytes()) {
                    matched(targets);
                }
            }
            Self::Fanout(targets) => matched(targets),
            Self::Topic(trie) => trie.route(message.key, matched),
            Self::Headers(patterns) if message.headers.size() > SEARCHED_SIZE_MAX => {
                for targets in matches_by_index(patterns, message.headers) {
                    matched(targets);
                }
            }
            Self::Headers(patterns) => {
                let matching = patterns.iter().filter(|(pattern, _)| pattern.matches(|name| message.headers.get(name)));
                // Internal iteration picks the map's representation once, not once for each pattern.
                matching.for_each(|(_, targets)| matched(targets));
            }
            Self::ConsistentHash(source, candidates) => {
                if let Some(targets) = candidates.pick(&source.key(message)) {
                    matched(targets);
                }
            }
            Self::Random(candidates) => {
                if let Some(targets) = candidates.pick(&message.serial.to_le_bytes()) {
                    matched(targets);
                }
            }
        }
    }

    /// Returns each group only once, or a message with thousands of `CC` keys would list every queue for each of them.
    #[cold]
    fn matches_of_all_keys(&self, message: &Routing<'_>) -> Vec<&Targets<Target>> {
        let (mut groups, mut seen) = (Vec::new(), HashSet::new());
        message.for_each_key(|key| {
            self.route(&Routing { key, copies: &[], ..*message }, &mut |targets| {
                if seen.insert(ptr::from_ref(targets)) {
                    groups.push(targets);
                }
            });
        });
        groups
    }
}

#[cold]
fn matches_by_index<'a, Target: Clone>(patterns: &'a Patterns<Target>, headers: Table<'_>) -> Vec<&'a Targets<Target>> {
    let mut index = HashMap::new();
    for (name, value) in headers.iter() {
        index.entry(name.as_bytes()).or_insert(value);
    }
    let matching = patterns.iter().filter(|(pattern, _)| pattern.matches(|name| index.get(name).copied()));
    matching.map(|(_, targets)| targets).collect()
}

fn weight(key: &Name) -> Result<u32, Error> {
    key.to_string().parse().ok().filter(|weight| *weight > 0).ok_or_else(|| {
        ErrorKind::PreconditionFailed
            .because(format_args!("the binding key must be an integer weight greater than 0, got '{key}'"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::TableBuf;

    /// Binds each key and table to a target that is its index. Gives the targets, as often as they match.
    fn route(kind: ExchangeKind, bindings: &[(&str, TableBuf)], copies: &[&str], headers: &TableBuf) -> Vec<usize> {
        let mut router = Router::new(kind, Table::default()).unwrap();
        for (target, (key, arguments)) in bindings.iter().enumerate() {
            router.bind(&(*key).into(), arguments.as_table(), &Name::default(), &target).unwrap();
        }
        let copies: Vec<_> = copies.iter().map(|key| ShortStr::truncated(key)).collect();
        let (key, mut reached) = (ShortStr::truncated("a"), Vec::new());
        let message = Routing { key, copies: &copies, headers: headers.as_table(), properties: &[], serial: 0 };
        router.route(&message, &mut |targets| reached.extend(targets.iter()));
        reached.sort_unstable();
        reached
    }

    #[test]
    fn binding_matches_once_however_many_keys_of_a_message_fit_it() {
        let (bindings, none) = (["a", "b", "c", "#"].map(|key| (key, TableBuf::default())), TableBuf::default());
        assert_eq!(route(ExchangeKind::Direct, &bindings, &["b", "a", "b", "z"], &none), [0, 1]);
        assert_eq!(route(ExchangeKind::Topic, &bindings, &["b", "a", "b", "z"], &none), [0, 1, 3]);
    }

    #[test]
    fn large_headers_match_as_small_ones_do() {
        let table = |entries: &[(&'static str, &str)]| {
            entries.iter().fold(TableBuf::default(), |table, (name, text)| table.with(name, Value::text(text)))
        };
        let bindings =
            [&[("h", "first")][..], &[("h", "second")], &[("x-match", "any"), ("h", "no"), ("i", "1")], &[("j", "1")]];
        for filler in [0, SEARCHED_SIZE_MAX].map(|size| "f".repeat(size)) {
            let headers = table(&[("h", "first"), ("filler", &filler), ("h", "second"), ("i", "1")]);
            assert_eq!(route(ExchangeKind::Headers, &bindings.map(|it| ("", table(it))), &[], &headers), [0, 2]);
        }
    }
}
