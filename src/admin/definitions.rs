//! Reads the definitions that RabbitMQ exports as JSON.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::{
    amqp::{ArrayBuf, ShortStr, TableBuf, Value},
    catalog::{
        Binding, Catalog, Change, Command, Destination, ExchangeSpec, PasswordHash, Permission, QueueSpec,
        SaltedDigest, TopicPermission, User, VhostSpec,
    },
    model::Name,
    routing::ExchangeKind,
};

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object with lists of users, vhosts, queues and so on")]
pub struct Definitions {
    vhosts: Vec<VhostEntry>,
    users: Vec<UserEntry>,
    permissions: Vec<PermissionEntry>,
    topic_permissions: Vec<TopicPermissionEntry>,
    exchanges: Vec<ExchangeEntry>,
    queues: Vec<QueueEntry>,
    bindings: Vec<BindingEntry>,
    policies: Vec<Map<String, Json>>,
    parameters: Vec<Map<String, Json>>,
    global_parameters: Vec<Map<String, Json>>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Text(Name);

#[derive(Default, Deserialize)]
#[serde(try_from = "Option<Map<String, Json>>")]
struct Arguments(TableBuf);

#[derive(Deserialize)]
struct VhostEntry {
    name: Text,
    default_queue_type: Option<String>,
    #[serde(default)]
    metadata: Json,
}

#[derive(Deserialize)]
struct UserEntry {
    name: Text,
    /// Any JSON, so that an error about its type does not quote it.
    password: Option<Json>,
    password_hash: Option<String>,
    hashing_algorithm: Option<String>,
    /// A list, or in old exports one string with commas.
    #[serde(default)]
    tags: Json,
    #[serde(default)]
    limits: Json,
}

#[derive(Deserialize)]
struct PermissionEntry {
    vhost: Text,
    user: Text,
    configure: String,
    write: String,
    read: String,
}

#[derive(Deserialize)]
struct TopicPermissionEntry {
    vhost: Text,
    user: Text,
    exchange: Text,
    write: String,
    read: String,
}

#[derive(Deserialize)]
struct ExchangeEntry {
    #[serde(flatten)]
    common: QueueEntry,
    #[serde(rename = "type")]
    kind: Text,
    #[serde(default)]
    internal: bool,
}

#[derive(Deserialize)]
struct QueueEntry {
    vhost: Text,
    name: Text,
    durable: Option<bool>,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Deserialize)]
struct BindingEntry {
    vhost: Text,
    source: Text,
    destination: Text,
    destination_type: DestinationType,
    routing_key: Text,
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum DestinationType {
    Queue,
    Exchange,
}

impl Definitions {
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            bail!("it is not valid UTF-8; save it as UTF-8");
        }
        Ok(serde_json::from_str(&text)?)
    }

    /// What the file has but shardmq does not, each by name.
    pub fn not_honoured(&self) -> impl Iterator<Item = String> {
        let lists = [
            ("policy", &self.policies),
            ("parameter", &self.parameters),
            ("global parameter", &self.global_parameters),
        ];
        let entries = lists.into_iter().flat_map(|(kind, entries)| {
            entries.iter().map(move |entry| {
                let field = |name| entry.get(name).and_then(Json::as_str);
                let vhost = field("vhost").map(|vhost| format!(" in vhost '{vhost}'")).unwrap_or_default();
                format!("{} '{}'{vhost}", field("component").unwrap_or(kind), field("name").unwrap_or_default())
            })
        });
        let limited = self.users.iter().filter(|user| user.limits.as_object().is_some_and(|limits| !limits.is_empty()));
        entries.chain(limited.map(|user| format!("the limits of user '{}'", user.name.0)))
    }

    /// Adds everything to `catalog`. After an error, drop the catalog and the changes.
    pub fn apply(self, catalog: &mut Catalog, changes: &mut Vec<Change>) -> anyhow::Result<()> {
        let mut apply = |list: &str, index: usize, command: anyhow::Result<Command>| {
            let applied = command.and_then(|command| Ok(catalog.apply(&command, changes)?));
            applied.with_context(|| format!("entry {} of \"{list}\"", index + 1))
        };
        macro_rules! apply_lists {
            ($($list:ident),*) => {$(
                for (index, entry) in self.$list.into_iter().enumerate() {
                    apply(stringify!($list), index, entry.into_command())?;
                }
            )*};
        }
        apply_lists!(vhosts, users, permissions, topic_permissions, exchanges, queues, bindings);
        Ok(())
    }
}

impl VhostEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let defaults_to_quorum =
            match self.default_queue_type.as_deref().or(self.metadata["default_queue_type"].as_str()) {
                None | Some("classic" | "undefined") => false,
                Some("quorum") => true,
                Some(other) => bail!("the default_queue_type '{other}' is neither classic nor quorum"),
            };
        Ok(Command::PutVhost(VhostSpec { name: self.name.0, defaults_to_quorum }))
    }
}

