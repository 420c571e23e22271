//! The de-duplication keys that a queue has taken. Every replica builds them from the log [`LogId::KEYS`].
//!
//! Each message of that log is a list of keys, and its time is the end of their **generation**. A generation takes keys
//! for one window, and is dropped whole one window after its end. So a key lasts between one window and two.

use std::{
    collections::{HashSet, VecDeque},
    mem,
    ops::Range,
    time::Duration,
};

use smallvec::SmallVec;

use super::key_set::{HashedKey, KeySet};
use crate::{
    log::{EntryView, Log},
    model::{Body, Envelope, Flags, Message, MessageParts, SecretKeys, ShortStr, Timestamp},
    store::{DedupKey, LogId, Store},
};

/// The memory for this many keys is fetched at once, so that their cache misses overlap.
const PREFETCHED_KEYS: usize = 32;

/// The keys of stored messages are apart from the others, because a restart must forget a key with its message.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::queue) enum KeyKind {
    Transient,
    Stored,
}

/// The arrays are indexed by [`KeyKind`].
#[derive(Default)]
pub(in crate::queue) struct Keys {
    generations: VecDeque<Generation>,
    hasher: SecretKeys,
    /// These keys are taken, and their lists are not applied yet. A leader that is deposed forgets them.
    pending: [HashSet<DedupKey, SecretKeys>; 2],
    /// These of the pending keys are in no list yet.
    unlisted: [Vec<DedupKey>; 2],
    /// This many lists of pending keys are not applied yet.
    lists_pending: [usize; 2],
    /// This is the end of the generation that got the last list.
    last_end: Option<GenerationEnd>,
    /// The queue has decided to settle the lists before this position.
    expired_end: u64,
}

struct Generation {
    end: GenerationEnd,
    /// Its lists are before this position.
    lists_end: u64,
    keys: [KeySet; 2],
}

#[derive(Clone, Copy)]
struct GenerationEnd {
    /// This is the wall clock's time, which the lists have.
    stored: Timestamp,
    /// This is the process's time, so that setting the wall clock forgets no key.
    own: Timestamp,
}

impl KeyKind {
    pub(in crate::queue) fn of(is_stored: bool) -> Self {
        if is_stored { Self::Stored } else { Self::Transient }
    }
}

impl Keys {
    pub(in crate::queue) fn len(&self) -> usize {
        self.generations.iter().map(Generation::len).sum::<usize>() + self.pending()
    }

    pub(super) fn pending(&self) -> usize {
        self.pending.iter().map(HashSet::len).sum()
    }

    /// Prepares a lookup, and has the processor fetch the memory for it.
    #[inline]
    pub(super) fn hash(&self, key: DedupKey) -> HashedKey {
        let key = HashedKey::new(key, &self.hasher);
        for keys in self.generations.iter().flat_map(|generation| &generation.keys) {
            keys.prefetch(key);
        }
        key
    }

    /// The generations that have ended by `cutoff` do not count.
    #[inline]
    pub(super) fn contains(&self, key: HashedKey, kind: KeyKind, cutoff: Timestamp) -> bool {
        let mut current = self.generations.iter().filter(|generation| generation.end.own > cutoff);
        self.pending[kind as usize].contains(&key.key) || current.any(|it| it.keys[kind as usize].contains(key))
    }

    #[inline]
    pub(in crate::queue) fn add(&mut self, key: DedupKey, kind: KeyKind) {
        self.pending[kind as usize].insert(key);
        self.unlisted[kind as usize].push(key);
    }

    /// Gives a list of the keys of this kind that have been added since the last one, and the time to enqueue it with.
    pub(super) fn take_list(
        &mut self,
        kind: KeyKind,
        window: Duration,
        now: Timestamp,
        store: &Store,
    ) -> Option<(Message, Timestamp)> {
        if self.unlisted[kind as usize].is_empty() {
            return None;
        }
        let list = list_of(&mem::take(&mut self.unlisted[kind as usize]), kind);
        let end = match self.last_end {
            // After the wall clock has been set forward, the stored end would make a restart forget these keys.
            Some(end) if now < end.own && now.shifted(store.clock_offset) < end.stored => end,
            _ => GenerationEnd { stored: (now + window).shifted(store.clock_offset), own: now + window },
        };
        self.last_end = Some(end);
        self.lists_pending[kind as usize] += 1;
        Some((list, end.stored))
    }

    /// Gives a list of those stored `keys` that no generation has.
    pub(in crate::queue) fn list_unknown(&self, mut keys: Vec<DedupKey>) -> Option<Message> {
        keys.retain(|key| !self.contains(self.hash(*key), KeyKind::Stored, Timestamp::default()));
        (!keys.is_empty()).then(|| list_of(&keys, KeyKind::Stored))
    }

