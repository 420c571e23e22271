//! Describes a change of the catalog as events. A password, its hash and a global parameter's value are never read.

use std::{collections::HashSet, sync::Arc};

use super::{Actor, AuditEvent, Class};
use crate::{
    amqp::{ShortStr, TableBuf, Value},
    catalog::{
        Binding, Catalog, Command, Destination, ExchangeSpec, Limit, PasswordHash, Policy, PolicyKind, QueueSpec,
        Record, Scope, User, Vhost,
    },
    model::Name,
};

struct Change<'a> {
    before: &'a Catalog,
    after: &'a Catalog,
    by: &'a Actor,
    events: Vec<AuditEvent>,
    /// This has the key and the holder of each event about limits so far.
    reported_limits: HashSet<(&'static str, Name)>,
}

/// Lists what a command has changed. Declaring what exists and deleting what does not are no events.
pub fn events_of(command: &Command, by: &Actor, before: &Catalog, after: &Catalog) -> Vec<AuditEvent> {
    let mut change = Change { before, after, by, events: Vec::new(), reported_limits: HashSet::new() };
    match command {
        // See `AuditEvent::queue_deleted`.
        Command::DeleteQueue(address) => {
            if let Some(queue) = before.queue(*address) {
                change.queue_gone(&queue.spec);
            }
        }
        command => change.command(command),
    }
    if after.has_event_subscribers() {
        change.policies_of_queues();
    }
    change.events
}

