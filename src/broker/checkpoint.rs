//! Replaces a shard's journal, so that its size follows what is unsettled and not what has passed through.
//!
//! The old file is left alone for a while first. Most of its messages are settled by then, so short queues
//! cost a checkpoint nothing.
//!
//! A checkpoint takes disk space before it frees any. So it waits until its copies fit, and while space is low also
//! until it frees more than it takes.

use std::{sync::Arc, time::Duration};

use super::{cluster::Clustered, overdraft::Overdraft, table::QueueTable};
use crate::{
    model::{QueueAddress, Timestamp},
    store::{InheritedJournals, Job, Store},
};

const SETTLING_TIME: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A step of copying ends at this size, and the next waits for its sync, so that traffic goes on.
const STEP_SIZE: u64 = 4 << 20;
/// This is about what a checkpoint records for a queue with no messages.
const SIZE_PER_QUEUE: u64 = 64;

pub(super) struct Checkpoint {
    stage: Stage,
    epoch: u64,
    /// This many bytes had been journaled when the current file began.
    epoch_start: u64,
    /// The files that the checkpoint under way will remove have this many bytes.
    old_size: u64,
    /// The last checkpoint wrote this many bytes of the current file.
    copied: u64,
    /// Some of that may belong to a queue that is gone. A deletion leaves no record to say so.
    has_lost_queue: bool,
    inherited: Arc<InheritedJournals>,
    overdraft: Overdraft,
    /// This is the serial of the last append that has been reported.
    journaled_through: u64,
    /// This many segment writes have been reported.
    writes_reported: u64,
}

enum Stage {
    Filling,
    /// The new file has begun, and messages in the old one are given time to be settled.
    Settling {
        until: Timestamp,
    },
    /// Each of the `queues` comes with the position at which its checkpoint goes on. The next step waits for the append
    /// with this `serial`, and until this many segment `writes` are reported.
    Copying {
        queues: Vec<(QueueAddress, u64)>,
        serial: u64,
        writes: u64,
    },
    /// The disk has failed, or has too little room.
    Retrying {
        at: Timestamp,
        serial: u64,
    },
}

