//! One queue: its messages and its consumers.
//!
//! A message stays in its place until it is settled, so a delivery is just a position. The channel that
//! got it remembers the position, and always reports an [`Outcome`] for it.

mod browsing;
mod consumers;
mod dead_letters;
mod dispatch;
mod durability;
mod lane;
mod lanes;
mod limits;
mod obituary;
mod outlets;
mod page;
mod paging;
mod post;
mod ready_bytes;
mod replicating;
mod report;
mod storing;
mod turns;

use std::{collections::VecDeque, sync::Arc};

use self::{
    browsing::Browser,
    consumers::{Consumers, Sharing},
    dead_letters::{DEAD_LETTER_COST, DeadLetters, Reason},
    lanes::Lanes,
};
pub use self::{outlets::Outlets, paging::Evictable, post::Post, replicating::Export, report::QueueReport};
use crate::{
    amqp::{Exception, ReplyCode},
    catalog::{Catalog, Overflow, QueueEntry, QueueSettings, QueueSpec},
    mail::{ConsumerOptions, Event, Origin, Outbox, Outcome, Reply, Settlement},
    model::{ChannelAddress, ConsumerAddress, ConsumerId, Flow, Marks, Message, Meter, QueueAddress, Timestamp},
    store::{Entry, Store},
};

/// A quorum queue with no `x-max-priority` has two priorities, and this is the highest of the normal one.
const QUORUM_NORMAL_PRIORITY_MAX: u8 = 4;

/// What a queue works with besides itself.
pub struct Context<'a> {
    pub now: Timestamp,
    pub catalog: &'a Catalog,
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    pub outlets: &'a mut Outlets,
    pub post: &'a mut Post,
    /// How many more messages may expire before the shard turns to other work.
    pub budget: usize,
}

/// Changes only make work possible. [`dispatch`](Self::dispatch) does it, in batches: call it after changes,
/// and at the [`deadline`](Self::deadline).
pub struct Queue {
    address: QueueAddress,
    spec: Arc<QueueSpec>,
    settings: QueueSettings,
    /// No setting has a say in how a message is enqueued.
    is_plain: bool,
    /// Some message may have a time to live.
    may_expire: bool,
    /// Some have expired that it has not come to yet.
    is_expiring: bool,
    lanes: Lanes,
    consumers: Consumers,
    dead_letters: DeadLetters,
    /// Channels whose `basic.get` is not answered yet, because the message is being read from disk or has no
    /// room.
    getters: VecDeque<(ChannelAddress, Wanted)>,
    getter_is_blocked: bool,
    browsers: Vec<Browser>,
    last_get: Timestamp,
    last_used: Timestamp,
    /// When to go on with work that the last dispatch left.
    resume_at: Timestamp,
    meter: Meter,
    /// Only while it leads its replicas.
    proposed: Option<Box<replicating::Proposed>>,
}

#[derive(Clone, Copy)]
pub enum Wanted {
    One { no_ack: bool },
    UpTo(u32),
}

impl Queue {
    pub fn new(QueueEntry { address, spec, rules }: &QueueEntry, now: Timestamp) -> Self {
        let mut queue = Self {
            address: *address,
            spec: spec.clone(),
            settings: QueueSettings::default(),
            is_plain: true,
            may_expire: false,
            is_expiring: false,
            lanes: Lanes::new(*address),
            consumers: Consumers::new(match (rules.settings.single_active_consumer, rules.settings.is_quorum) {
                (false, _) => Sharing::All,
                (true, false) => Sharing::One,
                (true, true) => Sharing::Highest,
            }),
            dead_letters: DeadLetters::default(),
            getters: VecDeque::new(),
            getter_is_blocked: false,
            browsers: Vec::new(),
            last_get: Timestamp::default(),
            last_used: now,
            resume_at: Timestamp::NEVER,
            meter: Meter::default(),
            proposed: None,
        };
        queue.configure(&rules.settings, now);
        queue
    }

