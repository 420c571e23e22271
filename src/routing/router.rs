//! One exchange's bindings, arranged for its kind of matching.

use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::{Routing, Targets, TopicTrie, hash_source::HashSource, headers::HeadersPattern, weighted::Weighted};
use crate::{
    amqp::{Exception, ReplyCode, ShortStr, Table},
    model::{Name, SharedMap},
};

/// Stored by position: add new kinds at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
    LocalRandom,
}

#[derive(Clone)]
pub enum Router<Target> {
    Direct(SharedMap<Name, Targets<Target>>),
    Fanout(Targets<Target>),
    Topic(TopicTrie<Target>),
    Headers(SharedMap<HeadersPattern, Targets<Target>, 128>),
    ConsistentHash(HashSource, Weighted<Target>),
    Random(Weighted<Target>),
}

impl ExchangeKind {
    pub const ALL: [Self; 6] =
        [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::ConsistentHash, Self::LocalRandom];

    pub fn named(name: ShortStr<'_>) -> Result<Self, Exception> {
        let kind = Self::ALL.into_iter().find(|kind| name == kind.name());
        kind.ok_or_else(|| ReplyCode::PreconditionFailed.because(format_args!("unknown exchange type '{name}'")))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
            Self::LocalRandom => "x-local-random",
        }
    }
}

impl<Target: Clone + Eq + Hash> Router<Target> {
    pub fn new(kind: ExchangeKind, arguments: Table<'_>) -> Result<Self, Exception> {
        Ok(match kind {
            ExchangeKind::Direct => Self::Direct(SharedMap::default()),
            ExchangeKind::Fanout => Self::Fanout(Targets::default()),
            ExchangeKind::Topic => Self::Topic(TopicTrie::default()),
            ExchangeKind::Headers => Self::Headers(SharedMap::default()),
            ExchangeKind::ConsistentHash => Self::ConsistentHash(HashSource::new(arguments)?, Weighted::default()),
            ExchangeKind::LocalRandom => Self::Random(Weighted::default()),
        })
    }

    /// `name` is the target's, which unlike the target itself is the same after a restart.
    pub fn bind(&mut self, key: &Name, arguments: Table<'_>, name: &Name, target: &Target) -> Result<(), Exception> {
        match self {
            Self::Direct(keys) => keys.get_or_default(key).add(target),
            Self::Fanout(targets) => targets.add(target),
            Self::Topic(trie) => trie.bind(key.as_short(), target),
            Self::Headers(patterns) => patterns.get_or_default(&HeadersPattern::new(arguments)?).add(target),
            Self::ConsistentHash(_, targets) => targets.add(name, weight(key)?, target),
            Self::Random(targets) if key.as_bytes().is_empty() => targets.add(name, 1, target),
            Self::Random(_) => {
                return Err(ReplyCode::PreconditionFailed.because("an x-local-random exchange takes no binding key"));
            }
        }
        Ok(())
    }

    /// Undoes one `bind` with the same arguments.
    pub fn unbind(&mut self, key: &Name, arguments: Table<'_>, name: &Name, target: &Target) {
        match self {
            Self::Direct(keys) => keys.update(key, |targets| targets.remove(target)),
            Self::Fanout(targets) => drop(targets.remove(target)),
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

    /// Calls `matched` for each group of bindings that matches. A target may be in several groups.
    #[inline]
    pub fn route<'a>(&'a self, message: &Routing<'_>, matched: &mut impl FnMut(&'a Targets<Target>)) {
        match self {
            Self::Direct(keys) => {
                message.for_each_key(|key| keys.get(key.as_bytes()).into_iter().for_each(&mut *matched))
            }
            Self::Fanout(targets) => matched(targets),
            Self::Topic(trie) => message.for_each_key(|key| trie.route(key, matched)),
            Self::Headers(patterns) => {
                let matching = patterns.iter().filter(|(pattern, _)| pattern.matches(message.headers));
                matching.for_each(|(_, targets)| matched(targets));
            }
            Self::ConsistentHash(source, targets) => targets.pick(&source.key(message)).into_iter().for_each(matched),
            Self::Random(targets) => targets.pick(&message.serial.to_le_bytes()).into_iter().for_each(matched),
        }
    }
}

fn weight(key: &Name) -> Result<u32, Exception> {
    key.to_string().parse().ok().filter(|weight| *weight > 0).ok_or_else(|| {
        ReplyCode::PreconditionFailed
            .because(format_args!("the binding key must be an integer weight greater than 0, got '{key}'"))
    })
}