impl Checkpoint {
    /// The `inherited` journals of earlier runs are replaced at once.
    pub(super) fn new(inherited: Arc<InheritedJournals>, overdraft: Overdraft) -> Self {
        let stage = if inherited.is_empty() { Stage::Filling } else { Stage::Settling { until: Timestamp::default() } };
        Self {
            stage,
            epoch: 0,
            epoch_start: 0,
            old_size: inherited.size(),
            copied: 0,
            has_lost_queue: false,
            inherited,
            overdraft,
            journaled_through: 0,
            writes_reported: 0,
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        match self.stage {
            Stage::Settling { until } => Some(until),
            Stage::Retrying { at, serial } if serial <= self.journaled_through => Some(at),
            _ => None,
        }
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        self.journaled_through = serial;
    }

    pub(super) fn segment_written(&mut self, succeeded: bool, now: Timestamp) {
        self.writes_reported += 1;
        // A later write is paging's. Its page has been copied, or will be.
        if !succeeded && matches!(self.stage, Stage::Copying { writes, .. } if self.writes_reported <= writes) {
            self.note_failure(now);
        }
    }

    /// Some copies were not stored, so the copying starts again.
    pub(super) fn note_failure(&mut self, now: Timestamp) {
        if let Stage::Copying { serial, .. } = self.stage {
            self.stage = Stage::Retrying { at: now + RETRY_DELAY, serial };
        }
    }

    pub(super) fn note_lost_queue(&mut self) {
        self.has_lost_queue = true;
    }

    /// Replaces a journal that has gone quiet, if it is mostly settled messages.
    pub(super) fn shrink(&mut self, table: &mut QueueTable, store: &mut Store, now: Timestamp) {
        let needed = store.resident as u64 + SIZE_PER_QUEUE * table.len() as u64;
        // A journal that holds only a checkpoint would come out the same.
        let unchanged = if self.has_lost_queue { 0 } else { self.copied };
        let worthwhile = unchanged.max(2 * needed + store.limits.journal as u64 / 256);
        if matches!(self.stage, Stage::Filling) && self.size(store) > worthwhile {
            self.rotate(now, table, store);
        }
    }

    /// Takes the place of [`shrink`](Self::shrink) while disk space is low. It replaces the journal for a much smaller
    /// gain, and does not wait for it to go quiet.
    pub(super) fn reclaim(&mut self, is_quiet: bool, table: &mut QueueTable, store: &mut Store, now: Timestamp) {
        let (size, limit) = (self.size(store), store.limits.journal as u64);
        let unchanged = if self.has_lost_queue { 0 } else { self.copied };
        let gain_min = if is_quiet { limit / 1024 } else { limit / 64 };
        if !matches!(self.stage, Stage::Filling) || size <= unchanged.max(gain_min) {
            return;
        }
        let cost = cost(table, store);
        let gain_min = if is_quiet { gain_min } else { gain_min + cost / 4 };
        if size > cost + gain_min && (fits(cost, size, store) || fits_overdraft(cost, size, store)) {
            self.rotate(now, table, store);
        }
    }

    pub(super) fn advance(
        &mut self,
        table: &mut QueueTable,
        cluster: Option<&mut Clustered>,
        store: &mut Store,
        now: Timestamp,
    ) {
        let size = self.size(store);
        let limit = store.limits.journal as u64;
        match &mut self.stage {
            // The copied bytes will be copied again, so they must not bring the next checkpoint closer.
            Stage::Filling if size >= limit + 2 * self.copied => self.rotate(now + SETTLING_TIME, table, store),
            Stage::Settling { until } if *until <= now || size >= limit / 2 => {
                self.copy_all(table, cluster, store, now)
            }
            // While the journal fails too, each attempt would pile up in memory behind the last.
            Stage::Retrying { at, serial } if *at <= now && *serial <= self.journaled_through => {
                self.copy_all(table, cluster, store, now);
            }
            Stage::Copying { queues, serial, writes }
                if *serial <= self.journaled_through && *writes <= self.writes_reported =>
            {
                if queues.is_empty() {
                    store.submit(Job::Retire { before_epoch: self.epoch, inherited: self.inherited.clone() });
                    self.overdraft.release();
                    self.stage = Stage::Filling;
                } else {
                    let queues = std::mem::take(queues);
                    self.copy_forward(queues, table, cluster, store);
                }
            }
            _ => {}
        }
    }

    pub(super) fn next_epoch(&self) -> u64 {
        self.epoch + 1
    }

    /// Returns whether the journals before `epoch` have been given up. If not, it begins a checkpoint as soon as it can.
    pub(super) fn replace_before(
        &mut self,
        epoch: u64,
        table: &mut QueueTable,
        store: &mut Store,
        now: Timestamp,
    ) -> bool {
        if !self.is_under_way() && self.epoch < epoch {
            self.rotate(now + SETTLING_TIME, table, store);
        }
        !self.is_under_way()
    }

    pub(super) fn is_under_way(&self) -> bool {
        !matches!(self.stage, Stage::Filling)
    }

    fn size(&self, store: &Store) -> u64 {
        store.journaled() - self.epoch_start
    }

    fn rotate(&mut self, until: Timestamp, table: &mut QueueTable, store: &mut Store) {
        self.old_size = self.size(store);
        self.epoch = store.rotate();
        self.epoch_start = store.appended();
        self.stage = Stage::Settling { until };
        for queue in table.queues_mut() {
            queue.messages_mut().note_rotation(store);
        }
    }

    /// Returns whether the disk has room for the copies.
    fn claim_room(&mut self, table: &QueueTable, store: &Store) -> bool {
        self.overdraft.release();
        // This spares most checkpoints a look at every message.
        let cost_max = 2 * store.resident as u64 + SIZE_PER_QUEUE * table.len() as u64;
        if !store.space.is_low && cost_max <= store.space.room {
            return true;
        }
        let cost = cost(table, store);
        // The current file can be replaced only after this checkpoint, so it counts towards the gain.
        let freed = self.old_size + self.size(store);
        if fits(cost, freed, store) {
            return !store.space.is_low || cost <= freed + store.space.room_in_spare;
        }
        fits_overdraft(cost, freed, store) && self.overdraft.try_take()
    }

    fn copy_all(&mut self, table: &mut QueueTable, cluster: Option<&mut Clustered>, store: &mut Store, now: Timestamp) {
        if !store.is_old_journal_reported() {
            self.stage = Stage::Retrying { at: now, serial: store.await_sync() };
            return;
        }
        let has_room = self.claim_room(table, store);
        if !has_room {
            self.stage = Stage::Retrying { at: now + RETRY_DELAY, serial: 0 };
            return;
        }
        self.copied = 0;
        self.has_lost_queue = false;
        let queues = table.addresses().filter(|queue| queue.is_durable()).map(|queue| (queue, 0)).collect();
        self.copy_forward(queues, table, cluster, store);
    }

    fn copy_forward(
        &mut self,
        mut queues: Vec<(QueueAddress, u64)>,
        table: &mut QueueTable,
        mut cluster: Option<&mut Clustered>,
        store: &mut Store,
    ) {
        let start = store.journaled();
        store.begin_copies();
        while store.journaled() - start < STEP_SIZE
            && let Some((address, from)) = queues.pop()
        {
            let next =
                table.stored(address).and_then(|queue| queue.messages_mut().checkpoint(from, start + STEP_SIZE, store));
            if let Some(next) = next {
                queues.push((address, next));
            } else if let Some(cluster) = &mut cluster {
                cluster.checkpoint(address, store);
            }
        }
        self.stage = Stage::Copying { queues, serial: store.await_copies(), writes: store.await_writes() };
        self.copied += store.journaled() - start;
    }
}

/// Returns about how many bytes a checkpoint would write.
fn cost(table: &QueueTable, store: &Store) -> u64 {
    table.queues().map(|queue| SIZE_PER_QUEUE + queue.messages().levels.checkpoint_size(store)).sum()
}

fn fits(cost: u64, freed: u64, store: &Store) -> bool {
    let space = store.space;
    cost <= space.room.max(space.room_in_spare) || cost <= space.room_in_reserve.min(freed / 2)
}

fn fits_overdraft(cost: u64, freed: u64, store: &Store) -> bool {
    cost <= store.space.overdraft.min(freed / 2)
}
