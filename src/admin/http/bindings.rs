//! Lists, adds and removes bindings.

use std::sync::Arc;

use axum::http::{HeaderValue, header};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value as Json, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    ApiError, ApiResult, Call,
    listing::{Row, field_of},
};
use crate::{
    admin::{
        definitions::{entries, export},
        json::of_table,
    },
    catalog::{Binding, Command, Destination, Vhost},
    model::Name,
};

struct BindingRow(Name, Arc<Binding>);

pub(super) async fn list(call: Call) -> ApiResult {
    let mut rows = Vec::new();
    for vhost in call.vhosts()? {
        let explicit = vhost.exchanges().flat_map(|exchange| exchange.bindings().cloned());
        rows.extend(sorted(vhost, implicit_in(vhost).chain(explicit)));
    }
    call.list(rows).await
}

pub(super) async fn from_exchange(call: Call) -> ApiResult {
    let rows = match call.exchange()? {
        Some(exchange) => sorted(call.vhost()?, exchange.bindings().cloned()),
        None => sorted(call.vhost()?, implicit_in(call.vhost()?)),
    };
    call.list(rows).await
}

pub(super) async fn to_exchange(call: Call) -> ApiResult {
    call.exchange()?;
    let (vhost, destination) = (call.vhost()?, Destination::Exchange(call.exchange_name("name")));
    call.list(sorted(vhost, leading_to(vhost, &destination))).await
}

pub(super) async fn to_queue(call: Call) -> ApiResult {
    let (vhost, destination) = (call.vhost()?, Destination::Queue(call.queue()?.spec.name.clone()));
    call.list(sorted(vhost, leading_to(vhost, &destination))).await
}

pub(super) async fn between(call: Call) -> ApiResult {
    call.list(sorted(call.vhost()?, between_ends(&call)?.into_iter())).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    call.show(Some(row(&call.vhost()?.name, &*with_key(&call)?)))
}

pub(super) async fn add(call: Call) -> ApiResult {
    let (vhost, grants) = call.vhost_and_grants()?;
    let mut fields = call.fields()?;
    let destination = destination(&call);
    fields.insert("source".into(), call.exchange_name("source").to_string().into());
    fields.insert("destination".into(), destination.name().to_string().into());
    fields.insert("destination_type".into(), json!(if call.part("queue").is_some() { "queue" } else { "exchange" }));
    let (_, binding) = entries::binding(fields)?;
    grants.check_binding(&call.user, vhost, &binding)?;
    check_not_exclusive(vhost, &binding)?;
    let parts = [destination.name().to_string(), properties_key(&binding)];
    let location = parts.map(|part| percent_encode(part.as_bytes(), NON_ALPHANUMERIC).to_string()).join("/");
    let mut answer = call.put(Command::Bind { vhost: vhost.name.clone(), binding }, false).await?;
    if let Ok(location) = HeaderValue::try_from(location) {
        answer.headers_mut().insert(header::LOCATION, location);
    }
    Ok(answer)
}

pub(super) async fn remove(call: Call) -> ApiResult {
    let (vhost, grants) = call.vhost_and_grants()?;
    let binding = with_key(&call)?;
    grants.check_binding(&call.user, vhost, &binding)?;
    check_not_exclusive(vhost, &binding)?;
    call.change(Command::Unbind { vhost: vhost.name.clone(), binding }).await
}

pub(super) fn row(vhost: &Name, binding: &Binding) -> Json {
    let mut row = export::binding(vhost, binding);
    row["properties_key"] = properties_key(binding).into();
    row
}

/// Distinguishes a binding from others with the same source and destination.
fn properties_key(binding: &Binding) -> String {
    let key =
        url::form_urlencoded::byte_serialize(binding.routing_key.as_bytes()).collect::<String>().replace('*', "%2A");
    match of_table(binding.arguments.as_table()).to_string().as_str() {
        "{}" if key.is_empty() => "~".into(),
        // Browsers and many HTTP libraries remove these from a path.
        "{}" if key == "." || key == ".." => key.replace('.', "%2E"),
        "{}" => key,
        arguments => format!("{key}~{}", BASE64_URL_SAFE_NO_PAD.encode(xxh3_64(arguments.as_bytes()).to_le_bytes())),
    }
}

fn check_not_exclusive(vhost: &Vhost, binding: &Binding) -> Result<(), ApiError> {
    match &binding.destination {
        Destination::Queue(name)
            if let Some(queue) = vhost.find_queue(name.as_short())
                && queue.spec.owner.is_some() =>
        {
            Err(queue.spec.locked().into())
        }
        _ => Ok(()),
    }
}

fn destination(call: &Call) -> Destination {
    match call.part("queue") {
        Some(name) => Destination::Queue(name.into()),
        None => Destination::Exchange(call.exchange_name("exchange")),
    }
}

fn between_ends(call: &Call) -> Result<Vec<Arc<Binding>>, ApiError> {
    let source = call.exchange_name("source");
    Ok(leading_to(call.vhost()?, &destination(call)).filter(|binding| binding.source == source).collect())
}

/// Many clients give the plain routing key for a binding without arguments.
fn with_key(call: &Call) -> Result<Arc<Binding>, ApiError> {
    let (bindings, key) = (between_ends(call)?, call.part("key").unwrap_or_default());
    let plain = || bindings.iter().find(|it| it.routing_key.as_short() == key && it.arguments == Default::default());
    bindings.iter().find(|it| properties_key(it) == key).or_else(plain).cloned().ok_or_else(ApiError::not_found)
}

fn leading_to<'a>(vhost: &'a Vhost, destination: &Destination) -> impl Iterator<Item = Arc<Binding>> + use<'a> {
    let queue =
        vhost.find_queue(destination.name().as_short()).filter(|_| matches!(destination, Destination::Queue(_)));
    queue.map(Binding::implicit).into_iter().chain(vhost.bindings_to(destination).cloned())
}

fn implicit_in(vhost: &Vhost) -> impl Iterator<Item = Arc<Binding>> {
    vhost.queues().filter(|queue| !queue.spec.is_reply_queue()).map(Binding::implicit)
}

fn sorted(vhost: &Vhost, bindings: impl Iterator<Item = Arc<Binding>>) -> Vec<BindingRow> {
    let mut rows: Vec<_> = bindings.map(|binding| BindingRow(vhost.name.clone(), binding)).collect();
    rows.sort_by(|BindingRow(_, a), BindingRow(_, b)| {
        (&a.source, a.destination.name(), &a.routing_key).cmp(&(&b.source, b.destination.name(), &b.routing_key))
    });
    rows
}

impl Row for BindingRow {
    fn json(&self) -> Json {
        row(&self.0, &self.1)
    }

    fn field(&self, path: &str) -> Json {
        match path {
            "name" => Json::Null,
            "vhost" => self.0.to_string().into(),
            _ => field_of(&self.json(), path).clone(),
        }
    }
}
