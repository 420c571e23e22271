//! Exports definitions as JSON. The HTTP API shows the same objects, with statistics added.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value as Json, json};

use super::entries::{ARGON2, DIGESTS};
use crate::{
    admin::json::{joined, of_table},
    catalog::{
        Binding, Catalog, Destination, ExchangeSpec, Limit, PasswordHash, Permission, Policy, PolicyKind, QueueSpec,
        Reach, TopicPermission, User, Vhost,
    },
    model::Name,
    protocol::amqp091::COMPATIBILITY_LEVEL,
};

/// The lists are sorted, so that the same definitions give the same file.
pub fn everything(catalog: &Catalog, cluster_name: &str) -> Json {
    let grants = || catalog.vhosts().flat_map(Vhost::grants);
    let own = json!({
        "rabbitmq_definition_format": "cluster",
        "original_cluster_name": cluster_name,
        "users": sorted(catalog.users().map(|it| user(it, catalog))),
        "vhosts": sorted(catalog.vhosts().map(vhost)),
        "permissions": sorted(grants().filter_map(|it| it.permission()).map(permission)),
        "topic_permissions": sorted(grants().flat_map(|it| it.topic_permissions()).map(topic_permission)),
        "global_parameters": sorted(global_parameters(catalog)),
    });
    joined(own, contents(&catalog.vhosts().collect::<Vec<_>>(), catalog))
}

/// The entries name no vhost, so that the export can be imported into any vhost.
pub fn one_vhost(vhost: &Vhost, catalog: &Catalog) -> Json {
    let mut contents = contents(&[vhost], catalog);
    let lists = contents.as_object_mut().into_iter().flat_map(|it| it.values_mut()).filter_map(Json::as_array_mut);
    for entry in lists.flatten().filter_map(Json::as_object_mut) {
        entry.remove("vhost");
    }
    let own = json!({
        "rabbitmq_definition_format": "single_virtual_host",
        "original_vhost_name": vhost.name.to_string(),
        "description": vhost.notes.description,
        "metadata": self::vhost(vhost)["metadata"],
        "limits": limits(Limit::OF_VHOSTS, &vhost.name, catalog),
    });
    joined(own, contents)
}

/// Exclusive queues are left out, because they end with their connections.
fn contents(vhosts: &[&Vhost], catalog: &Catalog) -> Json {
    let vhosts = || vhosts.iter().copied();
    let exchanges = vhosts().flat_map(Vhost::exchanges).filter(|it| !it.spec.resource().is_reserved());
    let queues = vhosts().flat_map(Vhost::queues).filter(|it| it.spec.owner.is_none());
    let bindings = vhosts().flat_map(|vhost| {
        let is_shared = |binding: &&_| match binding {
            Binding { destination: Destination::Queue(name), .. } => {
                vhost.queue(name.as_short()).is_ok_and(|it| it.spec.owner.is_none())
            }
            _ => true,
        };
        vhost
            .exchanges()
            .flat_map(|it| it.bindings())
            .map(|it| &**it)
            .filter(is_shared)
            .map(|it| binding(&vhost.name, it))
    });
    let mut contents = json!({
        "rabbit_version": COMPATIBILITY_LEVEL,
        "rabbitmq_version": COMPATIBILITY_LEVEL,
        "product_name": "shardmq",
        "product_version": env!("CARGO_PKG_VERSION"),
        "explanation": "Definitions exported by shardmq",
    });
    // The lists are moved in, because `json!` would copy them.
    contents["parameters"] = sorted(vhosts().flat_map(|vhost| parameters(vhost, catalog)));
    contents["policies"] = sorted(vhosts().flat_map(|vhost| policies(vhost, PolicyKind::User)));
    contents["queues"] = sorted(queues.map(|it| queue(&it.spec)));
    contents["exchanges"] = sorted(exchanges.map(|it| exchange(&it.spec)));
    contents["bindings"] = sorted(bindings);
    contents
}

fn sorted(entries: impl Iterator<Item = Json>) -> Json {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_cached_key(|entry| format!("{}{}{entry}", entry["vhost"], entry["name"]));
    Json::Array(entries)
}

pub fn user(user: &User, catalog: &Catalog) -> Json {
    let algorithm = match &user.password {
        PasswordHash::Argon2(_) => ARGON2,
        PasswordHash::Salted(digest, _) => DIGESTS.iter().find(|(_, it)| it == digest).map_or("", |(name, _)| name),
        PasswordHash::None => DIGESTS[0].0,
    };
    json!({
        "name": user.name.to_string(),
        "password_hash": BASE64_STANDARD.encode(user.password.as_bytes()),
        "hashing_algorithm": algorithm,
        "tags": user.tags,
        "limits": limits(Limit::OF_USERS, &user.name, catalog),
    })
}

