//! One channel. It sends requests without waiting for earlier answers, and matches the answers up.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use shardmq::internals::amqp::{Method, ReplyCode, method::ChannelClose};

use super::{Request, Wire, consuming::Consuming, publishing::Publishing};
use crate::{
    message::{Content, Number},
    model::{ChannelId, Deletion, Model, QueueId, Reader},
    topology::Slot,
};

pub struct Channel {
    pub id: ChannelId,
    pub mode: Mode,
    pub takes_replies: bool,
    pub(super) number: u16,
    pub(super) pending: VecDeque<Pending>,
    /// How many requests it has sent.
    pub(super) asked: u64,
    pub(super) publishing: Publishing,
    pub(super) consuming: Consuming,
    slots_read: BTreeSet<Slot>,
    /// A consumer's timeout may close it at any moment.
    has_timeout: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Plain,
    Confirms,
    Transactions,
}

pub(super) struct Pending {
    pub(super) request: Request,
    serial: u64,
    /// The answer to a ping then stands in for its own.
    nowait: bool,
    /// What its slot had when it was sent.
    queue: Option<QueueId>,
    deletion: Deletion,
    committed: Vec<Number>,
    purged: (u64, Vec<Number>),
}

impl Channel {
    pub(super) fn open(id: ChannelId, number: u16, mode: Mode, wire: &mut Wire<'_>) -> Self {
        let (pending, publishing, consuming, slots_read) = Default::default();
        let (takes_replies, has_timeout, asked) = Default::default();
        let mut channel =
            Self { id, mode, takes_replies, number, pending, asked, publishing, consuming, slots_read, has_timeout };
        channel.ask(Request::Open, wire);
        match mode {
            Mode::Plain => {}
            Mode::Confirms => channel.ask(Request::SelectConfirms, wire),
            Mode::Transactions => channel.ask(Request::SelectTransactions, wire),
        }
        channel
    }

    pub fn has_asked_to_close(&self) -> bool {
        self.awaits(|request| request == Request::Close)
    }

    /// Nothing can have made it give its deliveries back.
    pub fn is_steady(&self) -> bool {
        !self.has_timeout && !self.awaits(|it| it.may_fail() || matches!(it, Request::Recover | Request::Close))
    }

    pub fn has_read(&self, slot: Slot) -> bool {
        self.slots_read.contains(&slot)
    }

    pub fn awaits(&self, is_meant: impl Fn(Request) -> bool) -> bool {
        self.pending.iter().any(|pending| is_meant(pending.request))
    }

    pub fn check_all_is_answered(&self) {
        let unanswered = self.pending.front().map(|pending| pending.request);
        require!(unanswered.is_none(), Stuck, "channel {} gets no answer to {unanswered:?}", self.id);
        self.check_all_is_confirmed();
    }

    pub fn ask(&mut self, request: Request, wire: &mut Wire<'_>) {
        self.ask_maybe_nowait(request, false, wire);
    }

    pub fn ask_maybe_nowait(&mut self, request: Request, nowait: bool, wire: &mut Wire<'_>) {
        trace!("  channel {} > {request:?}", self.id);
        let (nowait, queue) = (nowait && request.has_nowait(), request.slot().and_then(|it| wire.model.queue_in(it)));
        request.send(self.number, nowait, wire);
        if nowait {
            Request::Ping.send(self.number, false, wire);
        }
        let (deletion, committed, purged) = Default::default();
        let mut pending = Pending { request, serial: self.asked, nowait, queue, deletion, committed, purged };
        match request {
            Request::Purge(slot) => pending.purged = wire.model.begin_purge(slot),
            Request::Delete { slot, if_idle } => pending.deletion = wire.model.begin_deletion(slot, if_idle),
            Request::Get { slot, .. } => self.begin_reading(slot, wire.model),
            Request::Consume(consumer) => {
                self.has_timeout |= consumer.has_timeout;
                self.begin_reading(consumer.slot, wire.model);
            }
            Request::ConsumeReplies => self.takes_replies = true,
            Request::Commit => {
                pending.committed = std::mem::take(&mut self.publishing.unassured);
                wire.model.begin_commit(&pending.committed);
                self.commit_verdicts(wire.model);
            }
            Request::Rollback => {
                self.publishing.unassured.clear();
                self.roll_verdicts_back();
            }
            _ => {}
        }
        self.pending.push_back(pending);
        self.asked += 1;
    }

