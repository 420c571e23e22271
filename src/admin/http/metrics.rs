//! Metrics for Prometheus: those that RabbitMQ's dashboards read, each queue's depth, and each shard's load.
//!
//! A node reports only its own figures, so that a sum over a cluster's nodes counts everything once.

use axum::{http::header, response::IntoResponse};
use prometheus::{
    TEXT_FORMAT, TextEncoder,
    proto::{self, LabelPair, Metric, MetricFamily, MetricType},
};

use super::{ApiResult, Call, call::off_thread, figures::DELIVERIES};
use crate::{
    admin::operator::{DropReport, QueueStatus, ShardReport, Totals},
    amqp::ShortStr,
    broker::ReplicaReport,
    catalog::{Cluster, ClusterHealth, QueueSettings, QueueSpec, Vhost},
    model::{
        Flow::{self, *},
        Histogram, Name,
    },
    protocol::amqp091::{COMPATIBILITY_LEVEL, ConnectionReport},
    queue::{DeadLetterStrategy, DeathKind, DeathReason, DropReason, QueueReport, WorkReport},
};

const FLOWS: [(&str, &[Flow], &str); 14] = [
    ("received", &[Publish], "Messages published"),
    ("received_confirm", &[PublishToConfirm], "Messages published in confirm mode"),
    ("confirmed", &[Confirm], "Messages confirmed to publishers"),
    ("routed", &[Route], "Messages routed, once for each queue"),
    ("unroutable_dropped", &[DropUnroutable], "Messages dropped for want of a queue"),
    ("unroutable_returned", &[ReturnUnroutable], "Messages returned for want of a queue"),
    ("delivered", DELIVERIES, "Messages handed to clients"),
    ("delivered_consume_manual_ack", &[Deliver], "Messages delivered to consumers that acknowledge"),
    ("delivered_consume_auto_ack", &[DeliverNoAck], "Messages delivered to consumers that do not acknowledge"),
    ("delivered_get_manual_ack", &[Get], "Messages got, to be acknowledged"),
    ("delivered_get_auto_ack", &[GetNoAck], "Messages got, not to be acknowledged"),
    ("get_empty", &[GetEmpty], "Gets that found no message"),
    ("redelivered", &[Redeliver], "Messages handed to clients again"),
    ("acknowledged", &[Ack], "Messages acknowledged"),
];

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page(String);

pub(super) async fn scrape(call: Call) -> ApiResult {
    let operator = &call.operator;
    let queues = operator.own_queues(call.catalog.vhosts().flat_map(Vhost::queues).collect()).await;
    let (connections, totals, shards) =
        (operator.own_connections().await, operator.own_totals().await, operator.shard_reports().await);
    let (health, replicas) = (operator.health().await, operator.own_replicas().await);
    let drops = operator.own_drops().await;
    let delay_queues = operator.own_queues(call.catalog.vhosts().flat_map(Vhost::delay_queues).collect()).await;
    let page = off_thread(move || {
        let mut page = Page::default();
        page.add_node(&call, health.own_alarm().is_some());
        page.add_clients(&connections, &totals);
        page.add_work_queues(&queues);
        page.add_queues(&call, &queues, &totals);
        page.add_delayed_exchanges(&delay_queues);
        page.add_drops(&call, &drops, &totals);
        page.add_dead_letters(&drops);
        page.add_shards(&shards);
        if let Some(cluster) = &call.catalog.cluster {
            page.add_cluster(&call, cluster, &health, &queues, &replicas);
        }
        page.0
    });
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], page.await).into_response())
}

impl Page {
    fn add_node(&mut self, call: &Call, is_blocked: bool) {
        let (node, usage) = (&call.operator.node, call.operator.handles.usage());
        let identity = vec![
            ("rabbitmq_cluster", call.cluster_name()),
            ("rabbitmq_node", call.operator.own_name()),
            ("rabbitmq_endpoint", "aggregated".into()),
        ];
        self.series("rabbitmq_identity_info", "The node's names", [(identity, 1.0)]);
        let versions = vec![
            ("rabbitmq_version", COMPATIBILITY_LEVEL.into()),
            ("shardmq_version", env!("CARGO_PKG_VERSION").into()),
        ];
        self.series("rabbitmq_build_info", "The version, and the RabbitMQ release that it follows", [(versions, 1.0)]);
        self.figure("process_open_fds", "Open file descriptors", usage.open_files);
        self.figure("process_max_fds", "The limit on file descriptors", usage.open_files_max);
        self.figure("process_resident_memory_bytes", "Resident memory", usage.memory);
        self.figure("resident_memory_limit_bytes", "The memory to stay within", node.memory_limit);
        self.figure("disk_space_available_bytes", "Free space on the data folder's disk", usage.disk_free);
        self.figure(
            "disk_space_available_limit_bytes",
            "Below this free space, publishers are blocked",
            node.disk_free_min,
        );
        self.figure("alarms_free_disk_space_watermark", "1 while the disk blocks publishers", is_blocked.into());
    }