pub fn vhost(vhost: &Vhost) -> Json {
    let mut metadata = json!({
        "description": vhost.notes.description,
        "tags": vhost.notes.tags,
        "default_queue_type": queue_type(vhost.defaults_to_quorum),
    });
    if vhost.is_protected {
        metadata["protected_from_deletion"] = true.into();
    }
    joined(json!({ "name": vhost.name.to_string(), "metadata": metadata }), metadata)
}

pub fn limits(limits: &[Limit], of: &Name, catalog: &Catalog) -> Json {
    limits.iter().filter_map(|limit| Some((limit.name(), catalog.limit_as_set(*limit, of)?))).collect()
}

pub fn permission(Permission { vhost, user, configure, write, read }: &Permission) -> Json {
    json!({ "vhost": vhost.to_string(), "user": user.to_string(), "configure": configure, "write": write, "read": read })
}

pub fn topic_permission(TopicPermission { vhost, user, exchange, write, read }: &TopicPermission) -> Json {
    let [vhost, user, exchange] = [vhost, user, exchange].map(Name::to_string);
    json!({ "vhost": vhost, "user": user, "exchange": exchange, "write": write, "read": read })
}

pub fn global_parameters(catalog: &Catalog) -> impl Iterator<Item = Json> {
    catalog.parameters().map(|(name, json)| json!({ "name": name.to_string(), "value": json.parse::<Json>().ok() }))
}

pub fn policies(vhost: &Vhost, kind: PolicyKind) -> impl Iterator<Item = Json> {
    vhost.policies_with_reach().filter(move |(it, _)| it.kind == kind).map(|(it, reach)| policy(it, reach))
}

pub fn policy(policy: &Policy, reach: Reach) -> Json {
    joined(policy_head(policy, reach), policy_value(policy))
}

/// RabbitMQ keeps operator policies and a vhost's limits as parameters.
pub fn parameters(vhost: &Vhost, catalog: &Catalog) -> impl Iterator<Item = Json> {
    let policies = vhost.policies_with_reach().filter(|(policy, _)| policy.kind == PolicyKind::Operator);
    let policies = policies.map(|(policy, reach)| {
        joined(policy_head(policy, reach), json!({ "component": "operator_policy", "value": policy_value(policy) }))
    });
    let limits = Some(limits(Limit::OF_VHOSTS, &vhost.name, catalog)).filter(|limits| *limits != json!({}));
    policies.chain(limits.map(|limits| {
        json!({ "vhost": vhost.name.to_string(), "component": "vhost-limits", "name": "limits", "value": limits })
    }))
}

/// `legacy_reach` lets an import give the policy the same reach as it has here. RabbitMQ ignores that field.
fn policy_head(policy: &Policy, reach: Reach) -> Json {
    let mut head = json!({ "vhost": policy.vhost.to_string(), "name": policy.name.to_string() });
    if policy.legacy_warning(reach).is_some() {
        head["legacy_reach"] = true.into();
    }
    head
}

fn policy_value(Policy { pattern, scope, priority, definition, .. }: &Policy) -> Json {
    json!({ "pattern": pattern, "apply-to": scope, "priority": priority, "definition": of_table(definition.as_table()) })
}

/// The type is always given, or a vhost's default could change it on import.
pub fn queue(spec: &QueueSpec) -> Json {
    json!({
        "vhost": spec.vhost.to_string(),
        "name": spec.name.to_string(),
        "durable": spec.durable,
        "auto_delete": spec.auto_delete,
        "arguments": joined(of_table(spec.arguments.as_table()), json!({ "x-queue-type": queue_type(spec.is_quorum()) })),
    })
}

pub fn queue_type(is_quorum: bool) -> &'static str {
    if is_quorum { "quorum" } else { "classic" }
}

pub fn exchange(spec: &ExchangeSpec) -> Json {
    json!({
        "vhost": spec.vhost.to_string(),
        "name": spec.name.to_string(),
        "type": spec.kind.name(),
        "durable": spec.durable,
        "auto_delete": spec.auto_delete,
        "internal": spec.internal,
        "arguments": of_table(spec.arguments.as_table()),
    })
}

pub fn binding(vhost: &Name, binding: &Binding) -> Json {
    json!({
        "vhost": vhost.to_string(),
        "source": binding.source.to_string(),
        "destination": binding.destination.name().to_string(),
        "destination_type": if matches!(binding.destination, Destination::Queue(_)) { "queue" } else { "exchange" },
        "routing_key": binding.routing_key.to_string(),
        "arguments": of_table(binding.arguments.as_table()),
    })
}
