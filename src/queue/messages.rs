//! A queue's stored state, and the one path by which it changes.
//!
//! The queue decides on an [`Operation`] and calls [`Messages::commit`]. Its [`Role`] says whether that journals the
//! operation or proposes it. Either way the operation ends in `apply`, as do those that a follower receives and those
//! that recovery finds.

use std::{mem, time::Duration};

use super::{Context, levels::Levels, role::Role};
use crate::{
    model::{FeatureLevel, Flags, MessageCow, PackedRun, QueueAddress, Timestamp},
    store::{Operation, OperationCow, QueueMetadata, RecoveredItem, RecoveredQueue, Store},
};

pub(super) struct Messages {
    role: Role,
    pub(super) levels: Levels,
    /// This is the metadata that was applied last.
    metadata: Option<Box<QueueMetadata>>,
}

impl Messages {
    pub(super) fn new(queue: QueueAddress, role: Role) -> Self {
        Self { role, levels: Levels::new(queue), metadata: None }
    }

    #[inline]
    pub(super) fn role(&self) -> &Role {
        &self.role
    }

    pub(super) fn metadata(&self) -> Option<&QueueMetadata> {
        self.metadata.as_deref()
    }

    pub(super) fn metadata_serial(&self) -> u64 {
        self.metadata().map_or(0, |metadata| metadata.serial)
    }

    /// Commits a new message at the next position of its priority.
    #[inline(always)]
    pub(super) fn enqueue(&mut self, priority: u8, message: MessageCow<'_>, context: &mut Context<'_>) {
        let proposed = self.role.proposed().map_or(0, |proposed| proposed.with_priority(priority));
        let position = self.levels.with_priority(priority).log().end() + proposed;
        self.commit(Operation::Enqueue { position, at: context.now, message }, context);
    }

    /// Does what [`enqueue`](Self::enqueue) would for each message at priority 0, but in one pass. The role must be local.
    #[inline(always)]
    pub(super) fn enqueue_run(&mut self, run: PackedRun<'_>, context: &mut Context<'_>) {
        let queue = self.levels.queue();
        let level = self.levels.with_priority(0);
        if queue.stores(run.flags().contains(Flags::PERSISTENT)) {
            for (position, message) in (level.log().end()..).zip(run.messages()) {
                context.store.record_enqueued(queue, position, context.now, message);
            }
        }
        level.append_run(run, context.now, context.store);
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, operation: OperationCow<'_>, context: &mut Context<'_>) {
        match self.role {
            Role::Local => {
                self.journal(&operation, context.store);
                self.apply(operation, context.store);
            }
            Role::Leader(_) => self.propose(operation, context),
            // The next leader decides again.
            Role::Follower => {}
        }
    }

    #[inline(always)]
    fn journal(&mut self, operation: &OperationCow<'_>, store: &mut Store) {
        let queue = self.levels.queue();
        let is_needed = match operation {
            Operation::Enqueue { message, .. } => queue.stores(message.view().is_persistent()),
            // The log records the removal, because only it knows whether any of the messages is stored.
            Operation::Settle(_) | Operation::Reject(_) => false,
            Operation::DeliveryCount(positions, _) | Operation::Park(positions) => {
                self.levels.holding(positions.start).log().is_recorded()
            }
            Operation::Metadata(_) | Operation::LastSequence(..) | Operation::Delete => true,
        };
        if is_needed {
            store.record(queue, operation);
        }
    }

    fn propose(&mut self, operation: OperationCow<'_>, context: &mut Context<'_>) {
        if let (Role::Leader(proposed), Operation::Enqueue { position, message, .. }) = (&mut self.role, &operation) {
            proposed.add(*position, message.view());
        }
        let queue = self.levels.queue();
        if self.replicas_read_all_operations(context) {
            context.store.proposals.add(queue, &operation);
        } else if let Some(older) = operation.for_format_4() {
            context.store.proposals.add(queue, &older);
        }
        if is_applied_when_proposed(&operation) {
            self.apply(operation, context.store);
        }
    }

    /// Takes an operation that the replicas have committed. Their log has it, so only a checkpoint journals a new
    /// message again.
    pub(super) fn apply_committed(&mut self, mut operation: OperationCow<'_>, now: Timestamp, store: &mut Store) {
        if let Role::Leader(proposed) = &mut self.role {
            if is_applied_when_proposed(&operation) {
                return;
            }
            if let Operation::Enqueue { position, at, message } = &mut operation
                && *position >= self.levels.holding(*position).log().end()
            {
                proposed.remove(*position, message.view());
                // Its time runs from when it can be delivered, or a message with a TTL of 0 never would be.
                *at = now;
            }
        }
        self.apply(operation, store);
    }

