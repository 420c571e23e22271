//! Sends an endpoint's publishes, and turns their receipts into confirms and returned credit.
//!
//! Messages that are stored and those that are not never share a barrier, so that the latter never wait for the disk.

use std::{collections::BTreeSet, iter, mem, ops::Range};

use super::{EndpointEvent, Receipts};
use crate::{
    mail::{ConfirmTo, Outbox, Recipient},
    model::{ChannelAddress, Flags, MessageParts, QueueAddress},
};

/// The credit that each copy takes besides the message itself, so that a wide fanout is not free.
const COST_PER_QUEUE: usize = 32;
/// The credit that a publish without a message takes, which bounds those that wait for their turn among the confirms.
const COST_OF_ANSWER: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfirmMode {
    /// Publishes have no numbers, and get no answers.
    Off,
    /// Publishes are numbered from 1, and each is confirmed or refused.
    On,
    /// Like `On`, but a full queue refuses a message even where it would otherwise drop its oldest.
    WithoutDisplacing,
}

#[derive(Clone, Copy)]
pub struct Published {
    /// Its confirm or its refusal names this. It means nothing while confirms are off.
    pub number: u64,
    /// The bytes of its publisher's credit that it takes until [`EndpointEvent::CreditReturned`].
    pub cost: usize,
}

pub(super) struct Confirms {
    address: ChannelAddress,
    mode: ConfirmMode,
    receipts: Receipts<CoveredPublishes>,
    last_number: u64,
    /// The numbers of refused publishes stay here until their barrier is complete.
    refused: BTreeSet<u64>,
}

/// The publishes that one barrier covers.
#[derive(Default)]
pub(super) struct CoveredPublishes {
    cost: usize,
    /// The numbers of those that have had no answer yet.
    unconfirmed: Range<u64>,
}

impl Confirms {
    pub(super) fn new(address: ChannelAddress) -> Self {
        Self {
            address,
            mode: ConfirmMode::Off,
            receipts: Receipts::default(),
            last_number: 0,
            refused: BTreeSet::new(),
        }
    }

