//! What one user may do in one vhost.

use serde::{Deserialize, Serialize};

use super::{Binding, Destination, Exchange, Pattern, Record, Resource, User, Vhost};
use crate::{
    amqp::ShortStr,
    model::{Error, ErrorKind, Name},
    routing::{ExchangeKind, Routing},
};

/// Patterns for the names of exchanges and queues.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Permission {
    pub vhost: Name,
    pub user: Name,
    pub configure: String,
    pub write: String,
    pub read: String,
}

/// Patterns for the routing keys of one topic exchange.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TopicPermission {
    pub vhost: Name,
    pub user: Name,
    pub exchange: Name,
    pub write: String,
    pub read: String,
}

impl TopicPermission {
    /// Gives the patterns for writing and reading, with the names of the user and the vhost filled in.
    pub(super) fn expanded(&self) -> [String; 2] {
        let [user, vhost] = [&self.user, &self.vhost].map(|name| Pattern::escape(&name.to_string()));
        [&self.write, &self.read].map(|text| text.replace("{username}", &user).replace("{vhost}", &vhost))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Configure,
    Write,
    Read,
}

/// A user's compiled permissions. Each array of patterns is indexed by [`Action`].
#[derive(Clone, Default)]
pub struct Grants {
    pub user: Name,
    resources: Option<(Permission, [Pattern; 3])>,
    topics: Vec<(TopicPermission, [Pattern; 3])>,
}

impl Permission {
    pub fn full(vhost: Name, user: Name) -> Self {
        let [configure, write, read] = [".*"; 3].map(String::from);
        Self { vhost, user, configure, write, read }
    }
}

impl Grants {
    pub fn none(user: &Name) -> Self {
        Self { user: user.clone(), ..Self::default() }
    }

    /// Without this, the user may not open the vhost.
    pub fn allows_access(&self) -> bool {
        self.resources.is_some()
    }

    /// Lets the publish path skip matching the exchange's name and the routing key.
    #[inline]
    pub fn may_write_anything(&self) -> bool {
        matches!(self.resources, Some((_, [_, Pattern::Everything, _]))) && self.topics.is_empty()
    }

    pub fn check(&self, action: Action, resource: Resource<'_>) -> Result<(), Error> {
        let resource = resource.for_permissions();
        match &self.resources {
            Some((_, patterns)) if patterns[action as usize].matches(resource.name) => Ok(()),
            _ => Err(self.refusal(action, format_args!("{resource}"))),
        }
    }

    /// A passive declaration needs any one permission. The error names `configure`, as that of an active one does.
    pub fn check_any(&self, resource: Resource<'_>) -> Result<(), Error> {
        self.check(Action::Read, resource)
            .or_else(|_| self.check(Action::Write, resource))
            .or_else(|_| self.check(Action::Configure, resource))
    }

    /// Checks a routing key of a topic exchange. An exchange without topic permissions allows every key.
    fn check_topic(&self, action: Action, exchange: Resource<'_>, key: ShortStr<'_>) -> Result<(), Error> {
        match self.topics.iter().find(|(permission, _)| permission.exchange.as_short() == exchange.name) {
            Some((_, patterns)) if !patterns[action as usize].matches(key) => {
                Err(self.refusal(action, format_args!("topic '{key}' in {exchange}")))
            }
            _ => Ok(()),
        }
    }

    pub fn check_publish(&self, vhost: &Vhost, exchange: ShortStr<'_>, routing: &Routing<'_>) -> Result<(), Error> {
        let resource = Resource::exchange(&vhost.name, exchange);
        self.check(Action::Write, resource)?;
        if vhost.find_exchange(exchange).is_some_and(|exchange| exchange.matching == ExchangeKind::Topic) {
            for key in [&routing.key].into_iter().chain(routing.copies) {
                self.check_topic(Action::Write, resource, *key)?;
            }
        }
        Ok(())
    }

