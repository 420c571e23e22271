//! Every Rust test outside the simulator. They share one binary, since each binary links the whole crate.
//!
//! To run one folder, filter by its name: `cargo test --test integration client::`.

mod client;
mod codec;
mod commands;
mod crash;
mod endpoint;
mod examples;
mod formats;
mod fuzz;
mod lapin;
mod layers;
mod support;
mod topic;
