"""Prometheus metrics, as prometheus_client reads them."""

import time

import pytest

from features import confirming
from management import SHARDS, escape
from metrics import Scrape

pytestmark = pytest.mark.shardmq_only("RabbitMQ serves metrics from a plugin, on another port")

# What RabbitMQ's Grafana overview reads.
GRAFANA = """
identity_info build_info connections channels connections_opened_total connections_closed_total channels_opened_total
channels_closed_total global_publishers global_consumers queues queues_declared_total queues_created_total
queues_deleted_total queue_messages_ready queue_messages_unacked global_messages_received_total
global_messages_received_confirm_total global_messages_confirmed_total global_messages_routed_total
global_messages_delivered_total global_messages_redelivered_total global_messages_acknowledged_total
global_messages_get_empty_total global_messages_unroutable_dropped_total global_messages_unroutable_returned_total
global_messages_delivered_consume_auto_ack_total global_messages_delivered_consume_manual_ack_total
global_messages_delivered_get_auto_ack_total global_messages_delivered_get_manual_ack_total message_size_bytes_bucket
message_size_bytes_count message_size_bytes_sum process_open_fds process_max_fds process_resident_memory_bytes
resident_memory_limit_bytes disk_space_available_bytes erlang_uptime_seconds
""".split()
FAMILIES = """
connection_churn_metrics node_coarse_metrics node_metrics node_persister_metrics auth_attempt_metrics
queue_coarse_metrics queue_consumer_count queue_metrics queue_delivery_metrics queue_exchange_metrics exchange_metrics
connection_coarse_metrics connection_metrics channel_metrics channel_exchange_metrics channel_queue_metrics vhost_status
exchange_names exchange_bindings
""".split()
IDENTITY = {"rabbitmq_identity_info", "rabbitmq_build_info"}


@pytest.mark.parametrize("path, endpoint", [("/metrics", "aggregated"), ("/metrics/per-object", "per-object")])
def test_every_name_of_the_grafana_overview_is_there_once_with_help_and_type(site, path, endpoint):
    site.queue()
    scrape = Scrape(site, path)
    assert scrape.content_type.startswith("text/plain")
    assert [name for name in GRAFANA if not scrape.named(f"rabbitmq_{name}")] == []
    assert [family.name for family in scrape.families if family.type == "unknown" or not family.documentation] == []
    series = [(sample.name, *sorted(sample.labels.items())) for sample in scrape.samples]
    assert len(set(series)) == len(series)
    (identity,) = scrape.named("rabbitmq_identity_info")
    assert identity.labels["rabbitmq_cluster"] == site.api.get("cluster-name")["name"]
    assert identity.labels["rabbitmq_node"] == site.api.get("overview")["node"]
    assert identity.labels["rabbitmq_endpoint"] == endpoint
    bounds = [float(sample.labels["le"]) for sample in scrape.named("rabbitmq_message_size_bytes_bucket")]
    assert bounds == [100, 1e3, 1e4, 1e5, 1e6, 1e7, 5e7, 1e8, float("inf")]
    assert 0 < scrape.total("erlang_uptime_seconds") <= site.api.get("nodes")[0]["uptime"] / 1000


