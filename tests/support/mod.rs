//! What the integration tests and the benchmarks share.

#![allow(dead_code, unused_imports, reason = "the benchmarks use only a part")]

mod broker;
mod cable;
pub mod client;

pub use broker::Broker;
pub use cable::Cable;

/// Turns a hang into a failure. Nothing that works comes near it.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
