//! Holds messages until they are due.
//!
//! They wait in internal logs, each with its [`Due`] in its envelope. Nearly all are in logs that are sorted by that, so
//! memory has only the head of each. A message that is due moves to the end of its priority's log.
//!
//! The logs are all that is stored. Whoever takes the queue over reads the rest from them, and followers read no clock.

mod calls;
mod moves;
mod schedule;
mod sorter;

use std::time::Duration;

use rangemap::RangeSet;

pub(super) use self::{calls::DelayedCalls, moves::with_due, schedule::Pending};
use self::{
    moves::Moves,
    schedule::{Place, Schedule},
    sorter::Sorter,
};
use super::{
    Context,
    dead_letters::{DeadLetters, SourceQueue},
    intake::priority_of,
    levels::Levels,
    messages::Messages,
};
use crate::{
    catalog::QueueSettings,
    log::{Demand, Evictable, Log},
    mail::DelayedHandle,
    model::{Due, Flags, MessageView, QueueAddress, Timestamp},
    store::{Extra, LogId, Operation, Store},
};

/// Moving one message takes this much of the budget, where an expiry takes one.
const MOVE_COST: usize = 2;
/// A delayed publish pays for its own flush and merges, so that sorting keeps up with any rate of publishing.
const MOVES_PER_PUBLISH: usize = 4;
/// Messages are loaded this long before they are due.
const LOOKAHEAD: Duration = Duration::from_secs(1);
const LOOKAHEAD_PERIOD: Duration = Duration::from_millis(250);
/// This many of the first places are enough to name the pages of the unsorted log that are needed next.
const LOOKAHEAD_PLACES: usize = 256;
/// A message that is due later than this leaves memory without waiting for a shortage.
const FAR: Duration = Duration::from_secs(10);
/// While paging is behind, moves are tried again after this long.
const POLL_DELAY: Duration = Duration::from_millis(5);

/// Only a local queue or a leader has this.
pub(super) struct Delays {
    schedule: Schedule,
    sorter: Sorter,
    moves: Moves,
    /// The schedule has this many messages.
    count: u64,
    next_arrival: u64,
    /// The append with this serial has the last removal of messages that were not due.
    removed_in: u64,
    looked_ahead_at: Timestamp,
    /// An operator has made these messages of a delayed exchange due in this dispatch.
    brought_forward: Vec<u64>,
    buffer: Vec<u8>,
}

