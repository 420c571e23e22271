//! Measures the message bytes in a shard's queues, for each vhost that has `max-message-bytes`.
//!
//! The queues are measured now and then, and only after the shard has worked. So no message pays for it, and an idle
//! shard sleeps.

use std::{mem, time::Duration};

use super::queues::Queues;
use crate::{
    catalog::{Catalog, Limit, Permit},
    model::{IdMap, Name, ShardId, Timestamp},
};

const PERIOD_MIN: Duration = Duration::from_millis(10);
/// The period is this long for each queue and page that was looked at, so that measuring stays a small part of it.
const PERIOD_PER_STEP: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(super) struct HeldBytes {
    /// The key is the vhost's id, and the permit counts the bytes of the last measurement.
    vhosts: IdMap<u64, (Name, Permit)>,
    access_revision: Option<u64>,
    next_at: Timestamp,
    /// The shard has worked since the last measurement.
    is_stale: bool,
}

impl HeldBytes {
    /// Call it after the shard has worked.
    #[inline]
    pub(super) fn update(&mut self, queues: &Queues, catalog: &Catalog, shard: ShardId, now: Timestamp) {
        if self.access_revision != Some(catalog.access_revision) {
            self.follow_limits(catalog);
        }
        self.is_stale = !self.vhosts.is_empty();
        if self.is_stale && now >= self.next_at {
            self.measure(queues, catalog, shard, now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.is_stale.then_some(self.next_at)
    }

    #[cold]
    fn follow_limits(&mut self, catalog: &Catalog) {
        self.access_revision = Some(catalog.access_revision);
        let mut earlier = mem::take(&mut self.vhosts);
        for vhost in catalog.vhosts().filter(|vhost| catalog.limit(Limit::VhostMessageBytes, &vhost.name).is_some()) {
            let new = || (vhost.name.clone(), catalog.empty_permit(Limit::VhostMessageBytes, &vhost.name));
            self.vhosts.insert(vhost.id, earlier.remove(&vhost.id).unwrap_or_else(new));
        }
    }

    fn measure(&mut self, queues: &Queues, catalog: &Catalog, shard: ShardId, now: Timestamp) {
        let mut steps = 0;
        for (name, permit) in self.vhosts.values_mut() {
            let mut bytes = 0;
            for entry in catalog.vhost(name).into_iter().flat_map(|vhost| vhost.all_queues()) {
                steps += 1;
                if entry.address.shard() == shard
                    && let Some(queue) = queues.counted(entry.address)
                {
                    let (body_size, pages) = queue.messages().held_bytes();
                    bytes += body_size;
                    steps += pages;
                }
            }
            permit.resize(bytes);
        }
        self.is_stale = false;
        self.next_at = now + PERIOD_MIN.max(PERIOD_PER_STEP.saturating_mul(steps.try_into().unwrap_or(u32::MAX)));
    }
}
