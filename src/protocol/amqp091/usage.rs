//! What one connection takes of the broker's [`Pools`](super::Pools).
//!
//! A connection has an allowance of each pool that is not counted. So ordinary traffic touches nothing that shards
//! share, and a client that empties a pool stops only others that want as much.

use std::{mem, net::SocketAddr, time::Duration};

use super::{context::Context, pool::Reservation};
use crate::{
    amqp::{Exception, ReplyCode},
    model::Timestamp,
};

pub const ASSEMBLY_ALLOWANCE: usize = 256 << 10;
/// Each publisher may leave one message with a queue that has no leader, so a crowded node allows less.
const NARROW_ASSEMBLY_ALLOWANCE: usize = 32 << 10;
const CHANNEL_MEMORY_ALLOWANCE: usize = 32 << 10;
const RUNS_ALLOWED: usize = 1024;
/// One run of deliveries takes this much memory, in a tree whose nodes are half full.
const RUN_SIZE: usize = 128;
/// Reservations change in steps of this size, so that they seldom change.
const STEP: usize = 16 << 10;
/// A publisher that waits for memory is refused if no connection that holds some has made progress for this long.
const WAIT_MAX: Duration = Duration::from_secs(3);
/// While memory is short, a client may stall a message or its deliveries for only this long.
pub(super) const STALL_MAX: Duration = Duration::from_secs(10);
pub(super) const REVIEW_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// The bytes of open transactions and half-received messages.
    pub(super) assembly: usize,
    /// The number of runs of unacknowledged deliveries.
    pub(super) unacked_runs: usize,
    /// The bytes that channels and consumers take.
    pub(super) channel_memory: usize,
}

#[derive(Default)]
pub(super) struct Reservations {
    /// The total of all the connection's channels.
    usage: Usage,
    pub(super) review_at: Option<Timestamp>,
    /// The connection gets no more deliveries, because it has too many unacknowledged ones.
    pub(super) withholds_credit: bool,
    assembly: Reservation,
    /// The latest message has only the narrow allowance. That can make the connection wait, but never fail.
    has_narrow_allowance: bool,
    unacked_memory: Reservation,
    channel_memory: Reservation,
    wait: Option<Box<Wait>>,
}

/// The socket is not read until the pool has room for this channel's message.
pub(super) struct Wait {
    pub(super) channel: u16,
    /// The pool's progress counter, and the time when it last changed.
    progress: (usize, Timestamp),
    _place: Option<Reservation>,
}

pub(super) enum Retry {
    Granted,
    Waiting,
    /// The connection keeps its place among the waiting ones until this is dropped.
    TimedOut(Box<Wait>),
}

fn beyond(allowance: usize, size: usize) -> usize {
    size.saturating_sub(allowance).next_multiple_of(STEP)
}

impl Usage {
    fn unacked_size(&self) -> usize {
        beyond(RUNS_ALLOWED * RUN_SIZE, self.unacked_runs * RUN_SIZE)
    }
}

impl Reservations {
    #[inline]
    pub(super) fn usage(&self) -> Usage {
        self.usage
    }

    /// Replaces one channel's part of the total. `counted` is that part, and becomes `new`.
    #[inline]
    pub(super) fn update_usage(&mut self, counted: &mut Usage, new: Usage) {
        let total = &mut self.usage;
        total.assembly = total.assembly + new.assembly - counted.assembly;
        total.unacked_runs = total.unacked_runs + new.unacked_runs - counted.unacked_runs;
        total.channel_memory = total.channel_memory + new.channel_memory - counted.channel_memory;
        *counted = new;
    }

    /// Counts one more run of deliveries, which is quicker than [`update_usage`](Self::update_usage).
    #[inline]
    pub(super) fn add_unacked_run(&mut self, counted: &mut Usage) {
        counted.unacked_runs += 1;
        self.usage.unacked_runs += 1;
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }

    /// Reserves memory for a channel or a consumer that is about to be added.
    pub(super) fn reserve_channel_memory(&mut self, size: usize, context: &Context) -> Result<(), Exception> {
        let pool = &context.pools.channel_memory;
        if self.channel_memory.grow_to(beyond(CHANNEL_MEMORY_ALLOWANCE, self.usage.channel_memory + size), pool) {
            return Ok(());
        }
        Err(ReplyCode::NotAllowed.because(format_args!(
            "the broker's limit on channels and consumers ({} MiB) is reached; it follows --memory-limit",
            pool.max() >> 20
        )))
    }

    pub(super) fn check_room_to_get(&self) -> Result<(), Exception> {
        let refusal = "the broker's limit on unacknowledged deliveries is reached; it follows --memory-limit";
        if self.withholds_credit { Err(ReplyCode::PreconditionFailed.because(refusal)) } else { Ok(()) }
    }

