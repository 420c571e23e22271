//! The exchange `amq.rabbitmq.event`. Its events name every vhost's users and queues, so few may bind to it, and
//! nothing but the broker may feed it.

use super::{Binding, Catalog, DEFAULT_VHOST, Destination, Exchange, Resource, User};
use crate::model::{Error, ErrorKind, FeatureLevel, Name, ShortStr};

pub const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";

impl Resource<'_> {
    /// Call it only for an exchange.
    pub fn is_event_exchange(self) -> bool {
        self.name == EVENT_EXCHANGE && self.vhost.as_short() == DEFAULT_VHOST
    }

    /// Refuses the event exchange as the target of a binding, or as an alternate or dead-letter exchange.
    pub(super) fn check_takes_messages(self) -> Result<(), Error> {
        if self.is_event_exchange() {
            return Err(ErrorKind::AccessRefused.because(format_args!("{self} takes only the broker's own events")));
        }
        Ok(())
    }
}

impl Binding {
    pub fn is_from_event_exchange(&self, vhost: &Name) -> bool {
        Resource::exchange(vhost, self.source.as_short()).is_event_exchange()
    }
}

impl User {
    pub(super) fn check_may_bind(&self, vhost: &Name, binding: &Binding) -> Result<(), Error> {
        if !binding.is_from_event_exchange(vhost) || self.has_tag("monitoring") || self.has_tag("administrator") {
            return Ok(());
        }
        Err(ErrorKind::AccessRefused.because(format_args!(
            "access to exchange '{EVENT_EXCHANGE}' refused for user '{}': it needs the tag monitoring or administrator",
            self.name
        )))
    }
}

impl Catalog {
    /// Returns `None` if the default vhost has been deleted.
    pub fn event_exchange(&self) -> Option<&Exchange> {
        self.vhosts.get(DEFAULT_VHOST.as_bytes())?.find_exchange(ShortStr::truncated(EVENT_EXCHANGE))
    }

    pub fn has_event_subscribers(&self) -> bool {
        self.event_exchange().is_some_and(|exchange| !exchange.bindings.is_empty())
    }

    /// A node of the first release has no event exchange, but may propose a binding to it. Every node must refuse that.
    pub(super) fn check_event_binding(&self, vhost: &Name, binding: &Binding) -> Result<(), Error> {
        if binding.is_from_event_exchange(vhost) && self.feature_level() < FeatureLevel::SAFE_DEFAULTS {
            return Err(Resource::exchange(vhost, binding.source.as_short()).not_found());
        }
        match &binding.destination {
            Destination::Exchange(_) => binding.destination.resource(vhost).check_takes_messages(),
            Destination::Queue(_) => Ok(()),
        }
    }
}
