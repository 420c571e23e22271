//! Raft groups, from the `raft` crate, over a shard's journal.
//!
//! A [`RaftGroup`] is one replica's part in one log. It knows nothing of what the entries mean, and does no I/O: it
//! records its [steps](step) in a [`Store`](crate::store::Store), so all of a shard's groups share each sync.
//!
//! Nothing ticks. The links between nodes have heartbeats, and a group acts only when a link changes or a follower
//! lags. So an idle group costs no time. That decides only when elections happen; what is safe is Raft's to say.

mod group;
mod leadership;
mod log;
mod membership;
mod message;
#[cfg(test)]
mod tests;
mod validation;
mod wal;

pub use self::{
    group::{Progress, RaftGroup},
    leadership::ElectionPriority,
    message::Message,
    validation::BadMessage,
    wal::{Recovered, Replay, is_shared},
};
