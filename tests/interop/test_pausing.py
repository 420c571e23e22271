"""A paused queue takes messages and delivers none, and a queue's figures say how its consumers keep up."""

import datetime
import time

import pytest
from pika import spec
from playwright.sync_api import expect

from backups import back_up, restore
from client import numbered
from manage import Commands
from management import TAKE, Api, pick
from metrics import Scrape
from operating import QUORUM, Operator
from storage import LITTLE_MEMORY, StoringBroker
from test_parking import park
from waiting import until

PAUSE, RESUME, QUEUE = "queues/{v}/q/pause", "queues/{v}/q/resume", "queues/{v}/q"
FIRST_STAMP = 1_600_000_000


def bodies(wire, count):
    return [delivery.body for delivery in wire.deliveries(count)]


def paused_gauges(site):
    gauges = Scrape(site).named("shardmq_queue_paused")
    return {it.labels["queue"]: it.value for it in gauges if it.labels["vhost"] == site.vhost}


@pytest.mark.shardmq_only("RabbitMQ cannot pause a queue")
@pytest.mark.parametrize("global_qos", [False, True], ids=["own_prefetch", "global_prefetch"])
@pytest.mark.parametrize("arguments", [None, QUORUM, {"x-group-by": "header:g"}], ids=["classic", "quorum", "groups"])
def test_a_paused_queue_takes_messages_and_acks_but_delivers_nothing(site, arguments, global_qos):
    queue, wire = site.queue(arguments, name="q"), site.wire()
    wire.qos(2, global_qos=global_qos)
    wire.consume(queue)
    site.fill([queue], 5)
    first, second = wire.deliveries(2)

    site.api.put(PAUSE)
    site.api.put(PAUSE)
    site.policy({"max-length": 100})
    wire.ack(first)
    wire.send(spec.Basic.Nack(second.method.delivery_tag))
    wire.flush()
    site.publish("", queue, b"5")
    site.expect(QUEUE, state="paused", paused=True, messages_ready=5, messages_unacknowledged=0)
    assert site.ch.basic_get(queue)[0] is None
    assert paused_gauges(site) == {"q": 1}
    wire.expect_silence()

    site.api.put(RESUME)
    received = []
    for _ in range(5):
        received += wire.deliveries(1)
        wire.ack(received[-1])
    wire.flush()
    assert sorted(delivery.body for delivery in received) == numbered(6)[1:]
    site.expect(QUEUE, state="running", paused=False, messages=0)
    assert paused_gauges(site) == {}


@pytest.mark.shardmq_only("RabbitMQ cannot pause a queue")
def test_pausing_takes_the_configure_permission_and_leaves_the_queue_open_to_an_operator(site):
    site.fill([site.queue(name="q")], 2)
    reader = site.api_for(site.user("management", permissions={"configure": ""}))
    reader.refused(401, "PUT", PAUSE, None, "configure access")
    site.api.refused(404, "PUT", "queues/{v}/missing/pause")
    site.api.put(PAUSE)
    reader.refused(401, "PUT", RESUME, None, "configure access")
    assert site.api.post("queues/{v}/q/get", TAKE)[0]["payload"] == "0"

    site.api.delete(QUEUE)
    site.fill([site.queue(name="q")], 1)
    assert site.bodies("q") == [b"0"]


def test_a_pause_lasts_through_a_crash_a_conversion_and_a_restore_but_not_a_deletion(managed, new_server, tmp_path):
    shardmq = Commands(managed.server.http_url)
    for name in "kept", "resumed", "again":
        shardmq("queues", "declare", name)
        assert f'paused queue "{name}"' in shardmq("queues", "pause", name)
    shardmq("queues", "resume", "resumed")
    shardmq("queues", "delete", "again", "--yes")
    shardmq("queues", "declare", "again")
    shardmq("queues", "convert", "kept", "--to", "quorum")
    managed.store(["kept", "resumed", "again"], [b"m"])
    assert "paused" in shardmq("queues", "show", "kept")

    managed.end("kill")
    assert managed.folder.check()[0] == 0
    managed.start(shards=2)
    back_up(managed.server, tmp_path / "backup")
    restored = StoringBroker(restore(tmp_path / "backup", new_server(shards=3)).start())
    for broker in managed, restored:
        assert [broker.bodies(name) for name in ("kept", "resumed", "again")] == [[], [b"m"], [b"m"]]
        Api(broker.server.http_url).put("queues/{v}/kept/resume")
        assert broker.bodies("kept") == [b"m"]
    restored.disconnect()


