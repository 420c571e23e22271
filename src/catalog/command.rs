//! The changes that the catalog takes.

use std::sync::Arc;

use super::{Binding, Catalog, ExchangeSpec, QueueEntry, QueueSpec, Vhost, vhost};
use crate::{
    amqp::{Exception, ReplyCode},
    model::{Name, QueueAddress},
};

#[derive(Debug, Clone)]
pub enum Command {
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
    /// Applies all of a command or, if it is refused, none of it.
    pub fn apply(&mut self, command: &Command) -> Result<(), Exception> {
        match command {
            Command::DeclareExchange(spec) => self.declare_exchange(spec),
            Command::DeleteExchange { vhost, name, if_unused } => self.delete_exchange(vhost, name, *if_unused),
            Command::DeclareQueue(spec) => self.declare_queue(spec),
            Command::DeleteQueue(address) => self.delete_queue(*address),
            Command::Bind { vhost, binding } => self.vhost_mut(vhost)?.bind(binding),
            Command::Unbind { vhost, binding } => self.vhost_mut(vhost).map(|vhost| vhost.unbind(binding)),
        }
    }

    fn vhost_mut(&mut self, name: &Name) -> Result<&mut Vhost, Exception> {
        self.vhosts.get_mut(name).ok_or_else(|| vhost::not_found(name))
    }

    fn declare_exchange(&mut self, spec: &ExchangeSpec) -> Result<(), Exception> {
        let vhost = self.vhost_mut(&spec.vhost)?;
        if let Some(existing) = vhost.find_exchange(spec.name.as_short()) {
            return existing.spec.check_equivalent(spec);
        }
        spec.resource().check_new_name()?;
        vhost.add_exchange(spec.clone());
        Ok(())
    }

    fn delete_exchange(&mut self, vhost: &Name, name: &Name, if_unused: bool) -> Result<(), Exception> {
        let vhost = self.vhost_mut(vhost)?;
        if let Some(exchange) = vhost.find_exchange(name.as_short())
            && if_unused
            && !exchange.bindings.is_empty()
        {
            return Err(ReplyCode::PreconditionFailed.because(format_args!("{} in use", exchange.spec.resource())));
        }
        vhost.remove_exchange(name);
        Ok(())
    }

    fn declare_queue(&mut self, spec: &Arc<QueueSpec>) -> Result<(), Exception> {
        let shard = self.placement.shard_of(spec.vhost.as_bytes(), spec.name.as_bytes());
        let address = QueueAddress::new(shard, self.next_queue_id, spec.durable && spec.owner.is_none());
        let vhost = self.vhost_mut(&spec.vhost)?;
        if let Some(existing) = vhost.find_queue(spec.name.as_short()) {
            return existing.spec.check_equivalent(spec);
        }
        vhost.add_queue(QueueEntry { address, spec: spec.clone() });
        self.next_queue_id += 1;
        self.queues.insert(address, spec.clone());
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.get_or_default(owner).insert(address, ());
        }
        Ok(())
    }

    fn delete_queue(&mut self, address: QueueAddress) -> Result<(), Exception> {
        let Some(spec) = self.queues.remove(&address) else { return Ok(()) };
        if let Some(owner) = &spec.owner {
            self.exclusive_queues.update(owner, |queues| {
                queues.remove(&address);
                !queues.is_empty()
            });
        }
        self.vhost_mut(&spec.vhost).map(|vhost| vhost.remove_queue(&spec.name))
    }
}