    pub(super) fn set_mode(&mut self, mode: ConfirmMode) {
        self.mode = mode;
    }

    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        message: &MessageParts<'_>,
        queues: &[QueueAddress],
        outbox: &mut Outbox,
    ) -> Published {
        let is_persistent = message.flags.contains(Flags::PERSISTENT);
        let is_stored = queues.iter().any(|queue| queue.stores(is_persistent));
        let cost = message.size() + COST_PER_QUEUE * queues.len();
        let number = self.cover_publish(queues, is_stored, cost, outbox);
        outbox.publish(message, queues, self.confirm_to(number));
        Published { number, cost }
    }

    #[inline(always)]
    pub(super) fn publish_more<'a>(
        &mut self,
        mut messages: impl Iterator<Item = MessageParts<'a>>,
        queue: QueueAddress,
        credit: usize,
        outbox: &mut Outbox,
    ) -> (u32, usize) {
        let mut cost = 0;
        let within_credit = iter::from_fn(
            #[inline(always)]
            || {
                let message = if cost < credit { messages.next()? } else { return None };
                cost += message.size() + COST_PER_QUEUE;
                Some(message)
            },
        );
        let count = outbox.publish_small(within_credit, queue, self.confirm_to(self.last_number + 1));
        // The open barrier covers this queue already.
        let covered = self.receipts.cover(&[], false);
        covered.cost += cost;
        if self.mode != ConfirmMode::Off {
            self.last_number += u64::from(count);
            covered.unconfirmed.end = self.last_number + 1;
        }
        (count, cost)
    }

    #[inline(always)]
    fn confirm_to(&self, number: u64) -> ConfirmTo {
        match self.mode {
            ConfirmMode::Off => ConfirmTo::Unconfirmed,
            ConfirmMode::On => ConfirmTo::Confirmed(self.address, number),
            ConfirmMode::WithoutDisplacing => ConfirmTo::Moved(self.address, number),
        }
    }

    pub(super) fn refuse_publish(&mut self, outbox: &mut Outbox) {
        let number = self.cover_publish(&[], false, 0, outbox);
        self.note_refusal(number);
    }

    pub(super) fn answer_publish(&mut self, is_accepted: bool, outbox: &mut Outbox) -> Published {
        let number = self.cover_publish(&[], false, COST_OF_ANSWER, outbox);
        if !is_accepted {
            self.note_refusal(number);
        }
        Published { number, cost: COST_OF_ANSWER }
    }

    /// Makes the receipts cover a settlement that has been sent to `queue`, and its sync if it needs one.
    pub(super) fn cover_settlement(&mut self, queue: QueueAddress, outbox: &mut Outbox) {
        self.flush_unless_alike(queue.is_durable(), outbox);
        self.receipts.cover(&[queue], queue.is_durable());
    }

    /// Gives the publish's number.
    #[inline(always)]
    fn cover_publish(&mut self, queues: &[QueueAddress], is_stored: bool, cost: usize, outbox: &mut Outbox) -> u64 {
        self.flush_unless_alike(is_stored, outbox);
        let covered = self.receipts.cover(queues, is_stored);
        covered.cost += cost;
        if self.mode != ConfirmMode::Off {
            self.last_number += 1;
            if covered.unconfirmed.is_empty() {
                covered.unconfirmed.start = self.last_number;
            }
            covered.unconfirmed.end = self.last_number + 1;
        }
        self.last_number
    }

    #[inline(always)]
    fn flush_unless_alike(&mut self, is_stored: bool, outbox: &mut Outbox) {
        if self.receipts.is_open_barrier_stored() == Some(!is_stored) {
            self.flush(outbox);
        }
    }

    pub(super) fn flush(&mut self, outbox: &mut Outbox) {
        self.receipts.send_barrier(|barrier| Recipient::Channel(self.address, barrier), outbox);
    }

    pub(super) fn note_refusal(&mut self, number: u64) {
        self.refused.insert(number);
    }

    pub(super) fn take_receipt<'batch, Data>(
        &mut self,
        barrier: u64,
        mut emit: impl FnMut(EndpointEvent<'_, 'batch, Data>),
    ) {
        let Some(covered) = self.receipts.take_receipt(barrier) else { return };
        emit(EndpointEvent::CreditReturned { cost: covered.cost });
        if let Some(covered) = self.receipts.work_behind_stored(barrier) {
            // These are answered one by one, since a cumulative confirm would cover the stored ones before them too.
            for number in mem::take(&mut covered.unconfirmed) {
                if self.refused.remove(&number) {
                    emit(EndpointEvent::Refused { number });
                } else {
                    emit(EndpointEvent::Confirmed { number, covers_earlier: false, count: 1 });
                }
            }
        }
        self.answer_in_order(emit);
    }

    /// Answers the complete barriers at the front: first each refusal, and then one confirm for all the rest.
    fn answer_in_order<'batch, Data>(&mut self, mut emit: impl FnMut(EndpointEvent<'_, 'batch, Data>)) {
        let mut last_confirmed = None;
        let mut answered = 0;
        let mut refusals = 0;
        while let Some(CoveredPublishes { unconfirmed, .. }) = self.receipts.pop_complete() {
            answered += unconfirmed.end - unconfirmed.start;
            if let Some(number) = unconfirmed.clone().rfind(|number| !self.refused.contains(number)) {
                last_confirmed = Some(number);
            }
            for number in self.refused.extract_if(unconfirmed, |_| true) {
                refusals += 1;
                emit(EndpointEvent::Refused { number });
            }
        }
        if let Some(number) = last_confirmed {
            emit(EndpointEvent::Confirmed { number, covers_earlier: answered > 1, count: answered - refusals });
        }
    }

    #[inline]
    pub(super) fn has_all_receipts(&self) -> bool {
        !self.receipts.has_open_barrier() && !self.receipts.has_sent_barriers()
    }

    pub(super) fn unconfirmed(&self) -> u64 {
        self.receipts.work().map(|covered| covered.unconfirmed.end - covered.unconfirmed.start).sum()
    }

    #[inline]
    pub(super) fn receipts(&self) -> &Receipts<CoveredPublishes> {
        &self.receipts
    }

    #[inline]
    pub(super) fn receipts_mut(&mut self) -> &mut Receipts<CoveredPublishes> {
        &mut self.receipts
    }
}
