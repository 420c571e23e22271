//! Which of an exchange's bindings match a message.
//!
//! Every structure here is shared between its clones, so that a catalog snapshot is cheap to change.

mod exchange_delay;
mod hash_source;
mod headers;
mod keys;
mod mismatch;
mod router;
mod targets;
mod topic;
mod weighted;

pub use exchange_delay::{EXCHANGE_DELAY, exchange_delay, with_negated_delay};
pub use keys::{Copies, Routing};
pub use mismatch::Mismatches;
pub use router::{DELAYED_TYPE, ExchangeKind, Router};
pub use targets::Targets;
pub use topic::TopicTrie;
