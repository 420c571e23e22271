//! What one connection takes of the broker's [`Pools`](super::Pools).
//!
//! Of each it has an allowance that is not counted. So ordinary traffic touches nothing that shards share, and a client
//! that empties a pool stops only others that want as much.

use std::{mem, time::Duration};

use super::{Connection, ConnectionState, Context, Fault, Reservation};
use crate::{
    amqp::{Exception, ReplyCode, method::BasicPublish},
    model::Timestamp,
};

const GATHERING_ALLOWANCE: usize = 256 << 10;
const REGISTRATION_ALLOWANCE: usize = 32 << 10;
const RUNS_ALLOWED: usize = 1024;
/// With its part of a tree whose nodes are half full.
const RUN_SIZE: usize = 128;
/// Shares change in steps, and so seldom.
const STEP: usize = 16 << 10;
/// A publisher that waits for room is refused once none of those that have it has made progress for this long.
const WAIT_MAX: Duration = Duration::from_secs(3);
/// While memory is short, a client that leaves its message or its deliveries hanging for this long has to go.
pub(super) const STALL_MAX: Duration = Duration::from_secs(10);
const REVIEW_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Bytes of open transactions and half-received messages.
    pub(super) gathered: usize,
    /// Of unacknowledged deliveries.
    pub(super) runs: usize,
    /// Bytes of channels and consumers.
    pub(super) registered: usize,
}

#[derive(Default)]
pub(super) struct Reservations {
    /// Of all its channels.
    pub(super) holdings: Usage,
    pub(super) review_at: Option<Timestamp>,
    /// It gets no more deliveries, because it has too many unacknowledged.
    pub(super) withholds_credit: bool,
    assembly: Reservation,
    unacked_memory: Reservation,
    channel_memory: Reservation,
    wait: Option<Box<Wait>>,
}

/// The socket is not read until the pool has room for this channel's message.
struct Wait {
    channel: u16,
    /// The pool's count of progress, and since when it has been that.
    progress: (usize, Timestamp),
    _place: Option<Reservation>,
}

fn beyond(allowance: usize, size: usize) -> usize {
    size.saturating_sub(allowance).next_multiple_of(STEP)
}

impl Usage {
    #[inline]
    pub(super) fn replace_part(&mut self, old: Self, new: Self) {
        self.gathered = self.gathered + new.gathered - old.gathered;
        self.runs = self.runs + new.runs - old.runs;
        self.registered = self.registered + new.registered - old.registered;
    }

    fn ledger_size(&self) -> usize {
        beyond(RUNS_ALLOWED * RUN_SIZE, self.runs * RUN_SIZE)
    }
}

