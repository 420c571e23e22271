//! Permissions, and topic permissions.

use super::{ApiError, ApiResult, Call};
use crate::{
    admin::definitions::{entries, export},
    catalog::{Command, Grants, Permission, Record, TopicPermission, Vhost},
};

pub(super) async fn list(call: Call) -> ApiResult {
    call.list(permissions(&call)?.into_iter().map(export::permission).collect()).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    call.show(permissions(&call)?.pop().map(export::permission))
}

pub(super) async fn put(call: Call) -> ApiResult {
    let existed = !permissions(&call).map_err(unknown_holder)?.is_empty();
    call.put(Command::Put(entries::permission(call.fields()?)?), existed).await
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let permission = permissions(&call)?.pop().ok_or_else(ApiError::not_found)?;
    call.change(Command::Remove(Record::Permission(permission.clone()))).await
}

pub(super) async fn list_topics(call: Call) -> ApiResult {
    call.list(topics(&call)?.into_iter().map(export::topic_permission).collect()).await
}

pub(super) async fn show_topics(call: Call) -> ApiResult {
    if topics(&call)?.is_empty() { Err(ApiError::not_found()) } else { list_topics(call).await }
}

pub(super) async fn put_topic(call: Call) -> ApiResult {
    let existed = !topics(&call).map_err(unknown_holder)?.is_empty();
    call.put(Command::Put(entries::topic_permission(call.fields()?)?), existed).await
}

pub(super) async fn delete_topics(call: Call) -> ApiResult {
    let removals = topics(&call)?.into_iter().map(|it| Command::Remove(Record::TopicPermission(it.clone())));
    let removals = Vec::from_iter(removals);
    if removals.is_empty() {
        return Err(ApiError::not_found());
    }
    call.change(Command::All(removals)).await
}

/// Returns the grants, filtered by the vhost and the user if the path names them.
fn grants(call: &Call) -> Result<impl Iterator<Item = &Grants>, ApiError> {
    let user = call.part("user").map(|_| call.named_user()).transpose()?;
    let mut all: Vec<_> = call.vhosts()?.into_iter().flat_map(Vhost::grants).map(|grants| &**grants).collect();
    all.retain(|grants| user.is_none_or(|user| user.name == grants.user));
    all.sort_by_key(|grants| &grants.user);
    Ok(all.into_iter())
}

fn permissions(call: &Call) -> Result<Vec<&Permission>, ApiError> {
    Ok(grants(call)?.filter_map(Grants::permission).collect())
}

fn topics(call: &Call) -> Result<Vec<&TopicPermission>, ApiError> {
    let is_named =
        |topic: &&TopicPermission| call.part("exchange").is_none_or(|name| topic.exchange.as_short() == name);
    Ok(grants(call)?.flat_map(Grants::topic_permissions).filter(is_named).collect())
}

fn unknown_holder(_: ApiError) -> ApiError {
    ApiError::bad_request("vhost_or_user_not_found")
}