    /// Takes a list that is new to the log.
    pub(in crate::queue) fn apply(&mut self, position: u64, list: EntryView<'_>, store: &mut Store) {
        let stored = list.enqueued_at;
        if self.generations.back().is_none_or(|last| last.end.stored != stored) {
            let own = stored.shifted(store.clock_offset.saturating_neg());
            let end = self.last_end.filter(|end| end.stored == stored).unwrap_or(GenerationEnd { stored, own });
            self.generations.push_back(Generation { end, lists_end: 0, keys: Default::default() });
        }
        let generation = self.generations.back_mut().expect("there is a generation now");
        generation.lists_end = position + 1;
        let kind = KeyKind::of(list.message.is_persistent()) as usize;
        let (keys, _) = list.message.parts().body.as_bytes().as_chunks();
        for chunk in keys.chunks(PREFETCHED_KEYS) {
            let hashed: SmallVec<[_; PREFETCHED_KEYS]> =
                chunk.iter().map(|key| HashedKey::new(*key, &self.hasher)).collect();
            for key in &hashed {
                generation.keys[kind].prefetch(*key);
            }
            for key in hashed {
                store.dedup_keys += usize::from(generation.keys[kind].insert(key, &self.hasher));
            }
        }
        if self.lists_pending[kind] == 1 && self.unlisted[kind].is_empty() {
            self.pending[kind].clear();
            // Clearing takes time by the capacity, which one large batch must not leave behind.
            self.pending[kind].shrink_to(keys.len().max(PREFETCHED_KEYS) * 8);
        } else if self.lists_pending[kind] > 0 {
            for key in keys {
                self.pending[kind].remove(key);
            }
        }
        self.lists_pending[kind] = self.lists_pending[kind].saturating_sub(1);
        store.unneeded += list.message.size();
    }

    /// Drops the generations that have no list left in the `log`.
    pub(in crate::queue) fn drop_settled(&mut self, log: &Log, store: &mut Store) {
        let first = log.next_message(0).unwrap_or(u64::MAX);
        while let Some(generation) = self.generations.pop_front_if(|oldest| oldest.lists_end <= first) {
            store.dedup_keys -= generation.len();
        }
    }

    /// Gives the positions to settle, if any generation's keys have lasted for the `window`.
    pub(super) fn take_expired(&mut self, window: Duration, now: Timestamp) -> Option<Range<u64>> {
        // The window may have been longer when a generation began.
        for end in self.generations.iter_mut().map(|generation| &mut generation.end).chain(&mut self.last_end) {
            end.own = end.own.min(now + window);
        }
        let last = self.generations.iter().take_while(|generation| generation.end.own + window <= now).last()?;
        let start = self.expired_end.max(LogId::KEYS.first_position());
        self.expired_end = self.expired_end.max(last.lists_end);
        Some(start..last.lists_end).filter(|positions| !positions.is_empty())
    }

    pub(super) fn next_expiry(&self, window: Duration) -> Timestamp {
        let next = self.generations.iter().find(|generation| generation.lists_end > self.expired_end);
        next.map_or(Timestamp::NEVER, |generation| generation.end.own + window)
    }

    /// Forgets what this replica has decided as a leader, as that may never be committed.
    pub(in crate::queue) fn forget_proposals(&mut self) {
        *self = Self { generations: mem::take(&mut self.generations), hasher: self.hasher.clone(), ..Self::default() };
    }

    /// Goes on with the last generation of an earlier run or leader.
    pub(in crate::queue) fn take_over(&mut self) {
        self.last_end = self.generations.back().map(|generation| generation.end);
    }

    pub(in crate::queue) fn discard(self, store: &mut Store) {
        store.dedup_keys -= self.generations.iter().map(Generation::len).sum::<usize>();
    }
}

impl Generation {
    fn len(&self) -> usize {
        self.keys.iter().map(KeySet::len).sum()
    }
}

fn list_of(keys: &[DedupKey], kind: KeyKind) -> Message {
    const NO_PROPERTIES: &[u8] = &[0, 0];
    Message::new(&MessageParts {
        exchange: ShortStr::default(),
        routing_key: ShortStr::default(),
        envelope: Envelope::default(),
        properties: NO_PROPERTIES,
        body: Body::Copied(keys.as_flattened()),
        flags: if kind == KeyKind::Stored { Flags::PERSISTENT } else { Flags::empty() },
    })
}
