//! A queue's retries with back-off.

use std::time::Duration;

use super::{Queue, millis::millis};

/// How long a message waits when it goes back to its queue; see [`Queue::retry`].
///
/// Every such message waits, unless [`only_failed`](Self::only_failed) or [`only_returned`](Self::only_returned) is set.
///
/// ```
/// # use std::time::Duration;
/// # use shardmq::client::{Queue, Retry};
/// let retry = Retry::exponential(Duration::from_secs(1), Duration::from_secs(60)).only_failed();
/// let jobs = Queue::durable("jobs").retry(retry).argument("x-delivery-limit", 10);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Retry {
    kind: &'static str,
    backoff: &'static str,
    first: Duration,
    longest: Duration,
}

impl Retry {
    /// Every wait is the same.
    pub fn fixed(wait: Duration) -> Self {
        Self::linear(wait, wait)
    }

    /// The wait is `first` times the number of attempts, up to `longest`.
    pub fn linear(first: Duration, longest: Duration) -> Self {
        Self { kind: "all", backoff: "linear", first, longest }
    }

    /// The wait doubles with each attempt, plus up to 10% at random, up to `longest`.
    pub fn exponential(first: Duration, longest: Duration) -> Self {
        Self { backoff: "exponential", ..Self::linear(first, longest) }
    }

    /// A message waits only after [`Delivery::retry`](super::Delivery::retry), a lost channel or an ack time-out.
    pub fn only_failed(self) -> Self {
        Self { kind: "failed", ..self }
    }

    /// A message waits only after a `basic.nack`, such as [`Delivery::requeue`](super::Delivery::requeue).
    pub fn only_returned(self) -> Self {
        Self { kind: "returned", ..self }
    }

    pub(super) fn add_to(self, queue: Queue) -> Queue {
        queue
            .argument("x-delayed-retry-type", self.kind)
            .argument("x-delayed-retry-backoff", self.backoff)
            .argument("x-delayed-retry-min", millis(self.first))
            .argument("x-delayed-retry-max", millis(self.longest))
    }
}
