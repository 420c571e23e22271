"""`x-delayed-retry-*` makes a returned message wait before its next delivery."""

import time

import pytest
from pika import spec

from features import LONG_MS, dead_letter_to, deaths, each_queue_type, reject
from storage import PERSISTENT

pytestmark = pytest.mark.shardmq_only("RabbitMQ 4.2 ignores these arguments")


def retrying(first_ms, kind="all", **others):
    arguments = {"type": kind, "min": first_ms} | others
    return {f"x-delayed-retry-{name}": value for name, value in arguments.items()}


@each_queue_type
@pytest.mark.parametrize(("backoff", "waits_ms"), [("linear", [50, 100, 150]), ("exponential", [50, 100, 200])])
def test_waits_grow_until_the_delivery_limit(broker, kind, backoff, waits_ms):
    dead = broker.queue()
    queue = broker.queue(
        kind | retrying(50, max=1000, backoff=backoff) | {"x-delivery-limit": 3} | dead_letter_to(dead)
    )
    broker.publish("", queue, b"")
    wire = broker.wire()
    wire.consume(queue)
    delivery = wire.expect(spec.Basic.Deliver)
    for count, wait_ms in enumerate(waits_ms, 1):
        start = time.monotonic()
        wire.send(spec.Basic.Nack(delivery.method.delivery_tag, requeue=True))
        delivery = wire.expect(spec.Basic.Deliver)
        assert time.monotonic() - start >= wait_ms / 1000
        assert (delivery.method.redelivered, delivery.properties.headers["x-delivery-count"]) == (True, count)
    wire.send(spec.Basic.Nack(delivery.method.delivery_tag, requeue=True))
    wire.flush()
    assert deaths(broker.get(dead)[1]) == [(queue, "delivery_limit", 1)]


@pytest.mark.parametrize(
    ("retry_type", "ready"),
    [
        ("all", []),
        ("failed", [b"nack"]),
        ("returned", [b"reject", b"close"]),
        ("disabled", [b"nack", b"reject", b"close"]),
    ],
)
@pytest.mark.no_cluster_run
def test_type_says_which_returns_wait(broker, retry_type, ready):
    queue, wire = broker.queue(retrying(LONG_MS, retry_type)), broker.wire()
    for body in b"nack", b"reject", b"close":
        broker.publish("", queue, body)
        wire.get(queue)
    wire.send(spec.Basic.Nack(1, requeue=True))
    wire.send(spec.Basic.Reject(2, requeue=True))
    wire.close_channel()
    broker.publish("", queue, b"new")
    assert broker.bodies(queue) == [*ready, b"new"]
    assert broker.ch.queue_purge(queue).method.message_count == 3 - len(ready)


@each_queue_type
def test_retried_message_returns_to_its_place(broker, kind):
    queue = broker.queue(kind | retrying(50))
    broker.fill([queue], 3)
    reject(broker, queue, requeue=True)
    broker.until(lambda: broker.ready(queue) == 3)
    assert broker.bodies(queue) == [b"0", b"1", b"2"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"x-delayed-retry-type": "all"}, "x-delayed-retry-min"),
        (retrying(10, "some"), "x-delayed-retry-type"),
        (retrying(0), "x-delayed-retry-min"),
        (retrying(10, max=9), "x-delayed-retry-max"),
        (retrying(10, backoff="square"), "x-delayed-retry-backoff"),
        ({"x-group-by": "header:"}, "x-group-by"),
        ({"x-group-by": "routing-key", "x-max-priority": 2}, "x-group-by"),
        ({"x-dedup-window": "1m"}, "x-dedup-window"),
        ({"x-dedup-window": 10, "x-dedup-header": 7}, "x-dedup-header"),
    ],
)
@pytest.mark.no_cluster_run
def test_bad_argument_of_a_work_queue_is_named(broker, arguments, named):
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue=broker.name(), durable=True, arguments=arguments))
    wire.expect_channel_error(406, f"'{named}'")


def test_wait_survives_a_restart(new_broker, ending):
    broker = new_broker()
    long, short = broker.queue(retrying(LONG_MS)), broker.queue(retrying(1000))
    broker.store([long, short], [b"retried"])
    start = time.monotonic()
    for queue in long, short:
        reject(broker, queue, requeue=True)
        # This confirm shows that the journal has the rejection too.
        broker.publish("", queue, b"new", delivery_mode=PERSISTENT)
    broker.restart(ending, shards=3)
    broker.restart(ending)
    assert broker.bodies(long) == [b"new"]
    broker.until(lambda: broker.ready(short) == 2)
    assert time.monotonic() - start >= 1
    method, properties, body = broker.get(short)
    assert (body, method.redelivered, properties.headers["x-delivery-count"]) == (b"retried", True, 1)


def test_retries_beyond_memory_wait_on_disk_and_keep_their_counts(new_broker):
    broker, count = new_broker("--memory-limit", "16MiB", shards=4), 5000
    queue = broker.queue(retrying(1000))
    broker.store([queue], [b"%d" % number for number in range(count)])
    wire = broker.wire()
    wire.consume(queue)
    first = wire.deliveries(count)
    # No two that wait are neighbours, so each takes memory of its own.
    for delivery in first[::2]:
        wire.send(spec.Basic.Nack(delivery.method.delivery_tag, requeue=True))
    again = wire.deliveries(count // 2)
    assert sorted(int(delivery.body) for delivery in again) == list(range(0, count, 2))
    assert {(it.method.redelivered, it.properties.headers["x-delivery-count"]) for it in again} == {(True, 1)}
    wire.expect_silence()
