//! A queue's stored state, and the one path by which it changes.
//!
//! The queue decides on an [`Operation`] and calls [`Messages::commit`]. Its [`Role`] says whether that journals the
//! operation or proposes it. Either way the operation ends in `apply`, as do those that a follower receives and those
//! that recovery finds.

use std::{mem, time::Duration};

use rangemap::RangeSet;

use super::{Context, dedup::Keys, levels::Levels, metadata::metadata_of, role::Role, unsynced::UnsyncedMessages};
use crate::{
    log::EntryView,
    model::{FeatureLevel, Flags, MessageCow, PackedRun, QueueAddress, QueueKind, Timestamp},
    store::{Extra, LogId, Operation, OperationCow, QueueMetadata, RecoveredItem, RecoveredQueue, Store},
};

pub struct Messages {
    role: Role,
    pub levels: Levels,
    /// This is the metadata that was applied last.
    metadata: Option<Box<QueueMetadata>>,
    /// This is `None` until the first de-duplication key.
    pub(super) keys: Option<Box<Keys>>,
    unsynced: Option<Box<UnsyncedMessages>>,
}

impl Messages {
    pub(super) fn new(queue: QueueAddress, role: Role) -> Self {
        Self { role, levels: Levels::new(queue), metadata: None, keys: None, unsynced: None }
    }

    #[inline]
    pub(super) fn role(&self) -> &Role {
        &self.role
    }

    pub fn is_follower(&self) -> bool {
        matches!(self.role, Role::Follower)
    }

    /// Returns the size of all bodies that count against the vhost, and the number of pages that were read to learn it.
    pub fn held_bytes(&self) -> (u64, usize) {
        let (mut bytes, mut pages) = (self.role.proposed().map_or(0, |proposed| proposed.body_size), 0);
        for log in self.levels.all().iter().map(|level| level.log()).chain(self.levels.internal.with_delayed_messages())
        {
            bytes += log.usage().body_size;
            pages += log.page_count();
        }
        (bytes, pages)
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
        let position = self.next_position(LogId::of_priority(priority));
        self.commit(Operation::Enqueue { position, at: context.now, message }, context);
    }

    #[inline(always)]
    pub(super) fn next_position(&mut self, log: LogId) -> u64 {
        self.levels.log_mut(log).end() + self.proposed_in(log)
    }

    #[inline(always)]
    pub(super) fn proposed_in(&self, log: LogId) -> u64 {
        self.role.proposed().map_or(0, |proposed| proposed.in_log(log))
    }

    /// Commits a message at the next position of any log, and gives that. A local queue records the `extra` with it.
    /// A leader must propose the same fact in the same dispatch, which makes them one entry.
    pub(super) fn append(
        &mut self,
        log: LogId,
        message: MessageCow<'_>,
        extra: Extra,
        context: &mut Context<'_>,
    ) -> u64 {
        let (position, is_journaled) = self.append_at(log, message, context.now, extra, context);
        if is_journaled && extra != Extra::None {
            self.unsynced.get_or_insert_default().add(position, extra, &mut self.levels, context.store);
        }
        position
    }

    /// Commits a message that must not reach the disk before the records so far.
    pub(super) fn append_after_records(
        &mut self,
        log: LogId,
        message: MessageCow<'_>,
        at: Timestamp,
        context: &mut Context<'_>,
    ) {
        if let (position, true) = self.append_at(log, message, at, Extra::None, context) {
            self.unsynced.get_or_insert_default().add(position, Extra::None, &mut self.levels, context.store);
        }
    }

    /// Gives the position, and whether the message has gone to the journal.
    fn append_at(
        &mut self,
        log: LogId,
        mut message: MessageCow<'_>,
        at: Timestamp,
        extra: Extra,
        context: &mut Context<'_>,
    ) -> (u64, bool) {
        let (queue, position) = (self.levels.queue(), self.next_position(log));
        if queue.kind() == QueueKind::Quorum && !message.view().is_persistent() {
            // The queue has been converted since it took the message.
            message = MessageCow::Owned(message.view().to_persistent());
        }
        let is_journaled = matches!(self.role, Role::Local) && queue.stores(message.view().is_persistent());
        if is_journaled {
            context.store.record_enqueued_with(queue, position, at, message.view(), extra);
            self.apply(Operation::Enqueue { position, at, message }, context.store);
        } else {
            self.commit(Operation::Enqueue { position, at, message }, context);
        }
        (position, is_journaled)
    }

