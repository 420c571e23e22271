//! The bodies of the fuzz targets. `tests/fuzz` compiles them too, and runs them on seeded inputs.
//!
//! Each `run` panics if it finds a fault, and otherwise says how deep the input got.

pub mod client;
pub mod peers;
pub mod recovery;
pub mod session;
pub mod tables;

mod broker;
mod content;
pub mod disk;
pub mod files;
mod input;
mod replica;
mod socket;
