//! Lists, adds and deletes vhosts.

use serde_json::{Value as Json, json};

use super::{Answer, Call, auth::Role, figures};
use crate::{
    admin::{
        definitions::{entries, export},
        json::joined,
        operator::Totals,
    },
    catalog::{Command, Permission, Record, Vhost},
};

pub(super) async fn list(call: Call) -> Answer {
    let (totals, mut rows) = (call.operator.totals().await, Vec::new());
    for vhost in Vec::from_iter(call.catalog.vhosts().filter(|it| call.has_role(Role::Monitoring) || call.may_see(it)))
    {
        rows.push(row(&call, vhost, &totals).await);
    }
    call.list(rows).await
}

pub(super) async fn show(call: Call) -> Answer {
    call.show(Some(row(&call, call.vhost()?, &call.operator.totals().await).await))
}

/// Whoever adds a vhost gets every permission in it.
pub(super) async fn put(call: Call) -> Answer {
    let (mut fields, vhost) = (call.fields()?, call.name("vhost"));
    fields.insert("name".into(), vhost.to_string().into());
    let (mut commands, existed) = (entries::vhost(fields, &call.catalog)?, call.catalog.vhost(&vhost).is_ok());
    if !existed {
        commands.push(Command::Put(Record::Permission(Permission::full(vhost, call.user.name.clone()))));
    }
    call.put(Command::All(commands), existed).await
}

pub(super) async fn delete(call: Call) -> Answer {
    call.change(Command::Remove(Record::Vhost(call.vhost()?.spec()))).await
}

async fn row(call: &Call, vhost: &Vhost, totals: &Totals) -> Json {
    let flows = totals.by_vhost.get(&vhost.id).copied().unwrap_or_default();
    let own = json!({
        "message_stats": figures::flows(figures::OF_CLIENTS, &flows),
        "cluster_state": { &call.operator.node.name: "running" },
        "protected_from_deletion": false,
        "tracing": false,
    });
    let depths = figures::depths(&call.operator.queues(vhost.queues().collect()).await);
    [export::vhost(vhost), depths, figures::flows(figures::OF_SOCKETS, &flows)].into_iter().fold(own, joined)
}
