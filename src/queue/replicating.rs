//! A queue as one of several replicas.
//!
//! The leader decides, but changes no message by itself: it proposes [`Operation`]s, and every replica applies those
//! once they are committed. Meanwhile a settled message is like an unacknowledged one, and a new one is not there yet.
//! So a leader that is deposed has nothing to undo. To a follower every message is handed out, so it dispatches none.

use std::{collections::BTreeMap, ops::Range};

use super::{Queue, consumers::Consumers, dead_letters::DeadLetters, delivery_window::DeliveryWindow, lane::Lane};
use crate::{
    mail::encode_to,
    model::{Message, Timestamp},
    store::{Entry, Operation, QueueMetadata, Store, first_position, lane_of},
};

/// The messages that a leader has proposed and not applied.
#[derive(Default)]
pub(super) struct Proposed {
    by_lane: BTreeMap<u8, u64>,
    pub(super) count: u64,
    pub(super) body_size: u64,
}

/// How far another replica has been given this one's messages.
pub struct Export {
    /// The end of each lane that is left, as it was when the export began. Lowest first.
    ends: Vec<u64>,
    next: u64,
    /// The ends of the other replica's lanes. It needs no message before these.
    pub known: Vec<u64>,
    /// It goes first.
    metadata: Option<QueueMetadata>,
}

impl Proposed {
    pub(super) fn in_lane(&self, number: u8) -> u64 {
        self.by_lane.get(&number).copied().unwrap_or(0)
    }
}

impl Export {
    pub fn is_finished(&self) -> bool {
        self.ends.is_empty() && self.metadata.is_none()
    }
}

impl Queue {
    /// Call it with every entry of the log applied.
    pub fn lead(&mut self, now: Timestamp, store: &Store) {
        let window_ends = self.metadata.latest.as_ref().and_then(|metadata| metadata.window_ends.clone());
        self.take_over(window_ends.as_deref(), store);
        (self.proposed, self.last_used) = (Some(Box::default()), now);
    }

    /// Forgets its clients without a word. They come back to the next leader. Call
    /// [`recall_held`](Self::recall_held) first.
    pub fn follow(&mut self) {
        self.lanes.iter_mut().for_each(Lane::hold_all);
        (self.consumers, self.dead_letters) = (Consumers::new(self.consumers.active_mode()), DeadLetters::default());
        (self.getters, self.browsers, self.getter_is_blocked) = Default::default();
        self.window = DeliveryWindow::default();
        self.proposed = None;
    }

    pub(super) fn is_following(&self) -> bool {
        self.address.is_replicated() && self.proposed.is_none()
    }

    pub(super) fn propose(&mut self, lane: u8, message: Message, now: Timestamp, store: &mut Store) {
        let Some(proposed) = &mut self.proposed else { return };
        let before = proposed.by_lane.entry(lane).or_default();
        let position = self.lanes.numbered(lane).end + *before;
        *before += 1;
        proposed.count += 1;
        proposed.body_size += message.view().body_size();
        store.proposals.add(self.address, &Operation::Enqueue { position, at: now, message });
    }

    /// The log has recorded it already, so a new message is not journaled again until a checkpoint.
    pub fn apply(&mut self, operation: Operation, now: Timestamp, store: &mut Store) {
        match operation {
            Operation::Enqueue { position, at, message } => {
                let lane = self.lanes.holding(position);
                if position < lane.end {
                    return;
                }
                let body_size = message.view().body_size();
                // Its time runs from when it can be delivered, or one with a TTL of 0 never would be.
                let enqueued_at = if self.proposed.is_some() { now } else { at };
                lane.put(position, Entry { message, enqueued_at }, true, store);
                lane.is_recorded = true;
                if let Some(proposed) = &mut self.proposed {
                    proposed.by_lane.entry(lane.number).and_modify(|count| *count -= 1);
                    proposed.count -= 1;
                    proposed.body_size -= body_size;
                } else {
                    (lane.cursor, lane.ready) = (lane.end, 0);
                    lane.count_bytes(&(position..position + 1), false);
                }
            }
            Operation::Settle(positions) => {
                let lane = self.lanes.holding(positions.start);
                if positions.end > lane.end {
                    (lane.end, lane.cursor, lane.is_recorded) = (positions.end, positions.end, true);
                }
                lane.drop_messages(positions, store);
            }
            // A leader has counted these already, and may have counted on since.
            Operation::DeliveryCount(positions, returns) if self.proposed.is_none() => {
                self.lanes.holding(positions.start).redelivered.insert(positions, returns);
            }
            Operation::Park(positions) if self.proposed.is_none() => {
                self.lanes.holding(positions.start).parked.note(positions);
            }
            Operation::Metadata(metadata) => self.metadata.apply(metadata),
            Operation::DeliveryCount(..) | Operation::Park(_) | Operation::LastSequence(..) | Operation::Delete => {}
        }
    }

