//! Picks one destination for a key, by rendezvous hashing: each scores the key, and the best score wins.
//!
//! Scores depend only on the key and the destination's name. So the choice is the same after a restart, and
//! a new or removed binding moves only its own share of the keys.

use std::{hash::Hash, sync::Arc};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Targets;
use crate::model::Name;

#[derive(Clone)]
pub struct Weighted<Target>(Arc<Vec<Candidate<Target>>>);

#[derive(Clone)]
struct Candidate<Target> {
    weight: u32,
    seed: u64,
    targets: Targets<Target>,
}

impl<Target> Default for Weighted<Target> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<Target: Clone + Eq + Hash> Weighted<Target> {
    pub(super) fn add(&mut self, name: &Name, weight: u32, target: &Target) {
        let candidates = Arc::make_mut(&mut self.0);
        let seed = xxh3_64(name.as_bytes());
        let index = candidates.binary_search_by_key(&(weight, seed), Candidate::key).unwrap_or_else(|index| {
            candidates.insert(index, Candidate { weight, seed, targets: Targets::default() });
            index
        });
        candidates[index].targets.add(target);
    }

    pub(super) fn remove(&mut self, name: &Name, weight: u32, target: &Target) {
        let candidates = Arc::make_mut(&mut self.0);
        let key = (weight, xxh3_64(name.as_bytes()));
        let Ok(index) = candidates.binary_search_by_key(&key, Candidate::key) else { return };
        let has_targets = candidates[index].targets.remove(target);
        if !has_targets {
            candidates.remove(index);
        }
    }

    pub(super) fn pick(&self, key: &[u8]) -> Option<&Targets<Target>> {
        let key = xxh3_64(key).to_le_bytes();
        let draw = |candidate: &Candidate<Target>| xxh3_64_with_seed(&key, candidate.seed);
        // Among equal weights the highest draw wins, so the logarithm is needed only once for each weight.
        let best_of_each_weight = self.0.chunk_by(|a, b| a.weight == b.weight).filter_map(|equals| {
            let best = equals.iter().max_by_key(|candidate| draw(candidate))?;
            let share = ((draw(best) >> 11) as f64 + 0.5) / (1u64 << 53) as f64;
            Some((f64::from(best.weight) / -share.ln(), best))
        });
        best_of_each_weight.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| &candidate.targets)
    }
}

impl<Target> Candidate<Target> {
    fn key(&self) -> (u32, u64) {
        (self.weight, self.seed)
    }
}
