"""Confirms, returns, and publishes that are refused."""

import pika
import pytest
from pika import spec

from client import numbered

pytestmark = pytest.mark.one_shard_too

MESSAGE_SIZE_MAX = 16 << 20


def confirming(broker):
    wire = broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    return wire


def test_unroutable_mandatory_message_comes_back_whole(broker):
    exchange, wire, body = broker.exchange("direct"), broker.wire(frame_max=8192), bytes(range(256)) * 100
    wire.publish(exchange, "nowhere", body, mandatory=True, message_id="id")
    event = wire.expect(spec.Basic.Return)
    assert vars(event.method) == vars(spec.Basic.Return(312, "NO_ROUTE", exchange, "nowhere"))
    assert (event.properties.message_id, event.body) == ("id", body)


def test_nothing_comes_back_when_routed_or_not_mandatory(broker):
    wire = broker.wire()
    wire.publish("", broker.queue(), b"routed", mandatory=True)
    wire.publish("", broker.name(), b"dropped")
    wire.expect_silence()


def test_stock_client_sees_the_return(broker):
    with pytest.raises(pika.exceptions.UnroutableError):
        broker.publish("", broker.name(), b"m", mandatory=True)


def test_unroutable_message_is_confirmed(broker):
    wire = confirming(broker)
    wire.publish("", broker.name(), b"m")
    assert wire.expect(spec.Basic.Ack).method.delivery_tag == 1


def test_confirm_numbers_start_at_select_and_a_second_select_keeps_them(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.publish("", queue, b"not counted")
    for number in 1, 2:
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        wire.publish("", queue, b"counted")
        assert wire.expect(spec.Basic.Ack).method.delivery_tag == number


def test_each_channel_has_its_own_confirm_numbers(broker):
    queue, wire = broker.queue(), confirming(broker)
    wire.open_channel(2)
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk, channel=2)
    for channel, number in (1, 1), (1, 2), (2, 1), (1, 3), (2, 2):
        wire.publish("", queue, b"m", channel=channel)
        event = wire.expect(spec.Basic.Ack)
        assert (event.channel, event.method.delivery_tag) == (channel, number)


def test_confirms_of_a_burst_are_coalesced(broker):
    queue, wire = broker.queue(), confirming(broker)
    for body in numbered(1000):
        wire.publish("", queue, body, delivery_mode=2)
    acks = [event for event, _ in wire.confirms(1000)]
    assert all(event.is_a(spec.Basic.Ack) for event in acks)
    assert len(acks) < 1000
    assert broker.ready(queue) == 1000


@pytest.mark.shardmq_only("RabbitMQ may nack a publish whose queue has just gone")
def test_queues_deleted_under_a_publisher_are_no_longer_targets(broker):
    exchange, wire, deleter = broker.exchange("fanout"), confirming(broker), broker.wire()
    kept, *doomed = broker.queues(bind=exchange)
    for queue in doomed:
        deleter.send(spec.Queue.Delete(queue=queue, nowait=True))
        deleter.flush()
        for body in numbered(20):
            wire.publish(exchange, "", body)
        wire.flush()
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(20 * len(doomed)))
    assert broker.ready(kept) == 20 * len(doomed)


def test_missing_exchange_closes_the_channel_and_keeps_earlier_publishes(broker):
    queue, missing, wire = broker.queue(), broker.name("exchange"), broker.wire()
    wire.publish("", queue, b"before")
    wire.publish(missing, "", b"m")
    wire.publish("", queue, b"after")
    close = wire.expect_channel_error(404, "no exchange", missing)
    assert (close.class_id, close.method_id) == (60, 40)
    assert broker.get(queue)[2] == b"before"
    assert broker.bodies(queue) == []


def test_internal_exchange_takes_no_publishes(broker):
    exchange, wire = broker.exchange("fanout", internal=True), broker.wire()
    wire.publish(exchange, "", b"m")
    wire.expect_channel_error(403, "internal exchange", exchange)


def test_immediate_closes_the_connection(broker):
    wire = broker.wire()
    wire.send(spec.Basic.Publish(routing_key=broker.queue(), immediate=True))
    wire.header(0)
    wire.expect_connection_error(540, "immediate")


def test_largest_message_passes(broker):
    queue, wire, body = broker.queue(), broker.wire(), bytes(range(256)) * (MESSAGE_SIZE_MAX // 256)
    wire.publish("", queue, body)
    intact = wire.get(queue).body == body  # compared here, so that a failure does not print 16 MiB
    assert intact


def test_larger_message_closes_the_channel(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.publish("", queue, bytes(MESSAGE_SIZE_MAX + 1))
    wire.expect_channel_error(406, "message size", str(MESSAGE_SIZE_MAX))
    assert broker.ready(queue) == 0