impl Reservations {
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }

    /// For a channel or a consumer that is about to be added.
    pub(super) fn register(&mut self, size: usize, context: &Context) -> Result<(), Exception> {
        let pool = &context.pools.channel_memory;
        if self.channel_memory.grow_to(beyond(REGISTRATION_ALLOWANCE, self.holdings.registered + size), pool) {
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

    fn review_by(&mut self, time: Timestamp) {
        self.review_at = Some(self.review_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// The more there are that wait, the less often each has to look.
    fn look_again_soon(&mut self, context: &Context) {
        self.review_by(context.now + Duration::from_millis(1 + context.pools.waiting.used() as u64 / 4));
    }
}

impl ConnectionState {
    /// What `channel` has gathered has just grown by `more`.
    #[inline]
    pub(super) fn gather(&mut self, channel: u16, more: usize, context: &Context) -> Result<(), Exception> {
        let (claims, pools) = (&mut self.claims, &context.pools);
        let size = beyond(GATHERING_ALLOWANCE, claims.holdings.gathered);
        if size <= claims.assembly.size() || claims.is_waiting() {
            return Ok(());
        }
        // Two that wait with a share each could be waiting for each other.
        let may_wait = claims.holdings.gathered - more <= GATHERING_ALLOWANCE;
        if !(may_wait && pools.waiting.used() > 0) && claims.assembly.grow_to(size, &pools.assembly) {
            claims.review_by(context.now + REVIEW_PERIOD);
        } else if may_wait {
            let progress = (pools.assembly.progress(), context.now);
            claims.wait = Some(Box::new(Wait { channel, progress, _place: pools.waiting.take_one() }));
            claims.look_again_soon(context);
            self.set_credit(0);
        } else {
            return Err(no_room_to_gather(context));
        }
        Ok(())
    }

    /// Fits the shares to what the channels hold now.
    #[inline]
    pub(super) fn settle_claims(&mut self, context: &Context) {
        let claims = &self.claims;
        let shares = claims.assembly.size() | claims.unacked_memory.size() | claims.channel_memory.size();
        if shares > 0 || claims.holdings.runs > RUNS_ALLOWED || claims.withholds_credit {
            self.resize_shares(context);
        }
    }

    fn resize_shares(&mut self, context: &Context) {
        let (holdings, claims) = (self.claims.holdings, &mut self.claims);
        // A large message keeps its room until its queues have it, as it overdraws the connection's credit.
        let gathered = if claims.is_waiting() { 0 } else { holdings.gathered };
        claims.assembly.shrink_to(beyond(GATHERING_ALLOWANCE, gathered + self.credit_used));
        claims.channel_memory.shrink_to(beyond(REGISTRATION_ALLOWANCE, holdings.registered));
        claims.unacked_memory.shrink_to(holdings.ledger_size());
        let is_full = !claims.unacked_memory.grow_to(holdings.ledger_size(), &context.pools.unacked_memory);
        if is_full {
            claims.review_by(context.now + REVIEW_PERIOD);
        }
        if !mem::replace(&mut claims.withholds_credit, is_full) && is_full {
            tracing::warn!(
                peer = %self.addresses.peer,
                "holding back deliveries: the limit on unacknowledged ones is reached, which follows --memory-limit"
            );
        }
    }
}

impl Connection {
    pub(super) fn review_claims(&mut self, context: &mut Context) {
        if let Some(wait) = self.link.claims.wait.take() {
            return self.go_on_waiting(wait, context);
        }
        let (link, pool) = (&mut self.link, &context.pools.assembly);
        if link.claims.assembly.size() > 0 {
            link.claims.review_by(context.now + REVIEW_PERIOD);
            let is_queueing = link.credit_used > GATHERING_ALLOWANCE;
            if is_queueing || self.channels.values().any(|channel| channel.has_grown_within(REVIEW_PERIOD, context.now))
            {
                pool.note_progress();
            }
            if pool.used() > pool.max() / 2 && link.takes_input() {
                self.channels.values_mut().for_each(|channel| channel.check_incoming(link, context.now));
                self.advance_channels(context);
            }
        }
    }

    fn go_on_waiting(&mut self, mut wait: Box<Wait>, context: &mut Context) {
        let (claims, pool, now) = (&mut self.link.claims, &context.pools.assembly, context.now);
        if claims.assembly.grow_to(beyond(GATHERING_ALLOWANCE, claims.holdings.gathered), pool) {
            self.channels.values_mut().for_each(|channel| channel.expect_more_from(now));
            return claims.review_by(now + REVIEW_PERIOD);
        }
        if wait.progress.0 != pool.progress() || context.alarm.is_some() {
            wait.progress = (pool.progress(), now);
        }
        if now.since(wait.progress.1) < WAIT_MAX {
            claims.wait = Some(wait);
            claims.look_again_soon(context);
        } else if let Some(channel) = self.channels.get_mut(&wait.channel) {
            channel
                .close_if_open(Fault { exception: no_room_to_gather(context), method: BasicPublish::ID }, &self.link);
            self.conclude(wait.channel, Ok(()), context);
        }
    }

    /// Other consumers wait for the memory that its deliveries take.
    pub fn drop_if_stalled(&mut self, now: Timestamp) {
        if self.link.stalled_since.is_some_and(|since| now.since(since) >= STALL_MAX) {
            let what = if self.link.claims.withholds_credit { "acknowledged" } else { "read" };
            let cause = format_args!("the client has {what} nothing for 10 s, and others need its deliveries' memory");
            self.drop_because(cause, now);
        }
    }
}

fn no_room_to_gather(context: &Context) -> Exception {
    ReplyCode::PreconditionFailed.because(format_args!(
        "the broker's limit on open transactions and half-received messages ({} MiB) is reached; it follows \
         --memory-limit",
        context.pools.assembly.max() >> 20
    ))
}
