//! One queue: its messages and its consumers.
//!
//! A message stays in its place until it is settled, so a delivery is just a position. The channel that
//! got it remembers the position, and always reports an [`Outcome`] for it.

mod browsing;
mod consumers;
mod dead_letter_publisher;
mod dead_letters;
mod delivery_window;
mod dispatch;
mod drops;
mod durability;
mod flow_control;
mod held;
mod lane;
mod lanes;
mod limits;
mod metadata;
mod page;
mod paging;
mod parked;
mod ready_bytes;
mod replicating;
mod report;
mod round_robin;
mod storing;
mod ttl_history;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use self::{
    browsing::Browser,
    consumers::{ActiveMode, Consumers},
    dead_letters::{DEAD_LETTER_COST, DeadLetters},
    delivery_window::DeliveryWindow,
    held::Held,
    lanes::Lanes,
    metadata::Metadata,
};
pub use self::{
    browsing::Subset,
    dead_letter_publisher::DeadLetterPublisher,
    dead_letters::DeathReason,
    drops::{DROP_LOG_INTERVAL, DeadLetterStrategy, DeathKind, DropCounts, DropReason, DropTotals, Drops},
    flow_control::FlowControl,
    paging::Evictable,
    replicating::Export,
    report::{QueueReport, Undelivered},
};
use crate::{
    catalog::{Catalog, Overflow, QueueEntry, QueueSettings, QueueSpec},
    mail::{ConfirmTo, ConsumerOptions, Event, Outbox, Outcome, Reply, Settlement},
    model::{
        ChannelAddress, ConsumerAddress, ConsumerId, Error, ErrorKind, Flags, Flow, Message, Meter, QueueAddress,
        Timestamp,
    },
    store::{Entry, Operation, Store},
};

/// A quorum queue with no `x-max-priority` has two priorities, and this is the highest of the normal one.
const QUORUM_NORMAL_PRIORITY_MAX: u8 = 4;

/// What a queue works with besides itself.
pub struct Context<'a> {
    pub now: Timestamp,
    pub catalog: &'a Catalog,
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    pub flow_control: &'a mut FlowControl,
    pub dead_letter_publisher: &'a mut DeadLetterPublisher,
    pub drops: &'a mut Drops,
    /// How many more messages may expire before the shard turns to other work.
    pub budget: usize,
}

