"""Quorum queues, and the types that are refused."""

import pytest
from pika import spec

from client import numbered
from features import QUORUM, accepted, dead_letter_to, deaths, reject


def delivery_count(properties):
    return (properties.headers or {}).get("x-delivery-count")


def test_delivery_count_appears_with_the_first_redelivery(broker):
    queue, wire = broker.queue(QUORUM), broker.wire()
    broker.publish("", queue, b"m")
    wire.consume(queue)
    for count in None, 1, 2:
        [event] = wire.deliveries(1)
        assert (delivery_count(event.properties), event.method.redelivered) == (count, bool(count))
        wire.send(spec.Basic.Nack(event.method.delivery_tag, requeue=True))
    assert b"x-delivery-countl" in event.raw_properties


def test_classic_queue_counts_nothing(broker):
    queue = broker.queue()
    broker.publish("", queue, b"m")
    assert {reject(broker, queue, requeue=True)[1].headers for _ in range(25)} == {None}


@pytest.mark.parametrize(("limit", "deliveries"), [(0, 1), (2, 3), (None, 21)])
def test_limit_allows_that_many_redeliveries_and_is_20_by_default(broker, limit, deliveries):
    dead, arguments = broker.queue(), {} if limit is None else {"x-delivery-limit": limit}
    queue = broker.queue({**QUORUM, **arguments, **dead_letter_to(dead)})
    broker.publish("", queue, b"m")
    for _ in range(deliveries):
        reject(broker, queue, requeue=True)
    assert deaths(broker.get(dead)[1]) == [(queue, "delivery_limit", 1)]
    assert broker.bodies(queue) == []


def test_negative_limit_means_none(broker):
    queue = broker.queue({**QUORUM, "x-delivery-limit": -1})
    broker.publish("", queue, b"m")
    for _ in range(25):
        reject(broker, queue, requeue=True)
    assert delivery_count(broker.get(queue)[1]) == 25


def test_consumers_that_die_use_up_the_limit_and_the_queue_moves_on(broker):
    queue = broker.queue({**QUORUM, "x-delivery-limit": 1})
    broker.fill([queue], 2)
    for body, count in (b"0", None), (b"0", 1), (b"1", None):
        wire = broker.wire()
        wire.qos(1)
        wire.consume(queue)
        [event] = wire.deliveries(1)
        assert (event.body, delivery_count(event.properties)) == (body, count)
        wire.sock.close()
        broker.until(lambda: broker.consumers(queue) == 0)


@pytest.mark.parametrize(
    ("flags", "word"),
    [({"durable": False}, "non-durable"), ({"exclusive": True}, "exclusive"), ({"auto_delete": True}, "auto-delete")],
)
def test_quorum_queue_cannot_be_temporary(broker, flags, word):
    queue, wire = broker.name(), broker.wire()
    wire.send(spec.Queue.Declare(queue=queue, arguments=QUORUM, **{"durable": True, **flags}))
    wire.expect_channel_error(406, word)
    assert not broker.exists(queue)


def test_quorum_queue_needs_a_name(broker):
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue="", durable=True, arguments=QUORUM))
    wire.expect_channel_error(406)


def test_redeclare_cannot_change_the_type_or_the_limit(broker):
    quorum, classic, wire = broker.queue(QUORUM), broker.queue(), broker.wire()
    broker.queue(QUORUM, name=quorum)
    for queue, arguments, word in (
        (quorum, {"x-queue-type": "classic"}, "x-queue-type"),
        (quorum, {}, "x-queue-type"),
        (classic, QUORUM, "x-queue-type"),
        (quorum, {**QUORUM, "x-delivery-limit": 3}, "x-delivery-limit"),
    ):
        wire.send(spec.Queue.Declare(queue=queue, durable=True, arguments=arguments))
        wire.expect_channel_error(406, word)


def test_arguments_for_clusters_are_accepted(broker):
    broker.queue({**QUORUM, "x-quorum-initial-group-size": 3, "x-queue-leader-locator": "balanced"})


def test_reject_publish_nacks_once_the_queue_is_full(broker):
    """RabbitMQ lets a quorum queue overshoot a little."""
    queue = broker.queue({**QUORUM, "x-max-length": 2, "x-overflow": "reject-publish"})
    taken = [body for body in numbered(10) if accepted(broker, queue, body)]
    assert 2 <= len(taken) < 10
    assert broker.bodies(queue) == numbered(len(taken))


def test_delay_queue_as_celery_declares_it(broker):
    exchange = broker.exchange("topic")
    work = broker.queue(QUORUM, bind=exchange, key="#")
    strategy = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    delay = broker.queue({**QUORUM, **strategy, "x-message-ttl": 20, "x-dead-letter-exchange": exchange})
    broker.publish("", delay, b"m")
    assert deaths(broker.get(work)[1]) == [(delay, "expired", 1)]


@pytest.mark.shardmq_only("RabbitMQ has streams")
def test_stream_is_refused(broker):
    queue, wire = broker.name(), broker.wire()
    wire.send(spec.Queue.Declare(queue=queue, durable=True, arguments={"x-queue-type": "stream"}))
    wire.expect_channel_error(406, "x-queue-type", "stream")
    assert not broker.exists(queue)


@pytest.mark.shardmq_only("RabbitMQ refuses this")
def test_quorum_queue_takes_priorities(broker):
    queue = broker.queue({**QUORUM, "x-max-priority": 9})
    for priority in 1, 9, 0, 5, 6:
        broker.publish("", queue, str(priority), priority=priority)
    assert b"".join(broker.bodies(queue)) == b"96510"


@pytest.mark.shardmq_only("RabbitMQ refuses this")
def test_quorum_queues_share_a_global_prefetch(broker):
    queues, wire = [broker.queue(QUORUM) for _ in range(4)], broker.wire()
    wire.qos(3, global_qos=True)
    for queue in queues:
        wire.consume(queue)
    broker.fill(queues, 3)
    wire.ack(wire.deliveries(3)[0])
    wire.deliveries(1)
    wire.expect_silence()
