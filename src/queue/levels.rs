//! A queue's logs: a level for each priority that it has seen, and its internal logs. Most queues have one level.

use std::{ops::Range, time::Duration};

use smallvec::SmallVec;

use super::{
    head::LastHead,
    internal_logs::InternalLogs,
    level::{Front, PriorityLevel},
};
use crate::{
    catalog::GroupBy,
    log::Log,
    model::{MessageView, QueueAddress, QueueKind, Timestamp},
    store::{Limits, LogId, SegmentResult, Store},
};

/// A run of retries takes about this much memory while it waits in its place.
const MEMORY_PER_RETRY: usize = 256;
const RETRY_RUNS_MAX: usize = 65_536;

pub struct Levels {
    queue: QueueAddress,
    counts_bytes: bool,
    /// The queue has been converted, and some of its earlier transient messages may not be stored yet.
    is_persisting: bool,
    ttl: Option<Duration>,
    /// The highest priority comes first.
    all: Vec<PriorityLevel>,
    /// The message at this position goes next whatever its priority, as long as it is at the front of its level.
    promoted: Option<u64>,
    group_by: Option<Box<GroupBy>>,
    pub(super) internal: InternalLogs,
    pub(super) last_head: LastHead,
}

impl Levels {
    pub(super) fn new(queue: QueueAddress) -> Self {
        Self {
            queue,
            counts_bytes: false,
            is_persisting: false,
            ttl: None,
            all: Vec::new(),
            promoted: None,
            group_by: None,
            internal: InternalLogs::new(queue),
            last_head: LastHead::default(),
        }
    }

    #[inline]
    pub(super) fn queue(&self) -> QueueAddress {
        self.queue
    }

    /// Takes the address of a queue that now stores every message.
    pub(super) fn convert(&mut self, queue: QueueAddress, store: &mut Store) {
        self.queue = queue;
        self.is_persisting = true;
        for level in &mut self.all {
            level.convert(queue, store);
        }
        self.internal.convert(queue, store);
    }

    /// Works like [`Log::persist`] on each log. The keys come last and in a call of their own, because a key that
    /// survives a crash without its message would refuse that message for a whole window.
    pub fn persist(&mut self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        if LogId::of(from) == LogId::KEYS {
            self.is_persisting = false;
            return self.log_mut(LogId::KEYS).persist(from, journaled_max, store);
        }
        let keys = self.internal.get(LogId::KEYS).map(|_| LogId::KEYS.first_position());
        let mut others = self.log_ids().into_iter().filter(|id| *id != LogId::KEYS);
        let next = others.find_map(|id| self.log_mut(id).persist(from, journaled_max, store)).or(keys);
        self.is_persisting = next.is_some();
        next
    }

    /// Whether a restart could lose a transient message, and keep a persistent one.
    pub(super) fn may_lose_only_transient(&self) -> bool {
        self.queue.kind() == QueueKind::Durable || self.is_persisting
    }

    /// `first` is that of an [`Evictable`](crate::log::Evictable).
    pub fn evict(&mut self, first: u64, store: &mut Store) {
        self.log_mut(LogId::of(first)).evict(first, store);
    }

    /// Takes the result of a job on the segment that begins at `first`.
    pub fn take_report(&mut self, first: u64, result: SegmentResult, store: &mut Store) {
        match LogId::of(first) {
            id if id.is_internal() => self.log_mut(id).take_report(first, result, store),
            id => self.with_id(id).take_report(first, result, store),
        }
    }

    pub fn shrink_sparse_segments(&mut self, store: &mut Store) {
        for log in self.logs_mut() {
            log.shrink_sparse_segments(store);
        }
    }

    /// Returns how many bytes of messages a checkpoint would copy now.
    pub fn checkpoint_size(&self, store: &Store) -> u64 {
        self.logs().map(|log| log.size_only_in_journal(store)).sum()
    }

    /// Gives the end of each log, in order.
    pub fn ends(&self) -> Vec<u64> {
        let mut ends: Vec<_> = self.logs().map(Log::end).collect();
        ends.sort_unstable();
        ends
    }

    pub(super) fn logs(&self) -> impl Iterator<Item = &Log> {
        self.internal.all().iter().chain(self.all.iter().map(PriorityLevel::log))
    }

    pub(super) fn logs_mut(&mut self) -> impl Iterator<Item = &mut Log> {
        self.internal.all_mut().iter_mut().chain(self.all.iter_mut().map(PriorityLevel::log_mut))
    }

    /// Gives them in order of position.
    pub(super) fn log_ids(&self) -> SmallVec<[LogId; 8]> {
        let mut ids: SmallVec<_> = self.logs().map(Log::id).collect();
        ids.sort_unstable();
        ids
    }

    #[inline]
    pub(super) fn log_mut(&mut self, id: LogId) -> &mut Log {
        if id.is_internal() { self.internal.get_or_add(id) } else { self.with_id(id).log_mut() }
    }

