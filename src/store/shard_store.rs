//! A shard's side of the store: what is to be written, what has been, and how much memory messages hold.

use std::{mem, ops::Range, time::Duration};

use serde::Serialize;

use super::{
    Append, DiskSpace, Entry, Extra, Holes, Job, NewSegment, Operation, OperationCow, Proposals, QueueMetadata,
    SharedBodyId, UnsyncedQueues, Windows,
    job::MessageSet,
    journal_writer::{Need, SYNC_DELAY},
    loads::Loads,
    record::Record,
    shared_bodies::SharedBodies,
};
use crate::model::{Flags, Message, MessageParts, MessageView, QueueAddress, Timestamp};

/// Records that nobody waits for go along with the next that somebody does, or after this long.
const LINGER: Duration = Duration::from_millis(10);
/// A sync ends with padding, which takes room in the file as well.
const PADDING_SIZE_MEAN: u64 = 2048;

/// At these sizes, in bytes, one shard moves things to disk.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Above this much in memory, messages that are not needed soon move out.
    pub memory_soft: usize,
    /// Above this, any message may move out.
    pub memory_hard: usize,
    /// A page, and so a segment, holds at most this much, unless it is a single message.
    pub page: usize,
    /// A smaller segment is not worth a file of its own, and goes in a pack.
    pub segment_min: usize,
    /// A journal of this size is replaced.
    pub journal: usize,
}

impl Limits {
    /// `memory_limit` is the whole process's. Messages get a quarter; buffers and the allocator need room too.
    pub fn new(memory_limit: u64, shard_count: usize) -> Self {
        let memory_hard = usize::try_from(memory_limit).unwrap_or(usize::MAX) / 4 / shard_count;
        // A deep backlog gains nothing from memory, so it gets little however much there is.
        let memory_soft = ((48 << 20) / shard_count).clamp(16 << 20, 32 << 20).min(memory_hard / 2);
        let page = (memory_soft / 4).clamp(64 << 10, 2 << 20);
        // Recovery keeps a journal's settlements in memory, which may take as much as the file.
        let journal = memory_hard.clamp(8 << 20, 64 << 20);
        Self { memory_soft, memory_hard, page, segment_min: 32 << 10, journal }
    }

    /// Keys may take half as much memory as messages.
    pub fn dedup_keys_max(&self) -> usize {
        const KEY_SIZE: usize = 32;
        self.memory_hard / 2 / KEY_SIZE
    }

    /// Once messages that are in demand have to leave memory, they do so until this much is left.
    pub fn hot_memory_target(&self) -> usize {
        self.memory_hard / 4 * 3
    }
}

pub struct Store {
    pub limits: Limits,
    /// The shard's queues hold this many bytes in memory. A message counts for each queue that has it, unless it is
    /// among the `shared_bodies`.
    pub resident: usize,
    /// This part of `resident` leaves memory once it is written.
    pub evicting: usize,
    /// Some segment may be mostly settled.
    pub has_sparse_segments: bool,
    pub shared_bodies: SharedBodies,
    pub proposals: Proposals,
    pub windows: Windows,
    pub unsynced: UnsyncedQueues,
    /// The shard's queues know this many de-duplication keys.
    pub dedup_keys: usize,
    /// This many bytes have gone to internal logs since their pages were last moved out, and are not needed soon.
    pub unneeded: usize,
    /// Receipts wait until this time, because delayed messages come faster than a queue can sort them.
    pub throttled_until: Option<Timestamp>,
    /// The wall clock is this many milliseconds ahead of the times that the shard takes and stores.
    pub clock_offset: i64,
    /// Some queue has had due times or retries, which follow the wall clock.
    pub has_due_times: bool,
    pub loads: Loads,
    /// This many rewrites of sparse segments have been submitted and not reported.
    pub rewrites: usize,
    pub space: DiskSpace,
    records: Vec<u8>,
    last_message: Option<Message>,
    need: Need,
    /// This part of `records` is a step of a checkpoint.
    copies: Range<usize>,
    lingers_until: Option<Timestamp>,
    /// By this time the journal will have synced, unasked, the records that nobody waits for.
    unasked_sync_at: Timestamp,
    capacity_hint: usize,
    epoch: u64,
    /// The appends after this one are of the current epoch.
    epoch_after: u64,
    /// The report with this serial has said that these unconfirmed messages wait for disk space.
    waiting: Option<(u64, MessageSet)>,
    /// This counts every byte that has gone to the journal in this run.
    journaled: u64,
    appends: u64,
    jobs: Vec<Job>,
    /// These small segments of the current turn will share files.
    small_segments: Vec<(QueueAddress, NewSegment)>,
    packs: u64,
    writes: u64,
}

