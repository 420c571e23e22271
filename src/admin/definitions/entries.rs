//! Parses one definition, such as a user or a queue. A definitions file and a `PUT` use the same JSON.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::{
    admin::json::{self, Fields, Flag, Object, Text},
    catalog::{
        Binding, Catalog, Command, Destination, ExchangeSpec, Limit, PasswordHash, Permission, Policy, PolicyKind,
        QueueSpec, Record, SaltedDigest, Scope, TopicPermission, User, VhostNotes, VhostSpec,
    },
    model::Name,
    routing::ExchangeKind,
};

pub(super) const ARGON2: &str = "shardmq_password_hashing_argon2id";
pub(super) const DIGESTS: [(&str, SaltedDigest); 3] = [
    ("rabbit_password_hashing_sha256", SaltedDigest::Sha256),
    ("rabbit_password_hashing_sha512", SaltedDigest::Sha512),
    ("rabbit_password_hashing_md5", SaltedDigest::Md5),
];

/// Fields that the entry omits keep their current values.
pub fn vhost(mut fields: Object, catalog: &Catalog) -> anyhow::Result<Vec<Command>> {
    #[derive(Deserialize)]
    struct VhostJson {
        name: Text,
        description: Option<String>,
        tags: Option<Tags>,
        #[serde(alias = "defaultqueuetype")]
        default_queue_type: Option<String>,
        protected_from_deletion: Option<Flag>,
        tracing: Option<Flag>,
    }
    if let Some(Json::Object(metadata)) = fields.remove("metadata") {
        fields = metadata.into_iter().chain(fields).collect();
    }
    let VhostJson { name, description, tags, default_queue_type, protected_from_deletion, tracing } =
        json::read(fields)?;
    let name = not_empty(name)?;
    let before = catalog.vhost(&name).ok();
    let defaults_to_quorum = match default_queue_type.as_deref() {
        None => before.is_some_and(|vhost| vhost.defaults_to_quorum),
        Some("classic" | "undefined") => false,
        Some("quorum") => true,
        Some(other) => bail!("the default_queue_type '{other}' is neither classic nor quorum"),
    };
    let was_protected = before.is_some_and(|vhost| vhost.is_protected);
    let was_traced = before.is_some_and(|vhost| vhost.is_traced);
    let before = before.map(|vhost| vhost.notes.clone()).unwrap_or_default();
    let notes = VhostNotes {
        description: description.unwrap_or_else(|| before.description.clone()),
        tags: tags.map_or_else(|| before.tags.clone(), |tags| tags.0),
    };
    let notes = Record::VhostNotes { vhost: name.clone(), notes: Arc::new(notes) };
    let protection = Record::VhostProtection(name.clone());
    let traced = Record::VhostTracing(name.clone());
    let mut commands = vec![Command::Put(Record::Vhost(VhostSpec { name, defaults_to_quorum })), Command::Put(notes)];
    match protected_from_deletion {
        Some(Flag(true)) => commands.push(Command::Put(protection)),
        Some(Flag(false)) if was_protected => commands.push(Command::Remove(protection)),
        _ => {}
    }
    match tracing {
        Some(Flag(true)) => commands.push(Command::Put(traced)),
        Some(Flag(false)) if was_traced => commands.push(Command::Remove(traced)),
        _ => {}
    }
    Ok(commands)
}

/// Omitted tags are taken from `before`. An omitted password is cleared, as in RabbitMQ. This is slow if the entry has
/// a plain-text password, which must be hashed.
pub fn user(fields: Object, before: Option<&User>) -> anyhow::Result<Vec<Command>> {
    #[derive(Deserialize)]
    struct UserJson {
        name: Text,
        /// This accepts any JSON, so that a type error does not quote the password.
        password: Option<Json>,
        password_hash: Option<String>,
        hashing_algorithm: Option<String>,
        tags: Option<Tags>,
        #[serde(default)]
        limits: Json,
    }
    let UserJson { name, password, password_hash, hashing_algorithm, tags, limits: maxima } = json::read(fields)?;
    let name = not_empty(name)?;
    let password = match (password, password_hash.as_deref()) {
        (Some(Json::String(password)), None) if !password.is_empty() => PasswordHash::of(password.as_bytes()),
        (Some(_), _) => bail!("password must be a string that is not empty, and cannot go with password_hash"),
        (None, None | Some("")) => PasswordHash::None,
        (None, Some(hash)) => read_hash(hash, hashing_algorithm.as_deref())?,
    };
    let tags = tags.map(|tags| tags.0).or_else(|| Some(before?.tags.clone())).unwrap_or_default();
    let mut commands = vec![Command::Put(Record::User(Arc::new(User::new(name.clone(), password, tags))))];
    if maxima.is_object() {
        commands.extend(limits(Limit::OF_USERS, &name, maxima)?);
    }
    Ok(commands)
}

