//! How far a backup has read one queue, and the steps that take it further.

use std::{collections::BTreeMap, ops::Range, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{bail, ensure};
use tokio::time::{Instant, sleep};

use super::{
    Shared,
    calls::{self, Absence},
};
use crate::{
    catalog::{Overflow, QueueEntry},
    mail::{BackupCall, BackupRead, BackupReply, Survey},
    model::NodeId,
    store::{LogId, Section},
};

/// Many queues are read at once up to this size, which is all that most of them have.
const SMALL_READ_SIZE: u32 = 32 << 10;
/// One queue at a time is read in pieces of this size, or of one larger message. It is the size of the largest page.
const LARGE_READ_SIZE: u32 = 2 << 20;
/// This outlasts a failover of the queue that a refused dead letter goes to.
const REFUSAL_WAIT_MAX: Duration = Duration::from_secs(3);
pub(super) const POLL_DELAY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Finds the positions that have been added since the last read.
    Survey,
    Read {
        skips_publishes: bool,
    },
    /// Holds a queue that is not held yet, or holds a busy one afresh.
    Hold {
        until: Instant,
    },
    /// Waits until the dead letters that a held queue has refused so far have reached their next queues.
    AwaitRefusals,
    /// Reads a held queue to its end, and records what it still has. It stops early at `until`.
    Finish {
        skips_publishes: bool,
        until: Instant,
    },
    Release,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HoldState {
    None,
    /// The queue is held, but messages that it had sent earlier have yet to arrive.
    Busy,
    /// The backup has stopped waiting for those. If one arrives after all, that breaks the hold.
    StillBusy,
    Quiet,
}

pub(super) struct Cursor {
    queue: QueueEntry,
    /// For each log, every message before this position has been read or is gone.
    read_ends: BTreeMap<LogId, u64>,
    /// The last survey has found these positions, and about this many messages among them.
    unread: Vec<Range<u64>>,
    pub(super) unread_messages: u64,
    /// The messages that were confirmed before the backup began have been read.
    has_read_backlog: bool,
    has_written: bool,
    /// The node and the process that the read positions of a classic queue belong to.
    host: Option<(NodeId, u64)>,
    pub(super) hold: HoldState,
    /// Before it was held, the queue may have passed a message on.
    pub(super) may_have_handed_over: bool,
    /// The queue may have passed a message on while it should have been held.
    pub(super) has_broken_hold: bool,
    may_refuse: bool,
    /// The queue has passed on a refused dead letter during its hold.
    pub(super) has_refused: bool,
}

impl Cursor {
    pub(super) fn new(queue: QueueEntry) -> Self {
        Self {
            queue,
            read_ends: BTreeMap::new(),
            unread: Vec::new(),
            unread_messages: 0,
            has_read_backlog: false,
            has_written: false,
            host: None,
            hold: HoldState::None,
            may_have_handed_over: false,
            has_broken_hold: false,
            may_refuse: false,
            has_refused: false,
        }
    }

    pub(super) async fn take(&mut self, step: Step, shared: &Shared) -> anyhow::Result<()> {
        match step {
            Step::Survey => self.survey(shared).await,
            Step::Read { skips_publishes } => self.read(skips_publishes, None, shared).await,
            Step::Hold { until } => self.hold(until, shared).await,
            Step::AwaitRefusals => self.await_refusals(shared).await,
            Step::Finish { skips_publishes, until } => {
                if Instant::now() < until {
                    self.survey(shared).await?;
                    self.read(skips_publishes, Some(until), shared).await?;
                    self.describe(until, shared).await?;
                }
                Ok(())
            }
            Step::Release => self.release(shared).await,
        }
    }

    async fn survey(&mut self, shared: &Shared) -> anyhow::Result<()> {
        self.unread.clear();
        self.unread_messages = 0;
        // A deposed leader may not know it yet, and would lack messages that its successor has confirmed.
        let call = BackupCall::Survey { confirms_leader: !self.has_read_backlog };
        let Some(BackupReply::Survey(Survey { logs, host })) = self.call(call, shared).await? else { return Ok(()) };
        self.follow_host(host, shared)?;
        for (positions, messages) in logs {
            let read_end = self.read_ends.get(&LogId::of(positions.end)).copied().unwrap_or(0);
            ensure!(read_end <= positions.end, "{} has lost messages meanwhile", self.queue.spec.resource());
            let unread = positions.start.max(read_end)..positions.end;
            if !unread.is_empty() {
                self.unread_messages += messages.min(unread.end - unread.start);
                self.unread.push(unread);
            }
        }
        self.has_read_backlog |= self.unread.is_empty();
        Ok(())
    }

    /// Fails if a classic queue's node has restarted, since new messages may then lie behind the cursor.
    fn follow_host(&mut self, host: Option<(NodeId, u64)>, shared: &Shared) -> anyhow::Result<()> {
        if let Some((node, incarnation)) = self.host.filter(|earlier| Some(*earlier) != host && self.has_read()) {
            let catalog = shared.operator.handles.catalog();
            let member = catalog.cluster.as_ref().and_then(|cluster| cluster.member(node));
            let is_converted = host.is_none() && member.is_some_and(|member| member.incarnation == incarnation);
            if !is_converted {
                bail!("{} was out of reach: node {node} has restarted meanwhile", self.queue.spec.resource());
            }
        }
        self.host = host;
        Ok(())
    }

    fn has_read(&self) -> bool {
        !self.read_ends.is_empty()
    }

    async fn read(&mut self, skips_publishes: bool, until: Option<Instant>, shared: &Shared) -> anyhow::Result<()> {
        let skips_publishes = skips_publishes && self.has_read_backlog;
        let mut turn = None;
        while let Some(Range { start: from, end }) = self.unread.last().cloned() {
            if until.is_some_and(|until| Instant::now() >= until) {
                return Ok(());
            }
            let size_max = if turn.is_some() { LARGE_READ_SIZE } else { SMALL_READ_SIZE };
            let read = BackupRead { from, end, size_max, takes_any_size: turn.is_some(), skips_publishes };
            let Some(BackupReply::Messages { entries, count, next }) =
                self.call(BackupCall::Read(read), shared).await?
            else {
                return Ok(());
            };
            if count > 0 {
                shared.output.write(&Section::Messages { queue: self.queue.address.id(), count }, entries).await?;
                shared.written.fetch_add(count, Relaxed);
                self.has_written = true;
            }
            self.read_ends.insert(LogId::of(from), next);
            self.unread.pop();
            if next < end {
                self.unread.push(next..end);
                if turn.is_none() {
                    turn = Some(shared.large_reads.lock().await);
                }
            }
            self.has_read_backlog |= self.unread.is_empty();
        }
        Ok(())
    }

    async fn hold(&mut self, until: Instant, shared: &Shared) -> anyhow::Result<()> {
        if matches!(self.hold, HoldState::Quiet | HoldState::StillBusy) {
            return Ok(());
        }
        let milliseconds = until.saturating_duration_since(Instant::now()).as_millis() as u32 + 1;
        // This comes first, so that the queue is released even if the call is cancelled.
        self.hold = HoldState::Busy;
        let call = BackupCall::Hold { backup: shared.id, milliseconds };
        let reply = calls::call(&shared.operator, &mut self.queue, call).await?;
        if let Ok(BackupReply::Held { is_busy, is_untouched, may_refuse }) = reply {
            self.hold = if is_busy { HoldState::Busy } else { HoldState::Quiet };
            self.may_have_handed_over = may_refuse || !is_untouched;
            self.may_refuse = may_refuse;
        } else {
            self.hold = HoldState::None;
            self.may_have_handed_over = true;
            self.has_broken_hold |= !matches!(reply, Err(Absence::Deleted));
        }
        Ok(())
    }

    async fn await_refusals(&mut self, shared: &Shared) -> anyhow::Result<()> {
        self.has_refused = false;
        if !self.may_refuse || self.hold == HoldState::None {
            return Ok(());
        }
        let (start, mut awaited_end) = (Instant::now(), None);
        while let Some(BackupReply::Refusals { has_any, in_flight }) = self.call(BackupCall::Refusals, shared).await? {
            self.has_refused = has_any;
            if in_flight.is_none_or(|numbers| numbers.start >= *awaited_end.get_or_insert(numbers.end)) {
                break;
            }
            if start.elapsed() >= REFUSAL_WAIT_MAX {
                self.has_broken_hold = true;
                break;
            }
            sleep(POLL_DELAY).await;
        }
        Ok(())
    }

    async fn describe(&mut self, until: Instant, shared: &Shared) -> anyhow::Result<()> {
        if !self.has_written {
            return Ok(());
        }
        for (log, end) in self.read_ends.clone() {
            let mut from = log.first_position();
            while from < end && Instant::now() < until {
                let call = BackupCall::Describe { from, end };
                let Some(BackupReply::State { state, next }) = self.call(call, shared).await? else { return Ok(()) };
                shared.output.write(&Section::State { queue: self.queue.address.id() }, state).await?;
                from = next;
            }
        }
        Ok(())
    }

    async fn release(&mut self, shared: &Shared) -> anyhow::Result<()> {
        if self.hold != HoldState::None {
            let reply = self.call(BackupCall::Release { backup: shared.id }, shared).await?;
            self.has_broken_hold |= matches!(reply, Some(BackupReply::Released { was_intact: false }));
            self.hold = HoldState::None;
        }
        Ok(())
    }

    /// Returns `None` if the queue is deleted, or is being deleted.
    async fn call(&mut self, call: BackupCall, shared: &Shared) -> anyhow::Result<Option<BackupReply>> {
        let reply = calls::call(&shared.operator, &mut self.queue, call).await?;
        if let Err(absence) = reply
            && self.hold != HoldState::None
        {
            self.has_broken_hold |= absence == Absence::Deleting || self.may_have_sent_when_deleted();
        }
        Ok(reply.ok())
    }

    /// A held queue stays in the catalog while it has dead letters. But one that is gone cannot say whether its hold
    /// was intact, so that must follow from what the queue was.
    fn may_have_sent_when_deleted(&self) -> bool {
        let settings = &self.queue.rules.settings;
        let may_lose_hold =
            self.queue.address.is_replicated() || settings.overflow == Overflow::RejectPublishAndDeadLetter;
        self.hold == HoldState::StillBusy || (settings.dead_letter_exchange.is_some() && may_lose_hold)
    }
}
