//! A snapshot of a cluster's catalog, transient objects included. It replaces the log entries that produced it.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{GroupState, Membership, QueuePlacement, Rebalance};
use crate::{
    catalog::{Catalog, QueueEntry, Record},
    model::{ConnectionId, Error, Name, ReplicaId, ShardId},
};

/// Fields are stored by position: never reorder or change one.
#[derive(Serialize, Deserialize)]
pub struct CatalogSnapshot {
    membership: Arc<Membership>,
    next_queue_id: u64,
    access_revision: u64,
    vhost_ids: Vec<(Name, u64)>,
    /// Each placement comes with the connection that owns the queue, if it is exclusive.
    placements: Vec<(QueuePlacement, Option<ConnectionId>)>,
    /// The records are sorted by key.
    records: Vec<Record>,
    /// The first release has no such field, so it is encoded apart.
    #[serde(skip)]
    pub groups: GroupsSnapshot,
}

/// Fields are stored by position: never reorder or change one.
#[derive(Default, Serialize, Deserialize)]
pub struct GroupsSnapshot {
    rebalance: Rebalance,
    /// The key is the queue's id.
    states: BTreeMap<u64, Arc<GroupState>>,
}

impl Catalog {
    pub fn snapshot(&self) -> CatalogSnapshot {
        let mut records: Vec<_> = self.records().chain(self.user_id_records()).collect();
        for vhost in self.vhosts() {
            let exchanges = vhost.exchanges().filter(|it| !it.spec.durable);
            records.extend(exchanges.map(|exchange| Record::Exchange(exchange.spec.clone())));
            records.extend(vhost.all_queues().map(|it| Record::Queue { id: it.address.id(), spec: it.spec.clone() }));
            records.extend(vhost.queues().filter(|queue| queue.is_paused()).map(QueueEntry::pause_record));
            let bindings = vhost.exchanges().flat_map(|exchange| exchange.bindings());
            records.extend(bindings.map(|it| Record::Binding { vhost: vhost.name.clone(), binding: it.clone() }));
        }
        let records: BTreeMap<_, _> = records.into_iter().map(|it| (it.key(), it)).collect();
        let owner_of = |placement: &QueuePlacement| self.queue(placement.address).and_then(|queue| queue.spec.owner);
        let placements = self.cluster.iter().flat_map(|cluster| cluster.placements());
        let states = self.cluster.iter().flat_map(|cluster| cluster.placements());
        let groups = GroupsSnapshot {
            rebalance: self.cluster.as_ref().map(|cluster| cluster.rebalance).unwrap_or_default(),
            states: states.filter_map(|placement| Some((placement.address.id(), placement.group.clone()?))).collect(),
        };
        CatalogSnapshot {
            groups,
            membership: self.cluster.as_ref().map(|cluster| cluster.membership.clone()).unwrap_or_default(),
            next_queue_id: self.next_queue_id,
            access_revision: self.access_revision,
            vhost_ids: self.vhosts().map(|vhost| (vhost.name.clone(), vhost.id)).collect(),
            placements: placements.map(|placement| (placement.clone(), owner_of(placement))).collect(),
            records: records.into_values().collect(),
        }
    }

    pub fn from_snapshot(
        snapshot: CatalogSnapshot,
        own: ReplicaId,
        incarnation: u64,
        shard_count: ShardId,
    ) -> Result<Self, Error> {
        let mut catalog = Self::of_node(own, incarnation, shard_count);
        let mut owners = BTreeMap::new();
        if let Some(cluster) = &mut catalog.cluster {
            cluster.membership = snapshot.membership;
            cluster.rebalance = snapshot.groups.rebalance;
            for (mut placement, owner) in snapshot.placements {
                placement.group = snapshot.groups.states.get(&placement.address.id()).cloned();
                owners.insert(placement.address.id(), owner);
                cluster.placements.insert(placement.address.id(), Arc::new(placement));
            }
        }
        for mut record in snapshot.records {
            if let Record::Queue { id, spec } = &mut record {
                Arc::make_mut(spec).owner = owners.get(id).copied().flatten();
            }
            catalog.restore(record)?;
        }
        for (name, id) in snapshot.vhost_ids {
            catalog.vhost_mut(&name)?.id = id;
        }
        catalog.reserve_queue_ids(snapshot.next_queue_id);
        catalog.access_revision = snapshot.access_revision;
        Ok(catalog)
    }

    /// Replaces this catalog with the snapshot, and keeps what this node's connections and shards need to follow the
    /// change.
    pub fn install(&mut self, snapshot: CatalogSnapshot) -> Result<(), Error> {
        let Some(cluster) = &mut self.cluster else { return Ok(()) };
        let mut changed_queues = cluster.take_changed_queues();
        let mut next = Self::from_snapshot(snapshot, cluster.own, cluster.incarnation, cluster.shard_count)?;
        next.keep_permits_of(self);
        next.keep_user_ids_of(self);
        next.keep_conversions_of(self);
        changed_queues.extend(self.queue_addresses().filter(|address| next.queue(*address).is_none()));
        if let Some(cluster) = &mut next.cluster {
            cluster.changed_queues.append(&mut changed_queues);
        }
        next.rules_revision = self.rules_revision + 1;
        next.queues_created = self.queues_created;
        next.queues_deleted = self.queues_deleted;
        *self = next;
        Ok(())
    }
}
