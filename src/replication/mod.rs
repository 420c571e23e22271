//! Raft groups, from the `raft` crate, over a shard's journal.
//!
//! A [`RaftGroup`] is one replica of one log. It knows nothing of what the entries mean, and does no I/O: it writes its
//! WAL records to a [`Store`](crate::store::Store), so all of a shard's groups share each sync.
//!
//! There is no Raft tick. The links between nodes have heartbeats, and a group acts only when a link changes or a
//! follower lags, so an idle group costs no CPU. This affects only when elections happen; safety is left to Raft.

mod flow_control;
mod group;
mod leadership;
mod log;
mod membership;
mod message;
mod status;
#[cfg(test)]
mod tests;
mod validation;
mod wal;

pub use self::{
    flow_control::AppendWindows,
    group::{Progress, RaftGroup},
    leadership::ElectionPriority,
    message::Message,
    status::RaftStatus,
    validation::BadMessage,
    wal::{Recovered, Replay, is_shared},
};
