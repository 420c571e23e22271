//! Chooses the log for each delayed message, and keeps the unsorted log short and the sorted ones few.
//!
//! Equal delays arrive in order, so they go straight to the end of a sorted log. Any other message goes to the unsorted
//! one. When that is full, a **flush** moves its messages to a new sorted log. When there are too many of those, a
//! **merge** moves the messages of the shortest to one more. Publishers that outrun these are slowed to their pace.

use std::{collections::VecDeque, mem, time::Duration};

use super::{
    MOVE_COST, POLL_DELAY,
    moves::Moves,
    schedule::{Pending, Place, Schedule},
    unsynced_size_max,
};
use crate::{
    model::{Due, Timestamp},
    queue::{Context, internal_logs::InternalLogs, messages::Messages},
    store::{Limits, LogId},
};

/// This many different delays can arrive together without any message being sorted.
const OPEN_LOGS_MAX: usize = 4;
/// A sorted log needs about this much memory while it is being read.
const MEMORY_PER_LOG: usize = 128 << 10;
const LOGS_BEFORE_MERGE_MIN: usize = 8;
const LOGS_BEFORE_MERGE_MAX: usize = 96;
/// Only a merge may start a log beyond this number, so that it always finds a free one.
const LOGS_MAX: usize = 200;
/// This is about what an unsorted message takes in its page and in the schedule, besides itself.
const UNSORTED_OVERHEAD: usize = 96;
/// Publishers wait while this many stretches of the unsorted log are full.
const STRETCHES_MAX: usize = 2;
/// A merge that has fallen behind owes this many moves for each new message, so that it catches up.
const DEBT_PER_MESSAGE: usize = 3;
/// Publishers wait at most this long after the last move, so that a queue that is stuck holds up no other.
const THROTTLE_TIME: Duration = Duration::from_millis(100);
/// Passes that wait for disk space or for a browser are tried again after this long.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sorter {
    /// These sorted logs take new messages. Each comes with its last message's time.
    open: Vec<(LogId, Due)>,
    /// Each of these positions ends a stretch of the unsorted log that awaits its flush.
    full_stretches: VecDeque<u64>,
    /// This counts the unsorted messages from `stretch_start` on.
    stretch_size: usize,
    stretch_start: u64,
    /// While there are far too many sorted logs, the merge owes this many moves for the messages that have arrived.
    merge_debt: Option<usize>,
    flush: Option<Pass>,
    merge: Option<Pass>,
    /// An operator is reading the messages.
    pub(super) is_browsed: bool,
}

/// Moves messages to a sorted log, in order.
struct Pass {
    /// A flush has none, and takes the unsorted messages of the first full stretch.
    sources: Vec<LogId>,
    target: LogId,
    next: Place,
    /// This counts the moves since the sorter last looked.
    moved: usize,
}

impl Sorter {
    /// Gives the log for a new message.
    pub(super) fn log_for(&mut self, due: Due, schedule: &Schedule, logs: &InternalLogs) -> LogId {
        // The closest fit leaves the other logs to the shorter delays.
        let fitting = self.open.iter_mut().filter(|(_, last)| *last <= due);
        if let Some((log, last)) = fitting.max_by_key(|(_, last)| *last) {
            *last = due;
            return *log;
        }
        if self.open.len() < OPEN_LOGS_MAX
            && schedule.heads().len() < LOGS_MAX
            && let Some(log) = self.free_log(schedule, logs)
        {
            self.open.push((log, due));
            return log;
        }
        LogId::UNSORTED
    }

    /// A message of this `size` is now the last of its log.
    pub(super) fn note_added(&mut self, position: u64, size: usize, limits: &Limits) {
        if LogId::of(position) != LogId::UNSORTED {
            return;
        }
        self.stretch_size += size + UNSORTED_OVERHEAD;
        if self.stretch_size >= flush_size(limits) {
            self.stretch_size = 0;
            self.stretch_start = position + 1;
            self.full_stretches.push_back(position + 1);
        }
        if let Some(debt) = &mut self.merge_debt {
            *debt += DEBT_PER_MESSAGE;
        }
    }

    /// A message of this `size` has left the schedule.
    pub(super) fn note_taken(&mut self, position: u64, size: usize) {
        if LogId::of(position) == LogId::UNSORTED && position >= self.stretch_start {
            self.stretch_size = self.stretch_size.saturating_sub(size + UNSORTED_OVERHEAD);
        }
    }

    /// Gives how much to load of a sorted log at a time, while the queue has this many.
    pub(super) fn load_size(&self, log: LogId, count: usize, limits: &Limits) -> usize {
        limits.memory_soft / 16 / if self.is_reading(log) { merge_width(limits) } else { count.max(1) }
    }

    pub(super) fn is_reading(&self, log: LogId) -> bool {
        if log == LogId::UNSORTED {
            return self.flush.is_some();
        }
        self.merge.as_ref().is_some_and(|merge| merge.sources.contains(&log))
    }