def test_a_pause_holds_on_every_node_and_under_a_new_leader(console, cluster):
    operator = Operator(cluster)
    queue, wire = operator.declare(1, "q", QUORUM), cluster.broker(2).wire()
    cluster.wait_until_replicated(queue)
    wire.qos(2)
    wire.consume(queue)
    cluster.broker(3).fill([queue], 3)
    held = wire.deliveries(2)
    assert [it["messages_unacknowledged"] for it in operator.api(3).get("consumers")] == [2]

    operator.api(3).put(PAUSE)
    for delivery in held:
        wire.ack(delivery)
    wire.flush()
    operator.expect(2, QUEUE, messages=1, messages_ready=1)
    assert cluster.broker(3).ch.basic_get(queue)[0] is None
    classic = operator.declare(1, "classic")
    cluster.broker(1).fill([classic], 1)
    operator.api(2).put("queues/{v}/classic/pause")
    operator.expect(1, "queues/{v}/classic", state="paused")
    assert cluster.broker(3).ch.basic_get(classic)[0] is None
    assert operator.api(3).post("queues/{v}/classic/get", TAKE)[0]["payload"] == "0"
    operator.api(2).delete("queues/{v}/classic")

    console_url = cluster[2].http_url
    cluster.kill(1)
    operator.expect(2, QUEUE, state="paused", messages_ready=1, consumers=1)
    wire.expect_silence()
    console.open(console_url)
    console.log_in()
    console.follow("Queues")
    expect(console.row("q")).to_contain_text("paused")
    console.follow("Queues", "q")
    expect(console.main).to_contain_text("This queue is paused.")
    console.do("Resume")
    assert bodies(wire, 1) == [b"2"]
    console.skip_to_next_poll()
    expect(console.card("Consumers").get_by_role("cell").last).to_have_text("1")
    console.do("Pause")
    expect(console.main).to_contain_text("This queue is paused.")


@pytest.mark.shardmq_only("RabbitMQ has no count for each consumer")
def test_each_consumer_shows_its_unacked_count(site):
    queue, wire = site.queue(name="q"), site.wire()
    site.fill([queue], 5)
    for tag, prefetch in ("three", 3), ("two", 2), ("none", 1):
        wire.qos(prefetch)
        wire.consume(queue, tag)
        wire.deliveries(0 if tag == "none" else prefetch)
    consumers = site.api.get(QUEUE)["consumer_details"]
    counts = dict(pick(consumer, "consumer_tag", "messages_unacknowledged") for consumer in consumers)
    assert counts == {"three": 3, "two": 2, "none": 0}


def test_utilisation_falls_while_messages_wait_for_a_consumer(site):
    queue, wire = site.queue(name="q"), site.wire()
    site.expect(QUEUE, consumer_utilisation=0)
    wire.qos(1)
    wire.consume(queue)
    site.expect(QUEUE, consumer_utilisation=1, consumer_capacity=1)
    site.fill([queue], 2)
    site.settled(lambda: site.api.get(QUEUE)["consumer_utilisation"] < 0.9)


def test_a_queue_shows_its_oldest_timestamp_and_since_when_it_is_idle(site):
    queue, wire = site.queue(name="q"), site.wire()
    start = time.time()
    for stamp in 1_600_000_000, 1_600_000_500:
        site.publish("", queue, b"", timestamp=stamp)
    first = wire.get(queue)
    site.expect(QUEUE, head_message_timestamp=1_600_000_000)
    wire.ack(first)
    wire.flush()
    site.expect(QUEUE, head_message_timestamp=1_600_000_500)
    since = site.settled(lambda: site.api.get(QUEUE).get("idle_since"))
    assert start - 1 <= datetime.datetime.fromisoformat(since).timestamp() <= time.time()


def test_the_timestamp_of_a_head_on_disk_is_read_through_any_node(new_cluster):
    cluster, count = new_cluster(flags=LITTLE_MEMORY).start(), 200
    operator, broker = Operator(cluster), cluster.broker(1)
    queue, wire = operator.declare(1, "q"), broker.wire()
    for number in range(count):
        broker.publish("", queue, bytes(64 << 10), timestamp=FIRST_STAMP + number)
    wire.consume(queue)
    deliveries = wire.deliveries(count)

    def listed():
        return operator.api(2).get("queues")[0]

    def scraped(path, name, **query):
        return Scrape(cluster[1], path, **query).total(f"{name}_head_message_timestamp")

    # Deliveries that stay unacknowledged are paged out.
    until(lambda: listed()["messages_paged_out"] >= count * 0.8)
    readers = {
        50: lambda: operator.api(2).get(QUEUE)["head_message_timestamp"],
        90: lambda: scraped("/metrics/detailed", "detailed_queue", family="queue_metrics"),
        130: lambda: scraped("/metrics/per-object", "queue"),
    }
    for head, read in readers.items():
        wire.send(spec.Basic.Ack(deliveries[head - 1].method.delivery_tag, multiple=True))
        wire.flush()
        until(lambda: listed()["messages"] == count - head)  # noqa: B023
        assert listed()["head_message_timestamp"] is None
        assert read() == listed()["head_message_timestamp"] == FIRST_STAMP + head


def test_a_queue_that_nobody_has_used_since_the_start_or_its_import_is_idle(new_site):
    site = new_site()

    def check_idle_since(queue, start):
        since = site.settled(lambda: site.api.get(f"queues/{{v}}/{queue}").get("idle_since"))
        assert start - 0.5 <= datetime.datetime.fromisoformat(since).timestamp() <= time.time()
        return since

    site.queue(name="old")
    start = time.time()
    site.restart()
    since = check_idle_since("old", start)
    later = time.time()
    site.api.post("definitions/{v}", {"queues": [{"name": f"new{n}", "durable": True} for n in range(10)]})
    for n in range(10):
        check_idle_since(f"new{n}", later)
    assert check_idle_since("old", start) == since


@pytest.mark.shardmq_only("RabbitMQ parks no messages")
def test_a_parked_message_is_not_the_head(site):
    queue = site.queue(QUORUM, name="q")
    park(site, queue, b"poison")
    site.publish("", queue, b"", timestamp=FIRST_STAMP)
    site.expect(QUEUE, messages=1, head_message_timestamp=FIRST_STAMP)