    /// The journal has been replaced.
    pub fn note_rotation(&mut self, store: &Store) {
        for log in self.levels.logs_mut() {
            log.note_rotation();
        }
        if let Some(unsynced) = &self.unsynced {
            unsynced.note_rotation(&mut self.levels, store);
        }
    }

    /// See [`UnsyncedMessages::needed_originals`].
    pub(super) fn needed_originals(&mut self) -> RangeSet<u64> {
        self.unsynced.as_ref().map(|unsynced| unsynced.needed_originals(&mut self.levels)).unwrap_or_default()
    }

    pub(super) fn take_journal_report(&mut self, store: &Store) {
        if let Some(unsynced) = &mut self.unsynced {
            unsynced.take_report(&mut self.levels, store);
        }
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
            Operation::DeliveryCount(positions, _) | Operation::Park(positions) | Operation::Retry(positions, _) => {
                let log = self.levels.holding(positions.start).log();
                // The count of a retried message precedes its copy, which may be the log's first record.
                log.is_recorded() || (queue.is_durable() && positions.start >= log.end())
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
    pub fn apply_committed(&mut self, mut operation: OperationCow<'_>, now: Timestamp, store: &mut Store) {
        if let Role::Leader(proposed) = &mut self.role {
            if is_applied_when_proposed(&operation) {
                return;
            }
            if let Operation::Enqueue { position, at, message } = &mut operation
                && *position >= self.levels.log_mut(LogId::of(*position)).end()
            {
                proposed.remove(*position, message.view());
                if !LogId::of(*position).is_internal() {
                    // Its time runs from when it can be delivered, or a message with a TTL of 0 never would be.
                    *at = now;
                }
            }
        }
        self.apply(operation, store);
    }

    #[inline(always)]
    fn apply(&mut self, operation: OperationCow<'_>, store: &mut Store) {
        if let Some(position) = operation.first_position() {
            if LogId::of(position).is_internal() {
                return self.apply_to_internal_log(position, operation, store);
            }
            let is_serving = !matches!(self.role, Role::Follower);
            self.levels.holding(position).apply(operation, is_serving, store);
        } else if let Operation::Metadata(metadata) = operation
            && metadata.replaces(self.metadata())
        {
            self.metadata = Some(Box::new(metadata));
        }
    }

    #[inline(never)]
    fn apply_to_internal_log(&mut self, position: u64, operation: OperationCow<'_>, store: &mut Store) {
        let logs = &mut self.levels.internal;
        if LogId::of(position) != LogId::KEYS {
            return logs.apply(operation, store);
        }
        let keys = self.keys.get_or_insert_default();
        if let Operation::Enqueue { at, message, .. } = &operation
            && position >= logs.get_or_add(LogId::KEYS).end()
        {
            keys.apply(position, EntryView { message: message.view(), enqueued_at: *at }, store);
        }
        let is_settlement = matches!(operation, Operation::Settle(_));
        logs.apply(operation, store);
        if is_settlement {
            keys.drop_settled(logs.get_or_add(LogId::KEYS), store);
        }
    }

    /// Returns whether every replica can decode all operations, and envelopes.
    pub(super) fn replicas_read_all_operations(&self, context: &Context<'_>) -> bool {
        context.catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS || self.has_newer_formats()
    }

    /// Metadata in the Raft log proves the feature level, even to a node whose catalog lags. So does an internal log,
    /// which only a publish from a node at that level begins.
    pub(super) fn has_newer_formats(&self) -> bool {
        self.metadata_serial() > 0 || !self.levels.internal.all().is_empty()
    }

    pub(super) fn may_have_internal_logs(&self, context: &Context<'_>) -> bool {
        match self.role {
            Role::Local => true,
            Role::Leader(_) => self.replicas_read_all_operations(context),
            Role::Follower => false,
        }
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
        let (key_lists, unlisted_keys) = (mem::take(&mut recovered.key_lists), mem::take(&mut recovered.unlisted_keys));
        for item in recovered.into_items() {
            match item {
                RecoveredItem::Operation(operation) => self.apply(operation.into(), store),
                RecoveredItem::Segment(summary) => {
                    let positions = summary.positions();
                    let log = self.levels.log_mut(LogId::of(positions.start));
                    log.append_segment(summary, store);
                    for (&position, list) in key_lists.range(positions) {
                        if log.next_message(position) == Some(position) {
                            let list = EntryView { message: list.message.view(), enqueued_at: list.enqueued_at };
                            self.keys.get_or_insert_default().apply(position, list, store);
                        }
                    }
                }
            }
        }
        for log in self.levels.logs_mut() {
            log.end_recovery();
        }
        for level in self.levels.all_mut() {
            level.take_all(0);
        }
        self.role = role;
        // A crash has come between these keys and their list, and the next checkpoint would drop their records.
        for (keys, at) in unlisted_keys.into_iter().filter(|_| !self.levels.queue().is_replicated()).collect::<Vec<_>>()
        {
            if let Some(list) = self.keys.get_or_insert_default().list_unknown(keys) {
                let position = self.next_position(LogId::KEYS);
                let operation = Operation::Enqueue { position, at, message: MessageCow::Owned(list) };
                self.journal(&operation, store);
                self.apply(operation, store);
            }
        }
    }

    /// Makes the stored messages ready, and marks those as redelivered that the stored window covers. A clean stop has
    /// recorded each delivery, so after one the window does not count.
    pub(super) fn rewind(&mut self, stopped_cleanly: bool, clock_offset: i64) {
        let (stored, ttl) = (self.metadata.as_deref(), self.levels.ttl());
        let stored_ends = stored.and_then(|metadata| metadata.window_ends.as_deref());
        let window_ends = if stopped_cleanly { Some([].as_slice()) } else { stored_ends };
        // Without a window, a local queue may have delivered copies whose records the crash has lost.
        let may_lack_moves = window_ends.is_none() && matches!(self.role, Role::Local);
        let internal = &mut self.levels.internal;
        let marked_end = if may_lack_moves { u64::MAX } else { stored.map_or(0, |it| it.marked_arrivals_end) };
        internal.marked_arrivals_end = marked_end.min(internal.arrivals_end());
        if let Some(keys) = &mut self.keys {
            keys.take_over();
        }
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
            level.follow();
        }
        if let Some(keys) = &mut self.keys {
            keys.forget_proposals();
        }
    }

    pub(super) fn set_ttl(&mut self, ttl: Option<Duration>) {
        let proposed = self.role.proposed();
        self.levels.set_ttl(ttl, |log| proposed.map_or(0, |proposed| proposed.in_log(log)));
    }

    /// Records all that the old journals say about the queue, starting with `from` at 0. If the store reaches
    /// `journaled_max` first, this gives the `from` for the next call.
    pub fn checkpoint(&mut self, from: u64, journaled_max: u64, store: &mut Store) -> Option<u64> {
        let queue = self.levels.queue();
        let mut logs = self.levels.log_ids().into_iter();
        if let Some(next) = logs.find_map(|id| self.levels.log_mut(id).checkpoint_holes(from, journaled_max, store)) {
            return Some(next);
        }
        if let Some(unsynced) = &self.unsynced {
            unsynced.checkpoint(&mut self.levels, store);
        }
        for log in self.levels.logs_mut().filter(|log| log.is_recorded()) {
            if !matches!(self.role, Role::Local) {
                // A message that was applied since the rotation may have its Raft entry in the old journal.
                log.note_rotation();
            }
            log.checkpoint(store);
        }
        for level in self.levels.all().iter().filter(|level| level.log().is_recorded()) {
            for operation in level.restatements() {
                store.record(queue, &operation);
            }
        }
        if let Some(metadata) = &self.metadata {
            store.record_metadata(queue, metadata);
        }
        None
    }

    /// Gives back the memory and the files.
    pub(super) fn discard(self, store: &mut Store) {
        self.levels.discard(store);
        if let Some(keys) = self.keys {
            keys.discard(store);
        }
    }

    /// Records what has been delivered, for a clean stop. A replica cannot know what later leaders will deliver, so it
    /// relies on its delivery window instead.
    pub fn record_deliveries(&self, store: &mut Store) {
        if matches!(self.role, Role::Local) {
            for level in self.levels.all().iter().filter(|level| level.log().is_recorded()) {
                for (positions, count) in level.delivered() {
                    store.record(self.levels.queue(), &Operation::DeliveryCount(positions, count));
                }
            }
            // The run may have ended before the queue's first dispatch.
            if self.levels.internal.marked_arrivals_end > self.metadata().map_or(0, |it| it.marked_arrivals_end) {
                let metadata = metadata_of(&self.levels, self.metadata_serial() + 1, store.clock_offset);
                store.record_metadata(self.levels.queue(), &metadata);
            }
        }
    }
}

/// A leader applies these operations at once. They are safe to keep if it is deposed.
fn is_applied_when_proposed(operation: &OperationCow<'_>) -> bool {
    matches!(operation, Operation::DeliveryCount(..) | Operation::Park(_) | Operation::Retry(..))
}
