//! Dry-runs a definitions file on a copy of the catalog, and reports everything that is wrong or would have no effect.

use std::{
    collections::{HashMap, HashSet},
    mem,
    ops::Range,
    sync::Arc,
};

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value as Json, value::RawValue};
use tracing::subscriber::NoSubscriber;

use super::{
    Definitions, entries, export,
    file::List,
    ignored::{is_empty, unknown_fields},
    preview::Progress,
};
use crate::{
    admin::{
        exact_json,
        json::{Object, Text},
    },
    amqp::{ShortStr, Table, Value},
    catalog::{Catalog, Command, Conflicts, Destination, Limit, PolicyKind, Reach, Record, Resource},
    model::{Error, FeatureLevel, Name},
    routing::{DELAYED_TYPE, ExchangeKind},
};

/// RabbitMQ creates exchanges with this prefix for its logs and events. `rabbitmqctl` exports them, but its API does
/// not.
const RABBITMQ_INTERNAL_PREFIX: &[u8] = b"amq.rabbitmq.";

#[derive(Default)]
pub struct Import {
    /// The commands are valid only if there are no problems.
    pub commands: Vec<Command>,
    pub problems: Vec<String>,
    /// How many of the problems are conflicts with existing objects.
    pub conflicts: usize,
    /// Names each part of the file that the commands leave out, or that has no effect.
    pub not_honoured: Vec<String>,
    /// The exchanges that RabbitMQ created for itself. Every `rabbitmqctl` export has one that no operator defined, so
    /// these are only logged.
    built_in: Vec<String>,
    /// What each entry of the file added to the commands and problems.
    pub(super) entries: Vec<(List, Range<Progress>)>,
}

struct DryRun {
    catalog: Catalog,
    import: Import,
    /// With this, a queue or exchange that exists with other settings is left as it is, and reported as not honoured.
    skipped_conflicts: Option<Conflicts>,
    /// Describes the entry that is being read, for messages.
    location: String,
    /// The queues and exchanges that were skipped, with their vhosts.
    left_out: HashSet<(Name, Destination)>,
    /// The queues and exchanges of invalid entries. Their bindings would only repeat the problem.
    invalid: HashSet<(Name, Destination)>,
    /// Each record that the file has set so far, by key, with the location of its entry.
    records: HashMap<Vec<u8>, (Vec<u8>, String)>,
    /// These are deferred until the file's own queues exist.
    vhost_limits: Vec<Command>,
}

impl Definitions {
    /// Given a `vhost`, everything is imported into it, and broker-wide lists such as users are left out.
    pub fn dry_run(self, catalog: &Catalog, vhost: Option<&Name>) -> Import {
        DryRun::new(catalog).run(vec![self], vhost)
    }
}

impl Import {
    /// Takes the files as one, so each may refer to what another defines. A conflict is no problem here, because it
    /// would keep the broker from starting.
    pub fn at_start_up(files: Vec<Definitions>, catalog: &Catalog) -> Self {
        DryRun { skipped_conflicts: Some(Conflicts::default()), ..DryRun::new(catalog) }.run(files, None)
    }

    pub fn log_built_in(&self) {
        for exchange in &self.built_in {
            tracing::info!(exchange, "the import passes over an exchange that RabbitMQ makes for itself");
        }
    }
}

impl DryRun {
    fn new(catalog: &Catalog) -> Self {
        Self {
            catalog: catalog.clone(),
            import: Import::default(),
            skipped_conflicts: None,
            location: String::new(),
            left_out: HashSet::new(),
            invalid: HashSet::new(),
            records: HashMap::new(),
            vhost_limits: Vec::new(),
        }
    }

    fn run(mut self, mut files: Vec<Definitions>, vhost: Option<&Name>) -> Import {
        // Logging is off for the dry run. The catalog logs when the commands are really applied.
        tracing::subscriber::with_default(NoSubscriber::new(), || {
            for file in &mut files {
                self.import.not_honoured.extend(file.repeated_keys.iter().map(|key| file.locate(key)));
                self.location = file.locate("the file");
                let result = self.add_others(mem::take(&mut file.others), vhost);
                self.note_problem(result);
            }
            for list in List::ALL {
                if list == List::Parameters {
                    self.add_vhost_limits();
                }
                for file in &mut files {
                    self.add_list(list, file, vhost);
                }
            }
        });
        self.import
    }

    fn add_list(&mut self, list: List, file: &mut Definitions, vhost: Option<&Name>) {
        let entries = file.take_entries(list);
        if vhost.is_some() && list.is_global() {
            if !entries.is_empty() {
                self.import.not_honoured.push(format!("\"{}\", as the import is into one vhost", list.name()));
            }
            self.import.note_entries(list, entries.len(), self.import.progress());
            return;
        }
        for (entry, number) in entries.iter().zip(1..) {
            self.location = file.locate(&format!("entry {number} of \"{}\"", list.name()));
            let start = self.import.progress();
            let result = self.add(list, entry, vhost);
            self.note_problem(result);
            self.import.note_entries(list, 1, start);
        }
    }

