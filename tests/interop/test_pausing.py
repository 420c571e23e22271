"""A paused queue takes messages and delivers none, and a queue's figures say how its consumers keep up."""

import datetime
import time

import pytest
from pika import spec
from playwright.sync_api import expect

from backups import back_up, restore
from browser import Console, chromium
from client import numbered
from manage import Commands
from management import TAKE, Api, pick
from operating import QUORUM, Operator
from storage import StoringBroker

PAUSE, RESUME, QUEUE = "queues/{v}/q/pause", "queues/{v}/q/resume", "queues/{v}/q"


def bodies(wire, count):
    return [delivery.body for delivery in wire.deliveries(count)]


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
    wire.expect_silence()

    site.api.put(RESUME)
    received = []
    for _ in range(5):
        received += wire.deliveries(1)
        wire.ack(received[-1])
    wire.flush()
    assert sorted(delivery.body for delivery in received) == numbered(6)[1:]
    site.expect(QUEUE, state="running", paused=False, messages=0)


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


def test_a_pause_holds_on_every_node_and_under_a_new_leader(cluster):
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

    console_url = cluster[2].http_url
    cluster.kill(1)
    operator.expect(2, QUEUE, state="paused", messages_ready=1, consumers=1)
    wire.expect_silence()
    with chromium() as browser:
        console = Console(browser.new_context())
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
        assert console.faults == []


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
