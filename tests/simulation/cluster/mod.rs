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
mod work;
mod world;

pub use self::story::{Flaw, play};

/// The default seeds must go on reaching each of these.
pub const HARD_CASES: [&str; 49] = [
    "ack time-out",
    "acknowledged without a healthy majority",
    "answer after a time-out",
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
    "deadline extended",
    "delayed message outlived a leader",
    "delayed message",
    "deleted if empty",
    "drain",
    "duplicate dropped after a change of leader",
    "duplicate of an unconfirmed publish",
    "extension too late",
    "five nodes",
    "freeze",
    "group went on",
    "held by an exchange",
    "if-empty refused",
    "if-unused refused",
    "jobs in a converted queue",
    "key forgotten",
    "lasting full disk",
    "lasting hung disk",
    "leader moved",
    "node added",
    "node replaced",
    "others passed a stuck group",
    "packet lost",
    "packet overtaken",
    "partition",
    "power cut of all",
    "power cut",
    "publish refused",
    "redelivery",
    "refused for want of a majority",
    "replica moved",
    "retry outlived a disturbance",
    "retry",
    "segment load",
    "wipe",
    "x-expires kept a queue",
];