    fn add_clients(&mut self, connections: &[ConnectionReport], totals: &Totals) {
        let channels = || connections.iter().flat_map(|connection| &connection.channels);
        let consumers = channels().map(|channel| channel.consumers.len() as u64).sum();
        self.figure("connections", "Open connections", connections.len() as u64);
        self.figure("connections_opened_total", "Connections accepted", totals.churn.connections_opened);
        self.figure("connections_closed_total", "Connections ended", totals.churn.connections_closed);
        self.figure("channels", "Open channels", channels().count() as u64);
        self.figure("channels_opened_total", "Channels opened", totals.churn.channels_opened);
        self.figure("channels_closed_total", "Channels closed", totals.churn.channels_closed);
        self.figure("consumers", "Consumers", consumers);

        let protocol = || vec![("protocol", "amqp091".into())];
        let publishers = channels().filter(|channel| channel.flows.count(&[Publish]) > 0).count();
        self.series(
            "rabbitmq_global_publishers",
            "Open channels that have published",
            [(protocol(), publishers as f64)],
        );
        self.series("rabbitmq_global_consumers", "Consumers", [(protocol(), consumers as f64)]);
        for (name, flows, help) in FLOWS {
            self.series(
                &format!("rabbitmq_global_messages_{name}_total"),
                help,
                [(protocol(), totals.flows.count(flows) as f64)],
            );
        }
        self.histograms(
            "rabbitmq_message_size_bytes",
            "Sizes of published bodies",
            1.0,
            [(protocol(), totals.body_sizes)],
        );
    }

    /// A queue has a series only for the features that it uses. Groups are no label, as clients choose their names.
    fn add_work_queues(&mut self, queues: &[QueueStatus]) {
        let mut add = |name: &str, help: &str, read: fn(&QueueSettings, &WorkReport) -> Option<f64>| {
            let each = queues.iter().filter_map(|QueueStatus { entry, report, .. }| {
                let value = read(&entry.rules.settings, &report.work)?;
                Some((queue_labels(&entry.spec), value))
            });
            self.series(&format!("shardmq_queue_{name}"), help, each);
        };
        add("messages_delayed", "Messages that wait for their due time or a retry", |_, work| {
            (work.delayed > 0).then_some(work.delayed as f64)
        });
        add("next_due_timestamp_seconds", "When the next delayed message is due", |_, work| {
            work.next_due.map(|time| time.0 as f64 / 1e3)
        });
        add("messages_blocked", "Ready messages that wait for an earlier one of their group", |settings, work| {
            settings.groups().map(|_| work.blocked as f64)
        });
        add("largest_blocked_group_messages", "The most messages that one group blocks", |settings, work| {
            settings.groups().map(|_| work.blocked_groups.first().map_or(0.0, |(_, blocked)| *blocked as f64))
        });
        add("dedup_keys", "De-duplication keys that the queue remembers", |settings, work| {
            settings.dedup_window.map(|_| work.dedup_keys as f64)
        });
        add("messages_duplicate_total", "Publishes that were not stored, as duplicates", |settings, work| {
            settings.dedup_window.map(|_| work.duplicates as f64)
        });
    }

    fn add_queues(&mut self, call: &Call, queues: &[QueueStatus], totals: &Totals) {
        self.figure("queues", "Queues", queues.len() as u64);
        self.figure("queues_declared_total", "Declarations of queues", totals.churn.queues_declared);
        self.figure("queues_created_total", "Queues created", call.catalog.queues_created);
        self.figure("queues_deleted_total", "Queues deleted", call.catalog.queues_deleted);
        type Read = fn(&QueueReport) -> u64;
        let figures: [(&str, &str, Read); 4] = [
            ("messages", "Ready, unacknowledged and delayed messages", QueueReport::messages),
            ("messages_ready", "Messages that wait for a consumer", |queue| queue.ready),
            ("messages_unacked", "Messages that wait for an acknowledgement", |queue| queue.unacked),
            ("consumers", "Consumers of queues", |queue| queue.consumers.into()),
        ];
        for (name, help, read) in figures {
            self.figure(&format!("queue_{name}"), help, queues.iter().map(|queue| read(&queue.report)).sum());
            let each = queues.iter().map(|queue| (queue_labels(&queue.entry.spec), read(&queue.report) as f64));
            self.series(&format!("rabbitmq_detailed_queue_{name}"), help, each);
        }
        let parking = queues.iter().filter(|queue| queue.entry.spec.is_quorum() || queue.report.undelivered.parked > 0);
        let parked = parking.map(|queue| (queue_labels(&queue.entry.spec), queue.report.undelivered.parked as f64));
        self.series("shardmq_queue_messages_parked", "Messages that have passed the default delivery limit", parked);
    }

