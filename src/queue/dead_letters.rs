//! Messages that a queue has given up, on their way to its dead-letter exchange.
//!
//! Each keeps its place, like an unacknowledged delivery, until every target has confirmed its copy. So a crash
//! may duplicate a dead letter, but never loses one. They also wait there while the disk has no space for the copies.
//!
//! The due messages of a delayed exchange leave its queue in the same way.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::{Context, DropReason, levels::Levels, messages::Messages, role::Role};
use crate::{
    catalog::{Overflow, QueueSettings, QueueSpec, TRACE_EXCHANGE},
    endpoint::{DeadLetter, DueMessage},
    mail::ConfirmTo,
    model::{MessageView, QueueAddress, Timestamp},
    store::{LogId, Operation},
};

/// One dead letter takes this much of the budget, where an expiry takes one.
pub(super) const DEAD_LETTER_COST: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Trying a parked message again may read it from the disk, so many are tried less often.
const RETRY_DELAY_PER_PARKED: Duration = Duration::from_millis(10);

/// The queue that a dead letter comes from. Its settings say where the letter goes.
#[derive(Clone, Copy)]
pub(super) struct SourceQueue<'a> {
    pub(super) spec: &'a QueueSpec,
    pub(super) settings: &'a QueueSettings,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeathReason {
    Rejected,
    Expired,
    Overflow,
    DeliveryLimit,
}

/// Why a message goes to other queues.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Death(DeathReason),
    /// A delayed exchange has held it for long enough.
    Due,
}

#[derive(Default)]
pub(super) struct DeadLetters {
    unsent: VecDeque<(Range<u64>, Cause)>,
    /// The first unsent one had no target and must not be lost, so all wait until this time.
    retry_at: Timestamp,
    unsent_wait: SpaceWait,
    /// The number that are sent, but not confirmed yet.
    in_flight: u64,
    /// Parked messages to try. Each stays parked unless it has a target.
    parked_to_try: VecDeque<Range<u64>>,
    /// When to try all parked messages again. `None` means that there are none, or no exchange is named.
    parked_retry_at: Option<Timestamp>,
    parked_wait: SpaceWait,
}

/// Keeps the targets of a dead letter that waits for disk space, and the time at which it is routed again.
///
/// Without them each dispatch would read the letter. Memory is short while the disk is, so each read may be a load.
#[derive(Default)]
struct SpaceWait(Option<Box<(Vec<QueueAddress>, Timestamp)>>);

impl SpaceWait {
    /// Returns when it ends at the latest. A change of the bindings may leave the letter other targets by then.
    fn begin(&mut self, targets: Vec<QueueAddress>, now: Timestamp) -> Timestamp {
        self.0 = Some(Box::new((targets, now + RETRY_DELAY)));
        now + RETRY_DELAY
    }

    /// Returns `None` if the wait is over.
    fn end(&mut self, source: QueueAddress, context: &mut Context<'_>) -> Option<Timestamp> {
        let (targets, end) = self.0.as_deref()?;
        if *end > context.now && !context.dead_letter_publisher.has_disk_space(source, targets, context.catalog) {
            return Some(*end);
        }
        self.0 = None;
        None
    }
}

impl DeathReason {
    pub const ALL: [Self; 4] = [Self::Rejected, Self::Expired, Self::Overflow, Self::DeliveryLimit];

    pub fn name(self) -> &'static str {
        DropReason::from(self).name()
    }
}

impl DeadLetters {
    pub(super) fn count(&self) -> u64 {
        self.in_flight + self.unsent()
    }

    pub(super) fn unsent(&self) -> u64 {
        self.unsent.iter().map(|(positions, _)| positions.end - positions.start).sum()
    }

    pub(super) fn take_unsent(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.unsent.drain(..).map(|(positions, _)| positions)
    }

    pub(super) fn retry_now(&mut self) {
        self.retry_at = Timestamp::default();
        self.unsent_wait = SpaceWait::default();
    }

    /// The queue may have parked messages, and an exchange for them.
    pub(super) fn review_parked(&mut self) {
        self.parked_retry_at = Some(Timestamp::default());
    }

    pub(super) fn add_parked(&mut self, positions: Range<u64>, now: Timestamp) {
        self.parked_to_try.push_back(positions);
        self.parked_retry_at.get_or_insert(now + RETRY_DELAY);
    }

    /// Takes messages that are no longer ready. Without a dead-letter exchange they are simply dropped, but not
    /// while the node has no lease: a policy may have named one since.
    pub(super) fn add(
        &mut self,
        positions: Range<u64>,
        reason: DeathReason,
        messages: &mut Messages,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) {
        let (queue, count) = (messages.levels.queue(), positions.end - positions.start);
        context.drops.add_deaths(queue.kind(), settings, reason, count);
        if settings.dead_letter_exchange.is_none() && context.dead_letter_publisher.has_lease() {
            context.count_drops(queue, reason.into(), count);
            return messages.commit(Operation::Settle(positions), context);
        }
        if reason == DeathReason::Rejected && matches!(messages.role(), Role::Leader(_)) {
            // The dead letter may wait for long, and a new leader could tell the other reasons but not this one.
            messages.commit(Operation::Reject(positions.clone()), context);
        }
        let cause = Cause::Death(reason);
        match self.unsent.back_mut() {
            Some((last, same)) if last.end == positions.start && *same == cause => last.end = positions.end,
            _ => self.unsent.push_back((positions, cause)),
        }
    }

