//! The commands that change the catalog.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Binding, Catalog, Change, ClusterChange, ExchangeSpec, Limit, QueueSpec, Record, Vhost, vhost};
use crate::{
    model::{Error, ErrorKind, FeatureLevel, Name, QueueAddress},
    routing::ExchangeKind,
};

/// A cluster stores these by position: add new ones at the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Creates or replaces an object that only an operator manages, such as a user or a policy.
    Put(Record),
    /// Deletes such an object, and all that depends on it.
    Remove(Record),
    All(Vec<Command>),
    DeclareExchange(ExchangeSpec),
    DeleteExchange {
        vhost: Name,
        name: Name,
        if_unused: bool,
    },
    DeclareQueue(Arc<QueueSpec>),
    /// Only the queue's shard sends this, after it has marked the queue dead.
    DeleteQueue(QueueAddress),
    Bind {
        vhost: Name,
        binding: Arc<Binding>,
    },
    Unbind {
        vhost: Name,
        binding: Arc<Binding>,
    },
    Cluster(ClusterChange),
    /// Makes a durable classic queue a quorum queue.
    ConvertQueue {
        vhost: Name,
        name: Name,
    },
}

impl Command {
    /// Returns the lowest level at which every node can decode and apply the command. A cluster below that level
    /// refuses the command without proposing it.
    pub fn feature_level(&self) -> FeatureLevel {
        match self {
            Self::Put(record) | Self::Remove(record) => record.feature_level(),
            Self::All(commands) => commands.iter().map(Self::feature_level).max().unwrap_or(FeatureLevel::INITIAL),
            Self::ConvertQueue { .. } => FeatureLevel::SAFE_DEFAULTS,
            Self::DeclareQueue(spec) if spec.is_converted() => FeatureLevel::SAFE_DEFAULTS,
            Self::Cluster(ClusterChange::Group { .. } | ClusterChange::Rebalance(_)) => FeatureLevel::SAFE_DEFAULTS,
            Self::DeclareExchange(spec) => spec.feature_level(),
            Self::Bind { vhost, binding } if binding.is_from_event_exchange(vhost) => FeatureLevel::SAFE_DEFAULTS,
            Self::DeleteExchange { .. }
            | Self::DeclareQueue(_)
            | Self::DeleteQueue(_)
            | Self::Bind { .. }
            | Self::Unbind { .. }
            | Self::Cluster(_) => FeatureLevel::INITIAL,
        }
    }
}

impl Catalog {
    /// Applies all of a command or, if it is refused, none of it. Adds what must be stored to `changes`.
    pub fn apply(&mut self, command: &Command, changes: &mut Vec<Change>) -> Result<(), Error> {
        match command {
            Command::DeclareExchange(spec) => self.declare_exchange(spec, changes),
            Command::DeleteExchange { vhost, name, if_unused } => {
                self.delete_exchange(vhost, name, *if_unused, changes)
            }
            Command::DeclareQueue(spec) => self.declare_queue(spec, changes),
            Command::Put(record) => self.put(record, changes),
            Command::Remove(record) => self.remove(record, changes),
            Command::All(commands) => self.apply_all(commands, changes),
            Command::DeleteQueue(address) => self.delete_queue(*address, changes),
            Command::Bind { vhost, binding } => {
                self.check_event_binding(vhost, binding)?;
                self.vhost_mut(vhost)?.bind(binding, changes)
            }
            Command::Unbind { vhost, binding } => {
                let delay_queues = self.vhost_mut(vhost)?.unbind(binding, changes);
                self.forget_delay_queues(delay_queues);
                Ok(())
            }
            Command::Cluster(change) => self.change_cluster(change),
            Command::ConvertQueue { vhost, name } => self.convert_queue(vhost, name, changes),
        }
    }

    fn apply_all(&mut self, commands: &[Command], changes: &mut Vec<Change>) -> Result<(), Error> {
        let (mut changed, mut own_changes) = (self.clone(), Vec::new());
        for command in commands {
            changed.apply(command, &mut own_changes)?;
        }
        // No client has asked for its new queues, so their shards must be told of them.
        changed.rules_revision += 1;
        *self = changed;
        changes.append(&mut own_changes);
        Ok(())
    }

    fn declare_exchange(&mut self, spec: &ExchangeSpec, changes: &mut Vec<Change>) -> Result<(), Error> {
        if let Some(existing) = self.vhost(&spec.vhost)?.find_exchange(spec.name.as_short()) {
            return existing.spec.check_equivalent(spec);
        }
        spec.resource().check_new_name()?;
        spec.alternate()?;
        if spec.kind == ExchangeKind::Delayed {
            return self.add_delayed_exchange(spec, changes);
        }
        self.vhost_mut(&spec.vhost)?.add_exchange(spec.clone(), changes)
    }

