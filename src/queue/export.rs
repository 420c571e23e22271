//! Describes a queue's present state as operations, for a replica that needs a snapshot.

use std::ops::Range;

use super::messages::Messages;
use crate::{
    log::LogExport,
    mail::encode_to,
    model::Timestamp,
    store::{OperationCow, QueueMetadata, Store, first_position, priority_of},
};

/// A list of settled positions has at most this many ranges for each priority. They merge as the front is consumed.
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
    pub(super) fn new(messages: &Messages) -> Self {
        Self {
            metadata: messages.metadata().filter(|metadata| metadata.serial > 0).cloned(),
            logs: messages.levels.all().iter().map(|level| LogExport::new(level.log())).collect(),
            known: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.logs.is_empty() && self.metadata.is_none()
    }

    pub(super) fn advance(&mut self, messages: &mut Messages, out: &mut Vec<u8>, size: usize, store: &mut Store) {
        if let Some(metadata) = self.metadata.take() {
            encode_to(out, &OperationCow::Metadata(metadata));
        }
        // Until the Raft log has metadata, the other replica may be of a release that reads only format 4.
        let reads_all_operations = messages.metadata_serial() > 0;
        while out.len() < size
            && let Some(export) = self.logs.last_mut()
        {
            let priority = export.priority();
            let known = end_among(&self.known, priority);
            let emit = |operation: OperationCow<'_>| {
                if reads_all_operations {
                    encode_to(out, &operation);
                } else if let Some(older) = operation.for_format_4() {
                    encode_to(out, &older);
                }
            };
            if !messages.levels.with_priority(priority).export(export, known, store, emit) {
                return;
            }
            self.logs.pop_if(|export| export.is_finished());
        }
    }
}

pub(super) fn has_messages_beyond(messages: &Messages, ends: &[u64]) -> bool {
    let mut logs = messages.levels.all().iter().map(|level| level.log());
    logs.any(|log| log.next_message(end_among(ends, log.priority())).is_some())
}

pub(super) fn settled_positions(messages: &Messages) -> Vec<Range<u64>> {
    let mut settled = Vec::new();
    for log in messages.levels.all().iter().map(|level| level.log()) {
        let mut next = first_position(log.priority());
        let runs = log.runs_among(next..log.end()).chain(Some(log.end()..log.end()));
        let gaps = runs.map(|run| std::mem::replace(&mut next, run.end)..run.start);
        settled.extend(gaps.filter(|gap| !gap.is_empty()).take(SETTLED_RANGES_MAX));
    }
    settled
}

pub(super) fn drop_settled(messages: &mut Messages, settled: Vec<Range<u64>>, now: Timestamp, store: &mut Store) {
    for positions in settled {
        let log = messages.levels.holding(positions.start).log();
        // The end must not move, or the follower would skip the unsettled messages that it has yet to get.
        let positions = positions.start..positions.end.min(log.end());
        if log.next_message(positions.start).is_some_and(|first| first < positions.end) {
            messages.apply_committed(OperationCow::Settle(positions), now, store);
        }
    }
}

fn end_among(ends: &[u64], priority: u8) -> u64 {
    ends.iter().copied().find(|end| priority_of(*end) == priority).unwrap_or(0)
}
