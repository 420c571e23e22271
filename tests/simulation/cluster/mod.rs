//! Several nodes, each with a disk and a clock of its own, on a network that loses, delays and cuts.

mod client;
mod ledger;
mod network;
mod node;
mod queues;
mod redelivered;
mod regressions;
mod rest;
mod story;
mod world;

pub use self::story::{Flaw, play};

/// The default seeds must go on reaching each of these.
pub const HARD_CASES: [&str; 20] = [
    "backlog that must come unmarked",
    "binding answered without a node",
    "binding seen",
    "confirmed after a change of leader",
    "consumer outlived a leader",
    "dead letter",
    "drain",
    "five nodes",
    "freeze",
    "node replaced",
    "packet lost",
    "packet overtaken",
    "partition",
    "power cut",
    "power cut of all",
    "publish refused",
    "redelivery",
    "refused for want of a majority",
    "segment load",
    "wipe",
];