    #[inline(always)]
    fn apply(&mut self, operation: OperationCow<'_>, store: &mut Store) {
        if let Some(position) = operation.first_position() {
            let is_serving = !matches!(self.role, Role::Follower);
            self.levels.holding(position).apply(operation, is_serving, store);
        } else if let Operation::Metadata(metadata) = operation
            && metadata.replaces(self.metadata())
        {
            self.metadata = Some(Box::new(metadata));
        }
    }

    /// Returns whether every replica can decode metadata, parking and envelopes. Metadata in the Raft log proves that,
    /// even to a node whose catalog lags.
    pub(super) fn replicas_read_all_operations(&self, context: &Context<'_>) -> bool {
        context.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS || self.metadata_serial() > 0
    }

    /// Applies what an earlier run has stored, as a follower would. No message is ready until
    /// [`rewind`](Self::rewind).
    pub(super) fn recover(&mut self, mut recovered: RecoveredQueue, store: &mut Store) {
        let role = mem::replace(&mut self.role, Role::Follower);
        if let Some(mut metadata) = recovered.metadata.take() {
            if !recovered.is_window_reliable {
                metadata.window_ends = None;
            }
            self.apply(Operation::Metadata(metadata), store);
        }
        for item in recovered.into_items() {
            match item {
                RecoveredItem::Operation(operation) => self.apply(operation.into(), store),
                RecoveredItem::Segment(summary) => {
                    self.levels.holding(summary.id.first).log_mut().append_segment(summary, store);
                }
            }
        }
        for level in self.levels.all_mut() {
            level.log_mut().end_recovery();
            level.take_all();
        }
        self.role = role;
    }

    /// Makes the stored messages ready, and marks those as redelivered that the stored window covers. A clean stop has
    /// recorded each delivery, so after one the window does not count.
    pub(super) fn rewind(&mut self, stopped_cleanly: bool, clock_offset: i64) {
        let (stored, ttl) = (self.metadata.as_deref(), self.levels.ttl());
        let stored_ends = stored.and_then(|metadata| metadata.window_ends.as_deref());
        let window_ends = if stopped_cleanly { Some([].as_slice()) } else { stored_ends };
        for level in self.levels.all_mut() {
            level.rewind(window_ends);
            if let Some(stored) = stored {
                level.ttl.restore(stored, level.log().positions(), clock_offset);
                // The time to live may have changed since the metadata was stored.
                level.ttl.change(ttl, level.log().positions());
            }
        }
    }

    pub(super) fn become_leader(&mut self) {
        self.role = Role::Leader(Box::default());
    }

    pub(super) fn become_follower(&mut self) {
        self.role = Role::Follower;
        for level in self.levels.all_mut() {
            level.take_all();
            level.parked.take_all();
        }
    }

    pub(super) fn set_ttl(&mut self, ttl: Option<Duration>) {
        let proposed = self.role.proposed();
        self.levels.set_ttl(ttl, |priority| proposed.map_or(0, |proposed| proposed.with_priority(priority)));
    }

    /// Records all that the old journals say about the queue, starting at the position `from`. If the store reaches
    /// `journaled_max` first, this gives the position at which to go on.
    pub(super) fn checkpoint(&mut self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        let queue = self.levels.queue();
        let mut lowest_first = self.levels.all().iter().rev();
        if let Some(next) = lowest_first.find_map(|level| level.log().checkpoint_holes(from, journaled_max, store)) {
            return Some(next);
        }
        for level in self.levels.all_mut().iter_mut().filter(|level| level.log().is_recorded()) {
            if !matches!(self.role, Role::Local) {
                // A message that was applied since the rotation may have its Raft entry in the old journal.
                level.log_mut().note_rotation();
            }
            level.log_mut().checkpoint(store);
            for operation in level.counts_and_parking() {
                store.record(queue, &operation);
            }
        }
        if let Some(metadata) = &self.metadata {
            store.record_metadata(queue, metadata);
        }
        None
    }

    /// Records what has been delivered, for a clean stop. A replica cannot know what later leaders will deliver, so it
    /// relies on its delivery window instead.
    pub(super) fn record_deliveries(&self, store: &mut Store) {
        if matches!(self.role, Role::Local) {
            for level in self.levels.all().iter().filter(|level| level.log().is_recorded()) {
                for (positions, count) in level.delivered() {
                    store.record(self.levels.queue(), &Operation::DeliveryCount(positions, count));
                }
            }
        }
    }
}

/// A leader applies these operations at once. They are safe to keep if it is deposed.
fn is_applied_when_proposed(operation: &OperationCow<'_>) -> bool {
    matches!(operation, Operation::DeliveryCount(..) | Operation::Park(_))
}
