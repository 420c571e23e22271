//! What a node does as one of several, apart from its shards' work: it agrees on the catalog, and on who may link up.
//!
//! `docs/clustering.md` has the guarantees, and `docs/replication.md` how they come about.

mod admission;
mod bootstrap;
mod lease;
mod member;
mod motion;
mod petitions;
mod publication;
mod stewardship;
mod stored;
mod upgrade;

pub use self::{
    admission::{Hello, Rejection},
    member::{Controller, Setup},
    motion::BootstrapSeed,
    petitions::no_majority,
    stored::Stored,
};