    /// The settings also apply to the messages that it has already.
    pub fn configure(&mut self, settings: &QueueSettings, now: Timestamp) {
        if *settings == self.settings {
            return;
        }
        if settings.expires != self.settings.expires {
            self.last_used = now;
        }
        self.is_plain = !settings.has_length_limit() && !settings.is_quorum && settings.max_priority == 0;
        self.may_expire |= settings.message_ttl.is_some();
        self.lanes.set_counts_bytes(settings.max_length_bytes.is_some());
        self.lanes.iter_mut().for_each(|lane| lane.known_expiry = None);
        self.dead_letters.retry_now();
        self.settings = settings.clone();
    }

    #[inline(always)]
    pub fn enqueue(&mut self, message: Message, origin: Origin, context: &mut Context<'_>) {
        self.meter.add(Flow::Publish, 1, context.now);
        self.may_expire |= message.view().marks().contains(Marks::EXPIRES);
        if self.may_expire || !self.is_plain {
            // Each message pays for one to leave, so that dropping keeps up with any rate of publishing.
            context.budget += 1 + DEAD_LETTER_COST;
        }
        if self.is_plain {
            self.lanes.numbered(0).push(Entry { message, enqueued_at: context.now }, context.store);
        } else {
            self.enqueue_by_settings(message, origin, context);
        }
    }

    fn enqueue_by_settings(&mut self, mut message: Message, origin: Origin, context: &mut Context<'_>) {
        let may_refuse = match origin {
            Origin::Irrefusable => false,
            Origin::Moved(..) => true,
            _ => self.settings.overflow != Overflow::DropHead,
        };
        if may_refuse {
            let body_size = message.view().body_size();
            if self.is_full(body_size) {
                self.dispatch(context);
            }
            if self.is_full(body_size) {
                return self.refuse(&message, origin, context);
            }
        }
        let priority = || message.view().properties().priority.unwrap_or(0);
        let lane = match self.settings.max_priority {
            0 => u8::from(self.settings.is_quorum && priority() > QUORUM_NORMAL_PRIORITY_MAX),
            highest => priority().min(highest),
        };
        let _for_later_queues;
        if self.settings.is_quorum && !message.view().is_persistent() {
            let persistent = context.store.made_persistent(&message);
            // A clone is how the lane tells that other queues will get it too.
            _for_later_queues = (message.clones() > 0).then(|| persistent.clone());
            message = persistent;
        }
        if self.address.is_replicated() {
            return self.propose(lane, message, context.now, context.store);
        }
        self.lanes.numbered(lane).push(Entry { message, enqueued_at: context.now }, context.store);
    }

    fn refuse(&mut self, message: &Message, origin: Origin, context: &mut Context<'_>) {
        context.outbox.refuse(origin);
        if self.settings.overflow == Overflow::RejectPublishAndDeadLetter
            && context.post.has_room_for_refused(message.view().marks())
            && !matches!(origin, Origin::Moved(..))
        {
            dead_letters::post(message, Reason::Overflow, &self.spec, &self.settings, context);
        }
    }

    #[inline]
    pub fn settle(&mut self, Settlement { consumer, span, outcome, .. }: Settlement, context: &mut Context<'_>) {
        let (lane, positions) = (self.lanes.holding(span.first), span.positions());
        match outcome {
            Outcome::Acked => {
                self.meter.add(Flow::Ack, span.count.into(), context.now);
                lane.remove(positions, context.store);
            }
            Outcome::Taken => lane.remove(positions, context.store),
            Outcome::Rejected => self.dead_letters.add(lane, positions, Reason::Rejected, &self.settings, context),
            Outcome::Unsent => lane.requeue(positions),
            Outcome::Requeued if self.settings.is_quorum || self.settings.delivery_limit.is_some() => {
                for (positions, returns) in lane.count_return(positions, context.store) {
                    match self.settings.delivery_limit.is_some_and(|limit| u64::from(returns) > limit) {
                        true => self.dead_letters.add(lane, positions, Reason::DeliveryLimit, &self.settings, context),
                        false => lane.requeue(positions),
                    }
                }
            }
            Outcome::Requeued => {
                lane.redelivered.insert(positions.clone(), 0);
                lane.requeue(positions);
            }
        }
        if let Some(id) = consumer {
            self.consumers.settled(id, span.count);
        }
    }

