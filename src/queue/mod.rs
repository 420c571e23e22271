//! One queue: its messages and its consumers.
//!
//! A message stays in its place until it is settled, so a delivery is just a position. The endpoint that got it
//! remembers the position, and always reports an [`Outcome`] for it.

mod admission;
mod backup;
mod browsing;
mod consumers;
mod context;
mod dead_letter_publisher;
mod dead_letters;
mod dedup;
mod delays;
mod deliveries;
mod delivery_window;
mod direct_clients;
mod dispatcher;
mod drops;
mod export;
mod flow_control;
mod getters;
mod groups;
mod head;
mod held;
mod idle;
mod intake;
mod internal_logs;
mod level;
mod levels;
mod limits;
mod message_calls;
mod messages;
mod metadata;
mod parked;
mod purge;
mod ready_bytes;
mod ready_order;
mod report;
mod requeuer;
mod retries;
mod role;
mod round_robin;
mod timers;
mod ttl_history;
mod unsynced;
mod utilisation;

use std::{ops::Range, sync::Arc, time::Duration};

use self::{
    admission::Admission,
    backup::Backups,
    browsing::Browsers,
    consumers::ActiveMode,
    dead_letter_publisher::is_stored_dead_letter,
    dead_letters::{DEAD_LETTER_COST, DeadLetters, SourceQueue},
    delays::Delays,
    delivery_window::{DeliveryWindow, LevelWindow},
    dispatcher::Dispatcher,
    groups::Pause,
    idle::IdleTimer,
    intake::Intake,
    level::Front,
    message_calls::MessageCalls,
    metadata::MetadataWriter,
    purge::Purge,
    requeuer::Requeuer,
    timers::Timers,
    utilisation::Utilisation,
};
pub use self::{
    context::Context,
    dead_letter_publisher::DeadLetterPublisher,
    dead_letters::DeathReason,
    direct_clients::{DirectClients, DirectConsumer},
    drops::{DeadLetterStrategy, DeathKind, DropCounts, DropReason, DropTotals, Drops},
    export::{Export, drop_settled, has_messages_beyond, settled_positions},
    flow_control::FlowControl,
    getters::Wanted,
    head::HeadTimestamp,
    messages::Messages,
    report::{Activity, QueueReport, Undelivered, WorkReport},
    role::Role,
};
use crate::{
    catalog::{Overflow, QueueEntry, QueueSettings, QueueSpec},
    log::{Demand, Evictable},
    mail::{
        BackupCall, ConfirmTo, ConsumerOptions, DelayedCall, MessageCall, MessageDrain, Outcome, Reply, Settlement,
        Subset,
    },
    model::{
        ChannelAddress, ConsumerAddress, ConsumerId, Error, ErrorKind, Flags, Flow, MessageCow, MessageView, PackedRun,
        QueueAddress, QueueKind, Timestamp,
    },
    store::{Operation, RecoveredQueue, Store},
};

/// A queue that is polled with `basic.get` at least this often keeps its front in memory.
const POLLING_INTERVAL_MAX: Duration = Duration::from_secs(10);

/// Changes only make work possible, and [`dispatch`](Self::dispatch) does that work in batches. Call it after changes,
/// and at the [`deadline`](Self::deadline).
// With many queues, cache misses are most of the cost of a message. So the fields that each message touches come first.
#[repr(C)]
pub struct Queue {
    address: QueueAddress,
    /// No setting affects how a message is enqueued.
    is_plain: bool,
    /// No setting but de-duplication does, so it can still take runs of messages.
    takes_runs: bool,
    /// Some message may have a time to live.
    may_expire: bool,
    /// Some messages have expired that the last dispatch did not reach.
    is_expiring: bool,
    /// The queue has been converted, and its earlier transient messages are not all on the disk yet.
    is_converting: bool,
    last_get: Timestamp,
    /// When to go on with work that the last dispatch left.
    resume_at: Timestamp,
    utilisation: Utilisation,
    metadata: MetadataWriter,
    timers: Option<Box<Timers>>,
    messages: Messages,
    backups: Backups,
    browsers: Browsers,
    message_calls: MessageCalls,
    dead_letters: DeadLetters,
    dispatcher: Dispatcher,
    idle: IdleTimer,
    spec: Arc<QueueSpec>,
    settings: QueueSettings,
}

