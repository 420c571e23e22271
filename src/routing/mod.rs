//! Which of an exchange's bindings match a message.
//!
//! Every structure here is shared between its clones, so that a catalog snapshot is cheap to change.

mod hash_source;
mod headers;
mod keys;
mod router;
mod targets;
mod topic;
mod weighted;

pub use keys::{Copies, Routing};
pub use router::{ExchangeKind, Router};
pub use targets::Targets;
pub use topic::TopicTrie;