    fn delete_exchange(
        &mut self,
        vhost: &Name,
        name: &Name,
        if_unused: bool,
        changes: &mut Vec<Change>,
    ) -> Result<(), Error> {
        let vhost = self.vhost_mut(vhost)?;
        if let Some(exchange) = vhost.find_exchange(name.as_short())
            && if_unused
            && !exchange.bindings.is_empty()
        {
            return Err(ErrorKind::PreconditionFailed.because(format_args!("{} in use", exchange.spec.resource())));
        }
        let delay_queues = vhost.remove_exchanges(vec![name.clone()], changes);
        self.forget_delay_queues(delay_queues);
        Ok(())
    }

    fn declare_queue(&mut self, spec: &Arc<QueueSpec>, changes: &mut Vec<Change>) -> Result<(), Error> {
        let vhost = self.vhost(&spec.vhost)?;
        let spec = vhost.with_default_type(spec.clone());
        if let Some(existing) = vhost.find_queue(spec.name.as_short()) {
            return self.check_redeclaration(&existing.spec, &spec);
        }
        // An import may name a queue `amq.gen-…`, so not every reserved name is refused here.
        if spec.has_name_of_delay_queue() && self.feature_level() >= FeatureLevel::SAFE_DEFAULTS {
            spec.resource().check_new_name()?;
        }
        self.check_queue_arguments(&spec)?;
        if let Some(max) = self.limit(Limit::VhostQueues, &spec.vhost).filter(|max| vhost.queue_count() as u64 >= *max)
            && !spec.is_reply_queue()
        {
            return Err(Limit::VhostQueues.reached(&spec.vhost, max));
        }
        for (argument, likely) in spec.likely_typos() {
            tracing::warn!(vhost = ?spec.vhost, queue = ?spec.name, argument, likely, "unknown queue argument has no effect");
        }
        self.queues_created += 1;
        self.add_queue(self.next_queue_id, &spec, changes)
    }

    pub(super) fn vhost_mut(&mut self, name: &Name) -> Result<&mut Vhost, Error> {
        self.vhosts.get_mut(name).ok_or_else(|| vhost::not_found(name))
    }

    pub(super) fn add_queue(&mut self, id: u64, spec: &Arc<QueueSpec>, changes: &mut Vec<Change>) -> Result<(), Error> {
        self.vhost(&spec.vhost)?;
        let address = match &mut self.cluster {
            None => spec.address(self.placement.shard_of(spec.vhost.as_bytes(), spec.name.as_bytes()), id),
            Some(cluster) => cluster.place(id, spec),
        };
        let level = self.feature_level();
        let queue = self.vhost_mut(&spec.vhost)?.add_queue(address, spec, level, changes);
        self.reserve_queue_ids(id + 1);
        self.queues.insert(address, queue);
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.get_or_default(owner).insert(address, ());
        }
        Ok(())
    }

    pub(super) fn delete_queue(&mut self, address: QueueAddress, changes: &mut Vec<Change>) -> Result<(), Error> {
        // The command may come from another node, which has a different address for the same queue.
        let address = self
            .cluster
            .as_ref()
            .and_then(|it| it.placement(address.id()))
            .map_or(address, |placement| placement.address);
        let delayed_exchange = self.delayed_exchange_of(address).map(|exchange| exchange.spec.clone());
        let Some(spec) = self.forget_queue(address) else { return Ok(()) };
        if let Some(exchange) = delayed_exchange {
            // The queue's last replica has been removed with its node, and the exchange goes on without those messages.
            return self.add_delay_queue(&exchange, changes);
        }
        let delay_queues = self.vhost_mut(&spec.vhost)?.remove_queue(&spec.name, changes);
        self.forget_delay_queues(delay_queues);
        Ok(())
    }

    pub(super) fn forget_queue(&mut self, address: QueueAddress) -> Option<Arc<QueueSpec>> {
        let spec = self.queues.remove(&address)?.spec;
        self.queues_deleted += 1;
        self.converted.remove(&address);
        if let Some(cluster) = &mut self.cluster {
            cluster.unplace(address);
        }
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.update(owner, |queues| {
                queues.remove(&address);
                !queues.is_empty()
            });
        }
        Some(spec)
    }
}