impl Context<'_> {
    pub fn count_drops(&mut self, queue: QueueAddress, reason: DropReason, count: u64) {
        self.drops.add(queue, reason, count, self.catalog, self.now);
    }

    /// For deliveries whose queue was deleted while a client had them.
    pub fn settle_in_deleted_queue(&mut self, Settlement { queue, span, outcome, .. }: Settlement) {
        if !matches!(outcome, Outcome::Acked | Outcome::Taken) {
            self.count_drops(queue, DropReason::QueueDeleted, span.count.into());
        }
    }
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
    window: DeliveryWindow,
    held: Held,
    metadata: Metadata,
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
    One {
        no_ack: bool,
    },
    UpTo(u32),
    /// Up to this many parked messages.
    Parked(u32),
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
                (false, _) => ActiveMode::All,
                (true, false) => ActiveMode::One,
                (true, true) => ActiveMode::Highest,
            }),
            dead_letters: DeadLetters::default(),
            window: DeliveryWindow::default(),
            held: Held::default(),
            metadata: Metadata::default(),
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
        queue.refresh_metadata();
        queue
    }

    /// The settings also apply to the messages that it has already, except for a new or shorter time to live.
    pub fn configure(&mut self, settings: &QueueSettings, now: Timestamp) {
        if *settings == self.settings {
            return;
        }
        if settings.expires != self.settings.expires {
            self.last_used = now;
        }
        if settings.message_ttl != self.settings.message_ttl {
            let proposed = |lane| self.proposed.as_ref().map_or(0, |proposed| proposed.in_lane(lane));
            self.lanes.set_ttl(settings.message_ttl, proposed);
            self.refresh_metadata();
        }
        self.is_plain = !settings.has_length_limit() && !settings.is_quorum && settings.max_priority == 0;
        self.may_expire |= settings.message_ttl.is_some();
        self.lanes.set_counts_bytes(settings.max_length_bytes.is_some());
        self.lanes.iter_mut().for_each(|lane| lane.known_expiry = None);
        self.dead_letters.retry_now();
        self.dead_letters.review_parked();
        self.settings = settings.clone();
    }

    #[inline(always)]
    pub fn enqueue(&mut self, message: Message, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        self.meter.add(Flow::Publish, 1, context.now);
        self.may_expire |= message.view().flags().contains(Flags::EXPIRES);
        if self.may_expire || !self.is_plain {
            // Each message pays for one to leave, so that dropping keeps up with any rate of publishing.
            context.budget += 1 + DEAD_LETTER_COST;
        }
        if self.is_plain {
            self.lanes.numbered(0).push(Entry { message, enqueued_at: context.now }, context.store);
        } else {
            self.enqueue_by_settings(message, confirm_to, context);
        }
    }

    fn enqueue_by_settings(&mut self, mut message: Message, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        let may_refuse = match confirm_to {
            ConfirmTo::Forced => false,
            ConfirmTo::Moved(..) => true,
            _ => self.settings.overflow != Overflow::DropHead,
        };
        if may_refuse {
            let body_size = message.view().body_size();
            if self.is_full(body_size) {
                self.dispatch(context);
            }
            if self.is_full(body_size) {
                return self.refuse(&message, confirm_to, context);
            }
        }
        let priority = || message.view().envelope().priority();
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
            return self.propose(
                lane,
                if self.may_propose_metadata(context) { message } else { message.without_envelope() },
                context.now,
                context.store,
            );
        }
        self.lanes.numbered(lane).push(Entry { message, enqueued_at: context.now }, context.store);
    }

    fn refuse(&mut self, message: &Message, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        context.outbox.refuse(confirm_to);
        if !matches!(confirm_to, ConfirmTo::Moved(..)) {
            self.dispose_of_refused(message, context);
        }
    }

    /// Dead-letters a message that the queue had no room for, or counts it as dropped.
    pub fn dispose_of_refused(&mut self, message: &Message, context: &mut Context<'_>) {
        let mut sent = Err(DropReason::Refused);
        if self.settings.overflow == Overflow::RejectPublishAndDeadLetter
            && context.dead_letter_publisher.has_room_for_refused(message.view().flags())
        {
            if !context.dead_letter_publisher.has_lease() {
                return context.dead_letter_publisher.defer(self.address, message.clone());
            }
            let (reason, must_arrive) = (DeathReason::Overflow, self.settings.dead_letters_at_least_once);
            context.drops.add_deaths(&self.settings, reason, 1);
            sent = dead_letters::post(message, reason, must_arrive, (&self.spec, &self.settings), context);
        }
        if let Err(reason) = sent {
            context.count_drops(self.address, reason, 1);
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
            Outcome::Rejected => self.dead_letters.add(lane, positions, DeathReason::Rejected, &self.settings, context),
            Outcome::Unsent | Outcome::Requeued | Outcome::Nacked if lane.parked.is_empty() => {
                self.take_back(positions, outcome, context);
            }
            // An operator gives parked messages back in the same way as others.
            Outcome::Unsent | Outcome::Requeued | Outcome::Nacked => {
                let others: Vec<_> = lane.parked.all().gaps(&positions).collect();
                let parked = lane.parked.all().overlapping(&positions);
                let parked: Vec<_> =
                    parked.map(|it| it.start.max(positions.start)..it.end.min(positions.end)).collect();
                for positions in parked {
                    lane.parked.add(positions.clone());
                    self.dead_letters.add_parked(positions, context.now);
                }
                for positions in others {
                    self.take_back(positions, outcome, context);
                }
            }
        }
        if let Some(id) = consumer {
            self.consumers.settled(id, span.count);
        }
    }

    fn take_back(&mut self, positions: Range<u64>, outcome: Outcome, context: &mut Context<'_>) {
        let lane = self.lanes.holding(positions.start);
        if outcome == Outcome::Unsent {
            return lane.requeue(positions);
        }
        if !self.settings.is_quorum && self.settings.delivery_limit.is_none() {
            lane.redelivered.insert(positions.clone(), 0);
            return lane.requeue(positions);
        }
        for (positions, returns) in lane.count_return(positions, context.store) {
            let lane = self.lanes.holding(positions.start);
            match self.settings.delivery_limit {
                // No limit would ever stop a message that always fails from blocking the others.
                None if outcome == Outcome::Nacked => self.lanes.requeue_at_back(positions),
                None => lane.requeue(positions),
                Some(limit) if u64::from(returns) <= limit => lane.requeue(positions),
                Some(_) if self.settings.is_delivery_limit_default => self.park(positions, context),
                Some(_) => self.dead_letters.add(lane, positions, DeathReason::DeliveryLimit, &self.settings, context),
            }
        }
    }

    fn park(&mut self, positions: Range<u64>, context: &mut Context<'_>) {
        if !self.address.is_replicated() {
            context.store.record_parked(self.address, positions.clone());
        } else if self.may_propose_metadata(context) {
            context.store.proposals.add(self.address, &Operation::Park(positions.clone()));
        }
        if self.settings.dead_letter_exchange.is_none() {
            let (vhost, queue, count) = (&self.spec.vhost, &self.spec.name, positions.end - positions.start);
            tracing::warn!(?vhost, ?queue, count, "parking messages that have passed the default delivery limit");
        }
        self.lanes.holding(positions.start).parked.add(positions.clone());
        self.dead_letters.add_parked(positions, context.now);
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

    /// What a purge or a deletion would drop.
    pub fn counts_with_parked(&self) -> Reply {
        Reply::Counts { messages: self.lanes.ready() + self.lanes.parked(), consumers: self.consumers.count() }
    }

    /// Drops the ready messages. Unacknowledged ones stay.
    pub fn purge(&mut self, context: &mut Context<'_>) {
        self.note_use(context.now);
        context.count_drops(self.address, DropReason::Purged, self.lanes.ready());
        self.lanes.iter_mut().for_each(|lane| lane.purge(context.store));
    }

    pub fn purge_parked(&mut self, context: &mut Context<'_>) {
        context.count_drops(self.address, DropReason::Purged, self.lanes.parked());
        for lane in self.lanes.iter_mut() {
            for positions in lane.parked.take_all() {
                lane.remove(positions, context.store);
            }
        }
    }

    pub fn consume(&mut self, address: ConsumerAddress, options: ConsumerOptions) -> Result<(), Error> {
        let is_shared = self.consumers.count() > 0 || self.settings.single_active_consumer;
        if self.consumers.has_exclusive() || (options.exclusive && is_shared) {
            return Err(ErrorKind::AccessRefused.because(format_args!("{} in exclusive use", self.spec.resource())));
        }
        self.consumers.add(address, options);
        Ok(())
    }

    pub fn pause(&mut self, id: ConsumerId, context: &mut Context<'_>) {
        self.recall_held_for(id, context);
        self.consumers.update(id, |consumer| consumer.is_paused = true);
    }

    /// Returns whether the queue should now delete itself.
    pub fn cancel(&mut self, consumer: ConsumerId, context: &mut Context<'_>) -> bool {
        self.recall_held_for(consumer, context);
        self.last_used = context.now;
        self.consumers.remove(consumer) && self.consumers.count() == 0 && self.spec.auto_delete
    }

    pub fn set_needs_credit(&mut self, id: ConsumerId, needs_credit: bool, context: &mut Context<'_>) {
        self.recall_held_for(id, context);
        self.consumers.update(id, |consumer| {
            consumer.options.needs_credit = needs_credit;
            consumer.was_refused_credit = false;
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
        let deadline = expiry.min(self.resume_at).min(self.window.shrinks_at(self.consumers.count() > 0));
        Some(deadline.min(self.unused_at())).filter(|deadline| *deadline != Timestamp::NEVER)
    }

    pub fn check_deletable(&self, if_unused: bool, if_empty: bool) -> Result<(), Error> {
        let obstacle = if if_empty && self.lanes.ready() > 0 {
            "not empty"
        } else if if_empty && self.lanes.parked() > 0 {
            "not empty: it has parked messages"
        } else if if_unused && self.consumers.count() > 0 {
            "in use"
        } else {
            return Ok(());
        };
        Err(ErrorKind::PreconditionFailed.because(format_args!("{} {obstacle}", self.spec.resource())))
    }

    /// Tells everyone who waits for a message that the queue is deleted.
    pub fn dismiss_clients(&mut self, context: &mut Context<'_>) {
        self.recall_held(context);
        context.count_drops(self.address, DropReason::QueueDeleted, self.lanes.ready() + self.lanes.parked());
        let browsers = self.browsers.drain(..).map(|browser| browser.from);
        self.getters
            .drain(..)
            .map(|(channel, _)| channel)
            .chain(browsers)
            .for_each(|channel| context.outbox.reply(channel, Reply::Gone));
        for consumer in std::mem::replace(&mut self.consumers, Consumers::new(ActiveMode::All)).addresses() {
            context.outbox.event(consumer.channel, Event::Cancelled(consumer.id));
        }
    }
}
