//! The entries of the catalog's Raft log.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    catalog::{Catalog, ClusterChange, Command},
    mail::decode_all,
    model::{ConnectionId, Error, FeatureLevel, NodeId},
};

/// Variants are stored by position: add new ones at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum CatalogEntry {
    Join {
        node: NodeId,
        incarnation: u64,
        replaced: u64,
        own_address: String,
        seed: BootstrapSeed,
    },
    Batch(Batch),
    /// The leader proposes these itself, to reconcile the membership.
    Reconcile(ClusterChange),
    /// New queues avoid the `unhealthy` nodes. This needs the feature level `SAFE_DEFAULTS`.
    BatchDuringAlarm {
        batch: Batch,
        unhealthy: Vec<NodeId>,
    },
}

/// What a node's flags add to the catalog when it joins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BootstrapSeed {
    /// These apply if the cluster has no users yet. Otherwise `later` applies.
    pub first: Vec<Command>,
    pub later: Vec<Command>,
}

/// A node has one batch in flight at a time, and proposes it again until it has seen it applied.
#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub(super) incarnation: u64,
    pub(super) number: u64,
    /// The proposer can reach these nodes. It is first in the list.
    pub(super) reachable: Vec<NodeId>,
    /// Each command comes with the owner of the queue that it declares, because a queue's encoding leaves the owner
    /// out.
    pub(super) commands: Vec<(Command, Option<ConnectionId>)>,
}

/// It is given a command's index in its entry, the command, and the catalog before and after it.
pub(super) type Observer<'a> = &'a mut dyn FnMut(usize, &Command, &Catalog, &Catalog);

pub(super) fn with_owner(command: &Command) -> (Command, Option<ConnectionId>) {
    (command.clone(), if let Command::DeclareQueue(spec) = command { spec.owner } else { None })
}

impl CatalogEntry {
    /// Whether every node could decode and apply an entry that a peer proposes.
    pub(super) fn is_valid(entry: &[u8]) -> bool {
        let has_proposer = |entry: &Self| !matches!(entry, Self::Batch(batch) | Self::BatchDuringAlarm { batch, .. } if batch.reachable.is_empty());
        decode_all(entry).is_ok_and(|entries| entries.iter().all(has_proposer))
    }

    /// Returns the number of the batch, if the entry is one that this incarnation has proposed.
    pub(super) fn batch_of(&self, incarnation: u64) -> Option<u64> {
        let (Self::Batch(batch) | Self::BatchDuringAlarm { batch, .. }) = self else { return None };
        (batch.incarnation == incarnation).then_some(batch.number)
    }

    /// Returns the result of each command, or no results if the entry is stale or a duplicate.
    pub(super) fn apply(&self, catalog: &mut Catalog) -> Vec<Result<(), Error>> {
        self.apply_observed(catalog, None)
    }

    /// `observer` sees each command that succeeds.
    pub(super) fn apply_observed(
        &self,
        catalog: &mut Catalog,
        mut observer: Option<Observer<'_>>,
    ) -> Vec<Result<(), Error>> {
        let (reachable, commands) = match self {
            Self::Join { node, incarnation, replaced, own_address, seed } => {
                if !catalog.join(*node, *incarnation, *replaced, own_address) {
                    return Vec::new();
                }
                let others = catalog.cluster.iter().flat_map(|cluster| &cluster.membership.members);
                let seen = others.filter(|(_, member)| member.replica.is_some()).map(|(node, _)| *node);
                let commands = if catalog.has_users() { &seed.later } else { &seed.first };
                ([*node].into_iter().chain(seen).collect(), commands.iter().map(with_owner).collect())
            }
            Self::Batch(batch) | Self::BatchDuringAlarm { batch, .. } => {
                let Batch { incarnation, number, reachable, commands } = batch;
                if !catalog.begin_batch(reachable[0], *incarnation, *number) {
                    return Vec::new();
                }
                (reachable.clone(), commands.clone())
            }
            Self::Reconcile(change) => return vec![catalog.apply(&Command::Cluster(change.clone()), &mut Vec::new())],
        };
        if let Some(cluster) = &mut catalog.cluster {
            cluster.set_reachable(reachable);
            cluster.set_unhealthy(if let Self::BatchDuringAlarm { unhealthy, .. } = self { unhealthy } else { &[] });
        }
        let apply = |(index, (mut command, owner))| {
            if let Command::DeclareQueue(spec) = &mut command {
                Arc::make_mut(spec).owner = owner;
            }
            // The first release makes no such check, and all nodes must decide alike. A node's flags may do as they like.
            if catalog.feature_level() >= FeatureLevel::SAFE_DEFAULTS && !matches!(self, Self::Join { .. }) {
                catalog.check_keeps_administrator(&command)?;
            }
            let observed = observer.as_mut().map(|observer| (observer, catalog.clone()));
            catalog.apply(&command, &mut Vec::new())?;
            if let Some((observer, before)) = observed {
                observer(index, &command, &before, catalog);
            }
            Ok(())
        };
        Vec::into_iter(commands).enumerate().map(apply).collect()
    }
}