impl Change<'_> {
    fn command(&mut self, command: &Command) {
        match command {
            Command::All(commands) => commands.iter().for_each(|command| self.command(command)),
            Command::Put(record) => self.put(record),
            Command::Remove(record) => self.remove(record),
            Command::DeclareExchange(spec) if !has_exchange(self.before, &spec.vhost, &spec.name) => {
                self.events.push(self.exchange_created(spec, Class::Topology));
            }
            Command::DeleteExchange { vhost, name, .. } => self.exchanges_gone(vhost, vec![name.clone()], Vec::new()),
            Command::DeclareQueue(spec) => self.declare_queue(spec),
            Command::DeleteQueue(address) => {
                if let Some(queue) = self.before.queue(*address) {
                    self.queue_gone(&queue.spec);
                    self.events.extend(AuditEvent::queue_deleted(&queue.spec, self.by));
                }
            }
            Command::Bind { vhost, binding } if !has_binding(self.before, vhost, binding) => {
                self.events.push(self.of_binding("binding.created", vhost, binding));
            }
            Command::Unbind { vhost, binding } if has_binding(self.before, vhost, binding) => {
                self.exchanges_gone(vhost, Vec::new(), vec![binding.clone()]);
            }
            // RabbitMQ has no event for the others, and the trail has the HTTP request that caused them.
            _ => {}
        }
    }

    fn put(&mut self, record: &Record) {
        match record {
            Record::Vhost(spec) => self.put_vhost(&spec.name),
            Record::VhostProtection(vhost) => self.change_switch(vhost, |vhost| vhost.is_protected),
            Record::VhostTracing(vhost) => self.change_switch(vhost, |vhost| vhost.is_traced),
            Record::User(user) => self.put_user(user),
            Record::Permission(it) => {
                let event = self.of_permission("permission.created", &it.vhost, &it.user);
                self.events
                    .push(event.text("configure", &it.configure).text("write", &it.write).text("read", &it.read));
            }
            Record::TopicPermission(it) => {
                let event = self.of_permission("topic.permission.created", &it.vhost, &it.user);
                self.events.push(event.name("exchange", &it.exchange).text("write", &it.write).text("read", &it.read));
            }
            Record::Policy(policy) | Record::TypedPolicy(policy) => self.put_policy(policy),
            Record::Limit { limit, of, .. } => self.change_limit(*limit, of),
            Record::Parameter { name, .. } => {
                self.events.push(self.event("parameter.set").text("component", "global").name("name", name));
            }
            _ => {}
        }
    }

    fn remove(&mut self, record: &Record) {
        let event = match record {
            Record::Vhost(spec) => return self.remove_vhost(&spec.name),
            Record::VhostProtection(vhost) => return self.change_switch(vhost, |vhost| vhost.is_protected),
            Record::VhostTracing(vhost) => return self.change_switch(vhost, |vhost| vhost.is_traced),
            Record::Limit { limit, of, .. } => return self.change_limit(*limit, of),
            Record::User(user) if self.before.user(user.name.as_short()).is_some() => {
                self.event("user.deleted").name("name", &user.name)
            }
            Record::Permission(it) => self.of_permission("permission.deleted", &it.vhost, &it.user),
            Record::TopicPermission(it) => {
                self.of_permission("topic.permission.deleted", &it.vhost, &it.user).name("exchange", &it.exchange)
            }
            Record::Policy(policy) | Record::TypedPolicy(policy) => {
                let mut key = "policy.cleared";
                if policy.kind == PolicyKind::Operator {
                    self.events.push(self.of_parameter(
                        "parameter.cleared",
                        "operator_policy",
                        &policy.vhost,
                        &policy.name,
                    ));
                    key = "operator.policy.cleared";
                }
                self.event(key).name("vhost", &policy.vhost).name("name", &policy.name)
            }
            Record::Parameter { name, .. } => {
                self.event("parameter.cleared").text("component", "global").name("name", name)
            }
            _ => return,
        };
        self.events.push(event);
    }

    fn put_vhost(&mut self, name: &Name) {
        let Ok(vhost) = self.after.vhost(name) else { return };
        match self.before.vhost(name) {
            Ok(earlier) => {
                let settings =
                    |it: &Vhost| (it.defaults_to_quorum, it.notes.description.clone(), it.notes.tags.clone());
                if settings(earlier) != settings(vhost) {
                    self.events.push(self.of_vhost("vhost.updated", vhost));
                }
            }
            Err(_) => {
                for exchange in vhost.exchanges().filter(|it| it.spec.resource().is_reserved()) {
                    self.events.push(self.exchange_created(&exchange.spec, Class::Activity));
                }
                self.events.push(self.of_vhost("vhost.created", vhost));
            }
        }
    }

    fn change_switch(&mut self, name: &Name, is_on: fn(&Vhost) -> bool) {
        if let (Ok(earlier), Ok(vhost)) = (self.before.vhost(name), self.after.vhost(name))
            && is_on(earlier) != is_on(vhost)
        {
            self.events.push(self.of_vhost("vhost.updated", vhost));
        }
    }

    /// The vhost's contents are only published, or they would crowd other deletions out of the log.
    fn remove_vhost(&mut self, name: &Name) {
        let Ok(vhost) = self.before.vhost(name) else { return };
        if self.after.has_event_subscribers() {
            let permissions = vhost.grants().filter_map(|grants| grants.permission());
            let mut contents: Vec<_> =
                permissions.map(|it| self.of_permission("permission.deleted", name, &it.user)).collect();
            contents.extend(vhost.queues().filter_map(|queue| AuditEvent::queue_deleted(&queue.spec, self.by)));
            contents.extend(vhost.exchanges().map(|exchange| self.exchange_deleted(name, &exchange.spec.name)));
            self.events.extend(contents.into_iter().map(|event| AuditEvent { class: Class::Activity, ..event }));
        }
        self.events.push(self.event("vhost.deleted").name("name", name));
    }

    fn put_user(&mut self, user: &User) {
        let key = match self.before.user(user.name.as_short()) {
            None => Some("user.created"),
            Some(earlier) if earlier.password == user.password => None,
            Some(_) if user.password == PasswordHash::None => Some("user.password.cleared"),
            Some(_) => Some("user.password.changed"),
        };
        self.events.extend(key.map(|key| self.event(key).name("name", &user.name)));
        self.events.push(self.event("user.tags.set").name("name", &user.name).list("tags", &user.tags));
    }

    fn put_policy(&mut self, policy: &Policy) {
        if policy.kind == PolicyKind::Operator {
            let value = with_policy(self.event("parameter.set"), policy).headers;
            let event = self.of_parameter("parameter.set", "operator_policy", &policy.vhost, &policy.name);
            self.events.push(event.table("value", value.as_table()));
        }
        let event = self.event("policy.set").name("vhost", &policy.vhost).name("name", &policy.name);
        self.events.push(with_policy(event, policy));
    }

    fn policies_of_queues(&mut self) {
        for address in self.after.queues_to_reconfigure(self.before) {
            let (Some(earlier), Some(queue)) = (self.before.queue(address), self.after.queue(address)) else {
                continue;
            };
            let [was, is] = [earlier, queue].map(|it| it.rules.policies[PolicyKind::User as usize].as_ref());
            let event = match is {
                _ if was.map(Arc::as_ptr) == is.map(Arc::as_ptr) => continue,
                Some(policy) => with_policy(AuditEvent::of_queue("queue.policy.updated", &queue.spec, self.by), policy),
                None => AuditEvent::of_queue("queue.policy.cleared", &queue.spec, self.by),
            };
            self.events.push(AuditEvent { class: Class::Activity, ..event });
        }
    }

    /// The event has all the limits that now apply, so one that was removed is absent.
    fn change_limit(&mut self, changed: Limit, of: &Name) {
        let max = self.after.limit(changed, of);
        let is_of_vhost = Limit::OF_VHOSTS.contains(&changed);
        let key = match max {
            _ if is_of_vhost => "vhost.limits.set",
            Some(_) => "user.limits.set",
            None => "user.limits.cleared",
        };
        if max == self.before.limit(changed, of) || !self.reported_limits.insert((key, of.clone())) {
            return;
        }
        let known = if is_of_vhost { Limit::OF_VHOSTS } else { Limit::OF_USERS };
        let maxima: Vec<_> = known.iter().filter_map(|it| Some((it.name(), self.after.limit(*it, of)?))).collect();
        let event = if is_of_vhost {
            let entry = |(name, max): &(&'static str, u64)| {
                (ShortStr::truncated(name), Value::I64((*max).try_into().unwrap_or(i64::MAX)))
            };
            let value = TableBuf::from_iter(maxima.iter().map(entry));
            let parameter = self.of_parameter("parameter.set", "vhost-limits", of, &"limits".into());
            self.events.push(parameter.table("value", value.as_table()));
            self.event(key).name("vhost", of)
        } else {
            self.event(key).name("username", of)
        };
        let event = event.text("name", "limits");
        self.events.push(maxima.into_iter().fold(event, |event, (name, max)| event.number(name, max)));
    }

    fn declare_queue(&mut self, declared: &QueueSpec) {
        let find =
            |catalog: &Catalog| catalog.vhost(&declared.vhost).ok()?.find_queue(declared.name.as_short()).cloned();
        if let (None, Some(queue)) = (find(self.before), find(self.after))
            && !queue.spec.is_reply_queue()
        {
            let event = AuditEvent::of_queue("queue.created", &queue.spec, self.by)
                .flag("durable", queue.spec.durable)
                .flag("auto_delete", queue.spec.auto_delete)
                .flag("exclusive", queue.spec.owner.is_some())
                .table("arguments", queue.spec.arguments.as_table());
            self.events.push(event);
        }
    }

    fn queue_gone(&mut self, queue: &QueueSpec) {
        let Ok(vhost) = self.before.vhost(&queue.vhost) else { return };
        let bindings = vhost.bindings_to(&Destination::Queue(queue.name.clone())).cloned().collect();
        self.exchanges_gone(&queue.vhost, Vec::new(), bindings);
    }

    /// Reports the removed `bindings`, those `exchanges` that are gone, and all that has gone with either. An
    /// auto-delete exchange goes with its last binding, and takes the bindings that lead to it along.
    fn exchanges_gone(&mut self, vhost_name: &Name, mut exchanges: Vec<Name>, mut bindings: Vec<Arc<Binding>>) {
        let Ok(vhost) = self.before.vhost(vhost_name) else { return };
        let (mut seen_bindings, mut gone) = (HashSet::new(), HashSet::new());
        let mut deletions = Vec::new();
        while !bindings.is_empty() || !exchanges.is_empty() {
            for binding in bindings.drain(..).filter(|binding| seen_bindings.insert(binding.clone())) {
                self.events.push(self.of_binding("binding.deleted", vhost_name, &binding));
                exchanges.push(binding.source.clone());
            }
            for name in exchanges.drain(..).filter(|name| !has_exchange(self.after, vhost_name, name)) {
                if let Some(exchange) = vhost.find_exchange(name.as_short()).filter(|_| gone.insert(name.clone())) {
                    deletions.push(self.exchange_deleted(vhost_name, &name));
                    bindings
                        .extend(exchange.bindings().chain(vhost.bindings_to(&Destination::Exchange(name))).cloned());
                }
            }
        }
        self.events.append(&mut deletions);
    }

    fn event(&self, key: &'static str) -> AuditEvent {
        AuditEvent::new(key, Class::Administration, self.by)
    }

    fn of_vhost(&self, key: &'static str, vhost: &Vhost) -> AuditEvent {
        self.event(key)
            .name("name", &vhost.name)
            .text("description", &vhost.notes.description)
            .list("tags", &vhost.notes.tags)
            .text("default_queue_type", if vhost.defaults_to_quorum { "quorum" } else { "classic" })
            .flag("protected_from_deletion", vhost.is_protected)
            .flag("tracing", vhost.is_traced)
    }

    fn of_permission(&self, key: &'static str, vhost: &Name, user: &Name) -> AuditEvent {
        self.event(key).name("vhost", vhost).name("user", user)
    }

    /// RabbitMQ keeps operator policies and limits as parameters, and so reports each change of them twice.
    fn of_parameter(&self, key: &'static str, component: &str, vhost: &Name, name: &Name) -> AuditEvent {
        AuditEvent::new(key, Class::Activity, self.by)
            .text("component", component)
            .name("vhost", vhost)
            .name("name", name)
    }

    fn exchange_created(&self, spec: &ExchangeSpec, class: Class) -> AuditEvent {
        let exchange = self.after.vhost(&spec.vhost).ok().and_then(|vhost| vhost.find_exchange(spec.name.as_short()));
        let policy = exchange.and_then(|it| it.policy.as_ref()).map(|policy| policy.name.clone());
        AuditEvent::new("exchange.created", class, self.by)
            .name("vhost", &spec.vhost)
            .name("name", &spec.name)
            .text("type", spec.kind.name())
            .flag("durable", spec.durable)
            .flag("auto_delete", spec.auto_delete)
            .flag("internal", spec.internal)
            .table("arguments", spec.arguments.as_table())
            .name("policy", &policy.unwrap_or_default())
    }

    fn exchange_deleted(&self, vhost: &Name, name: &Name) -> AuditEvent {
        AuditEvent::new("exchange.deleted", Class::Topology, self.by).name("vhost", vhost).name("name", name)
    }

    fn of_binding(&self, key: &'static str, vhost: &Name, binding: &Binding) -> AuditEvent {
        let kind = if matches!(binding.destination, Destination::Queue(_)) { "queue" } else { "exchange" };
        AuditEvent::new(key, Class::Topology, self.by)
            .name("vhost", vhost)
            .name("source_name", &binding.source)
            .text("source_kind", "exchange")
            .name("destination_name", binding.destination.name())
            .text("destination_kind", kind)
            .name("routing_key", &binding.routing_key)
            .table("arguments", binding.arguments.as_table())
    }
}

fn with_policy(event: AuditEvent, policy: &Policy) -> AuditEvent {
    let scope = match policy.scope {
        Scope::All => "all",
        Scope::Exchanges => "exchanges",
        Scope::Queues => "queues",
        Scope::ClassicQueues => "classic_queues",
        Scope::QuorumQueues => "quorum_queues",
        Scope::Streams => "streams",
    };
    event
        .text("pattern", &policy.pattern)
        .text("apply-to", scope)
        .number("priority", policy.priority)
        .table("definition", policy.definition.as_table())
}

fn has_exchange(catalog: &Catalog, vhost: &Name, name: &Name) -> bool {
    catalog.vhost(vhost).is_ok_and(|vhost| vhost.has_exchange(name))
}

fn has_binding(catalog: &Catalog, vhost: &Name, binding: &Arc<Binding>) -> bool {
    let source = catalog.vhost(vhost).ok().and_then(|vhost| vhost.find_exchange(binding.source.as_short()));
    source.is_some_and(|source| source.has_binding(binding))
}
