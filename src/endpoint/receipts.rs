//! Learns when queues have taken in what was sent to them.
//!
//! Queues do not answer each publish. The sender follows any number of them with a *barrier*, which takes the same FIFO
//! path to each shard that got any, and each of those shards answers it with one *receipt*. So a confirm costs nothing
//! per message.

use std::{
    collections::{BTreeSet, VecDeque},
    iter, mem,
};

use crate::{
    catalog::Catalog,
    mail::{Outbox, Recipient, Request},
    model::{QueueAddress, ShardId},
};

/// One sender's barriers. `Work` is what the sender wants to remember about the requests before each.
///
/// Call [`cover`](Self::cover) for each request, [`send_barrier`](Self::send_barrier) after some of them, and
/// [`take_receipt`](Self::take_receipt) for each receipt. A barrier that is complete stays until it is removed.
#[derive(Default)]
pub struct Receipts<Work> {
    /// The barrier that is yet to be sent.
    open: Option<Barrier<Work>>,
    open_targets: BarrierTargets,
    /// These are in the order of their ids.
    sent: VecDeque<Barrier<Work>>,
    next_id: u64,
    /// The targets for a last barrier.
    involved: BarrierTargets,
    /// How many relayed queues stayed in `involved` when deleted ones were last removed.
    relayed_kept: usize,
}

#[derive(Default)]
struct Barrier<Work> {
    id: u64,
    work: Work,
    /// Its receipts wait for the journal.
    is_stored: bool,
    receipts_missing: usize,
}

/// A shard answers for all of its own queues. Each relayed queue answers for itself, since it may be out of reach.
#[derive(Default)]
struct BarrierTargets {
    shards: ShardSet,
    relayed: BTreeSet<QueueAddress>,
}

/// It has a bit for each shard.
#[derive(Default)]
struct ShardSet {
    first_word: u64,
    further_words: Vec<u64>,
}

impl<Work: Default> Receipts<Work> {
    /// Makes the open barrier cover a request to `queues`, and gives that barrier's work.
    #[inline(always)]
    pub fn cover(&mut self, queues: &[QueueAddress], is_stored: bool) -> &mut Work {
        for queue in queues {
            self.open_targets.insert(*queue);
        }
        let barrier = self.open.get_or_insert_default();
        barrier.is_stored |= is_stored;
        &mut barrier.work
    }

    /// Sends the open barrier, if there is one. `recipient` gives the address for the receipts of a barrier's id.
    #[inline]
    pub fn send_barrier(&mut self, recipient: impl FnOnce(u64) -> Recipient, outbox: &mut Outbox) {
        if let Some(barrier) = self.open.take() {
            self.send(barrier, recipient(self.next_id), outbox);
        }
    }

    fn send(&mut self, mut barrier: Barrier<Work>, to: Recipient, outbox: &mut Outbox) {
        barrier.id = self.next_id;
        self.next_id += 1;
        let is_stored = barrier.is_stored;
        while let Some(queue) = self.open_targets.relayed.pop_first() {
            outbox.request(queue.shard(), Request::RelayReceipt { queue, to, is_stored });
            barrier.receipts_missing += 1;
        }
        let mut shards = mem::take(&mut self.open_targets.shards);
        if shards.is_empty() && barrier.receipts_missing == 0 {
            // Nothing was routed. The sender's own shard answers, so that every barrier ends in the same way.
            shards.insert(outbox.shard());
        }
        for shard in shards.iter() {
            outbox.request_receipt(shard, to, is_stored);
            self.involved.shards.insert(shard);
            barrier.receipts_missing += 1;
        }
        self.sent.push_back(barrier);
    }

    pub fn expect_extra_receipt(&mut self, id: u64) {
        let index = self.index_of(id);
        self.sent[index].receipts_missing += 1;
    }

    /// Gives the barrier's work if this was its last receipt.
    pub fn take_receipt(&mut self, id: u64) -> Option<&mut Work> {
        let index = self.index_of(id);
        let barrier = &mut self.sent[index];
        barrier.receipts_missing -= 1;
        (barrier.receipts_missing == 0).then_some(&mut barrier.work)
    }

    /// Removes a complete barrier, even if earlier ones still wait.
    pub fn remove(&mut self, id: u64) -> Work {
        self.sent.remove(self.index_of(id)).expect("the index is in range").work
    }

    /// Removes the oldest barrier if it is complete.
    pub(super) fn pop_complete(&mut self) -> Option<Work> {
        self.sent.pop_front_if(|barrier| barrier.receipts_missing == 0).map(|barrier| barrier.work)
    }

