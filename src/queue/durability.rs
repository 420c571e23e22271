//! What a lane records so that it survives a restart, and how it comes back.

use std::{mem, time::Duration};

use super::{
    delivery_window::LaneWindow,
    lane::Lane,
    page::{Page, Task, memory_of},
    ttl_history::TtlHistory,
};
use crate::store::{QueueMetadata, RecoveredLane, Store, first_position, lane_of};

/// A checkpoint journals a page's old messages again if they are less than this many small segments.
const CARRIED_SEGMENTS_MAX: usize = 8;

impl Lane {
    /// It has no ready message until it is [rewound](Self::rewind).
    pub(super) fn recover(&mut self, recovered: RecoveredLane, store: &mut Store) {
        let RecoveredLane { segments, entries, settled, delivered, delivered_end, parked } = recovered;
        let mut entries = entries.into_iter().peekable();
        for summary in segments.values().map(Some).chain([None]) {
            let before = summary.map_or(u64::MAX, |summary| summary.id.first);
            while let Some((position, entry)) = entries.next_if(|(position, _)| *position < before) {
                self.put(position, entry, true, store);
            }
            let Some(summary) = summary else { break };
            let mut page = Page::recovered(summary);
            page.shared_body = summary.shared_body.map(|stored| store.shared_bodies.recovered(stored));
            settled.overlapping(summary.positions()).for_each(|positions| page.remove(positions));
            self.end = page.end();
            if page.live > 0 { self.pages.push_back(page) } else { page.discard(self.queue, store) }
        }
        // A new message must not take a position that an old record speaks of, even a transient message's.
        self.end = self.end.max(delivered_end).max(settled.last().map_or(0, |positions| positions.end));
        self.redelivered = delivered;
        // These do not move the end. A snapshot may name messages that the log has yet to bring.
        for positions in parked {
            self.parked.note(positions);
        }
        (self.end_at_rotation, self.is_recorded) = (self.end, true);
        self.hold_all();
    }

    /// Treats every message as handed out.
    pub(super) fn hold_all(&mut self) {
        self.cursor = self.end;
        self.ready = 0;
        self.requeued.clear();
        self.at_back.clear();
        self.parked.take_all();
        self.set_counts_bytes(self.ready_bytes.is_some());
    }

    /// Makes every message ready that is not parked. Those within `window_ends` are marked redelivered, or all if
    /// there are none.
    pub(super) fn rewind(&mut self, window_ends: Option<&[u64]>) {
        let present = self.positions();
        self.cursor = present.start;
        for noted in mem::take(&mut self.parked).all().iter() {
            for positions in self.live_among(noted) {
                if self.cursor < positions.start {
                    self.requeued.extend(self.live_among(&(self.cursor..positions.start)));
                }
                self.cursor = positions.end;
                self.parked.add(positions);
            }
        }
        self.ready = self.pages.iter().map(|page| u64::from(page.live)).sum::<u64>() - self.parked.count();
        self.known_expiry = None;
        self.set_counts_bytes(self.ready_bytes.is_some());

        let own_end = |ends: &[u64]| ends.iter().copied().find(|end| lane_of(*end) == self.number).unwrap_or(0);
        let in_window = present.start..window_ends.map_or(present.end, own_end).min(present.end);
        let marks: Vec<_> = self.marks().collect();
        self.redelivered.clear();
        if !in_window.is_empty() {
            self.redelivered.insert(in_window, 0);
        }
        self.redelivered.extend(marks);
        self.window = LaneWindow::default();
        self.window.delivered_end = self.redelivered.last_range_value().map_or(0, |(positions, _)| positions.end);
    }

    /// If `ttl` is not the stored one, it has changed since the lane got its messages.
    pub(super) fn restore_ttl(&mut self, stored: &QueueMetadata, ttl: Option<Duration>, clock_offset: i64) {
        self.ttl = TtlHistory::restore(stored, self.positions(), clock_offset);
        self.ttl.change(ttl, self.positions());
    }

    pub(super) fn note_rotation(&mut self) {
        self.end_at_rotation = self.end;
    }

    /// Records all that the old journals say about this lane, so that they can go in any order.
    pub(super) fn checkpoint(&mut self, store: &mut Store) {
        if !self.is_recorded {
            return;
        }
        let mut settled_from = first_position(self.number);
        for page in self.pages.iter_mut().filter(|page| page.is_durable) {
            let is_whole = page.live == page.span;
            let live = (page.first..).zip(page.dead()).filter(|(_, is_dead)| !is_dead).map(|(position, _)| position);
            for position in live.take(if is_whole { 1 } else { usize::MAX }) {
                if position > settled_from {
                    store.record_settled(self.queue, settled_from..position);
                }
                settled_from = if is_whole { page.end() } else { position + 1 };
            }
            if page.segment.is_some() || page.task != Task::None {
                continue;
            }
            let old = || {
                let old = page.entries().take_while(|(position, _)| *position < self.end_at_rotation);
                old.filter(|(_, entry)| entry.message.view().is_persistent())
            };
            if old().map(|(_, it)| memory_of(&it.message)).sum::<usize>()
                < CARRIED_SEGMENTS_MAX * store.limits.segment_min
            {
                old().for_each(|(position, entry)| store.record_enqueued(self.queue, position, entry));
            } else {
                page.write(self.queue, store);
            }
        }
        if self.end > settled_from {
            store.record_settled(self.queue, settled_from..self.end);
        }
        for (positions, returns) in self.marks() {
            store.record_delivered(self.queue, positions, returns);
        }
        for positions in self.parked.all().iter() {
            store.record_parked(self.queue, positions.clone());
        }
    }

    /// For a clean stop. After a crash, the delivery window says what may have been delivered.
    pub(super) fn record_deliveries(&self, store: &mut Store) {
        if self.is_recorded {
            for (positions, returns) in self.delivered() {
                store.record_delivered(self.queue, positions, returns);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::QueueAddress,
        store::{Limits, Operation, RecoveredQueue},
    };

    #[test]
    fn replica_that_restarts_after_a_snapshot_still_takes_the_messages_before_a_parked_one() {
        let mut recovered = RecoveredQueue::default();
        recovered.replay(Operation::Settle(0..3));
        recovered.replay(Operation::Park(9..10));
        let mut lane = Lane::new(QueueAddress::new(0, 1, true), 0, false, None);
        lane.recover(recovered.lanes.remove(&0).unwrap(), &mut Store::new(Limits::new(1 << 30, 1)));
        assert_eq!(lane.end, 3);
        assert!(lane.parked.all().contains(&9));
    }
}