    /// Checks that the user could bind to the exchange so as to get every message.
    pub fn check_reading_all(&self, exchange: &Exchange) -> Result<(), Error> {
        self.check_reading(exchange, ShortStr::truncated("#"))
    }

    /// Checks that the user could bind to the exchange with this key.
    pub fn check_reading(&self, exchange: &Exchange, key: ShortStr<'_>) -> Result<(), Error> {
        self.check(Action::Read, exchange.spec.resource())?;
        if exchange.matching == ExchangeKind::Topic {
            self.check_topic(Action::Read, exchange.spec.resource(), key)?;
        }
        Ok(())
    }

    /// Binding and unbinding need the same permissions.
    pub fn check_binding(&self, user: &User, vhost: &Vhost, binding: &Binding) -> Result<(), Error> {
        user.check_may_bind(&vhost.name, binding)?;
        let source = Resource::exchange(&vhost.name, binding.source.as_short());
        let destination = binding.destination.resource(&vhost.name);
        if let Destination::Exchange(_) = binding.destination {
            destination.check_not_default()?;
        }
        self.check(Action::Write, destination)?;
        source.check_not_default()?;
        self.check(Action::Read, source)?;
        // A missing source may have been declared as a topic exchange by the time that the catalog applies the binding.
        if vhost.find_exchange(source.name).is_none_or(|exchange| exchange.matching == ExchangeKind::Topic) {
            self.check_topic(Action::Read, source, binding.routing_key.as_short())?;
        }
        Ok(())
    }

    /// An alternate or dead-letter exchange moves messages as a binding does, and takes the same permissions.
    pub fn check_forwarding(&self, from: Resource<'_>, to: Option<Name>) -> Result<(), Error> {
        let Some(to) = to else { return Ok(()) };
        Resource::exchange(from.vhost, to.as_short()).check_takes_messages()?;
        self.check(Action::Read, from)?;
        self.check(Action::Write, Resource::exchange(from.vhost, to.as_short()))
    }

    pub fn check_exchange_deletion(&self, exchange: Resource<'_>) -> Result<(), Error> {
        exchange.check_not_default()?;
        if exchange.is_reserved() {
            return Err(ErrorKind::AccessRefused.because(format_args!("deletion of system {exchange} not allowed")));
        }
        self.check(Action::Configure, exchange)
    }

    pub fn permission(&self) -> Option<&Permission> {
        self.resources.as_ref().map(|(permission, _)| permission)
    }

    pub fn topic_permissions(&self) -> impl Iterator<Item = &TopicPermission> {
        self.topics.iter().map(|(permission, _)| permission)
    }

    pub(super) fn clear(&mut self) {
        self.resources = None;
    }

    pub(super) fn clear_topic(&mut self, exchange: &Name) {
        self.topics.retain(|(other, _)| other.exchange != *exchange);
    }

    pub(super) fn set(&mut self, permission: &Permission) -> Result<(), Error> {
        let Permission { configure, write, read, .. } = permission;
        self.resources = Some((
            permission.clone(),
            [Pattern::of_permission(configure)?, Pattern::of_permission(write)?, Pattern::of_permission(read)?],
        ));
        self.user = permission.user.clone();
        Ok(())
    }

    pub(super) fn set_topic(&mut self, permission: &TopicPermission) -> Result<(), Error> {
        let [write, read] = permission.expanded();
        let patterns = [Pattern::Nothing, Pattern::of_permission(&write)?, Pattern::of_permission(&read)?];
        self.clear_topic(&permission.exchange);
        self.user = permission.user.clone();
        self.topics.push((permission.clone(), patterns));
        Ok(())
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        let topics = self.topic_permissions().cloned().map(Record::TopicPermission);
        topics.chain(self.permission().cloned().map(Record::Permission))
    }

    #[cold]
    fn refusal(&self, action: Action, what: std::fmt::Arguments<'_>) -> Error {
        let action = ["configure", "write", "read"][action as usize];
        ErrorKind::AccessRefused.because(format_args!("{action} access to {what} refused for user '{}'", self.user))
    }
}
