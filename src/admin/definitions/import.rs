//! Tries a whole definitions file on a copy of the catalog, and says all that is wrong with it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::Context;
use serde_json::{Value as Json, value::RawValue};
use tracing::subscriber::NoSubscriber;

use super::entries;
use crate::{
    admin::json::{self, Object, Text},
    amqp::{Exception, ShortStr, Value},
    catalog::{Catalog, Command, Destination, Limit, Policy, PolicyKind, Record},
    model::Name,
    routing::ExchangeKind,
};

type Reader = fn(&mut Trial, Object) -> anyhow::Result<Vec<Command>>;

/// Each list comes after those that it needs. Limits come last, so that they cannot refuse the file's own queues.
const LISTS: [(&str, Reader); 10] = [
    ("vhosts", |trial, fields| entries::vhost(fields, &trial.catalog)),
    ("users", |_, fields| entries::user(fields, None)),
    ("permissions", |_, fields| Ok(vec![Command::Put(entries::permission(fields)?)])),
    ("topic_permissions", |_, fields| Ok(vec![Command::Put(entries::topic_permission(fields)?)])),
    ("global_parameters", |_, fields| Ok(vec![Command::Put(entries::global_parameter(fields)?)])),
    ("policies", |trial, fields| trial.policy(fields, PolicyKind::User)),
    ("exchanges", Trial::exchange),
    ("queues", Trial::queue),
    ("bindings", Trial::binding),
    ("parameters", Trial::parameter),
];
/// The lists that say nothing about one vhost's contents.
const GLOBAL_LISTS: usize = 5;
/// RabbitMQ makes such exchanges for its logs and events. `rabbitmqctl` exports them, and its API does not.
const RABBITMQS_OWN: &[u8] = b"amq.rabbitmq.";

/// The entries of each of the [`LISTS`]. Each is parsed only when its turn comes, which saves much memory.
pub struct Definitions(Vec<Vec<Box<RawValue>>>);

#[derive(Default)]
pub struct Import {
    /// Only if there are no problems.
    pub commands: Vec<Command>,
    pub problems: Vec<String>,
    /// How many of the problems are differences from what exists.
    pub conflicts: usize,
    /// What the file has but shardmq does not, each by name. The commands leave these out.
    pub not_honoured: Vec<String>,
}

struct Trial {
    catalog: Catalog,
    import: Import,
    /// With their vhosts.
    left_out: HashSet<(Name, Destination)>,
}

impl Definitions {
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = json::decode_text(bytes)?;
        let lists: HashMap<String, &RawValue> = serde_json::from_str(&text)?;
        let entries = |name: &str| match lists.get(name) {
            Some(list) => serde_json::from_str(list.get()).ok().with_context(|| format!("\"{name}\" is not a list")),
            None => Ok(Vec::new()),
        };
        LISTS.iter().map(|(name, _)| entries(name)).collect::<Result<_, _>>().map(Self)
    }

    /// With a `vhost`, everything goes into that one, and users and the like are passed over.
    pub fn try_on(self, catalog: &Catalog, vhost: Option<&Name>) -> Import {
        let mut trial = Trial { catalog: catalog.clone(), import: Import::default(), left_out: HashSet::new() };
        let lists = LISTS.into_iter().zip(self.0).skip(if vhost.is_some() { GLOBAL_LISTS } else { 0 });
        // What the catalog has to log, it logs when the commands are applied for good.
        tracing::subscriber::with_default(NoSubscriber::new(), || {
            for ((list, reader), entries) in lists {
                for (entry, number) in entries.iter().zip(1..) {
                    if let Err(error) = trial.add(entry, reader, vhost) {
                        trial.import.problems.push(format!("entry {number} of \"{list}\": {error:#}"));
                    }
                }
            }
        });
        trial.import
    }
}

impl Trial {
    fn add(&mut self, entry: &RawValue, reader: Reader, vhost: Option<&Name>) -> anyhow::Result<()> {
        let mut fields: Object = serde_json::from_str(entry.get()).ok().context("it is not an object")?;
        fields.extend(vhost.map(|vhost| ("vhost".into(), vhost.to_string().into())));
        let name = fields.get("name").and_then(Json::as_str).map(|name| format!("'{}'", ShortStr::truncated(name)));
        let commands = reader(self, fields).map_err(|error| name.into_iter().fold(error, anyhow::Error::context))?;
        for command in commands {
            self.catalog.apply(&command, &mut Vec::new()).map_err(|refusal| self.explain(&command, &refusal))?;
            self.import.commands.push(command);
        }
        Ok(())
    }

