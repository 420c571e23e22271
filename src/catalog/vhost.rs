//! One vhost's exchanges and queues, and the bindings between them.

use std::sync::Arc;

use super::{Binding, Exchange, ExchangeSpec, QueueEntry, Resource};
use crate::{
    amqp::{Exception, ReplyCode, ShortStr, Table, TableBuf},
    model::{Name, QueueAddress, SharedMap},
    routing::ExchangeKind,
};

/// Name, kind, and whether it is internal.
const STANDARD_EXCHANGES: [(&str, ExchangeKind, bool); 6] = [
    ("amq.direct", ExchangeKind::Direct, false),
    ("amq.fanout", ExchangeKind::Fanout, false),
    ("amq.topic", ExchangeKind::Topic, false),
    ("amq.headers", ExchangeKind::Headers, false),
    ("amq.match", ExchangeKind::Headers, false),
    ("amq.rabbitmq.trace", ExchangeKind::Topic, true),
];

#[derive(Clone)]
pub struct Vhost {
    name: Name,
    /// Without the default exchange, which is only a rule: the routing key names the queue.
    exchanges: SharedMap<Name, Arc<Exchange>, 0>,
    queues: SharedMap<Name, QueueEntry, 2>,
    bindings_by_queue: SharedMap<Name, SharedMap<Arc<Binding>, ()>>,
}

pub(super) fn not_found(vhost: &Name) -> Exception {
    ReplyCode::NotAllowed.because(format_args!("vhost {vhost} not found"))
}

impl Vhost {
    pub(super) fn new(name: Name) -> Self {
        let mut vhost = Self {
            name,
            exchanges: SharedMap::default(),
            queues: SharedMap::default(),
            bindings_by_queue: SharedMap::default(),
        };
        for (name, kind, internal) in STANDARD_EXCHANGES {
            vhost.add_exchange(ExchangeSpec {
                vhost: vhost.name.clone(),
                name: name.into(),
                kind,
                durable: true,
                auto_delete: false,
                internal,
                arguments: TableBuf::default(),
            });
        }
        vhost
    }

    pub fn find_exchange(&self, name: ShortStr<'_>) -> Option<&Exchange> {
        self.exchanges.get(name.as_bytes()).map(Arc::as_ref)
    }

    pub fn find_queue(&self, name: ShortStr<'_>) -> Option<&QueueEntry> {
        self.queues.get(name.as_bytes())
    }

    pub fn exchange(&self, name: ShortStr<'_>) -> Result<&Exchange, Exception> {
        self.find_exchange(name).ok_or_else(|| Resource::exchange(&self.name, name).not_found())
    }

    pub fn queue(&self, name: ShortStr<'_>) -> Result<&QueueEntry, Exception> {
        self.find_queue(name).ok_or_else(|| Resource::queue(&self.name, name).not_found())
    }

    /// Replaces the contents of `queues` with those that a client's publish reaches, each once.
    #[inline]
    pub fn route(
        &self,
        exchange: ShortStr<'_>,
        routing_key: ShortStr<'_>,
        headers: Table<'_>,
        queues: &mut Vec<QueueAddress>,
    ) -> Result<(), Exception> {
        queues.clear();
        if exchange.is_empty() {
            queues.extend(self.find_queue(routing_key).map(|queue| queue.address));
            return Ok(());
        }
        let exchange = self.exchange(exchange)?;
        if exchange.spec.internal {
            let resource = exchange.spec.resource();
            return Err(ReplyCode::AccessRefused.because(format_args!("cannot publish to internal {resource}")));
        }
        let mut groups = 0;
        exchange.router.route(routing_key, headers, &mut |targets| {
            groups += 1;
            targets.iter().for_each(|queue| queues.push(*queue));
        });
        if groups > 1 {
            queues.sort_unstable();
            queues.dedup();
        }
        Ok(())
    }

    pub(super) fn add_exchange(&mut self, spec: ExchangeSpec) {
        self.exchanges.insert(spec.name.clone(), Arc::new(Exchange::new(spec)));
    }

    pub(super) fn remove_exchange(&mut self, name: &Name) {
        for binding in self.exchanges.remove(name).iter().flat_map(|exchange| exchange.bindings.keys()) {
            self.unbind(binding);
        }
    }

    pub(super) fn add_queue(&mut self, queue: QueueEntry) {
        self.queues.insert(queue.spec.name.clone(), queue);
    }

    pub(super) fn remove_queue(&mut self, name: &Name) {
        for binding in self.bindings_by_queue.remove(name).iter().flat_map(SharedMap::keys) {
            self.unbind(binding);
        }
        self.queues.remove(name);
    }

    pub(super) fn bind(&mut self, binding: &Arc<Binding>) -> Result<(), Exception> {
        if self.exchange(binding.source.as_short())?.bindings.get(binding).is_some() {
            return Ok(());
        }
        let queue = self.queue(binding.queue.as_short())?.address;
        if let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut) {
            source.router.bind(&binding.routing_key, binding.arguments.as_table(), &queue)?;
            source.bindings.insert(binding.clone(), ());
            self.bindings_by_queue.get_or_default(&binding.queue).insert(binding.clone(), ());
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, binding: &Binding) {
        self.bindings_by_queue.update(&binding.queue, |bindings| {
            bindings.remove(binding);
            !bindings.is_empty()
        });
        if let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut)
            && source.bindings.remove(binding).is_some()
            && let Some(queue) = self.queues.get(&binding.queue)
        {
            source.router.unbind(&binding.routing_key, binding.arguments.as_table(), &queue.address);
        }
    }
}
