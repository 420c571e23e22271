//! Describes a queue's present state as operations, for a replica that needs a snapshot.

use std::ops::Range;

use super::messages::Messages;
use crate::{
    log::LogExport,
    mail::encode_to,
    model::Timestamp,
    store::{LogId, OperationCow, QueueMetadata, Store},
};

/// A list of settled positions has at most this many ranges for each log. They merge as the front is consumed.
const SETTLED_RANGES_MAX: usize = 4096;

/// How far another replica has been given this one's messages.
pub struct Export {
    /// The metadata is sent before any message.
    metadata: Option<QueueMetadata>,
    /// The logs are sent from the back of this list.
    logs: Vec<LogExport>,
    /// The ends of the other replica's logs. It needs no message before these.
    pub known: Vec<u64>,
}

impl Export {
    pub fn new(messages: &Messages) -> Self {
        Self {
            metadata: messages.metadata().filter(|metadata| metadata.serial > 0).cloned(),
            logs: messages.levels.logs().map(LogExport::new).collect(),
            known: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.logs.is_empty() && self.metadata.is_none()
    }

    /// Adds operations to `out` until it has about `size`, the export is finished, or a message has to be loaded.
    pub fn advance(&mut self, messages: &mut Messages, out: &mut Vec<u8>, size: usize, store: &mut Store) {
        if let Some(metadata) = self.metadata.take() {
            encode_to(out, &OperationCow::Metadata(metadata));
        }
        // Until the Raft log has metadata, the other replica may be of a release that reads only format 4.
        let reads_all_operations = messages.has_newer_formats();
        while out.len() < size
            && let Some(export) = self.logs.last_mut()
        {
            let id = export.id();
            let mut emit = |operation: OperationCow<'_>| {
                if reads_all_operations {
                    encode_to(out, &operation);
                } else if let Some(older) = operation.for_format_4() {
                    encode_to(out, &older);
                }
            };
            if !export.advance(messages.levels.log_mut(id), end_among(&self.known, id), store, &mut emit) {
                return;
            }
            if export.is_finished() && !id.is_internal() {
                messages.levels.holding(id.first_position()).restatements().for_each(emit);
            }
            self.logs.pop_if(|export| export.is_finished());
        }
    }
}

/// Whether there is any message that a replica lacks if its logs have these `ends`.
pub fn has_messages_beyond(messages: &Messages, ends: &[u64]) -> bool {
    messages.levels.logs().any(|log| log.next_message(end_among(ends, log.id())).is_some())
}

/// Gives the oldest ranges of positions whose messages are settled.
pub fn settled_positions(messages: &Messages) -> Vec<Range<u64>> {
    let mut settled = Vec::new();
    for log in messages.levels.logs() {
        let mut next = log.id().first_position();
        let runs = log.runs_among(next..log.end()).chain(Some(log.end()..log.end()));
        let gaps = runs.map(|run| std::mem::replace(&mut next, run.end)..run.start);
        settled.extend(gaps.filter(|gap| !gap.is_empty()).take(SETTLED_RANGES_MAX));
    }
    settled
}

/// Drops the messages that a follower has among another replica's [`settled_positions`].
pub fn drop_settled(messages: &mut Messages, settled: Vec<Range<u64>>, now: Timestamp, store: &mut Store) {
    for positions in settled {
        let log = messages.levels.log_mut(LogId::of(positions.start));
        // The end must not move, or the follower would skip the unsettled messages that it has yet to get.
        let positions = positions.start..positions.end.min(log.end());
        if log.next_message(positions.start).is_some_and(|first| first < positions.end) {
            messages.apply_committed(OperationCow::Settle(positions), now, store);
        }
    }
}

fn end_among(ends: &[u64], log: LogId) -> u64 {
    ends.iter().copied().find(|end| LogId::of(*end) == log).unwrap_or(0)
}