    fn explain(&mut self, command: &Command, refusal: &Exception) -> anyhow::Error {
        let vhost = |name| self.catalog.vhost(name).ok();
        let exists = match command {
            Command::Put(Record::Policy(policy)) => return anyhow::anyhow!("'{}': {}", policy.name, refusal.detail()),
            Command::DeclareQueue(spec) => {
                vhost(&spec.vhost).is_some_and(|it| it.find_queue(spec.name.as_short()).is_some())
            }
            Command::DeclareExchange(spec) => {
                vhost(&spec.vhost).is_some_and(|it| it.find_exchange(spec.name.as_short()).is_some())
            }
            _ => false,
        };
        self.import.conflicts += usize::from(exists);
        anyhow::anyhow!("{}{}", if exists { "conflict: " } else { "" }, refusal.detail())
    }

    fn policy(&mut self, fields: Object, kind: PolicyKind) -> anyhow::Result<Vec<Command>> {
        let policy = entries::policy(fields, kind)?;
        let is_unknown = |key: &[u8]| !str::from_utf8(key).is_ok_and(Policy::has_key);
        let unknown: Vec<_> =
            policy.definition.as_table().iter().map(|(key, _)| key).filter(|key| is_unknown(key.as_bytes())).collect();
        for key in &unknown {
            self.import.not_honoured.push(format!("'{key}' of policy '{}' in vhost '{}'", policy.name, policy.vhost));
        }
        let definition = policy.definition.as_table().without(is_unknown);
        if !unknown.is_empty() && definition == Default::default() {
            return Ok(Vec::new());
        }
        Ok(vec![Command::Put(Record::Policy(Arc::new(Policy { definition, ..policy })))])
    }

    fn exchange(&mut self, fields: Object) -> anyhow::Result<Vec<Command>> {
        let (kind, vhost, name) = (text(&fields, "type")?, text(&fields, "vhost")?, text(&fields, "name")?);
        // Plugins name their types so.
        if kind.as_bytes().starts_with(b"x-") && ExchangeKind::named(kind.as_short()).is_err() {
            return Ok(self.leave_out(&format!("{kind} exchange"), vhost, Destination::Exchange(name)));
        }
        if name.as_bytes().starts_with(RABBITMQS_OWN) {
            return Ok(Vec::new());
        }
        Ok(vec![Command::DeclareExchange(entries::exchange(fields)?)])
    }

    fn queue(&mut self, fields: Object) -> anyhow::Result<Vec<Command>> {
        let spec = entries::queue(fields)?;
        Ok(match spec.arguments.as_table().get("x-queue-type") == Some(Value::text("stream")) {
            true => self.leave_out("stream", spec.vhost, Destination::Queue(spec.name)),
            false => vec![Command::DeclareQueue(Arc::new(spec))],
        })
    }

    fn binding(&mut self, fields: Object) -> anyhow::Result<Vec<Command>> {
        let (vhost, binding) = entries::binding(fields)?;
        let ends = [Destination::Exchange(binding.source.clone()), binding.destination.clone()];
        let is_missing =
            |name: &Name| self.catalog.vhost(&vhost).is_ok_and(|it| it.find_exchange(name.as_short()).is_none());
        let is_rabbitmqs_own = binding.source.as_bytes().starts_with(RABBITMQS_OWN) && is_missing(&binding.source);
        if is_rabbitmqs_own || ends.into_iter().any(|end| self.left_out.contains(&(vhost.clone(), end))) {
            let (source, destination) = (&binding.source, binding.destination.name());
            self.import.not_honoured.push(format!("binding from '{source}' to '{destination}' in vhost '{vhost}'"));
            return Ok(Vec::new());
        }
        Ok(vec![Command::Bind { vhost, binding }])
    }

    fn parameter(&mut self, mut fields: Object) -> anyhow::Result<Vec<Command>> {
        let (component, vhost) = (text(&fields, "component")?, text(&fields, "vhost")?);
        match (component.as_bytes(), fields.remove("value").unwrap_or_default()) {
            (b"vhost-limits", maxima) => entries::limits(Limit::OF_VHOSTS, &vhost, maxima),
            (b"operator_policy", Json::Object(policy)) => {
                self.policy(policy.into_iter().chain(fields).collect(), PolicyKind::Operator)
            }
            _ => {
                self.import.not_honoured.push(format!("{component} '{}' in vhost '{vhost}'", text(&fields, "name")?));
                Ok(Vec::new())
            }
        }
    }

    fn leave_out(&mut self, kind: &str, vhost: Name, what: Destination) -> Vec<Command> {
        self.import.not_honoured.push(format!("{kind} '{}' in vhost '{vhost}'", what.name()));
        self.left_out.insert((vhost, what));
        Vec::new()
    }
}

fn text(fields: &Object, name: &str) -> anyhow::Result<Name> {
    let text = fields.get(name).and_then(Json::as_str).with_context(|| format!("expected a string `{name}`"))?;
    Ok(Text::try_from(text.to_owned())?.0)
}