    fn add_delayed_exchanges(&mut self, delay_queues: &[QueueStatus]) {
        let each = delay_queues.iter().filter_map(|QueueStatus { entry, report, .. }| {
            let labels = exchange_labels(&entry.spec.vhost, entry.spec.delayed_exchange()?);
            Some((labels, report.held_by_exchange() as f64))
        });
        self.series("shardmq_exchange_messages_delayed", "Messages that the delayed exchange holds", each);
    }

    fn add_drops(&mut self, call: &Call, drops: &DropReport, totals: &Totals) {
        let (dropped, returned) = (totals.flows.count(&[DropUnroutable]), totals.flows.count(&[ReturnUnroutable]));
        self.figure("channel_messages_unroutable_dropped_total", "Messages dropped for want of a queue", dropped);
        self.figure("channel_messages_unroutable_returned_total", "Messages returned for want of a queue", returned);
        let by_reason = DropReason::ALL.map(|reason| {
            let on_publishing = if reason == DropReason::Unroutable { dropped } else { 0 };
            (vec![("reason", reason.name().into())], (drops.totals.dropped.of(reason) + on_publishing) as f64)
        });
        self.series("shardmq_messages_dropped_total", "Messages that the broker has dropped", by_reason);

        let (mut by_queue, mut unroutable) = (Vec::new(), drops.by_exchange.clone());
        for (queue, counts) in &drops.by_queue {
            if let Some(exchange) = call.catalog.delayed_exchange_of(*queue)
                && let Ok(vhost) = call.catalog.vhost(&exchange.spec.vhost)
            {
                *unroutable.entry((vhost.id, exchange.id)).or_default() += counts.of(DropReason::Unroutable);
                continue;
            }
            let Some(queue) = call.catalog.queue(*queue).filter(|queue| !queue.spec.is_reply_queue()) else { continue };
            for reason in DropReason::ALL.into_iter().filter(|reason| counts.of(*reason) > 0) {
                let mut labels = queue_labels(&queue.spec);
                labels.push(("reason", reason.name().into()));
                by_queue.push((labels, counts.of(reason) as f64));
            }
        }
        self.series("shardmq_queue_messages_dropped_total", "Messages that the queue has dropped", by_queue);

        let mut by_exchange = Vec::new();
        for vhost in call.catalog.vhosts() {
            let named = vhost.exchanges().map(|exchange| (exchange.id, exchange.spec.name.as_short()));
            for (id, name) in named.chain([(0, ShortStr::default())]) {
                if let Some(count) = unroutable.get(&(vhost.id, id)) {
                    by_exchange.push((exchange_labels(&vhost.name, name), *count as f64));
                }
            }
        }
        let name = "rabbitmq_detailed_exchange_messages_unroutable_dropped_total";
        self.series(name, "Messages that the exchange has dropped for want of a queue", by_exchange);
    }

    /// As in RabbitMQ, the strategy `disabled` counts the messages that had no dead-letter exchange to go to.
    fn add_dead_letters(&mut self, drops: &DropReport) {
        let labels = |is_quorum, strategy: DeadLetterStrategy| {
            let queue_type = if is_quorum { "rabbit_quorum_queue" } else { "rabbit_classic_queue" };
            vec![("queue_type", queue_type.to_owned()), ("dead_letter_strategy", strategy.name().to_owned())]
        };
        for reason in DeathReason::ALL {
            let mut series = Vec::new();
            for is_quorum in [false, true] {
                for strategy in DeadLetterStrategy::ALL {
                    let count = drops.totals.deaths.get(&DeathKind { is_quorum, strategy, reason });
                    series.push((labels(is_quorum, strategy), count.copied().unwrap_or(0) as f64));
                }
            }
            let name = format!("rabbitmq_global_messages_dead_lettered_{}_total", reason.name());
            self.series(&name, "Messages that queues have given up for this reason", series);
        }
        let confirmed = [(labels(true, DeadLetterStrategy::AtLeastOnce), drops.totals.confirmed as f64)];
        self.series(
            "rabbitmq_global_messages_dead_lettered_confirmed_total",
            "Dead letters that targets have taken",
            confirmed,
        );
    }

