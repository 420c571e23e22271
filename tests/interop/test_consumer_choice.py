"""Which consumer is served: consumer priorities and the single active consumer."""

import pytest
from pika import spec

from client import numbered
from features import QUORUM, each_queue_type
from wire import Wire

pytestmark = pytest.mark.one_shard_too

SINGLE = {"x-single-active-consumer": True}


def consumer(broker, queue, priority=None, prefetch=0):
    wire = broker.wire()
    wire.qos(prefetch)
    wire.consume(queue, arguments=None if priority is None else {"x-priority": priority})
    return wire


def received(wire, count):
    return [event.body for event in wire.deliveries(count)]


@each_queue_type
def test_lower_priority_gets_only_what_the_higher_has_no_room_for(broker, kind):
    queue = broker.queue(kind)
    low, usual, high = consumer(broker, queue, -1), consumer(broker, queue, None, 2), consumer(broker, queue, 7, 2)
    broker.fill([queue], 6)
    assert received(high, 2) + received(usual, 2) + received(low, 2) == numbered(6)


def test_equal_priorities_take_turns_and_the_lower_takes_over_when_they_leave(broker):
    queue = broker.queue()
    low, *high = (consumer(broker, queue, priority) for priority in (1, 5, 5))
    broker.fill([queue], 6)
    for turn, wire in enumerate(high):
        assert received(wire, 3) == numbered(6)[turn::2]
        wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    broker.publish("", queue, b"next")
    assert received(low, 1) == [b"next"]


@each_queue_type
def test_only_the_first_consumer_is_served_even_when_it_is_full(broker, kind):
    queue = broker.queue({**kind, **SINGLE})
    active, waiting = consumer(broker, queue, prefetch=2), consumer(broker, queue)
    broker.fill([queue], 5)
    assert received(active, 2) == numbered(2)
    waiting.expect_silence()
    assert broker.ready(queue) == 3


def test_waiting_consumers_are_counted(broker):
    queue = broker.queue(SINGLE)
    for _ in range(2):
        consumer(broker, queue)
    assert broker.consumers(queue) == 2


@pytest.mark.parametrize("end", [Wire.close_channel, lambda wire: wire.sock.close()], ids=["close", "death"])
def test_successor_starts_with_what_was_unacknowledged(broker, end):
    queue = broker.queue(SINGLE)
    active, waiting = consumer(broker, queue, prefetch=3), consumer(broker, queue)
    broker.fill([queue], 6)
    active.deliveries(3)
    end(active)
    assert [(e.body, e.method.redelivered) for e in waiting.deliveries(6)] == [(b"%d" % n, n < 3) for n in range(6)]


def test_cancel_hands_over_at_once_and_leaves_the_unacknowledged(broker):
    queue = broker.queue(SINGLE)
    active, waiting = consumer(broker, queue, prefetch=1), consumer(broker, queue)
    broker.fill([queue], 3)
    active.deliveries(1)
    active.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    assert received(waiting, 2) == [b"1", b"2"]


@each_queue_type
def test_consumers_take_over_in_the_order_of_their_arrival(broker, kind):
    queue = broker.queue({**kind, **SINGLE})
    wires = [consumer(broker, queue) for _ in range(4)]
    wires.pop(1).close()
    broker.publish("", queue, b"m")
    for wire in wires:
        assert received(wire, 1) == [b"m"]
        wire.close()
    assert received(consumer(broker, queue), 1) == [b"m"]


def test_priority_does_not_unseat_the_active_consumer_of_a_classic_queue(broker):
    queue = broker.queue(SINGLE)
    active, _ = consumer(broker, queue), consumer(broker, queue, 9)
    broker.fill([queue], 3)
    assert received(active, 3) == numbered(3)


def test_priority_unseats_the_active_consumer_of_a_quorum_queue_once_it_has_settled(broker):
    queue = broker.queue({**QUORUM, **SINGLE})
    active = consumer(broker, queue)
    broker.publish("", queue, b"held")
    [held] = active.deliveries(1)
    better = consumer(broker, queue, 9)
    broker.publish("", queue, b"next")
    better.expect_silence()
    active.ack(held)
    active.barrier()
    assert received(better, 1) == [b"next"]


def test_single_active_queue_takes_no_exclusive_consumer(broker):
    queue, wire = broker.queue(SINGLE), broker.wire()
    wire.send(spec.Basic.Consume(queue=queue, exclusive=True))
    wire.expect_channel_error(403, queue)


def test_false_means_that_consumers_take_turns(broker):
    queue = broker.queue({"x-single-active-consumer": False})
    wires = [consumer(broker, queue) for _ in range(2)]
    broker.fill([queue], 2)
    assert [received(wire, 1) for wire in wires] == [[b"0"], [b"1"]]