@pytest.mark.parametrize("path, prefix", [("/metrics/per-object", ""), ("/metrics/detailed", "detailed_")])
def test_each_object_has_its_own_figures(site, path, prefix):
    site.exchange("direct", name="x")
    site.queue(name="a", bind="x", key="k")
    site.queue({"x-queue-type": "quorum"}, name="b", bind="x", key="k")
    wire = confirming(site)
    for key in "k", "k", "k", "nowhere":
        wire.publish("x", key, bytes(10), timestamp=77)
    list(wire.confirms(4))
    wire.ack(wire.get("a"))
    wire.qos(2)
    wire.consume("b")
    wire.deliveries(2)
    connection = site.connection_name(wire)
    scrape = Scrape(site, path, family=FAMILIES)

    def check(labels, **figures):
        assert {name: scrape.total(prefix + name, **labels) for name in figures} == figures

    a, b = ({"vhost": site.vhost, "queue": name} for name in "ab")
    check(a, queue_messages=2, queue_messages_bytes=20, queue_get_ack_total=1, queue_messages_acked_total=1)
    check(b, queue_messages_ready=1, queue_messages_unacked=2, queue_messages_unacked_bytes=20, queue_consumers=1)
    check(b, queue_messages_delivered_ack_total=2, queue_exchange_messages_published_total=3)
    check({**a, "queue_type": "rabbit_classic_queue"}, queue_info=1)
    check({**b, "queue_type": "rabbit_quorum_queue"}, queue_info=1)
    check(a, queue_head_message_timestamp=77, queue_consumer_utilisation=0)
    exchange = {"vhost": site.vhost, "exchange": "x"}
    check(exchange, exchange_messages_published_total=4, exchange_messages_unroutable_dropped_total=1)
    channel = {"channel": f"{connection} (1)"}
    check(channel, channel_messages_published_total=4, channel_messages_confirmed_total=4, consumer_prefetch=2)
    check(channel, channel_consumers=1, channel_messages_unacked=2, channel_messages_unroutable_dropped_total=1)
    check({"channel": connection}, connection_channels=1)
    assert scrape.total(f"{prefix}connection_incoming_bytes_total", channel=connection) > 40
    series = [(sample.name, *sorted(sample.labels.items())) for sample in scrape.samples]
    assert len(set(series)) == len(series)


def test_detailed_metrics_are_those_of_the_families_and_vhosts_asked_for(site):
    vhosts = [site.vhost, *(site.add_vhost(f"{site.vhost}-{n}") for n in range(2))]
    for vhost in vhosts:
        site.api.put(f"queues/{vhost}/q")
    site.ch.queue_bind("q", "amq.topic", "k")

    def names(**query):
        return {sample.name for sample in Scrape(site, "/metrics/detailed", **query).samples} - IDENTITY

    assert names() == names(family="unheard_of") == names(family="queue_metrics", vhost="absent") == set()
    assert names(family="queue_consumer_count") == {"rabbitmq_detailed_queue_consumers", "rabbitmq_detailed_queue_info"}
    assert names(family="queue_consumer_count") < names(family="queue_metrics")
    assert [family for family in FAMILIES if not names(family=family)] == []
    scrape = Scrape(site, "/metrics/detailed", family=FAMILIES, vhost=vhosts[:2])
    assert {sample.labels["vhost"] for sample in scrape.samples if "vhost" in sample.labels} == set(vhosts[:2])
    assert scrape.total("cluster_exchange_bindings", exchange="amq.topic", type="topic") == 1
    assert scrape.total("identity_info", rabbitmq_endpoint="detailed") == 1


