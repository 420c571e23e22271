//! A planted fault for each promise of a work queue. Each alters what the broker is told, and not what the model expects.

use super::features::Features;
use crate::{
    SEEDS,
    cluster::{Flaw, play, queues::Queue},
    simulate,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WorkFlaw {
    /// A due time is 100 ms too early.
    EarlyRelease,
    /// Every other message is due 1 ms later, so equal times lose their order.
    UnstableSort,
    /// The delayed exchange holds a message for half its time.
    ShortDelay,
    /// The wait for a retry does not grow.
    FlatBackoff,
    /// A queue's ack time-out never passes.
    EndlessTimeout,
    /// An extension is confirmed, and gives a tenth of its time.
    ShortExtension,
    /// Every other message of a group counts as of another.
    SplitGroup,
    /// A new leader does not know the keys of the last one.
    ForgottenKeys,
    /// Two keys count as one.
    CollidingKeys,
}

impl WorkFlaw {
    /// No other seed could catch it.
    fn has_place_in(self, features: &Features) -> bool {
        let mut rules = Queue::WORKED.into_iter().map(|queue| features.of(queue));
        match self {
            // A clock that is ahead would excuse the message.
            Self::EarlyRelease => features.skew_max.is_zero(),
            Self::ShortDelay => features.skew_max.is_zero() && features.has_delayed_exchange,
            Self::EndlessTimeout => rules.any(|it| it.ack_timeout.is_some()),
            _ => features.are_used,
        }
    }
}

#[test]
fn catches_a_message_that_comes_before_it_is_due() {
    assert_caught(WorkFlaw::EarlyRelease, "Early", "is not due before");
}

#[test]
fn catches_equal_due_times_that_lose_their_order() {
    assert_caught(WorkFlaw::UnstableSort, "Order", "is ahead of");
}

#[test]
fn catches_a_delayed_exchange_that_lets_go_too_soon() {
    assert_caught(WorkFlaw::ShortDelay, "Early", "is not due before");
}

#[test]
fn catches_a_retry_that_does_not_back_off() {
    assert_caught(WorkFlaw::FlatBackoff, "Early", "retry of message");
}

#[test]
fn catches_an_ack_timeout_that_never_passes() {
    assert_caught(WorkFlaw::EndlessTimeout, "Stuck", "does not time out");
}

#[test]
fn catches_an_extension_that_is_cut_short() {
    assert_caught(WorkFlaw::ShortExtension, "Early", "the time-out of message");
}

#[test]
fn catches_two_unsettled_messages_of_one_group() {
    assert_caught(WorkFlaw::SplitGroup, "Group", "is unsettled");
}

#[test]
fn catches_keys_that_a_failover_forgets() {
    assert_caught(WorkFlaw::ForgottenKeys, "Duplicated", "has stored");
}

#[test]
fn catches_a_publish_that_is_dropped_without_an_original() {
    assert_caught(WorkFlaw::CollidingKeys, "Lost", "is not in");
}

/// Only the check that is meant for the fault says these `words`.
fn assert_caught(flaw: WorkFlaw, promise: &str, words: &str) {
    let is_caught = |seed: &u64| {
        let outcome = simulate(|| play(*seed, Some(Flaw::Work(flaw))));
        outcome.is_err_and(|cause| cause.starts_with(promise) && cause.contains(words))
    };
    let seed = (0..SEEDS).filter(|seed| flaw.has_place_in(&Features::of_seed(*seed, None))).find(is_caught);
    println!("seed {} catches it", seed.unwrap_or_else(|| panic!("no seed catches it as {promise}: {words}")));
}
