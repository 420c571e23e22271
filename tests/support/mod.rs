//! What the test binaries share. Each includes it with `#[path = "../support/mod.rs"] mod support;`.

mod broker;
mod cable;

pub use broker::Broker;
pub use cable::Cable;

/// Turns a hang into a failure. Nothing that works comes near it.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
