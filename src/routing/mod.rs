//! Which of an exchange's bindings match a message.
//!
//! Every structure here is shared between its clones, so that a catalog snapshot is cheap to change.

mod headers;
mod router;
mod targets;
mod topic;

pub use router::{ExchangeKind, Router};
pub use targets::Targets;
pub use topic::TopicTrie;
