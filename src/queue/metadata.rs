//! Stores a queue's delivery window and the history of its time to live, and takes them over from an earlier run or
//! leader.

use super::{Context, Queue, delivery_window::DeliveryWindow};
use crate::{
    model::FeatureLevel,
    store::{Operation, QueueMetadata, Store, StoredLifetime},
};

#[derive(Default)]
pub(super) struct Metadata {
    /// A local queue's last one, or the last that a replica has applied.
    pub(super) latest: Option<Box<QueueMetadata>>,
    /// The serial of the last one written or proposed.
    serial: u64,
    pub(super) is_stale: bool,
}

impl Metadata {
    pub(super) fn apply(&mut self, metadata: QueueMetadata) {
        if metadata.replaces(self.latest.as_deref()) {
            self.latest = Some(Box::new(metadata));
        }
    }

    fn latest_serial(&self) -> u64 {
        self.latest.as_ref().map_or(0, |latest| latest.serial)
    }
}

impl Queue {
    /// Makes the stored messages ready. Those within `window_ends` are marked redelivered, or all if there are none.
    pub(super) fn take_over(&mut self, window_ends: Option<&[u64]>, store: &Store) {
        for lane in self.lanes.iter_mut() {
            lane.rewind(window_ends);
            if let Some(stored) = &self.metadata.latest {
                lane.restore_ttl(stored, self.settings.message_ttl, store.clock_offset);
            }
        }
        self.may_expire |= self.lanes.ready() > 0;
        self.window = DeliveryWindow::default();
        self.metadata.serial = self.metadata.latest_serial();
        self.metadata.is_stale = true;
        self.dead_letters.review_parked();
    }

    /// The next dispatch stores the metadata again, because something in it has changed.
    pub fn refresh_metadata(&mut self) {
        self.metadata.is_stale = self.address.is_durable();
    }

    /// For a journal that takes writes again. A deleted queue needs this too, as a crash could bring it back.
    pub fn restore_window(&mut self, store: &mut Store) {
        if !self.address.is_replicated() && self.window.resume(&mut self.lanes) {
            self.write_metadata(store);
        }
    }

    /// For the end of a durable queue's dispatch.
    #[inline]
    pub(super) fn maintain_metadata(&mut self, context: &mut Context<'_>) {
        if self.metadata.is_stale || !self.held.is_empty() || !self.window.is_at_rest(context.now) {
            self.update_metadata(context);
        }
    }

    fn update_metadata(&mut self, context: &mut Context<'_>) {
        let is_replicated = self.address.is_replicated();
        if self.is_following() || !(is_replicated || self.lanes.iter().any(|lane| lane.is_recorded)) {
            // It stays stale until the queue leads, or has a stored message.
            return;
        }
        let is_enforced =
            if is_replicated { self.may_propose_metadata(context) } else { context.store.windows.are_enforced() };
        let stored = if is_replicated { self.metadata.latest_serial() } else { context.store.windows.synced() };
        let mut is_renewed = false;
        if is_enforced {
            if self.window.resume(&mut self.lanes) {
                self.metadata.is_stale = true;
                self.propose_parked(context.store);
            }
            self.window.stored(stored, &mut self.lanes);
            self.held.release(&mut self.lanes, context.outbox);
            is_renewed = self.window.renew(!self.held.is_empty(), &mut self.lanes, context.now);
            self.metadata.is_stale |= self.window.shrink(self.consumers.count() > 0, &mut self.lanes, context.now);
        } else {
            self.window.suspend(&mut self.lanes);
            self.held.release(&mut self.lanes, context.outbox);
        }
        if (is_renewed || self.metadata.is_stale) && (is_enforced || !is_replicated) {
            self.write_metadata(context.store);
        }
        if is_renewed {
            let ticket = if is_replicated { self.metadata.serial } else { context.store.await_window(self.address) };
            self.window.await_ticket(ticket);
        }
    }

    /// For a leader that is about to hand over. It tells its successor exactly which messages it has delivered.
    pub fn prepare_handover(&mut self, context: &mut Context<'_>) {
        self.recall_held(context);
        if !self.may_propose_metadata(context) {
            return;
        }
        for lane in self.lanes.iter_mut() {
            for (positions, returns) in lane.delivered() {
                context.store.proposals.add(self.address, &Operation::DeliveryCount(positions.clone(), returns));
                lane.redelivered.insert(positions, returns);
            }
            lane.window = Default::default();
        }
        self.window = DeliveryWindow::default();
        self.write_metadata(context.store);
    }

    /// Whether every replica can read metadata and parking. A log that has metadata proves it, even to a node whose
    /// catalog lags.
    pub(super) fn may_propose_metadata(&self, context: &Context<'_>) -> bool {
        context.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS || self.metadata.latest_serial() > 0
    }

    /// For messages that were parked while that could not be stored.
    fn propose_parked(&self, store: &mut Store) {
        for lane in self.lanes.iter().filter(|_| self.address.is_replicated()) {
            for positions in lane.parked.all().iter() {
                store.proposals.add(self.address, &Operation::Park(positions.clone()));
            }
        }
    }

    fn write_metadata(&mut self, store: &mut Store) {
        self.metadata.is_stale = false;
        self.metadata.serial = self.metadata.serial.saturating_add(1);
        let clock_offset = store.clock_offset;
        let earlier = self.lanes.iter().flat_map(|lane| lane.ttl.stored(lane.positions().start, clock_offset));
        let metadata = QueueMetadata {
            serial: self.metadata.serial,
            window_ends: Some(self.lanes.iter().filter_map(|lane| lane.window.end()).collect()),
            current: StoredLifetime { ttl: self.settings.message_ttl, clock_offset },
            earlier: earlier.collect(),
        };
        if self.address.is_replicated() {
            store.proposals.add(self.address, &Operation::Metadata(metadata));
        } else {
            store.record_metadata(self.address, &metadata);
            self.metadata.latest = Some(Box::new(metadata));
        }
    }
}
