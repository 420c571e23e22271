//! Chooses the log for each delayed message, and keeps the unsorted log short and the sorted ones few.
//!
//! Equal delays arrive in order, so they go straight to the end of a sorted log. Any other message goes to the unsorted
//! one. When that is full, a **flush** moves its messages to a new sorted log. When there are too many of those, a
//! **merge** moves the messages of the shortest to one more.

use std::time::Duration;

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
/// Passes that wait for disk space or for a browser are tried again after this long.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sorter {
    /// These sorted logs take new messages. Each comes with its last message's time.
    open: Vec<(LogId, Due)>,
    /// This counts the unsorted messages from `flushed_end` on.
    unsorted_size: usize,
    flushed_end: u64,
    flush: Option<Pass>,
    merge: Option<Pass>,
    /// An operator is reading the messages.
    pub(super) is_browsed: bool,
    /// This counts the unsorted messages that have arrived during browsing, since the last flush ended.
    size_while_browsed: usize,
}

/// Moves messages to a sorted log, in order.
struct Pass {
    /// A flush has none, and takes the unsorted messages before `flushed_end`.
    sources: Vec<LogId>,
    target: LogId,
    next: Place,
}

impl Sorter {
    /// Gives the log for a new message of this `size`.
    pub(super) fn log_for(&mut self, due: Due, size: usize, schedule: &Schedule, logs: &InternalLogs) -> LogId {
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
        self.count_unsorted(size);
        if self.is_browsed {
            self.size_while_browsed += size + UNSORTED_OVERHEAD;
        }
        LogId::UNSORTED
    }

    pub(super) fn count_unsorted(&mut self, size: usize) {
        self.unsorted_size += size + UNSORTED_OVERHEAD;
    }

    /// A message of this `size` has left the schedule.
    pub(super) fn note_taken(&mut self, position: u64, size: usize) {
        if LogId::of(position) == LogId::UNSORTED && position >= self.flushed_end {
            self.unsorted_size = self.unsorted_size.saturating_sub(size + UNSORTED_OVERHEAD);
        }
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
        self.begin_passes(schedule, messages, &limits);
        // A flush has no more than the publishers have just sent. A merge that falls behind them may hurry.
        let is_behind = schedule.heads().len() > logs_before_merge(&limits) * 5 / 4;
        // A browser would miss the messages that move, so it goes first for as long as memory allows.
        if self.is_browsed && self.size_while_browsed < flush_size(&limits) {
            return context.now + PAUSE;
        }
        let merge_size_max = unsynced_size_max(context.store) * if is_behind { 8 } else { 1 };
        let was_flushing = self.flush.is_some();
        let mut resume_at = Timestamp::NEVER;
        for (slot, size_max) in [(&mut self.flush, usize::MAX), (&mut self.merge, merge_size_max)] {
            let Some(pass) = slot else { continue };
            match pass.advance(self.flushed_end, size_max, schedule, moves, messages, context) {
                Some(time) => resume_at = resume_at.min(time),
                None => {
                    *slot = None;
                    // The next pass may be due already.
                    resume_at = context.now;
                }
            }
        }
        if was_flushing && self.flush.is_none() {
            self.size_while_browsed = 0;
        }
        resume_at
    }

    fn begin_passes(&mut self, schedule: &Schedule, messages: &mut Messages, limits: &Limits) {
        let count = schedule.heads().len();
        if self.flush.is_none()
            && self.unsorted_size >= flush_size(limits)
            && count < LOGS_MAX
            && let Some(target) = self.free_log(schedule, &messages.levels.internal)
        {
            self.flush = Some(Pass { sources: Vec::new(), target, next: Place::default() });
            self.flushed_end = messages.next_position(LogId::UNSORTED);
            self.unsorted_size = 0;
        }
        if self.merge.is_none()
            && count > logs_before_merge(limits)
            && let Some(target) = self.free_log(schedule, &messages.levels.internal)
        {
            let mut lengths: Vec<_> =
                schedule.heads().map(|(head, length)| (length, LogId::of(head.position))).collect();
            lengths.retain(|(_, log)| !self.is_in_use(*log));
            lengths.sort_unstable();
            let sources = lengths.into_iter().take((logs_before_merge(limits) / 6).max(3)).map(|(_, log)| log);
            self.merge = Some(Pass { sources: sources.collect(), target, next: Place::default() });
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
        flushed_end: u64,
        size_max: usize,
        schedule: &mut Schedule,
        moves: &mut Moves,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) -> Option<Timestamp> {
        let is_source = |position| match LogId::of(position) {
            LogId::UNSORTED => self.sources.is_empty() && position < flushed_end,
            log => self.sources.contains(&log),
        };
        while moves.size().to_delay_logs < size_max {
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
            context.store.unneeded += messages.levels.message_in_memory(place.position).size();
            let position = moves.add(place.position, self.target, None, messages, context);
            schedule.add(Place { position, ..place });
        }
        Some(Timestamp::NEVER)
    }
}

fn flush_size(limits: &Limits) -> usize {
    limits.memory_soft / 4
}

fn logs_before_merge(limits: &Limits) -> usize {
    (limits.memory_soft / MEMORY_PER_LOG).clamp(LOGS_BEFORE_MERGE_MIN, LOGS_BEFORE_MERGE_MAX)
}