impl Queue {
    pub fn new(QueueEntry { address, spec, rules }: &QueueEntry, role: Role, now: Timestamp) -> Self {
        let active_mode = if !rules.settings.single_active_consumer {
            ActiveMode::All
        } else if rules.settings.has_quorum_behaviour {
            ActiveMode::Highest
        } else {
            ActiveMode::One
        };
        let mut queue = Self {
            address: *address,
            spec: spec.clone(),
            settings: QueueSettings::default(),
            is_plain: address.kind() != QueueKind::Quorum,
            takes_runs: address.kind() != QueueKind::Quorum,
            may_expire: false,
            is_expiring: false,
            is_converting: false,
            messages: Messages::new(*address, role),
            metadata: MetadataWriter::default(),
            timers: None,
            dispatcher: Dispatcher::new(active_mode),
            dead_letters: DeadLetters::default(),
            backups: Backups::default(),
            browsers: Browsers::default(),
            message_calls: MessageCalls::default(),
            last_get: Timestamp::default(),
            idle: IdleTimer::new(now),
            resume_at: Timestamp::NEVER,
            utilisation: Utilisation::new(now),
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
            self.idle.last_used = now;
        }
        if settings.overflow != self.settings.overflow {
            // A backup waits for the refusals of only those queues that had the setting when it held them.
            self.backups.break_holds();
        }
        if settings.message_ttl != self.settings.message_ttl {
            self.messages.set_ttl(settings.message_ttl);
            self.refresh_metadata();
        }
        let has_intake_rules =
            settings.has_length_limit() || settings.max_priority > 0 || settings.is_of_delayed_exchange;
        self.takes_runs = !has_intake_rules && !self.is_quorum();
        self.is_plain = self.takes_runs && settings.dedup_window.is_none();
        self.messages.levels.group(settings.groups());
        self.may_expire |= settings.message_ttl.is_some();
        self.messages.levels.count_bytes(settings.max_length_bytes.is_some());
        for level in self.messages.levels.all_mut() {
            level.set_front_expiry(None);
        }
        self.dead_letters.retry_now();
        self.dead_letters.review_parked();
        self.dispatcher.set_paused(settings.is_paused);
        self.settings = settings.clone();
    }

    pub fn address(&self) -> QueueAddress {
        self.address
    }

    fn is_quorum(&self) -> bool {
        self.address.kind() == QueueKind::Quorum
    }

    #[inline]
    fn has_consumers(&self) -> bool {
        self.dispatcher.consumers.count() > 0
    }

    // Publishing

    #[inline(always)]
    pub fn enqueue(&mut self, message: MessageCow<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        let flags = message.view().flags();
        self.note_publishes(1, flags, context);
        if self.is_plain && !flags.contains(Flags::ASKS_FOR_DELAY) {
            self.messages.enqueue(0, message, context);
        } else {
            self.enqueue_by_settings(message, confirm_to, context);
        }
    }

    /// Enqueues the next `count` messages. `confirm_to` is the first one's.
    #[inline(always)]
    pub fn enqueue_many(
        &mut self,
        messages: &mut MessageDrain<'_>,
        count: u32,
        confirm_to: ConfirmTo,
        context: &mut Context<'_>,
    ) {
        let takes_runs = self.takes_runs && matches!(self.messages.role(), Role::Local);
        let mut index = 0;
        while index < count {
            if takes_runs && let Some(run) = messages.next_run((count - index) as usize) {
                self.note_publishes(run.count(), run.flags(), context);
                if self.is_plain && !run.flags().contains(Flags::ASKS_FOR_DELAY) {
                    self.messages.enqueue_run(run, context);
                } else {
                    self.enqueue_run_by_settings(run, confirm_to.later(index), context);
                }
                index += run.count() as u32;
            } else {
                self.enqueue_next(messages, confirm_to.later(index), context);
                index += 1;
            }
        }
    }

    #[inline(never)]
    fn enqueue_run_by_settings(&mut self, run: PackedRun<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        if !run.flags().contains(Flags::ASKS_FOR_DELAY) {
            return self.intake().enqueue_run(run, confirm_to, context);
        }
        for (index, message) in (0..).zip(run.messages()) {
            self.enqueue_by_settings(MessageCow::Borrowed(message), confirm_to.later(index), context);
        }
    }

    /// This is apart, so that the path of runs stays short.
    #[inline(never)]
    fn enqueue_next(&mut self, messages: &mut MessageDrain<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        self.enqueue(messages.next().expect("a publish comes with its message"), confirm_to, context);
    }

