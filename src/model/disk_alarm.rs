//! What is wrong with a node's disk.

use serde::{Deserialize, Serialize};

/// Variants are sent to other nodes by position: add new ones at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskAlarm {
    /// Less than `--disk-free-min` is free.
    LowSpace,
    /// So little is free that a replica takes no backlog, even if its queue has no majority without it.
    VeryLowSpace,
    /// Space is low, and writes fail.
    OutOfSpace,
    Failing,
    /// An operation has not returned for seconds. Only a node of a cluster raises this.
    Hung,
}

impl DiskAlarm {
    /// Clients and health checks are given this reason.
    pub fn reason(self) -> &'static str {
        match self {
            Self::LowSpace | Self::VeryLowSpace | Self::OutOfSpace => "low on disk",
            Self::Failing => "the disk is failing",
            Self::Hung => "the disk does not respond",
        }
    }

    /// Whether the node can still store votes and acknowledgements.
    pub fn allows_writes(self) -> bool {
        matches!(self, Self::LowSpace | Self::VeryLowSpace)
    }
}
