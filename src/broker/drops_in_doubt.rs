//! Holds back the confirms of publishes that a deleted queue has dropped, until the deletion is durable.
//!
//! A crash before then brings the queue back, and it would lack those messages.

use std::collections::{BTreeMap, BTreeSet};

use super::pending_replies::{PendingReplies, PendingReply};
use crate::{
    catalog::{Catalog, QuorumStatus},
    mail::{Event, Outbox, Recipient},
    model::{ChannelAddress, QueueAddress},
    store::Store,
};

/// A channel's credit bounds its part, since credit returns only with the receipts.
#[derive(Default)]
pub(super) struct DropsInDoubt(BTreeMap<ChannelAddress, ChannelDrops>);

#[derive(Default)]
struct ChannelDrops {
    queues: BTreeSet<QueueAddress>,
    /// These are the numbers of the publishes.
    numbers: Vec<u64>,
    /// Each has its barrier, and whether it waits for the journal.
    receipts: Vec<(u64, bool)>,
}

impl DropsInDoubt {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn concerns(&self, channel: ChannelAddress) -> bool {
        self.0.contains_key(&channel)
    }

    pub(super) fn add(&mut self, queue: QueueAddress, channel: ChannelAddress, number: u64) {
        let drops = self.0.entry(channel).or_default();
        drops.queues.insert(queue);
        drops.numbers.push(number);
    }

    /// Returns false if the receipt need not wait.
    #[inline]
    pub(super) fn hold_receipt(&mut self, channel: ChannelAddress, barrier: u64, is_stored: bool) -> bool {
        self.0.get_mut(&channel).map(|drops| drops.receipts.push((barrier, is_stored))).is_some()
    }

    /// Confirms the publishes whose queues are gone, and refuses the others if the catalog can take no deletion.
    #[cold]
    pub(super) fn resolve(
        &mut self,
        catalog: &Catalog,
        quorum_status: QuorumStatus,
        replies: &mut PendingReplies,
        store: &mut Store,
        outbox: &mut Outbox,
    ) {
        self.0.retain(|channel, drops| {
            if drops.queues.iter().any(|queue| catalog.queue(*queue).is_some()) {
                if quorum_status == QuorumStatus::InQuorum {
                    return true;
                }
                for &number in &drops.numbers {
                    outbox.event(*channel, Event::Refused { number });
                }
            }
            for &(barrier, is_stored) in &drops.receipts {
                let receipt = PendingReply::Receipt(Recipient::Channel(*channel, barrier));
                replies.add_for_handover(receipt, is_stored, store);
            }
            false
        });
    }
}