def test_figures_follow_the_traffic_and_counters_outlive_their_sources(new_site):
    site = new_site()
    for name in "a", "b", "a":
        site.queue(name=name, bind="amq.direct", key="k")
    wire = confirming(site)
    for key, size in [("k", 10)] * 3 + [("nowhere", 5000)]:
        wire.publish("amq.direct", key, bytes(size))
    list(wire.confirms(4))
    wire.ack(wire.get("a"))
    wire.qos(2)
    wire.consume("b")
    wire.deliveries(2)

    scrape = Scrape(site)
    scrape.check(connections=2, channels=2, queues=2, global_consumers=1, global_publishers=1)
    scrape.check(queue_messages_ready=3, queue_messages_unacked=2, queues_declared_total=3, queues_created_total=2)
    depths = "messages", "messages_ready", "messages_unacked", "consumers"
    assert [scrape.total(f"detailed_queue_{name}", vhost=site.vhost, queue="b") for name in depths] == [3, 1, 2, 1]
    buckets = scrape.named("rabbitmq_message_size_bytes_bucket")
    assert all(each.value == sum(n <= float(each.labels["le"]) for n in (10, 10, 10, 5000)) for each in buckets)

    site.disconnect()
    site.api.delete("vhosts/{v}")
    scrape = site.until(lambda: (scrape := Scrape(site)).total("connections") == 0 and scrape)
    scrape.check(queues=0, queues_deleted_total=2, connections_closed_total=2, channels_closed_total=2)
    scrape.check(message_size_bytes_count=4, message_size_bytes_sum=5030, global_publishers=0, global_consumers=0)
    counts = dict(received=4, received_confirm=4, confirmed=4, routed=6, unroutable_dropped=1, acknowledged=1)
    counts |= dict(delivered=3, delivered_get_manual_ack=1, delivered_consume_manual_ack=2, redelivered=0)
    scrape.check(**{f"global_messages_{name}_total": count for name, count in counts.items()})
    assert scrape.named("rabbitmq_detailed_queue_messages") == []


def test_each_shard_tells_its_load(site):
    site.store(site.queues(), [b"m"] * 3)
    samples = [sample for sample in Scrape(site).samples if sample.name.startswith("shardmq_shard_")]
    for topic in "busy", "batch", "cross", "sync":
        found = [sample for sample in samples if topic in sample.name]
        assert {sample.labels["shard"] for sample in found} == {str(shard) for shard in range(SHARDS)}, topic
        assert sum(sample.value for sample in found) > 0, topic


def test_only_queues_that_use_delays_groups_or_keys_have_their_series(site):
    site.queue(name="plain")
    site.queue({"x-group-by": "header:g", "x-dedup-window": 3_600_000}, name="q")
    due = int(time.time()) + 3600
    site.publish("", "q", b"m", headers={"x-deliver-at": due * 1000})
    for key, group in zip("123455", "aaabbb", strict=True):
        site.publish("", "q", b"m", headers={"g": group}, message_id=key)
    assert [bool(site.ch.basic_get("q")[0]) for _ in range(3)] == [True, True, False]
    scrape = Scrape(site)
    own = [it for it in scrape.samples if it.name.startswith("shardmq_queue_") and it.labels["vhost"] == site.vhost]
    assert all(sample.labels == {"vhost": site.vhost, "queue": "q"} for sample in own)
    assert {sample.name.removeprefix("shardmq_queue_"): sample.value for sample in own} == {
        "messages_delayed": 1,
        "next_due_timestamp_seconds": due,
        "messages_blocked": 3,
        "largest_blocked_group_messages": 2,
        "dedup_keys": 5,
        "messages_duplicate_total": 1,
    }
    assert scrape.total("detailed_queue_messages", vhost=site.vhost) == 6


def test_names_stay_label_values(site):
    vhost = site.add_vhost('x"} 1\nforged_metric{a="')
    queues = ['a"b', "back\\slash\\", "täglich ✓", "\\n", "# HELP x"]
    for name in queues:
        site.api.put(f"queues/{escape(vhost)}/{escape(name)}")
    scrape = Scrape(site)
    labels = [sample.labels for sample in scrape.named("rabbitmq_detailed_queue_messages")]
    assert sorted(each["queue"] for each in labels if each["vhost"] == vhost) == sorted(queues)
    assert scrape.named("forged_metric") == []


def test_login_that_is_sent_must_be_a_monitor_and_a_proxy_must_send_one(site):
    logins = [site.user("monitoring"), site.user("administrator"), site.user("management"), ("guest", "wrong")]
    for path in "/metrics", "/metrics/per-object", "/metrics/detailed":
        assert [site.api_for(login).status("GET", path) for login in logins] == [200, 200, 401, 401]
        assert site.api_for(None).status("GET", path, headers={"X-Forwarded-For": "192.0.2.1"}) == 401
