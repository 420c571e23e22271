//! Receipts and replies that wait for the disk.

use std::collections::VecDeque;

use crate::{
    mail::{Outbox, Recipient, Reply},
    model::ChannelAddress,
    store::Store,
};

#[derive(Default)]
pub(super) struct PendingReplies {
    /// Each comes with the serial of the append that it waits for.
    for_journal: VecDeque<(u64, PendingReply)>,
    /// A receipt returns its publisher's credit, so withholding it is what slows the publisher down.
    for_memory: Vec<PendingReply>,
}

pub(super) enum PendingReply {
    Receipt(Recipient),
    Reply(ChannelAddress, Reply),
}

impl PendingReplies {
    pub(super) fn add(&mut self, reply: PendingReply, is_stored: bool, store: &mut Store) {
        if is_stored {
            self.for_journal.push_back((store.await_confirm(), reply));
        } else {
            self.for_memory.push(reply);
        }
    }

    /// Adds a receipt after which the sender drops the originals of its messages. Those may have been safe for a long
    /// time, so the copies are synced in any mode.
    pub(super) fn add_for_handover(&mut self, reply: PendingReply, is_stored: bool, store: &mut Store) {
        if is_stored {
            store.await_sync();
        }
        self.add(reply, is_stored, store);
    }

    pub(super) fn journaled(&mut self, serial: u64) {
        while let Some((_, reply)) = self.for_journal.pop_front_if(|(awaited, ..)| *awaited <= serial) {
            self.for_memory.push(reply);
        }
    }

    pub(super) fn has_any_to_release(&self) -> bool {
        !self.for_memory.is_empty()
    }

    pub(super) fn release(&mut self, outbox: &mut Outbox) {
        for reply in self.for_memory.drain(..) {
            match reply {
                PendingReply::Receipt(to) => outbox.receipt(to),
                PendingReply::Reply(to, reply) => outbox.reply(to, reply),
            }
        }
    }
}
