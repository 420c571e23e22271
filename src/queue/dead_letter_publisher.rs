//! A shard's own confirmed publisher, which carries the dead letters of all its queues.

use std::{collections::BTreeSet, mem, ops::Range};

use crate::{
    mail::{ConfirmTo, Outbox, Recipient, Request},
    model::{Flags, IdMap, Message, MessageParts, QueueAddress, ShardId},
};

/// Bytes that no target has confirmed yet. One message may overdraw it.
const CREDIT: usize = 2 << 20;

#[derive(Default)]
pub struct DeadLetterPublisher {
    open: Group,
    sealed: IdMap<u64, Group>,
    groups: u64,
    credit_used: usize,
    blocked: BTreeSet<QueueAddress>,
    targets_may_be_down: bool,
    /// The node's bindings and policies may be out of date, so nothing is routed.
    lacks_lease: bool,
    /// Refused messages that wait for the lease, each with the queue that refused it. They use credit.
    deferred: Vec<(QueueAddress, Message)>,
}

#[derive(Default)]
struct Group {
    sources: Vec<(QueueAddress, Range<u64>)>,
    shards: Vec<ShardId>,
    relayed: BTreeSet<QueueAddress>,
    receipts_missing: usize,
    is_stored: bool,
    cost: usize,
}

/// What a confirmed group frees.
#[derive(Default)]
pub struct Confirmed {
    pub sources: Vec<(QueueAddress, Range<u64>)>,
    /// Queues that had run out of credit.
    pub unblocked: BTreeSet<QueueAddress>,
}

impl DeadLetterPublisher {
    pub fn new(targets_may_be_down: bool) -> Self {
        Self { targets_may_be_down, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.sealed.is_empty()
    }

    #[cfg(feature = "internals")]
    pub fn credit_in_use(&self) -> usize {
        self.credit_used
    }

    /// Asks for the receipts of all that was sent since the last call.
    pub fn seal(&mut self, outbox: &mut Outbox) {
        if self.open.cost == 0 && self.open.sources.is_empty() {
            return;
        }
        let mut group = mem::take(&mut self.open);
        if group.shards.is_empty() && group.relayed.is_empty() {
            group.shards.push(outbox.shard());
        }
        self.groups += 1;
        let (from, is_stored) = (outbox.shard(), group.is_stored);
        for &shard in &group.shards {
            outbox.request(shard, Request::DeadLetterReceipt { from, group: self.groups, is_stored });
        }
        for &queue in &group.relayed {
            let to = Recipient::DeadLetters(from, self.groups);
            outbox.request(queue.shard(), Request::RelayReceipt { queue, to, is_stored });
        }
        group.receipts_missing = group.shards.len() + group.relayed.len();
        self.sealed.insert(self.groups, group);
    }

    pub fn take_receipt(&mut self, id: u64) -> Confirmed {
        let group = self.sealed.get_mut(&id).expect("a group waits for each receipt that it asked for");
        group.receipts_missing -= 1;
        if group.receipts_missing > 0 {
            return Confirmed::default();
        }
        self.credit_used -= group.cost;
        let sources = mem::take(&mut group.sources);
        self.sealed.remove(&id);
        Confirmed { sources, unblocked: mem::take(&mut self.blocked) }
    }

    pub fn has_lease(&self) -> bool {
        !self.lacks_lease
    }

    pub fn lose_lease(&mut self) {
        self.lacks_lease = true;
    }

    /// Gives the queues and the refused messages that have waited for it.
    pub fn regain_lease(&mut self) -> (BTreeSet<QueueAddress>, Vec<(QueueAddress, Message)>) {
        self.lacks_lease = false;
        self.credit_used -= self.deferred.iter().map(|(_, message)| deferral_cost(message)).sum::<usize>();
        (mem::take(&mut self.blocked), mem::take(&mut self.deferred))
    }

    pub(super) fn defer(&mut self, queue: QueueAddress, message: Message) {
        self.credit_used += deferral_cost(&message);
        self.deferred.push((queue, message));
    }

    /// The queue has lost the lead. The next leader sends its dead letters again.
    pub fn forget(&mut self, queue: QueueAddress) {
        for group in self.sealed.values_mut().chain([&mut self.open]) {
            group.sources.retain(|(source, _)| *source != queue);
        }
    }

    /// A refused message has no place to wait in. A client's is bounded by that client's credit while its target is up,
    /// but full queues that dead-letter into each other would multiply theirs without end.
    pub(super) fn has_room_for_refused(&self, flags: Flags) -> bool {
        let is_bounded = !flags.contains(Flags::DEAD_LETTERED) && !self.targets_may_be_down;
        is_bounded || self.credit_used < 4 * CREDIT
    }

    /// If not, `queue` is named when there is credit, or a lease, again.
    pub(super) fn has_credit(&mut self, queue: QueueAddress) -> bool {
        let has_credit = self.credit_used < CREDIT && !self.lacks_lease;
        if !has_credit {
            self.blocked.insert(queue);
        }
        has_credit
    }

    pub(super) fn send(
        &mut self,
        parts: &MessageParts<'_>,
        queues: &[QueueAddress],
        confirm_to: ConfirmTo,
        outbox: &mut Outbox,
    ) {
        outbox.publish(parts, queues, confirm_to);
        for queue in queues {
            self.open.is_stored |= queue.stores(parts.flags.contains(Flags::PERSISTENT));
            if queue.is_relayed() {
                self.open.relayed.insert(*queue);
            } else if !self.open.shards.contains(&queue.shard()) {
                self.open.shards.push(queue.shard());
            }
        }
        let cost = parts.size() * queues.len().max(1);
        self.open.cost += cost;
        self.credit_used += cost;
    }

    pub(super) fn release_when_confirmed(&mut self, queue: QueueAddress, position: u64) {
        match self.open.sources.last_mut() {
            Some((last, positions)) if *last == queue && positions.end == position => positions.end += 1,
            _ => self.open.sources.push((queue, position..position + 1)),
        }
    }
}

fn deferral_cost(message: &Message) -> usize {
    message.view().parts().size() + size_of::<(QueueAddress, Message)>()
}
