//! The destinations that share one binding key.

use std::hash::Hash;

use crate::model::SharedMap;

/// A set of destinations, each with a count of its bindings. Several bindings lead to one destination when they differ
/// only in what the exchange ignores.
///
/// Routing only iterates over it, so it stays a slice for longer than other maps.
#[derive(Clone)]
pub struct Targets<Target>(SharedMap<Target, u32, 128>);

impl<Target> Default for Targets<Target> {
    fn default() -> Self {
        Self(SharedMap::default())
    }
}

impl<Target: Clone + Eq + Hash> Targets<Target> {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Target> {
        self.0.keys()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, target: &Target) {
        *self.0.get_or_default(target) += 1;
    }

    /// Returns whether any destination is left.
    pub(super) fn remove(&mut self, target: &Target) -> bool {
        self.0.update(target, |bindings| {
            *bindings -= 1;
            *bindings > 0
        });
        !self.is_empty()
    }
}