/// Whether RabbitMQ could check the password of this entry of `users`. RabbitMQ silently stores any hash.
pub fn is_checked_by_rabbitmq(user: &Json) -> bool {
    user["hashing_algorithm"] != ARGON2 || user["password_hash"].as_str().is_none_or(str::is_empty)
}

fn read_hash(hash: &str, algorithm: Option<&str>) -> anyhow::Result<PasswordHash> {
    let hash = BASE64_STANDARD.decode(hash).context("password_hash is not base64")?;
    if algorithm == Some(ARGON2) {
        return PasswordHash::argon2(hash).context("password_hash is not one that shardmq has made");
    }
    // Exports from before RabbitMQ 3.6 have MD5 hashes and name no algorithm, and neither do some clients that send
    // SHA-512. The length tells which one it is.
    let mut digests = DIGESTS.iter().filter(|(name, _)| algorithm.is_none_or(|stated| stated == *name)).peekable();
    ensure!(digests.peek().is_some(), "unknown hashing_algorithm '{}'", algorithm.unwrap_or_default());
    digests.find_map(|(_, digest)| PasswordHash::salted(*digest, hash.clone())).ok_or_else(|| WrongHashLength.into())
}

#[derive(Debug, thiserror::Error)]
#[error("password_hash has the wrong length for its hashing_algorithm")]
struct WrongHashLength;

/// Whether this entry of `users` has a hash that RabbitMQ would store, but that no password can match.
pub(super) fn has_placeholder_hash(user: &Object) -> bool {
    let text = |name| user.get(name).and_then(Json::as_str);
    let hash = text("password_hash").filter(|hash| !hash.is_empty() && !user.contains_key("password"));
    hash.is_some_and(|hash| {
        read_hash(hash, text("hashing_algorithm")).is_err_and(|error| error.is::<WrongHashLength>())
    })
}

/// `maxima` maps each limit's name to a number. A negative number limits nothing.
pub fn limits(known: &[Limit], of: &Name, maxima: Json) -> anyhow::Result<Vec<Command>> {
    let maxima = match maxima {
        Json::Object(maxima) => maxima,
        // RabbitMQ writes an empty list once the last limit has been cleared.
        Json::Array(list) if list.is_empty() => Object::new(),
        _ => bail!("the limits must be an object that maps their names to numbers"),
    };
    let command = |(name, max): (String, Json)| {
        let limit = limit_named(known, &name)?;
        let max = max.as_i64().with_context(|| format!("{name} must be a whole number below 2^63, and is {max}"))?;
        Ok(Command::Put(Record::Limit { limit, of: of.clone(), max: max.cast_unsigned() }))
    };
    maxima.into_iter().map(command).collect()
}

pub fn limit_named(known: &[Limit], name: &str) -> anyhow::Result<Limit> {
    known.iter().copied().find(|limit| limit.name() == name).with_context(|| {
        let names = Vec::from_iter(known.iter().map(|limit| limit.name())).join(", ");
        format!("a {} has no limit '{name}': its limits are {names}", known[0].holder())
    })
}

pub fn permission(fields: Object) -> anyhow::Result<Record> {
    #[derive(Deserialize)]
    struct PermissionJson {
        vhost: Text,
        user: Text,
        configure: String,
        write: String,
        read: String,
    }
    let PermissionJson { vhost: Text(vhost), user: Text(user), configure, write, read } = json::read(fields)?;
    Ok(Record::Permission(Permission { vhost, user, configure, write, read }))
}

pub fn topic_permission(fields: Object) -> anyhow::Result<Record> {
    #[derive(Deserialize)]
    struct TopicPermissionJson {
        vhost: Text,
        user: Text,
        exchange: Text,
        write: String,
        read: String,
    }
    let TopicPermissionJson { vhost: Text(vhost), user: Text(user), exchange: Text(exchange), write, read } =
        json::read(fields)?;
    Ok(Record::TopicPermission(TopicPermission { vhost, user, exchange, write, read }))
}

