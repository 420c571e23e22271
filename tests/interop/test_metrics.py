"""Prometheus metrics, as prometheus_client reads them."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from features import confirming
from management import SHARDS, escape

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
resident_memory_limit_bytes disk_space_available_bytes
""".split()


class Scrape:
    def __init__(self, site):
        response = site.api_for(None).send("GET", "/metrics")
        assert response.status_code == 200
        self.content_type = response.headers["Content-Type"]
        self.families = list(text_string_to_metric_families(response.content.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def named(self, name):
        return [sample for sample in self.samples if sample.name == name]

    def total(self, name, **labels):
        values = [sample.value for sample in self.named(f"rabbitmq_{name}") if labels.items() <= sample.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    def check(self, **totals):
        assert {name: self.total(name) for name in totals} == totals


def test_every_name_of_the_grafana_overview_is_there_once_with_help_and_type(site):
    scrape = Scrape(site)
    assert scrape.content_type.startswith("text/plain")
    assert [name for name in GRAFANA if not scrape.named(f"rabbitmq_{name}")] == []
    assert [family.name for family in scrape.families if family.type == "unknown" or not family.documentation] == []
    series = [(sample.name, *sorted(sample.labels.items())) for sample in scrape.samples]
    assert len(set(series)) == len(series)
    (identity,) = scrape.named("rabbitmq_identity_info")
    assert identity.labels["rabbitmq_cluster"] == site.api.get("cluster-name")["name"]
    assert identity.labels["rabbitmq_node"] == site.api.get("overview")["node"]
    assert identity.labels["rabbitmq_endpoint"]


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


def test_login_that_is_sent_must_be_a_monitor(site):
    logins = [site.user("monitoring"), site.user("administrator"), site.user("management"), ("guest", "wrong")]
    assert [site.api_for(login).status("GET", "/metrics") for login in logins] == [200, 200, 401, 401]
