//! A queue's messages of one priority: a [`Log`], and which of its messages are ready.

use std::{mem, ops::Range, time::Duration};

use either::Either;
use rangemap::{RangeMap, RangeSet};

use super::{
    delivery_window::LevelWindow,
    groups::{Groups, Pause},
    parked::Parked,
    ready_bytes::ReadyBytes,
    ready_order::ReadyOrder,
    retries::Retries,
    ttl_history::{Lifetime, TtlHistory},
};
use crate::{
    catalog::GroupBy,
    log::{EntryView, Log, Run},
    mail::Subset,
    model::{Flags, MessageView, PackedRun, QueueAddress, Timestamp},
    store::{LogId, Operation, OperationCow, SegmentResult, Store, raise},
};

// The fields that each message touches come first, so that they share cache lines.
#[repr(C)]
pub(super) struct PriorityLevel {
    log: Log,
    /// This includes the messages that their groups block.
    ready: u64,
    pub(super) groups: Option<Box<Groups>>,
    /// Only a queue with a limit on its bytes counts them, because that takes a pass over the messages.
    ready_bytes: Option<Box<ReadyBytes>>,
    pub(super) window: LevelWindow,
    order: ReadyOrder,
    /// The messages that a client may have seen, with how often each came back if the queue counts that.
    redelivered: RangeMap<u64, u32>,
    pub(super) ttl: TtlHistory,
    /// These are before the cursor too.
    pub(super) parked: Parked,
    /// So are these. It is `None` until the first retry.
    pub(super) retries: Option<Box<Retries>>,
    /// The Raft log says that these were rejected, and they are not settled yet.
    pub(super) rejected: RangeSet<u64>,
    /// When the message at a position expires, so that it can stay on disk until then.
    known_expiry: Option<(u64, Timestamp)>,
}

/// The two are the same unless the level has ordered groups.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Front {
    /// Limits and an operator's moves take from here.
    Oldest,
    /// Clients take from here.
    Deliverable,
}

/// Neighbouring messages that are in memory, and have the same delivery count and lifetime. There is at least one.
#[derive(Clone, Copy)]
pub(super) struct UniformRun<'a> {
    pub(super) run: Run<'a>,
    /// `None` means a first delivery.
    pub(super) returns: Option<u32>,
    pub(super) lifetime: Lifetime,
}

impl<'a> UniformRun<'a> {
    /// Stops at the first message that expires before `cutoff`.
    #[inline]
    pub(super) fn unexpired(self, cutoff: Timestamp) -> impl Iterator<Item = EntryView<'a>> {
        self.run.entries().take_while(move |entry| self.lifetime.expiry_of(*entry) >= cutoff)
    }

    /// Gives the sizes of the first messages, as far as a consumer can have their packed bytes with no further look.
    #[inline]
    pub(super) fn packed_sizes(self) -> impl Iterator<Item = usize> {
        let needs_no_look = self.returns.is_none_or(|returns| returns == 0) && !self.lifetime.has_ttl();
        self.run.packed_sizes(Flags::EXPIRES | Flags::BLIND_COPIES).take(if needs_no_look { usize::MAX } else { 0 })
    }

    #[inline]
    pub(super) fn first_size(self) -> usize {
        self.run.first_entry().message.size()
    }
}

impl PriorityLevel {
    pub(super) fn new(queue: QueueAddress, priority: u8, counts_bytes: bool, ttl: Option<Duration>) -> Self {
        let log = Log::new(queue, LogId::of_priority(priority));
        Self {
            order: ReadyOrder::starting_at(log.end()),
            log,
            groups: None,
            retries: None,
            ready: 0,
            ready_bytes: counts_bytes.then(Box::default),
            redelivered: RangeMap::new(),
            known_expiry: None,
            parked: Parked::default(),
            rejected: RangeSet::new(),
            window: LevelWindow::default(),
            ttl: TtlHistory::new(ttl),
        }
    }

