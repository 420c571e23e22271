//! The delays of a run's messages.

use std::{str::FromStr, time::Duration};

use anyhow::ensure;

use super::stats::Stamp;
use crate::cli::due_time::parse_after;

/// Both ends are included.
#[derive(Clone, Copy)]
pub(super) struct DelayRange {
    shortest_ms: u64,
    longest_ms: u64,
}

impl DelayRange {
    pub(super) fn pick(self, stamp: Stamp) -> Duration {
        // The low bits of the fingerprint choose the group.
        let random = stamp.fingerprint().rotate_left(32);
        Duration::from_millis(self.shortest_ms + random % (self.longest_ms - self.shortest_ms + 1))
    }

    pub(super) fn longest(self) -> Duration {
        Duration::from_millis(self.longest_ms)
    }

    pub(super) fn keeps_order(self) -> bool {
        self.shortest_ms == self.longest_ms
    }
}

impl FromStr for DelayRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (shortest, longest) = text.split_once("..").unwrap_or((text, text));
        let (shortest, longest) = (parse_after(shortest)?, parse_after(longest)?);
        ensure!(shortest <= longest, "the shorter delay must come first");
        Ok(Self { shortest_ms: shortest.as_millis() as u64, longest_ms: longest.as_millis() as u64 })
    }
}
