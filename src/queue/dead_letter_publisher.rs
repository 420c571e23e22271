//! A shard's own publisher, which sends the dead letters of all its queues and waits for their receipts.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
};

use crate::{
    catalog::{Catalog, ClusterHealth},
    endpoint::Receipts,
    mail::{ConfirmTo, Outbox, Recipient},
    model::{Flags, Message, MessageParts, QueueAddress},
};

/// The limit on the bytes that no target has confirmed yet. One message may overdraw it.
const CREDIT: usize = 2 << 20;

#[derive(Default)]
pub struct DeadLetterPublisher {
    receipts: Receipts<CoveredDeadLetters>,
    credit_used: usize,
    /// While disk space is low, this many more bytes may be sent. One message may overdraw it.
    disk_allowance: Option<u64>,
    /// The queues that wait for credit, for disk space or for the lease.
    blocked: BTreeSet<QueueAddress>,
    /// This is `None` while no node has a disk alarm.
    health: Option<ClusterHealth>,
    targets_may_be_down: bool,
    /// The node's bindings and policies may be out of date, so nothing is routed.
    lacks_lease: bool,
    /// Refused messages that wait for the lease, each with the queue that refused it. They use credit.
    deferred: Vec<(QueueAddress, Message)>,
    /// This numbers the dead letters that queues have refused and passed on.
    refusals: u64,
}

/// The dead letters that one barrier covers.
#[derive(Default)]
struct CoveredDeadLetters {
    sources: Vec<(QueueAddress, Range<u64>)>,
    /// These queues have refused dead letters and passed them on, so no queue has the originals. Each comes with the
    /// number of its first.
    refusers: BTreeMap<QueueAddress, u64>,
    cost: usize,
}

/// What a complete barrier frees.
#[derive(Default)]
pub struct Confirmed {
    pub sources: Vec<(QueueAddress, Range<u64>)>,
    /// These queues had run out of credit.
    pub unblocked: BTreeSet<QueueAddress>,
}

impl DeadLetterPublisher {
    pub fn new(targets_may_be_down: bool) -> Self {
        Self { targets_may_be_down, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        !self.receipts.has_sent_barriers()
    }

    #[cfg(feature = "internals")]
    pub fn credit_in_use(&self) -> usize {
        self.credit_used
    }

    /// Asks for the receipts of all that was sent since the last call.
    pub fn seal(&mut self, outbox: &mut Outbox) {
        let shard = outbox.shard();
        self.receipts.send_barrier(|barrier| Recipient::DeadLetters(shard, barrier), outbox);
    }

    pub fn expect_extra_receipt(&mut self, barrier: u64) {
        self.receipts.expect_extra_receipt(barrier);
    }

    pub fn take_receipt(&mut self, barrier: u64) -> Confirmed {
        if self.receipts.take_receipt(barrier).is_none() {
            return Confirmed::default();
        }
        let CoveredDeadLetters { sources, cost, .. } = self.receipts.remove(barrier);
        self.credit_used -= cost;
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

    /// `None` lifts the limit. Gives the queues that may be able to go on.
    pub fn set_disk_allowance(&mut self, allowance: Option<u64>) -> BTreeSet<QueueAddress> {
        let earlier = mem::replace(&mut self.disk_allowance, allowance);
        if earlier.is_some() && allowance != Some(0) { mem::take(&mut self.blocked) } else { BTreeSet::new() }
    }

    pub fn set_health(&mut self, health: &ClusterHealth) {
        self.health = health.has_any_alarm().then(|| health.clone());
    }

    /// Whether the queue is replicated or on another node, and needs a node that has a disk alarm.
    pub(super) fn needs_unhealthy_node(&self, queue: QueueAddress, catalog: &Catalog) -> bool {
        queue.is_relayed() && self.health.as_ref().is_some_and(|health| health.blocks(&[queue], catalog).is_some())
    }

    /// Whether the `targets` have space for a dead letter from `queue`. If not, try again later.
    pub(super) fn has_disk_space(&mut self, queue: QueueAddress, targets: &[QueueAddress], catalog: &Catalog) -> bool {
        let has_space = targets.iter().all(|target| {
            if target.is_relayed() {
                !self.needs_unhealthy_node(*target, catalog)
            } else {
                self.disk_allowance != Some(0)
            }
        });
        if !has_space {
            self.blocked.insert(queue);
        }
        has_space
    }

    pub(super) fn defer(&mut self, queue: QueueAddress, message: Message) {
        self.credit_used += deferral_cost(&message);
        self.deferred.push((queue, message));
    }

    /// The queue has lost the lead. The next leader sends its dead letters again.
    pub fn forget(&mut self, queue: QueueAddress) {
        for covered in self.receipts.work_mut() {
            covered.sources.retain(|(source, _)| *source != queue);
        }
    }

    /// A message that a full queue has refused has no queue to wait in. Its publisher's credit bounds such messages while
    /// their targets are up, but full queues that dead-letter into each other would multiply them without end.
    pub(super) fn has_room_for_refused(&self, flags: Flags) -> bool {
        let is_bounded = !flags.contains(Flags::DEAD_LETTERED) && !self.targets_may_be_down;
        is_bounded || self.credit_used < 4 * CREDIT
    }

    /// If there is none, `queue` is among the unblocked ones when credit or the lease returns.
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
        let is_stored = queues.iter().any(|queue| queue.stores(parts.flags.contains(Flags::PERSISTENT)));
        let cost = parts.size() * queues.len().max(1);
        self.receipts.cover(queues, is_stored).cost += cost;
        self.credit_used += cost;
        if let Some(allowance) = &mut self.disk_allowance {
            *allowance = allowance.saturating_sub(cost as u64);
        }
    }

    pub(super) fn note_refusal(&mut self, queue: QueueAddress) {
        self.receipts.cover(&[], false).refusers.entry(queue).or_insert(self.refusals);
        self.refusals += 1;
    }

    /// The dead letters that `queue` has refused, and that are still on their way, have numbers among these.
    pub(super) fn refusals_in_flight(&mut self, queue: QueueAddress) -> Option<Range<u64>> {
        let oldest = self.receipts.work_mut().find_map(|covered| covered.refusers.get(&queue).copied())?;
        Some(oldest..self.refusals)
    }

    /// Whether a dead letter that `queue` has refused waits for the lease.
    pub(super) fn has_deferred_refusal(&self, queue: QueueAddress) -> bool {
        self.deferred
            .iter()
            .any(|(refuser, message)| *refuser == queue && is_stored_dead_letter(message.view().flags()))
    }

    pub(super) fn release_when_confirmed(&mut self, queue: QueueAddress, position: u64) {
        let sources = &mut self.receipts.cover(&[], false).sources;
        match sources.last_mut() {
            Some((last, positions)) if *last == queue && positions.end == position => positions.end += 1,
            _ => sources.push((queue, position..position + 1)),
        }
    }
}

fn deferral_cost(message: &Message) -> usize {
    message.view().parts().size() + size_of::<(QueueAddress, Message)>()
}

/// Whether a message may have come from a queue that stored it.
pub(super) fn is_stored_dead_letter(flags: Flags) -> bool {
    flags.contains(Flags::DEAD_LETTERED | Flags::PERSISTENT)
}
