//! Lists, declares and deletes exchanges, and explains their routes.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call, bindings,
    call::{found, off_thread},
    figures, queues,
};
use crate::{
    admin::{
        definitions::{entries, export},
        json::{self, Fields, MessageProperties, Text, joined},
        operator::QueueStatus,
    },
    amqp::TableBuf,
    catalog::{Action, Command, Exchange, ExchangeSpec, Resource, RouteHop, Vhost},
    model::IdMap,
    queue::DropReason,
    routing::{Copies, ExchangeKind, Routing, exchange_delay, with_negated_delay},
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

pub(super) async fn explain(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        #[serde(default)]
        routing_key: Text,
        headers: Option<Fields>,
        #[serde(default)]
        properties: MessageProperties,
    }
    off_thread(move || {
        let (vhost, grants) = call.vhost_and_grants()?;
        let Request { routing_key: Text(key), headers, mut properties } = json::read(call.fields()?)?;
        properties.headers = headers.or(properties.headers);
        let (properties, mut queues) = (properties.as_properties(), Vec::new());
        let (headers, encoded) = (properties.headers.unwrap_or_default(), properties.to_bytes());
        let delay = exchange_delay(headers);
        let copies = Copies::of(headers)?;
        let routing = Routing {
            key: key.as_short(),
            copies: &copies.keys,
            headers,
            properties: &encoded,
            serial: rand::random(),
        };

        let steps = vhost.explain(call.exchange()?, &routing);
        for step in &steps {
            let name = step.exchange.map(|exchange| exchange.spec.name.as_short());
            grants.check(Action::Read, Resource::exchange(&vhost.name, name.unwrap_or_default()))?;
        }
        let holder = steps.iter().position(|step| step.exchange.is_some_and(|it| it.delay_queue.is_some()));
        let when_due = holder.map(|_| with_negated_delay(headers));
        let headers = when_due.as_ref().map_or(headers, TableBuf::as_table);
        vhost.route(call.exchange()?, &Routing { headers, ..routing }, &mut queues);
        let queues: BTreeSet<_> =
            queues.into_iter().filter_map(|it| Some(call.catalog.queue(it)?.spec.name.to_string())).collect();
        let mut steps: Vec<_> = steps.iter().map(|it| step(it, vhost, &routing)).collect();
        if let Some((holder, delay)) = holder.zip(delay) {
            steps[holder]["delay"] = json!(delay.as_millis() as u64);
        }
        found(json!({ "queues": queues, "steps": steps }))
    })
    .await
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

fn step(step: &RouteHop<'_>, vhost: &Vhost, routing: &Routing<'_>) -> Json {
    let mut matched: Vec<_> = step.matched.iter().map(|binding| bindings::row(&vhost.name, binding)).collect();
    if step.exchange.is_none() {
        routing.for_each_key(|key| {
            if let Some(queue) = vhost.find_queue(key) {
                matched.push(bindings::row(&vhost.name, &bindings::implicit(queue)));
            }
        });
    }
    matched.sort_by_cached_key(|binding| format!("{}{}", binding["destination"], binding["routing_key"]));
    let (spec, total) =
        (spec_of(step.exchange, vhost), step.exchange.map_or(vhost.queue_count(), |it| it.bindings().count()));
    json!({
        "exchange": spec.name.to_string(),
        "type": spec.kind.name(),
        "unmatched": total.saturating_sub(matched.len()),
        "bindings": matched,
        "alternate_exchange": step.alternate.map(ToString::to_string),
    })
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