    #[inline(always)]
    fn note_publishes(&mut self, count: usize, flags: Flags, context: &mut Context<'_>) {
        self.dispatcher.deliveries.meter.add(Flow::Publish, count as u64, context.now);
        self.may_expire |= flags.contains(Flags::EXPIRES);
        if self.may_expire || !self.is_plain {
            // Each message pays for one to leave, so that dropping keeps up with any rate of publishing.
            context.budget += count * (1 + DEAD_LETTER_COST);
        }
    }

    fn enqueue_by_settings(&mut self, message: MessageCow<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        let Some(accepted) = self.intake().check(message.view(), confirm_to, context) else { return };
        let may_refuse = match confirm_to {
            _ if accepted.due.is_some_and(|due| due > context.wall_clock()) => false,
            ConfirmTo::Forced => false,
            ConfirmTo::Moved(..) => true,
            _ => self.settings.overflow != Overflow::DropHead,
        };
        let body_size = message.view().body_size();
        if may_refuse && limits::is_full(body_size, &self.messages, &self.settings) {
            self.dispatch(context);
            if limits::is_full(body_size, &self.messages, &self.settings) {
                return self.refuse(message.view(), confirm_to, context);
            }
        }
        self.intake().enqueue(message, accepted, context);
    }

    #[inline(always)]
    fn intake(&mut self) -> Intake<'_> {
        Intake { settings: &self.settings, messages: &mut self.messages, timers: &mut self.timers }
    }

    fn refuse(&mut self, message: MessageView<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        context.outbox.refuse(confirm_to);
        if !matches!(confirm_to, ConfirmTo::Moved(..)) {
            self.dispose_of_refused(message, context);
        }
    }

    /// Dead-letters a message that the queue had no room for, or counts it as dropped.
    pub fn dispose_of_refused(&mut self, message: MessageView<'_>, context: &mut Context<'_>) {
        if is_stored_dead_letter(message.flags()) && self.settings.overflow == Overflow::RejectPublishAndDeadLetter {
            self.backups.note_refusal(self.address, context);
        }
        let source = SourceQueue { spec: &self.spec, settings: &self.settings };
        dead_letters::dispose_of_refused(message, self.address, source, context);
    }

    // Dispatching

    pub fn dispatch(&mut self, context: &mut Context<'_>) {
        self.resume_at = Timestamp::NEVER;
        if !self.backups.is_empty() {
            self.resume_at = self.backups.serve(&mut self.messages.levels, &mut self.dispatcher.getters, context);
        }
        if let Some(timers) = &mut self.timers {
            let may_move = !self.backups.is_holding();
            let source = SourceQueue { spec: &self.spec, settings: &self.settings };
            let resume_at = timers.serve(may_move, &mut self.messages, &mut self.dead_letters, source, context);
            self.resume_at = self.resume_at.min(resume_at);
        }
        if !self.message_calls.is_empty() {
            let may_move = !self.backups.is_holding();
            self.message_calls.answer(may_move, &mut self.messages, &mut self.dispatcher.getters, context);
        }
        while self.expire(context.now, context) && self.admit(context) {
            if !self.answer_getter(context) && !self.dispatcher.give_turn(&mut self.messages.levels, context) {
                break;
            }
        }
        if self.may_expire && self.dispatcher.consumers.asked() == 0 {
            // What expires in this very millisecond has had its one chance, which is all that a TTL of 0 gives.
            self.is_expiring = !self.expire(context.now + Duration::from_millis(1), context);
        }
        self.drop_overflow(context);
        if self.dead_letters.has_work() && !self.backups.is_holding() {
            let source = SourceQueue { spec: &self.spec, settings: &self.settings };
            let resume_at = self.dead_letters.send(&mut self.messages.levels, source, context);
            self.resume_at = self.resume_at.min(resume_at);
        }
        if !self.browsers.is_empty() {
            self.browsers.answer(&mut self.messages.levels, context);
        }
        let (has_consumers, mut awaits_consumers) = (self.has_consumers(), false);
        if (has_consumers || self.last_get == context.now)
            && let Some(level) = self.messages.levels.first(Front::Deliverable)
        {
            let position = level.front_position(Front::Deliverable);
            level.log_mut().read_ahead(position, context.store);
            awaits_consumers = has_consumers && self.dispatcher.consumers.next().is_none();
        }
        self.utilisation.update(awaits_consumers, context.now);
        let deliveries = &mut self.dispatcher.deliveries;
        if self.address.is_durable() && (self.metadata.needs_update() || !deliveries.are_at_rest(context.now)) {
            self.metadata.update(&mut self.messages, deliveries, has_consumers, context);
        }
    }

    /// Finds the messages whose groups are free. Returns whether dispatch can go on.
    #[inline]
    fn admit(&mut self, context: &mut Context<'_>) -> bool {
        if !self.messages.levels.has_groups() {
            return true;
        }
        let Self { settings, messages, dead_letters, .. } = self;
        let mut admission = Admission { settings, messages, dead_letters, may_expire: self.may_expire };
        let prepared = admission.prepare(&self.dispatcher, context);
        if prepared == Err(Pause::Budget) {
            self.resume_at = context.now;
        }
        prepared.is_ok()
    }

    /// Returns whether a getter has got its answer.
    #[inline]
    fn answer_getter(&mut self, context: &mut Context<'_>) -> bool {
        let Some(&(_, wanted)) = self.dispatcher.getters.waiting.front() else { return false };
        if !matches!(wanted, Wanted::Parked(_)) && !self.drop_overflow(context) {
            return false;
        }
        let Dispatcher { getters, deliveries, .. } = &mut self.dispatcher;
        getters.answer_first(&mut self.messages.levels, deliveries, context)
    }

    /// Returns whether no message that expires before `cutoff` is left at the front.
    #[inline(always)]
    fn expire(&mut self, cutoff: Timestamp, context: &mut Context<'_>) -> bool {
        if !self.may_expire {
            return true;
        }
        let is_done = limits::drop_expired(cutoff, &mut self.messages, &mut self.dead_letters, &self.settings, context);
        if !is_done && context.budget == 0 {
            self.resume_at = context.now;
        }
        is_done
    }

    /// Returns whether no message is left to drop for a length limit.
    #[inline(always)]
    fn drop_overflow(&mut self, context: &mut Context<'_>) -> bool {
        if self.is_plain || self.settings.overflow != Overflow::DropHead || !self.settings.has_length_limit() {
            return true;
        }
        let claimed = self.dispatcher.consumers.asked();
        let is_done =
            limits::drop_overflow(claimed, &mut self.messages, &mut self.dead_letters, &self.settings, context);
        if !is_done && context.budget == 0 {
            self.resume_at = context.now;
        }
        is_done
    }

    /// When a dispatch is next due without any change.
    #[inline]
    pub fn deadline(&self) -> Option<Timestamp> {
        let expiry = if self.may_expire { limits::next_expiry(&self.messages.levels) } else { Timestamp::NEVER };
        let shrinks_at = self.dispatcher.deliveries.window.shrinks_at(self.has_consumers());
        let deadline = expiry.min(self.resume_at).min(shrinks_at).min(self.unused_at());
        Some(deadline).filter(|deadline| *deadline != Timestamp::NEVER)
    }

    #[inline]
    pub fn has_backlog_to_share(&self) -> bool {
        self.dispatcher.consumers.count() > 1 && self.messages.levels.ready() > 0
    }

    // Settling

    #[inline]
    pub fn settle(&mut self, Settlement { consumer, span, outcome, .. }: Settlement, context: &mut Context<'_>) {
        let positions = span.positions();
        match outcome {
            Outcome::Acked | Outcome::Taken => {
                if outcome == Outcome::Acked {
                    self.dispatcher.deliveries.meter.add(Flow::Ack, span.count.into(), context.now);
                }
                self.messages.commit(Operation::Settle(positions), context);
            }
            Outcome::Rejected => {
                self.dead_letters.add(positions, DeathReason::Rejected, &mut self.messages, &self.settings, context);
            }
            Outcome::Unsent | Outcome::Requeued | Outcome::Nacked | Outcome::Failed => {
                let Self { spec, settings, messages, dead_letters, .. } = self;
                Requeuer { spec, settings, messages, dead_letters }.take_back(positions, outcome, context);
                if self.settings.retry.is_enabled() && !matches!(self.messages.role(), Role::Follower) {
                    Timers::get_or_add(&mut self.timers, &self.messages.levels);
                }
            }
        }
        if let Some(id) = consumer {
            self.dispatcher.consumers.settled(id, span.count);
        } else if self.dispatcher.getters.settled(&span.positions()) && outcome == Outcome::Taken {
            self.backups.break_holds();
        }
    }

    /// The targets have confirmed these dead letters.
    pub fn release_dead_letters(&mut self, positions: Range<u64>, context: &mut Context<'_>) {
        let count = positions.end - positions.start;
        self.dead_letters.confirmed(count);
        self.backups.break_holds();
        if self.is_quorum() && self.settings.dead_letters_at_least_once {
            context.drops.totals.confirmed += count;
        }
        self.messages.commit(Operation::Settle(positions), context);
    }

    /// While a disk that this queue needs is low on space, this many dead letters have not been sent. Otherwise it
    /// returns 0.
    pub fn dead_letters_awaiting_disk(&self, context: &Context<'_>) -> u64 {
        let needs_low_disk = context.dead_letter_publisher.needs_unhealthy_node(self.address, context.catalog);
        if context.store.space.is_low || needs_low_disk { self.dead_letters.unsent() } else { 0 }
    }

    /// Drops the ready and the delayed messages, and the dead letters that await disk space. Unacknowledged ones stay.
    pub fn purge(&mut self, context: &mut Context<'_>) {
        self.note_use(context.now);
        let dead_letters = self.dead_letters_awaiting_disk(context);
        context.count_drops(self.address, DropReason::Purged, self.undelivered() + dead_letters);
        let delays = self.timers.as_mut().map(|timers| &mut timers.delays);
        let dead_letters = (dead_letters > 0).then_some(&mut self.dead_letters);
        Purge { messages: &mut self.messages, delays, dead_letters }.run(context);
    }

    /// Gives the number of messages that are ready or delayed.
    fn undelivered(&self) -> u64 {
        let levels = &self.messages.levels;
        let released = self.messages.role().proposed().filter(|_| self.is_releasing()).map_or(0, |it| it.messages);
        levels.ready() + levels.retrying() + self.timers.as_ref().map_or(0, |timers| timers.delays.count()) + released
    }

    /// If so, a leader's proposed messages may be ones that were confirmed long ago, and are due now.
    fn is_releasing(&self) -> bool {
        self.timers.as_ref().is_some_and(|timers| timers.delays.has_moves_in_flight())
    }

    pub fn purge_parked(&mut self, context: &mut Context<'_>) {
        context.count_drops(self.address, DropReason::Purged, self.messages.levels.parked());
        purge::drop_parked(&mut self.messages, context);
    }

    // Clients

    pub fn get(&mut self, from: ChannelAddress, wanted: Wanted, context: &mut Context<'_>) {
        self.last_get = context.now;
        self.idle.last_used = context.now;
        if self.backups.is_holding() && !matches!(wanted, Wanted::One { .. }) {
            return self.backups.defer_move(from, wanted);
        }
        self.dispatcher.getters.waiting.push_back((from, wanted));
        self.dispatch(context);
    }

    pub fn browse(&mut self, from: ChannelAddress, subset: Subset, skip: u64, count: u32) {
        self.browsers.add(from, subset, skip, count);
    }

    pub fn answer_about_messages(&mut self, from: ChannelAddress, call: MessageCall, context: &mut Context<'_>) {
        match call {
            MessageCall::Browse { subset, skip, count } => self.browsers.add_with_ids(from, subset, skip, count),
            _ => self.message_calls.add(from, call),
        }
        self.dispatch(context);
    }

    pub fn answer_about_delayed(&mut self, from: ChannelAddress, call: DelayedCall, context: &mut Context<'_>) {
        Timers::get_or_add(&mut self.timers, &self.messages.levels).calls.add(from, call);
        self.dispatch(context);
    }

    pub fn consume(&mut self, address: ConsumerAddress, options: ConsumerOptions) -> Result<(), Error> {
        let is_shared = self.has_consumers() || self.settings.single_active_consumer;
        if self.dispatcher.consumers.has_exclusive() || (options.exclusive && is_shared) {
            return Err(ErrorKind::AccessRefused.because(format_args!("{} in exclusive use", self.spec.resource())));
        }
        self.dispatcher.consumers.add(address, options);
        Ok(())
    }

    pub fn pause(&mut self, id: ConsumerId, context: &mut Context<'_>) {
        self.dispatcher.recall_held_for(id, &mut self.messages.levels, context);
        self.dispatcher.consumers.update(id, |consumer| consumer.is_paused = true);
    }

    /// Returns whether the queue should now delete itself.
    pub fn cancel(&mut self, id: ConsumerId, context: &mut Context<'_>) -> bool {
        self.dispatcher.recall_held_for(id, &mut self.messages.levels, context);
        self.idle.last_used = context.now;
        let was_consumer = self.dispatcher.consumers.remove(id);
        was_consumer && !self.has_consumers() && self.spec.auto_delete
    }

    pub fn set_needs_credit(&mut self, id: ConsumerId, needs_credit: bool, context: &mut Context<'_>) {
        self.dispatcher.recall_held_for(id, &mut self.messages.levels, context);
        self.dispatcher.consumers.update(id, |consumer| {
            consumer.options.needs_credit = needs_credit;
            consumer.was_refused_credit = false;
        });
    }

    pub fn set_timed_out(&mut self, id: ConsumerId, count: u64) {
        self.dispatcher.consumers.set_timed_out(id, count);
    }

    /// Uses what it can of the credit that the consumer's channel has granted, and gives the rest back.
    pub fn use_credit(&mut self, address: ConsumerAddress, asked: u32, granted: u32, context: &mut Context<'_>) {
        self.dispatcher.use_credit(address, asked, granted, &mut self.messages.levels, context);
    }

    /// Flow control has room again for this consumer. `None` means the first waiting `basic.get`.
    pub fn unblock(&mut self, consumer: Option<ConsumerId>) {
        match consumer {
            Some(id) => self.dispatcher.consumers.update(id, |consumer| consumer.is_blocked = false),
            None => self.dispatcher.getters.is_blocked = false,
        }
    }

    /// Takes back the messages that wait for the delivery window, as no client has seen them.
    pub fn recall_held(&mut self, context: &mut Context<'_>) {
        self.dispatcher.recall_held(&mut self.messages.levels, context);
    }

    /// A client that asks for the counts uses the queue.
    pub fn counts(&mut self, now: Timestamp) -> Reply {
        self.note_use(now);
        Reply::Counts { messages: self.messages.levels.ready(), consumers: self.dispatcher.consumers.count() }
    }

    /// Gives what a purge or a deletion would drop.
    pub fn counts_to_drop(&self) -> Reply {
        let messages = self.undelivered() + self.messages.levels.parked();
        Reply::Counts { messages, consumers: self.dispatcher.consumers.count() }
    }

    pub fn report_counts(&self, now: Timestamp) -> QueueReport {
        let Self { messages, dispatcher, timers, dead_letters, .. } = self;
        QueueReport::of_counts(messages, dispatcher, timers.as_deref(), dead_letters.count(), now)
    }

    pub fn report(&self, now: Timestamp) -> QueueReport {
        let Self { messages, dispatcher, timers, dead_letters, .. } = self;
        let activity = Activity::new(&messages.levels, dispatcher, self.utilisation, self.idle.last_used, now);
        let report = QueueReport::new(messages, dispatcher, timers.as_deref(), dead_letters.count(), now);
        QueueReport { activity: Some(activity), ..report }
    }

    // Backups

    pub fn answer_backup(&mut self, from: ChannelAddress, call: BackupCall, context: &mut Context<'_>) {
        let is_busy = self.dead_letters.has_in_flight() || self.dispatcher.getters.has_moving() || self.is_releasing();
        self.backups.answer(from, call, is_busy, self.settings.overflow, &self.messages, context);
        if call.confirms_leader() && matches!(self.messages.role(), Role::Leader(_)) {
            // This gives the answer a commit to wait for.
            self.refresh_metadata();
        }
        self.dispatch(context);
    }

    /// This stays true until the dispatch after a hold has ended.
    pub fn is_used_by_backup(&self) -> bool {
        !self.backups.is_empty()
    }

    /// Ends a backup's hold on a deleted queue, which answers no calls.
    pub fn release_backup(&mut self, backup: u64) {
        self.backups.release(backup);
    }

    // Deleting

    /// The time of `x-expires` begins again.
    pub fn note_use(&mut self, now: Timestamp) {
        self.idle.last_used = now;
    }

    pub fn keep_until(&mut self, time: Timestamp) {
        self.idle.kept_until = time;
    }

    pub fn set_expects_consumer(&mut self, expects_consumer: bool) {
        self.idle.expects_consumer = expects_consumer;
    }

    /// When `x-expires` deletes the queue, unless somebody uses it before.
    #[inline]
    pub fn unused_at(&self) -> Timestamp {
        let is_following = matches!(self.messages.role(), Role::Follower);
        if self.has_consumers() || self.is_expiring || is_following {
            return Timestamp::NEVER;
        }
        self.idle.deadline(self.settings.expires)
    }

    pub fn check_deletable(&self, if_unused: bool, if_empty: bool, context: &Context<'_>) -> Result<(), Error> {
        let obstacle = if if_empty && self.messages.levels.ready() > 0 {
            "not empty"
        } else if if_empty && self.undelivered() > 0 {
            "not empty: it has delayed messages"
        } else if if_empty && self.messages.levels.parked() > 0 {
            "not empty: it has parked messages"
        } else if if_empty && self.dead_letters_awaiting_disk(context) > 0 {
            "not empty: it has dead letters that wait for disk space"
        } else if if_unused && self.has_consumers() {
            "in use"
        } else {
            return Ok(());
        };
        Err(ErrorKind::PreconditionFailed.because(format_args!("{} {obstacle}", self.spec.resource())))
    }

    /// Tells everyone who waits for a message that the queue is deleted.
    pub fn dismiss_clients(&mut self, context: &mut Context<'_>) {
        self.recall_held(context);
        context.count_drops(self.address, DropReason::QueueDeleted, self.undelivered() + self.messages.levels.parked());
        if let Some(timers) = &mut self.timers {
            timers.calls.dismiss(context.outbox);
        }
        self.backups.dismiss(context.outbox);
        self.browsers.dismiss(context.outbox);
        self.message_calls.dismiss(context.outbox);
        self.dispatcher.dismiss_clients(context);
    }

    /// Takes the place of `dispatch` for a deleted queue. Returns whether all its dead letters are confirmed.
    pub fn drain_dead_letters(&mut self, context: &mut Context<'_>) -> bool {
        // Nothing waits for a target any more.
        self.settings.dead_letters_at_least_once = false;
        self.dead_letters.retry_now();
        self.resume_at = self.backups.serve(&mut self.messages.levels, &mut self.dispatcher.getters, context);
        if !self.backups.is_holding() {
            let source = SourceQueue { spec: &self.spec, settings: &self.settings };
            self.resume_at = self.dead_letters.send(&mut self.messages.levels, source, context);
        }
        self.dead_letters.is_drained()
    }

    /// A deleted queue gives up the dead letters that it could not send in time.
    pub fn abandon_dead_letters(&mut self, context: &mut Context<'_>) {
        let count = self.dead_letters.take_unsent().map(|positions| positions.end - positions.start).sum();
        context.count_drops(self.address, DropReason::QueueDeleted, count);
    }

    pub fn resume_at(&self) -> Option<Timestamp> {
        Some(self.resume_at).filter(|time| *time != Timestamp::NEVER)
    }

    /// Gives back the memory and the files of a deleted queue.
    pub fn discard(self, store: &mut Store) {
        self.messages.discard(store);
    }

    // Storage

    /// Gives the stored state, for paging, checkpoints and replication.
    pub fn messages(&self) -> &Messages {
        &self.messages
    }

    pub fn messages_mut(&mut self) -> &mut Messages {
        &mut self.messages
    }

    pub fn recover(&mut self, recovered: RecoveredQueue, store: &mut Store) {
        let stopped_cleanly = recovered.stopped_cleanly;
        self.messages.recover(recovered, store);
        if matches!(self.messages.role(), Role::Local) {
            self.take_over(stopped_cleanly, store);
        }
    }

    /// Starts to serve the messages that an earlier run or leader has left.
    fn take_over(&mut self, stopped_cleanly: bool, store: &Store) {
        self.messages.rewind(stopped_cleanly, store.clock_offset);
        let levels = &self.messages.levels;
        let has_timers = levels.retrying() > 0 || !levels.internal.all().is_empty();
        self.may_expire |= levels.ready() > 0 || has_timers;
        if has_timers {
            Timers::get_or_add(&mut self.timers, levels);
        }
        self.dispatcher.deliveries.window = DeliveryWindow::default();
        self.metadata = MetadataWriter::taking_over(&self.messages);
        self.dead_letters.review_parked();
        self.dead_letters.resume_rejected(&self.messages.levels);
    }

    /// The next dispatch stores the metadata again, because something in it has changed.
    pub fn refresh_metadata(&mut self) {
        self.metadata.is_stale = self.address.is_durable();
    }

    /// Call it when the journal takes writes again. A deleted queue needs this too, as a crash could bring it back.
    pub fn restore_window(&mut self, context: &mut Context<'_>) {
        let is_local = matches!(self.messages.role(), Role::Local);
        if is_local && self.metadata.resume(&mut self.dispatcher.deliveries.window, &mut self.messages, context) {
            self.metadata.write(&mut self.messages, context);
        }
    }

    pub fn evictable(&self, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let is_active = self.has_consumers() || now.since(self.last_get) < POLLING_INTERVAL_MAX;
        // A front that left while its consumer asks for credit would be loaded, asked for and evicted without end.
        let is_pinned = self.dispatcher.consumers.asked() > 0;
        let of_levels = self.messages.levels.all().iter().flat_map(move |level| {
            let position = level.front_position(Front::Deliverable);
            level.log().evictable(Demand { position, is_active, is_pinned }, now, store)
        });
        of_levels.chain(self.internal_evictable(now, store))
    }

    /// Gives those of the [`evictable`](Self::evictable) pages that have delayed messages or de-duplication keys.
    pub fn internal_evictable(&self, now: Timestamp, store: &Store) -> impl Iterator<Item = Evictable> {
        let delays = self.timers.as_ref().map(|timers| &timers.delays);
        self.messages.levels.internal.all().iter().flat_map(move |log| Delays::evictable(delays, log, now, store))
    }

    /// The journal has reported an append that the queue has awaited with [`Store::await_messages`].
    pub fn take_journal_report(&mut self, context: &mut Context<'_>) {
        self.messages.take_journal_report(context.store);
        // This cannot wait for a dispatch. A checkpoint may come first, and a deleted queue has none.
        if let Some(timers) = &mut self.timers {
            timers.delays.poll(&mut self.messages, context);
        }
    }

    // Conversion

    /// Makes a durable classic queue store every message. Once the journal is synced, call `persist` on its
    /// levels.
    pub fn begin_conversion(&mut self, converted: &QueueEntry, context: &mut Context<'_>) {
        self.address = converted.address;
        self.spec = converted.spec.clone();
        self.is_plain = false;
        self.takes_runs = false;
        self.is_converting = true;
        self.messages.levels.convert(self.address, context.store);
        self.metadata.write(&mut self.messages, context);
    }

    pub fn end_conversion(&mut self) {
        self.is_converting = false;
    }

    pub fn is_converting(&self) -> bool {
        self.is_converting
    }

    /// Makes a converted queue the leader of a new Raft log. Unlike [`lead`](Self::lead), it keeps its deliveries.
    pub fn lead_in_place(&mut self, context: &mut Context<'_>) -> DirectClients {
        self.recall_held(context);
        self.dispatcher.deliveries.window.forget_ticket();
        self.messages.become_leader();
        // The moves that a hold has deferred are among the calls to hand over.
        self.backups.end_holds(&mut self.dispatcher.getters);
        DirectClients::take(
            &mut self.dispatcher,
            &mut self.browsers,
            &mut self.message_calls,
            &mut self.backups,
            self.timers.as_deref_mut(),
            context,
        )
    }

    /// Sends the consumer's later mail to `channel`, which has a flow control window of its own.
    pub fn redirect_consumer(&mut self, id: ConsumerId, channel: ChannelAddress) {
        self.dispatcher.consumers.update(id, |consumer| {
            consumer.address.channel = channel;
            consumer.is_blocked = false;
        });
    }

    // Replicas

    /// Call it with every entry of the Raft log applied.
    pub fn lead(&mut self, now: Timestamp, store: &Store) {
        self.take_over(false, store);
        self.messages.become_leader();
        self.idle.last_used = now;
    }

    /// Forgets the clients without telling them. Call [`recall_held`](Self::recall_held) first.
    pub fn follow(&mut self) {
        self.messages.become_follower();
        self.dispatcher.forget_clients();
        self.dead_letters = DeadLetters::default();
        self.timers = None;
        self.idle.expects_consumer = false;
        self.backups = Backups::default();
        self.browsers = Browsers::default();
        self.message_calls = MessageCalls::default();
    }

    /// Tells the next leader exactly which messages this one has delivered.
    pub fn prepare_handover(&mut self, context: &mut Context<'_>) {
        self.recall_held(context);
        if !self.messages.replicas_read_all_operations(context) {
            return;
        }
        let mut delivered = Vec::new();
        for level in self.messages.levels.all_mut() {
            delivered.extend(level.delivered());
            level.window = LevelWindow::default();
        }
        for (positions, count) in delivered {
            self.messages.commit(Operation::DeliveryCount(positions, count), context);
        }
        self.dispatcher.deliveries.window = DeliveryWindow::default();
        self.metadata.write(&mut self.messages, context);
    }
}
