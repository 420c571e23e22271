"""Declaring, purging and deleting queues."""

import struct

import pytest
from pika import spec

pytestmark = pytest.mark.one_shard_too


def test_declare_reports_ready_messages_and_consumers(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 5)
    wire.qos(2)
    wire.consume(queue)
    wire.deliveries(2)
    for passive in False, True:
        answer = broker.ch.queue_declare(queue, passive=passive, durable=True).method
        assert (answer.queue, answer.message_count, answer.consumer_count) == (queue, 3, 1)


def test_server_named_queues_are_distinct_and_usable(broker):
    names = {broker.ch.queue_declare("", exclusive=True).method.queue for _ in range(8)}
    assert len(names) == 8
    for name in names:
        assert name.startswith("amq.gen-")
        broker.publish("", name, b"m")
        assert broker.ready(name) == 1


def test_reserved_name_is_refused(broker):
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue="amq.mine"))
    wire.expect_channel_error(403, "amq.mine", "reserved prefix")


def test_missing_queue_is_named_in_the_error(broker):
    missing, wire = broker.name(), broker.wire()
    for method in (
        spec.Queue.Declare(queue=missing, passive=True),
        spec.Queue.Purge(queue=missing),
        spec.Basic.Get(queue=missing),
        spec.Basic.Consume(queue=missing),
    ):
        wire.send(method)
        close = wire.expect_channel_error(404, "no queue", missing, "vhost")
        assert (close.class_id, close.method_id) == divmod(method.INDEX, 1 << 16)


def test_error_about_the_longest_name_still_fits_the_reply_text(broker):
    wire = broker.wire()
    wire.send(spec.Queue.Purge(queue="n" * 255))
    wire.expect_channel_error(404, "no queue")


@pytest.mark.shardmq_only("RabbitMQ closes the connection with 541")
def test_long_reply_text_is_cut_between_characters(broker):
    """pika gives bytes, not a string, for a text that is not UTF-8."""
    wire = broker.wire()
    for name in "é" * 127, "n" + "é" * 127:
        wire.send(spec.Queue.Purge(queue=name))
        assert isinstance(wire.expect_channel_error(404).reply_text, str)


def test_empty_name_means_the_queue_last_declared_on_the_channel(broker):
    exchange, earlier, last, wire = broker.exchange("direct"), broker.name(), broker.name(), broker.wire()
    for queue in earlier, last:
        wire.call(spec.Queue.Declare(queue=queue), spec.Queue.DeclareOk)
    wire.call(spec.Queue.Bind(queue="", exchange=exchange, routing_key="key"), spec.Queue.BindOk)
    for body in b"got", b"purged":
        broker.publish(exchange, "key", body)
    assert wire.get("").body == b"got"
    assert wire.call(spec.Queue.Purge(queue=""), spec.Queue.PurgeOk).method.message_count == 1
    wire.consume("", tag="reader")
    assert broker.consumers(last) == 1
    wire.call(spec.Basic.Cancel("reader"), spec.Basic.CancelOk)
    wire.call(spec.Queue.Delete(queue=""), spec.Queue.DeleteOk)
    assert (broker.exists(earlier), broker.exists(last)) == (True, False)


def test_empty_name_and_empty_key_bind_the_last_queue_by_its_name(broker):
    exchange, queue, wire = broker.exchange("direct"), broker.name(), broker.wire()
    wire.call(spec.Queue.Declare(queue=queue), spec.Queue.DeclareOk)
    wire.call(spec.Queue.Bind(queue="", exchange=exchange, routing_key=""), spec.Queue.BindOk)
    broker.publish(exchange, "", b"empty key")
    broker.publish(exchange, queue, b"bound")
    wire.call(spec.Queue.Unbind(queue="", exchange=exchange, routing_key=""), spec.Queue.UnbindOk)
    broker.publish(exchange, queue, b"unbound")
    assert broker.bodies(queue) == [b"bound"]


def test_empty_name_needs_an_earlier_declare(broker):
    wire = broker.wire()
    for method in (
        spec.Queue.Bind(queue="", exchange="amq.direct"),
        spec.Queue.Purge(queue=""),
        spec.Queue.Delete(queue=""),
        spec.Basic.Get(queue=""),
        spec.Basic.Consume(queue=""),
    ):
        wire.send(method)
        wire.expect_channel_error(404, "no previously declared queue")


