//! One vhost's exchanges and queues, and the bindings between them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Binding, Change, Destination, Exchange, ExchangeSpec, Grants, Policy, QueueEntry, QueueSpec, Reach, Record,
    Resource, TRACE_EXCHANGE, exchange::Target, policy::Policies,
};
use crate::{
    amqp::{ShortStr, TableBuf, Value},
    model::{Error, ErrorKind, FeatureLevel, Name, QueueAddress, SharedMap},
    routing::ExchangeKind,
};

/// Each entry has the name, the kind, and whether the exchange is internal.
const STANDARD_EXCHANGES: [(&str, ExchangeKind, bool); 6] = [
    ("amq.direct", ExchangeKind::Direct, false),
    ("amq.fanout", ExchangeKind::Fanout, false),
    ("amq.topic", ExchangeKind::Topic, false),
    ("amq.headers", ExchangeKind::Headers, false),
    ("amq.match", ExchangeKind::Headers, false),
    (TRACE_EXCHANGE, ExchangeKind::Topic, true),
];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VhostSpec {
    pub name: Name,
    pub defaults_to_quorum: bool,
}

/// What an operator has written about a vhost.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct VhostNotes {
    pub description: String,
    pub tags: Vec<String>,
}

#[derive(Clone)]
pub struct Vhost {
    pub name: Name,
    /// The id distinguishes this vhost from an earlier one of the same name. It is not stored.
    pub id: u64,
    pub defaults_to_quorum: bool,
    /// A protected vhost cannot be deleted.
    pub is_protected: bool,
    /// Its publishes and deliveries are copied to its trace exchange.
    pub is_traced: bool,
    pub notes: Arc<VhostNotes>,
    pub(super) policies: Policies,
    last_exchange_id: u64,
    /// The key is the user's name.
    pub(super) grants: SharedMap<Name, Arc<Grants>>,
    /// The default exchange is not here, because it is only a rule: the routing key names the queue.
    exchanges: SharedMap<Name, Arc<Exchange>, 0>,
    queues: SharedMap<Name, QueueEntry, 2>,
    bindings_to: SharedMap<Destination, SharedMap<Arc<Binding>, ()>>,
}

pub(super) fn not_found(vhost: &Name) -> Error {
    ErrorKind::NotAllowed.because(format_args!("vhost {vhost} not found"))
}

impl Vhost {
    pub(super) fn new(name: Name, id: u64) -> Self {
        let mut vhost = Self {
            name,
            id,
            notes: Arc::default(),
            policies: Policies::default(),
            last_exchange_id: 0,
            defaults_to_quorum: false,
            is_protected: false,
            is_traced: false,
            grants: SharedMap::default(),
            exchanges: SharedMap::default(),
            queues: SharedMap::default(),
            bindings_to: SharedMap::default(),
        };
        for (name, kind, internal) in STANDARD_EXCHANGES {
            let spec = vhost.standard_exchange(name, kind, internal);
            vhost.add_exchange(spec, &mut Vec::new()).expect("it has no arguments");
        }
        let events = vhost.standard_exchange(super::EVENT_EXCHANGE, ExchangeKind::Topic, true);
        if events.resource().is_event_exchange() {
            vhost.add_exchange(events, &mut Vec::new()).expect("it has no arguments");
        }
        vhost
    }

    pub fn standard_exchange(&self, name: &str, kind: ExchangeKind, internal: bool) -> ExchangeSpec {
        let (vhost, arguments) = (self.name.clone(), TableBuf::default());
        ExchangeSpec { vhost, name: name.into(), kind, durable: true, auto_delete: false, internal, arguments }
    }

    pub fn spec(&self) -> VhostSpec {
        VhostSpec { name: self.name.clone(), defaults_to_quorum: self.defaults_to_quorum }
    }

    pub fn grants(&self) -> impl Iterator<Item = &Arc<Grants>> {
        self.grants.values()
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.iter()
    }

    pub fn policies_with_reach(&self) -> impl Iterator<Item = (&Arc<Policy>, Reach)> {
        self.policies.with_reach()
    }

