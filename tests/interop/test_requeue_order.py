"""A quorum queue with no delivery limit requeues at the back."""

import pytest
from pika import spec

from features import QUORUM, reject

UNLIMITED = {**QUORUM, "x-delivery-limit": -1}


def consume(broker, queue, count, failing):
    """With prefetch 1, requeues `failing` and acknowledges the others; gives the bodies in order."""
    wire, seen = broker.wire(), []
    wire.qos(1)
    wire.consume(queue)
    for _ in range(count):
        delivery = wire.expect(spec.Basic.Deliver)
        seen.append(delivery.body)
        wire.send((spec.Basic.Nack if delivery.body == failing else spec.Basic.Ack)(delivery.method.delivery_tag))
    return seen


@pytest.mark.one_shard_too
def test_message_that_always_fails_does_not_block_the_others(broker):
    queue = broker.queue(UNLIMITED)
    broker.fill([queue], 3)
    assert consume(broker, queue, 4, failing=b"0") == [b"0", b"1", b"2", b"0"]


@pytest.mark.shardmq_only("RabbitMQ mixes the priorities two to one")
def test_urgent_message_that_always_fails_takes_turns_with_the_others(site):
    queue = site.queue(UNLIMITED)
    site.fill([queue], 2)
    site.publish("", queue, b"urgent", priority=9)
    assert consume(site, queue, 5, failing=b"urgent") == [b"urgent", b"0", b"urgent", b"1", b"urgent"]


@pytest.mark.shardmq_only("RabbitMQ mixes the priorities two to one")
def test_urgent_message_that_always_fails_does_not_block_those_that_a_channel_gave_back(site):
    queue = site.queue(UNLIMITED)
    site.fill([queue], 2)
    site.hold(queue, 2)[0].close_channel()
    site.publish("", queue, b"urgent", priority=9)
    assert consume(site, queue, 4, failing=b"urgent") == [b"urgent", b"0", b"urgent", b"1"]


def test_it_goes_behind_what_is_there_and_ahead_of_what_comes(site):
    queue = site.queue(UNLIMITED)
    site.fill([queue], 3)
    first, second = (site.get(queue, auto_ack=False)[0] for _ in range(2))
    site.ch.basic_reject(second.delivery_tag)
    site.until(lambda: site.ready(queue) == 2)
    site.publish("", queue, b"3")
    site.ch.basic_reject(first.delivery_tag)
    site.until(lambda: site.ready(queue) == 4)
    if site.server:
        assert [row["payload"] for row in site.api.get(f"queues/{{v}}/{queue}/messages")] == ["2", "1", "3", "0"]
    assert site.bodies(queue) == [b"2", b"1", b"3", b"0"]


def test_closed_channel_returns_messages_to_their_places(site):
    queue = site.queue(UNLIMITED)
    site.fill([queue], 3)
    wire, _ = site.hold(queue, 2)
    wire.close_channel()
    site.until(lambda: site.ready(queue) == 3)
    assert site.bodies(queue) == [b"0", b"1", b"2"]


def test_purge_takes_what_is_at_the_back(site):
    queue = site.queue({**UNLIMITED, "x-max-length-bytes": 100})
    site.fill([queue], 3)
    reject(site, queue, requeue=True)
    site.until(lambda: site.ready(queue) == 3)
    assert site.ch.queue_purge(queue).method.message_count == 3
    site.publish("", queue, b"later")
    assert site.bodies(queue) == [b"later"]
