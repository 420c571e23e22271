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
    receipts_for_journal: VecDeque<(u64, PendingReply)>,
    /// These answer purges, so they wait neither for the records of new messages nor for paging.
    replies_for_journal: VecDeque<(u64, PendingReply)>,
    /// A receipt returns its publisher's credit, so withholding it is what slows the publisher down.
    receipts_for_memory: Vec<PendingReply>,
    due_replies: Vec<PendingReply>,
}

pub(super) enum PendingReply {
    Receipt(Recipient),
    Reply(ChannelAddress, Reply),
}

impl PendingReplies {
    pub(super) fn add(&mut self, reply: PendingReply, is_stored: bool, store: &mut Store) {
        let (for_journal, journaled) = match reply {
            PendingReply::Receipt(_) => (&mut self.receipts_for_journal, &mut self.receipts_for_memory),
            PendingReply::Reply(..) => (&mut self.replies_for_journal, &mut self.due_replies),
        };
        if is_stored || store.unsynced.has_unsynced_original() {
            for_journal.push_back((store.await_confirm(), reply));
        } else {
            journaled.push(reply);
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

    /// Unless the journal `has_messages` too, only replies go on.
    pub(super) fn journaled(&mut self, serial: u64, has_messages: bool) {
        let is_journaled = |(awaited, _): &mut (u64, _)| *awaited <= serial;
        while let Some((_, reply)) = self.replies_for_journal.pop_front_if(is_journaled) {
            self.due_replies.push(reply);
        }
        while has_messages && let Some((_, receipt)) = self.receipts_for_journal.pop_front_if(is_journaled) {
            self.receipts_for_memory.push(receipt);
        }
    }

    /// While paging `is_behind`, receipts are withheld.
    pub(super) fn has_any_to_release(&self, is_behind: bool) -> bool {
        !self.due_replies.is_empty() || !(is_behind || self.receipts_for_memory.is_empty())
    }

    pub(super) fn release(&mut self, is_behind: bool, outbox: &mut Outbox) {
        let receipts = if is_behind { 0 } else { self.receipts_for_memory.len() };
        for reply in self.receipts_for_memory.drain(..receipts).chain(self.due_replies.drain(..)) {
            match reply {
                PendingReply::Receipt(to) => outbox.receipt(to),
                PendingReply::Reply(to, reply) => outbox.reply(to, reply),
            }
        }
    }
}
