"""A delivery that stays unacknowledged for too long closes its channel."""

import time

import pytest

from client import Broker
from features import LONG_MS, each_queue_type

pytestmark = [
    pytest.mark.one_shard_too,
    pytest.mark.shardmq_only("RabbitMQ looks for late acknowledgements once a minute"),
]


@each_queue_type
def test_late_consumer_loses_its_channel_and_the_message_is_requeued(broker, kind):
    queue, wire = broker.queue({**kind, "x-consumer-timeout": 200}), broker.wire()
    wire.open_channel(2)
    wire.consume(queue)
    start = time.monotonic()
    broker.publish("", queue, b"m")
    wire.deliveries(1)
    wire.expect_channel_error(406, "timed out")
    assert time.monotonic() - start > 0.19
    wire.barrier(channel=2)
    method, _, body = broker.get(queue)
    assert (body, method.redelivered) == (b"m", True)


def test_get_is_timed_too(broker):
    queue, wire = broker.queue({"x-consumer-timeout": 50}), broker.wire()
    broker.publish("", queue, b"m")
    wire.get(queue)
    wire.expect_channel_error(406, "timed out")


def test_settled_auto_ack_and_idle_consumers_are_left_alone(broker):
    acked, automatic, idle = (broker.queue({"x-consumer-timeout": 400}) for _ in range(3))
    wire = broker.wire()
    wire.consume(idle)
    broker.fill([acked, automatic], 1)
    for queue in automatic, acked:
        wire.consume(queue, no_ack=queue == automatic)
        [event] = wire.deliveries(1)
    wire.ack(event)
    wire.expect_silence(0.6)


def test_short_timeout_counts_behind_an_older_delivery_with_a_long_one(broker):
    queues, wire = [broker.queue({"x-consumer-timeout": ms}) for ms in (LONG_MS, 50)], broker.wire()
    broker.fill(queues, 1)
    for queue in queues:
        wire.consume(queue)
        wire.deliveries(1)
    wire.expect_channel_error(406, "timed out")
    assert [broker.get(queue)[2] for queue in queues] == [b"0", b"0"]


def test_flag_sets_the_default_and_the_argument_overrides_it(new_server, shards):
    server = new_server(shards=shards, flags=("--consumer-timeout", "1s")).start()
    broker = Broker(server.url, server)
    patient, usual = broker.wire(), broker.wire()
    for wire, arguments in (patient, {"x-consumer-timeout": LONG_MS}), (usual, None):
        queue = broker.queue(arguments)
        wire.consume(queue)
        broker.publish("", queue, b"m")
        wire.deliveries(1)
    usual.expect_channel_error(406, "timed out")
    patient.expect_silence()
    broker.disconnect()
