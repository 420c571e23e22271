"""With `nowait` a method gets no answer, yet takes effect before the channel's next method."""

import pytest
from pika import spec

pytestmark = pytest.mark.one_shard_too


def test_declare_bind_and_consume(broker):
    exchange, queues, wire = broker.name("exchange"), [broker.name() for _ in range(8)], broker.wire()
    wire.send(spec.Exchange.Declare(exchange=exchange, type="direct", nowait=True))
    for queue in queues:
        wire.send(spec.Queue.Declare(queue=queue, nowait=True))
        wire.send(spec.Queue.Bind(queue=queue, exchange=exchange, routing_key=queue, nowait=True))
        wire.publish(exchange, queue, b"m", mandatory=True)
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=queue, nowait=True))
    assert {event.method.consumer_tag for event in wire.deliveries(len(queues))} == set(queues)
    wire.barrier()


def test_passive_declare(broker):
    wire = broker.wire()
    wire.send(spec.Exchange.Declare(exchange="amq.topic", passive=True, nowait=True))
    wire.send(spec.Queue.Declare(queue=broker.queue(), passive=True, nowait=True))
    wire.qos(1)


def test_server_named_queue_is_reachable_as_the_last_declared(broker):
    exchange, wire = broker.exchange("fanout"), broker.wire()
    wire.send(spec.Queue.Declare(queue="", exclusive=True, nowait=True))
    wire.send(spec.Queue.Bind(queue="", exchange=exchange, nowait=True))
    wire.publish(exchange, "", b"m")
    assert wire.get("").body == b"m"


def test_purge(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.publish("", queue, b"purged")
    wire.send(spec.Queue.Purge(queue=queue, nowait=True))
    wire.publish("", queue, b"kept")
    assert wire.get(queue).body == b"kept"


def test_cancel(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue)
    wire.send(spec.Basic.Cancel(queue, nowait=True))
    wire.publish("", queue, b"m")
    assert wire.get(queue).body == b"m"


def test_queue_delete(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.send(spec.Queue.Delete(queue=queue, nowait=True))
    wire.publish("", queue, b"m", mandatory=True)
    wire.expect(spec.Basic.Return)


def test_exchange_delete(broker):
    exchange, wire = broker.exchange("fanout"), broker.wire()
    wire.send(spec.Exchange.Delete(exchange=exchange, nowait=True))
    wire.publish(exchange, "", b"m")
    wire.expect_channel_error(404, "no exchange")


def test_confirm_select(broker):
    wire = broker.wire()
    wire.send(spec.Confirm.Select(nowait=True))
    wire.publish("", broker.queue(), b"m")
    assert wire.expect(spec.Basic.Ack).method.delivery_tag == 1


def test_error_is_still_reported(broker):
    wire = broker.wire()
    wire.send(spec.Queue.Bind(queue=broker.name(), exchange="amq.direct", nowait=True))
    wire.expect_channel_error(404, "no queue")
