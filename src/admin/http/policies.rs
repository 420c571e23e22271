//! Policies and operator policies.

use std::sync::Arc;

use super::{Answer, Call, Refusal};
use crate::{
    admin::{
        definitions::{entries, export},
        json::Object,
    },
    catalog::{Command, Policy, PolicyKind, Record},
};

pub(super) async fn list(call: Call, kind: PolicyKind) -> Answer {
    let rows = call.vhosts()?.into_iter().flat_map(|vhost| export::policies(vhost, kind)).collect();
    call.list(rows).await
}

pub(super) async fn show(call: Call, kind: PolicyKind) -> Answer {
    call.show(export::policies(call.vhost()?, kind).find(|policy| policy["name"].as_str() == call.part("name")))
}

pub(super) async fn put(call: Call, kind: PolicyKind) -> Answer {
    put_fields(&call, call.fields()?, kind).await
}

pub(super) async fn put_fields(call: &Call, fields: Object, kind: PolicyKind) -> Answer {
    let existed = find(call, kind)?.is_some();
    call.put(Command::Put(Record::Policy(Arc::new(entries::policy(fields, kind)?))), existed).await
}

pub(super) async fn delete(call: Call, kind: PolicyKind) -> Answer {
    call.change(Command::Remove(Record::Policy(find(&call, kind)?.ok_or_else(Refusal::not_found)?))).await
}

fn find(call: &Call, kind: PolicyKind) -> Result<Option<Arc<Policy>>, Refusal> {
    Ok(call.vhost()?.policies().find(|policy| policy.kind == kind && policy.name == call.name("name")).cloned())
}