pub fn policy(fields: Object, kind: PolicyKind) -> anyhow::Result<Policy> {
    #[derive(Deserialize)]
    struct PolicyJson {
        vhost: Text,
        name: Text,
        pattern: String,
        definition: Fields,
        priority: Option<i64>,
        #[serde(rename = "apply-to")]
        scope: Option<Scope>,
    }
    let PolicyJson { vhost: Text(vhost), name, pattern, definition: Fields(definition), priority, scope } =
        json::read(fields)?;
    let scope = scope.unwrap_or(if kind == PolicyKind::Operator { Scope::Queues } else { Scope::All });
    Ok(Policy { vhost, name: not_empty(name)?, kind, pattern, scope, priority: priority.unwrap_or(0), definition })
}

pub fn global_parameter(fields: Object) -> anyhow::Result<Record> {
    #[derive(Deserialize)]
    struct GlobalParameterJson {
        name: Text,
        value: Json,
    }
    let GlobalParameterJson { name, value } = json::read(fields)?;
    Ok(Record::Parameter { name: not_empty(name)?, json: value.to_string().into() })
}

pub fn queue(fields: Object) -> anyhow::Result<QueueSpec> {
    #[derive(Deserialize)]
    struct QueueJson {
        vhost: Text,
        name: Text,
        durable: Option<Flag>,
        #[serde(default)]
        auto_delete: Flag,
        #[serde(default)]
        arguments: Fields,
    }
    let QueueJson { vhost: Text(vhost), name, durable, auto_delete: Flag(auto_delete), arguments: Fields(arguments) } =
        json::read(fields)?;
    let durable = durable.is_none_or(|durable| durable.0);
    let arguments = QueueSpec::without_undefined_type(arguments);
    Ok(QueueSpec { vhost, name: not_empty(name)?, durable, auto_delete, owner: None, arguments })
}

pub fn exchange(fields: Object) -> anyhow::Result<ExchangeSpec> {
    #[derive(Deserialize)]
    struct ExchangeJson {
        #[serde(rename = "type")]
        kind: Text,
        #[serde(default)]
        internal: Flag,
    }
    let QueueSpec { vhost, name, durable, auto_delete, arguments, .. } = queue(fields.clone())?;
    let ExchangeJson { kind, internal: Flag(internal) } = json::read(fields)?;
    Ok(ExchangeSpec {
        vhost,
        name,
        kind: ExchangeKind::named(kind.0.as_short())?,
        durable,
        auto_delete,
        internal,
        arguments,
    })
}

/// Returns the binding with its vhost.
pub fn binding(fields: Object) -> anyhow::Result<(Name, Arc<Binding>)> {
    #[derive(Deserialize)]
    struct BindingJson {
        vhost: Text,
        source: Text,
        destination: Text,
        destination_type: DestinationType,
        #[serde(default)]
        routing_key: Text,
        #[serde(default)]
        arguments: Fields,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum DestinationType {
        Queue,
        Exchange,
    }
    let entry: BindingJson = json::read(fields)?;
    let destination = match entry.destination_type {
        DestinationType::Queue => Destination::Queue(entry.destination.0),
        DestinationType::Exchange => Destination::Exchange(entry.destination.0),
    };
    let (source, routing_key, arguments) = (entry.source.0, entry.routing_key.0, entry.arguments.0);
    Ok((entry.vhost.0, Arc::new(Binding { source, destination, routing_key, arguments })))
}

/// Tags, given as a list or as one comma-separated string.
#[derive(Deserialize)]
#[serde(try_from = "Json")]
struct Tags(Vec<String>);

impl TryFrom<Json> for Tags {
    type Error = &'static str;

    fn try_from(json: Json) -> Result<Self, Self::Error> {
        match json {
            Json::String(tags) => {
                Ok(Self(tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).map(Into::into).collect()))
            }
            tags => serde_json::from_value(tags).map(Self).map_err(|_| "it must be text or a list of texts"),
        }
    }
}

fn not_empty(Text(name): Text) -> anyhow::Result<Name> {
    ensure!(!name.as_bytes().is_empty(), "the name is empty");
    Ok(name)
}