    fn add(&mut self, list: List, entry: &RawValue, vhost: Option<&Name>) -> anyhow::Result<()> {
        let mut fields: Object = serde_json::from_str(entry.get()).ok().context("it is not an object")?;
        self.note_unknown(&fields, list.fields());
        if let Some(name) = exact_json::first_rounded(entry.get()) {
            let field = format!("\"{}\" in {}", ShortStr::truncated(&name), self.location);
            self.import.not_honoured.push(format!("the exact value of {field} (over 64 signed bits, so rounded)"));
        }
        if let Some(vhost) = vhost {
            fields.insert("vhost".into(), vhost.to_string().into());
        }
        let name = fields.get("name").and_then(Json::as_str).map(|name| format!("'{}'", ShortStr::truncated(name)));
        let declared = declared_by(list, &fields);
        let commands = self.read(list, fields).map_err(|error| match name {
            Some(name) => error.context(name),
            None => error,
        });
        commands.and_then(|commands| self.apply(commands)).inspect_err(|_| self.invalid.extend(declared))
    }

    fn read(&mut self, list: List, fields: Object) -> anyhow::Result<Vec<Command>> {
        match list {
            List::Vhosts => self.vhost(fields),
            List::Users => self.user(fields),
            List::Permissions => Ok(vec![Command::Put(entries::permission(fields)?)]),
            List::TopicPermissions => Ok(vec![Command::Put(entries::topic_permission(fields)?)]),
            List::GlobalParameters => Ok(vec![Command::Put(entries::global_parameter(fields)?)]),
            List::Policies => self.policy(fields, PolicyKind::User),
            List::Exchanges => self.exchange(fields),
            List::Queues => self.queue(fields),
            List::Bindings => self.binding(fields),
            List::Parameters => self.parameter(fields),
        }
    }

    /// A single-vhost export describes its vhost at the top level. The target vhost keeps its own description, tags and
    /// default queue type.
    fn add_others(&mut self, mut fields: Object, vhost: Option<&Name>) -> anyhow::Result<()> {
        let Some(vhost) = vhost else {
            self.note_unknown(&fields, &[]);
            return Ok(());
        };
        if let Some(Json::Object(metadata)) = fields.get("metadata").cloned() {
            fields.remove("metadata");
            fields = metadata.into_iter().chain(fields).collect();
        }
        let present = export::vhost(self.catalog.vhost(vhost)?);
        fields.retain(|name, value| present[name] != *value && *value != "undefined");
        self.take_limits(&mut fields, vhost)?;
        if fields.get("protected_from_deletion") == Some(&Json::Bool(true)) {
            fields.remove("protected_from_deletion");
            self.apply(vec![Command::Put(Record::VhostProtection(vhost.clone()))])?;
        }
        self.note_unknown(&fields, &[]);
        Ok(())
    }

    fn add_vhost_limits(&mut self) {
        self.location = "a vhost's \"limits\"".into();
        let limits = mem::take(&mut self.vhost_limits);
        let result = self.apply(limits);
        self.note_problem(result);
    }

    fn apply(&mut self, commands: Vec<Command>) -> anyhow::Result<()> {
        for command in commands {
            if let Some(conflicts) = &mut self.skipped_conflicts
                && let Some(conflict) = conflicts.find(&command, &self.catalog)
            {
                let (location, detail) = (&self.location, conflict.detail());
                self.import.not_honoured.push(format!("{location}: conflict, so the existing one is kept: {detail}"));
                continue;
            }
            self.catalog.apply(&command, &mut Vec::new()).map_err(|refusal| self.explain(&command, &refusal))?;
            if let Command::Put(record) = &command {
                self.note_replaced(record);
            }
            self.import.commands.push(command);
        }
        Ok(())
    }

