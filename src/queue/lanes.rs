//! A queue's lanes, one for each priority that it has seen. Most queues have only one.

use super::lane::Lane;
use crate::{model::QueueAddress, store::lane_of};

pub(super) struct Lanes {
    queue: QueueAddress,
    /// Counting the bytes of ready bodies costs a pass over them, so only a queue with a limit on them does.
    counts_bytes: bool,
    /// Highest priority first.
    all: Vec<Lane>,
}

impl Lanes {
    pub(super) fn new(queue: QueueAddress) -> Self {
        Self { queue, counts_bytes: false, all: Vec::new() }
    }

    pub(super) fn set_counts_bytes(&mut self, counts_bytes: bool) {
        if std::mem::replace(&mut self.counts_bytes, counts_bytes) != counts_bytes {
            self.all.iter_mut().for_each(|lane| lane.set_counts_bytes(counts_bytes));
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
            self.all.insert(index, Lane::new(self.queue, number, self.counts_bytes));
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
        self.all.iter_mut().find(|lane| lane.ready > 0)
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
