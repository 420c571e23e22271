//! A queue's messages of one priority: a [`Log`], and which of its messages are ready.

use std::{collections::VecDeque, mem, ops::Range, time::Duration};

use rangemap::{RangeMap, RangeSet};

use super::{
    delivery_window::LevelWindow,
    parked::Parked,
    ready_bytes::ReadyBytes,
    ttl_history::{Lifetime, TtlHistory},
};
use crate::{
    log::{EntryView, Log, LogExport, Run},
    model::{Flags, PackedRun, QueueAddress, Timestamp},
    store::{Operation, OperationCow, SegmentResult, Store, priority_of, raise_counts},
};

/// Beyond this many runs of messages at the back, the oldest goes to the front. That bounds their memory.
const RUNS_AT_BACK_MAX: usize = 65_536;

// The fields that each message touches come first, so that they share cache lines.
#[repr(C)]
pub(super) struct PriorityLevel {
    log: Log,
    /// No message from here on has been handed out.
    cursor: u64,
    ready: u64,
    /// Only a queue with a limit on its bytes counts them, because that takes a pass over the messages.
    ready_bytes: Option<Box<ReadyBytes>>,
    pub(super) window: LevelWindow,
    /// These are before the cursor, but ready again.
    requeued: RangeSet<u64>,
    /// Each run is ready again once the cursor has reached the position beside it. This order is not stored.
    at_back: VecDeque<(u64, Range<u64>)>,
    /// The messages that a client may have seen, with how often each came back if the queue counts that.
    redelivered: RangeMap<u64, u32>,
    pub(super) ttl: TtlHistory,
    /// These are before the cursor too.
    pub(super) parked: Parked,
    /// The Raft log says that these were rejected, and they are not settled yet.
    pub(super) rejected: RangeSet<u64>,
    /// When the message at a position expires, so that it can stay on disk until then.
    known_expiry: Option<(u64, Timestamp)>,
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
        let log = Log::new(queue, priority);
        Self {
            cursor: log.end(),
            log,
            requeued: RangeSet::new(),
            at_back: VecDeque::new(),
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
                if is_serving {
                    self.add_ready(position..position + 1);
                }
            }
            Operation::Settle(positions) => self.remove(positions, store),
            Operation::DeliveryCount(positions, count) => raise_counts(&mut self.redelivered, positions, count),
            Operation::Park(positions) => self.parked.note(positions),
            Operation::Reject(positions) => self.rejected.insert(positions),
            Operation::Metadata(_) | Operation::LastSequence(..) | Operation::Delete => {}
        }
        if !is_serving {
            self.cursor = self.log.end();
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
        self.log.remove(positions, store);
    }

    /// Gives the next ready messages. `None` means that there are none, or that they are being loaded.
    #[inline]
    pub(super) fn front(&mut self, store: &mut Store) -> Option<UniformRun<'_>> {
        let positions = self.find_front()?;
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

    /// Estimates the size of the next ready message, if it is paged out.
    #[inline]
    pub(super) fn paged_out_front_size(&mut self) -> Option<usize> {
        let first = self.find_front()?.start;
        self.log.paged_out_size(first)
    }

    #[inline]
    pub(super) fn front_position(&self) -> u64 {
        self.requeued.first().map_or(self.cursor, |positions| positions.start)
    }

    /// `None` means that nobody has looked at the message that is now at the front.
    pub(super) fn front_expiry(&self) -> Option<Timestamp> {
        self.known_expiry.filter(|(position, _)| *position == self.front_position()).map(|(_, expiry)| expiry)
    }

    pub(super) fn set_front_expiry(&mut self, expiry: Option<Timestamp>) {
        self.known_expiry = expiry.map(|expiry| (self.front_position(), expiry));
    }

    /// Moves the cursor past any holes, and gives the positions that are next in order.
    #[inline]
    fn find_front(&mut self) -> Option<Range<u64>> {
        while self.ready > 0 {
            self.advance_back();
            if let Some(positions) = self.requeued.first() {
                return Some(positions.clone());
            }
            let end = self.log.end();
            assert!(self.cursor < end, "a ready message is in the log");
            let next = self.log.next_message(self.cursor).unwrap_or(end);
            if next == self.cursor {
                return Some(next..self.at_back.front().map_or(end, |(behind, _)| *behind));
            }
            self.cursor = next;
        }
        None
    }

    /// Hands out the first `count` messages of the [`front`](Self::front).
    #[inline]
    pub(super) fn take(&mut self, count: u32) -> Range<u64> {
        let first = self.front_position();
        let positions = first..first + u64::from(count);
        if self.requeued.is_empty() {
            self.cursor = positions.end;
        } else {
            self.requeued.remove(positions.clone());
        }
        self.ready -= u64::from(count);
        if let Some(ready_bytes) = &mut self.ready_bytes {
            ready_bytes.subtract(positions.clone(), &self.log);
        }
        self.advance_back();
        positions
    }

    /// Hands out every ready message. Some of the positions may be holes.
    pub(super) fn take_all(&mut self) -> Vec<Range<u64>> {
        let taken = self.ready_positions().collect();
        self.cursor = self.log.end();
        self.ready = 0;
        self.requeued.clear();
        self.at_back.clear();
        self.count_bytes(self.ready_bytes.is_some());
        taken
    }

    /// Brings the next run at the back to the front, if all that was ahead of it is handed out.
    #[inline(always)]
    fn advance_back(&mut self) {
        let is_next = |(behind, _): &mut (u64, _)| *behind <= self.cursor && self.requeued.is_empty();
        if let Some((_, positions)) = self.at_back.pop_front_if(is_next) {
            self.requeued.insert(positions);
        }
    }

    /// Returns handed-out messages to their old places, so that order survives a consumer's death.
    pub(super) fn requeue(&mut self, positions: Range<u64>) {
        self.add_ready(positions.clone());
        self.requeued.insert(positions);
    }

    /// Puts handed-out messages behind all that are ready now. Returns whether any new message is ahead of them.
    pub(super) fn requeue_at_back(&mut self, positions: Range<u64>) -> bool {
        let end = self.log.end();
        self.add_ready(positions.clone());
        match self.at_back.back_mut() {
            Some((behind, last)) if *behind == end && last.end == positions.start => last.end = positions.end,
            _ => self.at_back.push_back((end, positions)),
        }
        if self.at_back.len() > RUNS_AT_BACK_MAX
            && let Some((_, oldest)) = self.at_back.pop_front()
        {
            self.requeued.insert(oldest);
        }
        self.advance_back();
        self.cursor < end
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

    /// Gives them in order of delivery. Some of the positions may be holes.
    pub(super) fn ready_positions(&self) -> impl Iterator<Item = Range<u64>> {
        let (mut next, end) = (self.cursor, self.log.end());
        let others = self.at_back.iter().cloned().chain([(end, 0..0)]).flat_map(move |(behind, positions)| {
            let ahead = next..behind;
            next = next.max(behind);
            [ahead, positions]
        });
        self.requeued.iter().cloned().chain(others).filter(|positions| !positions.is_empty())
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
        let returned = self.requeued.last().filter(|positions| positions.end == self.cursor);
        returned.map_or(self.cursor, |positions| positions.start).max(self.marked_end())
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
        let handed_out = positions.start..positions.end.min(self.cursor).min(self.window.delivered_end);
        if !handed_out.is_empty() {
            delivered.extend(self.requeued.gaps(&handed_out).map(|positions| (positions, 0)));
        }
        delivered.extend(self.delivery_counts_among(positions));
        delivered
    }

    /// Gives the messages that are marked redelivered, with how often each came back.
    fn delivery_counts(&self) -> impl Iterator<Item = (Range<u64>, u32)> {
        self.delivery_counts_among(self.log.positions())
    }

    fn delivery_counts_among(&self, positions: Range<u64>) -> impl Iterator<Item = (Range<u64>, u32)> {
        let Range { start, end } = positions;
        let clip = move |marked: &Range<u64>| marked.start.max(start)..marked.end.min(end);
        let clipped = self.redelivered.overlapping(positions).map(move |(marked, returns)| (clip(marked), *returns));
        clipped.filter(|(positions, _)| !positions.is_empty())
    }

    /// Gives the operations that restate what the level knows about its messages.
    pub(super) fn counts_and_parking(&self) -> impl Iterator<Item = OperationCow<'_>> {
        let counts = self.delivery_counts().map(|(positions, count)| Operation::DeliveryCount(positions, count));
        counts.chain(self.parked.all().iter().cloned().map(Operation::Park))
    }

    /// Makes every message ready that is neither parked nor rejected. Those within `window_ends` are marked redelivered,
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
        self.cursor = present.start;
        self.ready = self.log.usage().messages;
        for withheld in self.parked.all().union(&self.rejected) {
            self.requeued.extend(self.log.runs_among(self.cursor..withheld.start));
            self.cursor = withheld.end;
            self.ready -= withheld.end - withheld.start;
        }
        self.known_expiry = None;
        self.count_bytes(self.ready_bytes.is_some());

        let is_own = |end: &u64| priority_of(*end) == self.log.priority();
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
        for operation in self.counts_and_parking() {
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

    /// Works like [`LogExport::advance`], and ends the export with the delivery counts and the parked messages.
    pub(super) fn export(
        &mut self,
        export: &mut LogExport,
        known: u64,
        store: &mut Store,
        mut emit: impl FnMut(OperationCow<'_>),
    ) -> bool {
        let has_advanced = export.advance(&mut self.log, known, store, &mut emit);
        if export.is_finished() {
            self.counts_and_parking().for_each(emit);
        }
        has_advanced
    }

    pub(super) fn discard(self, store: &mut Store) {
        self.log.discard(store);
    }
}
