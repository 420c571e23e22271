//! Policies and operator policies.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{ApiError, ApiResult, Call};
use crate::{
    admin::{
        definitions::{entries, export},
        json::Object,
    },
    catalog::{Command, Policy, PolicyKind, Reach, Record, Resource, Vhost},
};

pub(super) async fn list(call: Call, kind: PolicyKind) -> ApiResult {
    let rows = call.vhosts()?.into_iter().flat_map(|vhost| rows(vhost, kind)).collect();
    call.list(rows).await
}

pub(super) async fn show(call: Call, kind: PolicyKind) -> ApiResult {
    call.show(rows(call.vhost()?, kind).find(|policy| policy["name"].as_str() == call.part("name")))
}

pub(super) async fn put(call: Call, kind: PolicyKind) -> ApiResult {
    put_fields(&call, call.fields()?, kind).await.map_err(ApiError::of_validation)
}

pub(super) async fn put_fields(call: &Call, fields: Object, kind: PolicyKind) -> ApiResult {
    let (before, policy) = (find(call, kind)?, checked(call, fields, kind)?);
    let command = call.catalog.fit_to_level(Command::Put(Record::TypedPolicy(policy.clone())));
    let answer = call.put(command, before.is_some()).await?;
    for key in policy.unsupported_keys() {
        tracing::warn!(vhost = ?policy.vhost, policy = ?policy.name, key, "this policy key has no effect");
    }
    Ok(answer)
}

pub(super) fn checked(call: &Call, fields: Object, kind: PolicyKind) -> Result<Arc<Policy>, ApiError> {
    let (before, policy) = (find(call, kind)?, Arc::new(entries::policy(fields, kind)?));
    // Any other unsupported key is probably a typo. A key that the policy already has is accepted, so that an imported
    // policy can still be edited.
    let is_accepted = |key: &String| {
        Policy::is_foreign_key(key) || before.as_ref().is_some_and(|it| it.definition.as_table().get(key).is_some())
    };
    if let Some(key) = policy.unsupported_keys().find(|key| !is_accepted(key)) {
        let of = Resource::policy(&policy.vhost, policy.name.as_short());
        return Err(ApiError::bad_request(format_args!("invalid {of}: '{key}' is not recognised as a policy setting")));
    }
    Ok(policy)
}

pub(super) async fn delete(call: Call, kind: PolicyKind) -> ApiResult {
    call.change(Command::Remove(Record::Policy(find(&call, kind)?.ok_or_else(ApiError::not_found)?))).await
}

fn rows(vhost: &Vhost, kind: PolicyKind) -> impl Iterator<Item = Json> {
    vhost.policies_with_reach().filter(move |(policy, _)| policy.kind == kind).map(|(policy, reach)| {
        let (mut row, warnings) = (export::policy(policy, reach), warnings(policy, reach));
        if !warnings.is_empty() {
            row["warnings"] = warnings.into();
        }
        row
    })
}

pub(super) fn warnings(policy: &Policy, reach: Reach) -> Vec<String> {
    let mut warnings: Vec<_> = policy.unsupported_keys().map(|key| format!("'{key}' has no effect")).collect();
    warnings.extend(policy.legacy_warning(reach));
    if reach == Reach::ByType {
        for queue_type in policy.skipped_types() {
            warnings.push(format!("it skips {queue_type} queues, as it has a key that is not for them"));
        }
    }
    warnings
}

pub(super) fn find(call: &Call, kind: PolicyKind) -> Result<Option<Arc<Policy>>, ApiError> {
    Ok(call.vhost()?.policies().find(|policy| policy.kind == kind && policy.name == call.name("name")).cloned())
}