    /// Reserves memory after the half-received message or the transaction of `channel` has grown by `more` bytes.
    /// The connection may then be [waiting](Self::is_waiting).
    #[inline]
    pub(super) fn reserve_assembly(&mut self, channel: u16, more: usize, context: &Context) -> Result<(), Exception> {
        let pools = &context.pools;
        if self.usage.assembly <= NARROW_ASSEMBLY_ALLOWANCE || self.is_waiting() {
            return Ok(());
        }
        self.has_narrow_allowance = self.usage.assembly - more <= NARROW_ASSEMBLY_ALLOWANCE && context.is_crowded();
        let size = beyond(self.assembly_allowance(), self.usage.assembly);
        if size <= self.assembly.size() {
            return Ok(());
        }
        // A connection that holds a reservation must not wait, or two of them could deadlock.
        let may_wait = self.usage.assembly - more <= ASSEMBLY_ALLOWANCE;
        let must_queue = may_wait && pools.waiting.used() > 0;
        let has_room = !must_queue && self.assembly.grow_to(size, &pools.assembly);
        if has_room {
            self.review_by(context.now + REVIEW_PERIOD);
        } else if may_wait {
            let progress = (pools.assembly.progress(), context.now);
            self.wait = Some(Box::new(Wait { channel, progress, _place: pools.waiting.take_one() }));
            self.review_soon(context);
        } else {
            return Err(no_room_for_assembly(context));
        }
        Ok(())
    }

    fn assembly_allowance(&self) -> usize {
        if self.has_narrow_allowance { NARROW_ASSEMBLY_ALLOWANCE } else { ASSEMBLY_ALLOWANCE }
    }

    /// Returns the size of the half-received messages and open transactions that no pool counts.
    #[inline]
    pub(super) fn unreserved_assembly(&self) -> usize {
        if self.is_waiting() { 0 } else { self.usage.assembly.saturating_sub(self.assembly.size()) }
    }

    /// Fits the reservations to what the channels hold now.
    #[inline]
    pub(super) fn update(&mut self, credit_used: usize, peer: &SocketAddr, context: &Context) {
        let reserved = self.assembly.size() | self.unacked_memory.size() | self.channel_memory.size();
        if reserved > 0 || self.usage.unacked_runs > RUNS_ALLOWED || self.withholds_credit {
            self.resize(credit_used, peer, context);
        }
    }

    fn resize(&mut self, credit_used: usize, peer: &SocketAddr, context: &Context) {
        let usage = self.usage;
        // A large message keeps its room until its queues have it, as it overdraws the connection's credit.
        let assembly = if self.is_waiting() { 0 } else { usage.assembly };
        self.assembly.shrink_to(beyond(self.assembly_allowance(), assembly + credit_used));
        self.channel_memory.shrink_to(beyond(CHANNEL_MEMORY_ALLOWANCE, usage.channel_memory));
        self.unacked_memory.shrink_to(usage.unacked_size());
        let is_full = !self.unacked_memory.grow_to(usage.unacked_size(), &context.pools.unacked_memory);
        if is_full {
            self.review_by(context.now + REVIEW_PERIOD);
        }
        let was_full = mem::replace(&mut self.withholds_credit, is_full);
        if is_full && !was_full {
            tracing::warn!(
                %peer,
                "holding back deliveries: the limit on unacknowledged ones is reached, which follows --memory-limit"
            );
        }
    }

    /// Asks the pool again for the memory that the connection waits for. Returns `None` if it does not wait.
    pub(super) fn retry(&mut self, context: &Context) -> Option<Retry> {
        let mut wait = self.wait.take()?;
        let pool = &context.pools.assembly;
        if self.assembly.grow_to(beyond(self.assembly_allowance(), self.usage.assembly), pool) {
            self.review_by(context.now + REVIEW_PERIOD);
            return Some(Retry::Granted);
        }
        if wait.progress.0 != pool.progress() || context.health.has_any_alarm() {
            wait.progress = (pool.progress(), context.now);
        }
        if context.now.since(wait.progress.1) >= WAIT_MAX {
            if !self.has_narrow_allowance {
                return Some(Retry::TimedOut(wait));
            }
            self.has_narrow_allowance = false;
        }
        self.wait = Some(wait);
        self.review_soon(context);
        Some(Retry::Waiting)
    }

    /// Tells the pool if the connection's messages are making progress. Returns whether the connection holds assembly
    /// memory while that is short.
    pub(super) fn review_assembly(
        &mut self,
        credit_used: usize,
        has_grown: impl FnOnce() -> bool,
        context: &Context,
    ) -> bool {
        if self.assembly.size() == 0 {
            return false;
        }
        self.review_by(context.now + REVIEW_PERIOD);
        let pool = &context.pools.assembly;
        let is_queueing = credit_used > self.assembly_allowance();
        if is_queueing || has_grown() {
            pool.note_progress();
        }
        pool.used() > pool.max() / 2
    }

    fn review_by(&mut self, time: Timestamp) {
        self.review_at = Some(self.review_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// The more connections wait, the less often each of them retries.
    fn review_soon(&mut self, context: &Context) {
        self.review_by(context.now + Duration::from_millis(1 + context.pools.waiting.used() as u64 / 4));
    }
}

pub(super) fn no_room_for_assembly(context: &Context) -> Exception {
    ReplyCode::PreconditionFailed.because(format_args!(
        "the broker's limit on open transactions and half-received messages ({} MiB) is reached; it follows \
         --memory-limit",
        context.pools.assembly.max() >> 20
    ))
}