    #[inline]
    pub(super) fn log(&self) -> &Log {
        &self.log
    }

    /// Gives the log for paging, checkpoints and recovery. Messages come and go through [`apply`](Self::apply).
    pub(super) fn log_mut(&mut self) -> &mut Log {
        &mut self.log
    }

    #[inline]
    pub(super) fn ready(&self) -> u64 {
        self.ready
    }

    /// Gives the number of ready messages that a client may have now.
    #[inline]
    pub(super) fn deliverable(&self) -> u64 {
        self.groups.as_ref().map_or(self.ready, |groups| groups.admitted())
    }

    /// Gives the size of the ready bodies. It is quick only if the level counts them.
    pub(super) fn ready_bytes(&self) -> u64 {
        match &self.ready_bytes {
            Some(counted) => counted.total(),
            None => self.ready_positions().map(|positions| self.log.body_size(positions)).sum(),
        }
    }

    /// Changes the messages. A new one is ready if `is_serving`. Settled ones must not count as ready.
    #[inline(always)]
    pub(super) fn apply(&mut self, operation: OperationCow<'_>, is_serving: bool, store: &mut Store) {
        match operation {
            // A replica may have the message from a snapshot already.
            Operation::Enqueue { position, .. } if position < self.log.end() => {}
            Operation::Enqueue { position, at, message } => {
                self.log.append(position, message, at, store);
                // A purge may have taken it while it was proposed.
                if is_serving && position >= self.order.cursor {
                    self.add_ready(position..position + 1);
                }
            }
            Operation::Settle(positions) => self.remove(positions, store),
            Operation::DeliveryCount(positions, count) => raise(&mut self.redelivered, positions, count),
            Operation::Park(positions) => {
                self.free_groups(&positions);
                self.parked.note(positions);
            }
            Operation::Retry(positions, due) => self.retries.get_or_insert_default().note(positions, due),
            Operation::Reject(positions) => self.rejected.insert(positions),
            Operation::Metadata(_) | Operation::LastSequence(..) | Operation::Delete => {}
        }
        if !is_serving {
            self.order.cursor = self.log.end();
        }
    }

    /// Applies an `Enqueue` at the end for each of the messages, in a queue that serves them.
    #[inline(always)]
    pub(super) fn append_run(&mut self, run: PackedRun<'_>, at: Timestamp, store: &mut Store) {
        let first = self.log.end();
        self.log.append_run(first, run, at, store);
        self.add_ready(first..self.log.end());
    }

    #[inline]
    fn remove(&mut self, positions: Range<u64>, store: &mut Store) {
        if !self.redelivered.is_empty() {
            self.redelivered.remove(positions.clone());
        }
        if !self.parked.is_empty() {
            self.parked.settled(positions.clone());
        }
        if !self.rejected.is_empty() {
            self.rejected.remove(positions.clone());
        }
        if let Some(retries) = &mut self.retries {
            retries.settled(positions.clone());
        }
        self.order.forget_taken(&positions);
        self.free_groups(&positions);
        self.log.remove(positions, store);
    }

    #[inline]
    fn free_groups(&mut self, positions: &Range<u64>) {
        if let Some(groups) = &mut self.groups {
            groups.free(positions.clone(), &mut self.order);
        }
    }