    fn begin_reading(&mut self, slot: Slot, model: &mut Model) {
        if self.slots_read.insert(slot) {
            model.begin_reading(slot);
        }
    }

    pub(super) fn hear(&mut self, method: Method<'_>, content: Option<Content<'_>>, model: &mut Model) {
        match (method, content) {
            (Method::BasicDeliver(deliver), Some(content)) => self.take_delivery(deliver, &content, model),
            (Method::BasicReturn(_), Some(content)) => model.returned(&content),
            (Method::BasicAck(ack), _) => self.take_confirm(ack.delivery_tag, ack.multiple, true, model),
            (Method::BasicNack(nack), _) => self.take_confirm(nack.delivery_tag, nack.multiple, false, model),
            (Method::BasicCancel(cancel), _) => self.lose_consumer(cancel.consumer_tag, model),
            (Method::ChannelClose(close), _) => self.check_cause(close, model),
            (_, content) => self.take_answer(method, content, model),
        }
    }

    fn take_answer(&mut self, method: Method<'_>, content: Option<Content<'_>>, model: &mut Model) {
        let is_answered = |it: &mut Pending| if it.nowait { Request::Ping } else { it.request }.is_answered_by(&method);
        let Some(pending) = self.pending.pop_front_if(is_answered) else {
            broken!(Protocol, "channel {} did not ask for {method:?}", self.id)
        };
        self.note_verdicts_done(pending.serial, model);
        let (channel, queue) = (self.id, pending.queue);
        let reader = |slot: Slot, no_ack: bool, own_timeout: Option<Duration>| {
            let ack_timeout = own_timeout.or(slot.ack_timeout()).filter(|_| !no_ack);
            Reader { channel, slot, queue, no_ack, ack_timeout }
        };
        match (pending.request, method, content) {
            (Request::Get { slot, no_ack }, Method::BasicGetOk(got), Some(content)) => {
                let delivery = model.deliver(reader(slot, no_ack, None), &content, got.redelivered);
                self.keep(got.delivery_tag, delivery, None);
            }
            (Request::Consume(it), ..) => self.start_consumer(it.tag, reader(it.slot, it.no_ack, it.ack_timeout)),
            (Request::Cancel(tag), ..) => self.stop_consumer(tag),
            (Request::Qos { count, global }, ..) => self.set_prefetch(count, global),
            (Request::Recover, ..) => self.give_up_unsettled(model),
            (Request::Purge(slot), ..) => model.purged(slot, &pending.purged),
            (Request::Declare(slot), ..) => model.declared(slot),
            (Request::Delete { slot, .. }, ..) => model.deleted(slot, &pending.deletion),
            (Request::Commit, ..) => {
                model.coverage.count("transaction committed");
                pending.committed.iter().for_each(|number| model.confirmed(*number));
            }
            (Request::Close, ..) => self.note_orderly_close(model),
            _ => {}
        }
        pending.conclude(model);
    }

    fn check_cause(&self, close: ChannelClose<'_>, model: &Model) {
        let has_timed_out = self.has_timeout && close.reply_code == ReplyCode::PreconditionFailed as u16;
        let is_refusal = self.pending.front().is_some_and(|Pending { request, queue, .. }| {
            let is_queue_missing = request.slot().is_some_and(|slot| model.may_be_missing(slot, *queue));
            request.may_fail_with(close.reply_code, is_queue_missing)
        });
        require!(has_timed_out || is_refusal, Protocol, "channel {} gave no cause for {close:?}", self.id);
    }

    pub(super) fn end(mut self, model: &mut Model) {
        self.give_up_all(model);
        self.pending.into_iter().for_each(|pending| pending.conclude(model));
        self.slots_read.into_iter().for_each(|slot| model.end_reading(slot));
    }
}

impl Pending {
    /// With or without an answer, it can have no further effect.
    fn conclude(self, model: &mut Model) {
        match self.request {
            Request::Purge(slot) => model.end_purge(slot),
            Request::Delete { slot, .. } => model.end_deletion(slot),
            _ => {}
        }
    }
}
