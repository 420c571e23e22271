//! A shard's queues together with their store.

use std::{sync::Arc, time::Duration};

use super::{checkpoint::Checkpoint, memory::Memory, requests::Requests, table::Table, waiting::Waiting};
use crate::{
    catalog::Catalog,
    mail::{Batch, Outbox},
    model::{QueueAddress, Timestamp},
    queue::{Context, Outlets},
    store::{InheritedJournals, Limits, RecoveredQueue, Report, Store},
};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// What a shard takes over from the runs before.
#[derive(Default)]
pub struct Inheritance {
    pub queues: Vec<(QueueAddress, RecoveredQueue)>,
    /// Shared by all shards.
    pub journals: Arc<InheritedJournals>,
}

/// After any of the calls that bring news, call [`maintain`](Self::maintain).
pub struct Queues {
    table: Table,
    outlets: Outlets,
    store: Store,
    waiting: Waiting,
    memory: Memory,
    checkpoint: Checkpoint,
    /// None while nothing has happened since the last, so that an idle shard sleeps.
    housekeeping_at: Option<Timestamp>,
    journaled_at_housekeeping: u64,
    /// Queues whose disk work failed. They try again at the next housekeeping.
    failed: Vec<QueueAddress>,
}

impl Queues {
    pub fn new(limits: Limits, inheritance: Inheritance, catalog: &Catalog) -> Self {
        let (mut table, mut store) = (Table::default(), Store::new(limits));
        for (address, recovered) in inheritance.queues {
            table.touch(address, catalog).expect("the catalog has the queue").recover(recovered, &mut store);
        }
        Self {
            table,
            outlets: Outlets::default(),
            store,
            waiting: Waiting::default(),
            memory: Memory::default(),
            checkpoint: Checkpoint::new(inheritance.journals),
            housekeeping_at: Some(Timestamp::default()),
            journaled_at_housekeeping: 0,
            failed: Vec::new(),
        }
    }

    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    /// Carries out the batch's requests.
    pub fn handle(&mut self, batch: &mut Batch, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        if batch.requests.is_empty() {
            return;
        }
        let context = Context { now, outbox, outlets: &mut self.outlets, store: &mut self.store };
        Requests { table: &mut self.table, waiting: &mut self.waiting, catalog, context }
            .handle(&mut batch.requests, &mut batch.published);
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
    }

    pub fn take_report(&mut self, report: Report, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        self.housekeeping_at.get_or_insert(now + HOUSEKEEPING_PERIOD);
        let (address, succeeded) = match &report {
            &Report::Journaled { serial } => {
                self.checkpoint.journaled(serial);
                return self.waiting.journaled(serial);
            }
            Report::Written { queue, size, .. } => {
                self.checkpoint.segment_written(size.is_some(), now);
                (*queue, size.is_some())
            }
            Report::Shrunk { queue, .. } => (*queue, true),
            Report::Loaded { queue, entries, .. } => (*queue, entries.is_some()),
        };
        if let Some(queue) = self.table.stored(address) {
            queue.take_report(report, &mut self.store);
        }
        if !succeeded {
            self.failed.push(address);
        } else if let Some(queue) = self.table.touch(address, catalog) {
            // At once, so that a loaded page is used before it can be evicted again.
            queue.dispatch(&mut Context { now, outbox, outlets: &mut self.outlets, store: &mut self.store });
        }
    }

    /// Keeps memory and the journal in bounds, and sends what no longer has to wait.
    pub fn maintain(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        self.table.bury(catalog, &mut self.store);
        if self.housekeeping_at.take_if(|due| *due <= now).is_some() {
            self.keep_house(catalog, outbox, now);
        }
        self.checkpoint.advance(&mut self.table, &mut self.store, now);
        let is_behind = if self.failed.is_empty() {
            self.memory.enforce(&mut self.table, &mut self.store, now);
            Memory::is_behind(&self.store)
        } else {
            self.store.resident > self.store.limits.memory_hard
        };
        if !is_behind {
            self.waiting.release(outbox);
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        [self.housekeeping_at, self.checkpoint.deadline(), self.store.deadline()].into_iter().flatten().min()
    }

    /// Records what only a clean stop can. The store's next append is the last.
    pub fn stop(&mut self) {
        self.table.queues().for_each(|queue| queue.record_deliveries(&mut self.store));
        if self.store.journaled() > 0 {
            self.store.await_sync();
        }
    }

    fn keep_house(&mut self, catalog: &Catalog, outbox: &mut Outbox, now: Timestamp) {
        let journaled = self.store.journaled();
        let mut needs_more = std::mem::replace(&mut self.journaled_at_housekeeping, journaled) != journaled;
        if !needs_more {
            self.checkpoint.shrink(&mut self.table, &mut self.store, now);
        }
        if std::mem::take(&mut self.store.has_sparse_segments) {
            self.table.queues_mut().for_each(|queue| queue.shrink_sparse_segments(&mut self.store));
            needs_more |= self.store.has_sparse_segments;
        }
        self.memory.reconsider();
        for address in self.failed.drain(..) {
            self.table.touch(address, catalog);
        }
        self.table.dispatch(&mut Context { now, outbox, outlets: &mut self.outlets, store: &mut self.store });
        if needs_more || self.checkpoint.is_under_way() || self.store.resident > self.store.limits.memory_soft {
            self.housekeeping_at = Some(now + HOUSEKEEPING_PERIOD);
        }
    }
}