impl Delays {
    /// Call it while no delayed message is proposed.
    pub(super) fn of(levels: &Levels) -> Self {
        Self {
            schedule: Schedule::of(&levels.internal),
            sorter: Sorter::default(),
            moves: Moves::default(),
            count: levels.internal.with_delayed_messages().map(|log| log.usage().messages).sum(),
            next_arrival: levels.internal.arrivals_end(),
            removed_in: 0,
            looked_ahead_at: Timestamp::default(),
            brought_forward: Vec::new(),
            buffer: Vec::new(),
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// This is the wall clock's. It is 0 while the first message has yet to be read.
    pub(super) fn first_time(&self) -> Option<Timestamp> {
        self.schedule.first_time()
    }

    pub(super) fn has_moves_in_flight(&self) -> bool {
        self.moves.has_any_in_flight()
    }

    /// Holds a published message until the wall clock's time `at`.
    pub(super) fn add(
        &mut self,
        message: MessageView<'_>,
        at: Timestamp,
        extra: Extra,
        messages: &mut Messages,
        context: &mut Context<'_>,
    ) {
        let (due, log) = self.arrive(at, 0, message.size(), &messages.levels, context);
        let mut parts = message.parts();
        if messages.levels.queue().stores(message.is_persistent()) {
            parts.flags |= Flags::PERSISTENT;
        }
        let position = messages.append(log, with_due(parts, Some(due), &mut self.buffer), extra, context);
        self.note_added(Place { due, position }, message.size(), context.store);
        context.budget += MOVES_PER_PUBLISH * MOVE_COST;
    }

    fn arrive(
        &mut self,
        at: Timestamp,
        returns: u32,
        size: usize,
        levels: &Levels,
        context: &mut Context<'_>,
    ) -> (Due, LogId) {
        let due = Due { at, arrival: self.next_arrival, returns };
        self.next_arrival = self.next_arrival.saturating_add(1);
        self.count += 1;
        if at > context.wall_clock() + FAR {
            context.store.unneeded += size;
        }
        if context.store.unsynced.synced() < self.removed_in {
            // A crash could keep this message's segment and undo the removal, which would leave a sorted log out of order.
            return (due, LogId::UNSORTED);
        }
        (due, self.sorter.log_for(due, &self.schedule, &levels.internal))
    }

    fn note_added(&mut self, place: Place, size: usize, store: &Store) {
        self.schedule.add(place);
        self.sorter.note_added(place.position, size, &store.limits);
    }

    /// Settles the originals of the moves that are safe. Call it at the start of each dispatch, and after a sync.
    pub(super) fn poll(&mut self, messages: &mut Messages, context: &mut Context<'_>) {
        self.moves.poll(messages, context);
    }

    /// Call it after the last move of each dispatch. Returns when to dispatch again.
    pub(super) fn end_moves(&mut self, messages: &mut Messages, context: &mut Context<'_>) -> Timestamp {
        let size = self.moves.size();
        let were_limited = size.to_ready.max(size.to_delay_logs) >= unsynced_size_max(context.store);
        self.moves.end_batch(messages, context);
        // Transient messages await no sync, so nothing else would bring the next dispatch.
        if were_limited && !self.has_moves_in_flight() { context.now } else { Timestamp::NEVER }
    }

    /// Makes the messages ready that are due. Returns when to call it again, if no dispatch comes before.
    pub(super) fn release(
        &mut self,
        messages: &mut Messages,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) -> Timestamp {
        // The rest of the budget is for what the queue's limits do with these messages.
        let budget_min = context.budget / 2 + MOVE_COST;
        while self.is_any_due(context) && self.moves.size().to_ready < unsynced_size_max(context.store) {
            if context.store.is_paging_behind() {
                return context.now + POLL_DELAY;
            }
            if context.budget < budget_min {
                return context.now;
            }
            context.budget -= MOVE_COST;
            match self.take_due(&mut messages.levels, context) {
                Ok(Some(position)) => self.make_ready(position, messages, settings, context),
                Ok(None) => break,
                Err(Pending) => return Timestamp::NEVER,
            }
        }
        self.look_ahead(&mut messages.levels, context)
    }

    /// Takes the place of [`release`](Self::release) in a delayed exchange's queue. The messages that are due go straight
    /// to other queues, as dead letters do. Each leaves the schedule only once the one before it has been sent.
    pub(super) fn forward(
        &mut self,
        dead_letters: &mut DeadLetters,
        levels: &mut Levels,
        source: SourceQueue<'_>,
        context: &mut Context<'_>,
    ) -> Timestamp {
        for position in self.brought_forward.drain(..) {
            dead_letters.add_due(position);
        }
        loop {
            let resume_at = dead_letters.send(levels, source, context);
            if dead_letters.unsent() > 0 {
                return resume_at;
            }
            match self.take_due(levels, context) {
                Ok(Some(position)) => dead_letters.add_due(position),
                Ok(None) => return self.look_ahead(levels, context),
                Err(Pending) => return Timestamp::NEVER,
            }
        }
    }

    fn is_any_due(&self, context: &Context<'_>) -> bool {
        self.first_time().is_some_and(|time| time <= context.wall_clock())
    }

    /// Gives the position of the earliest message that is due, which is in memory. The caller must move or settle it.
    pub(super) fn take_due(&mut self, levels: &mut Levels, context: &mut Context<'_>) -> Result<Option<u64>, Pending> {
        self.read_unsorted(levels, context.store)?;
        let (time, logs) = (context.wall_clock(), &mut levels.internal);
        let Some(place) = self.schedule.find(&mut Place::default(), time, |_| true, logs, context.store)? else {
            return Ok(None);
        };
        self.schedule.take(place, logs);
        self.note_taken(place.position, levels);
        Ok(Some(place.position))
    }

    /// Works like [`take_due`](Self::take_due) for the message with this handle, and returns whether there is one.
    fn take_by_handle(
        &mut self,
        handle: DelayedHandle,
        levels: &mut Levels,
        store: &mut Store,
    ) -> Result<bool, Pending> {
        let found = self.schedule.find_position(handle.position, &mut levels.internal, store)?;
        let Some(place) = found.filter(|place| place.due.at == handle.due) else { return Ok(false) };
        self.schedule.take_out_of_turn(place, &levels.internal);
        self.note_taken(place.position, levels);
        self.note_removal(levels.queue(), store);
        Ok(true)
    }

    /// A replica applies nothing before its commit, so only a local queue has to wait.
    fn note_removal(&mut self, queue: QueueAddress, store: &mut Store) {
        if queue.is_durable() && !queue.is_replicated() {
            self.removed_in = store.await_messages(queue);
        }
    }

    fn note_taken(&mut self, position: u64, levels: &mut Levels) {
        self.count -= 1;
        self.sorter.note_taken(position, levels.message_in_memory(position).size());
    }

    fn make_ready(&mut self, from: u64, messages: &mut Messages, settings: &QueueSettings, context: &mut Context<'_>) {
        let envelope = messages.levels.message_in_memory(from).envelope();
        let (log, due) = (LogId::of_priority(priority_of(envelope, settings)), envelope.due());
        let Due { returns, arrival, .. } = due.unwrap_or_default();
        if returns > 0 || arrival < messages.levels.internal.marked_arrivals_end {
            // The mark goes first, so that no crash keeps the copy without it.
            let position = messages.next_position(log);
            messages.commit(Operation::DeliveryCount(position..position + 1, returns), context);
        }
        self.moves.add(from, log, None, messages, context);
    }

    fn read_unsorted(&mut self, levels: &mut Levels, store: &mut Store) -> Result<(), Pending> {
        let limits = store.limits;
        let visit = |position, size| self.sorter.note_added(position, size, &limits);
        self.schedule.read_unsorted(&mut levels.internal, store, visit)
    }

    fn copy_of_schedule(&mut self, levels: &mut Levels, store: &mut Store) -> Result<Schedule, Pending> {
        self.read_unsorted(levels, store)?;
        Ok(self.schedule.clone())
    }

    /// Loads the messages that are due soon. Returns when the next is due, or when to look again if that is earlier.
    pub(super) fn look_ahead(&mut self, levels: &mut Levels, context: &mut Context<'_>) -> Timestamp {
        let Some(first) = self.first_time().map(|time| context.own_time(time)) else { return Timestamp::NEVER };
        if first.before(LOOKAHEAD).max(self.looked_ahead_at + LOOKAHEAD_PERIOD) <= context.now {
            self.looked_ahead_at = context.now;
            let horizon = context.wall_clock() + LOOKAHEAD;
            let heads = self.schedule.heads().map(|(head, _)| head);
            for place in heads.chain(self.schedule.places().take(LOOKAHEAD_PLACES)).filter(|it| it.due.at <= horizon) {
                schedule::load(place.position, levels.log_mut(LogId::of(place.position)), context.store);
            }
        }
        let next_look = first.before(LOOKAHEAD).max(self.looked_ahead_at + LOOKAHEAD_PERIOD);
        // A message that is due already waits for a sync, a commit or credit, and each of those brings a dispatch.
        if first > context.now { first.min(next_look) } else { next_look }
    }

    /// Keeps the logs sorted. Returns when to call it again, if no dispatch comes before.
    pub(super) fn sort(&mut self, messages: &mut Messages, context: &mut Context<'_>) -> Timestamp {
        for log in messages.levels.internal.all_mut() {
            log.limit_loads(self.sorter.load_size(log.id(), self.schedule.heads().len(), &context.store.limits));
        }
        self.sorter.sort(&mut self.schedule, &mut self.moves, messages, context)
    }

    /// Moves the retries that wait longest to the delay logs, while their level has more than it may keep in memory.
    /// Returns when to call it again, if no dispatch comes before.
    pub(super) fn take_surplus_retries(&mut self, messages: &mut Messages, context: &mut Context<'_>) -> Timestamp {
        while let Some((from, at)) = messages.levels.surplus_retry(&context.store.limits)
            && self.moves.size().to_delay_logs < unsynced_size_max(context.store)
        {
            if context.budget < MOVE_COST {
                return context.now;
            }
            let Some(found) = messages.levels.holding(from).read(from..from + 1, context.store) else { break };
            context.budget -= MOVE_COST;
            let (returns, size) = (found.returns.unwrap_or(1), found.first_size());
            messages.levels.take_retry(from);
            let (due, log) = self.arrive(at, returns, size, &messages.levels, context);
            let position = self.moves.add(from, log, Some(due), messages, context);
            self.note_added(Place { due, position }, size, context.store);
        }
        Timestamp::NEVER
    }

    /// Settles every delayed message. Call it once the ready ones are settled.
    pub(super) fn purge(&mut self, messages: &mut Messages, context: &mut Context<'_>) {
        let mut purged: RangeSet<u64> = self.moves.originals().collect();
        let logs: Vec<_> =
            messages.levels.internal.with_delayed_messages().map(|it| (it.id(), it.positions())).collect();
        for (log, present) in logs {
            purged.extend(Some(present.start..messages.next_position(log)).filter(|positions| !positions.is_empty()));
        }
        // These have just been delivered, and a purge leaves unacknowledged messages alone.
        for positions in messages.needed_originals() {
            purged.remove(positions);
        }
        for positions in purged {
            messages.commit(Operation::Settle(positions), context);
        }
        if self.count > 0 {
            self.note_removal(messages.levels.queue(), context.store);
        }
        self.schedule = Schedule::default();
        self.sorter = Sorter::default();
        self.count = 0;
    }

    /// Gives the pages of an internal `log` that could leave memory.
    pub(super) fn evictable(
        delays: Option<&Self>,
        log: &Log,
        now: Timestamp,
        store: &Store,
    ) -> impl Iterator<Item = Evictable> {
        let horizon = (now + 2 * LOOKAHEAD).shifted(store.clock_offset);
        let is_reading = delays.is_some_and(|delays| delays.sorter.is_reading(log.id()));
        let head = delays.and_then(|delays| delays.schedule.head_of(log.id()));
        let is_active = is_reading || head.is_some_and(|head| head.due.at <= horizon);
        let demand = Demand { position: head.map_or(0, |head| head.position), is_active, is_pinned: false };
        let is_unsorted = log.id() == LogId::UNSORTED;
        let is_any_due_soon = delays.and_then(Self::first_time).is_some_and(|time| time <= horizon);
        log.evictable(demand, now, store).map(move |page| {
            // Any page of the unsorted log may have the next message, and a flush needs them all.
            let is_cold = page.is_cold && !(is_unsorted && (is_reading || is_any_due_soon));
            Evictable { is_cold, is_unneeded: is_cold && !is_unsorted, ..page }
        })
    }
}

/// A queue has at most this many bytes of copies that wait for a sync or a commit. One message may overdraw it.
fn unsynced_size_max(store: &Store) -> usize {
    let limits = &store.limits;
    if store.resident > limits.hot_memory_target() { limits.page / 8 } else { limits.page }
}
