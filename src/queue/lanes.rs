//! A queue's lanes, one for each priority that it has seen. Most queues have only one.

use std::{ops::Range, time::Duration};

use super::lane::Lane;
use crate::{model::QueueAddress, store::lane_of};

pub(super) struct Lanes {
    queue: QueueAddress,
    /// Counting the bytes of ready bodies costs a pass over them, so only a queue with a limit on them does.
    counts_bytes: bool,
    ttl: Option<Duration>,
    /// Highest priority first.
    all: Vec<Lane>,
    /// The position of a message that goes next whatever its priority, as long as it is at the front of its lane.
    promoted: Option<u64>,
}

impl Lanes {
    pub(super) fn new(queue: QueueAddress) -> Self {
        Self { queue, counts_bytes: false, ttl: None, all: Vec::new(), promoted: None }
    }

    pub(super) fn set_counts_bytes(&mut self, counts_bytes: bool) {
        if std::mem::replace(&mut self.counts_bytes, counts_bytes) != counts_bytes {
            self.all.iter_mut().for_each(|lane| lane.set_counts_bytes(counts_bytes));
        }
    }

    /// `proposed` gives the number of messages that a lane has accepted and does not have yet.
    pub(super) fn set_ttl(&mut self, ttl: Option<Duration>, proposed: impl Fn(u8) -> u64) {
        self.ttl = ttl;
        for lane in &mut self.all {
            let present = lane.positions();
            lane.ttl.change(ttl, present.start..present.end + proposed(lane.number));
        }
    }

    #[inline(always)]
    pub(super) fn numbered(&mut self, number: u8) -> &mut Lane {
        if self.all.first().is_some_and(|lane| lane.number == number) {
            &mut self.all[0]
        } else {
            self.find_or_add(number)
        }
    }

    fn find_or_add(&mut self, number: u8) -> &mut Lane {
        let index = self.all.iter().position(|lane| lane.number <= number).unwrap_or(self.all.len());
        if self.all.get(index).is_none_or(|lane| lane.number != number) {
            self.all.reserve_exact(1);
            self.all.insert(index, Lane::new(self.queue, number, self.counts_bytes, self.ttl));
        }
        &mut self.all[index]
    }

    #[inline]
    pub(super) fn holding(&mut self, position: u64) -> &mut Lane {
        self.numbered(lane_of(position))
    }

    /// The lane with the queue's next message.
    #[inline]
    pub(super) fn first_ready(&mut self) -> Option<&mut Lane> {
        if let Some(position) = self.promoted {
            return self.promoted_or_first_ready(position);
        }
        self.all.iter_mut().find(|lane| lane.ready > 0)
    }

    #[cold]
    fn promoted_or_first_ready(&mut self, position: u64) -> Option<&mut Lane> {
        let index = self.all.iter().position(|lane| lane.ready > 0 && lane.front_position() == position);
        self.promoted = index.and(self.promoted);
        self.all.iter_mut().skip(index.unwrap_or(0)).find(|lane| lane.ready > 0)
    }

    /// If their lane has no new message, a lower one gets a turn. A failing message would otherwise block all below it.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) {
        let number = lane_of(positions.start);
        let own = self.numbered(number);
        own.requeue_at_back(positions);
        if own.cursor == own.end
            && let Some(lower) = self.all.iter().find(|lane| lane.number < number && lane.ready > 0)
        {
            self.promoted = Some(lower.front_position());
        }
    }

    pub(super) fn parked(&self) -> u64 {
        self.all.iter().map(|lane| lane.parked.count()).sum()
    }

    #[inline]
    pub(super) fn ready(&self) -> u64 {
        self.all.iter().map(|lane| lane.ready).sum()
    }

    pub(super) fn ready_bytes(&self) -> u64 {
        self.all.iter().filter_map(|lane| lane.ready_bytes).sum()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.all.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.all.iter_mut()
    }
}