    fn add_shards(&mut self, shards: &[ShardReport]) {
        let each = || shards.iter().map(|shard| (vec![("shard", shard.id.to_string())], shard));
        let busy = each().map(|(labels, shard)| (labels, shard.busy_time.as_secs_f64()));
        self.series("shardmq_shard_busy_seconds_total", "CPU time of the shard's thread", busy);
        let crossed = each().map(|(labels, shard)| (labels, shard.load.from_other_shards as f64));
        self.series("shardmq_shard_cross_shard_messages_total", "Messages that came from other shards", crossed);
        let arrivals = each().map(|(labels, shard)| (labels, shard.load.arrivals as f64));
        self.series("shardmq_shard_connection_moves_total", "Connections that have moved to the shard", arrivals);
        let sizes = each().map(|(labels, shard)| (labels, shard.load.batch_sizes));
        self.histograms("shardmq_shard_batch_messages", "Messages in each batch", 1.0, sizes);
        let syncs = each().map(|(labels, shard)| (labels, shard.sync_times));
        self.histograms("shardmq_shard_sync_seconds", "Time to write and sync the journal", 1e6, syncs);
    }

    fn add_cluster(
        &mut self,
        call: &Call,
        cluster: &Cluster,
        health: &ClusterHealth,
        queues: &[QueueStatus],
        replicas: &[ReplicaReport],
    ) {
        let operator = &call.operator;
        let led = || queues.iter().filter(|queue| queue.has_leader());
        let members =
            || cluster.membership.members.keys().map(|node| (vec![("member", operator.name_of(*node))], *node));
        let links = members().map(|(labels, node)| (labels, operator.reaches(node).into()));
        self.series("shardmq_cluster_member_up", "1 while this node reaches the member", links);
        let alarms = members().map(|(labels, node)| (labels, health.alarm_of(node).is_some().into()));
        self.series("shardmq_cluster_member_disk_alarm", "1 while the member's disk is full, failing or hung", alarms);
        let lags = members().map(|(labels, node)| {
            let own = led().flat_map(|queue| &queue.replicas).filter(|replica| replica.node == node);
            (labels, own.filter_map(|replica| replica.lag).max().unwrap_or(0) as f64)
        });
        self.series("shardmq_cluster_member_lag_entries", "The member's greatest lag in the queues led here", lags);

        let leads_catalog = operator.handles.catalog_leader() == Some(cluster.own.node());
        let leaderless = replicas.iter().filter(|replica| replica.leader.is_none()).count();
        let short = led().filter(|queue| queue.lacks_replicas()).count();
        for (name, help, figure) in [
            ("majority", "1 while this node is in touch with a majority", operator.has_majority(cluster).into()),
            ("in_service", "1 once this node has joined, unless it is drained", call.catalog.takes_clients().into()),
            ("catalog_leader", "1 while this node leads the catalog", leads_catalog.into()),
            ("feature_level", "The formats that the cluster may write", cluster.feature_level.0 as usize),
            ("leaders", "Quorum queues that this node leads", led().count()),
            ("replicas", "Quorum queues with a replica on this node", replicas.len()),
            ("leaderless_replicas", "Replicas on this node that know of no leader", leaderless),
            ("under_replicated_queues", "Quorum queues led here with a replica missing", short),
        ] {
            self.series(&format!("shardmq_cluster_{name}"), help, [(Labels::new(), figure as f64)]);
        }
    }

    fn figure(&mut self, name: &str, help: &str, figure: u64) {
        self.series(&format!("rabbitmq_{name}"), help, [(Labels::new(), figure as f64)]);
    }

    /// A name that ends in `_total` makes a counter, and any other a gauge.
    fn series(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metrics = values.into_iter().map(|(labels, value)| {
            let (mut metric, mut counter, mut gauge) =
                (labelled(labels), proto::Counter::default(), proto::Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        self.family(name, help, kind, metrics.collect());
    }

    /// The bounds and sums are divided by `unit`.
    fn histograms<const LEAST: u64, const FACTOR: u64>(
        &mut self,
        name: &str,
        help: &str,
        unit: f64,
        values: impl IntoIterator<Item = (Labels, Histogram<LEAST, FACTOR>)>,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / unit);
            bucket.set_cumulative_count(count);
            bucket
        };
        let metrics = values.into_iter().map(|(labels, value)| {
            let (mut metric, mut histogram) = (labelled(labels), proto::Histogram::default());
            histogram.set_sample_count(value.count());
            histogram.set_sample_sum(value.sum as f64 / unit);
            histogram.set_bucket(value.buckets().map(bucket).collect());
            metric.set_histogram(histogram);
            metric
        });
        self.family(name, help, MetricType::HISTOGRAM, metrics.collect());
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        TextEncoder.encode_utf8(&[family], &mut self.0).expect("it has a name and metrics");
    }
}

fn exchange_labels(vhost: &Name, exchange: ShortStr<'_>) -> Labels {
    vec![("vhost", vhost.to_string()), ("exchange", exchange.to_string())]
}

fn queue_labels(queue: &QueueSpec) -> Labels {
    vec![("vhost", queue.vhost.to_string()), ("queue", queue.name.to_string())]
}

fn labelled(labels: Labels) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    Metric::from_label(labels.into_iter().map(pair).collect())
}
