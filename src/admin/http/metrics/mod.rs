//! Metrics for Prometheus, under RabbitMQ's routes and names, with shardmq's own beside them.
//!
//! A node reports only its own figures, so that a sum over a cluster's nodes counts everything once.

mod clients;
mod cluster;
mod drops;
mod exchanges;
mod limits;
mod node;
mod page;
mod queues;
mod readings;
mod shards;
mod work_queues;

use axum::{http::header, response::IntoResponse};
use prometheus::TEXT_FORMAT;

use self::{
    page::Page,
    readings::{Readings, Source},
};
use super::{ApiResult, Call, call::off_thread};
use crate::catalog::Vhost;

/// Metrics that `/metrics/detailed` gives under one name: that name, what they need, and what adds them to a page.
type Family = (&'static str, Source, fn(&mut Page, &Readings));

/// Every route has these.
const OF_NODE: [Family; 5] = [
    ("connection_churn_metrics", Source::Node, node::add_churn),
    ("node_coarse_metrics", Source::Node, node::add_usage),
    ("node_metrics", Source::Node, node::add_limits),
    ("node_persister_metrics", Source::Node, node::add_syncs),
    ("auth_attempt_metrics", Source::Node, node::add_logins),
];

/// `/metrics` lacks these, since they have a series for each object.
const OF_OBJECTS: [Family; 12] = [
    ("queue_coarse_metrics", Source::Queues, queues::add_depths),
    (CONSUMER_COUNT, Source::Queues, queues::add_consumers),
    (QUEUE_METRICS, Source::QueuesWithHeads, queues::add_contents),
    ("queue_delivery_metrics", Source::Queues, queues::add_deliveries),
    ("queue_exchange_metrics", Source::Queues, queues::add_publishes),
    ("exchange_metrics", Source::Exchanges, exchanges::add_publishes),
    ("connection_coarse_metrics", Source::Connections, clients::add_connection_bytes),
    ("connection_metrics", Source::Connections, clients::add_connection_channels),
    ("channel_metrics", Source::Connections, clients::add_channel_state),
    ("channel_exchange_metrics", Source::Connections, clients::add_channel_publishes),
    ("channel_queue_metrics", Source::Connections, clients::add_channel_deliveries),
    ("ra_metrics", Source::Replicas, cluster::add_raft),
];

/// Only `/metrics/detailed` has these, which are the same on every node.
const OF_CLUSTER: [Family; 3] = [
    ("vhost_status", Source::Catalog, exchanges::add_vhosts),
    ("exchange_names", Source::Catalog, exchanges::add_names),
    ("exchange_bindings", Source::Catalog, exchanges::add_bindings),
];

const CONSUMER_COUNT: &str = "queue_consumer_count";
/// This family includes [`CONSUMER_COUNT`].
const QUEUE_METRICS: &str = "queue_metrics";

pub(super) async fn aggregated(call: Call) -> ApiResult {
    whole_page(call, "aggregated", &[], |page, readings| {
        queues::add_totals(page, readings);
        clients::add_unroutable_totals(page, readings);
    })
    .await
}

pub(super) async fn per_object(call: Call) -> ApiResult {
    whole_page(call, "per-object", &[Source::Exchanges, Source::QueuesWithHeads], |page, readings| {
        add_families(page, readings, &OF_OBJECTS);
        queues::add_info(page, readings);
    })
    .await
}

/// As in RabbitMQ, an unknown family or vhost adds nothing, so that a scrape never fails for one of them.
pub(super) async fn detailed(call: Call) -> ApiResult {
    let is_asked = |name| call.options("family").any(|asked| asked == name);
    let mut families = [&OF_NODE[..], &OF_OBJECTS, &OF_CLUSTER].concat();
    families.retain(|(name, ..)| is_asked(*name) || (*name == CONSUMER_COUNT && is_asked(QUEUE_METRICS)));
    let sources: Vec<_> = families.iter().map(|(_, source, _)| *source).collect();
    let names: Vec<_> = call.options("vhost").collect();
    let is_wanted = |vhost: &Vhost| names.is_empty() || names.iter().any(|name| vhost.name.as_short() == *name);
    let readings = Readings::gather(call.clone(), &sources, is_wanted).await;
    respond(move || {
        let mut page = Page::new("rabbitmq_detailed_");
        node::add_identity(&mut page, &readings.call, "detailed");
        add_families(&mut page, &readings, &families);
        queues::add_info(&mut page, &readings);
        page
    })
    .await
}

/// Responds with what `/metrics` and `/metrics/per-object` have in common, and what `add_own` makes of `sources`.
async fn whole_page(
    call: Call,
    endpoint: &'static str,
    sources: &[Source],
    add_own: fn(&mut Page, &Readings),
) -> ApiResult {
    let sources = [&[Source::Node, Source::Queues, Source::Connections, Source::Replicas], sources].concat();
    let readings = Readings::gather(call, &sources, |_| true).await;
    let (operator, catalog) = (&readings.call.operator, &readings.call.catalog);
    let (health, drops, shards) = (operator.health().await, operator.own_drops().await, operator.shard_reports().await);
    let delay_queues = operator.own_queues(catalog.vhosts().flat_map(Vhost::delay_queues).collect()).await;
    respond(move || {
        let (mut page, Readings { call, queues, totals, replicas, .. }) = (Page::new("rabbitmq_"), &readings);
        node::add_identity(&mut page, call, endpoint);
        node::add_alarms(&mut page, call, &health);
        add_families(&mut page, &readings, &OF_NODE);
        clients::add_totals(&mut page, &readings);
        page.figure("queues", "Queues", queues.len() as u64);
        add_own(&mut page, &readings);
        work_queues::add_features(&mut page, queues);
        work_queues::add_parked(&mut page, queues);
        work_queues::add_delayed_exchanges(&mut page, &delay_queues);
        drops::add_dropped(&mut page, call, &drops, totals);
        drops::add_dead_letters(&mut page, &drops);
        limits::add_limits(&mut page, call);
        shards::add_load(&mut page, &shards);
        if let Some(cluster) = &call.catalog.cluster {
            cluster::add_status(&mut page, call, cluster, &health, queues, replicas);
        }
        page
    })
    .await
}

fn add_families(page: &mut Page, readings: &Readings, families: &[Family]) {
    for (_, _, add) in families {
        add(page, readings);
    }
}

async fn respond(write: impl FnOnce() -> Page + Send + 'static) -> ApiResult {
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], off_thread(write).await.text).into_response())
}