    pub fn check_not_protected(&self) -> Result<(), Error> {
        if self.is_protected {
            let refusal = format_args!("vhost '{}' is protected from deletion; lift the protection first", self.name);
            return Err(ErrorKind::PreconditionFailed.because(refusal));
        }
        Ok(())
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Arc<Exchange>> {
        self.exchanges.values()
    }

    pub fn queues(&self) -> impl Iterator<Item = &QueueEntry> {
        self.queues.values()
    }

    /// Lists the hidden queues of the delayed exchanges, which [`queues`](Self::queues) leaves out.
    pub fn delay_queues(&self) -> impl Iterator<Item = &QueueEntry> {
        self.exchanges().filter_map(|exchange| exchange.delay_queue.as_ref())
    }

    pub fn all_queues(&self) -> impl Iterator<Item = &QueueEntry> {
        self.queues().chain(self.delay_queues())
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn bindings_to(&self, destination: &Destination) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        self.bindings_to.get(destination).into_iter().flat_map(SharedMap::keys)
    }

    /// Returns the user's permissions, or an error if the user may not open this vhost.
    pub fn grants_of(&self, user: &Name) -> Result<&Arc<Grants>, Error> {
        self.grants.get(user).filter(|grants| grants.allows_access()).ok_or_else(|| {
            ErrorKind::NotAllowed.because(format_args!("access to vhost '{}' refused for user '{user}'", self.name))
        })
    }

    /// Applies this vhost's default type to a queue that names none, if the queue can be of that type.
    pub fn with_default_type(&self, mut spec: Arc<QueueSpec>) -> Arc<QueueSpec> {
        let can_be_quorum = spec.durable && !spec.auto_delete && spec.owner.is_none() && !spec.resource().is_reserved();
        if self.defaults_to_quorum && can_be_quorum && spec.arguments.as_table().get("x-queue-type").is_none() {
            let arguments = spec.arguments.clone().with("x-queue-type", Value::text("quorum"));
            Arc::make_mut(&mut spec).arguments = arguments.as_table().sorted();
        }
        spec
    }

    pub fn find_exchange(&self, name: ShortStr<'_>) -> Option<&Exchange> {
        self.exchanges.get(name.as_bytes()).map(Arc::as_ref)
    }

    /// The default exchange counts too.
    pub fn has_exchange(&self, name: &Name) -> bool {
        name.as_bytes().is_empty() || self.find_exchange(name.as_short()).is_some()
    }

    #[inline]
    pub fn find_queue(&self, name: ShortStr<'_>) -> Option<&QueueEntry> {
        self.queues.get(name.as_bytes())
    }

    pub fn exchange(&self, name: ShortStr<'_>) -> Result<&Exchange, Error> {
        self.find_exchange(name).ok_or_else(|| Resource::exchange(&self.name, name).not_found())
    }

    pub fn queue(&self, name: ShortStr<'_>) -> Result<&QueueEntry, Error> {
        self.find_queue(name).ok_or_else(|| Resource::queue(&self.name, name).not_found())
    }

    /// Looks up the exchange for a publish, and refuses an internal one. `None` means the default exchange.
    #[inline(always)]
    pub fn exchange_to_publish_to(&self, name: ShortStr<'_>) -> Result<Option<&Exchange>, Error> {
        if name.is_empty() {
            return Ok(None);
        }
        match self.exchange(name)? {
            Exchange { spec, .. } if spec.internal => {
                Err(ErrorKind::AccessRefused.because(format_args!("cannot publish to internal {}", spec.resource())))
            }
            exchange => Ok(Some(exchange)),
        }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        let exchanges = self.exchanges.values().flat_map(|exchange| exchange_records(exchange));
        let bindings = self.exchanges.values().flat_map(|exchange| exchange.bindings.keys());
        let notes = Record::VhostNotes { vhost: self.name.clone(), notes: self.notes.clone() };
        exchanges
            .chain([Record::Vhost(self.spec()), notes])
            .chain(self.is_protected.then(|| Record::VhostProtection(self.name.clone())))
            .chain(self.is_traced.then(|| Record::VhostTracing(self.name.clone())))
            .chain(self.policies_with_reach().map(|(policy, reach)| policy.clone().record(reach)))
            .chain(self.grants.values().flat_map(|grants| grants.records()))
            .chain(self.queues.values().filter_map(queue_record))
            .chain(self.queues.values().filter_map(stored_pause))
            .chain(bindings.filter_map(|it| self.binding_record(it)))
    }

    pub(super) fn add_exchange(&mut self, spec: ExchangeSpec, changes: &mut Vec<Change>) -> Result<(), Error> {
        let mut exchange = Exchange::new(spec, self.last_exchange_id + 1)?;
        self.last_exchange_id += 1;
        exchange.set_policy(self.policies.for_exchange(&exchange.spec.name));
        changes.extend(exchange_records(&exchange).map(Change::Save));
        self.exchanges.insert(exchange.spec.name.clone(), Arc::new(exchange));
        Ok(())
    }

    /// Auto-delete exchanges that lose their last binding go too, however long the chain. Returns the delay queues of
    /// all that have gone, which the catalog must forget.
    #[must_use]
    pub(super) fn remove_exchanges(&mut self, mut names: Vec<Name>, changes: &mut Vec<Change>) -> Vec<QueueAddress> {
        let mut delay_queues = Vec::new();
        while let Some(name) = names.pop() {
            let Some(exchange) = self.exchanges.get(&name).cloned() else { continue };
            for binding in exchange.bindings.keys() {
                self.detach(binding, changes);
            }
            names.extend(self.detach_all_to(&Destination::Exchange(name.clone()), changes));
            self.exchanges.remove(&name);
            changes.extend(exchange_records(&exchange).map(Change::Erase));
            if let Some(queue) = &exchange.delay_queue {
                delay_queues.push(queue.address);
            }
        }
        delay_queues
    }

    pub(super) fn add_queue(
        &mut self,
        address: QueueAddress,
        spec: &Arc<QueueSpec>,
        level: FeatureLevel,
        changes: &mut Vec<Change>,
    ) -> QueueEntry {
        let is_hidden = spec.is_reply_queue() || spec.delayed_exchange().is_some();
        let policies = if is_hidden { &Policies::default() } else { &self.policies };
        // A converted queue takes the place of its earlier self.
        let is_paused = self.queues.get(&spec.name).is_some_and(QueueEntry::is_paused);
        let queue =
            QueueEntry { address, spec: spec.clone(), rules: policies.rules_for(&spec.as_of(level), is_paused) };
        changes.extend(queue_record(&queue).map(Change::Save));
        match spec.delayed_exchange().and_then(|name| self.exchanges.get_mut(name.as_bytes())) {
            Some(exchange) => Arc::make_mut(exchange).delay_queue = Some(queue.clone()),
            None => self.queues.insert(spec.name.clone(), queue.clone()),
        }
        queue
    }

    /// Gives an existing queue a new address and definition. It keeps its bindings.
    pub(super) fn replace_queue(
        &mut self,
        address: QueueAddress,
        spec: &Arc<QueueSpec>,
        level: FeatureLevel,
        changes: &mut Vec<Change>,
    ) -> QueueEntry {
        let destination = Destination::Queue(spec.name.clone());
        let bindings: Vec<_> = self.bindings_to(&destination).cloned().collect();
        // Several bindings may share one entry in a router, which keeps the earlier address until all have gone.
        for binding in &bindings {
            self.detach(binding, &mut Vec::new());
        }
        let queue = self.add_queue(address, spec, level, changes);
        for binding in &bindings {
            self.bind(binding, &mut Vec::new()).expect("the binding was accepted before");
        }
        queue
    }

    /// Returns the queue as it is then.
    pub(super) fn set_paused(&mut self, name: &Name, is_paused: bool) -> Result<QueueEntry, Error> {
        let mut queue = self.queue(name.as_short())?.clone();
        Arc::make_mut(&mut queue.rules).settings.is_paused = is_paused;
        self.queues.insert(name.clone(), queue.clone());
        Ok(queue)
    }

    /// Recomputes the policies of each exchange and queue that `is_concerned` selects by its name and current policies.
    /// Returns those queues.
    pub(super) fn apply_policies(
        &mut self,
        level: FeatureLevel,
        is_concerned: impl Fn(&Name, &[Option<Arc<Policy>>; 2]) -> bool,
    ) -> Vec<QueueEntry> {
        let exchanges = self.exchanges.clone();
        for (name, _) in exchanges.iter().filter(|(name, it)| is_concerned(name, &[it.policy.clone(), None])) {
            if let Some(exchange) = self.exchanges.get_mut(name) {
                Arc::make_mut(exchange).set_policy(self.policies.for_exchange(name));
            }
        }
        self.update_rules(level, |queue| is_concerned(&queue.spec.name, &queue.rules.policies))
    }

    /// Recomputes the rules of the selected queues, and returns those queues.
    pub(super) fn update_rules(
        &mut self,
        level: FeatureLevel,
        is_concerned: impl Fn(&QueueEntry) -> bool,
    ) -> Vec<QueueEntry> {
        let concerned = self.queues().filter(|it| !it.spec.is_reply_queue() && is_concerned(it));
        let updated = |it: &QueueEntry| QueueEntry {
            rules: self.policies.rules_for(&it.spec.as_of(level), it.is_paused()),
            ..it.clone()
        };
        let changed: Vec<_> = concerned.map(updated).collect();
        for queue in &changed {
            self.queues.insert(queue.spec.name.clone(), queue.clone());
        }
        changed
    }

    /// Returns the same as [`remove_exchanges`](Self::remove_exchanges).
    #[must_use]
    pub(super) fn remove_queue(&mut self, name: &Name, changes: &mut Vec<Change>) -> Vec<QueueAddress> {
        let unused = self.detach_all_to(&Destination::Queue(name.clone()), changes);
        let delay_queues = self.remove_exchanges(unused, changes);
        if let Some(queue) = self.queues.remove(name) {
            changes.extend(queue_record(&queue).into_iter().chain(stored_pause(&queue)).map(Change::Erase));
        }
        delay_queues
    }

    pub(super) fn bind(&mut self, binding: &Arc<Binding>, changes: &mut Vec<Change>) -> Result<(), Error> {
        if self.exchange(binding.source.as_short())?.bindings.get(binding).is_some() {
            return Ok(());
        }
        let target = self.target(&binding.destination)?;
        if let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut) {
            source.check_destination(&binding.destination)?;
            source.router.bind(
                &binding.routing_key,
                binding.arguments.as_table(),
                binding.destination.name(),
                &target,
            )?;
            source.bindings.insert(binding.clone(), ());
            self.bindings_to.get_or_default(&binding.destination).insert(binding.clone(), ());
            changes.extend(self.binding_record(binding).map(Change::Save));
        }
        Ok(())
    }

