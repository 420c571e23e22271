//! The changes that the catalog takes.

use std::sync::Arc;

use super::{
    Binding, Catalog, Change, ExchangeSpec, Permission, QueueEntry, QueueSpec, Record, TopicPermission, User, Vhost,
    VhostSpec, vhost,
};
use crate::{
    amqp::{Exception, ReplyCode},
    model::{Name, QueueAddress},
};

#[derive(Debug, Clone)]
pub enum Command {
    PutVhost(VhostSpec),
    PutUser(Arc<User>),
    PutPermission(Permission),
    PutTopicPermission(TopicPermission),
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
}

impl Catalog {
    /// Applies all of a command or, if it is refused, none of it. Adds what must be stored to `changes`.
    pub fn apply(&mut self, command: &Command, changes: &mut Vec<Change>) -> Result<(), Exception> {
        match command {
            Command::DeclareExchange(spec) => self.vhost_mut(&spec.vhost)?.declare_exchange(spec, changes),
            Command::DeleteExchange { vhost, name, if_unused } => {
                self.vhost_mut(vhost)?.delete_exchange(name, *if_unused, changes)
            }
            Command::DeclareQueue(spec) => self.declare_queue(spec, changes),
            Command::PutVhost(spec) => self.put(Record::Vhost(spec.clone()), changes),
            Command::PutUser(user) => self.put(Record::User(user.clone()), changes),
            Command::PutPermission(permission) => self.put(Record::Permission(permission.clone()), changes),
            Command::PutTopicPermission(permission) => self.put(Record::TopicPermission(permission.clone()), changes),
            Command::DeleteQueue(address) => self.delete_queue(*address, changes),
            Command::Bind { vhost, binding } => self.vhost_mut(vhost)?.bind(binding, changes),
            Command::Unbind { vhost, binding } => self.vhost_mut(vhost).map(|vhost| vhost.unbind(binding, changes)),
        }
    }

    fn put(&mut self, record: Record, changes: &mut Vec<Change>) -> Result<(), Exception> {
        self.restore(record.clone())?;
        changes.push(Change::Save(record));
        Ok(())
    }

    fn declare_queue(&mut self, spec: &Arc<QueueSpec>, changes: &mut Vec<Change>) -> Result<(), Exception> {
        let vhost = self.vhost(&spec.vhost)?;
        let spec = vhost.with_default_type(spec.clone());
        if let Some(existing) = vhost.find_queue(spec.name.as_short()) {
            return existing.spec.check_equivalent(&spec);
        }
        spec.check_arguments()?;
        for (argument, likely) in spec.likely_typos() {
            tracing::warn!(vhost = ?spec.vhost, queue = ?spec.name, argument, likely, "unknown queue argument has no effect");
        }
        self.add_queue(self.next_queue_id, &spec, changes)
    }

    pub(super) fn vhost_mut(&mut self, name: &Name) -> Result<&mut Vhost, Exception> {
        self.vhosts.get_mut(name).ok_or_else(|| vhost::not_found(name))
    }

    pub(super) fn add_queue(
        &mut self,
        id: u64,
        spec: &Arc<QueueSpec>,
        changes: &mut Vec<Change>,
    ) -> Result<(), Exception> {
        let shard = self.placement.shard_of(spec.vhost.as_bytes(), spec.name.as_bytes());
        let mut address = QueueAddress::new(shard, id, spec.durable && spec.owner.is_none());
        if address.is_durable() && spec.is_quorum() {
            address = address.storing_all();
        }
        self.vhost_mut(&spec.vhost)?.add_queue(QueueEntry { address, spec: spec.clone() }, changes);
        self.reserve_queue_ids(id + 1);
        self.queues.insert(address, spec.clone());
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.get_or_default(owner).insert(address, ());
        }
        Ok(())
    }

    fn delete_queue(&mut self, address: QueueAddress, changes: &mut Vec<Change>) -> Result<(), Exception> {
        let Some(spec) = self.queues.remove(&address) else { return Ok(()) };
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.update(owner, |queues| {
                queues.remove(&address);
                !queues.is_empty()
            });
        }
        self.vhost_mut(&spec.vhost).map(|vhost| vhost.remove_queue(&spec.name, changes))
    }
}

impl Vhost {
    fn declare_exchange(&mut self, spec: &ExchangeSpec, changes: &mut Vec<Change>) -> Result<(), Exception> {
        if let Some(existing) = self.find_exchange(spec.name.as_short()) {
            return existing.spec.check_equivalent(spec);
        }
        spec.resource().check_new_name()?;
        spec.alternate()?;
        self.add_exchange(spec.clone(), changes)
    }

    fn delete_exchange(&mut self, name: &Name, if_unused: bool, changes: &mut Vec<Change>) -> Result<(), Exception> {
        if let Some(exchange) = self.find_exchange(name.as_short())
            && if_unused
            && !exchange.bindings.is_empty()
        {
            return Err(ReplyCode::PreconditionFailed.because(format_args!("{} in use", exchange.spec.resource())));
        }
        self.remove_exchanges(vec![name.clone()], changes);
        Ok(())
    }
}
