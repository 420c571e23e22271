//! The logs that no consumer reads: those with a queue's delayed messages, and the one with its de-duplication keys.
//!
//! They are stored, replicated and backed up like the log of a priority.

use crate::{
    log::Log,
    model::{Due, QueueAddress},
    store::{LogId, Operation, OperationCow, Store},
};

pub(super) struct InternalLogs {
    queue: QueueAddress,
    /// These are in order of id. A log stays when it is empty, so that no position is used twice.
    all: Vec<Log>,
    /// Delayed messages with a lower arrival are marked redelivered when they are due.
    pub(super) marked_arrivals_end: u64,
}

impl InternalLogs {
    pub(super) fn new(queue: QueueAddress) -> Self {
        Self { queue, all: Vec::new(), marked_arrivals_end: 0 }
    }

    pub(super) fn convert(&mut self, queue: QueueAddress, store: &mut Store) {
        self.queue = queue;
        for log in &mut self.all {
            log.convert(queue, store);
        }
    }

    pub(super) fn all(&self) -> &[Log] {
        &self.all
    }

    pub(super) fn all_mut(&mut self) -> &mut [Log] {
        &mut self.all
    }

    pub(super) fn with_delayed_messages(&self) -> impl Iterator<Item = &Log> {
        self.all.iter().filter(|log| log.id().has_delayed_messages())
    }

    /// Every delayed message that a restart or a new leader finds has a lower arrival.
    pub(super) fn arrivals_end(&self) -> u64 {
        let positions_used: u64 = self.with_delayed_messages().map(|log| log.end() - log.id().first_position()).sum();
        positions_used.saturating_mul(Due::ARRIVALS_PER_POSITION)
    }

    pub(super) fn get(&self, id: LogId) -> Option<&Log> {
        self.all.binary_search_by_key(&id, Log::id).ok().map(|index| &self.all[index])
    }

    pub(super) fn get_or_add(&mut self, id: LogId) -> &mut Log {
        let index = self.all.binary_search_by_key(&id, Log::id).unwrap_or_else(|index| {
            self.all.reserve_exact(1);
            self.all.insert(index, Log::new(self.queue, id));
            index
        });
        &mut self.all[index]
    }

    pub(super) fn apply(&mut self, operation: OperationCow<'_>, store: &mut Store) {
        match operation {
            Operation::Enqueue { position, at, message } => {
                let log = self.get_or_add(LogId::of(position));
                // A replica may have the message from a snapshot already.
                if position >= log.end() {
                    log.append(position, message, at, store);
                }
            }
            Operation::Settle(positions) => self.get_or_add(LogId::of(positions.start)).remove(positions, store),
            _ => {}
        }
    }

    pub(super) fn discard(self, store: &mut Store) {
        for log in self.all {
            log.discard(store);
        }
    }
}