    /// Returns the same as [`remove_exchanges`](Self::remove_exchanges).
    #[must_use]
    pub(super) fn unbind(&mut self, binding: &Arc<Binding>, changes: &mut Vec<Change>) -> Vec<QueueAddress> {
        let unused = self.detach(binding, changes);
        self.remove_exchanges(unused.into_iter().collect(), changes)
    }

    /// Removes the binding. Returns its source if that is an auto-delete exchange with no bindings left.
    fn detach(&mut self, binding: &Arc<Binding>, changes: &mut Vec<Change>) -> Option<Name> {
        let target = self.target(&binding.destination).ok()?;
        let source = Arc::make_mut(self.exchanges.get_mut(&binding.source)?);
        source.bindings.remove(binding)?;
        source.router.unbind(&binding.routing_key, binding.arguments.as_table(), binding.destination.name(), &target);
        let is_unused = source.spec.auto_delete && source.bindings.is_empty();
        self.bindings_to.update(&binding.destination, |bindings| {
            bindings.remove(binding);
            !bindings.is_empty()
        });
        changes.extend(self.binding_record(binding).map(Change::Erase));
        is_unused.then(|| binding.source.clone())
    }

    fn detach_all_to(&mut self, destination: &Destination, changes: &mut Vec<Change>) -> Vec<Name> {
        let bindings = self.bindings_to.remove(destination).unwrap_or_default();
        bindings.keys().filter_map(|binding| self.detach(binding, changes)).collect()
    }