@pytest.mark.parametrize(
    "change, field",
    [
        ({"durable": False}, "durable"),
        ({"auto_delete": True}, "auto_delete"),
        ({"arguments": {"x-max-length": 1}}, "x-max-length"),
    ],
    ids=["durable", "auto_delete", "arguments"],
)
def test_redeclare_that_differs_is_refused(broker, change, field):
    queue, wire = broker.queue(), broker.wire()
    wire.send(spec.Queue.Declare(queue=queue, **{"durable": True} | change))
    wire.expect_channel_error(406, f"inequivalent arg '{field}'", queue)


def test_redeclare_ignores_unknown_arguments(broker):
    broker.queue({"note": "new", "x-unheard-of": 1}, name=broker.queue({"note": "old"}))


def test_redeclare_compares_integers_by_value_not_by_width(broker):
    queue, wire = broker.name(), broker.wire()
    declare = spec.Queue.Declare(queue=queue, durable=True)
    for octet, layout in zip(b"IlbBsui", "iqbBhHI"):
        hundred = bytes([octet]) + struct.pack(">" + layout, 100)
        wire.call(declare, spec.Queue.DeclareOk, raw_arguments={"x-max-length": hundred})
    refusal = wire.call(declare, spec.Channel.Close, raw_arguments={"x-max-length": b"b\x65"})
    assert refusal.method.reply_code == 406


def test_queue_type_classic_is_the_same_as_no_queue_type(broker):
    classic = {"x-queue-type": "classic"}
    broker.queue(classic, name=broker.queue())
    broker.queue(name=broker.queue(classic))


def test_removing_what_does_not_exist_succeeds(broker):
    assert broker.ch.queue_delete(broker.name()).method.message_count == 0
    broker.ch.exchange_delete(broker.name("exchange"))
    broker.ch.queue_unbind(broker.queue(), broker.exchange("direct"), "never-bound")
    with broker.channel_error(404) as channel:
        channel.queue_purge(broker.name())


def test_simultaneous_declares_make_one_queue(broker):
    queue, wires = broker.name(), [broker.wire() for _ in range(4)]
    for wire in wires:
        wire.send(spec.Queue.Declare(queue=queue))
        wire.publish("", queue, b"m")
        wire.flush()
    for wire in wires:
        wire.expect(spec.Queue.DeclareOk)
    broker.until(lambda: broker.ready(queue) == len(wires))


def test_purge_takes_the_ready_messages_and_leaves_the_unacknowledged(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 4)
    wire.get(queue)
    assert broker.ch.queue_purge(queue).method.message_count == 3
    wire.close_channel()
    assert broker.bodies(queue) == [b"0"]


def test_queue_declared_again_inherits_nothing_from_the_deleted_one(broker):
    exchange, wire = broker.exchange("fanout"), broker.wire()
    queue = broker.queue(bind=exchange)
    broker.fill([queue], 4)
    held = wire.get(queue)
    assert broker.ch.queue_delete(queue).method.message_count == 3
    broker.queue(name=queue)
    broker.publish(exchange, "", b"by the old binding")
    broker.publish("", queue, b"new")
    wire.send(spec.Basic.Reject(held.method.delivery_tag, requeue=True))
    wire.close_channel()
    assert broker.bodies(queue) == [b"new"]


def test_delete_if_empty_counts_only_ready_messages(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 1)
    delete = spec.Queue.Delete(queue=queue, if_empty=True)
    wire.send(delete)
    wire.expect_channel_error(406, queue, "not empty")
    wire.get(queue)
    wire.call(delete, spec.Queue.DeleteOk)
    assert not broker.exists(queue)


def test_delete_if_unused_needs_a_queue_without_consumers(broker):
    queue, consumer, wire = broker.queue(), broker.wire(), broker.wire()
    consumer.consume(queue)
    delete = spec.Queue.Delete(queue=queue, if_unused=True)
    wire.send(delete)
    wire.expect_channel_error(406, queue, "in use")
    consumer.close_channel()
    wire.call(delete, spec.Queue.DeleteOk)
    assert not broker.exists(queue)