    /// Takes a message that has left the schedule of a delayed exchange's queue.
    pub(super) fn add_due(&mut self, position: u64) {
        self.unsent.push_back((position..position + 1, Cause::Due));
    }

    /// Takes over the rejected messages whose dead letters an earlier leader has not seen confirmed.
    pub(super) fn resume_rejected(&mut self, levels: &Levels) {
        let rejected = levels.all().iter().flat_map(|level| level.rejected.iter());
        self.unsent.extend(rejected.map(|positions| (positions.clone(), Cause::Death(DeathReason::Rejected))));
    }

    pub(super) fn confirmed(&mut self, count: u64) {
        self.in_flight -= count;
    }

    pub(super) fn has_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    pub(super) fn is_drained(&self) -> bool {
        self.unsent.is_empty() && self.parked_to_try.is_empty() && self.in_flight == 0
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.unsent.is_empty() || self.parked_retry_at.is_some()
    }

    /// Sends dead letters until it lacks a message, credit or budget. A load or new credit brings another dispatch.
    /// Gives when to call it again otherwise.
    pub(super) fn send(
        &mut self,
        levels: &mut Levels,
        source: SourceQueue<'_>,
        context: &mut Context<'_>,
    ) -> Timestamp {
        let parked_due = self.send_parked(levels, source, context);
        parked_due.min(self.send_unsent(levels, source, context))
    }

    fn send_unsent(&mut self, levels: &mut Levels, source: SourceQueue<'_>, context: &mut Context<'_>) -> Timestamp {
        let (queue, must_arrive) = (levels.queue(), source.settings.dead_letters_at_least_once);
        if let Some(end) = self.unsent_wait.end(queue, context) {
            return end;
        }
        while let Some((positions, cause)) = self.unsent.front_mut() {
            if context.budget < DEAD_LETTER_COST || self.retry_at > context.now {
                return context.now.max(self.retry_at);
            }
            if !context.dead_letter_publisher.has_credit(queue) {
                break;
            }
            let position = positions.start;
            let log = levels.log_mut(LogId::of(position));
            let Some(run) = log.read(position..position + 1, context.store) else { break };
            context.budget -= DEAD_LETTER_COST;
            let routed = match *cause {
                Cause::Death(reason) => route(run.first_entry().message, reason, source, context),
                Cause::Due => route_due(run.first_entry().message, queue, context),
            };
            match routed {
                Ok(routed) if !routed.has_disk_space(queue, context) => {
                    return self.unsent_wait.begin(routed.queues, context.now);
                }
                Ok(routed) => routed.send(must_arrive, context),
                Err(DropReason::DeadLetterUnroutable) if must_arrive => {
                    self.retry_at = context.now + RETRY_DELAY;
                    continue;
                }
                Err(reason) => context.count_drops(queue, reason, 1),
            }
            context.dead_letter_publisher.release_when_confirmed(queue, position);
            positions.start += 1;
            self.in_flight += 1;
            self.unsent.pop_front_if(|(positions, _)| positions.is_empty());
        }
        Timestamp::NEVER
    }

    fn send_parked(&mut self, levels: &mut Levels, source: SourceQueue<'_>, context: &mut Context<'_>) -> Timestamp {
        let Some(due) = self.parked_retry_at else { return Timestamp::NEVER };
        let (queue, parked) = (levels.queue(), levels.parked());
        let SourceQueue { spec, settings } = source;
        let Some(exchange) = settings.dead_letter_exchange.as_ref().filter(|_| parked > 0) else {
            self.parked_to_try.clear();
            self.parked_retry_at = None;
            return Timestamp::NEVER;
        };
        if self.parked_to_try.is_empty() && due <= context.now {
            let mut delay = RETRY_DELAY;
            if context.catalog.vhost(&spec.vhost).is_ok_and(|vhost| vhost.has_exchange(exchange)) {
                self.parked_to_try.extend(levels.all().iter().flat_map(|level| level.parked.waiting().iter().cloned()));
                delay += RETRY_DELAY_PER_PARKED * parked.try_into().unwrap_or(u32::MAX);
            }
            self.parked_retry_at = Some(context.now + delay);
        }
        if let Some(end) = self.parked_wait.end(queue, context) {
            return end;
        }
        while let Some(positions) = self.parked_to_try.front_mut() {
            let level = levels.holding(positions.start);
            let Some(position) = level.parked.first_waiting_among(positions) else {
                self.parked_to_try.pop_front();
                continue;
            };
            if context.budget < DEAD_LETTER_COST {
                return context.now;
            }
            if !context.dead_letter_publisher.has_credit(queue) {
                return Timestamp::NEVER;
            }
            let Some(found) = level.read(position..position + 1, context.store) else { return Timestamp::NEVER };
            context.budget -= DEAD_LETTER_COST;
            let routed = route(found.run.first_entry().message, DeathReason::DeliveryLimit, source, context);
            if let Ok(routed) = &routed
                && !routed.has_disk_space(queue, context)
            {
                return self.parked_wait.begin(routed.queues.clone(), context.now);
            }
            positions.start = position + 1;
            if let Ok(routed) = routed {
                routed.send(true, context);
                level.parked.take(position..position + 1);
                context.drops.add_deaths(queue.kind(), settings, DeathReason::DeliveryLimit, 1);
                context.dead_letter_publisher.release_when_confirmed(queue, position);
                self.in_flight += 1;
            }
        }
        if levels.parked() == 0 {
            self.parked_retry_at = None;
        }
        self.parked_retry_at.unwrap_or(Timestamp::NEVER)
    }
}

