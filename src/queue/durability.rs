//! What a lane records so that it survives a restart, and how it comes back.

use super::{
    lane::Lane,
    page::{Page, Task, memory_of},
};
use crate::store::{RecoveredLane, Store, first_position};

/// A checkpoint journals a page's old messages again if they are less than this many small segments.
const CARRIED_SEGMENTS_MAX: usize = 8;

impl Lane {
    pub(super) fn recover(&mut self, recovered: RecoveredLane, store: &mut Store) {
        let RecoveredLane { segments, entries, settled, delivered, delivered_end } = recovered;
        let mut entries = entries.into_iter().peekable();
        for summary in segments.values().map(Some).chain([None]) {
            let before = summary.map_or(u64::MAX, |summary| summary.id.first);
            while let Some((position, entry)) = entries.next_if(|(position, _)| *position < before) {
                self.put(position, entry, true, store);
            }
            let Some(summary) = summary else { break };
            let mut page = Page::recovered(summary);
            page.twin = summary.twin.map(|stored| store.twins.recovered(stored));
            settled.overlapping(summary.positions()).for_each(|positions| page.remove(positions));
            (self.end, self.ready) = (page.end(), self.ready + u64::from(page.live));
            if let Some(total) = &mut self.ready_bytes {
                page.ready_bytes = page.body_size;
                *total += page.ready_bytes;
            }
            if page.live > 0 { self.pages.push_back(page) } else { page.discard(self.queue, store) }
        }
        // A new message must not take a position that an old record speaks of, even a transient message's.
        self.end = self.end.max(delivered_end).max(settled.last().map_or(0, |positions| positions.end));
        self.cursor = self.pages.front().map_or(self.end, |page| page.first);
        let clipped = delivered.iter().map(|(it, returns)| (it.start.max(self.cursor)..it.end.min(self.end), *returns));
        self.redelivered = clipped.filter(|(positions, _)| !positions.is_empty()).collect();
        (self.end_at_rotation, self.is_recorded) = (self.end, true);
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
        for (positions, returns) in self.redelivered.iter().filter(|(_, returns)| **returns > 0) {
            store.record_delivered(self.queue, positions.clone(), *returns);
        }
    }

    /// For a clean stop. After a crash, every message counts as delivered.
    pub(super) fn record_deliveries(&self, store: &mut Store) {
        if let Some(first_page) = self.pages.front().filter(|_| self.is_recorded) {
            let handed_out = first_page.first.min(self.cursor)..self.cursor;
            for positions in self.requeued.gaps(&handed_out).chain(self.redelivered.iter().map(|(it, _)| it.clone())) {
                store.record_delivered(self.queue, positions, 0);
            }
        }
    }
}