    /// Gives the ready messages at this front. `None` means that there are none, or that they are being loaded.
    #[inline]
    pub(super) fn front(&mut self, front: Front, store: &mut Store) -> Option<UniformRun<'_>> {
        let positions = self.find_front(front)?;
        self.read(positions, store)
    }

    /// The first of `positions` must have a message. `None` means that it is being loaded.
    #[inline]
    pub(super) fn read(&mut self, mut positions: Range<u64>, store: &mut Store) -> Option<UniformRun<'_>> {
        let mut returns = None;
        if !self.redelivered.is_empty()
            && let Some((marked, count)) = self.redelivered.overlapping(&positions).next()
        {
            if marked.start <= positions.start {
                returns = Some(*count);
                positions.end = positions.end.min(marked.end);
            } else {
                positions.end = marked.start;
            }
        }
        let lifetime = self.ttl.lifetime_of(&mut positions);
        Some(UniformRun { run: self.log.read(positions, store)?, returns, lifetime })
    }

    /// Estimates the size of the message at this front, if it is paged out.
    #[inline]
    pub(super) fn paged_out_size(&mut self, front: Front) -> Option<usize> {
        let first = self.find_front(front)?.start;
        self.log.paged_out_size(first)
    }

    #[inline]
    pub(super) fn front_position(&self, front: Front) -> u64 {
        self.blocked_at(front).unwrap_or(self.order.front())
    }

    /// Gives the position of the message at this front, if its group blocks it.
    #[inline]
    fn blocked_at(&self, front: Front) -> Option<u64> {
        let groups = self.groups.as_ref().filter(|_| front == Front::Oldest)?;
        groups.oldest_blocked().filter(|oldest| *oldest < self.order.front())
    }

    /// `None` means that nobody has looked at the message that is now the oldest.
    pub(super) fn front_expiry(&self) -> Option<Timestamp> {
        self.known_expiry
            .filter(|(position, _)| *position == self.front_position(Front::Oldest))
            .map(|(_, expiry)| expiry)
    }

    pub(super) fn set_front_expiry(&mut self, expiry: Option<Timestamp>) {
        self.known_expiry = expiry.map(|expiry| (self.front_position(Front::Oldest), expiry));
    }

    #[inline]
    fn find_front(&mut self, front: Front) -> Option<Range<u64>> {
        if self.ready == 0 {
            return None;
        }
        let Some(groups) = &self.groups else { return Some(self.order.find_front(&self.log)) };
        if let Some(position) = self.blocked_at(front) {
            return Some(position..position + 1);
        }
        if front == Front::Deliverable && groups.admitted() == 0 {
            return None;
        }
        let (positions, scanned_end) = (self.order.find_front(&self.log), groups.scanned_end());
        Some(if positions.start < scanned_end { positions.start..positions.end.min(scanned_end) } else { positions })
    }

    /// Hands out the first `count` messages that [`front`](Self::front) has given.
    #[inline]
    pub(super) fn take(&mut self, front: Front, count: u32) -> Range<u64> {
        let positions = match (self.blocked_at(front), &mut self.groups) {
            (_, None) => self.order.take(count),
            (Some(position), Some(groups)) if count > 0 => {
                groups.take_oldest_blocked();
                position..position + 1
            }
            (_, Some(groups)) => groups.take(count, &mut self.order),
        };
        self.ready -= u64::from(count);
        if let Some(ready_bytes) = &mut self.ready_bytes {
            ready_bytes.subtract(positions.clone(), &self.log);
        }
        positions
    }

    /// Hands out the ready `message` at this position, wherever that is. It must be in memory.
    pub(super) fn take_at(&mut self, position: u64, message: MessageView<'_>) {
        match &mut self.groups {
            Some(groups) => groups.take_at(position, message, &mut self.order),
            None => self.order.take_at(position),
        }
        self.ready -= 1;
        self.known_expiry = None;
        if let Some(ready_bytes) = &mut self.ready_bytes {
            ready_bytes.subtract(position..position + 1, &self.log);
        }
    }

    /// Hands out every ready message, and the next `proposed` ones. Some of the positions may be holes.
    pub(super) fn take_all(&mut self, proposed: u64) -> Vec<Range<u64>> {
        let mut taken: Vec<_> = self.ready_positions().collect();
        let (end, cursor) = (self.log.end(), self.order.cursor);
        if end.max(cursor) < end + proposed {
            taken.push(end.max(cursor)..end + proposed);
        }
        self.order = ReadyOrder::starting_at(cursor.max(end + proposed));
        self.ready = 0;
        if let Some(groups) = &mut self.groups {
            groups.note_all_taken();
        }
        self.count_bytes(self.ready_bytes.is_some());
        taken
    }

    /// Returns handed-out messages to their old places, so that order survives a consumer's death.
    pub(super) fn requeue(&mut self, positions: Range<u64>) {
        self.add_ready(positions.clone());
        self.order.requeue(positions.clone());
        if let Some(groups) = &mut self.groups
            && !groups.note_requeued(&positions)
        {
            let by = groups.by().clone();
            self.group(Some(&by));
        }
    }

    /// Puts handed-out messages behind all that are ready now. Returns whether any new message is ahead of them.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) -> bool {
        self.add_ready(positions.clone());
        self.order.requeue_at_back(positions, self.log.end())
    }

    /// Starts, restarts or stops keeping groups in order.
    pub(super) fn group(&mut self, by: Option<&GroupBy>) {
        for positions in self.blocked_among(self.log.positions()) {
            self.order.requeued.extend(self.log.runs_among(positions));
        }
        self.groups = by.map(|by| Box::new(Groups::new(by.clone())));
        if by.is_some() {
            self.order.restore_places();
        }
    }

    /// Finds messages whose groups are free, until `wanted` are deliverable or no more can be.
    pub(super) fn admit(&mut self, wanted: u64, store: &mut Store, budget: &mut usize) -> Result<(), Pause> {
        let Some(groups) = &mut self.groups else { return Ok(()) };
        groups.scan(wanted, &mut self.log, &mut self.order, self.parked.all(), store, budget)
    }

    fn blocked_among(&self, positions: Range<u64>) -> Vec<Range<u64>> {
        self.groups.as_ref().map(|groups| groups.blocked_among(positions, self.parked.all())).unwrap_or_default()
    }

    #[inline(always)]
    fn add_ready(&mut self, positions: Range<u64>) {
        self.ready += positions.end - positions.start;
        if let Some(ready_bytes) = &mut self.ready_bytes {
            ready_bytes.add(positions, &self.log);
        }
    }

    /// Starts or stops counting the bytes of the ready messages.
    pub(super) fn count_bytes(&mut self, counts_bytes: bool) {
        self.ready_bytes = counts_bytes.then(|| Box::new(ReadyBytes::of(self.ready_positions(), &self.log)));
    }

    /// Gives them in order, oldest first. Some of the positions may be holes.
    pub(super) fn ready_positions(&self) -> impl Iterator<Item = Range<u64>> {
        let unblocked = self.order.positions(self.log.end());
        let mut all = self.blocked_among(self.log.positions());
        if all.is_empty() {
            return Either::Left(unblocked);
        }
        all.extend(unblocked);
        all.sort_unstable_by_key(|positions| positions.start);
        Either::Right(all.into_iter())
    }

    /// Whether some ready messages are not in order of position.
    pub(super) fn has_any_at_back(&self) -> bool {
        self.order.has_any_at_back()
    }

    /// Gives those of the positions `among` that belong to the subset, in order of position. Some may be holes.
    pub(super) fn positions_among(&self, subset: Subset, among: Range<u64>) -> RangeSet<u64> {
        let runs = match subset {
            Subset::Ready => {
                Either::Left(self.order.overlapping(among.clone()).chain(self.blocked_among(among.clone())))
            }
            Subset::Parked => Either::Right(self.parked.waiting().overlapping(&among).cloned()),
        };
        runs.map(|run| run.start.max(among.start)..run.end.min(among.end)).filter(|run| !run.is_empty()).collect()
    }

    /// Marks messages as redelivered, in a queue that does not count deliveries.
    pub(super) fn mark_redelivered(&mut self, positions: Range<u64>) {
        self.redelivered.insert(positions, 0);
    }

    /// Gives the delivery counts that these messages have after one more return, in order.
    pub(super) fn counts_after_return(&self, positions: Range<u64>) -> Vec<(Range<u64>, u32)> {
        let again = self.redelivered.overlapping(&positions).map(|(marked, returns)| {
            (marked.start.max(positions.start)..marked.end.min(positions.end), returns.saturating_add(1))
        });
        let mut counts: Vec<_> = again.chain(self.redelivered.gaps(&positions).map(|first| (first, 1))).collect();
        counts.sort_unstable_by_key(|(positions, _)| positions.start);
        counts
    }

    /// No client has seen a message from here on. Those that came back unsent do not count.
    pub(super) fn seen_end(&self) -> u64 {
        let returned = self.order.requeued.last().filter(|positions| positions.end == self.order.cursor);
        returned.map_or(self.order.cursor, |positions| positions.start).max(self.marked_end())
    }

    fn marked_end(&self) -> u64 {
        self.redelivered.last_range_value().map_or(0, |(positions, _)| positions.end)
    }

    /// Gives the messages that clients have had or have now, with how often each came back.
    pub(super) fn delivered(&self) -> RangeMap<u64, u32> {
        self.delivered_among(self.log.positions())
    }

    pub(super) fn delivered_among(&self, positions: Range<u64>) -> RangeMap<u64, u32> {
        let mut delivered = RangeMap::new();
        let handed_out = positions.start..positions.end.min(self.order.cursor).min(self.window.delivered_end);
        if !handed_out.is_empty() {
            delivered.extend(self.order.requeued.gaps(&handed_out).map(|positions| (positions, 0)));
            for positions in self.blocked_among(handed_out) {
                delivered.remove(positions);
            }
        }
        delivered.extend(self.delivery_counts_among(positions));
        delivered
    }

    /// Gives the messages that are marked redelivered, with how often each came back.
    fn delivery_counts(&self) -> impl Iterator<Item = (Range<u64>, u32)> {
        self.delivery_counts_among(self.log.positions())
    }

    fn delivery_counts_among(&self, positions: Range<u64>) -> impl Iterator<Item = (Range<u64>, u32)> {
        clipped(&self.redelivered, positions)
    }

    /// Gives the operations that restate what the level knows about its messages.
    pub(super) fn restatements(&self) -> impl Iterator<Item = OperationCow<'_>> {
        let counts = self.delivery_counts().map(|(positions, count)| Operation::DeliveryCount(positions, count));
        let retries = self.retries_among(self.log.positions()).map(|(positions, due)| Operation::Retry(positions, due));
        counts.chain(self.parked.all().iter().cloned().map(Operation::Park)).chain(retries)
    }

    /// Gives the stored times of the retries.
    pub(super) fn retries_among(&self, positions: Range<u64>) -> impl Iterator<Item = (Range<u64>, Timestamp)> {
        self.retries.iter().flat_map(move |retries| clipped(retries.stored(), positions.clone()))
    }

    /// A stored message from this position on must not reach a client yet, as a crash could hide that it has.
    #[inline]
    pub(super) fn deliverable_end(&self) -> u64 {
        match self.window.stored_end() {
            // A crash would mark every message.
            u64::MAX => u64::MAX,
            window_end => window_end.min(self.log.first_unsynced()),
        }
    }

    /// Hands out every message, because only a leader has ready ones.
    pub(super) fn follow(&mut self) {
        self.take_all(0);
        self.parked.take_all();
        if let Some(retries) = &mut self.retries {
            retries.take_all();
        }
        // Another leader may put other messages at the positions that this one has proposed.
        self.redelivered.remove(self.log.end()..u64::MAX);
    }

    /// Makes every message ready that is not parked, rejected or waiting for a retry. Those within `window_ends` are marked redelivered,
    /// and all are if that is `None`. Call it with no message ready.
    pub(super) fn rewind(&mut self, window_ends: Option<&[u64]>) {
        let present = self.log.positions();
        for noted in mem::take(&mut self.parked).all().iter() {
            for positions in self.log.runs_among(noted.clone()) {
                self.parked.add(positions);
            }
        }
        let unparked = self.rejected.iter().flat_map(|noted| self.parked.all().gaps(noted));
        self.rejected = unparked.flat_map(|positions| self.log.runs_among(positions)).collect();
        let mut withheld = self.parked.all() | &self.rejected;
        let mut retries = Retries::default();
        for (noted, due) in self.retries_among(present.clone()) {
            for positions in withheld.gaps(&noted).flat_map(|positions| self.log.runs_among(positions)) {
                retries.add(positions, due);
            }
        }
        withheld.extend(retries.waiting().map(|(positions, _)| positions));
        self.retries = (retries.count() > 0).then(|| Box::new(retries));

        self.order = ReadyOrder::starting_at(present.start);
        self.groups = self.groups.take().map(|groups| Box::new(Groups::new(groups.by().clone())));
        self.ready = self.log.usage().messages;
        for withheld in withheld {
            self.order.requeued.extend(self.log.runs_among(self.order.cursor..withheld.start));
            self.order.cursor = withheld.end;
            self.ready -= withheld.end - withheld.start;
        }
        self.known_expiry = None;
        self.count_bytes(self.ready_bytes.is_some());

        let is_own = |end: &u64| LogId::of(*end) == self.log.id();
        let window_end = window_ends.map_or(present.end, |ends| ends.iter().copied().find(is_own).unwrap_or(0));
        let in_window = present.start..window_end.min(present.end);
        let counts: Vec<_> = self.delivery_counts().collect();
        self.redelivered.clear();
        if !in_window.is_empty() {
            self.redelivered.insert(in_window, 0);
        }
        self.redelivered.extend(counts);
        self.window = LevelWindow::delivered_up_to(self.marked_end());
    }

    /// Nothing has recorded the deliveries of transient messages, so this makes up for that.
    pub(super) fn convert(&mut self, queue: QueueAddress, store: &mut Store) {
        self.log.convert(queue, store);
        if self.seen_end() > self.log.positions().start {
            self.window.delivered_end = self.window.delivered_end.max(self.seen_end());
        }
        for operation in self.restatements() {
            store.record(queue, &operation);
        }
    }

    /// Takes the result of a job on the segment that begins at `first`.
    pub(super) fn take_report(&mut self, first: u64, result: SegmentResult, store: &mut Store) {
        let has_loaded = matches!(result, SegmentResult::Loaded(Some(_)));
        self.log.take_report(first, result, store);
        if has_loaded {
            self.recount_page(first);
        }
    }

    /// Loads the pages whose ready bytes are an estimate, one at a time. Returns whether none is left.
    pub(super) fn correct_ready_bytes(&mut self, store: &mut Store) -> bool {
        while let Some(first) = self.ready_bytes.as_ref().and_then(|counted| counted.first_estimated_page()) {
            self.log.load_page(first, store);
            if !self.recount_page(first) {
                return false;
            }
        }
        true
    }

    /// Returns whether the page's ready bytes are exact.
    fn recount_page(&mut self, first: u64) -> bool {
        let Some(mut ready_bytes) = self.ready_bytes.take() else { return true };
        let is_exact = ready_bytes.recount_page(first, self.ready_positions(), &self.log);
        self.ready_bytes = Some(ready_bytes);
        is_exact
    }

    pub(super) fn discard(self, store: &mut Store) {
        self.log.discard(store);
    }
}

fn clipped<Value: Copy + Eq>(
    values: &RangeMap<u64, Value>,
    among: Range<u64>,
) -> impl Iterator<Item = (Range<u64>, Value)> {
    let Range { start, end } = among;
    let all = values.overlapping(among).map(move |(run, value)| (run.start.max(start)..run.end.min(end), *value));
    all.filter(|(positions, _)| !positions.is_empty())
}
