"""Depths, counters and rates, and what is told of connections, channels and consumers."""

import pytest
from pika import spec

from features import confirming
from management import SHARDS, escape, names, pick
from storage import LITTLE_MEMORY, bulky


def expect_stats(site, path, **counts):
    site.settled(lambda: pick(site.api.get(path).get("message_stats", {}), *counts) == tuple(counts.values()))


def test_depth_is_split_into_ready_and_unacknowledged(site):
    site.store([site.queue(name="q")], [b"12345"] * 7)
    wire, held = site.hold("q", 2)
    depths = {"messages": 7, "messages_ready": 5, "messages_unacknowledged": 2}
    site.expect("queues/{v}/q", **depths, message_bytes=35, message_bytes_ready=25, message_bytes_unacknowledged=10)
    site.expect("vhosts/{v}", **depths)
    wire.ack(held[0])
    wire.close()
    site.expect("queues/{v}/q", messages=6, messages_ready=6, messages_unacknowledged=0, message_bytes=30)


@pytest.mark.shardmq_only("RabbitMQ's counts lag")
def test_counts_are_current_at_every_look(site):
    queues = site.queues()
    for depth in range(4):
        assert [queue["messages"] for queue in site.api.get("queues/{v}")] == [depth] * len(queues)
        assert site.api.get(f"queues/{{v}}/{queues[0]}")["messages_ready"] == depth
        site.fill(queues, 1)


def test_each_way_in_and_out_is_counted(site):
    site.queue(name="q", bind=site.exchange("direct", name="x"), key="k")
    wire = confirming(site)
    for key, mandatory in [("k", False)] * 6 + [("nowhere", False)] * 2 + [("nowhere", True)]:
        wire.publish("x", key, b"m", mandatory=mandatory)
    list(wire.confirms(9))
    wire.get("q", no_ack=True)
    wire.send(spec.Basic.Reject(wire.get("q").method.delivery_tag, requeue=True))
    wire.qos(2)
    wire.consume("q")
    held = wire.deliveries(2)
    wire.call(spec.Basic.Cancel("q"), spec.Basic.CancelOk)
    for event in held:
        wire.ack(event)
    wire.consume("q", no_ack=True)
    wire.deliveries(3)
    wire.call(spec.Basic.Get(queue="q"), spec.Basic.GetEmpty)

    out = dict(get_no_ack=1, get=1, deliver=2, deliver_no_ack=3, deliver_get=7, redeliver=1, get_empty=1)
    into = dict(publish=9, confirm=9, drop_unroutable=2, return_unroutable=1)
    expect_stats(site, "queues/{v}/q", publish=6, **out)
    expect_stats(site, f"channels/{escape(site.connection_name(wire) + ' (1)')}", **into, **out)
    expect_stats(site, "vhosts/{v}", **into, **out)
    expect_stats(site, "exchanges/{v}/x", publish_in=9, publish_out=6)
    assert site.api.get("queues/{v}/q")["message_stats"]["ack"] >= 2  # RabbitMQ counts a reject too


@pytest.mark.parametrize("path", ["queues/{v}/q", "vhosts/{v}", "overview"])
def test_rate_rises_with_traffic(site, path):
    def rate_after_a_publish():
        site.publish("", "q", b"m")
        return site.api.get(path).get("message_stats", {}).get("publish_details", {}).get("rate", 0) > 0

    site.queue(name="q")
    site.settled(rate_after_a_publish)


def test_rate_falls_to_zero_without_traffic(site):
    def rate():
        return site.api.get("queues/{v}/q").get("message_stats", {}).get("publish_details", {}).get("rate", 0)

    site.queue(name="q")
    site.settled(lambda: site.publish("", "q", b"m") or rate() > 0)
    site.settled(lambda: rate() == 0)


