//! Ordered groups: which of a level's ready messages may be delivered, and which wait for an earlier one of their group.
//!
//! A scan goes through the messages in order. One whose group is free is **admitted**, and holds its group until it is
//! settled or parked. Any other is **blocked**. Nothing here is stored, because a new leader just scans again.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque, hash_map::Entry},
    hash::BuildHasher,
    num::NonZeroU64,
    ops::Range,
};

use either::Either;
use rangemap::RangeSet;
use smallvec::SmallVec;

use super::ready_order::ReadyOrder;
use crate::{
    catalog::GroupBy,
    log::{Log, prefetch_start},
    model::{IdMap, MessageView, SecretKeys},
    store::Store,
};

/// The scan waits while this many messages are blocked.
const BLOCKED_MAX: u64 = 2 << 20;
/// The scan waits while this many messages are admitted and not settled.
const HOLDERS_MAX: usize = 256 << 10;
/// Blocking this many messages takes as much of the budget as one expiry.
const BLOCKS_PER_BUDGET: usize = 4;
/// A backlog is not in the cache, so the scan fetches the message that is this far ahead.
const PREFETCH_DISTANCE: usize = 8;
const NAME_SIZE_MAX: usize = 255;

/// This is the hash of a group's value. Two groups that collide only share their turns.
type GroupId = NonZeroU64;

pub(super) struct Groups {
    by: GroupBy,
    hasher: SecretKeys,
    /// Each message before this position is a holder, or is blocked, parked or purged.
    scanned_end: u64,
    /// This many holders are ready. They are the level's requeued positions before `scanned_end`.
    admitted: u64,
    blocked: u64,
    /// These messages are admitted or handed out, and not settled. `None` means that one is in no group.
    holders: IdMap<u64, Option<GroupId>>,
    /// These holders were handed out while an earlier message held their group, by a limit, an operator or a queue that
    /// had no groups yet.
    out_of_turn: BTreeSet<u64>,
    /// Every group here has a holder.
    held: IdMap<GroupId, Group>,
    /// This has the first blocked position of each group that has any.
    first_blocked: BTreeMap<u64, GroupId>,
}

struct Group {
    /// There are several only if some were handed out of turn.
    holders: u32,
    blocked: Option<Box<Blocked>>,
}

struct Blocked {
    name: SmallVec<[u8; 40]>,
    positions: VecDeque<u64>,
}

/// What the search for deliverable messages has to wait for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pause {
    Load,
    Budget,
}

impl Groups {
    pub(super) fn new(by: GroupBy) -> Self {
        Self {
            by,
            hasher: SecretKeys::default(),
            scanned_end: 0,
            admitted: 0,
            blocked: 0,
            holders: IdMap::default(),
            out_of_turn: BTreeSet::new(),
            held: IdMap::default(),
            first_blocked: BTreeMap::new(),
        }
    }

    pub(super) fn by(&self) -> &GroupBy {
        &self.by
    }

    pub(super) fn admitted(&self) -> u64 {
        self.admitted
    }

    pub(super) fn blocked(&self) -> u64 {
        self.blocked
    }

    pub(super) fn scanned_end(&self) -> u64 {
        self.scanned_end
    }

    pub(super) fn is_full(&self) -> bool {
        self.blocked >= BLOCKED_MAX || self.holders.len() >= HOLDERS_MAX
    }

    pub(super) fn oldest_blocked(&self) -> Option<u64> {
        self.first_blocked.first_key_value().map(|(position, _)| *position)
    }

    /// Gives the names of the groups with the most blocked messages, and those numbers.
    pub(super) fn most_blocked(&self, count: usize) -> Vec<(String, u64)> {
        let mut all: Vec<_> = self.held.values().filter_map(|group| group.blocked.as_deref()).collect();
        let rank = |blocked: &&Blocked| (Reverse(blocked.positions.len()), blocked.positions.front().copied());
        // Sorting every group would hold up the shard at each request for the figures.
        if count < all.len() {
            all.select_nth_unstable_by_key(count, rank);
            all.truncate(count);
        }
        all.sort_unstable_by_key(rank);
        all.into_iter()
            .map(|blocked| (String::from_utf8_lossy(&blocked.name).into_owned(), blocked.positions.len() as u64))
            .collect()
    }

    /// Gives the blocked ones among `positions`, with the holes between them.
    pub(super) fn blocked_among(&self, positions: Range<u64>, parked: &RangeSet<u64>) -> Vec<Range<u64>> {
        let mut start = positions.start.max(self.oldest_blocked().unwrap_or(u64::MAX));
        let end = positions.end.min(self.scanned_end);
        let mut runs = Vec::new();
        if start < end {
            for holder in self.holders_among(start..end).chain([end]) {
                if start < holder {
                    runs.extend(parked.gaps(&(start..holder)));
                }
                start = holder + 1;
            }
        }
        runs
    }

