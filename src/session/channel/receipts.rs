//! Learns when queues have taken in a channel's publishes, to return credit and to confirm.
//!
//! Publishes are tracked in groups, usually one for each read from the socket. Each shard that got any of a
//! group gives one receipt for it, so a confirm costs nothing per message. Messages that are stored and those
//! that are not never share a group, so that the latter never wait for the disk.

use std::{collections::VecDeque, mem, ops::Range};

use smallvec::SmallVec;

use super::{Channel, Context, Link};
use crate::{
    amqp::method::{BasicAck, ConfirmSelect, ConfirmSelectOk},
    mail::Request,
    model::ShardId,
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
    /// The number of the last publish, in confirm mode.
    published: Option<u64>,
}

#[derive(Default)]
struct Group {
    cost: usize,
    /// The numbers of its publishes that are yet to be confirmed.
    unconfirmed: Range<u64>,
    is_stored: bool,
    receipts_missing: usize,
}

#[derive(Default)]
struct ShardSet(SmallVec<[u64; 2]>);

impl Receipts {
    pub(super) fn are_all_in(&self) -> bool {
        self.open.is_none() && self.sealed.is_empty()
    }

    #[inline]
    pub(super) fn involve(&mut self, shard: ShardId) {
        self.involved.insert(shard);
    }
}

impl Channel {
    pub(super) fn select_confirms(&mut self, select: ConfirmSelect, link: &mut Link) {
        self.receipts.published.get_or_insert(0);
        self.answer(select.nowait, &ConfirmSelectOk {}, link);
    }

    /// Adds the publish that is about to go to `context.routes` to the open group.
    #[inline]
    pub(super) fn count_publish(&mut self, cost: usize, is_stored: bool, link: &mut Link, context: &mut Context) {
        if self.receipts.open.as_ref().is_some_and(|group| group.is_stored != is_stored) {
            self.request_receipts(context);
        }
        let receipts = &mut self.receipts;
        let group = receipts.open.get_or_insert_with(|| {
            link.unsealed.push(self.address.number);
            Group { is_stored, ..Group::default() }
        });
        if let Some(number) = &mut receipts.published {
            *number += 1;
            group.unconfirmed =
                if group.unconfirmed.is_empty() { *number } else { group.unconfirmed.start }..*number + 1;
        }
        group.cost += cost;
        link.credit_used += cost;
        context.routes.iter().for_each(|queue| receipts.open_shards.insert(queue.shard()));
    }

    pub(in crate::session) fn request_receipts(&mut self, context: &mut Context) {
        let receipts = &mut self.receipts;
        let Some(mut group) = receipts.open.take() else { return };
        if receipts.open_shards.is_empty() {
            // Nothing was routed. The channel's own shard answers, so that every group ends in one way.
            receipts.open_shards.insert(context.outbox.shard());
        }
        let id = receipts.first_sealed_id + receipts.sealed.len() as u64;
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
        self.request_receipts(context);
    }

    pub(super) fn take_receipt(&mut self, group: u64, link: &mut Link) {
        let (receipts, channel) = (&mut self.receipts, self.address.number);
        let index = (group - receipts.first_sealed_id) as usize;
        let group = &mut receipts.sealed[index];
        group.receipts_missing -= 1;
        if group.receipts_missing > 0 {
            return;
        }
        link.credit_used -= group.cost;
        if !group.is_stored && receipts.sealed.range(..index).any(|earlier| earlier.is_stored) {
            // `multiple` would cover the stored ones before it too.
            for delivery_tag in mem::take(&mut receipts.sealed[index].unconfirmed) {
                link.send(channel, &BasicAck { delivery_tag, multiple: false });
            }
        }
        let (mut last, mut count) = (None, 0);
        while let Some(Group { unconfirmed, .. }) = receipts.sealed.pop_front_if(|group| group.receipts_missing == 0) {
            receipts.first_sealed_id += 1;
            count += unconfirmed.end - unconfirmed.start;
            last = unconfirmed.last().or(last);
        }
        if let Some(delivery_tag) = last {
            link.send(channel, &BasicAck { delivery_tag, multiple: count > 1 });
        }
    }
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