def test_connection_channel_and_consumer_are_described_until_they_end(site):
    user = site.user()
    site.fill([site.queue(name="q")], 5)
    wire = site.wire_as(user, frame_max=8192, heartbeat=50)
    wire.open_channel(7)
    wire.qos(3, channel=7)
    wire.consume("q", "worker", channel=7, arguments={"x-priority": 2})
    name = site.connection_name(wire)
    connection, channel = f"connections/{escape(name)}", f"channels/{escape(name + ' (7)')}"

    port = wire.sock.getsockname()[1]
    site.expect(connection, user=user, vhost=site.vhost, channels=2, peer_port=port, frame_max=8192, timeout=50)
    assert site.expect(connection, state="running", auth_mechanism="PLAIN", ssl=False)["recv_oct"] > 0
    site.expect(channel, number=7, prefetch_count=3, messages_unacknowledged=3, consumer_count=1, confirm=False)
    (consumer,) = site.settled(lambda: site.api.get("consumers/{v}"))
    assert pick(consumer, "consumer_tag", "prefetch_count", "ack_required", "active") == ("worker", 3, True, True)
    assert (consumer["arguments"], consumer["queue"]) == ({"x-priority": 2}, {"name": "q", "vhost": site.vhost})
    assert pick(consumer["channel_details"], "connection_name", "number", "user") == (name, 7, user)
    site.expect("queues/{v}/q", consumers=1, consumer_details=[consumer])

    wire.close()
    site.settled(lambda: site.api.status("GET", connection) == site.api.status("GET", channel) == 404)
    site.settled(lambda: site.api.get("consumers/{v}") == [])


def test_single_active_consumer_is_told_from_the_waiting_one(site):
    site.queue({"x-single-active-consumer": True}, name="q")
    for tag in "first", "second":
        site.wire().consume("q", tag)
    site.expect("queues/{v}/q", single_active_consumer_tag="first")
    expected = [("first", True, "single_active"), ("second", False, "waiting")]
    fields = "consumer_tag", "active", "activity_status"
    site.settled(lambda: sorted(pick(each, *fields) for each in site.api.get("consumers/{v}")) == expected)


def test_direct_reply_to_shows_no_queue(site):
    site.wire().consume("amq.rabbitmq.reply-to", no_ack=True)
    assert site.api.get("queues/{v}") == site.api.get("bindings/{v}") == []


def test_totals_of_the_overview_and_of_the_shards_agree(new_site):
    site = new_site()
    queues = site.queues()
    site.fill(queues, 2)
    site.hold(queues[0], 1)
    site.wire().consume(site.queue())
    site.settled(lambda: len(site.api.get("connections")) == 3)
    overview, shards = site.api.get("overview"), site.api.get("shards")

    depths = "messages", "messages_ready", "messages_unacknowledged"
    assert pick(overview["queue_totals"], *depths) == (32, 31, 1)
    assert overview["object_totals"] == dict(connections=3, channels=3, queues=17, consumers=1, exchanges=15)
    assert overview["message_stats"]["publish"] == 32  # by a connection that has closed
    assert pick(overview["churn_rates"], "connection_created", "connection_closed", "queue_created") == (4, 1, 17)
    assert [shard["id"] for shard in shards] == list(range(SHARDS))
    totals = [sum(shard[field] for shard in shards) for field in (*depths, "queues", "connections", "consumers")]
    assert totals == [32, 31, 1, 17, 3, 1]
    assert all(0 <= shard["busy"] <= 1 and shard["busy_seconds"] > 0 for shard in shards)
    assert sum(shard["cross_shard_messages"] for shard in shards) > 0


def test_backlog_on_disk_is_counted_after_a_restart(new_site):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(300)
    site.store([site.queue(name="q")], bodies)
    for _ in range(2):
        assert pick(site.api.get("queues/{v}/q"), "messages", "message_bytes") == (300, 300 * len(bodies[0]))
        site.restart()


@pytest.mark.shardmq_only("RabbitMQ accepts a mistyped argument in silence")
def test_mistyped_argument_is_a_warning_on_the_queue(site):
    site.queue({"x-mesage-ttl": 1}, name="typo")
    site.queue({"x-message-ttl": 1}, name="right")
    right, typo = site.api.get("queues/{v}")
    assert names([right, typo]) == ["right", "typo"] and right["warnings"] == []
    assert "x-message-ttl" in typo["warnings"][0]


def test_alarm_shows_in_the_overview_the_node_and_the_health_check(new_site):
    site = new_site("--disk-free-min", "1000PiB")
    site.settled(lambda: site.api.get("overview")["alarms"])
    assert site.api.get("nodes")[0]["disk_free_alarm"]
    response = site.api.send("GET", "health/checks/alarms")
    assert (response.status_code, response.json()["status"]) == (503, "failed")
    wire = site.confirming_wire()
    wire.publish("", site.queue(), b"m")
    wire.expect(spec.Connection.Blocked)
    site.expect(f"connections/{escape(site.connection_name(wire))}", state="blocked")
