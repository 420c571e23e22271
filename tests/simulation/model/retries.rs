//! A message that a client gives back waits for its retry, and comes again with its count.

use shardmq::internals::model::Timestamp;

use super::{Delivery, Model, holds::Serial};
use crate::{message::Content, topology::RetryType};

/// The latest delivery of a message, unless a crash has come since.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    serial: Serial,
    step: u64,
    /// This is its `x-delivery-count`.
    count: u32,
    /// It has gone back to its queue no earlier than this.
    ended_at: Timestamp,
    nack: Nack,
}

/// Any other end of a delivery is a failure.
#[derive(Clone, Copy, PartialEq)]
enum Nack {
    None,
    Sent,
    Done,
}

/// A `basic.nack` or `basic.reject` with `requeue`, which the broker may not have read yet.
pub struct Requeue {
    delivery: Delivery,
    sent_at: Timestamp,
    /// The delivery cannot time out before this.
    deadline: Timestamp,
}

impl Model {
    pub(super) fn check_retry(&mut self, delivery: &Delivery, content: &Content<'_>) {
        let (step, now, count) = (self.step, self.clock.now, content.delivery_count());
        let attempt =
            Attempt { serial: delivery.serial, step, count, ended_at: self.clock.last_read, nack: Nack::None };
        let Some(retry) = delivery.source.retry() else { return };
        let Some(last) = self.copy_of(delivery).attempt.replace(attempt) else { return };
        if last.step == step && count < last.count {
            // The repeat has been read first.
            self.copy_of(delivery).attempt = Some(last);
            return;
        }
        let is_next = count == last.count + 1 || (last.step == step && count > last.count);
        require!(is_next, Marked, "{delivery:?} has the count {count} after {}", last.count);
        let (must_wait, case) = match retry.kind {
            RetryType::All => (true, "retry of any"),
            RetryType::Failed => (last.nack == Nack::None, "retry of a failure"),
            RetryType::Returned => (last.nack == Nack::Done, "retry of a nack"),
        };
        let due = last.ended_at + retry.wait(count);
        require!(!must_wait || due <= now, Early, "{delivery:?} is retried {:?} before its time", due.since(now));
        self.coverage.count_if(must_wait, case);
    }

    pub fn begin_requeue(&mut self, delivery: Delivery, is_nack: bool) -> Requeue {
        let deadline = self.deadline_of(&delivery);
        self.release(&delivery);
        if let Some(attempt) = self.attempt_of(&delivery).filter(|_| is_nack) {
            attempt.nack = Nack::Sent;
        }
        Requeue { delivery, sent_at: self.clock.now, deadline }
    }

    /// The broker has certainly read it.
    pub fn end_requeue(&mut self, Requeue { delivery, sent_at, deadline }: Requeue) {
        let was_in_time = self.clock.now < deadline;
        if let Some(attempt) = self.attempt_of(&delivery).filter(|_| was_in_time) {
            attempt.ended_at = sent_at;
            if attempt.nack == Nack::Sent {
                attempt.nack = Nack::Done;
            }
        }
    }

    fn attempt_of(&mut self, delivery: &Delivery) -> Option<&mut Attempt> {
        self.copy_of(delivery).attempt.as_mut().filter(|attempt| attempt.serial == delivery.serial)
    }
}
