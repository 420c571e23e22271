//! Learns when queues have taken in a channel's publishes, to return credit and to confirm.
//!
//! Publishes are tracked in groups, usually one for each read from the socket. Each shard that got any of a
//! group gives one receipt for it, so a confirm costs nothing per message. Messages that are stored and those
//! that are not never share a group, so that the latter never wait for the disk.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    ops::Range,
};

use smallvec::SmallVec;

use super::{Channel, ConnectionState, Context};
use crate::{
    amqp::{
        Exception, ReplyCode,
        method::{BasicAck, BasicNack, ConfirmSelect, ConfirmSelectOk},
    },
    catalog::Catalog,
    mail::{ConfirmTo, Recipient, Request},
    model::{Flow, QueueAddress, ShardId},
};

#[derive(Default)]
pub(super) struct Receipts {
    /// Publishes for which no receipt has been asked yet.
    open: Option<Group>,
    open_shards: ShardSet,
    /// Oldest first.
    sealed: VecDeque<Group>,
    first_sealed_id: u64,
    /// Every shard that the channel has sent publishes or settlements to.
    involved: ShardSet,
    relayed: Option<Box<Relayed>>,
    mode: Mode,
    /// The number of the last publish, unless the mode is plain.
    published: u64,
    /// The numbers of those that a queue refused, until the client is told.
    refused: BTreeSet<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Plain,
    Confirms,
    Transactions,
}

#[derive(Default)]
struct Group {
    cost: usize,
    /// The numbers of its publishes that are yet to be confirmed.
    unconfirmed: Range<u64>,
    is_stored: bool,
    receipts_missing: usize,
}

/// Each relayed queue gives a receipt of its own.
#[derive(Default)]
struct Relayed {
    open: BTreeSet<QueueAddress>,
    /// Those that the channel has sent settlements or loans to.
    involved: BTreeSet<QueueAddress>,
    /// How many of those still existed when that was last looked at.
    existing: usize,
}

#[derive(Default)]
struct ShardSet(SmallVec<[u64; 2]>);

impl Receipts {
    pub(super) fn are_all_in(&self) -> bool {
        self.open.is_none() && self.sealed.is_empty()
    }

    pub(super) fn confirms(&self) -> bool {
        self.mode == Mode::Confirms
    }

    pub(super) fn unconfirmed(&self) -> u64 {
        self.sealed.iter().chain(&self.open).map(|group| group.unconfirmed.end - group.unconfirmed.start).sum()
    }

