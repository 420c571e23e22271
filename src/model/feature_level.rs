//! Which stored and replicated formats may be written.

use serde::{Deserialize, Serialize};

/// A cluster's level rises once every member supports the next one, and never falls. Until then no node writes anything
/// that needs it. A broker on its own is always at [`FeatureLevel::CURRENT`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FeatureLevel(pub u32);

impl FeatureLevel {
    /// The level of a cluster that has never raised it.
    pub const INITIAL: Self = Self(1);
    /// Adds catalog leases, encrypted links, policies by queue type, deletion protection, delivery windows, parked
    /// messages, the history of a queue's time to live, and envelopes.
    pub const SAFE_DEFAULTS: Self = Self(2);
    /// The highest level that this build supports.
    pub const CURRENT: Self = Self::SAFE_DEFAULTS;
}