    pub(super) fn message_in_memory(&mut self, position: u64) -> MessageView<'_> {
        let run = self.log_mut(LogId::of(position)).peek(position..position + 1);
        run.expect("the message has just been read").first_entry().message
    }

    #[inline]
    pub(super) fn has_groups(&self) -> bool {
        self.group_by.is_some()
    }

    pub(super) fn group(&mut self, by: Option<&GroupBy>) {
        if self.group_by.as_deref() != by {
            self.group_by = by.cloned().map(Box::new);
            self.promoted = None;
            for level in &mut self.all {
                level.group(by);
            }
        }
    }

    pub(super) fn count_bytes(&mut self, counts_bytes: bool) {
        if self.counts_bytes != counts_bytes {
            self.counts_bytes = counts_bytes;
            for level in &mut self.all {
                level.count_bytes(counts_bytes);
            }
        }
    }

    pub(super) fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// `proposed` gives the number of messages of a log that are accepted, and not in the log yet.
    pub(super) fn set_ttl(&mut self, ttl: Option<Duration>, proposed: impl Fn(LogId) -> u64) {
        self.ttl = ttl;
        for level in &mut self.all {
            let present = level.log().positions();
            level.ttl.change(ttl, present.start..present.end + proposed(level.log().id()));
        }
    }

    #[inline(always)]
    pub(super) fn with_priority(&mut self, priority: u8) -> &mut PriorityLevel {
        self.with_id(LogId::of_priority(priority))
    }

    /// `position` is in the log of a priority.
    #[inline(always)]
    pub(super) fn holding(&mut self, position: u64) -> &mut PriorityLevel {
        self.with_id(LogId::of(position))
    }

    /// Works like [`holding`](Self::holding) for any position, and adds no level.
    pub(super) fn find(&mut self, position: u64) -> Option<&mut PriorityLevel> {
        self.all.iter_mut().find(|level| level.log().id() == LogId::of(position))
    }

    #[inline(always)]
    fn with_id(&mut self, id: LogId) -> &mut PriorityLevel {
        if self.all.first().is_some_and(|level| level.log().id() == id) {
            &mut self.all[0]
        } else {
            self.find_or_add(id)
        }
    }

    fn find_or_add(&mut self, id: LogId) -> &mut PriorityLevel {
        let index = self.all.partition_point(|level| level.log().id() > id);
        if self.all.get(index).is_none_or(|level| level.log().id() != id) {
            let priority = id.priority().expect("an internal log has no level");
            let mut level = PriorityLevel::new(self.queue, priority, self.counts_bytes, self.ttl);
            level.group(self.group_by.as_deref());
            self.all.reserve_exact(1);
            self.all.insert(index, level);
        }
        &mut self.all[index]
    }

    /// Gives the level with the queue's next message at this front.
    #[inline]
    pub(super) fn first(&mut self, front: Front) -> Option<&mut PriorityLevel> {
        if let Some(position) = self.promoted {
            return self.promoted_or_first(position);
        }
        self.all
            .iter_mut()
            .find(|level| if front == Front::Oldest { level.ready() > 0 } else { level.deliverable() > 0 })
    }

    /// A queue with ordered groups promotes no message, so its fronts are the same.
    #[cold]
    fn promoted_or_first(&mut self, position: u64) -> Option<&mut PriorityLevel> {
        let is_promoted = |level: &PriorityLevel| level.ready() > 0 && level.front_position(Front::Oldest) == position;
        let index = self.all.iter().position(is_promoted);
        if index.is_none() {
            self.promoted = None;
        }
        self.all.iter_mut().skip(index.unwrap_or(0)).find(|level| level.ready() > 0)
    }

    /// If their level has no new message, a lower one gets a turn. A failing message would otherwise block all below it.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) {
        let id = LogId::of(positions.start);
        let is_behind_others = self.with_id(id).requeue_at_back(positions);
        if !is_behind_others
            && let Some(lower) = self.all.iter().find(|level| level.log().id() < id && level.ready() > 0)
        {
            self.promoted = Some(lower.front_position(Front::Oldest));
        }
    }

    pub(super) fn parked(&self) -> u64 {
        self.all.iter().map(|level| level.parked.count()).sum()
    }

    #[inline]
    pub(super) fn ready(&self) -> u64 {
        self.all.iter().map(PriorityLevel::ready).sum()
    }

    #[inline]
    pub(super) fn deliverable(&self) -> u64 {
        self.all.iter().map(PriorityLevel::deliverable).sum()
    }

    /// Gives the number of messages that wait in their places for a retry.
    pub(super) fn retrying(&self) -> u64 {
        self.all.iter().filter_map(|level| level.retries.as_ref()).map(|retries| retries.count()).sum()
    }

    /// This is the wall clock's time.
    pub(super) fn first_retry(&self) -> Option<Timestamp> {
        self.all.iter().filter_map(|level| level.retries.as_ref()?.waiting().next()).map(|(_, due)| due).min()
    }

    /// Gives the position and the time of the latest retry of a level that has more than it may keep in their places.
    /// The groups bound those of a queue that has any.
    pub(super) fn surplus_retry(&self, limits: &Limits) -> Option<(u64, Timestamp)> {
        let runs_max = (limits.memory_soft / MEMORY_PER_RETRY).min(RETRY_RUNS_MAX);
        let mut all = self.all.iter().filter_map(|level| level.retries.as_ref());
        let surplus = all.find(|retries| retries.runs() > runs_max && !self.has_groups())?;
        surplus.waiting().next_back().map(|(positions, due)| (positions.start, due))
    }

    /// Ends the wait of the message at `position`, and gives its level. `None` means that no such message waits.
    pub(super) fn take_retry(&mut self, position: u64) -> Option<&mut PriorityLevel> {
        let level = self.find(position)?;
        let was_waiting = level.retries.as_mut()?.take(position);
        was_waiting.then_some(level)
    }

    pub(super) fn ready_bytes(&self) -> u64 {
        self.all.iter().map(PriorityLevel::ready_bytes).sum()
    }

    /// The highest priority comes first.
    #[inline]
    pub(super) fn all(&self) -> &[PriorityLevel] {
        &self.all
    }

    #[inline]
    pub(super) fn all_mut(&mut self) -> &mut [PriorityLevel] {
        &mut self.all
    }

    pub(super) fn discard(self, store: &mut Store) {
        for level in self.all {
            level.discard(store);
        }
        self.internal.discard(store);
    }
}
