"""Which messages are there after a restart, in which order, and which are marked as redelivered."""

import pytest
from pika import spec

from client import numbered
from storage import LITTLE_MEMORY, PERSISTENT, TRANSIENT, bulky
from test_properties import PROPERTIES, encoded


def test_message_keeps_its_route_and_properties_in_every_queue(new_broker, ending):
    broker = new_broker()
    queues, wire = broker.queues(bind="amq.topic", key="#"), broker.confirming_wire()
    wire.publish("amq.topic", "a.key", b"m", **PROPERTIES)
    wire.expect(spec.Basic.Ack)
    broker.restart(ending)
    wire = broker.wire()
    for event in map(wire.get, queues):
        assert (event.method.exchange, event.method.routing_key, event.body) == ("amq.topic", "a.key", b"m")
        assert event.raw_properties == encoded(PROPERTIES)


def test_bodies_of_any_size_survive(new_broker, ending):
    broker = new_broker(*LITTLE_MEMORY)
    queue, bodies = broker.queue(), [b"", *bulky(1, 6 << 20), b"x", bytes(300_000), *bulky(2, 1 << 20)]
    broker.store([queue], bodies)
    broker.restart(ending)
    broker.expect_bodies(queue, bodies)


@pytest.mark.parametrize("size", [8, 32 << 10], ids=["journal", "segments"])
def test_transient_messages_are_gone_from_between_persistent_ones(new_broker, ending, size):
    broker = new_broker(*LITTLE_MEMORY)
    queue, bodies = broker.queue(), bulky(120, size)
    for n, body in enumerate(bodies):
        broker.publish("", queue, body, delivery_mode=[PERSISTENT, TRANSIENT, None][n % 3])
    broker.restart(ending)
    broker.expect_bodies(queue, bodies[::3])


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_order_is_kept_while_the_shard_count_goes_up_and_down(new_broker, ending, sync):
    broker = new_broker("--sync", sync, shards=1)
    queues, bodies = broker.queues(), numbered(20)
    for start, shards in zip(range(0, 20, 5), [4, 2, 7, 1]):
        broker.store(queues, bodies[start : start + 5])
        broker.restart(ending, shards)
    assert [broker.bodies(queue) for queue in queues] == [bodies] * len(queues)


def test_clean_stop_keeps_settled_messages_gone_and_marks_exactly_the_delivered(new_broker):
    broker = new_broker()
    queue = broker.queue()
    broker.store([queue], numbered(7))
    wire, (_, acked, rejected, requeued, _) = broker.hold(queue, 5)
    wire.get(queue, no_ack=True)
    wire.ack(acked)
    wire.send(spec.Basic.Reject(rejected.method.delivery_tag, requeue=False))
    wire.send(spec.Basic.Reject(requeued.method.delivery_tag, requeue=True))
    wire.barrier()
    broker.connections[0].close()
    broker.server.process.terminate()
    wire.expect_connection_error(320)
    wire.sock.close()
    assert broker.server.wait() == 0

    broker.start(shards=3)
    broker.restart(shards=1)  # by now only the second run's records say what was delivered
    assert broker.marked(queue) == [(b"0", True), (b"3", True), (b"4", True), (b"6", False)]
    broker.restart()
    assert broker.ready(queue) == 0


def test_crash_marks_every_message_for_good_but_no_later_one(new_broker):
    broker = new_broker()
    queue = broker.queue()
    broker.store([queue], [b"delivered", b"waiting"])
    broker.restart()  # the clean stop before says nothing about the run that crashes
    broker.hold(queue, 1)
    broker.restart("kill")
    broker.store([queue], [b"later"])
    broker.restart()
    assert broker.marked(queue) == [(b"delivered", True), (b"waiting", True), (b"later", False)]


@pytest.mark.parametrize("size", [8, 32 << 10], ids=["journal", "segments"])
def test_purge_stays_done_and_spares_the_unacknowledged(new_broker, ending, size):
    broker = new_broker(*LITTLE_MEMORY)
    queue, bodies = broker.queue(), bulky(120, size)
    broker.store([queue], bodies)
    broker.hold(queue, 1)
    assert broker.ch.queue_purge(queue).method.message_count == 119
    broker.restart(ending)
    broker.store([queue], [b"later"])
    broker.expect_bodies(queue, [bodies[0], b"later"])


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_mixed_publishes_are_each_confirmed_once(new_broker, sync):
    broker = new_broker("--sync", sync, shards=4)
    queues, transient_queue, wire = broker.queues(bind="amq.fanout"), broker.name(), broker.confirming_wire()
    broker.ch.queue_declare(transient_queue)
    routes = [("amq.fanout", ""), ("", "nowhere"), ("", transient_queue), *(("", queue) for queue in queues)]
    for n in range(1000):
        wire.publish(*routes[n % len(routes)], b"m", delivery_mode=PERSISTENT if n % 3 else TRANSIENT)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(1000))
    wire.expect_silence()
