"""Exclusive queues, which belong to a connection, and auto-delete queues, which go with their consumers."""

import pytest
from pika import spec

from wire import Wire

pytestmark = pytest.mark.one_shard_too

ENDINGS = {"close": Wire.close, "death": lambda wire: wire.sock.close()}


def declare(broker, wire, **options):
    return wire.call(spec.Queue.Declare(queue=broker.name(), **options), spec.Queue.DeclareOk).method.queue


def is_gone(broker, queue):
    """Unlike `broker.exists`, takes another connection's exclusive queue to be still there."""
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue=queue, passive=True))
    event = wire.next()
    wire.close()
    return event.is_a(spec.Channel.Close) and event.method.reply_code == 404


def test_exclusive_queue_is_locked_against_other_connections(broker):
    queue, other = declare(broker, broker.wire(), exclusive=True), broker.wire()
    for method in (
        spec.Queue.Declare(queue=queue, exclusive=True),
        spec.Queue.Declare(queue=queue, passive=True),
        spec.Queue.Bind(queue=queue, exchange="amq.direct"),
        spec.Queue.Purge(queue=queue),
        spec.Queue.Delete(queue=queue),
        spec.Basic.Get(queue=queue),
        spec.Basic.Consume(queue=queue),
    ):
        other.send(method)
        other.expect_channel_error(405, "exclusive access", queue)


def test_exclusive_queue_takes_anyones_publishes_and_outlives_its_channel(broker):
    owner = broker.wire()
    queue = declare(broker, owner, exclusive=True)
    owner.close_channel()
    broker.publish("", queue, b"m")
    owner.open_channel(2)
    owner.call(spec.Queue.Declare(queue=queue, exclusive=True), spec.Queue.DeclareOk, channel=2)
    assert owner.get(queue, channel=2).body == b"m"


@pytest.mark.parametrize("exclusive", [False, True])
def test_redeclare_cannot_change_exclusivity(broker, exclusive):
    wire = broker.wire()
    queue = declare(broker, wire, exclusive=exclusive)
    wire.send(spec.Queue.Declare(queue=queue, exclusive=not exclusive))
    wire.expect_channel_error(405, queue)


@pytest.mark.parametrize("ending", ENDINGS)
def test_exclusive_queues_go_with_their_connection(broker, ending):
    exchange, owner = broker.exchange("fanout"), broker.wire()
    queues = [declare(broker, owner, exclusive=True, durable=n % 2 == 0) for n in range(8)]
    for queue in queues:
        owner.call(spec.Queue.Bind(queue=queue, exchange=exchange), spec.Queue.BindOk)
    ENDINGS[ending](owner)
    broker.until(lambda: all(is_gone(broker, queue) for queue in queues))
    broker.ch.exchange_delete(exchange, if_unused=True)


def test_former_owner_does_not_take_a_new_queue_of_the_same_name_with_it(broker):
    owner = broker.wire()
    queue = declare(broker, owner, exclusive=True)
    owner.call(spec.Queue.Delete(queue=queue), spec.Queue.DeleteOk)
    broker.queue(name=queue)
    owner.close()
    assert broker.exists(queue)


def test_auto_delete_queue_goes_with_its_last_consumer(broker):
    wire = broker.wire()
    queue = declare(broker, wire, auto_delete=True)
    for tag in "a", "b":
        wire.consume(queue, tag)
    wire.call(spec.Basic.Cancel("a"), spec.Basic.CancelOk)
    assert broker.exists(queue)
    wire.call(spec.Basic.Cancel("b"), spec.Basic.CancelOk)
    broker.until(lambda: not broker.exists(queue))


@pytest.mark.parametrize("end", [Wire.close_channel, *ENDINGS.values()], ids=["channel close", *ENDINGS])
def test_auto_delete_queue_goes_with_its_consumers_channel(broker, end):
    wire = broker.wire()
    queue = declare(broker, wire, auto_delete=True)
    broker.fill([queue], 1)
    wire.consume(queue)
    wire.deliveries(1)
    end(wire)
    broker.until(lambda: not broker.exists(queue))


def test_auto_delete_queue_that_never_had_a_consumer_stays(broker):
    wire = broker.wire()
    queue = declare(broker, wire, auto_delete=True)
    broker.fill([queue], 1)
    wire.get(queue)
    wire.close()
    assert broker.get(queue)[2] == b"0"
