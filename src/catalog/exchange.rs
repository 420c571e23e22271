//! An exchange and the bindings that lead from it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Argument, Policy, QueueEntry, Resource};
use crate::{
    amqp::{ShortStr, TableBuf},
    model::{Error, ErrorKind, FeatureLevel, Name, QueueAddress, SharedMap},
    routing::{DELAYED_TYPE, ExchangeKind, Router},
};

pub(super) const ALTERNATE: &str = "alternate-exchange";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExchangeSpec {
    pub vhost: Name,
    pub name: Name,
    pub kind: ExchangeKind,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: TableBuf,
}

/// All four fields make up a binding's identity, so repeating a bind changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Binding {
    pub source: Name,
    pub destination: Destination,
    pub routing_key: Name,
    /// The arguments are sorted by name.
    pub arguments: TableBuf,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Destination {
    Queue(Name),
    Exchange(Name),
}

/// A binding's destination, with a queue's name resolved to its address.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Queue(QueueAddress),
    Exchange(Name),
}

#[derive(Clone)]
pub struct Exchange {
    pub spec: ExchangeSpec,
    /// An id is never reused in its vhost while the broker runs. The default exchange has 0.
    pub id: u64,
    pub policy: Option<Arc<Policy>>,
    /// The alternate exchange gets the messages that match no binding.
    pub alternate: Option<Name>,
    /// A delayed exchange holds its messages in this queue. Any other has `None`.
    pub delay_queue: Option<QueueEntry>,
    /// This differs from the exchange's own kind only if that is [`ExchangeKind::Delayed`].
    pub(super) matching: ExchangeKind,
    pub(super) router: Router<Target>,
    pub(super) bindings: SharedMap<Arc<Binding>, ()>,
}

impl ExchangeSpec {
    pub fn resource(&self) -> Resource<'_> {
        Resource::exchange(&self.vhost, self.name.as_short())
    }

    pub(super) fn feature_level(&self) -> FeatureLevel {
        if self.kind == ExchangeKind::Delayed { FeatureLevel::SAFE_DEFAULTS } else { FeatureLevel::INITIAL }
    }

    pub fn alternate(&self) -> Result<Option<Name>, Error> {
        let argument = |value| Argument { of: self.resource(), name: ShortStr::truncated(ALTERNATE), value };
        self.arguments.as_table().get(ALTERNATE).map(|value| argument(value).name_value()).transpose()
    }

    pub fn check_equivalent(&self, received: &Self) -> Result<(), Error> {
        let resource = self.resource();
        resource.check_same("type", received.kind.name(), self.kind.name())?;
        resource.check_same("durable", received.durable, self.durable)?;
        resource.check_same("auto_delete", received.auto_delete, self.auto_delete)?;
        resource.check_same("internal", received.internal, self.internal)?;
        let significant: &[&str] =
            if self.kind == ExchangeKind::Delayed { &[ALTERNATE, DELAYED_TYPE] } else { &[ALTERNATE] };
        resource.check_same_arguments(significant, received.arguments.as_table(), self.arguments.as_table())
    }
}

impl Exchange {
    pub(super) fn new(spec: ExchangeSpec, id: u64) -> Result<Self, Error> {
        let matching = spec.kind.matching(spec.arguments.as_table())?;
        let (router, bindings) = (Router::new(matching, spec.arguments.as_table())?, SharedMap::default());
        Ok(Self { id, matching, router, policy: None, alternate: None, delay_queue: None, bindings, spec })
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.bindings.keys()
    }

    pub fn has_binding(&self, binding: &Arc<Binding>) -> bool {
        self.bindings.get(binding).is_some()
    }

    /// Refuses a binding that the exchange's type cannot have. Its destination need not exist.
    pub(super) fn check_binding(&self, binding: &Binding) -> Result<(), Error> {
        self.check_destination(&binding.destination)?;
        let mut trial = Router::new(self.matching, self.spec.arguments.as_table())?;
        trial.bind(&binding.routing_key, binding.arguments.as_table(), binding.destination.name(), &())
    }

    pub(super) fn check_destination(&self, destination: &Destination) -> Result<(), Error> {
        if self.matching == ExchangeKind::LocalRandom && matches!(destination, Destination::Exchange(_)) {
            return Err(ErrorKind::PreconditionFailed.because("an x-local-random exchange binds only queues"));
        }
        Ok(())
    }

    pub(super) fn set_policy(&mut self, policy: Option<Arc<Policy>>) {
        let by_policy =
            || ShortStr::new(policy.as_ref()?.definition.as_table().get(ALTERNATE)?.as_text()?).map(Name::from);
        // A release that did not check the argument may have stored a bad one.
        self.alternate = self.spec.alternate().unwrap_or(None).or_else(by_policy);
        // A policy must neither divert events nor feed the event exchange.
        let is_of_events = |name: &Name| Resource::exchange(&self.spec.vhost, name.as_short()).is_event_exchange();
        self.alternate.take_if(|alternate| is_of_events(alternate) || is_of_events(&self.spec.name));
        self.policy = policy;
    }
}

impl Binding {
    /// The default exchange's binding to a queue.
    pub fn implicit(queue: &QueueEntry) -> Arc<Self> {
        let (routing_key, destination) = (queue.spec.name.clone(), Destination::Queue(queue.spec.name.clone()));
        Arc::new(Self { source: Name::default(), destination, routing_key, arguments: TableBuf::default() })
    }
}

impl Destination {
    pub fn name(&self) -> &Name {
        let (Self::Queue(name) | Self::Exchange(name)) = self;
        name
    }

    pub fn resource<'a>(&'a self, vhost: &'a Name) -> Resource<'a> {
        match self {
            Self::Queue(name) => Resource::queue(vhost, name.as_short()),
            Self::Exchange(name) => Resource::exchange(vhost, name.as_short()),
        }
    }
}
