//! Shows an operator a queue's ready or parked messages, and leaves them as they are.

use std::ops::Range;

use super::{Context, Queue, lane::Lane};
use crate::{
    mail::{Found, Reply},
    model::{ChannelAddress, for_consumer},
    store::{Store, lane_of},
};

/// An answer ends with the message that passes this size, so that it pins little memory.
const SIZE_MAX: usize = 32 << 20;

/// It may have to wait for pages from the disk, while the queue goes on.
pub(super) struct Browser {
    pub(super) from: ChannelAddress,
    subset: Subset,
    skip: u64,
    count: usize,
    /// The position that it waits at.
    resume_at: Option<u64>,
    found: Vec<Found>,
    size: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subset {
    Ready,
    Parked,
}

impl Queue {
    pub fn browse(&mut self, from: ChannelAddress, subset: Subset, skip: u64, count: u32) {
        let count = count as usize;
        self.browsers.push(Browser { from, subset, skip, count, resume_at: None, found: Vec::new(), size: 0 });
    }

    pub(super) fn answer_browsers(&mut self, context: &mut Context<'_>) {
        let (ready, parked) = (self.lanes.ready(), self.lanes.parked());
        let is_done = |browser: &mut Browser| self.lanes.iter_mut().all(|lane| browser.look_at(lane, context.store));
        for browser in self.browsers.extract_if(.., is_done) {
            let ready = if browser.subset == Subset::Parked { parked } else { ready };
            context.outbox.reply(browser.from, Reply::Found { messages: browser.found, ready });
        }
    }
}

impl Browser {
    /// Returns false if it has to wait.
    fn look_at(&mut self, lane: &mut Lane, store: &mut Store) -> bool {
        while let Some(position) = self.look_until_missing(lane) {
            self.resume_at = Some(position);
            if !lane.load(lane.page_index(position), store) {
                return false;
            }
        }
        true
    }

    fn look_until_missing(&mut self, lane: &Lane) -> Option<u64> {
        let start = match self.resume_at {
            Some(position) if lane_of(position) < lane.number => return None,
            Some(position) if lane_of(position) == lane.number => position,
            _ => 0,
        };
        let mut runs: Vec<_> = match self.subset {
            Subset::Ready => lane.ready_positions().collect(),
            Subset::Parked => lane.parked.waiting().iter().cloned().collect(),
        };
        // Messages that were requeued at the back are not in order of position.
        if let Some(index) = runs.iter().position(|run| run.contains(&start) && self.resume_at.is_some()) {
            runs.drain(..index);
            runs[0].start = start;
        } else {
            runs.retain(|run| run.start >= start);
        }
        runs.iter().find_map(|positions| self.look_among(positions, lane))
    }

    /// Gives the position at which a page is missing, if one is.
    fn look_among(&mut self, positions: &Range<u64>, lane: &Lane) -> Option<u64> {
        for page in lane.pages_among(positions) {
            if self.is_satisfied() {
                break;
            }
            if let Some(rest) = self.skip.checked_sub(page.live_among(positions)) {
                self.skip = rest;
                continue;
            }
            let first = positions.start.max(page.first);
            let Some(slots) = page.slots() else { return Some(first) };
            let entries =
                (first..).zip(&slots[page.indices_of(positions)]).filter_map(|(at, slot)| Some((at, slot.as_ref()?)));
            for (position, entry) in entries.skip(std::mem::take(&mut self.skip) as usize) {
                let returns = lane.redelivered.get(&position).copied();
                let message = for_consumer(&entry.message, returns.unwrap_or(0)).into_owned();
                self.size += message.view().size();
                self.found.push(Found { message, position, redelivered: returns.is_some() });
                if self.is_satisfied() {
                    break;
                }
            }
        }
        None
    }

    fn is_satisfied(&self) -> bool {
        self.found.len() >= self.count || self.size >= SIZE_MAX
    }
}
