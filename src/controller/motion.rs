//! What the catalog's log is made of.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    catalog::{Catalog, ClusterChange, Command},
    mail::decode_all,
    model::{ConnectionId, Error, NodeId},
};

/// Stored by position: add new ones at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum CatalogEntry {
    Join {
        node: NodeId,
        run: u64,
        replaced: u64,
        own_entry: String,
        seed: BootstrapSeed,
    },
    Batch(Batch),
    /// The leader's own.
    Chore(ClusterChange),
}

/// What a node's flags add to the catalog when it joins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BootstrapSeed {
    /// For a cluster that has no users.
    pub first: Vec<Command>,
    pub later: Vec<Command>,
}

/// A node has one batch under way at a time, and proposes it until it has seen it applied.
#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub(super) run: u64,
    pub(super) number: u64,
    /// Its author first.
    pub(super) reachable: Vec<NodeId>,
    /// Each with the owner of the queue that it declares, which a queue's own encoding leaves out.
    pub(super) commands: Vec<(Command, Option<ConnectionId>)>,
}

pub(super) fn with_owner(command: &Command) -> (Command, Option<ConnectionId>) {
    (command.clone(), if let Command::DeclareQueue(spec) = command { spec.owner } else { None })
}

impl CatalogEntry {
    /// Whether every node could decode and apply an entry that a peer proposes.
    pub(super) fn is_sound(entry: &[u8]) -> bool {
        let has_author = |motion: &Self| !matches!(motion, Self::Batch(batch) if batch.reachable.is_empty());
        decode_all(entry).is_ok_and(|motions| motions.iter().all(has_author))
    }

    /// Gives the result of each command, or none if the motion has no effect.
    pub(super) fn apply(&self, catalog: &mut Catalog) -> Vec<Result<(), Error>> {
        let (reachable, commands) = match self {
            Self::Join { node, run, replaced, own_entry, seed } if catalog.join(*node, *run, *replaced, own_entry) => {
                let others = catalog.cluster.iter().flat_map(|cluster| &cluster.membership.members);
                let seen = others.filter(|(_, member)| member.replica.is_some()).map(|(node, _)| *node);
                let commands = if catalog.has_users() { &seed.later } else { &seed.first };
                ([*node].into_iter().chain(seen).collect(), commands.iter().map(with_owner).collect())
            }
            Self::Batch(Batch { run, number, reachable, commands })
                if catalog.begin_batch(reachable[0], *run, *number) =>
            {
                (reachable.clone(), commands.clone())
            }
            Self::Chore(change) => return vec![catalog.apply(&Command::Cluster(change.clone()), &mut Vec::new())],
            _ => return Vec::new(),
        };
        catalog.cluster.iter_mut().for_each(|cluster| cluster.set_reachable(Vec::clone(&reachable)));
        let apply = |(mut command, owner)| {
            if let Command::DeclareQueue(spec) = &mut command {
                Arc::make_mut(spec).owner = owner;
            }
            catalog.apply(&command, &mut Vec::new())
        };
        Vec::into_iter(commands).map(apply).collect()
    }
}