    pub(super) fn select_transactions(&mut self) -> Result<(), Exception> {
        if self.mode == Mode::Confirms {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        self.mode = Mode::Transactions;
        Ok(())
    }

    pub(super) fn note_refusal(&mut self, number: u64) {
        self.refused.insert(number);
    }

    pub(super) fn take_any_refused(&mut self) -> bool {
        !mem::take(&mut self.refused).is_empty()
    }

    #[inline]
    pub(super) fn involve(&mut self, queue: QueueAddress, catalog: &Catalog) {
        if queue.is_relayed() { self.involve_relayed(queue, catalog) } else { self.involved.insert(queue.shard()) }
    }

    #[inline(never)]
    fn involve_relayed(&mut self, queue: QueueAddress, catalog: &Catalog) {
        let relayed = self.relayed.get_or_insert_default();
        if relayed.involved.len() > 2 * relayed.existing {
            relayed.involved.retain(|queue| catalog.queue(*queue).is_some());
            relayed.existing = relayed.involved.len();
        }
        relayed.involved.insert(queue);
    }

    #[inline(always)]
    fn add_to_open(&mut self, queue: QueueAddress) {
        if queue.is_relayed() { self.add_relayed_to_open(queue) } else { self.open_shards.insert(queue.shard()) }
    }

    #[inline(never)]
    fn add_relayed_to_open(&mut self, queue: QueueAddress) {
        self.relayed.get_or_insert_default().open.insert(queue);
    }
}

impl Channel {
    pub(super) fn select_confirms(
        &mut self,
        select: ConfirmSelect,
        link: &mut ConnectionState,
    ) -> Result<(), Exception> {
        if self.receipts.mode == Mode::Transactions {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        self.receipts.mode = Mode::Confirms;
        self.answer(select.nowait, &ConfirmSelectOk {}, link);
        Ok(())
    }

    /// Adds the publish that is about to go to `context.routes` to the open group.
    #[inline(always)]
    pub(super) fn await_publish(
        &mut self,
        cost: usize,
        is_stored: bool,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> ConfirmTo {
        let mode = self.receipts.mode;
        self.receipts.published += u64::from(mode != Mode::Plain);
        let number = self.receipts.published;
        let group = self.open_group(is_stored, link, context);
        if mode == Mode::Confirms {
            group.unconfirmed = if group.unconfirmed.is_empty() { number } else { group.unconfirmed.start }..number + 1;
        }
        group.cost += cost;
        link.credit_used += cost;
        for queue in &context.routes {
            self.receipts.add_to_open(*queue);
            link.affinity.count(queue.shard(), 1);
        }
        if mode == Mode::Plain { ConfirmTo::Unconfirmed } else { ConfirmTo::Confirmed(self.address, number) }
    }

    /// Nacks a publish that has gone to no queue, in its turn among the confirms.
    pub(super) fn refuse_publish(&mut self, link: &mut ConnectionState, context: &mut Context) {
        context.routes.clear();
        self.await_publish(0, false, link, context);
        self.receipts.note_refusal(self.receipts.published);
    }

    /// Makes the receipts cover a settlement that has been sent to `queue`, and its sync if it needs one.
    pub(super) fn await_settlement(&mut self, queue: QueueAddress, link: &mut ConnectionState, context: &mut Context) {
        self.open_group(queue.is_durable(), link, context);
        self.receipts.add_to_open(queue);
    }

    #[inline(always)]
    fn open_group(&mut self, is_stored: bool, link: &mut ConnectionState, context: &mut Context) -> &mut Group {
        if self.receipts.open.as_ref().is_some_and(|group| group.is_stored != is_stored) {
            self.request_receipts(context);
        }
        self.receipts.open.get_or_insert_with(|| {
            link.unsealed.push(self.address.number);
            Group { is_stored, ..Group::default() }
        })
    }

    pub(in crate::protocol::amqp091) fn request_receipts(&mut self, context: &mut Context) {
        let Some(mut group) = self.receipts.open.take() else { return };
        self.count_publishes(context);
        if !group.unconfirmed.is_empty() {
            self.count(Flow::PublishToConfirm, group.unconfirmed.end - group.unconfirmed.start, context);
        }
        let receipts = &mut self.receipts;
        let id = receipts.first_sealed_id + receipts.sealed.len() as u64;
        for queue in receipts.relayed.iter_mut().flat_map(|relayed| mem::take(&mut relayed.open)) {
            let (to, is_stored) = (Recipient::Channel(self.address, id), group.is_stored);
            context.outbox.request(queue.shard(), Request::RelayReceipt { queue, to, is_stored });
            group.receipts_missing += 1;
        }
        if receipts.open_shards.is_empty() && group.receipts_missing == 0 {
            // Nothing was routed. The channel's own shard answers, so that every group ends in one way.
            receipts.open_shards.insert(context.outbox.shard());
        }
        for shard in mem::take(&mut receipts.open_shards).iter() {
            context
                .outbox
                .request(shard, Request::Receipt { from: self.address, group: id, is_stored: group.is_stored });
            receipts.involved.insert(shard);
            group.receipts_missing += 1;
        }
        receipts.sealed.push_back(group);
    }

    /// Asks for a receipt from every shard that the channel has worked with.
    pub(super) fn request_last_receipts(&mut self, context: &mut Context) {
        let receipts = &mut self.receipts;
        for shard in receipts.involved.iter() {
            receipts.open.get_or_insert_default();
            receipts.open_shards.insert(shard);
        }
        if let Some(relayed) = receipts.relayed.as_mut().filter(|relayed| !relayed.involved.is_empty()) {
            receipts.open.get_or_insert_default();
            relayed.open.append(&mut relayed.involved);
        }
        self.request_receipts(context);
    }

    pub(super) fn take_receipt(&mut self, group: u64, link: &mut ConnectionState, context: &mut Context) {
        let (receipts, channel) = (&mut self.receipts, self.address.number);
        let index = (group - receipts.first_sealed_id) as usize;
        let group = &mut receipts.sealed[index];
        group.receipts_missing -= 1;
        if group.receipts_missing > 0 {
            return;
        }
        link.credit_used -= group.cost;
        let confirmed = group.unconfirmed.end
            - group.unconfirmed.start
            - receipts.refused.range(group.unconfirmed.clone()).count() as u64;
        if !group.is_stored && receipts.sealed.range(..index).any(|earlier| earlier.is_stored) {
            // `multiple` would cover the stored ones before it too.
            for delivery_tag in mem::take(&mut receipts.sealed[index].unconfirmed) {
                match receipts.refused.remove(&delivery_tag) {
                    true => link.send(channel, &nack(delivery_tag)),
                    false => link.send(channel, &BasicAck { delivery_tag, multiple: false }),
                }
            }
        }
        let (mut last, mut count) = (None, 0);
        while let Some(Group { unconfirmed, .. }) = receipts.sealed.pop_front_if(|group| group.receipts_missing == 0) {
            receipts.first_sealed_id += 1;
            count += unconfirmed.end - unconfirmed.start;
            last = unconfirmed.clone().rfind(|number| !receipts.refused.contains(number)).or(last);
            // Before the ack, whose `multiple` would cover them otherwise.
            receipts.refused.extract_if(unconfirmed, |_| true).for_each(|number| link.send(channel, &nack(number)));
        }
        if let Some(delivery_tag) = last {
            link.send(channel, &BasicAck { delivery_tag, multiple: count > 1 });
        }
        if confirmed > 0 {
            self.count(Flow::Confirm, confirmed, context);
        }
    }
}

fn nack(delivery_tag: u64) -> BasicNack {
    BasicNack { delivery_tag, multiple: false, requeue: false }
}

impl ShardSet {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    fn insert(&mut self, shard: ShardId) {
        let word = usize::from(shard / 64);
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= 1 << (shard % 64);
    }

    fn iter(&self) -> impl Iterator<Item = ShardId> {
        self.0.iter().zip((0..).step_by(64)).flat_map(|(&word, base): (_, ShardId)| {
            let remaining = std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
            remaining.take_while(|word| *word != 0).map(move |word| base + word.trailing_zeros() as ShardId)
        })
    }
}