    pub(super) fn target(&self, destination: &Destination) -> Result<Target, Error> {
        Ok(match destination {
            Destination::Queue(name) => Target::Queue(self.queue(name.as_short())?.address),
            Destination::Exchange(name) => Target::Exchange(self.exchange(name.as_short())?.spec.name.clone()),
        })
    }

    /// A binding is durable when both of its ends are.
    fn binding_record(&self, binding: &Arc<Binding>) -> Option<Record> {
        let is_durable = |exchange| self.exchanges.get::<Name>(exchange).is_some_and(|exchange| exchange.spec.durable);
        let destination_is_durable = match &binding.destination {
            Destination::Queue(name) => self.queues.get(name)?.address.is_durable(),
            Destination::Exchange(name) => is_durable(name),
        };
        (destination_is_durable && is_durable(&binding.source))
            .then(|| Record::Binding { vhost: self.name.clone(), binding: binding.clone() })
    }
}

/// The standard exchanges are created with their vhost, so they need no record. A delay queue is stored only with its
/// exchange.
fn exchange_records(Exchange { spec, delay_queue, .. }: &Exchange) -> impl Iterator<Item = Record> {
    let mut records = Vec::new();
    if spec.durable && !spec.resource().is_reserved() {
        records.push(Record::Exchange(spec.clone()));
        records.extend(delay_queue.as_ref().and_then(queue_record));
    }
    records.into_iter()
}

fn stored_pause(queue: &QueueEntry) -> Option<Record> {
    (queue.is_paused() && queue.address.is_durable()).then(|| queue.pause_record())
}

fn queue_record(QueueEntry { address, spec, .. }: &QueueEntry) -> Option<Record> {
    address.is_durable().then(|| Record::Queue { id: address.id(), spec: spec.clone() })
}
