//! Chooses the shard that owns a queue.

use ahash::RandomState;

/// Spreads names evenly over the shards.
///
/// `ahash` differs between versions and CPUs, so a placement must never be stored.
#[derive(Clone)]
pub struct Placement {
    shard_count: u16,
    hasher: RandomState,
}

impl Placement {
    /// # Panics
    /// If there are no shards.
    pub fn new(shard_count: u16) -> Self {
        assert!(shard_count > 0, "a placement needs a shard");
        // Fixed keys make one binary on one machine place alike in every run, so that load is repeatable.
        Self { shard_count, hasher: RandomState::with_seeds(1, 2, 3, 4) }
    }

    pub fn shard_of(&self, vhost: &[u8], name: &[u8]) -> u16 {
        (self.hasher.hash_one((vhost, name)) % u64::from(self.shard_count)) as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn similar_names_spread_evenly() {
        let placement = Placement::new(8);
        let mut counts = [0; 8];
        for n in 0..8000 {
            counts[usize::from(placement.shard_of(b"/", format!("queue-{n:04}").as_bytes()))] += 1;
        }
        assert!(counts.iter().all(|count| (850..1150).contains(count)), "{counts:?}");
    }
}
