//! Sorts what the files say about one queue into the order in which a running queue would have learnt it.
//!
//! Journals have no order among themselves, and most of their messages are settled. So recovery goes over them twice:
//! first for the settlements, and then for the messages that remain. Only those take memory.

use std::{collections::BTreeMap, iter, ops::Range};

use rangemap::{RangeMap, RangeSet};

use super::{DedupKey, Entry, Holes, LogId, Operation, QueueMetadata, SPAN_MAX, SegmentSummary, WalPlace, holes};
use crate::model::Timestamp;

#[derive(Default)]
pub struct RecoveredQueue {
    logs: BTreeMap<LogId, RecoveredLog>,
    /// These are the queue's WAL records, by serial. They have every message that the journals saw, so they stay on
    /// disk.
    pub wal: BTreeMap<u64, WalPlace>,
    pub metadata: Option<QueueMetadata>,
    /// Unless this is set, messages may have been delivered beyond the window in the metadata.
    pub is_window_reliable: bool,
    /// If this is set, a local queue has recorded each delivery.
    pub stopped_cleanly: bool,
    /// These are the contents of the segments of [`LogId::KEYS`], by position. A queue needs its keys from the start.
    pub key_lists: BTreeMap<u64, Entry>,
    /// Each has the keys that follow the last list in one journal, and the time of the latest.
    pub unlisted_keys: Vec<(Vec<DedupKey>, Timestamp)>,
}

pub enum RecoveredItem {
    Segment(SegmentSummary),
    Operation(Operation),
}

#[derive(Default)]
struct RecoveredLog {
    /// These are keyed by first position. Each has its own settlements as holes, which take a bit each.
    segments: BTreeMap<u64, SegmentSummary>,
    /// These unsettled messages are in no segment.
    entries: BTreeMap<u64, Entry>,
    /// These settlements reach beyond any one segment.
    settled: RangeSet<u64>,
    /// These are the holes of pages that have no segment, keyed by first position. They also take a bit each.
    holes: BTreeMap<u64, Holes>,
    delivery_counts: RangeMap<u64, u32>,
    parked: RangeSet<u64>,
    retries: RangeMap<u64, Timestamp>,
    /// A new message must not take a position that an old record names, even if that was a transient message's.
    end: u64,
}

impl RecoveredQueue {
    pub fn has_messages_on_record(&self) -> bool {
        !self.logs.is_empty()
    }

    pub fn message_count(&self) -> u64 {
        let logs = || self.logs.iter().filter(|(id, _)| **id != LogId::KEYS).map(|(_, log)| log);
        let in_segments = logs().flat_map(|log| log.segments.values()).map(|it| u64::from(it.live));
        in_segments.chain(logs().map(|log| log.entries.len() as u64)).sum()
    }

    /// Returns whether no message is at this position, and none has been settled there.
    pub fn is_vacant(&self, position: u64) -> bool {
        let log = self.logs.get(&LogId::of(position));
        self.needs(position) && log.is_none_or(|log| !log.entries.contains_key(&position))
    }

    /// Takes an operation that is committed. The result is the same in any order.
    pub fn add(&mut self, operation: Operation) {
        match operation {
            Operation::Enqueue { position, at, message } => {
                if self.needs(position) {
                    self.log(position).entries.entry(position).or_insert(Entry { message, enqueued_at: at });
                }
            }
            Operation::Settle(positions) => self.log(positions.start).settle(positions),
            Operation::DeliveryCount(positions, count) => {
                raise(&mut self.log(positions.start).delivery_counts, positions, count);
            }
            // This does not move the end, because a snapshot may name messages that the Raft log has yet to bring.
            Operation::Park(positions) => self.log(positions.start).parked.insert(positions),
            Operation::Retry(positions, due) => raise(&mut self.log(positions.start).retries, positions, due),
            Operation::Metadata(metadata) => {
                if metadata.replaces(self.metadata.as_ref()) {
                    self.metadata = Some(metadata);
                }
            }
            Operation::LastSequence(..) | Operation::Delete | Operation::Reject(_) => {}
        }
    }

    /// Call it for an operation that is in the Raft log with no record of its commit. A segment may have reached the
    /// disk before that record did, and proves that the messages before its own were committed.
    pub fn add_if_proven(&mut self, operation: Operation) {
        if let Operation::Enqueue { position, .. } = operation
            && self.logs.get(&LogId::of(position)).is_some_and(|log| log.segments.range(position..).next().is_some())
        {
            self.add(operation);
        }
    }

    /// Returns each log's segments and messages by position, and then what is known about them. The metadata is
    /// not among the items.
    pub fn into_items(self) -> impl Iterator<Item = RecoveredItem> {
        self.logs.into_values().flat_map(RecoveredLog::into_items)
    }

