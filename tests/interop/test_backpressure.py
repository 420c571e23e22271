"""A client that stops reading, or publishes flat out, holds up nobody else."""

import contextlib

import pytest
from pika import spec

from client import numbered

COUNT, SIZE = 512, 64 << 10  # together far more than the socket buffers hold

pytestmark = [pytest.mark.time_limit(30), pytest.mark.one_shard_too]


def publish_bulk(broker, queue):
    wire = broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    for number in numbered(COUNT):
        wire.publish("", queue, number.ljust(SIZE))
        wire.flush()
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(COUNT))


def stall(broker):
    """Gives a queue and its auto-ack consumer, which has read none of the bulk that was published."""
    queue, stalled = broker.queue(), broker.wire()
    stalled.consume(queue, no_ack=True)
    publish_bulk(broker, queue)
    return queue, stalled


def check_others_are_served(broker):
    for queue in broker.queues():
        wire = broker.wire()
        wire.publish("", queue, b"m")
        assert wire.get(queue).body == b"m"


def test_stalled_consumer_holds_up_nobody_and_catches_up_later(broker):
    _, stalled = stall(broker)
    check_others_are_served(broker)
    assert [stalled.expect(spec.Basic.Deliver).body.rstrip() for _ in range(COUNT)] == numbered(COUNT)


@pytest.mark.shardmq_only("how much is buffered for a consumer")
def test_backlog_of_a_stalled_consumer_stays_in_the_queue_for_others(broker):
    (queue, _), other = stall(broker), broker.wire()
    assert broker.ready(queue) > COUNT // 2
    other.consume(queue, no_ack=True)
    while other.expect(spec.Basic.Deliver).body.rstrip() != b"%d" % (COUNT - 1):
        pass


def test_death_of_a_stalled_consumer_loses_nothing(broker):
    queue, stalled = broker.queue(), broker.wire()
    stalled.consume(queue)
    publish_bulk(broker, queue)
    stalled.sock.close()
    broker.until(lambda: broker.ready(queue) == COUNT)


def test_worker_whose_acks_sit_behind_its_own_publishes_keeps_going(broker):
    jobs, results, worker = broker.queue(), broker.queue(), broker.wire()
    broker.fill([jobs], COUNT // 4)
    worker.qos(1)
    worker.consume(jobs)
    for _ in range(COUNT // 4):
        job = worker.expect(spec.Basic.Deliver)
        worker.publish("", results, bytes(SIZE))
        worker.ack(job)
    worker.flush()
    broker.until(lambda: broker.ready(results) == COUNT // 4)


@pytest.mark.shardmq_only("how much is buffered for a publisher")
def test_publisher_that_never_reads_its_returns_is_no_longer_read(broker):
    wire = broker.wire()
    wire.publish("", broker.name(), bytes(SIZE), mandatory=True)
    publish, sent = wire.take_outgoing(), 0
    wire.sock.settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        while sent < 8 * COUNT:
            wire.sock.sendall(publish)
            sent += 1
    assert sent < 8 * COUNT, "the broker buffers returns without bound"
    check_others_are_served(broker)
