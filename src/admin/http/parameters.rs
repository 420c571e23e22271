//! Limits, global parameters and vhost parameters. The last are RabbitMQ's other route to limits and operator policies.

use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, auth::Role, policies};
use crate::{
    admin::definitions::{entries, export},
    catalog::{Catalog, Command, Limit, PolicyKind, Record},
    model::Name,
};

pub(super) async fn list_limits(call: Call, limits: &'static [Limit]) -> ApiResult {
    let (holder, sees_all) = (limits[0].holder(), call.has_role(Role::Monitoring));
    let names: Vec<_> = if limits != Limit::OF_VHOSTS {
        call.catalog.users().map(|user| &user.name).filter(|name| sees_all || **name == call.user.name).collect()
    } else if sees_all {
        call.catalog.vhosts().map(|vhost| &vhost.name).collect()
    } else {
        call.vhosts()?.into_iter().map(|vhost| &vhost.name).collect()
    };
    // A user who may not see every name learns nothing about which exist.
    if sees_all && call.part(holder).is_some_and(|wanted| !names.iter().any(|name| name.as_short() == wanted)) {
        return Err(ApiError::not_found());
    }
    let named = names.into_iter().filter(|name| call.part(holder).is_none_or(|wanted| name.as_short() == wanted));
    let rows =
        named.map(|name| json!({ holder: name.to_string(), "value": export::limits(limits, name, &call.catalog) }));
    let rows = rows.filter(|row| row["value"] != json!({})).collect();
    call.list(rows).await
}

pub(super) async fn put_limit(call: Call, limits: &'static [Limit]) -> ApiResult {
    let value = call.fields()?.remove("value").ok_or_else(|| ApiError::bad_request("the body has no \"value\""))?;
    let maxima = json!({ call.part("name").unwrap_or_default(): value });
    let commands = entries::limits(limits, &call.name(limits[0].holder()), maxima);
    let commands = commands.map_err(|error| ApiError::from(error).of_validation())?;
    call.change(call.catalog.fit_to_level(Command::All(commands))).await
}

pub(super) async fn delete_limit(call: Call, limits: &'static [Limit]) -> ApiResult {
    let limit = entries::limit_named(limits, call.part("name").unwrap_or_default())?;
    call.change(removal(limit, &call.name(limit.holder()))).await
}

pub(super) async fn list(call: Call) -> ApiResult {
    call.list(parameters(&call)?).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    call.show(parameters(&call)?.pop())
}

/// Both components cap what a policymaker may do, so only an administrator changes them.
pub(super) async fn put(call: Call) -> ApiResult {
    Role::Administrator.check(&call.user)?;
    put_component(call).await.map_err(ApiError::of_validation)
}

async fn put_component(call: Call) -> ApiResult {
    let (vhost, mut fields) = (&call.vhost()?.name, call.fields()?);
    match (call.part("component").unwrap_or_default(), fields.remove("value").unwrap_or_default()) {
        ("operator_policy", Json::Object(policy)) => {
            policies::put_fields(&call, policy.into_iter().chain(fields).collect(), PolicyKind::Operator).await
        }
        ("operator_policy", _) => Err(ApiError::bad_request("the field 'value' must be an object")),
        ("vhost-limits", maxima) => {
            let commands =
                [no_limits(vhost, &call.catalog), entries::limits(Limit::OF_VHOSTS, vhost, maxima)?].concat();
            call.put(call.catalog.fit_to_level(Command::All(commands)), !parameters(&call)?.is_empty()).await
        }
        (other, _) => Err(ApiError::bad_request(format_args!("shardmq has no component '{other}'"))),
    }
}

pub(super) async fn delete(call: Call) -> ApiResult {
    Role::Administrator.check(&call.user)?;
    if parameters(&call)?.is_empty() {
        return Err(ApiError::not_found());
    }
    match call.part("component") {
        Some("operator_policy") => policies::delete(call, PolicyKind::Operator).await,
        _ => call.change(Command::All(no_limits(&call.name("vhost"), &call.catalog))).await,
    }
}

pub(super) async fn list_global(call: Call) -> ApiResult {
    call.list(export::global_parameters(&call.catalog).collect()).await
}

pub(super) async fn show_global(call: Call) -> ApiResult {
    call.show(global(&call))
}

pub(super) async fn put_global(call: Call) -> ApiResult {
    call.put(Command::Put(entries::global_parameter(call.fields()?)?), global(&call).is_some()).await
}

pub(super) async fn delete_global(call: Call) -> ApiResult {
    global(&call).ok_or_else(ApiError::not_found)?;
    call.change(Command::Remove(Record::Parameter { name: call.name("name"), json: "".into() })).await
}

fn global(call: &Call) -> Option<Json> {
    export::global_parameters(&call.catalog).find(|parameter| parameter["name"].as_str() == call.part("name"))
}

/// Returns the parameters that the path selects.
fn parameters(call: &Call) -> Result<Vec<Json>, ApiError> {
    let is_picked = |parameter: &Json| {
        ["component", "name"].iter().all(|it| call.part(it).is_none_or(|part| parameter[it] == part))
    };
    Ok(call
        .vhosts()?
        .into_iter()
        .flat_map(|vhost| export::parameters(vhost, &call.catalog))
        .filter(is_picked)
        .collect())
}

/// It names a quota only if that is set, so that a cluster below their feature level takes the commands.
fn no_limits(vhost: &Name, catalog: &Catalog) -> Vec<Command> {
    let limits = Limit::OF_VHOSTS.iter().filter(|it| !it.is_quota() || catalog.limit_as_set(**it, vhost).is_some());
    limits.map(|limit| removal(*limit, vhost)).collect()
}

fn removal(limit: Limit, of: &Name) -> Command {
    Command::Remove(Record::Limit { limit, of: of.clone(), max: 0 })
}