    /// Gives them in order. It takes the time of the range or of all holders, whichever is less.
    fn holders_among(&self, positions: Range<u64>) -> impl Iterator<Item = u64> {
        if positions.end - positions.start <= self.holders.capacity() as u64 {
            return Either::Left(positions.filter(|position| self.holders.contains_key(position)));
        }
        let mut found: Vec<_> = self.holders.keys().copied().filter(|position| positions.contains(position)).collect();
        found.sort_unstable();
        Either::Right(found.into_iter())
    }

    /// Scans until `wanted` messages are admitted and ready, or no more can be.
    pub(super) fn scan(
        &mut self,
        wanted: u64,
        log: &mut Log,
        order: &mut ReadyOrder,
        parked: &RangeSet<u64>,
        store: &mut Store,
        budget: &mut usize,
    ) -> Result<(), Pause> {
        while self.admitted < wanted
            && !self.is_full()
            && let Some(first) = log.next_message(self.scanned_end)
        {
            if *budget == 0 {
                return Err(Pause::Budget);
            }
            let run = log.read(first..log.end(), store).ok_or(Pause::Load)?;
            let (admitted_before, mut admitted_run) = (self.admitted, first..first);
            let mut ahead = run.entries().skip(PREFETCH_DISTANCE);
            for (position, entry) in (first..).zip(run.entries()).take(*budget * BLOCKS_PER_BUDGET) {
                if let Some(later) = ahead.next() {
                    prefetch_start(later.message.as_packed());
                }
                self.scanned_end = position + 1;
                if position < order.cursor || order.pass_if_taken(position) {
                    self.scan_again(position, entry.message, order, parked);
                } else {
                    order.cursor = position + 1;
                    if self.admit_or_block(position, entry.message) {
                        if admitted_run.end != position {
                            insert_run(&mut order.requeued, admitted_run);
                            admitted_run = position..position;
                        }
                        admitted_run.end += 1;
                    }
                }
                if self.admitted >= wanted || self.is_full() {
                    break;
                }
            }
            insert_run(&mut order.requeued, admitted_run);
            let passed = (self.scanned_end - first) - (self.admitted - admitted_before);
            *budget -= (passed as usize).div_ceil(BLOCKS_PER_BUDGET);
        }
        log.read_ahead(self.scanned_end, store);
        Ok(())
    }

    /// Scans a message that the cursor had passed before.
    #[cold]
    fn scan_again(&mut self, position: u64, message: MessageView<'_>, order: &mut ReadyOrder, parked: &RangeSet<u64>) {
        if order.requeued.contains(&position) {
            if !self.admit_or_block(position, message) {
                order.requeued.remove(position..position + 1);
            }
        } else if !parked.contains(&position) {
            let id = value_of(message, &self.by).map(|value| self.id_of(&value));
            self.hold(position, id);
        }
    }

    /// Makes a message that has been handed out a holder, whether or not its group is free.
    fn hold(&mut self, position: u64, id: Option<GroupId>) {
        if let Some(id) = id {
            let group = self.held.entry(id).or_insert(Group { holders: 0, blocked: None });
            group.holders += 1;
            if group.holders > 1 {
                self.out_of_turn.insert(position);
            }
        }
        self.holders.insert(position, id);
    }

    /// Returns whether the ready message is admitted.
    #[inline]
    fn admit_or_block(&mut self, position: u64, message: MessageView<'_>) -> bool {
        let mut id = None;
        if let Some(value) = value_of(message, &self.by) {
            let id = *id.insert(self.id_of(&value));
            match self.held.entry(id) {
                Entry::Vacant(free) => _ = free.insert(Group { holders: 1, blocked: None }),
                Entry::Occupied(held) => {
                    let blocked = held.into_mut().blocked.get_or_insert_with(|| {
                        self.first_blocked.insert(position, id);
                        let name = SmallVec::from_slice(&value[..value.len().min(NAME_SIZE_MAX)]);
                        Box::new(Blocked { name, positions: VecDeque::new() })
                    });
                    blocked.positions.push_back(position);
                    self.blocked += 1;
                    return false;
                }
            }
        }
        self.holders.insert(position, id);
        self.admitted += 1;
        true
    }

    #[inline]
    fn id_of(&self, value: &[u8]) -> GroupId {
        NonZeroU64::new(self.hasher.hash_one(value)).unwrap_or(NonZeroU64::MIN)
    }

