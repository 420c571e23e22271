//! Several nodes, each with a disk and a clock of its own, on a network that loses, delays and cuts.

mod bad_disks;
mod client;
mod conversion;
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
pub const HARD_CASES: [&str; 27] = [
    "acknowledged without a healthy majority",
    "backlog that must come unmarked",
    "binding answered without a node",
    "binding seen",
    "blocked by a bad disk",
    "confirmed after a change of leader",
    "confirmed beside a bad disk",
    "consumer outlived a leader",
    "conversion cut short",
    "converted queue",
    "dead letter",
    "drain",
    "five nodes",
    "freeze",
    "lasting full disk",
    "lasting hung disk",
    "node replaced",
    "packet lost",
    "packet overtaken",
    "partition",
    "power cut of all",
    "power cut",
    "publish refused",
    "redelivery",
    "refused for want of a majority",
    "segment load",
    "wipe",
];