impl Store {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            resident: 0,
            evicting: 0,
            has_sparse_segments: true,
            shared_bodies: SharedBodies::new(limits.page),
            proposals: Proposals::default(),
            windows: Windows::default(),
            unsynced: UnsyncedQueues::default(),
            dedup_keys: 0,
            unneeded: 0,
            throttled_until: None,
            clock_offset: 0,
            has_due_times: false,
            loads: Loads::default(),
            rewrites: 0,
            space: DiskSpace::default(),
            records: Vec::new(),
            last_message: None,
            need: Need::Nothing,
            copies: 0..0,
            lingers_until: None,
            unasked_sync_at: Timestamp::default(),
            capacity_hint: 0,
            epoch: 0,
            epoch_after: 0,
            waiting: None,
            journaled: 0,
            appends: 0,
            jobs: Vec::new(),
            small_segments: Vec::new(),
            packs: 0,
            writes: 0,
        }
    }

    /// Whether messages come faster than the disk takes their pages.
    pub fn is_paging_behind(&self) -> bool {
        self.evicting > self.limits.memory_soft / 2
    }

    /// Journals a change to a queue.
    #[inline(always)]
    pub fn record(&mut self, queue: QueueAddress, operation: &OperationCow<'_>) {
        match operation {
            Operation::Enqueue { position, at, message } => self.record_enqueued(queue, *position, *at, message.view()),
            Operation::Settle(positions) => self.record_settled(queue, positions.clone()),
            &Operation::DeliveryCount(ref positions, returns) => {
                Record::Delivered { queue: queue.id(), positions: positions.clone(), returns }
                    .encode(&mut self.records);
            }
            Operation::Park(positions) => {
                Record::Parked { queue: queue.id(), positions: positions.clone() }.encode(&mut self.records);
            }
            &Operation::Retry(ref positions, due) => {
                Record::Retried { queue: queue.id(), positions: positions.clone(), due }.encode(&mut self.records);
            }
            Operation::Metadata(metadata) => self.record_metadata(queue, metadata),
            Operation::LastSequence(..) | Operation::Delete | Operation::Reject(_) => {
                unreachable!("only a Raft log has these")
            }
        }
    }

    #[inline]
    pub fn record_enqueued(&mut self, queue: QueueAddress, position: u64, at: Timestamp, message: MessageView<'_>) {
        self.record_enqueued_with(queue, position, at, message, Extra::None);
    }

    #[inline(always)]
    pub fn record_enqueued_with(
        &mut self,
        queue: QueueAddress,
        position: u64,
        at: Timestamp,
        message: MessageView<'_>,
        extra: Extra,
    ) {
        self.reserve_records();
        let is_repeat = self.last_message.as_ref().zip(message.owner()).is_some_and(|(last, own)| last.is_same(own));
        let view = (!is_repeat).then_some(message);
        if let Some(large) = view.filter(|view| view.has_large_body()) {
            // This leaves room for the small records that follow, which would otherwise make the buffer reallocate.
            self.records.reserve(large.size() + large.size() / 16);
        }
        Record::Enqueued { queue: queue.id(), position, at, message: view, extra }.encode(&mut self.records);
        if !is_repeat {
            self.last_message = message.owner().cloned();
        }
    }

    /// The last append's size is a good guess, even if a few small records have come first.
    #[inline]
    fn reserve_records(&mut self) {
        if self.records.capacity() < self.capacity_hint {
            self.records.reserve(self.capacity_hint);
        }
    }

    /// Call it for a large message that is about to be put in a page. It returns `None` if no other queue has the
    /// message or will get it.
    #[cold]
    pub fn shared_body_for(&mut self, entry: &Entry) -> Option<SharedBodyId> {
        let own_clones = usize::from(self.last_message.as_ref().is_some_and(|last| last.is_same(&entry.message)));
        self.shared_bodies
            .find(entry)
            .or_else(|| (entry.message.clones() > own_clones).then(|| self.shared_bodies.issue()))
    }

    /// Call it for a queue that stores every message. All such queues of one fanout get the same copy, so that it is
    /// journaled once.
    pub fn made_persistent(&self, message: MessageView<'_>) -> Message {
        let parts = message.parts();
        let wanted = MessageParts { flags: parts.flags | Flags::PERSISTENT, ..parts };
        let last = self.last_message.as_ref().filter(|last| last.view().parts().is_same(&wanted));
        last.cloned().unwrap_or_else(|| Message::new(&wanted))
    }

    pub fn record_settled(&mut self, queue: QueueAddress, positions: Range<u64>) {
        Record::Settled { queue: queue.id(), positions }.encode(&mut self.records);
    }

    /// `holes` are those of the page that begins at `first`.
    pub fn record_holes(&mut self, queue: QueueAddress, first: u64, holes: &Holes) {
        Record::Holes { queue: queue.id(), first, bits: holes.as_bytes() }.encode(&mut self.records);
    }

    pub fn record_metadata(&mut self, queue: QueueAddress, metadata: &QueueMetadata) {
        Record::Metadata { queue: queue.id(), metadata: Box::new(metadata.clone()) }.encode(&mut self.records);
    }

    /// Works like [`await_sync`](Self::await_sync), for a queue that must dispatch once its delivery window is stored.
    pub fn await_window(&mut self, queue: QueueAddress) -> u64 {
        let append = self.await_sync();
        self.windows.waiting.push_back((append, queue));
        append
    }

    /// Works like [`await_sync`](Self::await_sync), for a queue that must hear when its messages so far are synced.
    pub fn await_messages(&mut self, queue: QueueAddress) -> u64 {
        let append = self.await_sync();
        self.unsynced.add(append, queue);
        append
    }

    pub fn record_wal(&mut self, queue: u64, serial: u64, record: &impl Serialize) {
        self.reserve_records();
        Record::Wal { queue, serial, bytes: &[] }.encode_with_tail(record, &mut self.records);
    }

    /// Returns the serial whose report says that all records so far may be confirmed.
    pub fn await_confirm(&mut self) -> u64 {
        self.await_append(Need::Confirm)
    }

    /// Returns the serial whose report says that all records so far are on the disk, in any sync mode.
    pub fn await_sync(&mut self) -> u64 {
        self.await_append(Need::Sync)
    }

    /// Begins a step of a checkpoint. An append has at most one.
    pub fn begin_copies(&mut self) {
        // A full disk may part the copies from the other messages, so none may refer to one on the other side.
        self.last_message = None;
        self.copies.start = self.records.len();
    }

    /// Ends the step, and works like [`await_sync`](Self::await_sync). The copies never wait for disk space: they are
    /// stored by the time of the report, unless a [`Report::CopiesRefused`](super::Report::CopiesRefused) precedes it.
    pub fn await_copies(&mut self) -> u64 {
        self.last_message = None;
        self.copies.end = self.records.len();
        self.await_sync()
    }

    fn await_append(&mut self, need: Need) -> u64 {
        if self.need == Need::Nothing {
            self.journaled += PADDING_SIZE_MEAN;
        }
        self.need = self.need.max(need);
        self.appends + 1
    }

    /// Sends later records to a new file. Returns its epoch.
    pub fn rotate(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch_after = self.appends;
        self.epoch
    }

    /// Whether the append with this serial was for a file before the current one.
    pub fn precedes_rotation(&self, serial: u64) -> bool {
        serial <= self.epoch_after
    }

    /// Takes what a report with this serial says of the messages that wait for disk space.
    pub fn set_waiting_messages(&mut self, serial: u64, unconfirmed: Option<MessageSet>) {
        self.waiting = unconfirmed.map(|unconfirmed| (serial, unconfirmed));
    }

    /// Returns whether the journal's writer has the message and has yet to write it. A checkpoint need not copy it,
    /// provided that [`is_old_journal_reported`](Self::is_old_journal_reported).
    pub fn is_waiting(&self, queue: QueueAddress, position: u64) -> bool {
        self.waiting.as_ref().is_some_and(|(_, waiting)| waiting.contains(&(queue.id(), position)))
    }

    /// Whether the messages wait in memory, because the disk is full.
    pub fn has_waiting_messages(&self) -> bool {
        self.waiting.is_some()
    }

    /// Whether the queues know enough about the old file for a checkpoint to replace it.
    pub fn is_old_journal_reported(&self) -> bool {
        match &self.waiting {
            // A message that waited before the last rotation may have gone to the old file since.
            Some((serial, _)) => *serial > self.epoch_after,
            // A moved message is in both places until the report, and only the old file says which one counts.
            None => !self.unsynced.has_any_up_to(self.epoch_after),
        }
    }

    /// Returns the number of bytes recorded in this run.
    pub fn journaled(&self) -> u64 {
        self.journaled + self.records.len() as u64
    }

    /// Returns that number without the records of the next append, which go to the newest file.
    pub fn appended(&self) -> u64 {
        self.journaled
    }

    /// `shared_body` is that of a page with one message, which other queues have too.
    pub fn write_segment(&mut self, queue: QueueAddress, segment: NewSegment, shared_body: Option<SharedBodyId>) {
        self.writes += 1;
        if shared_body.is_none() && segment.size() < self.limits.segment_min {
            self.small_segments.push((queue, segment));
        } else {
            let shared_body = shared_body.map(|id| self.shared_bodies.file(id, segment.id));
            self.jobs.push(Job::Write { queue, segment, shared_body });
        }
    }

    pub fn submit(&mut self, job: Job) {
        // The job may remove one of the small segments that wait.
        self.submit_small_segments();
        self.jobs.push(job);
    }

    /// Returns the number of segments so far. Once as many writes are reported, each of these has been.
    pub fn await_writes(&mut self) -> u64 {
        // A later segment with a file of its own would otherwise overtake the small ones.
        self.submit_small_segments();
        self.writes
    }

    pub fn take_jobs(&mut self) -> Vec<Job> {
        self.submit_small_segments();
        mem::take(&mut self.jobs)
    }

    #[inline]
    fn submit_small_segments(&mut self) {
        if !self.small_segments.is_empty() {
            let all = mem::take(&mut self.small_segments);
            let (durable, transient) = all.into_iter().partition(|(_, segment)| segment.id.durable);
            self.submit_packs(durable);
            self.submit_packs(transient);
        }
    }

    /// A pack is no larger than a page, so that reading or rewriting it takes no more memory.
    fn submit_packs(&mut self, mut remaining: Vec<(QueueAddress, NewSegment)>) {
        while !remaining.is_empty() {
            let (mut segments, mut size) = (Vec::new(), 0);
            while size < self.limits.page
                && let Some((queue, segment)) = remaining.pop()
            {
                size += segment.size();
                segments.push((queue, segment));
            }
            let job = match <[_; 1]>::try_from(segments) {
                Ok([(queue, segment)]) => Job::Write { queue, segment, shared_body: None },
                Err(segments) => {
                    self.packs += 1;
                    Job::WritePack { serial: self.packs, segments }
                }
            };
            self.jobs.push(job);
        }
    }

    pub fn take_append(&mut self, now: Timestamp) -> Option<Append> {
        if self.need == Need::Nothing
            && (self.records.is_empty() || now < *self.lingers_until.get_or_insert(now + LINGER))
        {
            return None;
        }
        if self.need == Need::Nothing && now >= self.unasked_sync_at {
            self.unasked_sync_at = now + SYNC_DELAY;
            self.journaled += PADDING_SIZE_MEAN;
        }
        let records = mem::take(&mut self.records);
        self.capacity_hint = records.len().next_power_of_two().min(2 << 20);
        self.journaled += records.len() as u64;
        self.appends += 1;
        self.last_message = None;
        self.lingers_until = None;
        let (need, restores_windows) = (mem::take(&mut self.need), self.windows.restored_after.take());
        Some(Append {
            records,
            serial: self.appends,
            epoch: self.epoch,
            need,
            copies: mem::take(&mut self.copies),
            is_indivisible: false,
            is_reported: false,
            restores_windows,
        })
    }

    /// Returns when [`take_append`](Self::take_append) is next due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.lingers_until
    }
}