    /// Hands out the first `count` positions of the `order`, which are all admitted or all beyond the scan.
    pub(super) fn take(&mut self, count: u32, order: &mut ReadyOrder) -> Range<u64> {
        let positions = order.take(count);
        if positions.start < self.scanned_end {
            self.admitted -= u64::from(count);
        }
        positions
    }

    /// Hands out the oldest blocked message, for a limit or an operator's move. It holds its group, as a move may fail.
    pub(super) fn take_oldest_blocked(&mut self) {
        if let Some((&position, &id)) = self.first_blocked.first_key_value() {
            self.unblock_first(id);
            self.hold(position, Some(id));
        }
    }

    /// Hands out a ready message from anywhere in the `order`. A blocked one holds its group, as a move may fail.
    pub(super) fn take_at(&mut self, position: u64, message: MessageView<'_>, order: &mut ReadyOrder) {
        if position >= self.scanned_end {
            order.take_at(position);
        } else if self.holders.contains_key(&position) {
            order.take_at(position);
            self.admitted -= 1;
        } else if let Some(id) = value_of(message, &self.by).map(|value| self.id_of(&value)) {
            self.unblock(id, position);
            self.hold(position, Some(id));
        }
    }

    /// Every ready message has been handed out.
    pub(super) fn note_all_taken(&mut self) {
        for id in std::mem::take(&mut self.first_blocked).into_values() {
            self.held.entry(id).and_modify(|group| group.blocked = None);
        }
        self.blocked = 0;
        self.admitted = 0;
    }

    /// Returns false if one of these was handed out of turn. Only a new scan can find its place.
    #[must_use]
    pub(super) fn note_requeued(&mut self, positions: &Range<u64>) -> bool {
        let scanned = positions.start.min(self.scanned_end)..positions.end.min(self.scanned_end);
        self.admitted += scanned.end - scanned.start;
        self.out_of_turn.range(scanned).next().is_none()
    }

    /// Frees the groups that these messages hold, and admits the next message of each.
    pub(super) fn free(&mut self, positions: Range<u64>, order: &mut ReadyOrder) {
        if !self.out_of_turn.is_empty() {
            self.out_of_turn.extract_if(positions.clone(), |_| true).for_each(drop);
        }
        // No ready message is among the positions, so neither is one that is admitted here.
        if positions.end - positions.start <= self.holders.capacity() as u64 {
            for position in positions {
                self.free_one(position, order);
            }
        } else {
            for position in self.holders_among(positions).collect::<Vec<_>>() {
                self.free_one(position, order);
            }
        }
    }

    #[inline]
    fn free_one(&mut self, position: u64, order: &mut ReadyOrder) {
        let Some(Some(id)) = self.holders.remove(&position) else { return };
        let Entry::Occupied(mut group) = self.held.entry(id) else { return };
        match group.get_mut() {
            Group { holders: holders @ 2.., .. } => *holders -= 1,
            Group { blocked: None, .. } => _ = group.remove(),
            Group { blocked: Some(_), .. } => {
                if let Some(next) = self.unblock_first(id) {
                    self.holders.insert(next, Some(id));
                    self.admitted += 1;
                    order.requeued.insert(next..next + 1);
                }
            }
        }
    }

    fn unblock(&mut self, id: GroupId, position: u64) {
        let Some(blocked) = self.held.get_mut(&id).and_then(|group| group.blocked.as_mut()) else { return };
        match blocked.positions.binary_search(&position) {
            Ok(0) => _ = self.unblock_first(id),
            Ok(index) => {
                blocked.positions.remove(index);
                self.blocked -= 1;
            }
            Err(_) => {}
        }
    }

    fn unblock_first(&mut self, id: GroupId) -> Option<u64> {
        let blocked = &mut self.held.get_mut(&id)?.blocked;
        let positions = &mut blocked.as_mut()?.positions;
        let first = positions.pop_front()?;
        self.first_blocked.remove(&first);
        self.blocked -= 1;
        if positions.len() < positions.capacity() / 4 {
            // Otherwise each group would keep the memory of its longest backlog.
            positions.shrink_to(2 * positions.len());
        }
        match positions.front() {
            Some(next) => _ = self.first_blocked.insert(*next, id),
            None => *blocked = None,
        }
        Some(first)
    }
}

#[inline]
fn value_of<'a>(message: MessageView<'a>, by: &GroupBy) -> Option<Cow<'a, [u8]>> {
    match by {
        GroupBy::RoutingKey => {
            let key = message.parts().routing_key;
            (!key.is_empty()).then(|| Cow::Borrowed(key.as_bytes()))
        }
        GroupBy::Header(name) => message.header_as_key(name),
    }
}

fn insert_run(set: &mut RangeSet<u64>, positions: Range<u64>) {
    if !positions.is_empty() {
        set.insert(positions);
    }
}
