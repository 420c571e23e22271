//! What the test binaries share. Each includes it with `#[path = "../support/mod.rs"] mod support;`.

#![allow(dead_code, unused_imports, reason = "each binary uses a part")]

mod broker;
mod cable;
pub mod client;

pub use broker::Broker;
pub use cable::Cable;

/// Turns a hang into a failure. Nothing that works comes near it.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