    /// Begins and advances the passes. Returns when to call it again, if no dispatch comes before.
    pub(super) fn sort(
        &mut self,
        schedule: &mut Schedule,
        moves: &mut Moves,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) -> Timestamp {
        let limits = context.store.limits;
        self.begin_passes(schedule, &messages.levels.internal, &limits);
        // A browser would miss the messages that move, so it goes first for as long as memory allows.
        if self.is_browsed && self.full_stretches.len() <= STRETCHES_MAX {
            return context.now + PAUSE;
        }
        let was_behind = self.is_behind(&limits);
        let flush_end = self.full_stretches.front().copied().unwrap_or(0);
        let (mut resume_at, mut has_moved) = (Timestamp::NEVER, false);
        for slot in [&mut self.flush, &mut self.merge] {
            let Some(pass) = slot else { continue };
            let next = pass.advance(flush_end, schedule, moves, messages, context);
            let (moved, is_flush) = (mem::take(&mut pass.moved), pass.sources.is_empty());
            has_moved |= moved > 0;
            if let Some(debt) = self.merge_debt.as_mut().filter(|_| !is_flush) {
                *debt = debt.saturating_sub(moved);
            }
            if next.is_none() {
                *slot = None;
                self.full_stretches.pop_front_if(|_| is_flush);
            }
            // Once a pass is complete, the next may be due already.
            resume_at = resume_at.min(next.unwrap_or(context.now));
        }
        match (was_behind, self.is_behind(&limits)) {
            (_, true) if has_moved => context.store.throttled_until = Some(context.now + THROTTLE_TIME),
            (true, false) => context.store.throttled_until = None,
            _ => {}
        }
        resume_at
    }

    fn is_behind(&self, limits: &Limits) -> bool {
        let debt_max = flush_size(limits) / UNSORTED_OVERHEAD;
        self.full_stretches.len() >= STRETCHES_MAX || self.merge_debt.is_some_and(|debt| debt > debt_max)
    }

    fn begin_passes(&mut self, schedule: &Schedule, logs: &InternalLogs, limits: &Limits) {
        let count = schedule.heads().len();
        self.merge_debt = (count > logs_before_merge(limits) * 5 / 4).then(|| self.merge_debt.unwrap_or(0));
        if self.flush.is_none()
            && !self.full_stretches.is_empty()
            && count < LOGS_MAX
            && let Some(target) = self.free_log(schedule, logs)
        {
            self.flush = Some(Pass { sources: Vec::new(), target, next: Place::default(), moved: 0 });
        }
        if self.merge.is_none()
            && count > logs_before_merge(limits)
            && let Some(target) = self.free_log(schedule, logs)
        {
            let mut lengths: Vec<_> =
                schedule.heads().map(|(head, length)| (length, LogId::of(head.position))).collect();
            lengths.retain(|(_, log)| !self.is_in_use(*log));
            lengths.sort_unstable();
            let sources = lengths.into_iter().take(merge_width(limits)).map(|(_, log)| log);
            self.merge = Some(Pass { sources: sources.collect(), target, next: Place::default(), moved: 0 });
        }
    }

    /// Gives a log that has no message left, not even one on its way out, which a crash could bring back.
    fn free_log(&self, schedule: &Schedule, logs: &InternalLogs) -> Option<LogId> {
        let is_empty = |id| schedule.head_of(id).is_none() && logs.get(id).is_none_or(|log| log.positions().is_empty());
        LogId::all_sorted().find(|id| is_empty(*id) && !self.is_in_use(*id))
    }

    fn is_in_use(&self, log: LogId) -> bool {
        let mut passes = self.flush.iter().chain(&self.merge);
        self.open.iter().any(|(open, _)| *open == log) || passes.any(|it| it.target == log || it.sources.contains(&log))
    }
}

impl Pass {
    /// Returns when to call it again, or `None` once it is complete.
    fn advance(
        &mut self,
        flush_end: u64,
        schedule: &mut Schedule,
        moves: &mut Moves,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let is_source = |position| match LogId::of(position) {
            LogId::UNSORTED => self.sources.is_empty() && position < flush_end,
            log => self.sources.contains(&log),
        };
        while moves.size().to_delay_logs < unsynced_size_max(context.store) {
            if context.store.space.is_low {
                // The copies would take space before they free any, and publishers are blocked meanwhile.
                return Some(context.now + PAUSE);
            }
            if context.store.is_paging_behind() {
                return Some(context.now + POLL_DELAY);
            }
            if context.budget < MOVE_COST {
                return Some(context.now);
            }
            let logs = &mut messages.levels.internal;
            let place = match schedule.find(&mut self.next, Timestamp::NEVER, is_source, logs, context.store) {
                Ok(place) => place?,
                Err(Pending) => break,
            };
            schedule.take(place, logs);
            context.budget -= MOVE_COST;
            self.moved += 1;
            context.store.unneeded += messages.levels.message_in_memory(place.position).size();
            let position = moves.add(place.position, self.target, None, messages, context);
            schedule.add(Place { position, ..place });
        }
        Some(Timestamp::NEVER)
    }
}

fn flush_size(limits: &Limits) -> usize {
    limits.memory_soft / 8
}

fn merge_width(limits: &Limits) -> usize {
    (logs_before_merge(limits) / 6).max(3)
}

fn logs_before_merge(limits: &Limits) -> usize {
    (limits.memory_soft / MEMORY_PER_LOG).clamp(LOGS_BEFORE_MERGE_MIN, LOGS_BEFORE_MERGE_MAX)
}
