//! Moves messages from one of a queue's logs to another, so that a crash or a failover leaves each in exactly one.
//!
//! A leader proposes the copy and the settlement of the original in one entry. A local queue names the original in the
//! copy's record, and keeps it until that is synced.

use std::{collections::VecDeque, mem, ops::Range};

use crate::{
    model::{Due, Flags, MessageCow, MessageParts, PACKED_SIZE_MAX},
    queue::{Context, messages::Messages, role::Role},
    store::{Extra, LogId, Operation},
};

#[derive(Default)]
pub(super) struct Moves {
    /// This has the moves of the current dispatch.
    open: Batch,
    in_flight: VecDeque<Batch>,
    /// This is the sum of all batches.
    size: Sizes,
    buffer: Vec<u8>,
}

#[derive(Default)]
struct Batch {
    originals: Vec<Range<u64>>,
    /// The batch is safe once this position is. `None` means that no copy is stored.
    last_stored: Option<u64>,
    size: Sizes,
}

/// These count the bytes of the copies that are not safe yet.
#[derive(Clone, Copy, Default)]
pub(super) struct Sizes {
    pub(super) to_ready: usize,
    pub(super) to_delay_logs: usize,
}

impl Moves {
    pub(super) fn size(&self) -> Sizes {
        self.size
    }

    pub(super) fn has_any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Moves the message at `from`, which is in memory, to the end of the log `to`. With `due`, it gets that time.
    /// Returns its new position.
    pub(super) fn add(
        &mut self,
        from: u64,
        to: LogId,
        due: Option<Due>,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) -> u64 {
        let queue = messages.levels.queue();
        let original = messages.levels.message_in_memory(from);
        let copy = match original.owner() {
            Some(owner) if due.is_none() && original.size() > PACKED_SIZE_MAX => MessageCow::Owned(owner.clone()),
            _ if due.is_none() => original.parts().copy_with(&mut self.buffer),
            _ => with_due(original.parts(), due, &mut self.buffer),
        };
        let (size, is_stored) = (copy.view().size(), queue.stores(copy.view().is_persistent()));
        let position = messages.append(to, copy, Extra::Origin(from), context);
        for sizes in [&mut self.size, &mut self.open.size] {
            *(if to.is_internal() { &mut sizes.to_delay_logs } else { &mut sizes.to_ready }) += size;
        }
        if is_stored {
            self.open.last_stored = Some(position);
        }
        match self.open.originals.last_mut() {
            Some(last) if last.end == from => last.end += 1,
            _ => self.open.originals.push(from..from + 1),
        }
        position
    }

    /// Call it after the last move of a dispatch.
    pub(super) fn end_batch(&mut self, messages: &mut Messages, context: &mut Context<'_>) {
        if self.open.originals.is_empty() {
            return;
        }
        let mut batch = mem::take(&mut self.open);
        if batch.last_stored.is_none() {
            return self.complete(batch, messages, context);
        }
        if matches!(messages.role(), Role::Leader(_)) {
            settle(mem::take(&mut batch.originals), messages, context);
        }
        self.in_flight.push_back(batch);
    }

    /// Completes the moves whose copies are synced or committed.
    pub(super) fn poll(&mut self, messages: &mut Messages, context: &mut Context<'_>) {
        while let Some(batch) = self.in_flight.pop_front_if(|batch| {
            batch.last_stored.is_none_or(|last| {
                let log = messages.levels.log_mut(LogId::of(last));
                last < log.end().min(log.first_unsynced())
            })
        }) {
            self.complete(batch, messages, context);
        }
    }

    /// Gives the originals that wait for the sync of their copies.
    pub(super) fn originals(&self) -> impl Iterator<Item = Range<u64>> {
        self.in_flight.iter().flat_map(|batch| batch.originals.iter().cloned())
    }

    fn complete(&mut self, Batch { originals, size, .. }: Batch, messages: &mut Messages, context: &mut Context<'_>) {
        self.size.to_ready -= size.to_ready;
        self.size.to_delay_logs -= size.to_delay_logs;
        settle(originals, messages, context);
    }
}

/// Sorting makes one range of the neighbours that a merge has taken in turns.
fn settle(mut originals: Vec<Range<u64>>, messages: &mut Messages, context: &mut Context<'_>) {
    originals.sort_unstable_by_key(|positions| positions.start);
    for run in originals.chunk_by(|one, next| one.end == next.start) {
        messages.commit(Operation::Settle(run[0].start..run[run.len() - 1].end), context);
    }
}

/// Gives a copy that asks for no delay any more. With `due`, it is marked as delayed until then.
pub(in crate::queue) fn with_due<'a>(
    parts: MessageParts<'_>,
    due: Option<Due>,
    buffer: &'a mut Vec<u8>,
) -> MessageCow<'a> {
    let envelope = parts.envelope.with_due(due);
    let mut flags = parts.flags - Flags::ASKS_FOR_DELAY;
    if due.is_some() {
        flags |= Flags::DELAYED;
    }
    MessageParts { envelope: envelope.as_envelope(), flags, ..parts }.copy_with(buffer)
}
