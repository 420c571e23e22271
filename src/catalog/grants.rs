//! What one user may do in one vhost.

use fancy_regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{Record, Resource};
use crate::{
    amqp::{Exception, ReplyCode, ShortStr},
    model::Name,
};

/// Patterns may look ahead, as RabbitMQ's do, and so may backtrack. One that needs more steps denies.
const BACKTRACK_LIMIT: usize = 100_000;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Configure,
    Write,
    Read,
}

/// Patterns are by [`Action`].
#[derive(Clone, Default)]
pub struct Grants {
    user: Name,
    resources: Option<(Permission, [Pattern; 3])>,
    topics: Vec<(TopicPermission, [Pattern; 3])>,
}

#[derive(Clone)]
enum Pattern {
    Everything,
    Nothing,
    Regex(Regex),
}

impl Grants {
    /// Without this, the user may not open the vhost.
    pub fn allows_access(&self) -> bool {
        self.resources.is_some()
    }

    /// Saves the message path a look at the name.
    #[inline]
    pub fn may_write_anything(&self) -> bool {
        matches!(self.resources, Some((_, [_, Pattern::Everything, _]))) && self.topics.is_empty()
    }

    pub fn check(&self, action: Action, resource: Resource<'_>) -> Result<(), Exception> {
        let resource = resource.as_permitted();
        match &self.resources {
            Some((_, patterns)) if patterns[action as usize].matches(resource.name) => Ok(()),
            _ => Err(self.refusal(action, format_args!("{resource}"))),
        }
    }

    /// For a topic exchange. One without patterns allows every key.
    pub fn check_topic(&self, action: Action, exchange: Resource<'_>, key: ShortStr<'_>) -> Result<(), Exception> {
        match self.topics.iter().find(|(permission, _)| permission.exchange.as_short() == exchange.name) {
            Some((_, patterns)) if !patterns[action as usize].matches(key) => {
                Err(self.refusal(action, format_args!("topic '{key}' in {exchange}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn set(&mut self, permission: &Permission) -> Result<(), Exception> {
        let Permission { configure, write, read, .. } = permission;
        self.resources =
            Some((permission.clone(), [Pattern::new(configure)?, Pattern::new(write)?, Pattern::new(read)?]));
        self.user = permission.user.clone();
        Ok(())
    }

    pub(super) fn set_topic(&mut self, permission: &TopicPermission) -> Result<(), Exception> {
        let literal = |name: &Name| fancy_regex::escape(&name.to_string()).into_owned();
        let (user, vhost) = (literal(&permission.user), literal(&permission.vhost));
        let expanded = |text: &str| Pattern::new(&text.replace("{username}", &user).replace("{vhost}", &vhost));
        let patterns = [Pattern::Nothing, expanded(&permission.write)?, expanded(&permission.read)?];
        self.topics.retain(|(other, _)| other.exchange != permission.exchange);
        self.topics.push((permission.clone(), patterns));
        Ok(())
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        let topics = self.topics.iter().map(|(permission, _)| Record::TopicPermission(permission.clone()));
        self.resources.iter().map(|(permission, _)| Record::Permission(permission.clone())).chain(topics)
    }

    #[cold]
    fn refusal(&self, action: Action, what: std::fmt::Arguments<'_>) -> Exception {
        let action = ["configure", "write", "read"][action as usize];
        ReplyCode::AccessRefused.because(format_args!("{action} access to {what} refused for user '{}'", self.user))
    }
}

impl Pattern {
    fn new(text: &str) -> Result<Self, Exception> {
        match text {
            ".*" => Ok(Self::Everything),
            "" => Ok(Self::Nothing),
            _ => RegexBuilder::new(text).backtrack_limit(BACKTRACK_LIMIT).build().map(Self::Regex).map_err(|error| {
                ReplyCode::PreconditionFailed.because(format_args!("invalid pattern '{text}': {error}"))
            }),
        }
    }

    /// A match anywhere in the name counts.
    #[inline]
    fn matches(&self, name: ShortStr<'_>) -> bool {
        match self {
            Self::Everything => true,
            Self::Nothing => name.is_empty(),
            Self::Regex(regex) => regex.is_match(&*String::from_utf8_lossy(name.as_bytes())).unwrap_or(false),
        }
    }
}