    fn note_problem(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            self.import.problems.push(format!("{}: {error:#}", self.location));
        }
    }

    /// Values are not quoted, since one may be a password in the wrong field.
    fn note_unknown(&mut self, fields: &Object, known: &[&str]) {
        for name in unknown_fields(fields, known) {
            self.note_field(name);
        }
    }

    fn note_field(&mut self, name: &str) {
        self.import.not_honoured.push(format!("\"{}\" of {}", ShortStr::truncated(name), self.location));
    }

    fn note_replaced(&mut self, record: &Record) {
        let encoded = record.encode();
        let replaced = self.records.insert(record.key(), (encoded.clone(), self.location.clone()));
        if let Some((earlier, location)) = replaced
            && earlier != encoded
        {
            self.import.not_honoured.push(format!("what {location} sets and {} sets again", self.location));
        }
    }

    /// Reports arguments that would be ignored: a redeclaration compares only some arguments, and changes none.
    fn note_arguments(&mut self, of: Resource<'_>, given: Table<'_>, present: Table<'_>) {
        for (name, value) in given.iter() {
            let is_present = present.get(name.as_bytes()).is_some_and(|it| it.is_equivalent(value));
            if !is_present && name != "x-queue-type" {
                self.import.not_honoured.push(format!("argument '{name}' of {of}, which exists with other arguments"));
            }
        }
    }

    fn explain(&mut self, command: &Command, refusal: &Error) -> anyhow::Error {
        if let Command::Put(Record::Policy(policy) | Record::TypedPolicy(policy)) = command {
            return anyhow::anyhow!("'{}': {}", policy.name, refusal.detail());
        }
        let exists = self.catalog.conflict_with(command).is_some();
        if exists {
            self.import.conflicts += 1;
        }
        anyhow::anyhow!("{}{}", if exists { "conflict: " } else { "" }, refusal.detail())
    }

    fn vhost(&mut self, mut fields: Object) -> anyhow::Result<Vec<Command>> {
        match fields.get("metadata") {
            Some(Json::Object(metadata)) => {
                let read = ["description", "tags", "default_queue_type", "protected_from_deletion"];
                self.note_unknown(metadata, &read);
            }
            Some(other) if !is_empty(other) => self.note_field("metadata"),
            _ => {}
        }
        let name = text(&fields, "name")?;
        self.take_limits(&mut fields, &name)?;
        entries::vhost(fields, &self.catalog)
    }

    fn user(&mut self, mut fields: Object) -> anyhow::Result<Vec<Command>> {
        if fields.get("limits").is_some_and(|limits| !limits.is_object() && !is_empty(limits)) {
            self.note_field("limits");
        }
        // Files that are written by hand often have a word in place of the hash, and the password is set later.
        if entries::has_placeholder_hash(&fields) {
            fields.remove("password_hash");
            let name = text(&fields, "name")?;
            self.import.not_honoured.push(format!(
                "\"password_hash\" of user '{name}', which has the wrong length for a hash; the user has no password"
            ));
        }
        entries::user(fields, None)
    }

    fn take_limits(&mut self, fields: &mut Object, vhost: &Name) -> anyhow::Result<()> {
        let mut maxima = fields.remove("limits").unwrap_or_default();
        // `rabbitmqctl` writes them as a list of pairs.
        if let Ok(pairs) = Vec::<(String, Json)>::deserialize(&maxima) {
            maxima = Json::from_iter(pairs);
        }
        if maxima.is_object() {
            self.vhost_limits.extend(entries::limits(Limit::OF_VHOSTS, vhost, maxima).context("limits")?);
        } else if !is_empty(&maxima) {
            self.note_field("limits");
        }
        Ok(())
    }

    /// A policy is kept even if it has unsupported keys. Otherwise a policy of lower priority would apply to its
    /// queues.
    fn policy(&mut self, fields: Object, kind: PolicyKind) -> anyhow::Result<Vec<Command>> {
        let reach = if fields.get("legacy_reach") == Some(&Json::Bool(true)) { Reach::Legacy } else { Reach::ByType };
        let policy = entries::policy(fields, kind)?;
        for key in policy.unsupported_keys() {
            let of = Resource::policy(&policy.vhost, policy.name.as_short());
            self.import.not_honoured.push(format!("'{key}' of {of} (kept, with no effect)"));
        }
        Ok(vec![Command::Put(Arc::new(policy).record(reach))])
    }

    fn exchange(&mut self, fields: Object) -> anyhow::Result<Vec<Command>> {
        let (kind, vhost, name) = (text(&fields, "type")?, text(&fields, "vhost")?, text(&fields, "name")?);
        // A file that was put together from the API's lists has the default exchange too.
        if name.as_bytes().is_empty() {
            return Ok(Vec::new());
        }
        // The exchange types of plugins start with `x-`.
        if kind.as_bytes().starts_with(b"x-") && ExchangeKind::named(kind.as_short()).is_err() {
            return Ok(self.leave_out(&format!("{kind} exchange"), vhost, Destination::Exchange(name)));
        }
        let existing = self.catalog.vhost(&vhost).ok().and_then(|it| it.find_exchange(name.as_short()));
        let existing = existing.map(|exchange| exchange.spec.clone());
        if name.as_bytes().starts_with(RABBITMQ_INTERNAL_PREFIX) {
            if existing.is_none() {
                self.import.built_in.push(Resource::exchange(&vhost, name.as_short()).to_string());
            }
            return Ok(Vec::new());
        }
        let spec = entries::exchange(fields)?;
        if spec.resource().is_reserved() && existing.as_ref().is_none_or(|it| it.check_equivalent(&spec).is_err()) {
            if existing.is_none() {
                return Ok(self.leave_out("exchange with the reserved name", vhost, Destination::Exchange(name)));
            }
            self.import.not_honoured.push(format!("the settings of the built-in {}", spec.resource()));
            return Ok(Vec::new());
        }
        // A delayed exchange may match as one of those types does.
        if spec.kind.matching(spec.arguments.as_table()).is_err() {
            let what = format!("{kind} exchange (without an {DELAYED_TYPE} that shardmq has)");
            return Ok(self.leave_out(&what, vhost, Destination::Exchange(name)));
        }
        if let Some(existing) = existing.filter(|it| it.check_equivalent(&spec).is_ok()) {
            self.note_arguments(spec.resource(), spec.arguments.as_table(), existing.arguments.as_table());
        }
        Ok(vec![Command::DeclareExchange(spec)])
    }

    fn queue(&mut self, mut fields: Object) -> anyhow::Result<Vec<Command>> {
        let stated_type = fields.remove("type").filter(|it| !is_empty(it) && *it != "undefined");
        let spec = Arc::new(entries::queue(fields)?);
        if spec.arguments.as_table().get("x-queue-type") == Some(Value::text("stream")) {
            return Ok(self.leave_out("stream", spec.vhost.clone(), Destination::Queue(spec.name.clone())));
        }
        let vhost = self.catalog.vhost(&spec.vhost).map_err(|refusal| anyhow::anyhow!("{}", refusal.detail()))?;
        let typed = vhost.with_default_type(spec.clone());
        let existing = vhost.find_queue(spec.name.as_short()).map(|queue| queue.spec.clone());
        // An export has the durable queues that the broker named.
        if existing.is_none() && spec.resource().is_reserved() && !spec.name.as_bytes().starts_with(b"amq.gen-") {
            let queue = Destination::Queue(spec.name.clone());
            return Ok(self.leave_out("queue with the reserved name", spec.vhost.clone(), queue));
        }
        if let Some(existing) = existing.filter(|it| self.catalog.check_redeclaration(it, &typed).is_ok()) {
            self.note_arguments(spec.resource(), spec.arguments.as_table(), existing.arguments.as_table());
        }
        // As in RabbitMQ, only the argument chooses the type. Some releases write it as `rabbit_quorum_queue`.
        let real_type = export::queue_type(typed.is_quorum());
        if stated_type.is_some_and(|stated| !stated.as_str().unwrap_or_default().contains(real_type)) {
            self.import
                .not_honoured
                .push(format!("\"type\" of {}, which is {real_type}; set x-queue-type", spec.resource()));
        }
        Ok(vec![Command::DeclareQueue(spec)])
    }

    fn binding(&mut self, fields: Object) -> anyhow::Result<Vec<Command>> {
        let (vhost, binding) = entries::binding(fields)?;
        // The API lists the binding that each queue has to the default exchange.
        let is_from_default = binding.source.as_bytes().is_empty();
        if is_from_default && binding.destination == Destination::Queue(binding.routing_key.clone()) {
            return Ok(Vec::new());
        }
        let ends = [Destination::Exchange(binding.source.clone()), binding.destination.clone()];
        if ends.iter().any(|end| self.invalid.contains(&(vhost.clone(), end.clone()))) {
            return Ok(Vec::new());
        }
        let is_missing =
            |name: &Name| self.catalog.vhost(&vhost).is_ok_and(|it| it.find_exchange(name.as_short()).is_none());
        let is_rabbitmq_internal =
            binding.source.as_bytes().starts_with(RABBITMQ_INTERNAL_PREFIX) && is_missing(&binding.source);
        let is_too_new =
            binding.is_from_event_exchange(&vhost) && self.catalog.feature_level() < FeatureLevel::SAFE_DEFAULTS;
        if is_from_default
            || is_rabbitmq_internal
            || is_too_new
            || ends.into_iter().any(|end| self.left_out.contains(&(vhost.clone(), end)))
        {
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
                self.note_unknown(&policy, List::Policies.fields());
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

/// Returns the queue or exchange that an entry declares, with its vhost.
fn declared_by(list: List, fields: &Object) -> Option<(Name, Destination)> {
    let destination = match list {
        List::Queues => Destination::Queue,
        List::Exchanges => Destination::Exchange,
        _ => return None,
    };
    Some((text(fields, "vhost").ok()?, destination(text(fields, "name").ok()?)))
}

fn text(fields: &Object, name: &str) -> anyhow::Result<Name> {
    let text = fields.get(name).and_then(Json::as_str).with_context(|| format!("expected a string `{name}`"))?;
    Ok(Text::try_from(text.to_owned())?.0)
}
