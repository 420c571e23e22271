//! Lists, declares and deletes exchanges.

use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, figures, queues};
use crate::{
    admin::{
        definitions::{entries, export},
        json::joined,
        operator::QueueStatus,
    },
    catalog::{Action, Command, Exchange, ExchangeSpec, Resource, Vhost},
    model::IdMap,
    queue::DropReason,
    routing::ExchangeKind,
};

pub(super) async fn list(call: Call) -> ApiResult {
    let mut all = Vec::new();
    for vhost in call.vhosts()? {
        all.extend(rows(&call, vhost, vhost.exchanges().map(|it| Some(&**it)).chain([None]).collect()).await);
    }
    call.list(all).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    let row = rows(&call, call.vhost()?, vec![call.exchange()?]).await.pop();
    call.show(row.map(|row| joined(row, json!({ "incoming": [], "outgoing": [] }))))
}

pub(super) async fn declare(call: Call) -> ApiResult {
    let (vhost, grants) = call.vhost_and_grants()?;
    let mut fields = call.fields()?;
    fields.entry("durable").or_insert(json!(false));
    fields.entry("type").or_insert(json!("direct"));
    let spec = entries::exchange(fields)?;
    grants.check(Action::Configure, spec.resource())?;
    let existed = vhost.find_exchange(spec.name.as_short()).is_some();
    if !existed {
        grants.check_forwarding(spec.resource(), spec.alternate()?)?;
    }
    call.put(Command::DeclareExchange(spec), existed).await
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let (vhost, grants) = call.vhost_and_grants()?;
    let name = call.exchange_name("name");
    grants.check_exchange_deletion(Resource::exchange(&vhost.name, name.as_short()))?;
    call.exchange()?;
    call.change(Command::DeleteExchange { vhost: vhost.name.clone(), name, if_unused: call.flag("if-unused") }).await
}

impl Call {
    /// Returns the path's exchange, or `None` for the default exchange.
    pub(super) fn exchange(&self) -> Result<Option<&Exchange>, ApiError> {
        let (vhost, name) = (self.vhost()?, self.exchange_name("name"));
        match vhost.find_exchange(name.as_short()) {
            None if !name.as_bytes().is_empty() => Err(ApiError::not_found()),
            exchange => Ok(exchange),
        }
    }
}

async fn rows(call: &Call, vhost: &Vhost, exchanges: Vec<Option<&Exchange>>) -> Vec<Json> {
    let names = Vec::from_iter(exchanges.iter().map(|it| it.map(|it| it.spec.name.clone()).unwrap_or_default()));
    let readings = call.operator.exchange_flows(vhost, &names).await;
    let delay_queues: Vec<_> = exchanges.iter().flatten().filter_map(|it| it.delay_queue.as_ref()).collect();
    let statuses = if delay_queues.is_empty() { Vec::new() } else { call.operator.queues(delay_queues).await };
    let statuses: IdMap<_, _> = statuses.into_iter().map(|status| (status.entry.address, status)).collect();
    let rows = exchanges.into_iter().zip(readings).map(|(exchange, flows)| {
        let mut row = export::exchange(&spec_of(exchange, vhost));
        row["message_stats"] = figures::flows(figures::OF_EXCHANGES, &flows);
        row["user_who_performed_action"] = json!("");
        if let Some(policy) = exchange.and_then(|exchange| exchange.policy.as_ref()) {
            row["policy"] = json!(policy.name.to_string());
        }
        if let Some(status) = exchange.and_then(|it| statuses.get(&it.delay_queue.as_ref()?.address)) {
            add_delayed(&mut row, call, status);
        }
        row
    });
    rows.collect()
}

/// Adds the figures of a delayed exchange's queue.
fn add_delayed(row: &mut Json, call: &Call, status: &QueueStatus) {
    *row = joined(row.take(), queues::location(&call.operator, status));
    // A zero would say that an exchange whose messages are out of reach has none.
    if !status.is_running() {
        return;
    }
    row["messages_delayed"] = json!(status.report.held_by_exchange());
    row["next_due"] = json!(status.report.work.next_due);
    let dropped = &mut row["message_stats"]["drop_unroutable"];
    *dropped = json!(dropped.as_u64().unwrap_or(0) + status.report.undelivered.dropped.of(DropReason::Unroutable));
}

fn spec_of(exchange: Option<&Exchange>, vhost: &Vhost) -> ExchangeSpec {
    exchange.map_or_else(|| vhost.standard_exchange("", ExchangeKind::Direct, false), |exchange| exchange.spec.clone())
}