    #[inline]
    pub fn has_backlog_to_share(&self) -> bool {
        self.consumers.count() > 1 && self.lanes.ready() > 0
    }

    pub fn get(&mut self, from: ChannelAddress, wanted: Wanted, context: &mut Context<'_>) {
        (self.last_get, self.last_used) = (context.now, context.now);
        self.getters.push_back((from, wanted));
        self.dispatch(context);
    }

    /// The time of `x-expires` begins again.
    pub fn note_use(&mut self, now: Timestamp) {
        self.last_used = now;
    }

    /// A client that asks this uses the queue.
    pub fn counts(&mut self, now: Timestamp) -> Reply {
        self.note_use(now);
        Reply::Counts { messages: self.lanes.ready(), consumers: self.consumers.count() }
    }

    /// Drops the ready messages. Unacknowledged ones stay.
    pub fn purge(&mut self, context: &mut Context<'_>) {
        self.lanes.iter_mut().for_each(|lane| lane.purge(context.store));
    }

    pub fn consume(&mut self, address: ConsumerAddress, options: ConsumerOptions) -> Result<(), Exception> {
        let is_shared = self.consumers.count() > 0 || self.settings.single_active_consumer;
        if self.consumers.has_exclusive() || (options.exclusive && is_shared) {
            return Err(ReplyCode::AccessRefused.because(format_args!("{} in exclusive use", self.spec.resource())));
        }
        self.consumers.add(address, options);
        Ok(())
    }

    pub fn pause(&mut self, id: ConsumerId) {
        self.consumers.update(id, |consumer| consumer.is_paused = true);
    }

    /// Returns whether the queue should now delete itself.
    pub fn cancel(&mut self, consumer: ConsumerId, now: Timestamp) -> bool {
        self.last_used = now;
        self.consumers.remove(consumer) && self.consumers.count() == 0 && self.spec.auto_delete
    }

    pub fn set_needs_loans(&mut self, id: ConsumerId, needs_loans: bool) {
        self.consumers.update(id, |consumer| {
            consumer.options.needs_loans = needs_loans;
            consumer.refused_loan = false;
        });
    }

    /// There is room again for this consumer's deliveries, or else for the first `basic.get`.
    pub fn unblock(&mut self, consumer: Option<ConsumerId>) {
        match consumer {
            Some(id) => self.consumers.update(id, |consumer| consumer.outlet_full = false),
            None => self.getter_is_blocked = false,
        }
    }

    /// When a dispatch is next due without any change.
    #[inline]
    pub fn deadline(&self) -> Option<Timestamp> {
        let expiry = if self.may_expire { self.next_expiry() } else { Timestamp::NEVER };
        Some(expiry.min(self.resume_at).min(self.unused_at())).filter(|deadline| *deadline != Timestamp::NEVER)
    }

    pub fn check_deletable(&self, if_unused: bool, if_empty: bool) -> Result<(), Exception> {
        let obstacle = if if_empty && self.lanes.ready() > 0 {
            "not empty"
        } else if if_unused && self.consumers.count() > 0 {
            "in use"
        } else {
            return Ok(());
        };
        Err(ReplyCode::PreconditionFailed.because(format_args!("{} {obstacle}", self.spec.resource())))
    }

    /// Tells everyone who waits for a message that the queue is deleted.
    pub fn dismiss_clients(&mut self, context: &mut Context<'_>) {
        let browsers = self.browsers.drain(..).map(|browser| browser.from);
        self.getters
            .drain(..)
            .map(|(channel, _)| channel)
            .chain(browsers)
            .for_each(|channel| context.outbox.reply(channel, Reply::Gone));
        for consumer in std::mem::replace(&mut self.consumers, Consumers::new(Sharing::All)).addresses() {
            context.outbox.event(consumer.channel, Event::Cancelled(consumer.id));
        }
    }
}