    /// Call it before any operation is added. An error has the segment that the new one overlaps.
    pub(super) fn add_segment(&mut self, summary: SegmentSummary) -> Result<(), &SegmentSummary> {
        let (positions, segments) = (summary.positions(), &mut self.log(summary.id.first).segments);
        match segments.range(..positions.end).next_back() {
            Some((&first, other)) if other.positions().end > positions.start => Err(&segments[&first]),
            _ => {
                segments.insert(positions.start, summary);
                Ok(())
            }
        }
    }

    /// Takes the stored `bits` of a page that begins at `first`. Call it before any message is added.
    pub(super) fn add_holes(&mut self, first: u64, bits: &[u8]) {
        let log = self.log(first);
        for positions in holes::runs(first, bits) {
            if !log.settle_in_segments(&positions) {
                let holes = log.holes.entry(first).or_default();
                for position in positions {
                    holes.insert((position - first) as usize, SPAN_MAX);
                }
            }
        }
    }

    /// Returns whether a message at this position is neither settled nor in a segment.
    fn needs(&self, position: u64) -> bool {
        let Some(log) = self.logs.get(&LogId::of(position)) else { return true };
        let segment = log.segments.range(..=position).next_back();
        let is_in_segment = segment.is_some_and(|(_, summary)| position < summary.positions().end);
        let mut pages = log.holes.range(position.saturating_sub(SPAN_MAX.into())..=position);
        let is_hole = pages.any(|(first, holes)| holes.contains((position - first) as usize));
        !is_in_segment && !is_hole && !log.settled.contains(&position)
    }

    /// Keeps new messages from taking these positions.
    pub(super) fn reserve(&mut self, positions: &Range<u64>) {
        let log = self.log(positions.start);
        log.end = log.end.max(positions.end);
    }

    fn log(&mut self, position: u64) -> &mut RecoveredLog {
        self.logs.entry(LogId::of(position)).or_default()
    }
}

impl RecoveredLog {
    fn settle(&mut self, positions: Range<u64>) {
        if !self.settle_in_segments(&positions) {
            self.entries.extract_if(positions.clone(), |_, _| true).for_each(drop);
            self.settled.insert(positions);
        }
    }

    /// Returns whether one segment covers all the positions.
    fn settle_in_segments(&mut self, positions: &Range<u64>) -> bool {
        self.end = self.end.max(positions.end);
        let mut is_within_a_segment = false;
        for (_, summary) in self.segments.range_mut(..positions.end).rev() {
            let own = summary.positions();
            if own.end <= positions.start {
                break;
            }
            summary.settle(positions);
            is_within_a_segment = own.start <= positions.start && positions.end <= own.end;
        }
        is_within_a_segment
    }

    fn into_items(self) -> impl Iterator<Item = RecoveredItem> {
        let after_segments = self.segments.last_key_value().map_or(0, |(_, summary)| summary.positions().end);
        let after_entries = self.entries.last_key_value().map_or(0, |(position, _)| position + 1);
        let is_end_empty = self.end > after_segments.max(after_entries);

        let (mut segments, mut entries) = (self.segments.into_values().peekable(), self.entries.into_iter().peekable());
        let messages = iter::from_fn(move || {
            let next_segment = segments.peek().map_or(u64::MAX, |summary| summary.id.first);
            match entries.next_if(|(position, _)| *position < next_segment) {
                Some((position, Entry { message, enqueued_at })) => {
                    Some(RecoveredItem::Operation(Operation::Enqueue { position, at: enqueued_at, message }))
                }
                None => segments.next().map(RecoveredItem::Segment),
            }
        });
        let end = is_end_empty.then(|| Operation::Settle(self.end - 1..self.end));
        let counts =
            self.delivery_counts.into_iter().map(|(positions, count)| Operation::DeliveryCount(positions, count));
        let parked = self.parked.into_iter().map(Operation::Park);
        let retries = self.retries.into_iter().map(|(positions, due)| Operation::Retry(positions, due));
        messages.chain(end.into_iter().chain(counts).chain(parked).chain(retries).map(RecoveredItem::Operation))
    }
}

/// Applies a delivery count or a retry's time. The highest wins, so that the order of operations does not matter.
pub fn raise<Value: Copy + Ord>(values: &mut RangeMap<u64, Value>, positions: Range<u64>, value: Value) {
    let higher = values.overlapping(&positions).filter(|(_, known)| **known > value);
    let higher: Vec<_> = higher.map(|(positions, known)| (positions.clone(), *known)).collect();
    values.insert(positions, value);
    values.extend(higher);
}
