//! One exchange's bindings, arranged for its kind of matching.

use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::{Targets, TopicTrie, headers::HeadersPattern};
use crate::{
    amqp::{Exception, ShortStr, Table},
    model::{Name, SharedMap},
};

/// Stored by position: add new kinds at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
}

#[derive(Clone)]
pub enum Router<Target> {
    Direct(SharedMap<Name, Targets<Target>>),
    Fanout(Targets<Target>),
    Topic(TopicTrie<Target>),
    Headers(SharedMap<HeadersPattern, Targets<Target>, 128>),
}

impl ExchangeKind {
    const ALL: [Self; 4] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers];

    pub fn named(name: ShortStr<'_>) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| name == kind.name())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }
}

impl<Target: Clone + Eq + Hash> Router<Target> {
    pub fn new(kind: ExchangeKind) -> Self {
        match kind {
            ExchangeKind::Direct => Self::Direct(SharedMap::default()),
            ExchangeKind::Fanout => Self::Fanout(Targets::default()),
            ExchangeKind::Topic => Self::Topic(TopicTrie::default()),
            ExchangeKind::Headers => Self::Headers(SharedMap::default()),
        }
    }

    pub fn bind(&mut self, key: &Name, arguments: Table<'_>, target: &Target) -> Result<(), Exception> {
        match self {
            Self::Direct(keys) => keys.get_or_default(key).add(target),
            Self::Fanout(targets) => targets.add(target),
            Self::Topic(trie) => trie.bind(key.as_short(), target),
            Self::Headers(patterns) => patterns.get_or_default(&HeadersPattern::new(arguments)?).add(target),
        }
        Ok(())
    }

    /// Undoes one `bind` with the same arguments.
    pub fn unbind(&mut self, key: &Name, arguments: Table<'_>, target: &Target) {
        match self {
            Self::Direct(keys) => keys.update(key, |targets| targets.remove(target)),
            Self::Fanout(targets) => drop(targets.remove(target)),
            Self::Topic(trie) => trie.unbind(key.as_short(), target),
            Self::Headers(patterns) => {
                if let Ok(pattern) = HeadersPattern::new(arguments) {
                    patterns.update(&pattern, |targets| targets.remove(target));
                }
            }
        }
    }

    /// Calls `matched` for each group of bindings that matches. A target may be in several groups.
    #[inline]
    pub fn route<'a>(&'a self, key: ShortStr<'_>, headers: Table<'_>, matched: &mut impl FnMut(&'a Targets<Target>)) {
        match self {
            Self::Direct(keys) => keys.get(key.as_bytes()).into_iter().for_each(matched),
            Self::Fanout(targets) => matched(targets),
            Self::Topic(trie) => trie.route(key, matched),
            Self::Headers(patterns) => {
                patterns
                    .iter()
                    .filter(|(pattern, _)| pattern.matches(headers))
                    .for_each(|(_, targets)| matched(targets));
            }
        }
    }
}
