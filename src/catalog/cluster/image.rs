//! All of a cluster's catalog in one value, transient objects too. It takes the place of the commands that led to it.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Membership, QueuePlacement};
use crate::{
    catalog::{Catalog, Record},
    model::{ConnectionId, Error, Name, ReplicaId, ShardId},
};

/// Stored by position: never reorder or change a field.
#[derive(Serialize, Deserialize)]
pub struct CatalogSnapshot {
    roll: Arc<Membership>,
    next_queue_id: u64,
    access_revision: u64,
    vhost_ids: Vec<(Name, u64)>,
    /// Each with the connection that owns the queue, if one does.
    homes: Vec<(QueuePlacement, Option<ConnectionId>)>,
    /// In order of key.
    records: Vec<Record>,
}

impl Catalog {
    pub fn image(&self) -> CatalogSnapshot {
        let mut records: Vec<_> = self.records().chain(self.user_id_records()).collect();
        for vhost in self.vhosts() {
            let exchanges = vhost.exchanges().filter(|it| !it.spec.durable);
            records.extend(exchanges.map(|exchange| Record::Exchange(exchange.spec.clone())));
            records.extend(vhost.queues().map(|it| Record::Queue { id: it.address.id(), spec: it.spec.clone() }));
            let bindings = vhost.exchanges().flat_map(|exchange| exchange.bindings());
            records.extend(bindings.map(|it| Record::Binding { vhost: vhost.name.clone(), binding: it.clone() }));
        }
        let records: BTreeMap<_, _> = records.into_iter().map(|it| (it.key(), it)).collect();
        let owner_of = |home: &QueuePlacement| self.queue(home.address).and_then(|queue| queue.spec.owner);
        let homes = self.cluster.iter().flat_map(|cluster| cluster.homes());
        CatalogSnapshot {
            roll: self.cluster.as_ref().map(|cluster| cluster.roll.clone()).unwrap_or_default(),
            next_queue_id: self.next_queue_id,
            access_revision: self.access_revision,
            vhost_ids: self.vhosts().map(|vhost| (vhost.name.clone(), vhost.id)).collect(),
            homes: homes.map(|home| (home.clone(), owner_of(home))).collect(),
            records: records.into_values().collect(),
        }
    }

    pub fn from_image(image: CatalogSnapshot, own: ReplicaId, run: u64, shard_count: ShardId) -> Result<Self, Error> {
        let (mut catalog, mut owners) = (Self::of_node(own, run, shard_count), BTreeMap::new());
        if let Some(cluster) = &mut catalog.cluster {
            cluster.roll = image.roll;
            for (home, owner) in image.homes {
                owners.insert(home.address.id(), owner);
                cluster.homes.insert(home.address.id(), Arc::new(home));
            }
        }
        for mut record in image.records {
            if let Record::Queue { id, spec } = &mut record {
                Arc::make_mut(spec).owner = owners.get(id).copied().flatten();
            }
            catalog.restore(record)?;
        }
        for (name, id) in image.vhost_ids {
            catalog.vhost_mut(&name)?.id = id;
        }
        catalog.reserve_queue_ids(image.next_queue_id);
        catalog.access_revision = image.access_revision;
        Ok(catalog)
    }

    /// Becomes what the image says, in a way that this node's connections and shards can follow.
    pub fn install(&mut self, image: CatalogSnapshot) -> Result<(), Error> {
        let Some(cluster) = &mut self.cluster else { return Ok(()) };
        let mut news = cluster.take_news();
        let mut next = Self::from_image(image, cluster.own, cluster.run, cluster.shard_count)?;
        next.keep_seats_of(self);
        next.keep_user_ids_of(self);
        news.extend(self.queue_addresses().filter(|address| next.queue(*address).is_none()));
        next.cluster.iter_mut().for_each(|cluster| cluster.news.append(&mut news));
        next.rules_revision = self.rules_revision + 1;
        (next.queues_created, next.queues_deleted) = (self.queues_created, self.queues_deleted);
        *self = next;
        Ok(())
    }
}