    /// Lowest lane first.
    pub fn ends(&self) -> Vec<u64> {
        let mut ends: Vec<_> = self.lanes.iter().map(|lane| lane.end).collect();
        ends.reverse();
        ends
    }

    pub fn begin_export(&self) -> Export {
        let metadata = self.metadata.latest.as_deref().filter(|metadata| metadata.serial > 0).cloned();
        Export { ends: self.ends(), next: 0, known: Vec::new(), metadata }
    }

    /// Adds operations to `out` until it has about `size`, the export is finished, or a page must come from the disk.
    pub fn export(&mut self, export: &mut Export, out: &mut Vec<u8>, size: usize, store: &mut Store) {
        if let Some(metadata) = export.metadata.take() {
            encode_to(out, &Operation::Metadata(metadata));
        }
        // Until the log has metadata, the other replica may be of a release that knows no parking.
        let may_export_parked = self.metadata.latest.as_ref().is_some_and(|metadata| metadata.serial > 0);
        while let Some(&end) = export.ends.first().filter(|_| out.len() < size) {
            let lane = self.lanes.holding(end);
            let known = export.known.iter().copied().find(|known| lane_of(*known) == lane.number).unwrap_or(0);
            let from = export.next.max(first_position(lane.number));
            let Some(next) = lane.export_page(from..end, known, may_export_parked, out, store) else { return };
            export.next = next;
            if next == end {
                for (positions, returns) in lane.marks() {
                    encode_to(out, &Operation::DeliveryCount(positions, returns));
                }
                for positions in lane.parked.all().iter().filter(|_| may_export_parked) {
                    encode_to(out, &Operation::Park(positions.clone()));
                }
                export.ends.remove(0);
            }
        }
    }
}

impl Lane {
    /// Describes these positions up to the end of their first page. Gives how far that is, or None if it must wait.
    fn export_page(
        &mut self,
        positions: Range<u64>,
        known: u64,
        is_current: bool,
        out: &mut Vec<u8>,
        store: &mut Store,
    ) -> Option<u64> {
        let index = self.page_index(positions.start);
        let is_needed = |first: u64, end: u64| first < positions.end && end.min(positions.end) > known;
        if self.pages.get(index).is_some_and(|page| is_needed(page.first, page.end()) && page.slots().is_none()) {
            self.load(index, store).then_some(())?;
        }
        let (mut settled_from, mut end) = (positions.start, positions.end);
        let mut settle_before = |position: u64, next: u64, out: &mut Vec<u8>| {
            if settled_from < position {
                encode_to(out, &Operation::Settle(settled_from..position));
            }
            settled_from = next;
        };
        if let Some(page) = self.pages.get(index).filter(|page| page.first < positions.end) {
            end = end.min(page.end());
            if page.live == page.span && end <= known {
                settle_before(page.first, end, out);
                return Some(end);
            }
            let live = (page.first..end).zip(page.dead()).filter(|(at, is_dead)| !is_dead && *at >= positions.start);
            for (position, _) in live {
                settle_before(position, position + 1, out);
                let slot = page.slots().and_then(|slots| slots[(position - page.first) as usize].clone());
                if let Some(Entry { message, enqueued_at }) = slot.filter(|_| position >= known) {
                    let message = if is_current { message } else { message.without_envelope() };
                    encode_to(out, &Operation::Enqueue { position, at: enqueued_at, message });
                }
            }
        }
        settle_before(end, end, out);
        Some(end)
    }
}