    /// Gives the work of a barrier that needs no disk, if a barrier before it does.
    pub(super) fn work_behind_stored(&mut self, id: u64) -> Option<&mut Work> {
        let index = self.index_of(id);
        let is_behind = !self.sent[index].is_stored && self.sent.range(..index).any(|earlier| earlier.is_stored);
        is_behind.then(|| &mut self.sent[index].work)
    }

    pub fn has_sent_barriers(&self) -> bool {
        !self.sent.is_empty()
    }

    #[inline]
    pub(super) fn has_open_barrier(&self) -> bool {
        self.open.is_some()
    }

    /// `None` means that no barrier is open.
    #[inline]
    pub(super) fn is_open_barrier_stored(&self) -> Option<bool> {
        self.open.as_ref().map(|barrier| barrier.is_stored)
    }

    pub(super) fn work(&self) -> impl Iterator<Item = &Work> {
        self.sent.iter().chain(&self.open).map(|barrier| &barrier.work)
    }

    pub fn work_mut(&mut self) -> impl Iterator<Item = &mut Work> {
        self.sent.iter_mut().chain(&mut self.open).map(|barrier| &mut barrier.work)
    }

    /// Remembers a request to `queue` that needs no receipt until [`cover_involved`](Self::cover_involved).
    #[inline]
    pub(super) fn involve(&mut self, queue: QueueAddress) {
        self.involved.insert(queue);
    }

    /// Makes the open barrier cover every request that was ever sent.
    pub(super) fn cover_involved(&mut self) {
        if self.involved.shards.is_empty() && self.involved.relayed.is_empty() {
            return;
        }
        self.open.get_or_insert_default();
        for shard in self.involved.shards.iter() {
            self.open_targets.shards.insert(shard);
        }
        self.open_targets.relayed.append(&mut self.involved.relayed);
    }

    /// Keeps a long-lived sender from remembering every temporary queue that it has used.
    #[inline]
    pub(super) fn forget_deleted_queues(&mut self, catalog: &Catalog) {
        if self.involved.relayed.len() > 2 * self.relayed_kept {
            self.involved.relayed.retain(|queue| catalog.queue(*queue).is_some());
            self.relayed_kept = self.involved.relayed.len();
        }
    }

    #[inline]
    fn index_of(&self, id: u64) -> usize {
        // The ids have no gaps unless a barrier was removed out of order.
        let index = id.wrapping_sub(self.sent.front().map_or(0, |oldest| oldest.id)) as usize;
        if self.sent.get(index).is_some_and(|barrier| barrier.id == id) {
            return index;
        }
        self.sent.binary_search_by_key(&id, |barrier| barrier.id).expect("a barrier stays until its last receipt")
    }
}

impl BarrierTargets {
    #[inline(always)]
    fn insert(&mut self, queue: QueueAddress) {
        if queue.is_relayed() {
            self.insert_relayed(queue);
        } else {
            self.shards.insert(queue.shard());
        }
    }

    #[inline(never)]
    fn insert_relayed(&mut self, queue: QueueAddress) {
        self.relayed.insert(queue);
    }
}

impl ShardSet {
    fn is_empty(&self) -> bool {
        self.first_word == 0 && self.further_words.is_empty()
    }

    #[inline(always)]
    fn insert(&mut self, shard: ShardId) {
        if shard < 64 {
            self.first_word |= 1 << shard;
        } else {
            self.insert_further(shard);
        }
    }

    #[inline(never)]
    fn insert_further(&mut self, shard: ShardId) {
        let word = usize::from(shard / 64) - 1;
        if word >= self.further_words.len() {
            self.further_words.resize(word + 1, 0);
        }
        self.further_words[word] |= 1 << (shard % 64);
    }

    fn iter(&self) -> impl Iterator<Item = ShardId> {
        let words = iter::once(&self.first_word).chain(&self.further_words);
        words.zip((0..).step_by(64)).flat_map(|(&word, base): (_, ShardId)| {
            // Each step clears the lowest bit that is set.
            let remaining = iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
            remaining.take_while(|word| *word != 0).map(move |word| base + word.trailing_zeros() as ShardId)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shard_set_gives_each_shard_once_and_in_order() {
        let mut set = ShardSet::default();
        assert!(set.is_empty());
        for shard in [200, 64, 0, 63, 64, 127, 128] {
            set.insert(shard);
            assert!(!set.is_empty());
        }
        assert_eq!(Vec::from_iter(set.iter()), [0, 63, 64, 127, 128, 200]);
    }
}