/// Dead-letters a message that `queue` had no room for, or counts it as dropped.
pub(super) fn dispose_of_refused(
    message: MessageView<'_>,
    queue: QueueAddress,
    source: SourceQueue<'_>,
    context: &mut Context<'_>,
) {
    let settings = source.settings;
    let mut sent = Err(DropReason::Refused);
    if settings.overflow == Overflow::RejectPublishAndDeadLetter
        && context.dead_letter_publisher.has_room_for_refused(message.flags())
    {
        if !context.dead_letter_publisher.has_lease() {
            return context.dead_letter_publisher.defer(queue, message.to_message());
        }
        context.drops.add_deaths(queue.kind(), settings, DeathReason::Overflow, 1);
        // It has no queue to wait in for disk space, and its publisher is about to be blocked.
        let routed = route(message, DeathReason::Overflow, source, context);
        sent = routed.map(|routed| routed.send(settings.dead_letters_at_least_once, context));
    }
    if let Err(reason) = sent {
        context.count_drops(queue, reason, 1);
    }
}

/// A copy that has at least one target.
struct Routed<'a> {
    copy: Rewritten<'a>,
    queues: Vec<QueueAddress>,
}

enum Rewritten<'a> {
    DeadLetter(DeadLetter<'a>),
    Due(DueMessage<'a>),
}

impl Routed<'_> {
    fn has_disk_space(&self, source: QueueAddress, context: &mut Context<'_>) -> bool {
        context.dead_letter_publisher.has_disk_space(source, &self.queues, context.catalog)
    }

    /// If it `must_arrive`, even a full target takes it. A due message always must, because its publisher has had a confirm.
    fn send(self, must_arrive: bool, context: &mut Context<'_>) {
        let (parts, must_arrive) = match &self.copy {
            Rewritten::DeadLetter(letter) => (letter.parts(), must_arrive),
            Rewritten::Due(message) => (message.parts(), true),
        };
        let confirm_to = if must_arrive { ConfirmTo::Forced } else { ConfirmTo::Unconfirmed };
        context.dead_letter_publisher.send(&parts, &self.queues, confirm_to, context.outbox);
    }
}

/// The error says why the message has no target.
fn route<'a>(
    message: MessageView<'a>,
    reason: DeathReason,
    SourceQueue { spec, settings }: SourceQueue<'a>,
    context: &Context<'_>,
) -> Result<Routed<'a>, DropReason> {
    let exchange = settings.dead_letter_exchange.as_ref().ok_or(reason)?;
    // A policy for all queues covers the exclusive one of `shardmq trace` too. Its traces would pass for real dead
    // letters, and could push those out of their queue.
    let is_watched_trace = spec.owner.is_some() && message.parts().exchange == TRACE_EXCHANGE;
    if is_watched_trace && spec.settings().dead_letter_exchange.is_none() {
        return Err(reason.into());
    }
    let (routing_key, time) = (settings.dead_letter_routing_key.as_ref(), context.wall_clock());
    let letter = DeadLetter::new(message, reason.name(), spec, exchange, routing_key, time);
    let mut queues = letter.route(&spec.vhost, context.catalog, context.outbox.publishes());
    if queues.is_empty() {
        return Err(DropReason::DeadLetterUnroutable);
    }
    queues
        .retain(|queue| context.catalog.queue(*queue).is_some_and(|target| !letter.would_circle_to(&target.spec.name)));
    if queues.is_empty() {
        return Err(DropReason::DeadLetterCycle);
    }
    Ok(Routed { copy: Rewritten::DeadLetter(letter), queues })
}

/// Works like [`route`] for a message that `queue` has held for its delayed exchange.
fn route_due<'a>(
    message: MessageView<'a>,
    queue: QueueAddress,
    context: &Context<'_>,
) -> Result<Routed<'a>, DropReason> {
    let exchange = context.catalog.delayed_exchange_of(queue).ok_or(DropReason::QueueDeleted)?;
    let message = DueMessage::new(message);
    let queues = message.route(exchange, context.catalog, context.outbox.publishes());
    if queues.is_empty() {
        return Err(DropReason::Unroutable);
    }
    Ok(Routed { copy: Rewritten::Due(message), queues })
}
