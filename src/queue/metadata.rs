//! Decides when a queue stores its metadata: its delivery window, and the history of its time to live.

use super::{
    Context, deliveries::Deliveries, delivery_window::DeliveryWindow, levels::Levels, messages::Messages, role::Role,
};
use crate::{
    log::Log,
    store::{Operation, QueueMetadata, Store, StoredLifetime},
};

#[derive(Default)]
pub(super) struct MetadataWriter {
    /// This is the serial of the last metadata that was committed, which a leader may not have applied yet.
    serial: u64,
    /// Something other than the window has changed.
    pub(super) is_stale: bool,
    /// The append with this serial says that the queue has given up its window, until the disk takes messages again.
    waived_in: Option<u64>,
}

impl MetadataWriter {
    /// Continues after an earlier run or leader.
    pub(super) fn taking_over(messages: &Messages) -> Self {
        Self { serial: messages.metadata_serial(), is_stale: true, waived_in: None }
    }

    /// Renews or shrinks the window, and sends the deliveries that it now covers. Call it at the end of a dispatch.
    pub(super) fn update(
        &mut self,
        messages: &mut Messages,
        deliveries: &mut Deliveries,
        has_consumers: bool,
        context: &mut Context<'_>,
    ) {
        let (can_store_window, stored_ticket) = match messages.role() {
            Role::Local if messages.levels.logs().any(Log::is_recorded) => {
                let is_waived = self.waive_if_full(messages, !deliveries.held.is_empty(), context);
                (context.store.windows.are_enforced() && !is_waived, context.store.windows.synced())
            }
            Role::Leader(_) => {
                // A queue may have been converted since it gave up its window.
                self.is_stale |= self.waived_in.take().is_some();
                (messages.replicas_read_all_operations(context), messages.metadata_serial())
            }
            // The metadata stays stale until the queue leads, or has a stored message.
            Role::Local | Role::Follower => return,
        };
        let Deliveries { window, held, .. } = deliveries;
        let mut is_renewed = false;
        if can_store_window {
            if self.resume(window, messages, context) {
                commit_parked(messages, context);
            }
            window.stored(stored_ticket, &mut messages.levels);
            held.release(&mut messages.levels, context);
            is_renewed = window.renew(held.awaits_window(&mut messages.levels), &mut messages.levels, context.now);
            self.is_stale |= window.shrink(has_consumers, &mut messages.levels, context.now);
        } else {
            window.suspend(&mut messages.levels);
            held.release(&mut messages.levels, context);
        }
        if is_renewed || self.is_stale {
            self.write(messages, context);
        }
        if is_renewed {
            window.await_ticket(self.ticket(messages, context.store));
        }
    }

    /// Whether [`update`](Self::update) has work, whatever the deliveries are.
    #[inline]
    pub(super) fn needs_update(&self) -> bool {
        self.is_stale || self.waived_in.is_some()
    }

    /// Enforces a suspended window again, and returns whether it was suspended.
    pub(super) fn resume(
        &mut self,
        window: &mut DeliveryWindow,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) -> bool {
        if !window.resume(&mut messages.levels) {
            return false;
        }
        self.is_stale = true;
        // A window cannot speak for the copies that were delivered meanwhile until they are synced.
        if messages.levels.all().iter().any(|level| level.window.delivered_end > level.log().first_unsynced()) {
            self.waive(messages, context);
        }
        true
    }

    fn waive(&mut self, messages: &Messages, context: &mut Context<'_>) {
        self.waived_in = Some(context.store.await_window(messages.levels.queue()));
        self.is_stale = true;
    }

    /// Only consumers can free a disk that takes no messages, so they must not wait for the sync of moved ones. Returns
    /// whether the journal has it that any message may have been delivered.
    fn waive_if_full(&mut self, messages: &Messages, has_held_mail: bool, context: &mut Context<'_>) -> bool {
        let has_unsynced = || messages.levels.all().iter().any(|level| level.log().first_unsynced() != u64::MAX);
        if !context.store.has_waiting_messages() {
            self.is_stale |= self.waived_in.take_if(|serial| *serial <= context.store.unsynced.synced()).is_some();
        } else if self.waived_in.is_none() && has_held_mail && has_unsynced() {
            self.waive(messages, context);
        }
        self.waived_in.is_some_and(|serial| serial <= context.store.windows.synced())
    }

    pub(super) fn write(&mut self, messages: &mut Messages, context: &mut Context<'_>) {
        self.is_stale = false;
        self.serial = self.serial.saturating_add(1);
        let mut metadata = metadata_of(&messages.levels, self.serial, context.store.clock_offset);
        if self.waived_in.is_some() && matches!(messages.role(), Role::Local) {
            metadata.window_ends = None;
        }
        messages.commit(Operation::Metadata(metadata), context);
    }

    /// Gives the number that shows when the last metadata is stored: that of a journal append, or its own serial.
    fn ticket(&self, messages: &Messages, store: &mut Store) -> u64 {
        match messages.role() {
            Role::Local => store.await_window(messages.levels.queue()),
            Role::Leader(_) | Role::Follower => self.serial,
        }
    }
}

/// `clock_offset` is this process's.
pub(super) fn metadata_of(levels: &Levels, serial: u64, clock_offset: i64) -> QueueMetadata {
    let earlier = levels.all().iter().flat_map(|level| level.ttl.stored(level.log().positions().start, clock_offset));
    QueueMetadata {
        serial,
        window_ends: Some(levels.all().iter().filter_map(|level| level.window.end()).collect()),
        current: StoredLifetime { ttl: levels.ttl(), clock_offset },
        earlier: earlier.collect(),
        marked_arrivals_end: levels.internal.marked_arrivals_end,
    }
}

/// Messages may have been parked while the replicas could not store that.
fn commit_parked(messages: &mut Messages, context: &mut Context<'_>) {
    let parked = messages.levels.all().iter().flat_map(|level| level.parked.all().iter().cloned());
    for positions in parked.collect::<Vec<_>>() {
        messages.commit(Operation::Park(positions), context);
    }
}
