//! Describes a log as operations, from which another replica can catch up.

use std::ops::Range;

use super::Log;
use crate::{
    model::MessageCow,
    store::{LogId, Operation, OperationCow, Store},
};

/// An export covers the positions that the log had when the export began.
pub struct LogExport {
    id: LogId,
    remaining: Range<u64>,
}

impl LogExport {
    pub fn new(log: &Log) -> Self {
        Self { id: log.id(), remaining: log.id().first_position()..log.end() }
    }

    pub fn id(&self) -> LogId {
        self.id
    }

    pub fn is_finished(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Describes the next holes and the run of messages after them. The other replica has the messages before `known`.
    /// Returns false if it has to wait for the disk.
    pub fn advance(
        &mut self,
        log: &mut Log,
        known: u64,
        store: &mut Store,
        mut emit: impl FnMut(OperationCow<'_>),
    ) -> bool {
        let Range { start, end } = self.remaining;
        let first = log.next_message(start).map_or(end, |first| first.min(end));
        if start < first {
            emit(Operation::Settle(start..first));
        }
        self.remaining.start = first;
        if self.is_finished() {
            return true;
        }
        if first < known {
            self.remaining.start = log.end_of_run(first).min(known).min(end);
            return true;
        }
        if log.paged_out_size(first).is_some() {
            // Each chunk costs the other replica a sync, so a small load would slow the export down.
            log.load_page(first, store);
        }
        let Some(run) = log.peek(first..end) else { return false };
        for (position, entry) in (first..).zip(run.entries()) {
            emit(Operation::Enqueue { position, at: entry.enqueued_at, message: MessageCow::Borrowed(entry.message) });
            self.remaining.start = position + 1;
        }
        true
    }
}
