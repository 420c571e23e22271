//! Several nodes, each with a disk and a clock of its own, on a network that loses, delays and cuts.

mod bad_disks;
mod client;
mod conversion;
mod deletions;
mod ledger;
mod moves;
mod network;
mod node;
mod probe;
mod queues;
mod rebalancing;
mod redelivered;
mod regressions;
mod rest;
mod story;
mod world;

pub use self::story::{Flaw, play};

/// The default seeds must go on reaching each of these.
pub const HARD_CASES: [&str; 34] = [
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
    "deleted if empty",
    "drain",
    "five nodes",
    "freeze",
    "if-empty refused",
    "if-unused refused",
    "lasting full disk",
    "lasting hung disk",
    "leader moved",
    "node added",
    "node replaced",
    "packet lost",
    "packet overtaken",
    "partition",
    "power cut of all",
    "power cut",
    "publish refused",
    "redelivery",
    "refused for want of a majority",
    "replica moved",
    "segment load",
    "wipe",
    "x-expires kept a queue",
];
