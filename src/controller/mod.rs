//! A cluster node's control plane: it replicates the catalog with Raft, and decides which peers may connect.
//!
//! `docs/clustering.md` has the guarantees, and `docs/replication.md` how they come about.

mod admission;
mod bootstrap;
mod entry;
mod lease;
mod member;
mod proposals;
mod publisher;
mod rebalancer;
mod reconciliation;
mod stored;
mod upgrade;

pub use self::{
    admission::{Hello, Rejection},
    entry::BootstrapSeed,
    member::{Controller, Setup, send_health},
    proposals::no_majority,
    stored::Stored,
};
