//! How a history says what went wrong, and what led up to it.

use std::{env, sync::LazyLock};

pub static IS_TRACING: LazyLock<bool> = LazyLock::new(|| env::var_os("SIMULATION_TRACE").is_some());

/// The promise that was broken.
#[derive(Debug, Clone, Copy)]
pub enum Broken {
    Lost,
    Invented,
    /// Held by two consumers at once, or back after it was gone for good.
    Duplicated,
    Order,
    /// A message came before its due time, or before the wait for its retry was over.
    Early,
    /// Two messages of an ordered group were unsettled at once, or came out of order.
    Group,
    Confirm,
    /// `redelivered` is missing on a repeat, or set without a cause.
    Marked,
    Prefetch,
    /// Something did not finish after the faults had stopped.
    Stuck,
    Leftover,
    /// A frame that the client gave no cause for, or an answer that is not true.
    Protocol,
    Storage,
}

macro_rules! broken {
    ($promise:ident, $($detail:tt)*) => {
        panic!("{:?}: {}", $crate::verdict::Broken::$promise, format_args!($($detail)*))
    };
}

macro_rules! require {
    ($condition:expr, $($verdict:tt)*) => {
        if !$condition {
            broken!($($verdict)*)
        }
    };
}

macro_rules! trace {
    ($($line:tt)*) => {
        if *$crate::verdict::IS_TRACING {
            eprintln!($($line)*)
        }
    };
}
