//! Explains where a message would go, without publishing it.

use std::{collections::BTreeSet, sync::Arc};

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    ApiResult, Call, bindings,
    call::{found, off_thread},
    publish::{check_properties_size, message_fields},
};
use crate::{
    admin::json::{self, Fields, MessageProperties, Text, joined},
    amqp::TableBuf,
    catalog::{Action, Binding, Destination, Resource, RouteHop, Vhost},
    model::Error,
    routing::{Copies, ExchangeKind, Mismatches, Routing, exchange_delay, with_negated_delay},
};

/// Each step gives the reasons for this many bindings at most: those that are closest to matching.
const MISSED_MAX: usize = 20;

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    routing_key: Text,
    headers: Option<Fields>,
    #[serde(default)]
    properties: MessageProperties,
}

pub(super) async fn explain(call: Call) -> ApiResult {
    off_thread(move || answer(&call)).await
}

fn answer(call: &Call) -> ApiResult {
    let (vhost, grants) = call.vhost_and_grants()?;
    let Request { routing_key: Text(key), headers, mut properties } = json::read(message_fields(call)?)?;
    properties.headers = headers.or(properties.headers);
    let properties = properties.as_properties();
    let (headers, encoded) = (properties.headers.unwrap_or_default(), properties.to_bytes());
    check_properties_size(&encoded)?;
    let copies = Copies::of(headers)?;
    let message = Routing { key: key.as_short(), copies: &copies.keys, headers, properties: &encoded, serial: 0 };

    let hops = vhost.explain(call.exchange()?, &message);
    let holder = hops.iter().position(|hop| hop.exchange.is_some_and(|it| it.delay_queue.is_some()));
    // A message that has been held is routed with its delay negated.
    let when_due = holder.map(|_| with_negated_delay(headers));
    let message = Routing { headers: when_due.as_ref().map_or(headers, TableBuf::as_table), ..message };
    let hops = if holder.is_some() { vhost.explain(call.exchange()?, &message) } else { hops };
    for hop in &hops {
        let name = hop.exchange.map(|exchange| exchange.spec.name.as_short());
        grants.check(Action::Read, Resource::exchange(&vhost.name, name.unwrap_or_default()))?;
    }

    let mismatches = Mismatches::new(message);
    let mut steps: Vec<_> = hops.iter().map(|hop| step(hop, vhost, &mismatches)).collect();
    let holder = hops.iter().position(|hop| hop.exchange.is_some_and(|it| it.delay_queue.is_some()));
    if let Some((holder, delay)) = holder.zip(exchange_delay(headers)) {
        steps[holder]["delay"] = json!(delay.as_millis() as u64);
    }

    let exchange = call.exchange_name("name");
    // A user who may only read still learns where another's message would go.
    let not_permitted = grants.check_publish(vhost, exchange.as_short(), &message).err();
    let common = json!({ "not_permitted": not_permitted.as_ref().map(Error::detail), "steps": steps });
    let accepted = vhost.exchange_to_publish_to(exchange.as_short());
    if let Err(refusal) = accepted.and_then(|_| call.user.check_properties(&properties)) {
        return found(joined(json!({ "refused": refusal.detail(), "queues": [], "one_of": [] }), common));
    }
    let (mut queues, mut one_of) = (BTreeSet::new(), Vec::new());
    for hop in &hops {
        let reached = queues_of(hop);
        if hop.matching() == ExchangeKind::LocalRandom && reached.len() > 1 {
            one_of.push(reached);
        } else {
            queues.extend(reached);
        }
    }
    found(joined(json!({ "queues": queues, "one_of": one_of }), common))
}

fn queues_of(hop: &RouteHop<'_>) -> BTreeSet<String> {
    let to_queues = hop.matched.iter().filter(|binding| matches!(binding.destination, Destination::Queue(_)));
    to_queues.map(|binding| binding.destination.name().to_string()).collect()
}

fn step(hop: &RouteHop<'_>, vhost: &Vhost, mismatches: &Mismatches<'_>) -> Json {
    let mut matched: Vec<_> = hop.matched.iter().map(|binding| bindings::row(&vhost.name, binding)).collect();
    matched.sort_by_cached_key(|binding| format!("{}{}", binding["destination"], binding["routing_key"]));

    let missed = |binding: &Arc<Binding>| {
        let reason = mismatches.reason(hop.matching(), binding.routing_key.as_short(), binding.arguments.as_table());
        joined(bindings::row(&vhost.name, binding), json!({ "reason": reason }))
    };
    let mut unmatched = hop.unmatched(vhost);
    unmatched.sort_by_cached_key(|it| {
        let distance = mismatches.distance(hop.matching(), it.routing_key.as_short(), it.arguments.as_table());
        (distance, it.destination.name().clone(), it.routing_key.clone())
    });
    json!({
        "exchange": hop.exchange.map(|exchange| exchange.spec.name.to_string()).unwrap_or_default(),
        "type": hop.exchange.map_or(ExchangeKind::Direct, |exchange| exchange.spec.kind).name(),
        "picks_at_random": hop.matching() == ExchangeKind::LocalRandom,
        "bindings": matched,
        "unmatched": unmatched.len(),
        "missed": unmatched.iter().take(MISSED_MAX).map(missed).collect::<Json>(),
        "alternate_exchange": hop.alternate.map(ToString::to_string),
    })
}