impl UserEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let password = self.password_hash().with_context(|| format!("user '{}'", self.name.0))?;
        let tags = match self.tags {
            Json::Null => Vec::new(),
            Json::String(tags) => {
                tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).map(Into::into).collect()
            }
            tags => serde_json::from_value(tags).context("tags")?,
        };
        Ok(Command::PutUser(Arc::new(User::new(self.name.0, password, tags))))
    }

    fn password_hash(&self) -> anyhow::Result<PasswordHash> {
        let hash = match (&self.password, self.password_hash.as_deref()) {
            (Some(Json::String(password)), None) if !password.is_empty() => {
                return Ok(PasswordHash::of(password.as_bytes()));
            }
            (Some(_), _) => bail!("password must be a string that is not empty, and cannot go with password_hash"),
            (None, None | Some("")) => return Ok(PasswordHash::None),
            (None, Some(hash)) => {
                base64::prelude::BASE64_STANDARD.decode(hash).context("password_hash is not base64")?
            }
        };
        let digest = match self.hashing_algorithm.as_deref() {
            Some("rabbit_password_hashing_sha256") | None => SaltedDigest::Sha256,
            Some("rabbit_password_hashing_sha512") => SaltedDigest::Sha512,
            Some("rabbit_password_hashing_md5") => SaltedDigest::Md5,
            Some(other) => bail!("unknown hashing_algorithm '{other}'"),
        };
        PasswordHash::salted(digest, hash).context("password_hash has the wrong length for its hashing_algorithm")
    }
}

impl PermissionEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let Self { vhost: Text(vhost), user: Text(user), configure, write, read } = self;
        Ok(Command::PutPermission(Permission { vhost, user, configure, write, read }))
    }
}

impl TopicPermissionEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let Self { vhost: Text(vhost), user: Text(user), exchange: Text(exchange), write, read } = self;
        Ok(Command::PutTopicPermission(TopicPermission { vhost, user, exchange, write, read }))
    }
}

impl ExchangeEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let QueueEntry { vhost: Text(vhost), name: Text(name), durable, auto_delete, arguments } = self.common;
        let (kind, internal) = (ExchangeKind::named(self.kind.0.as_short())?, self.internal);
        let (durable, arguments) = (durable.unwrap_or(true), arguments.0);
        Ok(Command::DeclareExchange(ExchangeSpec { vhost, name, kind, durable, auto_delete, internal, arguments }))
    }
}

impl QueueEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let Self { vhost: Text(vhost), name: Text(name), durable, auto_delete, arguments: Arguments(arguments) } = self;
        let spec = QueueSpec { vhost, name, durable: durable.unwrap_or(true), auto_delete, owner: None, arguments };
        Ok(Command::DeclareQueue(Arc::new(spec)))
    }
}

impl BindingEntry {
    fn into_command(self) -> anyhow::Result<Command> {
        let destination = match self.destination_type {
            DestinationType::Queue => Destination::Queue(self.destination.0),
            DestinationType::Exchange => Destination::Exchange(self.destination.0),
        };
        let (source, routing_key, arguments) = (self.source.0, self.routing_key.0, self.arguments.0);
        Ok(Command::Bind {
            vhost: self.vhost.0,
            binding: Arc::new(Binding { source, destination, routing_key, arguments }),
        })
    }
}

impl TryFrom<String> for Text {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(short(&text)?.into()))
    }
}

impl TryFrom<Option<Map<String, Json>>> for Arguments {
    type Error = anyhow::Error;

    fn try_from(fields: Option<Map<String, Json>>) -> anyhow::Result<Self> {
        // Checked again, for the limit on nesting.
        Ok(Self(table(&fields.unwrap_or_default())?.as_table().checked()?.sorted()))
    }
}

fn short(text: &str) -> anyhow::Result<ShortStr<'_>> {
    ShortStr::new(text.as_bytes()).ok_or_else(|| anyhow!("'{}...' is longer than 255 bytes", ShortStr::truncated(text)))
}

fn table(fields: &Map<String, Json>) -> anyhow::Result<TableBuf> {
    let mut table = TableBuf::default();
    for (name, json) in fields {
        let name = short(name)?;
        with_value(json, &mut |value| table.push(name, value))?;
    }
    Ok(table)
}

fn with_value(json: &Json, take: &mut dyn FnMut(Value<'_>)) -> anyhow::Result<()> {
    match json {
        Json::Null => take(Value::Void),
        Json::Bool(value) => take(Value::Bool(*value)),
        Json::Number(number) => {
            take(number.as_i64().map_or(Value::F64(number.as_f64().unwrap_or(f64::NAN)), Value::I64))
        }
        Json::String(text) => take(Value::text(text)),
        Json::Object(fields) => take(Value::Table(table(fields)?.as_table())),
        Json::Array(items) => {
            let mut array = ArrayBuf::default();
            items.iter().try_for_each(|item| with_value(item, &mut |value| array.push(value)))?;
            take(Value::Array(array.as_array()));
        }
    }
    Ok(())
}
