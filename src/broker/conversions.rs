//! Stores the transient messages that converted queues already had, a step at a time, while the queues go on serving.

use std::time::Duration;

use super::table::QueueTable;
use crate::{
    mail::{Outbox, Request},
    model::{QueueAddress, Timestamp},
    store::Store,
};

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Conversions {
    all: Vec<Conversion>,
    /// This is the serial of the last append that has been reported with all its messages.
    journaled_through: u64,
    /// A write has failed, so nothing is tried before this time.
    retry_at: Option<Timestamp>,
}

struct Conversion {
    queue: QueueAddress,
    /// The next step waits for the append with this serial.
    append: u64,
    /// The next step begins at this position. `None` means that only the append is left.
    next: Option<u64>,
}

impl Conversions {
    /// The queue has just recorded its deliveries. Those must reach the disk before any of the messages does.
    pub(super) fn add(&mut self, queue: QueueAddress, store: &mut Store) {
        self.all.push(Conversion { queue, append: store.await_sync(), next: Some(0) });
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        self.journaled_through = serial;
    }

    pub(super) fn note_failure(&mut self, now: Timestamp) {
        self.retry_at = Some(now + RETRY_DELAY);
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.retry_at
    }

    #[inline]
    pub(super) fn advance(&mut self, table: &mut QueueTable, store: &mut Store, outbox: &mut Outbox, now: Timestamp) {
        self.retry_at.take_if(|due| *due <= now);
        if !self.all.is_empty() && self.retry_at.is_none() {
            let journaled_through = self.journaled_through;
            self.all.retain_mut(|it| it.append > journaled_through || it.step(table, store, outbox));
        }
    }
}

impl Conversion {
    /// Returns whether it needs another step.
    #[cold]
    fn step(&mut self, table: &mut QueueTable, store: &mut Store, outbox: &mut Outbox) -> bool {
        let Some(queue) = table.stored(self.queue) else { return false };
        let Some(from) = self.next else {
            queue.end_conversion();
            // In a cluster, the queue may now get its other replicas.
            outbox.request(self.queue.shard(), Request::Reconfigure(self.queue));
            return false;
        };
        if store.space.is_low {
            return true;
        }
        let journaled = store.journaled();
        self.next = queue.messages_mut().levels.persist(from, journaled + store.limits.page as u64, store);
        if self.next.is_none() || store.journaled() > journaled {
            self.append = store.await_sync();
        }
        true
    }
}
